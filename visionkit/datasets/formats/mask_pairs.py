"""Images paired with their segmentation masks. The source files are never changed."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from visionkit.datasets.formats.directories import list_class_directories
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError, ImageError
from visionkit.images import blend, find_masks, image_size, read_image, read_mask
from visionkit.utils.resources import get_thread_count

_MAX_WRITER_THREADS = 8


@dataclass(frozen=True)
class ImageMaskPair:
    """An image and its masks. `relative_directory` is `CLASS` or `SPLIT/CLASS`."""

    image: Path
    relative_directory: Path
    masks: list[Path]
    error: str | None


def pair_masks(directory: str | os.PathLike[str]) -> list[ImageMaskPair]:
    """Return each image under `directory` with its masks and any validation error."""
    listing = list_class_directories(Path(directory).expanduser(), DatasetOptions())
    splits = listing.splits or [None] * len(listing.paths)
    pairs = []
    for image, label, split in zip(listing.paths, listing.labels, splits, strict=True):
        masks = find_masks(image)
        try:
            has_equal_sizes = all(image_size(mask) == image_size(image) for mask in masks)
            message = "no mask" if not masks else None if has_equal_sizes else "mask and image sizes differ"
        except ImageError as error:
            message = str(error)
        pairs.append(ImageMaskPair(image, Path(split or "", label), masks, message))
    return pairs


def copy_pairs_by_class(pairs: list[ImageMaskPair], output_directory: Path) -> None:
    """Copy the files into `images/CLASS` and `masks/CLASS` under `output_directory`."""
    _validate_output_directory(pairs, output_directory)
    for pair in pairs:
        for name, files in (("images", [pair.image]), ("masks", pair.masks)):
            directory = output_directory / name / pair.relative_directory
            directory.mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copy2(file, directory)


def write_blends(pairs: list[ImageMaskPair], output_directory: Path, alpha: float = 0.5) -> None:
    """Write each valid pair's mask overlay to `CLASS/NAME.png` under `output_directory`."""
    _validate_output_directory(pairs, output_directory)

    def write_blend(pair: ImageMaskPair) -> None:
        image = read_image(pair.image)
        directory = output_directory / pair.relative_directory
        directory.mkdir(parents=True, exist_ok=True)
        overlay = blend(image, read_mask(pair.masks, (image.shape[1], image.shape[0])), alpha)
        Image.fromarray(overlay).save(directory / f"{pair.image.stem}.png", compress_level=1)

    with ThreadPoolExecutor(min(get_thread_count(), _MAX_WRITER_THREADS)) as pool:
        list(pool.map(write_blend, [pair for pair in pairs if not pair.error]))


def _validate_output_directory(pairs: list[ImageMaskPair], output_directory: Path) -> None:
    if output_directory.exists() and any(output_directory.iterdir()):
        raise DataError(f"{output_directory} is not empty. Choose a new output directory.")
    name_counts = Counter(str(pair.relative_directory / pair.image.stem).casefold() for pair in pairs)
    name, count = name_counts.most_common(1)[0]
    if count > 1:
        raise DataError(f"{count} images would have the same output name, {name}. Rename them.")
