"""Model evaluation. Each image is counted once, regardless of the number of processes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor

from visionkit.datasets import ImageDataset
from visionkit.engine.data_adapter import DataAdapter
from visionkit.engine.distributed import DistributedContext
from visionkit.engine.memory_format import apply_memory_format
from visionkit.engine.results import Result
from visionkit.models.runtime.micro_batching import MicroBatcher
from visionkit.models.runtime.runner import InferenceRunner, get_batch_size
from visionkit.tasks import Task
from visionkit.utils import progress

MetricFunction = Callable[[np.ndarray, np.ndarray], float]


@dataclass
class Evaluator:
    loss: Callable[[Tensor, Tensor], Tensor]
    task: Task
    metrics: Mapping[str, MetricFunction]
    processes: DistributedContext
    device: torch.device
    _micro_batcher: MicroBatcher = field(default_factory=MicroBatcher)

    @torch.no_grad()
    def compute_logits(self, data_adapter: DataAdapter, indices: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """Return CPU logits (N, num_classes) and targets (N, ...) for the (N,) `indices` or all images."""
        batch_size = get_batch_size(data_adapter.preprocessing, self.device)
        source = data_adapter.create_source(indices, batch_size * self.processes.count)
        network = data_adapter.network
        data_adapter.model.eval()
        if data_adapter.memory_format is None:
            data_adapter.memory_format, _ = apply_memory_format(network, source.get_example_input())
        runner = InferenceRunner(
            network, self.device, memory_format=data_adapter.memory_format, micro_batcher=self._micro_batcher
        )
        logits, labels = [], []
        with progress.ProgressBar("Evaluating", len(source), unit="batch") as bar:
            for inputs, batch_targets, _ in source.iterate_batches(0, 0, self.processes.get_shard):
                [batch_logits] = runner.run_batch(inputs)
                logits.append(self.processes.gather_logits(batch_logits.float(), len(batch_targets)))
                labels.append(batch_targets)
                bar.update_progress(1)
        return torch.cat(logits).cpu(), torch.cat(labels).cpu()

    @torch.no_grad()
    def evaluate_model(self, data_adapter: DataAdapter, indices: np.ndarray | None) -> Result:
        logits, source_targets = self.compute_logits(data_adapter, indices)
        task = self.task
        labels = task.to_labels(source_targets.numpy())
        task.validate_labels(labels, logits.shape[1])
        probabilities, predictions = task.predict_uncalibrated(logits.numpy())
        targets = torch.from_numpy(task.to_targets(labels))
        scores = {
            "loss": float(self.loss(logits.to(self.device), targets.to(self.device))),
            **task.compute_metrics(labels, probabilities, predictions),
        }
        user_scores = {name: float(metric(labels, probabilities)) for name, metric in self.metrics.items()}
        paths = None
        if isinstance(dataset := data_adapter.data, ImageDataset):
            indices = np.flatnonzero(dataset.readable) if indices is None else indices
            paths = [dataset.paths[index] for index in indices]
        result_fields = {attribute.name for attribute in fields(Result)}
        scores_by_field = dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1"), math.nan) | scores
        return Result(
            n=len(labels),
            **{name: score for name, score in scores_by_field.items() if name in result_fields},
            metrics=scores | user_scores,
            logits=logits.numpy(),
            probabilities=probabilities,
            labels=labels,
            predictions=predictions,
            paths=paths,
        )
