"""Image storage: content hashes, metadata, and pixels that are decoded once per preprocessing."""

import contextlib
import hashlib
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.datasets.cache import unpacked_archives
from visionkit.datasets.cache.array_cache import compute_cache_key
from visionkit.datasets.cache.pixels import PixelArray, load_cached_pixels, stream_pixels
from visionkit.datasets.channels import count_array_channels, count_image_channels
from visionkit.datasets.threads import iterate_index_chunks, map_in_threads
from visionkit.errors import DataError, ImageError
from visionkit.images import Preprocessing, find_masks
from visionkit.images.decoding import ImageMetadata, read_image_metadata, read_raw_image
from visionkit.images.hashing import compute_content_hash, hash_image
from visionkit.images.preparation import prepare_with_range_check
from visionkit.images.window_selection import IntensityStatistics
from visionkit.images.windows import FIRST_PAGE_SCALING, get_decoding_options
from visionkit.runs.perceptual_hash import compute_perceptual_hashes

MAX_SMALL_IMAGE_SIZE = 64
_HASH_BATCH_VALUE_COUNT = 2**20
# The minimum file sizes, in bytes, for which multi-threaded hashing and decoding are faster than serial.
_MIN_THREADED_HASH_BYTES = 200_000
_MIN_THREADED_DECODE_BYTES = 5_000
# Part of every pixel cache key. Increment it when the decoder's output changes, to invalidate old entries.
_DECODER_VERSION = 4


class ImageStore:
    """Image files, one (num_images, H, W[, C]) array, or a sequence of arrays or PIL images."""

    def __init__(self, images: Sequence[Any] | np.ndarray, names: Sequence[str]) -> None:
        self.images = images
        self.names = list(names)
        # `names` may be files of an unpacked archive that this process has not opened; prevent its eviction.
        for entry in unpacked_archives.find_entries(self.names):
            unpacked_archives.acquire_lease(entry)
        self._pixels: dict[str, tuple[PixelArray, dict[str, str]]] = {}
        self.uncached_features: dict[str, np.ndarray] = {}
        self._intensity_statistics: dict[tuple[int, int], IntensityStatistics | None] = {}
        self.first_page_only = False  # see `select_first_pages`
        self._array: np.ndarray | None = None
        if isinstance(images, np.ndarray) and images.ndim >= 3:
            self._array = images if images.ndim == 4 else images[..., None]

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def _scan_results(self) -> tuple[list[bytes], np.ndarray]:
        """The digest of each image, and the (num_images, num_fields) `ImageMetadata` values."""
        if self._array is not None:
            digests = [hash_image(image) for image in self._array]
            metadata = ImageMetadata(self._array.shape[2], self._array.shape[1], self.has_high_bit_depth)
            return digests, np.tile(np.array(metadata), (len(self), 1))
        results: list[tuple[bytes, ImageMetadata]] = []
        for chunk in iterate_index_chunks("Checking files", len(self)):
            is_gil_bound = self._has_small_files(_MIN_THREADED_HASH_BYTES, chunk)
            results += map_in_threads(self._scan_image, chunk, is_gil_bound=is_gil_bound)
        return [digest for digest, _ in results], np.array([metadata for _, metadata in results])

    def reuse_scan_results(self, locations: Sequence[tuple[ImageStore, int]]) -> None:
        """Copy each image's digest and metadata from a (store, index) pair, to avoid rehashing the file."""
        if self._array is None:
            digests = [store.digests[index] for store, index in locations]
            metadata = [store._scan_results[1][index] for store, index in locations]
            self._scan_results = digests, np.array(metadata)

    def _has_small_files(self, max_bytes: int, indices: np.ndarray) -> bool:
        """Return whether the first of the (num_selected,) `indices` is a file smaller than `max_bytes`."""
        image: Any = self.images[int(indices[0])] if len(indices) else None
        is_file = isinstance(image, str | os.PathLike) and os.path.isfile(image)
        return is_file and os.path.getsize(image) < max_bytes

    def _scan_image(self, index: int) -> tuple[bytes, ImageMetadata]:
        try:
            image = self.images[index]
            return hash_image(image), read_image_metadata(image)
        except ImageError, OSError:  # decoding reports the cause later
            return b"unreadable", ImageMetadata()

    @property
    def digests(self) -> list[bytes]:
        """The content digest of each image."""
        return self._scan_results[0]

    @cached_property
    def content_hashes(self) -> list[str]:
        """The hexadecimal digest prefixes stored in runs. An (H, W) array is hashed as (H, W, 1)."""
        images = self.images if isinstance(self.images, list) else [None] * len(self)
        return [
            compute_content_hash(image[..., None])
            if isinstance(image, np.ndarray) and image.ndim == 2
            else digest[:8].hex()
            for image, digest in zip(images, self.digests, strict=True)
        ]

    @cached_property
    def perceptual_hashes(self) -> list[str]:
        pixels = self.get_pixels(self.audit_preprocessing)
        batch_size = max(1, _HASH_BATCH_VALUE_COUNT // math.prod(pixels.shape[1:]))
        batches = (pixels[start : start + batch_size] for start in range(0, len(self), batch_size))
        return [hex_hash for batch in batches for hex_hash in compute_perceptual_hashes(batch)]

    @property
    def sizes(self) -> np.ndarray:
        """The (width, height) of each image, in shape (num_images, 2); zeros if the header is unreadable."""
        return self._scan_results[1][:, :2]

    def _get_metadata_field(self, name: str) -> np.ndarray:
        return self._scan_results[1][:, ImageMetadata._fields.index(name)]

    @property
    def high_bit_depth_mask(self) -> np.ndarray:
        """A (num_images,) mask of the images whose values are not 8-bit and therefore need scaling."""
        return self._get_metadata_field("is_high_bit_depth").astype(bool)

    @cached_property
    def has_high_bit_depth(self) -> bool:
        if self._array is None:
            return bool(self.high_bit_depth_mask.any())
        return self._array.dtype not in (np.uint8, bool)

    def get_intensity_statistics(
        self, indices: np.ndarray, channels: int
    ) -> list[IntensityStatistics | None]:
        """Return the intensity statistics of the (num_selected,) `indices`, decoded to `channels` bands."""
        cache = self._intensity_statistics

        def get_statistics(index: int) -> IntensityStatistics | None:
            if (index, channels) not in cache:
                cache[index, channels] = None
                with contextlib.suppress(ImageError), read_raw_image(self.images[index], channels) as image:
                    cache[index, channels] = IntensityStatistics.from_raw_image(image) if image else None
            return cache[index, channels]

        return map_in_threads(get_statistics, indices)

    @cached_property
    def combined_hash(self) -> str:
        return hashlib.sha256(b"".join(self.digests)).hexdigest()

    @cached_property
    def typical_size(self) -> tuple[int, int]:
        valid_sizes = self.sizes[self.sizes[:, 0] > 0]
        width, height = np.median(valid_sizes, axis=0) if len(valid_sizes) else (1, 1)
        return int(width), int(height)

    @property
    def has_small_images(self) -> bool:
        """Whether the images are too small for networks that were pretrained on photos."""
        return max(self.typical_size) <= MAX_SMALL_IMAGE_SIZE

    @cached_property
    def channels(self) -> int:
        """The band count of the array or of most TIFF files, excluding alpha. Other files are read as RGB."""
        if self._array is not None:
            return count_array_channels(self._array)
        return count_image_channels(self.images, self.digests, self._get_metadata_field)

    def select_first_pages(self) -> ImageStore:
        """Return a store that reads only the first page of each volume or time series."""
        if self.first_page_only or self._get_metadata_field("plane_count").max() == 1:
            return self
        store = ImageStore(self.images, self.names)
        store._scan_results = self._scan_results
        store.first_page_only = True
        return store

    @property
    def audit_preprocessing(self) -> Preprocessing:
        """The audit's preprocessing, equal to the default recipe's so that both share one cache entry."""
        if self.first_page_only:
            return Preprocessing(window=FIRST_PAGE_SCALING)
        if self.has_small_images:
            return Preprocessing(size=max(self.typical_size), channels=self.channels, mean=(0.0,), std=(1.0,))
        return Preprocessing(channels=3 if self.channels == 1 else self.channels)

    @cached_property
    def decode_errors(self) -> dict[int, str]:
        """The error reason by index, for each image that cannot be decoded."""
        _, failures = self._load_pixels(self.audit_preprocessing)
        return {int(index): reason for index, reason in failures.items()}

    def compute_pixel_key(self, preprocessing: Preprocessing) -> str:
        mask_hash = self._mask_hash if preprocessing.mask_blend else None
        settings = self.get_pixel_settings(preprocessing)
        return compute_cache_key(_DECODER_VERSION, self.combined_hash, settings, mask_hash)

    def get_pixel_settings(self, preprocessing: Preprocessing) -> dict[str, Any]:
        """Return the settings of `preprocessing` that affect the pixels of these images."""
        settings = preprocessing.get_pixel_settings()
        window = settings.pop("window")
        if self.has_high_bit_depth or get_decoding_options(preprocessing.window).first_page_only:
            settings["window"] = "each" if window == "auto" else window
        return settings

    def get_pixels(self, preprocessing: Preprocessing) -> PixelArray:
        """Return uint8 pixels of shape (num_images, H, W, C). Unreadable images are all zeros."""
        pixels, failures = self._load_pixels(preprocessing)
        self.require_readable(failures)
        return pixels

    def require_readable(self, failures: dict[str, str]) -> None:
        """Raise `DataError` for `failures` that the audit has not already excluded as `decode_errors`."""
        if failed_indices := [index for index in failures if int(index) not in self.decode_errors]:
            suffix = f" ({len(failed_indices) - 1} more images also fail.)" if len(failed_indices) > 1 else ""
            raise DataError(
                f"Cannot load {self.names[int(failed_indices[0])]}: {failures[failed_indices[0]]}{suffix}"
            )

    def decode_images(
        self,
        indices: np.ndarray,
        preprocessing: Preprocessing,
        failures: dict[str, str],
        out_of_window_indices: set[int] | None = None,
    ) -> np.ndarray:
        """Decode (N,) `indices` to (N, H, W, C) pixels, filling `failures` and `out_of_window_indices`."""

        def decode_image(index: int) -> np.ndarray:
            try:
                pixels, is_out_of_window = prepare_with_range_check(self.images[index], preprocessing)
            except ImageError as error:
                failures[str(index)] = error.reason
                return np.zeros(preprocessing.shape, np.uint8)
            if is_out_of_window and out_of_window_indices is not None:
                out_of_window_indices.add(index)
            return pixels

        is_small = preprocessing.size <= MAX_SMALL_IMAGE_SIZE
        is_gil_bound = is_small and self._has_small_files(_MIN_THREADED_DECODE_BYTES, indices)
        decoded_images = map_in_threads(decode_image, indices, is_gil_bound=is_gil_bound)
        return np.array(decoded_images, np.uint8).reshape(-1, *preprocessing.shape)

    def _load_pixels(self, preprocessing: Preprocessing) -> tuple[PixelArray, dict[str, str]]:
        array = self._array
        shape = (len(self), *preprocessing.shape)
        is_identity = not (preprocessing.crop_from or preprocessing.clahe or preprocessing.mask_blend)
        if array is not None and array.dtype == np.uint8 and array.shape == shape and is_identity:
            return array, {}

        key = self.compute_pixel_key(preprocessing)
        if key not in self._pixels:
            cache_entry = load_cached_pixels(self, key, preprocessing)
            self._pixels[key] = cache_entry or stream_pixels(self, preprocessing)
        return self._pixels[key]

    @cached_property
    def _mask_hash(self) -> str:
        files = [image for image in self.images if isinstance(image, str | os.PathLike)]
        mask_hashes = [[hash_image(mask).hex() for mask in find_masks(Path(file))] for file in files]
        return compute_cache_key(mask_hashes)


def try_stack_images(images: Sequence[Any]) -> Any:
    """Return a (num_images, H, W[, C]) stack if `images` are arrays of one shape and dtype, else `images`."""
    is_uniform = all(
        isinstance(image, np.ndarray) and (image.shape, image.dtype) == (images[0].shape, images[0].dtype)
        for image in images
    )
    return np.stack(images) if is_uniform else images
