import subprocess
import sys

import numpy as np
import pytest
from matplotlib.text import Text

from visionkit import plots
from visionkit.errors import VisionkitError
from visionkit.plots.text import sanitize_text, select_font_families, wrap_text

# Matplotlib only warns about a missing glyph, and renders a placeholder box.
pytestmark = pytest.mark.filterwarnings("error")

EDGE_CASE_NAMES = [
    "$5 or $\\broken{",
    "_crème brûlée",
    "a very long name " * 20 + "end",
    "bad\x01\udcff\nbytes",
]
IMAGES = [np.full((12 + index, 16, 1 + 2 * (index % 2)), 60 * index, np.uint8) for index in range(4)]
LABELS = np.arange(40) % 4
PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(4), 40)
HISTORY = [
    {"epoch": 1, "stage": EDGE_CASE_NAMES[0], "train_loss": 1.0, "train_accuracy": 0.5},
    {
        "epoch": 2,
        "stage": "tune",
        "train_loss": 0.6,
        "train_accuracy": 0.8,
        "val_loss": 0.7,
        "val_accuracy": 0.7,
    },
]
FIGURE_FACTORIES = {
    "samples": lambda names: plots.sample_grid(IMAGES, names),
    "masks": lambda names: plots.mask_sheet(IMAGES, [image > 60 for image in IMAGES], names),
    "predictions": lambda names: plots.prediction_grid(IMAGES, names, names[::-1], [0.5] * 4),
    "confusion": lambda names: plots.confusion_matrix(np.eye(4, dtype=int), names),
    "roc": lambda names: plots.roc_curves(LABELS, PROBABILITIES, names),
    "heatmaps": lambda names: plots.evidence_grid(IMAGES, [np.eye(2)] * 4, names, method="Grad-CAM"),
    "augmentations": lambda _: plots.augmentation_preview(IMAGES[:2], [IMAGES[:3], IMAGES[:1]]),
    "curves": lambda _: plots.curves(HISTORY, best_epoch=2),
    "calibration": lambda _: plots.calibration(LABELS, PROBABILITIES),
}


def get_titles(figure):
    return [axes.get_title() for axes in figure.axes]


@pytest.mark.parametrize("kind", FIGURE_FACTORIES)
def test_figure_renders_edge_case_names_within_bounds(kind):
    figure = FIGURE_FACTORIES[kind](EDGE_CASE_NAMES)
    assert figure._repr_png_().startswith(b"\x89PNG")
    content_bbox = figure.get_tightbbox()
    assert figure.bbox_inches.contains(*content_bbox.min)
    assert figure.bbox_inches.contains(*content_bbox.max)


@pytest.mark.parametrize("kind", list(FIGURE_FACTORIES)[:5])
def test_chinese_names_use_fallback_font(kind):
    if select_font_families(["猫"]) == ["sans-serif"]:
        pytest.skip("no font with Chinese characters is installed")
    figure = FIGURE_FACTORIES[kind](["猫", "狗", "良性", "恶性"])
    figure.draw_without_rendering()
    assert any("恶性" in text.get_text() for text in figure.findobj(Text))


def test_sanitize_text_truncates_middle():
    assert sanitize_text("sample of a long series, number 12", 15) == "sample …mber 12"
    assert sanitize_text("一二三四五六七八九十", 9) == "一二…九十"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cars|pavement|trees", "cars|\npavement|\ntrees"),
        ("一二三四五六七", "一二三四五六\n七"),
        ("$" * 13, "\\$" * 12 + "\n\\$"),
        ("a" * 50 + "z", "a" * 12 + "\naaaaaa…aaaaa\n" + "a" * 11 + "z"),
        ("", ""),
    ],
)
def test_wrap_text_breaks_lines_before_truncating(name, expected):
    assert wrap_text(name, 12, 3) == expected


def test_plotting_does_not_import_pyplot_or_torch():
    code = (
        "import sys; from visionkit import plots; plots.confusion_matrix([[1]], ['a'])._repr_png_();"
        "print({'matplotlib.pyplot', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_sample_grid_preserves_grayscale_intensity():
    pixels = plots.sample_grid(np.full((1, 8, 8, 1), 90, np.uint8)).axes[0].images[0].get_array()
    assert pixels.shape == (8, 8, 3)
    assert (pixels == 90).all()


def test_prediction_grid_shows_correctness_for_labelled_images():
    figure = plots.prediction_grid(IMAGES[:3], ["cat"] * 3, ["cat", "dog", None], [0.9, 0.8, 0.7])
    assert get_titles(figure) == ["✓ cat (90%)\nlabel: cat", "✗ cat (80%)\nlabel: dog", "cat (70%)"]


def test_mask_sheet_flags_invalid_masks():
    masks = [None, np.ones((5, 5), bool), np.zeros((14, 16), np.uint8)]
    assert {"no mask", "size mismatch", "empty mask"} <= set(get_titles(plots.mask_sheet(IMAGES[:3], masks)))


def test_curves_skip_epochs_without_validation():
    lines = {line.get_label(): line.get_xydata().tolist() for line in plots.curves(HISTORY).axes[0].lines}
    assert lines["training"][::2] == [[1, 1.0], [2, 0.6]]
    assert lines["validation"] == [[2, 0.7]]


def test_confusion_matrix_colors_are_row_normalized():
    axes = plots.confusion_matrix([[90, 10], [0, 0]], ["a", "b"]).axes[0]
    assert {text.get_position(): text.get_text() for text in axes.texts}[1, 0] == "10"
    assert axes.images[0].get_array().tolist() == [[0.9, 0.1], [0, 0]]


def test_figure_size_and_legend_are_bounded_for_1000_classes():
    names = [f"class {index}" for index in range(1000)]
    labels = np.arange(1000)
    matrix = plots.confusion_matrix(np.eye(1000), names)
    matrix.draw_without_rendering()
    assert max(matrix.get_size_inches()) < 16
    probabilities = np.eye(1000)
    probabilities[7] = probabilities[8]
    subplots = plots.roc_curves(labels, probabilities, names).axes
    assert subplots[0].get_legend().get_texts()[0].get_text() == "AUC 0.500: “class 7”"
    assert (len(subplots), subplots[0].get_title("left")) == (
        6,
        "The 36 of 1,000 classes with the lowest AUC",
    )


def test_roc_legends_name_every_curve_below_the_axes():
    names = [f"age-related macular degeneration of type {index}" for index in range(8)]
    figure = plots.roc_curves(np.arange(8), np.eye(8), names)
    figure.draw_without_rendering()
    texts = [" ".join(text.get_text().split()) for axes in figure.axes for text in axes.get_legend().texts]
    assert texts == [f"AUC 1.000: “{name}”" for name in names]
    for axes in figure.axes:
        legend_bbox = axes.get_legend().get_window_extent()
        assert 0 <= legend_bbox.y0 < legend_bbox.y1 < axes.xaxis.label.get_window_extent().y0


def test_curves_do_not_join_stages():
    assert np.isnan(plots.curves(HISTORY).axes[0].lines[0].get_ydata()).tolist() == [False, True, False]


def test_roc_curve_is_undefined_for_single_class():
    assert "Undefined" in plots.roc_curves([0, 0], np.eye(2), ["a", "b"]).axes[0].texts[0].get_text()


def test_overlay_highlights_heatmap_maximum():
    image = np.full((40, 80, 1), 100, np.uint8)
    heatmap = np.zeros((4, 4))
    assert (plots.overlay_heatmap(image, heatmap) == 100).all()
    heatmap[0, 3] = 7
    overlay = plots.overlay_heatmap(image, heatmap)
    assert (overlay.shape, overlay.dtype) == ((40, 80, 3), np.uint8)
    assert overlay[0, -1, 0] > 2 * int(overlay[0, -1, 2])
    assert (overlay[-1, 0] == 100).all()


@pytest.mark.parametrize(
    ("create_plot", "message"),
    [
        (lambda: plots.sample_grid([]), "no images"),
        (lambda: plots.sample_grid(IMAGES, ["one"]), "4 entries, one per image; got 1"),
        (lambda: plots.sample_grid([np.zeros((3, 8, 8), np.float32)]), "uint8"),
        (lambda: plots.curves([]), "empty"),
        (lambda: plots.confusion_matrix(np.eye(3), ["a", "b"]), r"must have shape \(2, 2\)"),
        (lambda: plots.roc_curves(LABELS, PROBABILITIES, ["a"]), r"1 names.*shape \(40, 4\)"),
        (lambda: plots.overlay_heatmap(IMAGES[0], np.zeros((2, 4, 4))), "2-D"),
    ],
)
def test_plots_reject_invalid_input(create_plot, message):
    with pytest.raises(VisionkitError, match=message):
        create_plot()
