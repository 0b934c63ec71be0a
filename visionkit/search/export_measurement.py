"""The size and latency of an untrained model's ONNX export."""

import functools
from dataclasses import dataclass

import numpy as np
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.datasets.index_builder import build_image_index
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.deploy.exporter import ExportSource
from visionkit.deploy.onnx.exporter import OnnxExporter
from visionkit.deploy.onnx.latency import measure_cpu_milliseconds, measure_single_core_latency
from visionkit.deploy.onnx.runtime import OnnxSession
from visionkit.deploy.torch_modules import ExportModule
from visionkit.images import Preprocessing
from visionkit.images.preparation import prepare_with_range_check
from visionkit.model_card import ModelCard
from visionkit.ood import OodDetector
from visionkit.recipes.schema import Recipe
from visionkit.runs.training_hashes import build_export_hashes

# The reserve for other system load, and for converting logits to a prediction.
_LATENCY_RESERVE = 1.1
# A conversion with a larger relative error in its features is expected to fail `export`'s check.
_MAX_FEATURE_ERROR = 0.1
_SAMPLE_SIZE = 8


@dataclass(frozen=True)
class ExportMeasurement:
    """The export of an untrained `recipe`. `latency_ms` includes decoding."""

    recipe: Recipe
    preprocessing: Preprocessing
    precision: str
    size_mb: float
    latency_ms: float

    def __str__(self) -> str:
        return (
            f"{self.recipe.model.name} at {self.preprocessing.side} px in {self.precision}, with "
            f"{self.size_mb:.3g} MB and {self.latency_ms:.3g} ms for an image on one core"
        )


class ExportedNetwork:
    """An untrained model's ONNX graph, which is traced once for all precisions."""

    def __init__(
        self, dataset: ImageDataset, recipe: Recipe, model: nn.Module, preprocessing: Preprocessing
    ) -> None:
        self._recipe = recipe
        self._preprocessing = preprocessing = resolve_auto_window(preprocessing, dataset)
        self._pixels, self._decoding_ms = _decode_samples(dataset, preprocessing)
        module = ExportModule(model.eval(), preprocessing, recipe.mirror_average)
        self._convert = functools.partial(OnnxExporter().convert, ExportSource(module, self._pixels))
        [candidate] = self._convert("fp32")
        self._features = OnnxSession(candidate.model)(self._pixels)[1]
        self._card_size = len(_create_model_card(dataset, preprocessing, self._features.shape[1]).to_json())
        self.fp32_measurement = self._measure_content(candidate.model, "fp32")

    def measure_precision(self, precision: str) -> ExportMeasurement:
        """Measure the conversion that `export` is expected to select."""
        for candidate in self._convert(precision):
            error = np.linalg.norm(OnnxSession(candidate.model)(self._pixels)[1] - self._features)
            if error <= _MAX_FEATURE_ERROR * np.linalg.norm(self._features):
                break
        return self._measure_content(candidate.model, precision)

    def _measure_content(self, content: bytes, precision: str) -> ExportMeasurement:
        latency_ms = _LATENCY_RESERVE * (
            self._decoding_ms + measure_single_core_latency(content, self._pixels)
        )
        size_mb = (len(content) + self._card_size) / 1e6
        return ExportMeasurement(self._recipe, self._preprocessing, precision, size_mb, latency_ms)


def _decode_samples(dataset: ImageDataset, preprocessing: Preprocessing) -> tuple[np.ndarray, float]:
    """Return the (num_samples, H, W, C) pixels of some training images, and the mean milliseconds each."""
    indices = dataset.splits["train"]
    sample_indices = indices[np.linspace(0, len(indices) - 1, _SAMPLE_SIZE, dtype=int)]
    images = [dataset.store.images[index] for index in sample_indices.tolist()]

    def decode_images() -> np.ndarray:
        return np.stack([prepare_with_range_check(image, preprocessing)[0] for image in images])

    return decode_images(), measure_cpu_milliseconds(decode_images) / _SAMPLE_SIZE


def _create_model_card(dataset: ImageDataset, preprocessing: Preprocessing, feature_width: int) -> ModelCard:
    """Return a model card as large as that of the trained model's export."""
    features = np.random.default_rng(0).random((200, feature_width), np.float32)
    return ModelCard(
        dataset.classes,
        preprocessing,
        detector=OodDetector.fit(features, features),
        task=dataset.task,
        seen=build_export_hashes(build_image_index(dataset)),
    )
