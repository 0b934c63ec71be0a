"""Image grids. Each image is a uint8 array of shape (height, width, 1 or 3), and sizes may differ."""

import math
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from visionkit.errors import VisionkitError
from visionkit.plots.overlay import blend_color, convert_to_rgb, create_color_key, overlay_heatmap
from visionkit.plots.style import GREEN, RED, SECONDARY_COLOR, TEXT_COLOR, NotebookFigure, add_axes_in_inches
from visionkit.plots.text import select_font_families, wrap_text

type ImageSequence = Sequence[ArrayLike] | NDArray[Any]

CELL_SIZE_INCHES = 1.6
CELL_GAP_INCHES = 0.14
LINE_HEIGHT_INCHES = 0.17
MAX_TITLE_WIDTH = 24
MAX_WRAPPED_LINES = 3
COLOR_KEY_HEIGHT_INCHES = 0.55


class _GridCell(NamedTuple):
    image: ArrayLike | None
    title_lines: Sequence[str] = ()
    title_color: str = TEXT_COLOR


def sample_grid(
    images: ImageSequence, titles: Sequence[str] | None = None, *, columns: int | None = None
) -> Figure:
    """Plot (height, width, 1 or 3) `images` in a grid, with an optional title above each."""
    _check_lengths(images, titles=titles)
    cells = [
        _GridCell(image, () if titles is None else [titles[index]]) for index, image in enumerate(images)
    ]
    return _draw_grid(cells, columns)


def augmentation_preview(
    originals: ImageSequence, variants: Sequence[ImageSequence] | NDArray[Any]
) -> Figure:
    """Plot each (height, width, 1 or 3) image of `originals` in a row with its `variants[row]`."""
    _check_lengths(originals, variants=variants)
    variant_count = max(map(len, variants))
    cells = []
    for original, row_variants in zip(originals, variants, strict=True):
        cells.append(_GridCell(original, ["original"]))
        cells += [_GridCell(variant, ["augmented"], SECONDARY_COLOR) for variant in row_variants]
        cells += [_GridCell(None)] * (variant_count - len(row_variants))
    return _draw_grid(cells, variant_count + 1)


def mask_sheet(
    images: ImageSequence,
    masks: Sequence[ArrayLike | None] | NDArray[Any],
    titles: Sequence[str] | None = None,
) -> Figure:
    """Plot each (height, width, 1 or 3) image, its mask and their overlay, to check their alignment.

    A mask has shape (height, width) or (height, width, 1 or 3) and is nonzero in the foreground. A mask that
    is None, or whose size differs from that of its image, is flagged in red.
    """
    _check_lengths(images, masks=masks, titles=titles)
    cells = []
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        pixels = convert_to_rgb(image)
        cells.append(_GridCell(pixels, ["image" if titles is None else titles[index]]))
        if mask is None:
            cells += [_GridCell(None, ["no mask"], RED), _GridCell(None)]
            continue
        foreground = np.atleast_3d(mask)[..., :3].any(axis=2)
        mask_title = "mask" if foreground.any() else "empty mask"
        cells.append(_GridCell(foreground.astype(np.uint8) * 255, [mask_title], SECONDARY_COLOR))
        if foreground.shape == pixels.shape[:2]:
            overlay = blend_color(pixels, to_rgb(RED), 0.45 * foreground)
            cells.append(_GridCell(overlay, ["overlay"], SECONDARY_COLOR))
        else:
            cells.append(_GridCell(None, ["size mismatch"], RED))
    return _draw_grid(cells, 3 if len(images) < 4 else 6)


def prediction_grid(
    images: ImageSequence,
    predicted: Sequence[str],
    true: Sequence[str | None] | None = None,
    confidence: Sequence[float] | NDArray[Any] | None = None,
    *,
    columns: int | None = None,
) -> Figure:
    """Plot `images` with their `predicted` class names, marked correct or incorrect where `true` is set.

    Each image has shape (height, width, 1 or 3), and `confidence` has shape (num_images,).
    """
    return _draw_grid(_create_prediction_cells(images, predicted, true, confidence), columns)


def evidence_grid(
    images: ImageSequence,
    heatmaps: ImageSequence,
    predicted: Sequence[str],
    true: Sequence[str | None] | None = None,
    confidence: Sequence[float] | NDArray[Any] | None = None,
    *,
    method: str = "",
    key_title: str = "Support for the prediction",
) -> Figure:
    """Plot (height, width, 1 or 3) `images` as `prediction_grid` does, each next to its 2-D heatmap.

    A color key below the grid has `key_title` and the `method` of the heatmaps, such as `Grad-CAM`.
    """
    _check_lengths(images, heatmaps=heatmaps)
    cells = []
    prediction_cells = _create_prediction_cells(images, predicted, true, confidence)
    for cell, image, heatmap in zip(prediction_cells, images, heatmaps, strict=True):
        cells += [cell, _GridCell(overlay_heatmap(image, heatmap), ["heatmap"], SECONDARY_COLOR)]
    figure = _draw_grid(cells, min(6, len(cells)), COLOR_KEY_HEIGHT_INCHES)
    axes = add_axes_in_inches(figure, CELL_GAP_INCHES + 0.15, 0.25, 2 * CELL_SIZE_INCHES - 0.4, 0.12)
    axes.imshow(create_color_key(), aspect="auto", extent=(0, 1, 0, 1))
    axes.set_xticks([0, 1], ["none", "strongest"], fontsize=8)
    axes.set_yticks([])
    axes.set_title(f"{key_title}{f' ({method})' if method else ''}", fontsize=8, pad=4, loc="left")
    return figure


def _create_prediction_cells(
    images: ImageSequence,
    predictions: Sequence[str],
    true_labels: Sequence[str | None] | None,
    confidence: Sequence[float] | NDArray[Any] | None,
) -> list[_GridCell]:
    _check_lengths(images, predicted=predictions, true=true_labels, confidence=confidence)
    cells = []
    for index, image in enumerate(images):
        title_lines = [
            predictions[index] if confidence is None else f"{predictions[index]} ({confidence[index]:.0%})"
        ]
        if true_labels is None or true_labels[index] is None:
            cells.append(_GridCell(image, title_lines))
        else:
            symbol, color = ("✓", GREEN) if true_labels[index] == predictions[index] else ("✗", RED)
            cells.append(
                _GridCell(image, [f"{symbol} {title_lines[0]}", f"label: {true_labels[index]}"], color)
            )
    return cells


def _check_lengths(images: Sized, **sequences: Sized | None) -> None:
    if len(images) == 0:
        raise VisionkitError("`images` is empty, so there are no images to plot.")
    for name, values in sequences.items():
        if values is not None and len(values) != len(images):
            raise VisionkitError(
                f"`{name}` must have {len(images)} entries, one per image; got {len(values)}."
            )


def _draw_grid(cells: Sequence[_GridCell], column_count: int | None, footer_height: float = 0) -> Figure:
    column_count = column_count or min(8, len(cells) if len(cells) <= 5 else math.ceil(math.sqrt(len(cells))))
    row_count = math.ceil(len(cells) / column_count)
    x_stride = CELL_SIZE_INCHES + CELL_GAP_INCHES
    titles = [
        "\n".join(wrap_text(line, MAX_TITLE_WIDTH, MAX_WRAPPED_LINES) for line in cell.title_lines)
        for cell in cells
    ]
    y_stride = x_stride + LINE_HEIGHT_INCHES * max(len(title.splitlines()) for title in titles)
    bottom_margin = CELL_GAP_INCHES + footer_height
    figure = NotebookFigure(
        figsize=(column_count * x_stride + CELL_GAP_INCHES, row_count * y_stride + bottom_margin)
    )
    fonts = select_font_families(titles)
    for index, (cell, title) in enumerate(zip(cells, titles, strict=True)):
        row, column = divmod(index, column_count)
        left = CELL_GAP_INCHES + column * x_stride
        bottom = bottom_margin + (row_count - 1 - row) * y_stride
        axes = add_axes_in_inches(figure, left, bottom, CELL_SIZE_INCHES, CELL_SIZE_INCHES)
        axes.set_axis_off()
        axes.set_title(title, fontsize=8.5, fontfamily=fonts, color=cell.title_color, pad=4, y=1)
        if cell.image is not None:
            axes.imshow(convert_to_rgb(cell.image))
            axes.set_anchor("N")
    return figure
