"""Thumbnails, enlarged images and heatmaps for the report."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.deploy.backend import InferenceBackend
from visionkit.errors import ModelError
from visionkit.images import Preprocessing, visible
from visionkit.images.decoding import decode_image
from visionkit.model_card import ModelCard
from visionkit.report.content import LARGE_IMAGE_SIZE
from visionkit.report.selection import NO_LABEL_TEXT

# Maximum total `cost_bytes` of enlarged images, which are decoded from the source files (about 0.5 s).
_DECODE_BUDGET_BYTES = 20_000_000


def create_image_fields(
    dataset: ImageDataset, preprocessing: Preprocessing | None = None
) -> Mapping[str, Any]:
    """Return the image fields of `ReportContent`. High-bit-depth images use `preprocessing.window`."""
    store = dataset.store
    remaining_bytes = _DECODE_BUDGET_BYTES
    is_windowed = preprocessing is not None and store.has_high_bit_depth and not preprocessing.crop_from
    pixels = store.get_pixels(preprocessing if preprocessing and is_windowed else store.audit_preprocessing)
    index_by_path = {path: index for index, path in enumerate(dataset.paths)}

    def get_thumbnail(path: str) -> np.ndarray:
        return _restore_aspect_ratio(visible(pixels[index_by_path[path]]), store.sizes[index_by_path[path]])

    def read_large_image(path: str) -> np.ndarray | None:
        nonlocal remaining_bytes
        image = store.images[index_by_path[path]]
        original_size = store.sizes[index_by_path[path]]
        file_size = os.path.getsize(image) if isinstance(image, str | os.PathLike) else 0
        # Include the pixel count, because a uniform image has a small `file_size` but decodes slowly.
        cost_bytes = file_size + int(original_size.prod()) // 8
        if is_windowed or original_size.max() <= pixels.shape[1] or cost_bytes > remaining_bytes:
            return None
        remaining_bytes -= cost_bytes
        return read_display_image(image, store.channels)

    label_by_path = {
        path: text or NO_LABEL_TEXT
        for path, text, is_readable in zip(dataset.paths, dataset.label_texts, dataset.readable, strict=True)
        if is_readable
    }
    return {"picture": get_thumbnail, "large_image_lookup": read_large_image, "label_of": label_by_path}


def read_display_image(image: Any, channels: int) -> np.ndarray | None:
    """Decode `image` to (height, width, channels) within `LARGE_IMAGE_SIZE`; None if not gray or RGB."""
    if channels not in (1, 3):
        return None
    with decode_image(image, LARGE_IMAGE_SIZE // 2) as (decoded_image, _):
        thumbnail = decoded_image.copy()  # `Image.thumbnail` would otherwise mutate the caller's `image`
    thumbnail.thumbnail((LARGE_IMAGE_SIZE, LARGE_IMAGE_SIZE))
    return np.atleast_3d(np.asarray(thumbnail))


def compute_report_heatmaps(
    backend: InferenceBackend,
    model_card: ModelCard,
    pixels: np.ndarray,
    original_sizes: np.ndarray,
    class_indices: Sequence[int],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each input image, at its original aspect ratio, with its 2-D heatmap for `class_indices`.

    `pixels` has shape (num_images, height, width, channels), and `original_sizes` (num_images, 2).
    """
    try:
        heatmaps = backend.compute_heatmaps(pixels, np.asarray(class_indices))
    except ModelError:  # exported models and models without feature maps do not support heatmaps
        return []
    is_cropped = model_card.preprocessing and model_card.preprocessing.crop_from
    images = visible(pixels)
    restored_images = (
        images if is_cropped else map(_restore_aspect_ratio, images, original_sizes, strict=True)
    )
    return list(zip(restored_images, heatmaps, strict=True))


def list_heatmap_methods(backend: InferenceBackend) -> list[str]:
    """Return the names of the methods that `grad_cam` applies to the members of `backend`'s model."""
    model: Any = getattr(backend, "model", None)
    members = model.list_members() if hasattr(model, "list_members") else [model]
    has_patches = (hasattr(member, "compute_patch_attribution") for member in members)
    return sorted({"patch attribution" if is_patch_model else "Grad-CAM" for is_patch_model in has_patches})


def _restore_aspect_ratio(pixels: np.ndarray, original_size: np.ndarray) -> np.ndarray:
    """Resize (height, width, channels) `pixels` to the aspect ratio of `original_size`: (width, height)."""
    width, height = np.maximum(
        np.rint(original_size * max(pixels.shape[:2]) / max(original_size.max(), 1)), 1
    ).astype(int)
    resized_pixels = cv2.resize(np.ascontiguousarray(pixels), (width, height), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(resized_pixels)
