"""The plot of the learning rate finder: loss against learning rate."""

import numpy as np
from matplotlib.figure import Figure

from visionkit.plots.style import BLUE, LIGHT_GRAY, RED, create_subplots


def plot_learning_rate_curve(
    learning_rates: np.ndarray, losses: np.ndarray, smoothed_losses: np.ndarray, suggestion: float
) -> Figure:
    """Plot `losses` and `smoothed_losses` against `learning_rates`, each of shape (num_steps,)."""
    figure, (axes,) = create_subplots(1, 3.3)
    axes.plot(learning_rates, losses, color=LIGHT_GRAY, linewidth=1, label="batch loss")
    axes.plot(learning_rates, smoothed_losses, color=BLUE, label="smoothed")
    axes.axvline(suggestion, color=RED, linewidth=1, linestyle=":", label=f"suggestion: {suggestion:g}")
    # Take `max_loss` from the first 20% of steps, because diverged losses would dominate the y-axis.
    min_loss = losses.min()
    max_loss = losses[: max(2, len(losses) // 5)].max()
    loss_range = (max_loss - min_loss) or 1.0
    axes.set(
        xscale="log",
        xlabel="Learning rate",
        ylabel="Loss",
        ylim=(min_loss - 0.05 * loss_range, max_loss + 0.4 * loss_range),
    )
    axes.legend(frameon=False, fontsize=9, loc="lower left")
    return figure
