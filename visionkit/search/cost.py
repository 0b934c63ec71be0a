"""Time estimates from short measurements on this machine, and the division of a time limit."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.engine.distributed import DistributedContext
from visionkit.engine.memory_format import apply_memory_format, select_autocast_dtype
from visionkit.engine.seeding import preserve_rng_state
from visionkit.errors import ImageError, OptionError
from visionkit.images import Preprocessing
from visionkit.images.preparation import prepare_with_range_check
from visionkit.models import Classifier
from visionkit.models.architectures.patch_units import PatchUnits
from visionkit.models.runtime.batching import to_memory_format
from visionkit.models.runtime.inference import optimize_for_inference
from visionkit.models.runtime.onednn import NarrowConvolutionGuard
from visionkit.models.runtime.runner import InferenceRunner, get_batch_size, prepare_inputs
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes.schema import Recipe
from visionkit.registry import build
from visionkit.utils.time_limit import TimeLimit, format_duration

_DECODE_SAMPLE_SIZE = 12
_ASSUMED_FOLD_COUNT = 5  # for a `folds` column, whose values are not counted here
_SMALL_BATCH_SIZE = 4
# A measurement shorter than this is repeated with a full batch, which is more efficient.
_MAX_FULL_BATCH_SECONDS = 0.3
# Measured costs of the steps that do not run a network. They hardly depend on the device.
_REPORT_SECONDS = 5.0
_AUDIT_SECONDS_PER_IMAGE = 0.003
_SETUP_SECONDS = 2.0
# The report's heatmaps and the latency measurements cost about as much as predicting this many images.
_HEATMAP_EQUIVALENT_IMAGES = 60
# Training in stages computes the features of this many training images for the OOD detector.
_OOD_IMAGE_COUNT = 256
_NORM_STATISTICS_IMAGES = 512
# The multiply-adds of a patch head's steps are less efficient than one large matrix product.
_PATCH_HEAD_OVERHEAD = 3.0


def count_repeats(recipe: Recipe) -> int:
    """Return how often `recipe` trains its model: once, and once more for each fold."""
    return 1 + (_ASSUMED_FOLD_COUNT if isinstance(recipe.folds, str) else recipe.folds or 0)


@dataclasses.dataclass
class CostModel:
    """Estimates of wall-clock seconds. Rank zero measures, so that all processes decide alike."""

    device: torch.device
    time_limit: TimeLimit | None = None

    def __post_init__(self) -> None:
        self._distributed = DistributedContext(self.device)
        self._inference_seconds: dict[tuple[str, bool], float] = {}

    @property
    def remaining_seconds(self) -> float:
        time_limit = self.time_limit
        if time_limit is None:
            return math.inf
        return self._distributed.run_on_rank_zero(lambda: time_limit.remaining_seconds)

    @cached_property
    def operations_per_second(self) -> float:
        """The multiply-adds per second of a large matrix product, which few networks exceed."""
        size = 512 if self.device.type == "cpu" else 4096
        matrix = torch.ones(size, size, device=self.device)
        return size**3 / self._measure_seconds(lambda: matrix @ matrix)

    def require_minimum(self, dataset: ImageDataset) -> None:
        """Raise unless the time limit suffices for the audit, the least expensive model and the report."""
        if self.time_limit is None:
            return
        image_seconds = _AUDIT_SECONDS_PER_IMAGE / (10 if dataset.store.has_small_images else 1)
        image_seconds += self._measure_decoding(dataset)
        if not dataset.store.has_small_images:
            with torch.random.fork_rng(devices=[]):
                model = build("model", FEATURE_MODEL, num_classes=2, pretrained=False)
            image_seconds += self._measure_inference(model, Preprocessing(), reduced_precision=False)
        seconds = len(dataset) * image_seconds + _SETUP_SECONDS + _REPORT_SECONDS
        if (shortfall := seconds - self.remaining_seconds) > 0:
            raise self.create_shortfall_error(shortfall, f"{len(dataset):,} images")

    def create_shortfall_error(self, shortfall: float, subject: str) -> OptionError:
        """Return the error that names the least time limit, which is `shortfall` seconds longer."""
        assert self.time_limit is not None
        # The suggestion has a reserve, so that the measurement of the next attempt accepts it.
        minimum = format_duration(1.15 * (self.time_limit.seconds + shortfall))
        return OptionError(
            f"`time_limit` must be at least {minimum} for {subject} on this machine; got "
            f"{self.time_limit.seconds:g}s."
        )

    def estimate_inference(self, job: TrainingJob, *, reduced_precision: bool = False) -> float:
        """Return the seconds per image of `job.model`."""
        key = (repr((job.recipe.model, job.preprocessing.shape)), reduced_precision)
        if key not in self._inference_seconds:
            self._inference_seconds[key] = self._measure_inference(
                job.model, job.preprocessing, reduced_precision=reduced_precision
            )
        return self._inference_seconds[key]

    def estimate_crossfit(self, job: TrainingJob) -> float:
        """Return the seconds to extract the features of the non-test images and fit the heads."""
        image_count = len(job.data) - len(job.data.splits["test"])
        seconds = _SETUP_SECONDS + image_count * self.estimate_inference(job, reduced_precision=True)
        if job.preprocessing.shape != job.data.store.audit_preprocessing.shape:
            seconds += len(job.data) * self._measure_decoding(job.data)
        for units in (module for module in job.model.modules() if isinstance(module, PatchUnits)):
            stage, epochs = job.recipe.allocate_epochs()[0]
            operation_count = epochs * stage.passes * units.patch_value_count * units.layer.out_features
            seconds += image_count * operation_count * _PATCH_HEAD_OVERHEAD / self.operations_per_second
        return seconds

    def estimate_epoch(self, job: TrainingJob) -> float:
        """Return the seconds of one epoch of the last stage, with its validation."""
        stage, _ = job.recipe.allocate_epochs()[-1]
        model = copy.deepcopy(job.model).to(self.device)
        if stage.freeze is not None and isinstance(model, Classifier):
            model.freeze(stage.freeze)

        sample = prepare_inputs(
            np.zeros((2, *job.preprocessing.shape), np.uint8), job.preprocessing, self.device
        )
        memory_format, _ = apply_memory_format(model.eval(), sample)
        dtype = select_autocast_dtype(job.recipe.precision, self.device, sample, model)
        model.train()

        def run_step(pixels: np.ndarray) -> None:
            inputs = to_memory_format(prepare_inputs(pixels, job.preprocessing, self.device), memory_format)
            with NarrowConvolutionGuard(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                logits = model(inputs)
            if logits.requires_grad:
                logits.sum().backward()

        train_count, val_count = (len(job.data.splits[name]) for name in ("train", "val"))
        # On a GPU, a step's time hardly depends on its batch size, so a larger batch would understate it.
        batch_size = stage.batch_size or job.recipe.batch_size
        step_seconds = self._measure_per_image(run_step, job.preprocessing, batch_size)
        has_batch_norm = any(
            isinstance(layer, nn.BatchNorm2d) and layer.training for layer in model.modules()
        )
        inference_count = val_count + (min(train_count, _NORM_STATISTICS_IMAGES) if has_batch_norm else 0)
        return stage.passes * train_count * step_seconds + inference_count * self.estimate_inference(job)

    def estimate_evaluation(self, job: TrainingJob) -> float:
        """Return the seconds that `job.model` adds to calibration, testing and the report."""
        image_count = len(job.data.splits["test"]) + _HEATMAP_EQUIVALENT_IMAGES
        if not job.recipe.crossfit:  # includes the validation of an epoch that the deadline interrupts
            image_count += 2 * len(job.data.splits["val"]) + _OOD_IMAGE_COUNT + _NORM_STATISTICS_IMAGES
        return image_count * self.estimate_inference(job) * (2 if job.recipe.mirror_average else 1)

    def compute_budget(self, recipe: Recipe, reserved_seconds: float) -> float:
        """Return the seconds available for training one model, after the report and `reserved_seconds`."""
        return (self.remaining_seconds - _REPORT_SECONDS) / count_repeats(recipe) - reserved_seconds

    def _measure_inference(
        self, model: nn.Module, preprocessing: Preprocessing, *, reduced_precision: bool
    ) -> float:
        network = optimize_for_inference(model, self.device, reduced_precision=reduced_precision)
        runner = InferenceRunner(network, self.device, preprocessing)
        return self._measure_per_image(runner.run_batch, preprocessing)

    def _measure_per_image(
        self, process: Callable[[np.ndarray], object], preprocessing: Preprocessing, max_batch_size: int = 64
    ) -> float:
        def measure_batch(batch_size: int) -> float:
            pixels = np.random.default_rng(0).integers(
                256, size=(batch_size, *preprocessing.shape), dtype=np.uint8
            )
            return self._measure_seconds(lambda: process(pixels)) / batch_size

        full_batch_size = max(2, min(get_batch_size(preprocessing, self.device), max_batch_size))
        seconds = measure_batch(min(_SMALL_BATCH_SIZE, full_batch_size))
        is_short = seconds * _SMALL_BATCH_SIZE < _MAX_FULL_BATCH_SECONDS
        return measure_batch(full_batch_size) if is_short else seconds

    def _measure_decoding(self, dataset: ImageDataset) -> float:
        preprocessing = dataset.store.audit_preprocessing
        indices = range(0, len(dataset), -(-len(dataset) // _DECODE_SAMPLE_SIZE))

        def decode_sample() -> None:
            for index in indices:
                with contextlib.suppress(ImageError):
                    prepare_with_range_check(dataset.store.images[index], preprocessing)

        return self._measure_seconds(decode_sample) / len(indices) / min(torch.get_num_threads(), 4)

    def _measure_seconds(self, action: Callable[[], object]) -> float:
        """Return the duration of the second call of `action`, because the first compiles kernels."""

        def time_call() -> float:
            start_time = time.perf_counter()
            action()
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            return time.perf_counter() - start_time

        with preserve_rng_state(self.device):
            return self._distributed.run_on_rank_zero(lambda: min(time_call(), time_call()))
