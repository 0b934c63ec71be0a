"""The callback base class and its hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from visionkit.engine.state import State

SaveEvent = Literal["step", "epoch", "end"]


class Callback:
    """The base class of callbacks, whose hooks run in list order in every process.

    A stateful callback returns its state from `state_dict`, as numbers, strings, lists, dictionaries and
    tensors, so that a resumed run matches an uninterrupted run.
    """

    def on_train_start(self, state: State) -> None:
        """Reset the callback before any other hook runs. A resumed run calls `load_state_dict` afterwards."""

    def on_restore(self, state: State) -> None:
        """Load a saved run, after `on_train_start` has run for every callback."""

    def on_epoch_start(self, state: State) -> None:
        """Run before the first step of an epoch."""

    def on_gradients(self, state: State) -> None:
        """Run before the optimizer step, when gradients are accumulated and unscaled."""

    def on_step_end(self, state: State) -> None:
        """Run after the optimizer step, with `state.lr` and `state.loss` set. Tensor reads sync the GPU."""

    def on_validation_start(self, state: State) -> None:
        """Run after the last step of an epoch, even if there is no validation data."""

    def on_epoch_end(self, state: State) -> None:
        """Run after validation, when `state.metrics` contains the epoch's metrics."""

    def on_train_end(self, state: State) -> None:
        """Run after training has completed, stopped early or failed."""

    def on_save(self, state: State, moment: SaveEvent) -> None:
        """Save `state`, after every callback has handled the end of the step, epoch or run (`moment`)."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pass
