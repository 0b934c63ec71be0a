"""A Sphinx extension that trains on synthetic images to generate the sample report and the example plots."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sphinx.application import Sphinx

import visionkit
from visionkit import plots
from visionkit.pipeline.stored_content import load_report_content
from visionkit.report.figures import FIGURE_BUILDERS
from visionkit.runs import RunDirectory

IMAGE_SIZE = 48
CLASS_COUNTS = {"sound": 240, "chipped": 180, "cracked": 180}
# Train from scratch and detect duplicates by pixels only, so that no weights are downloaded.
TRAIN_OPTIONS = {
    "model": "compact_convnet",
    "epochs": 12,
    "batch_size": 16,
    "settings": {"split.duplicates": "pixels"},
}


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_samples, priority=600)  # after `generate` has cleared _generated


def write_samples(app: Sphinx) -> None:
    figure_directory = Path(app.srcdir) / "_generated"
    site_directory = Path(app.outdir)
    site_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),  # so that the report shows relative paths
        mock.patch.dict(os.environ, VISIONKIT_CACHE=str(Path(directory) / "cache")),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        write_washers(Path("washers"))
        run = visionkit.train("washers", out="runs/washers", device="cpu", **TRAIN_OPTIONS)
        shutil.copy(run.report, site_directory / "sample-report.html")
        for name, figure in build_figures(RunDirectory(Path("runs/washers"))):
            figure.savefig(figure_directory / f"{name}.png", dpi=110)


def generate_washer(class_name: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Generate a metal washer's image, of shape (height, width, 3), and defect mask, (height, width)."""
    y, x = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j]
    # Pixel coordinates as complex numbers, after a random translation and rotation.
    point = (x + 1j * y - complex(*rng.uniform(-0.15, 0.15, 2))) * np.exp(2j * np.pi * rng.random())
    outer_radius = rng.uniform(0.62, 0.82)
    inner_radius = rng.uniform(0.18, 0.34)
    edge_distance = np.minimum(outer_radius - abs(point), abs(point) - inner_radius)
    ring_mask = np.clip(edge_distance * IMAGE_SIZE / 2, 0, 1)
    depth = {
        "sound": np.zeros_like(x),
        "chipped": rng.uniform(0.16, 0.36) - abs(point - outer_radius),
        "cracked": (rng.uniform(0.04, 0.08) - abs(point.imag - 0.04 * np.sin(12 * point.real)))
        * (point.real > 0),
    }[class_name]
    defect_mask = np.clip(depth * IMAGE_SIZE / 2, 0, 1) * ring_mask
    metal_colour = rng.uniform(160, 220) + rng.uniform(-20, 20) * np.array([1, 0.3, -1])
    shading = 1 + 0.12 * np.cos(2 * np.angle(point) + rng.uniform(0, 7))
    alpha = (ring_mask - defect_mask)[..., None]
    pixels = alpha * metal_colour * shading[..., None] + (1 - alpha) * rng.uniform(35, 85, 3)
    noise = rng.normal(0, 6, (IMAGE_SIZE, IMAGE_SIZE, 1))
    return (pixels + noise).clip(0, 255).astype(np.uint8), defect_mask > 0.3


def write_washers(root: Path) -> None:
    rng = np.random.default_rng(0)
    for label, image_count in CLASS_COUNTS.items():
        (root / label).mkdir(parents=True)
        for index in range(image_count):
            # Add label noise, so that the report has misclassified images however accurate the model is.
            true_class = "sound" if index % 25 == 24 else label
            Image.fromarray(generate_washer(true_class, rng)[0]).save(root / label / f"{index:03}.png")
    for index in range(4):  # exact duplicates for the audit to report
        shutil.copy(root / "sound" / f"{index:03}.png", root / "sound" / f"{index:03} copy.png")


def build_figures(run: RunDirectory) -> Iterator[tuple[str, Figure]]:
    content = load_report_content(run)
    rng = np.random.default_rng(1)
    yield "curves", plots.curves(content.history, best_epoch=content.best_epoch)
    for name in (
        "confusion_matrix",
        "roc_curves",
        "calibration",
        "automation",
        "sample",
        "mistakes",
        "evidence_maps",
    ):
        yield name, FIGURE_BUILDERS[name](content)
    rows = {
        name: (row.sensitivity, *row.intervals["sensitivity"])
        for name, row in content.results.scores.per_class.items()
    }
    yield "intervals", plots.intervals(rows, "Sensitivity")
    class_names = ["chipped", "cracked"]
    images, masks = zip(*(generate_washer(name, rng) for name in class_names), strict=True)
    yield "mask_sheet", plots.mask_sheet(images, masks, class_names)
    affine = visionkit.build("augmentation", "affine", rotate=90)
    variants = [[affine(image, rng) for _ in range(5)] for image in images]
    yield "augmentation_preview", plots.augmentation_preview(images, variants)
