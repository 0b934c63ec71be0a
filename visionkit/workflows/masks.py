"""Checking, sorting, blending and plotting of images with segmentation masks."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from visionkit import plots
from visionkit.datasets.formats.mask_pairs import ImageMaskPair, copy_pairs_by_class, pair_masks, write_blends
from visionkit.images import image_size, read_image, read_mask
from visionkit.utils.output_files import FigureOutputFile

_GRID_PAIR_COUNT = 9


def process_masks(
    directory: Path,
    on_paired: Callable[[list[ImageMaskPair]], None],
    *,
    grid_path: Path | None = None,
    sort_directory: Path | None = None,
    blend_directory: Path | None = None,
    alpha: float = 0.5,
) -> None:
    """Pair the images in `directory` with their masks, and write the requested outputs.

    `on_paired` receives the pairs before any output is written, so they are reported even if writing fails.
    """
    grid_file = FigureOutputFile(grid_path, "sheet of masks") if grid_path else None
    pairs = pair_masks(directory)
    on_paired(pairs)
    if grid_file:
        grid_file.save_figure(_draw_pairs(pairs))
    if sort_directory:
        copy_pairs_by_class(pairs, sort_directory)
    if blend_directory:
        write_blends(pairs, blend_directory, alpha)


def _draw_pairs(pairs: list[ImageMaskPair]) -> Figure:
    """Draw a grid of images without a mask, followed by an evenly spaced sample of the valid `pairs`."""
    valid_pairs = [pair for pair in pairs if not pair.error]
    max_unmasked_count = _GRID_PAIR_COUNT // 3 if valid_pairs else _GRID_PAIR_COUNT
    selected_pairs = [pair for pair in pairs if not pair.masks][:max_unmasked_count]
    step = max(len(valid_pairs) // (_GRID_PAIR_COUNT - len(selected_pairs) or 1), 1)
    selected_pairs = (selected_pairs + valid_pairs[::step])[:_GRID_PAIR_COUNT]
    masks = [read_mask(pair.masks, image_size(pair.image)) if pair.masks else None for pair in selected_pairs]
    images = [read_image(pair.image) for pair in selected_pairs]
    return plots.mask_sheet(images, masks, [pair.image.name for pair in selected_pairs])
