"""Cross-validated weights of the terms whose sum is a case's logit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from visionkit.evaluation.intervals import Estimate
from visionkit.losses.objective import create_objective
from visionkit.model_card import ModelCard
from visionkit.registry import build

# The rows of `pool_logits`, followed by the effect of the columns.
MEAN, MAXIMUM, MINIMUM, COLUMNS = range(4)
# The columns count half, because the images usually repeat some of their evidence.
PRIOR_WEIGHTS = np.array([1.0, 0.0, 0.0, 0.5])
# The standard deviations of the Gaussian priors on a term's weight, a class's deviation from it, and a bias.
_WEIGHT_STD = 1.0
_CLASS_STD = 0.3
_BIAS_STD = 2.0
_MAX_ITERATIONS = 60


class TermFit(NamedTuple):
    """The (4, num_classes) weights and (num_classes,) biases, and their cross-validated results.

    Attributes:
        logits: Shape (num_cases, num_classes).
        losses: The calibrated losses, of shape (num_cases,).
        estimate: The task's primary metric.
    """

    weights: np.ndarray
    biases: np.ndarray
    logits: np.ndarray
    losses: np.ndarray
    estimate: Estimate


def crossfit_terms(
    model_card: ModelCard,
    terms: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    term_indices: Sequence[int],
) -> TermFit:
    """Fit the weights of the (num_cases, 4, num_classes) `terms`. Those outside `term_indices` are 0."""
    term_mask = np.isin(range(len(PRIOR_WEIGHTS)), term_indices)
    logits = np.zeros_like(terms[:, 0])
    for fold in np.unique(folds):
        mask = folds == fold
        weights, biases = _fit_weights(model_card, terms[~mask], term_mask, labels[~mask])
        logits[mask] = (terms[mask] * weights).sum(axis=1) + biases
    task, calibration = model_card.task.fit_calibration(logits, labels, model_card.calibration)
    probabilities, predictions = task.predict(logits, calibration)
    return TermFit(
        *_fit_weights(model_card, terms, term_mask, labels),
        logits,
        task.compute_losses(labels, probabilities, balanced=True),
        task.estimate_metrics(labels, probabilities, predictions)[task.primary_metric[0]],
    )


@torch.enable_grad()
def _fit_weights(
    model_card: ModelCard, terms: np.ndarray, term_mask: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (4, num_classes) weights and (num_classes,) biases that minimize the task's loss."""
    task = model_card.task
    num_classes = terms.shape[2]
    targets = task.to_targets(labels)
    objective = create_objective(task)
    loss_name, loss_options = objective.select_loss(0.0, is_weighted=True)
    loss = objective.adapt_loss(build("loss", loss_name, **loss_options), lambda: False)
    objective.prepare_loss(loss, lambda: targets, model_card.classes)
    # A rare class may have no held-out case. Its own parameters would then only suppress it.
    is_present = torch.tensor(task.count_labels(labels, num_classes) > 0)
    inputs, mask, prior = (torch.tensor(array).float() for array in (terms, term_mask, PRIOR_WEIGHTS))
    # The parameters are in standard deviations of their priors.
    parameters = [torch.zeros(shape, requires_grad=True) for shape in (4, (4, num_classes), num_classes)]
    optimizer = torch.optim.LBFGS(parameters, max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_weights() -> tuple[torch.Tensor, torch.Tensor]:
        shared, deviations, biases = parameters
        weights = (prior + _WEIGHT_STD * shared)[:, None] + _CLASS_STD * deviations * is_present
        # Out-of-fold effects of noise are anticorrelated with the labels, which a negative weight would leak.
        weights = torch.cat([weights[:COLUMNS], weights[COLUMNS:].clamp_min(0)])
        return weights * mask[:, None], _BIAS_STD * biases * is_present

    def compute_objective() -> torch.Tensor:
        optimizer.zero_grad()
        weights, biases = compute_weights()
        value = loss((inputs * weights).sum(dim=1) + biases, torch.from_numpy(targets))
        value = value + sum(parameter.square().sum() for parameter in parameters) / (2 * labels.size)
        value.backward()
        return value

    optimizer.step(compute_objective)
    weights, biases = compute_weights()
    return weights.detach().double().numpy(), biases.detach().double().numpy()
