"""The job that prunes a parent run's model and retrains it to recover accuracy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionkit.datasets import ImageDataset
from visionkit.datasets.loader import run_duplicate_search
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.models.pruning import Pruner, count_operations
from visionkit.models.runtime.batching import Normalizer, compute_inference_batch_size
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.schema import NestedDict
from visionkit.search.continuation.comparison import compare_with_parent
from visionkit.search.continuation.jobs import build_child_job, ensure_validation_split
from visionkit.search.continuation.recipes import build_child_recipe, build_finetuning_recipe, should_crossfit
from visionkit.utils import progress

_CALIBRATION_SAMPLE_SIZE = 512


def build_prune_job(
    parent: ParentRun, keep_fraction: float, old_data: Any, device: torch.device
) -> tuple[TrainingJob, RunOrigin]:
    parent_model = parent.load_model().to(device)
    height, width, channels = parent.preprocessing.shape
    example_input = torch.zeros(1, channels, height, width, device=device)
    pruner = Pruner(parent_model, example_input, keep_fraction)
    dataset, search_result = parent.load_dataset(old_data)
    dataset = run_duplicate_search(dataset)
    dataset.report_findings()
    test_indices = dataset.splits["test"]
    parent_scorer = DatasetScorer.from_model(parent_model, parent.model_card, dataset, device)
    parent_predictions = parent_scorer.predict(test_indices)
    is_crossfit = should_crossfit(parent, ignore_overrides=False)
    base_recipe = parent.recipe
    if not is_crossfit:
        base_recipe = build_finetuning_recipe(
            parent, parent_model, len(dataset.splits["train"]), freeze=False
        )
    corrections = parent.collect_correction_hashes(search_result)
    recipe = build_child_recipe(parent, base_recipe, corrections, keep=keep_fraction)
    model = pruner.prune_channels(_iterate_calibration_batches(dataset, parent.preprocessing, device))
    if not is_crossfit:
        dataset = ensure_validation_split(parent, dataset, model, device, corrections)
    models = {"before": parent_model, "after": model}
    model_sizes = {
        "operations": {name: count_operations(module, example_input) for name, module in models.items()},
        "parameters": {
            name: sum(weight.numel() for weight in module.parameters()) for name, module in models.items()
        },
    }

    def compute_metrics(model_card: ModelCard) -> NestedDict:
        predictions = DatasetScorer.from_model(model, model_card, dataset, device).predict(test_indices)
        comparison, lines = compare_with_parent(dataset, test_indices, parent_predictions, predictions)
        metrics = {
            "from": str(parent.directory),
            "keep": keep_fraction,
            **model_sizes,
            "old_test": comparison,
        }
        return {"prune": metrics, "changes": [_describe_size_reduction(model_sizes), *lines]}

    title = f"{parent.directory.path.name}, pruned"
    origin = RunOrigin(title, parent.get_data_source(old_data), metrics_callback=compute_metrics)
    return build_child_job(parent, recipe, dataset, model, search_result, device), origin


def _iterate_calibration_batches(
    dataset: ImageDataset, preprocessing: Preprocessing, device: torch.device
) -> Iterator[Tensor]:
    indices = np.sort(
        np.random.default_rng(0).permutation(dataset.splits["train"])[:_CALIBRATION_SAMPLE_SIZE]
    )
    pixels = dataset.store.get_pixels(preprocessing)
    normalize = Normalizer(preprocessing, device)
    batch_size = compute_inference_batch_size(preprocessing.size, device)
    with progress.ProgressBar("Selecting channels", len(indices)) as progress_bar:
        for start in range(0, len(indices), batch_size):
            yield (batch := normalize(torch.from_numpy(pixels[indices[start : start + batch_size]])))
            progress_bar.update_progress(len(batch))


def _describe_size_reduction(sizes: NestedDict) -> str:
    operations, parameters = (
        f"from {size['before']:,} to {size['after']:,} ({size['after'] / size['before']:.1%})"
        for size in (sizes["operations"], sizes["parameters"])
    )
    return f"Pruning reduced the multiply-adds per image {operations}, and the parameters {parameters}."
