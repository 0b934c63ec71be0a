"""Recognition of directories that hold segmentation masks, by their names and their pixels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from visionkit.datasets.formats.path_labels import is_generic_name
from visionkit.errors import DataError, VisionkitError
from visionkit.images import read_image

_MASK_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])(masks?|trimaps?|gt(fine|coarse)?|segs?|labels?|anno\w*|panoptic)(?![a-z])|segment|ground.?truth"
)
_SAMPLE_COUNT = 5
_MAX_SAMPLE_SIZE = 128
_MAX_COLOR_COUNT = 24
# JPEG blurs the edges of a binary mask, but leaves most pixels near black or white.
_MIN_BINARY_FRACTION = 0.95
_BINARY_TOLERANCE = 12
_MAX_COMPARED_CLASS_COUNT = 20


def exclude_mask_directories(root: Path, images: list[Path]) -> list[Path]:
    """Return `images` without the masks in directories that have a name such as `trimaps` or `ground_truth`.

    Masks have flat regions and are named after other images, unlike a class `mask` of photos.
    """
    depth = len(root.parts)
    name_by_directory = {
        directory: next(
            (name for name in directory.parts[depth:] if _MASK_DIRECTORY_PATTERN.search(name.lower())), ""
        )
        for directory in {path.parent for path in images}
    }
    if not any(name_by_directory.values()):
        return images
    images_by_name = defaultdict(list)
    for path in images:
        images_by_name[name_by_directory[path.parent]].append(path)
    path_by_key = _index_by_key(images_by_name.pop("", []))
    mask_names = {
        name
        for name, paths in images_by_name.items()
        if (counterparts := _find_counterparts(paths, path_by_key))
        and _are_masks(paths)
        and not _are_masks(counterparts)
    }
    return [path for path in images if name_by_directory[path.parent] not in mask_names]


def reject_mask_classes(paths: Sequence[Path], labels: Sequence[str]) -> None:
    """Raise `DataError` if a class consists of masks that are named after the images of other classes."""
    paths_by_label = defaultdict(list)
    for path, label in zip(paths, labels, strict=True):
        paths_by_label[label].append(path)
    if len(paths_by_label) > _MAX_COMPARED_CLASS_COUNT:
        return
    for label, class_paths in paths_by_label.items():
        other_paths = [path for path, other in zip(paths, labels, strict=True) if other != label]
        if not (counterparts := _find_counterparts(class_paths, _index_by_key(other_paths))):
            continue
        has_mask_name = _MASK_DIRECTORY_PATTERN.search(label.lower()) and any(
            map(is_generic_name, paths_by_label)
        )
        if has_mask_name or (_are_masks(class_paths) and not _are_masks(counterparts)):
            raise DataError(
                f"The directory {label!r} seems to hold masks instead of a class: its files, such as "
                f"{class_paths[0]}, mirror the other images. Move it out of the dataset, or pass "
                "--format directory to read it as a class."
            )


def _get_pairing_key(path: Path) -> str:
    return " ".join(re.findall(r"\d+", path.stem)) or re.sub(r"[_-](mask|seg\w*|gt)$", "", path.stem)


def _index_by_key(paths: Sequence[Path]) -> dict[str, Path]:
    return {_get_pairing_key(path): path for path in paths}


def _find_counterparts(paths: Sequence[Path], path_by_key: dict[str, Path]) -> list[Path]:
    """Return the indexed paths that share a name or number with `paths`, if most of `paths` have one."""
    counterparts = [path_by_key[key] for key in map(_get_pairing_key, paths) if key in path_by_key]
    return counterparts if len(counterparts) > len(paths) / 2 else []


def _are_masks(paths: Sequence[Path]) -> bool:
    """Return whether a sample of `paths` has only flat regions, and is not entirely blank."""
    has_regions = False
    for path in paths[:: len(paths) // _SAMPLE_COUNT + 1]:
        try:
            pixels = read_image(path)
        except VisionkitError:
            return False
        stride = max(pixels.shape) // _MAX_SAMPLE_SIZE + 1
        pixels = pixels[::stride, ::stride].reshape(-1, 3)
        color_count = len(np.unique(pixels @ np.array([1, 2**8, 2**16])))
        is_extreme = (pixels.max(axis=1) < _BINARY_TOLERANCE) | (pixels.min(axis=1) > 255 - _BINARY_TOLERANCE)
        if color_count > min(_MAX_COLOR_COUNT, len(pixels) / 4) and is_extreme.mean() < _MIN_BINARY_FRACTION:
            return False
        has_regions |= color_count > 1
    return has_regions
