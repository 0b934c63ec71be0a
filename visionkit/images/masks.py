"""Detection, pairing and blending of segmentation masks that are stored with the images."""

import functools
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visionkit.errors import DataError
from visionkit.images.color_conversion import Pixels
from visionkit.images.decoding import open_image
from visionkit.images.discovery import is_directory, is_image, list_visible_entries, natural_key
from visionkit.images.samples import RawImage

_MASK_NAME_PATTERN = re.compile(r"(.+)_mask(?:_\d+)?")
_DIGITS_PATTERN = re.compile(r"\d+")
# The minimum mtime age for caching a directory listing: a write within the mtime resolution is undetectable.
_MTIME_RESOLUTION_NANOSECONDS = 50_000_000


@dataclass(frozen=True)
class _DirectoryListing:
    """A directory's entries. Keys are lowercase names without suffixes; values are the names on disk."""

    subdirectories: dict[str, str] = field(default_factory=dict)
    images_by_stem: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    masks_by_image_stem: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    mask_names: set[str] = field(default_factory=set)


def is_mask(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is `NAME_mask[_N]` next to an image NAME, or in `masks/` next to `images/`."""
    return not without_masks([Path(path)])


def without_masks(paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` that are not masks, preserving their order. Each directory is scanned once."""

    @functools.cache
    def get_mask_info(directory: str) -> tuple[bool, set[str]]:
        absolute_path = Path(os.path.abspath(directory))
        return any(map(_is_mask_tree, (absolute_path, *absolute_path.parents))), _get_listing(
            absolute_path
        ).mask_names

    def is_not_mask(path: Path) -> bool:
        directory, name = os.path.split(path)
        is_in_mask_tree, mask_names = get_mask_info(directory)
        return not is_in_mask_tree and name not in mask_names

    return list(filter(is_not_mask, paths))


def find_masks(image_path: str | os.PathLike[str]) -> list[Path]:
    """Return an image's masks from its directory, or else from `masks/CLASS` if it is in `images/CLASS`."""
    path = Path(os.path.abspath(image_path))
    stem = path.stem.lower()
    directory = path.parent
    mask_names = _get_listing(directory).masks_by_image_stem.get(stem, [])
    for ancestor in path.parents:
        if mask_names or ancestor.name.lower() != "images":
            continue
        if mask_root := _find_sibling_directory(ancestor, "masks"):
            directory = mask_root / path.parent.relative_to(ancestor)
            listing = _get_listing(directory)
            mask_names = listing.images_by_stem.get(stem, []) + listing.masks_by_image_stem.get(stem, [])
    return [directory / name for name in sorted(mask_names, key=natural_key)]


def read_mask(paths: Iterable[str | os.PathLike[str]], size: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the union of the masks as a bool array of shape (height, width); `size` is (width, height).

    Black and transparent pixels are background.
    """
    union_mask = np.zeros(size[::-1], bool)
    for path in paths:
        with open_image(path) as header:
            image = header.load(None)
            if isinstance(image, RawImage):
                raw_image = image.select_display_bands()
                is_label_map = raw_image.values.shape[2] == 1 and raw_image.inversion_offset is None
                if is_label_map:
                    image = Image.fromarray(raw_image.values[..., 0].astype(np.float32))
                else:
                    image = raw_image.to_image(raw_image.scale_full_range())
            mask = header.apply_orientation(image).resize(size, Image.Resampling.NEAREST)
            if mask.mode[0] in "IF":
                values = np.asarray(mask)
            else:
                rgba = np.asarray(mask.convert("RGBA"))
                values = rgba[..., :3].max(axis=2) * (rgba[..., 3] > 0)
                if not values.any() and not rgba[..., 3].all():
                    values = rgba[..., 3]  # a black mask on a transparent background
            # A maximum <= 32 indicates region IDs. Otherwise, threshold antialiased edges at half maximum.
            union_mask |= values > (values.max() / 2 if values.max() > 32 else 0)
    return union_mask


def blend(image: Pixels, mask: NDArray[np.bool_], alpha: float) -> Pixels:
    """Blend a white-on-black `mask` (height, width) into `image` (height, width, channels) by `alpha`."""
    overlay = mask if image.ndim == 2 else mask[..., None]
    return np.rint(image * (1.0 - alpha) + overlay * (255.0 * alpha)).astype(np.uint8)


def _find_sibling_directory(directory: Path, name: str) -> Path | None:
    sibling_name = _get_listing(directory.parent).subdirectories.get(name)
    return directory.with_name(sibling_name) if sibling_name else None


def _is_mask_tree(directory: Path) -> bool:
    if directory.name.lower() != "masks" or not (image_root := _find_sibling_directory(directory, "images")):
        return False
    mask_listing, image_listing = _get_listing(directory), _get_listing(image_root)
    if mask_listing.subdirectories:
        return not mask_listing.subdirectories.keys().isdisjoint(image_listing.subdirectories)
    mask_stems = [*mask_listing.images_by_stem, *mask_listing.masks_by_image_stem]
    return not image_listing.images_by_stem or not image_listing.images_by_stem.keys().isdisjoint(mask_stems)


def _get_listing(directory: Path) -> _DirectoryListing:
    try:
        mtime_ns = directory.stat().st_mtime_ns
        is_cacheable = abs(time.time_ns() - mtime_ns) > _MTIME_RESOLUTION_NANOSECONDS
        return (_scan_directory if is_cacheable else _scan_directory.__wrapped__)(directory, mtime_ns)
    except OSError, DataError:
        return _DirectoryListing()


@functools.lru_cache(maxsize=2048)
def _scan_directory(directory: Path, mtime_ns: int) -> _DirectoryListing:
    listing = _DirectoryListing()
    for entry in list_visible_entries(directory):
        if is_directory(entry):
            listing.subdirectories[entry.name.lower()] = entry.name
        elif is_image(entry):
            stem = os.path.splitext(entry.name)[0].lower()
            listing.images_by_stem[stem].append(entry.name)
            if match := _MASK_NAME_PATTERN.fullmatch(stem):
                listing.masks_by_image_stem[match[1]].append(entry.name)
    # Matching by name pattern still detects `scan_7_mask` as a mask after `scan_7` is deleted.
    paired_stems = listing.masks_by_image_stem.keys() & listing.images_by_stem.keys()
    name_patterns = {_DIGITS_PATTERN.sub("0", stem) for stem in paired_stems}
    for stem, names in listing.masks_by_image_stem.items():
        if _DIGITS_PATTERN.sub("0", stem) in name_patterns:
            listing.mask_names.update(names)
    return listing
