"""Selection of the model, input size and export precision that meet a size and a latency limit."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.deploy.onnx.latency import measure_cpu_milliseconds
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models.layers import run_dummy_input
from visionkit.models.pruning import count_operations
from visionkit.pipeline.leaderboard import measure_size_mb
from visionkit.recipes import components
from visionkit.recipes.schema import ComponentConfig, ExportConfig, PreprocessingConfig, Recipe, create_config
from visionkit.registry import get_registry
from visionkit.search import from_scratch
from visionkit.search.candidate import set_input_size
from visionkit.search.export_measurement import ExportedNetwork, ExportMeasurement
from visionkit.search.finetuning_candidates import COVARIANCE_MODEL
from visionkit.search.frozen_candidates import select_covariance_options, select_transformer_options
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.utils import progress

# In descending order of expected accuracy, as are the input sizes of each model.
SMALL_MODELS = (COVARIANCE_MODEL, "mobilenet_shallow")
_SIZES_BY_MODEL = {
    "ensemble": (224,),
    COVARIANCE_MODEL: (224, 192, 160, 128),
    "mobilenet_shallow": (224, 160, 128, 96, 64),
    from_scratch.COMPACT_MODEL_NAME: (64,),
}
_REDUCED_SIZES = (192, 160, 128, 96, 64, 32)
_MAX_SMALL_IMAGE_INPUT_SIZE = 160
_MATRIX_SIZE = 256
# Upper bounds on the factors by which a precision reduces the size and the latency of an fp32 export.
_MAX_GAINS_BY_PRECISION = {"fp32": (1.0, 1.0), "fp16": (2.0, 1.0), "int8": (4.0, 4.0)}


def apply_export_limits(builder: RecipeBuilder, model_names: Sequence[str]) -> RecipeBuilder:
    """Return a builder with the first model, input size and precision that meet the `export` limits.

    The user's model replaces `model_names`, and a specified size or precision is kept.

    Raises:
        OptionError: Nothing meets the limits. The message names the closest option.
    """
    recipe = builder.user_recipe
    if not (recipe.export and (recipe.export.max_size or recipe.export.max_latency)):
        return builder
    if recipe.candidates:
        raise OptionError(
            "`max_size` and `max_latency` select the model, so they exclude `candidates`; got "
            f"{','.join(recipe.candidates)}. Pass one of them as --model."
        )
    if recipe.model.name or from_scratch.get_reason(builder):
        model_names = [recipe.model.name or from_scratch.COMPACT_MODEL_NAME]
    selector = _ExportSelector(builder, recipe.export)
    measurement = DistributedContext(builder.device).run_on_rank_zero(
        lambda: selector.select_export(model_names)
    )
    limits = recipe.export.replace_fields(precision=measurement.precision)
    builder = RecipeBuilder(
        measurement.recipe.replace_fields(export=limits), builder.data, builder.cost_model
    )
    builder.add_reason(f"The limits on the export select {measurement}.")
    return builder


def create_covariance_config(dataset: ImageDataset, max_size: float | None) -> ComponentConfig:
    """Return a `mobilenet_covariance` whose head, which exports keep in float32, fits in `max_size / 2`."""
    max_width = 1e6 * (max_size or math.inf) / (2 * torch.float32.itemsize * dataset.num_classes)
    return create_config(COVARIANCE_MODEL, **select_covariance_options(len(dataset), max_width))


@dataclass
class _ExportSelector:
    """A search that exports real networks, and skips those that a lower bound already rules out."""

    builder: RecipeBuilder
    limits: ExportConfig

    def select_export(self, model_names: Sequence[str]) -> ExportMeasurement:
        measurements = []
        for name in model_names:
            for measurement in self._measure_model(name, is_last_model=name == model_names[-1]):
                progress.log_message(f"Measured {measurement}.")
                if self._compute_excess(measurement.size_mb, measurement.latency_ms) <= 1:
                    return measurement
                measurements.append(measurement)
        closest = min(measurements, key=lambda item: self._compute_excess(item.size_mb, item.latency_ms))
        limit_texts = [
            f"{name}={value:g}{unit}"
            for name, unit in (("max_size", "MB"), ("max_latency", "ms"))
            if (value := getattr(self.limits, name))
        ]
        raise OptionError(f"No model meets {' and '.join(limit_texts)}. The closest is {closest}.")

    def _compute_excess(self, size_mb: float, latency_ms: float) -> float:
        """Return the larger of the two ratios to the limits."""
        limits = self.limits
        return max(size_mb / (limits.max_size or math.inf), latency_ms / (limits.max_latency or math.inf))

    def _measure_model(self, name: str, *, is_last_model: bool) -> Iterator[ExportMeasurement]:
        """Yield the exports that may meet the limits. The last option is measured in any case."""
        options = [*self._build_options(name)]
        gains = dict(_MAX_GAINS_BY_PRECISION)
        precisions = [self.limits.precision] if self.limits.precision else [*gains]
        # Lower bounds for an fp32 export. They and `gains` are replaced by measurements.
        size_mb, latency_per_pixel = self._estimate_lower_bounds(*options[-1][1:])
        for recipe, model, preprocessing in options:
            pixel_count = math.prod(preprocessing.shape)
            is_required = is_last_model and model is options[-1][1]
            network = None
            for precision in precisions:
                size_gain, speedup = gains[precision]
                min_excess = self._compute_excess(
                    size_mb / size_gain, latency_per_pixel * pixel_count / speedup
                )
                if min_excess > 1 and not (is_required and precision in (precisions[0], precisions[-1])):
                    continue
                network = network or ExportedNetwork(self.builder.data, recipe, model, preprocessing)
                fp32 = network.fp32_measurement
                measurement = fp32 if precision == "fp32" else network.measure_precision(precision)
                size_mb = fp32.size_mb
                latency_per_pixel = fp32.latency_ms / pixel_count
                gains[precision] = (size_mb / measurement.size_mb, fp32.latency_ms / measurement.latency_ms)
                yield measurement

    def _estimate_lower_bounds(self, model: nn.Module, preprocessing: Preprocessing) -> tuple[float, float]:
        """Return the megabytes of the weights, and the milliseconds per input value at the peak speed."""
        height, width, channels = preprocessing.shape
        image = torch.zeros(1, channels, height, width)
        matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE)
        # The factor allows for ONNX Runtime's kernels, which can be twice as fast as torch's.
        operation_ms = measure_cpu_milliseconds(lambda: matrix @ matrix) / (2 * _MATRIX_SIZE**3)
        return measure_size_mb(model), operation_ms * count_operations(model, image) / image.numel()

    def _build_options(self, name: str) -> Iterator[tuple[Recipe, nn.Module, Preprocessing]]:
        """Yield the untrained model `name` at each input size that it supports, in descending order."""
        builder = self.builder.copy(model=self.builder.user_recipe.model.replace_fields(name=name))
        store = builder.data.store
        covariance_config = create_covariance_config(builder.data, self.limits.max_size)
        builder.set_defaults(model=covariance_config)
        if not self.builder.user_recipe.model.name:  # the usual blend of the plan `auto`
            transformer_options = select_transformer_options(len(builder.data))
            members = [covariance_config.model_dump(), {"name": "dinov2_patches", **transformer_options}]
            builder.set_defaults(model=create_config("ensemble", members=members))
        builder.set_defaults(mirror_average=False)  # test-time augmentation would double the latency
        if store.channels not in (1, 3):
            builder.set_defaults(preprocessing=PreprocessingConfig(channels=store.channels))
        base_recipe = builder.recipe
        model, preprocessing = components.build_model(base_recipe, builder.data.num_classes)
        if builder.is_user_specified("preprocessing.size", "preprocessing.crop_from", "model.image_size"):
            yield base_recipe, model, preprocessing
            return
        default_sizes = [preprocessing.size, *(size for size in _REDUCED_SIZES if size < preprocessing.size)]
        max_size = (
            _MAX_SMALL_IMAGE_INPUT_SIZE if getattr(model, "pretrained", False) else max(store.typical_size)
        )
        sizes = _SIZES_BY_MODEL.get(name, default_sizes)
        for size in dict.fromkeys(min(size, max_size) if store.has_small_images else size for size in sizes):
            builder.recipe = base_recipe
            if "image_width" in get_registry("model").get_parameters(name):
                set_input_size(builder, size)
            builder.set_defaults(preprocessing=PreprocessingConfig(size=size))
            with contextlib.suppress(OptionError, RuntimeError):  # the model does not support `size`
                model, preprocessing = components.build_model(builder.recipe, builder.data.num_classes)
                run_dummy_input(model, preprocessing.channels, preprocessing.size, preprocessing.width)
                yield builder.recipe, model, preprocessing
