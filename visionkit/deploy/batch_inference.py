"""Decoding of images in worker threads, and inference on them in batches."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from visionkit.deploy.backend import InferenceBackend, ModelOutputs
from visionkit.errors import DataError, ImageError, describe_missing_module, translate_import_errors
from visionkit.images import ImageLike, Preprocessing
from visionkit.images.decoding import describe_source, is_multi_frame
from visionkit.images.discovery import CONTAINER_SUFFIXES, find_images
from visionkit.images.preparation import prepare_with_range_check
from visionkit.prediction import ReviewReason
from visionkit.utils.inputs import iterate_images
from visionkit.utils.resources import get_thread_count

_MAX_WORKER_COUNT = 8
# An image's (height, width, channels) pixels and the review reasons from decoding it.
type DecodedImage = tuple[np.ndarray, list[ReviewReason]]


class InferenceBatch(NamedTuple):
    """Images, each image's review reasons or decoding error, and the readable images' outputs and pixels."""

    images: list[Any]
    statuses: list[list[ReviewReason] | ImageError]
    outputs: ModelOutputs | None
    pixels: Sequence[np.ndarray] = ()


def get_worker_count() -> int:
    """Return the number of threads that decode images."""
    return min(get_thread_count(), _MAX_WORKER_COUNT)


def decode_model_input(image: ImageLike, preprocessing: Preprocessing) -> DecodedImage:
    """Return the pixels and review reasons of `image`, or raise `ImageError`. This is thread-safe."""
    review_reasons: list[ReviewReason] = []
    try:
        if is_multi_frame(image, preprocessing.window):
            review_reasons.append("multi_frame")
        pixels, is_outside_window = prepare_with_range_check(image, preprocessing)
    except ModuleNotFoundError as error:
        reason = f"it {describe_missing_module(str(error.name))}"
        raise ImageError(describe_source(image), reason) from None
    if is_outside_window:
        review_reasons.append("unfamiliar")
    return pixels, review_reasons


def iterate_batches(
    backend: InferenceBackend, images: Any, preprocessing: Preprocessing
) -> Iterator[InferenceBatch]:
    """Yield the outputs of `backend` for `images` in order, while worker threads decode the next batches."""

    def prepare_batch(chunk: list[ImageLike]) -> Callable[[], InferenceBatch]:
        """Decode `chunk` in a worker thread, and return the remaining work for the consumer's thread."""
        decode_results: list[DecodedImage | ImageError] = []
        for image in chunk:
            try:
                decode_results.append(decode_model_input(image, preprocessing))
            except ImageError as error:
                decode_results.append(error)
        if not getattr(backend, "is_thread_safe", False):
            return lambda: _run_batch(backend, chunk, decode_results)
        # Concurrent batches keep the cores busy during operators that are too small to be parallelized.
        batch = _run_batch(backend, chunk, decode_results)
        return lambda: batch

    image_sources = _expand_containers(iterate_images(images, preprocessing.channels))
    worker_count = get_worker_count()
    with ThreadPoolExecutor(worker_count) as executor:
        pending_chunks: deque[Future[Callable[[], InferenceBatch]]] = deque()
        while True:
            while len(pending_chunks) <= worker_count and (
                chunk := list(itertools.islice(image_sources, backend.batch_size))
            ):
                pending_chunks.append(executor.submit(prepare_batch, chunk))
            if not pending_chunks:
                return
            finish_batch = pending_chunks.popleft().result()
            yield finish_batch()


def _run_batch(
    backend: InferenceBackend, chunk: list[ImageLike], decode_results: list[DecodedImage | ImageError]
) -> InferenceBatch:
    pixels = [result[0] for result in decode_results if not isinstance(result, ImageError)]
    statuses = [result if isinstance(result, ImageError) else result[1] for result in decode_results]
    return InferenceBatch(chunk, statuses, backend(np.stack(pixels)) if pixels else None, pixels)


def _expand_containers(images: Iterator[ImageLike]) -> Iterator[ImageLike]:
    """Replace each Parquet, Arrow or npz file with the images that it embeds, extracted into the cache."""
    for image in images:
        if isinstance(image, str | os.PathLike) and Path(image).suffix.lower() in CONTAINER_SUFFIXES:
            with translate_import_errors(f"Reading {image}"):
                from visionkit.datasets.formats.archives import unpack_archive

            if not (paths := find_images(unpack_archive(Path(image)))):
                raise DataError(f"{image} contains no images. Pass image files or their directory.")
            yield from paths
        else:
            yield image
