"""Measure shortcut detection: findings on real data, recall on synthetic markers, false positives and time.

python -m benchmarks.shortcuts DATA_DIRECTORY [real] [synthetic] [false-positives] [scale] [--fashion PATH]
"""

import argparse
import io
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.shortcuts import Shortcut, find_shortcuts
from visionkit.datasets.shortcuts.finder import evaluate_candidates
from visionkit.datasets.shortcuts.sample import draw_sample

SUITE = ("chest_xray", "beans", "flowers", "land_use", "commutators", "solar_cells", "magnetic_tile")
# Shape, colour, size and jitter (px in a 224 px image), relative position, and fraction of the class marked.
MARKERS = {
    "white square": ("square", (255, 255, 255), 12, 0, (0, 0), 1.0),
    "small red square": ("square", (230, 20, 20), 5, 6, (1, 1), 1.0),
    "grey square": ("square", (128, 128, 128), 14, 6, (1, 0), 1.0),
    "large black square, on 70%": ("square", (0, 0, 0), 50, 6, (0, 1), 0.7),
    "white letters": ("text", (255, 255, 255), 13, 6, (0, 0), 1.0),
    "yellow letters on an edge, on 70%": ("text", (255, 230, 0), 11, 10, (0.5, 1), 0.7),
    "letterbox": ("bars", (0, 0, 0), 20, 8, (0, 0), 1.0),
}


def open_datasets(data_directory: Path, fashion_root: Path) -> Iterator[tuple[str, ImageDataset]]:
    for name in SUITE:
        yield name, open_data(data_directory / f"suite/{name}.csv")
    for name in ("busi/fold0.csv", "busi", "cats_and_dogs_filtered"):
        yield name, open_data(data_directory / name)
    yield "digits", open_data("digits")
    yield "fashion_mnist", open_data("fashion_mnist", root=fashion_root)


def encode_one_hot(labels: np.ndarray) -> np.ndarray:
    return np.eye(labels.max() + 1, dtype=np.int8)[labels]


def time_search(dataset: ImageDataset, groups: np.ndarray | None = None) -> tuple[list[Shortcut], float]:
    """Return the shortcuts in `dataset` and the CPU seconds of the search, with the pixels already cached."""
    indices = np.flatnonzero(dataset.readable)
    label_matrix = encode_one_hot(dataset.labels)
    groups = np.arange(len(dataset)) if groups is None else groups
    start_time = time.process_time()
    shortcuts = find_shortcuts(dataset.store, label_matrix, dataset.classes, groups, dataset.columns, indices)
    return shortcuts, time.process_time() - start_time


def measure_real_dataset(name: str, dataset: ImageDataset) -> None:
    """Print the shortcuts in `dataset`, and the strongest rejected candidates with their thresholds."""
    shortcuts, seconds = time_search(dataset, dataset.groups)
    print(f"{name}: {len(dataset):,} images, {seconds:.2f} s")
    for shortcut in shortcuts:
        print(f"  DETECTED {shortcut.strength:.2f} {shortcut.text}")
    sample = draw_sample(encode_one_hot(dataset.labels), dataset.groups, np.flatnonzero(dataset.readable))
    candidates = evaluate_candidates(dataset.store, dataset.classes, dataset.columns, sample)
    rejected = [candidate for candidate in candidates if not candidate.is_confirmed]
    rejected.sort(key=lambda candidate: -candidate.evaluation.mcc)
    file_candidates = [candidate for candidate in rejected if candidate.family == "file"]
    region_candidates = [candidate for candidate in rejected if candidate.family == "region"]
    center_tested = [candidate for candidate in region_candidates[1:] if candidate.center_evaluation]
    for candidate in [*file_candidates[:1], *region_candidates[:1], *center_tested]:
        evaluation = candidate.evaluation
        text = f"MCC {evaluation.mcc:.2f}, threshold {evaluation.mcc_threshold:.2f}"
        if candidate.center_evaluation:
            text += f"; centre {candidate.center_evaluation.mcc:.2f}, limit {evaluation.max_center_mcc:.2f}"
        print(f"  rejected {dataset.classes[evaluation.classes[0]]}, {candidate.feature_name}: {text}")


def draw_marker(pixels: np.ndarray, marker: tuple[Any, ...], rng: np.random.Generator) -> np.ndarray:
    shape, colour, size, jitter, position, fraction = marker
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    image_size = image.width
    extent = np.array([3 * size if shape == "text" else size, size])
    left, top = 2 + np.array(position) * (image_size - 4 - jitter - extent) + rng.integers(0, jitter + 1, 2)
    if rng.random() >= fraction:
        return pixels
    if shape == "square":
        draw.rectangle((left, top, left + size - 1, top + size - 1), colour)
    elif shape == "text":
        draw.text((left, top), "R 042", colour, ImageFont.load_default(size))
    else:
        draw.rectangle((0, 0, image_size, size + top), colour)
        draw.rectangle((0, image_size - size - top, image_size, image_size), colour)
    return np.asarray(image)


def compress_image(pixels: np.ndarray) -> Image.Image:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return Image.open(buffer)


def measure_synthetic_markers(name: str, dataset: ImageDataset) -> None:
    """Draw each marker on a different class of up to 400 images, JPEG-compress them, and search them."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.flatnonzero(dataset.readable & (dataset.labels < 25)))[:400]
    pixels = dataset.store.get_pixels(dataset.store.audit_preprocessing)[indices]
    labels = dataset.labels[indices]
    unmarked_images = np.array([compress_image(image) for image in pixels])
    large_classes = [label for label in rng.permutation(labels.max() + 1) if (labels == label).sum() >= 12]
    results = []
    for (marker_name, marker), label in zip(MARKERS.items(), itertools.cycle(large_classes)):
        images = unmarked_images.copy()
        for index in np.flatnonzero(labels == label):
            images[index] = compress_image(draw_marker(pixels[index], marker, rng))
        marked_dataset = ImageDataset(images, labels, classes=dataset.classes)
        shortcuts, _ = time_search(marked_dataset, dataset.groups[indices])
        matches = [shortcut for shortcut in shortcuts if shortcut.class_name == dataset.classes[label]]
        result = f"{matches[0].cue} {matches[0].strength:.2f}" if matches else "MISSED"
        results.append(f"{marker_name}: {result}" + (" +OTHER" if len(shortcuts) > len(matches) else ""))
    print(f"{name}: {'; '.join(results)}")


def measure_false_positives(name: str, dataset: ImageDataset) -> None:
    """Print the findings on 10 two-class samples of 40 images, and on 100 random classes of 8 images."""

    def search_subset(label_matrix: np.ndarray, classes: list[str], indices: np.ndarray) -> list[Shortcut]:
        return find_shortcuts(dataset.store, label_matrix, classes, dataset.groups, dataset.columns, indices)

    rng = np.random.default_rng(0)
    readable = np.flatnonzero(dataset.readable)
    large_classes = np.flatnonzero(np.bincount(dataset.labels) >= 14)
    findings = []
    for _ in range(10):
        pair = rng.choice(large_classes, 2, replace=False)
        samples = [rng.permutation(readable[dataset.labels[readable] == label])[:20] for label in pair]
        shortcuts = search_subset(encode_one_hot(dataset.labels), dataset.classes, np.concatenate(samples))
        findings += [f"{item.class_name}, {item.cue} {item.strength:.2f}" for item in shortcuts]
    indices = rng.permutation(readable)[:800]
    label_matrix = np.zeros((len(dataset), 100), np.int8)
    label_matrix[indices, np.arange(len(indices)) // 8] = 1
    shortcuts = search_subset(label_matrix, [*map(str, range(100))], indices)
    print(f"{name}: 10 pairs of classes: {findings or 'none'}; random classes: {len(shortcuts) or 'none'}")


def measure_scaling(fashion: ImageDataset) -> None:
    rng = np.random.default_rng(0)
    dataset = ImageDataset(fashion.store.images, rng.integers(0, 1000, len(fashion)))
    dataset.columns = [
        {"site": f"s{site}", "age": f"{age}"} for site, age in rng.integers(0, 90, (len(dataset), 2))
    ]
    shortcuts, seconds = time_search(dataset)
    print(f"{len(dataset):,} images in 1,000 random classes: {len(shortcuts)} findings, {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", default=["real", "synthetic", "false-positives", "scale"])
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    for name, dataset in open_datasets(options.data, options.fashion):
        if "real" in options.sections:
            measure_real_dataset(name, dataset)
        if "synthetic" in options.sections and not dataset.store.has_small_images and name != "busi":
            measure_synthetic_markers(name, dataset)
        if "false-positives" in options.sections:
            measure_false_positives(name, dataset)
    if "scale" in options.sections:
        measure_scaling(open_data("fashion_mnist", root=options.fashion))


if __name__ == "__main__":
    main()
