"""Streaming of the image and label arrays in a NumPy `.npz` file. Nothing is unpickled."""

import contextlib
import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from visionkit.datasets.formats.listing import format_quoted_names, parse_split_name
from visionkit.datasets.tabular import size_limits
from visionkit.errors import DataError
from visionkit.images import channels_last

_SPLIT_PATTERN = re.compile(
    r"train(ing)?|val(id(ation)?)?|test(ing)?|eval(uation)?|dev(?![a-z])", re.IGNORECASE
)
_IMAGE_KEY_PATTERN = re.compile(r"x|images?|imgs?|data|inputs?|arr_0", re.IGNORECASE)
_LABEL_KEY_PATTERN = re.compile(r"y|labels?|targets?|arr_1", re.IGNORECASE)
_CLASS_NAME_KEYS = ("classes", "class_names", "label_names", "target_names")
_CHUNK_BYTES = 2**22
# The peak memory of converting an array, relative to its size.
_MEMORY_FACTOR = 8


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]


class NpzFile:
    """The arrays of an `.npz` file, whose keys name a role and a split, as in `x_train` or `val_labels`.

    Attributes:
        image_keys: The keys of the image arrays.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._headers: dict[str, ArrayHeader] = {}
        with self._open() as archive:
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as file:
                    self._headers[name.removesuffix(".npy")] = _read_header(file)
        self.image_keys = [key for key in self._headers if _IMAGE_KEY_PATTERN.fullmatch(parse_key(key)[0])]

    def get_image_count(self, key: str) -> int:
        """Return the length of the array `key`, or raise unless it is a batch of 2-D images."""
        shape, _, dtype = self._headers[key]
        if dtype.kind not in "buif" or len(shape) not in (3, 4) or 0 in shape[1:]:
            raise DataError(
                f"{key!r} in {self.path} must be a numeric array of shape (N, H, W) or (N, H, W, C); "
                f"got {dtype} {shape}. Arrays of Python objects are never unpickled."
            )
        if len(shape) == 4 and shape[1] == shape[2] == shape[3] > 4:
            raise DataError(
                f"{key!r} in {self.path} holds volumes of shape {shape[1:]}. Only 2-D images are supported."
            )
        return shape[0]

    def get_size(self, key: str) -> int:
        """Return the uncompressed size of the array `key` in bytes."""
        return math.prod(self._headers[key].shape) * self._headers[key].dtype.itemsize

    def read_columns(self, image_key: str) -> dict[str, list[Any]]:
        """Return the labels and the other per-image values that have the same split as `image_key`."""
        image_count = self.get_image_count(image_key)
        columns = {}
        for key, (shape, _, _) in self._headers.items():
            role, split = parse_key(key)
            if split != parse_key(image_key)[1] or key in _CLASS_NAME_KEYS:
                continue
            is_label = _LABEL_KEY_PATTERN.fullmatch(role)
            if is_label and (shape[:1] != (image_count,) or len(shape) > 2):
                raise DataError(
                    f"{key!r} in {self.path} must have one label or row of labels for each of the "
                    f"{image_count:,} images in {image_key!r}; got shape {shape}."
                )
            if is_label or shape in ((image_count,), (image_count, 1)):
                values = self._read_array(key)
                columns["label" if is_label else role] = (
                    values[:, 0] if shape[1:] == (1,) else values
                ).tolist()
        return columns

    def read_class_names(self) -> list[str] | None:
        key = next((key for key in _CLASS_NAME_KEYS if key in self._headers), None)
        return self._read_array(key).astype(str).ravel().tolist() if key else None

    def describe_keys(self) -> str:
        return f"Its arrays are {format_quoted_names(self._headers)}."

    def iterate_images(self) -> Iterator[tuple[str, bytes]]:
        """Yield each image as `KEY/INDEX.SUFFIX`, in an uncompressed format, whose bytes are reproducible."""
        for key in self.image_keys:
            self.get_image_count(key)
            scale = self._find_8_bit_scale(key)
            images = (image for chunk in self._iterate_chunks(key) for image in chunk)
            for index, image in enumerate(images):
                pixels = np.rint(image * float(scale)).astype(np.uint8) if scale else image
                suffix, content = _encode_image(
                    np.atleast_3d(channels_last(pixels) if pixels.ndim == 3 else pixels)
                )
                yield f"{key}/{index}{suffix}", content

    def _find_8_bit_scale(self, key: str) -> int | None:
        """Return the factor that converts a widened or normalized array back to uint8 exactly, or None."""

        def is_lossless(chunk: np.ndarray, scale: int) -> bool:
            levels = chunk * float(scale)
            return bool(np.allclose(levels, np.rint(levels).clip(0, 255), rtol=1e-3, atol=0))

        dtype = self._headers[key].dtype
        is_native = dtype.kind == "u" and dtype.itemsize <= 2
        scales = () if is_native else (255, 1) if dtype.kind in "bf" else (1,)
        return next(
            (s for s in scales if all(is_lossless(chunk, s) for chunk in self._iterate_chunks(key))), None
        )

    def _iterate_chunks(self, key: str) -> Iterator[np.ndarray]:
        (count, *shape), is_fortran_order, dtype = self._headers[key]
        if is_fortran_order:  # each image is spread over the whole array
            yield from np.array_split(self._read_array(key), max(count, 1))
            return
        image_bytes = math.prod(shape) * dtype.itemsize
        self._check_size(key, image_bytes)
        chunk_length = max(1, _CHUNK_BYTES // image_bytes)
        with self._open() as archive, archive.open(f"{key}.npy") as file:
            _read_header(file)
            for start in range(0, count, chunk_length):
                length = min(chunk_length, count - start)
                yield np.frombuffer(file.read(length * image_bytes), dtype).reshape(length, *shape)

    def _read_array(self, key: str) -> np.ndarray:
        if self._headers[key].dtype.hasobject:
            raise DataError(
                f"{key!r} in {self.path} holds Python objects, which are never unpickled. "
                "Save it as numbers or text."
            )
        self._check_size(key, self.get_size(key))
        with self._open() as archive, archive.open(f"{key}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def _check_size(self, key: str, size_bytes: int) -> None:
        if size_bytes * _MEMORY_FACTOR > size_limits.get_table_budget():
            raise DataError(
                f"{key!r} in {self.path} is too large: {size_bytes / 1e9:.1f} GB must be loaded at once. "
                "Save the images as files, or allow more memory."
            )

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except DataError:
            raise
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{self.path} is not a valid .npz file: {error}.") from None


def parse_key(key: str) -> tuple[str, str | None]:
    """Split a key such as `x_train`, `trainX` or `val_labels` into its role and its split."""
    if not (match := _SPLIT_PATTERN.search(key)):
        return key, None
    return key.replace(match[0], "", 1).strip("_- "), parse_split_name(match[0])


def _read_header(file: IO[bytes]) -> ArrayHeader:
    major_version, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    return ArrayHeader(*read(file))


def _encode_image(pixels: np.ndarray) -> tuple[str, bytes]:
    """Return the suffix and the content of a file for `pixels`, of shape (height, width, channels)."""
    height, width, channels = pixels.shape
    if pixels.dtype == np.uint8 and channels in (1, 3):
        suffix, signature = (".pgm", b"P5") if channels == 1 else (".ppm", b"P6")
        return suffix, b"%s %d %d 255\n" % (signature, width, height) + pixels.tobytes()
    import tifffile

    tifffile.imwrite(
        buffer := io.BytesIO(),
        pixels[..., 0] if channels == 1 else pixels,
        photometric="rgb" if channels in (3, 4) else "minisblack",
        planarconfig="contig",
        metadata=None,
    )
    return ".tif", buffer.getvalue()
