"""The server's upload processing, independent of HTTP."""

import base64
import dataclasses
import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visionkit.deploy.predictor import Predictor
from visionkit.deploy.server.feedback import open_feedback_store
from visionkit.deploy.server.monitoring import DecodedUpload
from visionkit.errors import ImageError, ModelError
from visionkit.images import Preprocessing, prepare, visible
from visionkit.images.decoding import read_image_metadata
from visionkit.model_card import ModelCard
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.perceptual_hash import compute_perceptual_hashes
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.utils.schema import encode_record
from visionkit.web.limits import Limits

_PREVIEW_SIZE = 448
_DIGEST_LENGTH = 16  # must match the digests in a run's image index


class TooManyPixelsError(ImageError):
    """An image exceeds the server's pixel limit."""


class PredictionService:
    """Upload handlers. Only `decode_upload` is thread-safe: Grad-CAM registers hooks on the model."""

    def __init__(self, predictor: Predictor, feedback_directory: Path | None, limits: Limits) -> None:
        preprocessing = predictor.preprocessing
        if preprocessing.mask_blend:
            raise ModelError(
                "This model requires image masks, which uploads lack; "
                f"got `mask_blend` = {preprocessing.mask_blend}. Use `load` in Python."
            )
        self.predictor = predictor
        self.limits = limits
        self.feedback_store = (
            None if feedback_directory is None else open_feedback_store(feedback_directory, predictor.card)
        )
        self._holdout_hashes = _load_holdout_hashes(predictor) if self.feedback_store else frozenset()
        self._model_metadata = _get_model_metadata(predictor.card)
        predictor.embed([np.zeros(preprocessing.shape, np.uint8)])  # warm-up: the first call is slow

    def describe_model(self) -> dict[str, Any]:
        return {
            **self._model_metadata,
            "new_classes": self.feedback_store.list_new_classes() if self.feedback_store else [],
            "feedback": self.feedback_store is not None,
            "max_megabytes": self.limits.megabytes,
            "max_megapixels": self.limits.megapixels,
        }

    def decode_upload(self, content: bytes, file_name: str) -> DecodedUpload:
        size = self._validate_image_size(content, file_name)
        return DecodedUpload(self.predictor.decode_image(content), size)

    def explain_image(self, content: bytes, file_name: str, label: str | None) -> dict[str, str | None]:
        """Return the Grad-CAM overlay and a JPEG preview, because browsers cannot display TIFF or DICOM."""
        original_size = self._validate_image_size(content, file_name)
        preprocessing = self.predictor.preprocessing
        # Restore the original aspect ratio, unless the model's input is a centre crop.
        aspect_size = preprocessing.shape[1::-1] if preprocessing.crop_from else original_size
        width, height = (max(1, round(_PREVIEW_SIZE * length / max(aspect_size))) for length in aspect_size)
        try:
            pixels, heatmap = self.predictor.explain(content, label)
        except ModelError:  # an export, or a model without feature maps
            pixels = visible(prepare(content, preprocessing))
            heatmap = None
        if not preprocessing.crop_from and preprocessing.channels in (1, 3):
            # Decode again at the preview size, which is sharper than upscaling the model's input.
            pixels = prepare(content, dataclasses.replace(preprocessing, size=height, width=width))
        pixels = pixels.squeeze(2) if pixels.shape[2] == 1 else pixels
        preview = Image.fromarray(pixels).resize((width, height))
        preview_url = _encode_data_url(preview)
        if heatmap is None or not heatmap.any():
            return {"image": preview_url, "grad_cam": None if heatmap is None else preview_url}
        from visionkit.plots import overlay_heatmap

        overlay = Image.fromarray(overlay_heatmap(np.asarray(preview), heatmap))
        return {"image": preview_url, "grad_cam": _encode_data_url(overlay)}

    def save_correction(self, content: bytes, file_name: str, correction: Any) -> dict[str, Any]:
        assert self.feedback_store is not None
        original_size = self._validate_image_size(content, file_name)
        prepare(content, self.predictor.preprocessing)  # a valid header may precede corrupt pixel data
        upload_hashes = _compute_upload_hashes(content, max(original_size), self.predictor.preprocessing)
        is_holdout = not self._holdout_hashes.isdisjoint(upload_hashes)
        return self.feedback_store.add_correction(content, file_name, correction) | {"held_out": is_holdout}

    def _validate_image_size(self, content: bytes, file_name: str) -> tuple[int, int]:
        metadata = read_image_metadata(content)
        if metadata.width * metadata.height * max(metadata.band_count / 4, 1) > self.limits.megapixels * 1e6:
            size_text = f"{metadata.width} x {metadata.height} pixels"
            if metadata.band_count > 4:
                size_text += f" in {metadata.band_count} bands (4 bands count as one pixel)"
            reason = f"it has {size_text}, and the limit is {self.limits.megapixels:g} megapixels"
            raise TooManyPixelsError(file_name, reason)
        return metadata.width, metadata.height


def _get_model_metadata(model_card: ModelCard) -> dict[str, Any]:
    task = model_card.task
    operating_points = task.list_operating_points(model_card.calibration)
    return {
        "id": hashlib.sha256(model_card.to_json().encode()).hexdigest()[:_DIGEST_LENGTH],
        "task": task.name,
        "classes": model_card.classes,
        "features": model_card.case_model.columns.features if model_card.case_model else None,
        "thresholds": task.get_thresholds(model_card.calibration),
        "exclusive_labels": task.list_exclusive_labels(model_card.classes),
        "operating_points": [*map(encode_record, operating_points)],
        "review_accuracy": model_card.review.accuracy if model_card.review else None,
    }


def _compute_upload_hashes(content: bytes, max_dimension: int, preprocessing: Preprocessing) -> set[str]:
    """Return the upload's file digest, and its perceptual hash at each image size that a run may use."""
    default_size = Preprocessing().size
    image_sizes = {default_size, min(max_dimension, default_size), preprocessing.size}
    channels = 3 if preprocessing.channels == 1 else preprocessing.channels
    perceptual_hashes = {
        compute_perceptual_hashes(prepare(content, Preprocessing(size, channels))[None])[0]
        for size in image_sizes
    }
    return {hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH], *filter(None, perceptual_hashes)}


def _load_holdout_hashes(predictor: Predictor) -> frozenset[str]:
    """Return the perceptual hashes of the images that `update` will not train on.

    File digests are used only for a format 2 export, which has no perceptual hashes, because a client could
    use a digest match to confirm a guessed id in a file header. An export's holdout hashes cover only its
    test images.
    """
    if predictor.card.seen:
        return TrainingHashes.from_table(predictor.card.seen).holdout_hashes
    weights_path = Path(str(predictor.origin))
    image_index = (
        RunDirectory(weights_path.parent).read_index() if weights_path.name == RunFile.WEIGHTS else None
    )
    images = image_index.images if image_index else []
    return frozenset(image.perceptual_hash for image in images if image.split != "train")


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
