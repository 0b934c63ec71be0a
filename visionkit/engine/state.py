"""The training state that callbacks read and modify."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from visionkit.datasets import ImageDataset
from visionkit.engine.distributed import DistributedContext
from visionkit.engine.memory_format import align_optimizer_state
from visionkit.engine.results import History
from visionkit.model_card import ModelCard
from visionkit.models.runtime.micro_batching import MicroBatcher
from visionkit.runs import RunImage
from visionkit.utils.schema import get_stored_name

if TYPE_CHECKING:
    from visionkit.engine.callbacks.base import Callback

_FIXED_POINT_SCALE = 2**20


class RunningTotals:
    """An epoch's training loss and accuracy. `add_batch` queues tensors to avoid a device sync."""

    def __init__(self) -> None:
        self._queue: list[tuple[Tensor, Tensor]] = []
        self.sums = [0.0, 0.0, 0.0]

    def add_batch(self, loss: Tensor, accuracies: Tensor) -> None:
        """Queue a batch's scalar mean loss and its per-sample accuracies of shape (batch_size,)."""
        self._queue.append((loss.detach(), accuracies))

    def compute_means(self) -> tuple[float, float]:
        """Return the mean loss and accuracy so far. This synchronizes with the device."""
        if self._queue:
            losses, accuracies = zip(*self._queue, strict=True)
            for loss, batch_accuracies in zip(torch.stack(losses).tolist(), accuracies, strict=True):
                self.sums[0] += loss * len(batch_accuracies)
                self.sums[2] += len(batch_accuracies)
            # Fixed-point sums are exact, so the total does not depend on when the queue is flushed.
            fixed_point_sum = int((torch.cat(accuracies) * _FIXED_POINT_SCALE).long().sum())
            self.sums[1] += fixed_point_sum / _FIXED_POINT_SCALE
            self._queue.clear()
        loss_sum, accuracy_sum, sample_count = self.sums
        return loss_sum / max(sample_count, 1), accuracy_sum / max(sample_count, 1)


@dataclass
class State:
    """The state of one `Engine.train` call, which is one stage of a run.

    Attributes:
        epochs: The total number of epochs in this stage.
        epoch: The number of completed epochs in this stage.
        step: The number of completed optimizer steps in this stage.
        metrics: The latest epoch's metrics. A callback may add entries in `on_epoch_end`.
        history: The metrics of all completed epochs, including those of a checkpoint's earlier stages.
        lr: The learning rate of the latest step, in the optimizer's first parameter group.
        stop: Set it to end training after the current epoch.
        stages: The names of the run's stages, up to and including this one.
        settings: The settings that must be unchanged when the run resumes.
        earlier: Images outside `data` that were previously used to train or validate the model.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    callbacks: list[Callback]
    card: ModelCard
    data: ImageDataset | None
    processes: DistributedContext
    scaler: torch.amp.GradScaler
    epochs: int
    steps_per_epoch: int
    stages: list[str]
    resume: bool
    validates: bool
    settings: dict[str, Any]
    earlier: Sequence[RunImage] = ()
    epoch: int = 0
    step: int = 0
    lr: float = math.nan
    stop: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    totals: RunningTotals = field(default_factory=RunningTotals)
    loader_generators: list[Tensor] = field(default_factory=list)
    _stop_requested: bool = False
    _micro_batcher: MicroBatcher = field(default_factory=MicroBatcher)
    _step_losses: list[tuple[Tensor, float]] = field(default_factory=list)

    @property
    def loss(self) -> float:
        """The latest step's mean loss over all processes. Reading it synchronizes with the GPU."""
        if not self._step_losses:
            return math.nan
        return sum(loss.item() * fraction for loss, fraction in self._step_losses)

    @property
    def stop_now(self) -> bool:
        """Whether to end training after the current step. The partial epoch is validated and saved."""
        return self._stop_requested

    @stop_now.setter
    def stop_now(self, value: bool) -> None:
        self._stop_requested = bool(value)
        self.stop = self.stop or bool(value)

    @property
    def headline(self) -> str:
        """The name of the task's primary validation metric or, if that is an error, of one to maximize."""
        task = self.card.task
        key = task.primary_metric[0]
        return f"val_{task.selection_metric if task.get_metric_scale(key).is_error else key}"

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def state_dict(self) -> dict[str, Any]:
        self.totals.compute_means()
        return {
            "model": self.model.state_dict(),
            "outside_model": [parameter.detach() for parameter in self._list_external_parameters()],
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "callbacks": {key: callback.state_dict() for key, callback in self._index_callbacks().items()},
            "totals": self.totals.sums,
            "largest_piece": self._micro_batcher.max_size,
            "epoch": self.epoch,
            "step": self.step,
            "lr": self.lr,
            "stop": self.stop,
            "_cut_short": self._stop_requested,
            "loader_generators": self.loader_generators,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        for parameter, value in zip(self._list_external_parameters(), saved["outside_model"], strict=True):
            parameter.detach().copy_(value)
        self.optimizer.load_state_dict(saved["optimizer"])
        align_optimizer_state(self.optimizer)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        for key, callback in self._index_callbacks().items():
            if key in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][key])
        self.totals.sums = saved["totals"]
        self.epoch = saved["epoch"]
        self.step = saved["step"]
        self.stop = saved["stop"]
        self.loader_generators = saved["loader_generators"]
        # `largest_piece`, `lr` and `_cut_short` may be missing from `saved`.
        self._micro_batcher.max_size = saved.get("largest_piece") or self._micro_batcher.max_size
        self.lr = saved.get("lr", float(self.optimizer.param_groups[0]["lr"]))
        self._stop_requested = saved.get("_cut_short", self._stop_requested)

    def _list_external_parameters(self) -> list[Tensor]:
        """Return the parameters in `optimizer` but not in `model`, such as those of a loss."""
        model_parameters = set(self.model.parameters())
        param_groups = self.optimizer.param_groups
        return [param for group in param_groups for param in group["params"] if param not in model_parameters]

    def _index_callbacks(self) -> dict[str, Callback]:
        """Key callbacks by class rather than index, so that a resumed run can add or remove a logger."""
        names = [get_stored_name(callback) for callback in self.callbacks]
        return {f"{name} {names[:i].count(name)}": self.callbacks[i] for i, name in enumerate(names)}
