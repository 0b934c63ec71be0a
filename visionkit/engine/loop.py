"""The training loop."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from visionkit.augmentations import BatchAugmentation
from visionkit.engine.batch_norm import estimate_running_statistics, use_running_statistics
from visionkit.engine.batch_sources import Batch, BatchSource, LoaderBatchSource
from visionkit.engine.optimizers import get_loss_parameters
from visionkit.engine.seeding import derive_seed, seed_globals, seed_torch
from visionkit.engine.state import RunningTotals, State
from visionkit.errors import DivergedError
from visionkit.losses.objective import compute_loss, create_objective
from visionkit.models import Classifier
from visionkit.models.runtime.batching import to_memory_format
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.models.runtime.onednn import NarrowConvolutionGuard
from visionkit.utils import progress

_PROGRESS_INTERVAL_SECONDS = 1.0


@dataclass
class TrainingLoop:
    """The training loop of one stage.

    Attributes:
        network: The model, or its trainable stages if the output of the frozen stages is cached.
        rebuild_source: Returns a new network and source, since cached features must match restored weights.
        eval_layers: Layers that stay in eval mode.
    """

    state: State
    network: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]
    source: BatchSource
    run_validation: Callable[[], dict[str, float]]
    augmentations: Sequence[BatchAugmentation]
    accumulation_steps: int
    memory_format: torch.memory_format
    autocast_dtype: torch.dtype | None
    device: torch.device
    seed: int
    rebuild_source: Callable[[], tuple[nn.Module, BatchSource]]
    eval_layers: Sequence[nn.Module]

    def __post_init__(self) -> None:
        # Cache `_parameters`, because `zero_grad` traverses the modules or enters the profiler per step.
        optimizer_params = (param for group in self.state.optimizer.param_groups for param in group["params"])
        self._parameters = list(dict.fromkeys([*self.state.model.parameters(), *optimizer_params]))
        self._objective = create_objective(self.state.card.task)
        self._loss_parameters = get_loss_parameters(self.loss, self.state.model)
        self._convolution_guard = NarrowConvolutionGuard() if self.device.type == "cpu" else None

    def run_stage(self) -> None:
        state = self.state
        try:
            self._call_hook("on_train_start")
            self._call_hook("on_restore")
            if state.resume and self._should_continue():
                self.network, self.source = self.rebuild_source()
            if isinstance(self.source, LoaderBatchSource):
                self.source.restore_generators(state.loader_generators)
            # Third-party models may contain layers that a step does not use, such as auxiliary heads.
            architecture = state.card.architecture if isinstance(state.model, Classifier) else None
            is_built_in = architecture is not None and "/" not in architecture.name
            uses_all_parameters = getattr(state.model, "uses_all_parameters", is_built_in)
            self._parallel_network = state.processes.wrap_network(
                self.network, self.device, uses_all_parameters=uses_all_parameters
            )
            state.model.zero_grad()
            if state._micro_batcher.max_size and self._should_continue():
                self._warn_micro_batching()
            while self._should_continue():
                self._run_epoch()
        finally:
            # Also runs after an error or Ctrl-C, so that the best weights are saved and files are closed.
            self._call_hook("on_train_end")
            self._call_hook("on_save", "end")

    def _should_continue(self) -> bool:
        state = self.state
        return state.epoch < state.epochs and not (state.stop and self._count_epoch_steps() <= 0)

    def _run_epoch(self) -> None:
        state = self.state
        start_time = time.perf_counter()
        self._save_generator_states()
        self._train_epoch()
        if not self._count_epoch_steps() and state.stop_now:  # `stop_now` was set before the first step
            return
        loss, mean_score = self._read_totals()
        task = state.card.task
        self._call_hook("on_validation_start")
        self._estimate_statistics()
        state.processes.broadcast_weights(state.model)
        val_metrics = {f"val_{name}": value for name, value in self.run_validation().items()}
        # Check `val_loss` or the weights: the training loss does not reflect divergence in the last step.
        self._require_finite_loss(val_metrics["val_loss"] if val_metrics else self._sum_weights())
        state.metrics = {
            "epoch": len(state.history) + 1,
            "stage": state.stages[-1],
            "train_loss": loss,
            f"train_{task.history_metric}": self._objective.to_history_metric(mean_score, task),
            **val_metrics,
            "lr": state.lr,
            "seconds": round(time.perf_counter() - start_time, 3),
        }
        state.history.append(state.metrics)
        state.epoch += 1
        if not state.stop_now:
            state.step = state.epoch * state.steps_per_epoch
        state.totals = RunningTotals()
        self._save_generator_states()
        progress.log_message(_format_epoch_summary(state))
        self._call_hook("on_epoch_end")
        self._call_hook("on_save", "epoch")

    def _train_epoch(self) -> None:
        state = self.state
        step_count = self._count_epoch_steps()
        state.model.train()
        for layer in self.eval_layers:
            layer.eval()
        if not step_count:
            self._call_hook("on_epoch_start")
        seed = derive_seed(self.seed, len(state.stages), state.epoch)
        # MixUp pairs images across the full batch, so sharding is deferred until after augmentation.
        get_shard = (lambda size: slice(None)) if self.augmentations else state.processes.get_shard
        batches = self.source.iterate_batches(seed, step_count * self.accumulation_steps, get_shard)
        title = f"Epoch {state.epoch + 1}/{state.epochs}"
        with progress.ProgressBar(title, state.steps_per_epoch, initial_count=step_count, unit="step") as bar:
            last_update_time = time.monotonic()
            while not state.stop_now and (group := list(itertools.islice(batches, self.accumulation_steps))):
                self._train_step(group, derive_seed(seed, "step", state.step))
                if time.monotonic() - last_update_time > _PROGRESS_INTERVAL_SECONDS:
                    new_step_count = self._count_epoch_steps()
                    bar.update_progress(new_step_count - step_count, f"loss {self._read_totals()[0]:.4f}")
                    last_update_time = time.monotonic()
                    step_count = new_step_count

    def _train_step(self, batches: list[Batch], seed: int) -> None:
        state = self.state
        processes = state.processes
        seed_torch(seed + processes.rank, self.device)
        augmented_batches = [self._augment_batch(batch, (seed, index)) for index, batch in enumerate(batches)]
        if processes.count == 1:
            batcher = state._micro_batcher
            previous_size = batcher.max_size
            outputs = batcher.retry_on_oom(
                lambda: self._forward_backward(augmented_batches), len(batches[0].labels)
            )
            if batcher.max_size != previous_size:
                self._warn_micro_batching()
        else:  # no out-of-memory retry: retrying on one rank would deadlock the other ranks
            outputs = self._forward_backward(augmented_batches)
        state._step_losses = [(loss, fraction) for loss, _, fraction in outputs]
        for batch, (loss, logits, _) in zip(batches, outputs, strict=True):
            class_logits = logits[:, : len(state.card.classes)]  # further columns are only for the loss
            state.totals.add_batch(loss, self._objective.compute_sample_scores(class_logits, batch.labels))
        # DDP does not average `_loss_parameters` gradients, which are scaled by `processes.count`.
        for parameter in self._loss_parameters:
            if processes.count > 1 and parameter.grad is not None:
                parameter.grad /= processes.count
        state.scaler.unscale_(state.optimizer)
        self._call_hook("on_gradients")
        state.lr = float(state.optimizer.param_groups[0]["lr"])
        state.scaler.step(state.optimizer)
        state.scaler.update()
        self._clear_gradients()
        state.step += 1
        self._call_hook("on_step_end")
        self._call_hook("on_save", "step")

    def _forward_backward(self, batches: Sequence[Batch]) -> list[tuple[Tensor, Tensor, float]]:
        """Backpropagate, and return each batch's scalar loss, (N, num_classes) logits and sample fraction."""
        processes = self.state.processes
        sample_count = sum(len(batch.labels) for batch in batches)
        outputs = []
        if self.state._micro_batcher.max_size:  # an out-of-memory attempt may have left partial gradients
            self._clear_gradients()
        for batch_index, (inputs, targets, indices) in enumerate(batches):
            should_skip_sync = processes.count > 1 and batch_index + 1 < len(batches)
            with self._parallel_network.no_sync() if should_skip_sync else contextlib.nullcontext():  # type: ignore[operator]
                logits = processes.gather_logits(self._compute_logits(inputs), len(targets))
                if logits.ndim == 3:  # multiple heads, each trained independently on the batch
                    head_count = logits.shape[1]
                    head_targets = targets.repeat_interleave(head_count, dim=0)
                    head_indices = None if indices is None else indices.repeat_interleave(head_count)
                    loss = compute_loss(self.loss, logits.flatten(0, 1), head_targets, head_indices)
                    logits = logits.mean(dim=1)
                else:
                    loss = compute_loss(self.loss, logits, targets, indices)
                # Weight each batch by its size, and convert DDP's mean over processes to a sum.
                loss_scale = processes.count * len(targets) / sample_count
                self.state.scaler.scale(loss if loss_scale == 1 else loss * loss_scale).backward()
            outputs.append((loss.detach(), logits.detach(), len(targets) / sample_count))
        return outputs

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        """Map (N, ...) `inputs` to (N, num_classes) logits, checkpointing any micro-batches.

        The loss needs the full batch: class weights, for example, cancel out in a single-class micro-batch.
        """
        state = self.state
        micro_batches = state._micro_batcher.split_batch(inputs) if state.processes.count == 1 else [inputs]
        if len(micro_batches) == 1:
            return self._run_network(inputs)
        seeds = torch.randint(2**31, [len(micro_batches)]).tolist()
        forward = functools.partial(
            checkpoint, self._forward_with_seed, use_reentrant=False, preserve_rng_state=False
        )
        return torch.cat([*map(forward, micro_batches, seeds, strict=True)])

    def _forward_with_seed(self, inputs: Tensor, seed: int) -> Tensor:
        """Map (N, ...) `inputs` to (N, num_classes) logits reproducibly."""
        # `checkpoint` restores neither the MPS fallbacks nor the MPS and NumPy RNGs on recomputation.
        seed_globals(seed)
        seed_torch(seed, self.device)
        with use_mps_fallbacks(self.device):
            return self._run_network(inputs)

    def _warn_micro_batching(self) -> None:
        max_size = self.state._micro_batcher.max_size
        statistics = "its running statistics" if max_size == 1 else "the statistics of each micro-batch"
        progress.log_message(
            "Warning: a full batch does not fit in memory, so gradients are accumulated over micro-batches "
            f"of size at most {max_size}. Batch norm uses {statistics}."
        )

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _run_network(self, inputs: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            if len(inputs) == 1:
                stack.enter_context(use_running_statistics(self.network))
            if guard := self._convolution_guard:
                stack.enter_context(guard)
            if self.autocast_dtype is not None:
                stack.enter_context(torch.autocast(self.device.type, self.autocast_dtype))
            logits = self._parallel_network(to_memory_format(inputs, self.memory_format)).float()
        if guard and not guard.triggered:  # remove an unused guard, which adds overhead to every operator
            self._convolution_guard = None
        return logits

    def _estimate_statistics(self) -> None:
        """Re-estimate norm statistics. Every process runs full batches, so all get the same result."""
        seed = derive_seed(self.seed, len(self.state.stages), self.state.epoch, "statistics")
        with contextlib.closing(self.source.sample_inputs(seed)) as batches:
            micro_batches = itertools.chain.from_iterable(map(self.state._micro_batcher.split_batch, batches))
            converted_batches = (to_memory_format(inputs, self.memory_format) for inputs in micro_batches)
            estimate_running_statistics(self.network, converted_batches)

    def _augment_batch(self, batch: Batch, seed: tuple[int, int]) -> Batch:
        if not self.augmentations:
            return batch
        inputs, labels, indices = batch
        rng = np.random.default_rng(seed)
        num_classes = len(self.state.card.classes)
        original_targets = labels if labels.ndim == 2 else functional.one_hot(labels, num_classes).float()
        targets = original_targets
        for augmentation in self.augmentations:
            inputs, targets = augmentation(inputs, targets, rng)
        shard = inputs[self.state.processes.get_shard(len(labels))]
        return Batch(shard, labels if targets is original_targets else targets, indices)

    def _count_epoch_steps(self) -> int:
        return self.state.step - self.state.epoch * self.state.steps_per_epoch

    def _save_generator_states(self) -> None:
        if isinstance(self.source, LoaderBatchSource):
            self.state.loader_generators = self.source.get_generator_states()

    def _read_totals(self) -> tuple[float, float]:
        loss, accuracy = self.state.totals.compute_means()
        self._require_finite_loss(loss)
        return loss, accuracy

    @torch.no_grad()
    def _sum_weights(self) -> float:
        return float(sum(parameter.sum() for parameter in self._parameters if parameter.requires_grad))

    def _require_finite_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} "
                f"in epoch {len(self.state.history) + 1}, so training stopped. The best weights of earlier "
                "epochs, if any, are kept. Use a lower learning rate or gradient clipping."
            )

    def _call_hook(self, hook: str, *arguments: Any) -> None:
        for callback in self.state.callbacks:
            getattr(callback, hook)(self.state, *arguments)


def _format_epoch_summary(state: State) -> str:
    metrics = state.metrics
    summary = f"{metrics['stage']} {state.epoch}/{state.epochs}: "
    task = state.card.task

    def format_metric(prefix: str, key: str) -> str:
        score = task.get_metric_scale(key).format_value(metrics[f"{prefix}_{key}"])
        return f"loss {metrics[f'{prefix}_loss']:.4f}, {task.metric_names.get(key, key)} {score}"

    summary += format_metric("train", task.history_metric)
    if "val_loss" in metrics:
        summary += f" | validation {format_metric('val', task.primary_metric[0])}"
    return f"{summary} | {metrics['seconds']:.1f} s"
