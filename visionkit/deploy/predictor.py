"""Inference on images, independent of the backend that runs the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from visionkit.deploy.backend import InferenceBackend, ModelOutputs
from visionkit.deploy.batch_inference import DecodedImage, InferenceBatch, decode_model_input, iterate_batches
from visionkit.deploy.drift import DriftResult, detect_drift
from visionkit.deploy.postprocessing import create_predictions
from visionkit.errors import (
    DataError,
    ImageError,
    ModelError,
    OptionError,
    format_suggestion,
    translate_import_errors,
)
from visionkit.images import ImageLike, Preprocessing, prepare, visible
from visionkit.model_card import ModelCard
from visionkit.prediction import (
    Prediction,
    ReviewReason,
    is_model_input,
    predict_from_logits,
    require_finite_outputs,
)
from visionkit.tasks import ClassificationTask
from visionkit.utils.inputs import convert_to_array, to_image_like

if TYPE_CHECKING:
    from torch import Tensor, nn


class Predictor:
    """A trained model with its preprocessing, calibration and operating point, as returned by `load`."""

    def __init__(
        self, model_card: ModelCard, backend: InferenceBackend, origin: object = "The model"
    ) -> None:
        self.card = model_card
        self.backend = backend
        self.origin = origin

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @property
    def is_thread_safe(self) -> bool:
        return getattr(self.backend, "is_thread_safe", False)

    @property
    def preprocessing(self) -> Preprocessing:
        if self.card.preprocessing is None:
            raise ModelError(
                f"{self.origin} was trained on preprocessed tensors, so it cannot preprocess images. "
                "Pass such tensors, or train with Engine(..., preprocessing=Preprocessing(...))."
            )
        return self.card.preprocessing

    def predict(self, images: Any) -> list[Prediction]:
        """Return one prediction per image, in order. The prediction for an unreadable image has `error` set.

        Args:
            images: File or directory paths, bytes, binary file objects, PIL images or RGB or grayscale
                arrays, singly or in an iterable. A float tensor is passed to the model unchanged if it was
                trained on preprocessed tensors, and is otherwise treated as images.
        """
        return list(self.stream(images))

    def stream(self, images: Any) -> Iterator[Prediction]:
        """Yield the predictions of `predict` lazily, in constant memory."""
        for batch in self._iterate_batches(images):
            paths = [
                os.fspath(image) if isinstance(image, str | os.PathLike) else None for image in batch.images
            ]
            path_statuses = list(zip(paths, batch.statuses, strict=True))
            readable_statuses = [
                (path, status) for path, status in path_statuses if not isinstance(status, ImageError)
            ]
            predictions = (
                create_predictions(self.card, batch.outputs, readable_statuses, self.origin)
                if batch.outputs
                else iter(())
            )
            for path, status in path_statuses:
                if isinstance(status, ImageError):
                    yield Prediction(
                        path, error=status.reason, needs_review=True, review_reasons=["unreadable"]
                    )
                else:
                    yield next(predictions)

    def embed(self, images: Any) -> np.ndarray:
        """Return the float32 features (num_images, num_features) that the head receives for `images`.

        Raises:
            ImageError: An image is unreadable, so the rows would not align with `images`.
        """
        embeddings = []
        for _, embedding in self.embeddings(images):
            if isinstance(embedding, ImageError):
                raise embedding
            embeddings.append(embedding)
        if not embeddings:
            raise DataError("`images` contains no images to embed. Pass at least one.")
        return np.stack(embeddings)

    def embeddings(self, images: Any) -> Iterator[tuple[Any, np.ndarray | ImageError]]:
        """Yield each image with its features, of shape (num_features,), or with its decoding error."""
        for batch in self._iterate_batches(images):
            rows = iter(require_finite_outputs(batch.outputs.features, self.origin) if batch.outputs else ())
            for image, status in zip(batch.images, batch.statuses, strict=True):
                yield image, status if isinstance(status, ImageError) else next(rows)

    def detect_drift(self, images: Any) -> DriftResult:
        """Test whether at least 10 `images`, as for `predict`, differ from the model's held-out images."""
        return detect_drift(self.card, self._iterate_batches(images), self.origin)

    @property
    def transform(self) -> Callable[[Any], Tensor]:
        """The preprocessing for `module`: a PIL image, path or array to (channels, height, width)."""
        with translate_import_errors("A transform"):
            from visionkit.deploy.torch_modules import PreprocessingTransform

        return PreprocessingTransform(self.preprocessing)

    @cached_property
    def module(self) -> nn.Module:
        """A CPU copy of the model in eval mode, from (batch_size, channels, height, width) to logits.

        The logits are calibrated: their softmax (sigmoid if multi-label) equals `predict`'s probabilities.
        """
        self.card.reject_cases("`module`")
        if (model := getattr(self.backend, "model", None)) is None:
            raise ModelError(f"{self.origin} is an export, with no PyTorch module. Load the run directory.")
        from visionkit.deploy.torch_modules import CalibratedModel

        return CalibratedModel(model, self.card)

    def _iterate_batches(self, images: Any) -> Iterator[InferenceBatch]:
        batch_size = self.backend.batch_size
        is_gray_image = isinstance(images, np.ndarray) and images.ndim == 2 and self.card.preprocessing
        if self.card.takes_tensors and is_model_input(images) and not is_gray_image:
            for start in range(0, len(images), batch_size):
                inputs = convert_to_array(images[start : start + batch_size])
                yield InferenceBatch([*inputs], [[] for _ in inputs], self.backend(inputs))
            return
        yield from iterate_batches(self.backend, images, self.preprocessing)

    def explain(
        self, image: ImageLike | IO[bytes], label: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 input (height, width, channels) and its Grad-CAM map (height, width) in [0, 1].

        `visionkit.plots.overlay_heatmap` blends the two. A multi-band image is reduced to its first 3 bands.

        Args:
            image: A single image.
            label: The class to explain. Defaults to the most probable predicted class.
        """
        pixels = prepare(to_image_like(image), self.preprocessing)[None]
        if label is not None and label not in self.classes:
            hint = format_suggestion(label, self.classes)
            raise OptionError(f"`label` must be one of the model's classes; got {label!r}.{hint}")
        if label is None and isinstance(task := self.card.task, ClassificationTask):
            probabilities, predicted_labels = predict_from_logits(self.backend(pixels).logits, self.card)
            is_predicted = task.to_label_matrix(predicted_labels, len(self.classes))
            class_indices = (probabilities + 2 * is_predicted).argmax(axis=1)  # predicted classes rank first
        else:
            class_indices = np.array([self.classes.index(label or self.classes[0])])
        return visible(pixels[0]), self.backend.compute_heatmaps(pixels, class_indices)[0]

    def decode_image(self, image: ImageLike) -> DecodedImage:
        """Return the input of `predict_decoded` for `image`, or raise `ImageError`. This is thread-safe."""
        return decode_model_input(image, self.preprocessing)

    def predict_decoded(self, images: list[DecodedImage]) -> tuple[list[Prediction], ModelOutputs]:
        """Return the predictions and raw outputs for one batch of `images`."""
        self.card.reject_cases("`predict_decoded`")
        outputs = self.backend(np.stack([pixels for pixels, _ in images]))
        inputs: list[tuple[str | None, list[ReviewReason]]] = [(None, reasons) for _, reasons in images]
        return list(create_predictions(self.card, outputs, inputs, self.origin)), outputs
