"""Measure the few-shot score, out-of-distribution (OOD) detection and heatmaps of the recipe `auto`.

    python -m benchmarks.auto_capabilities DATA_DIRECTORY [--runs runs/benchmark]

OOD detection and heatmaps are measured on the runs that `benchmarks.training` saved.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import visionkit
from visionkit.datasets import open_data
from visionkit.images import find_images, find_masks, read_mask
from visionkit.utils import progress
from visionkit.utils.csv_files import read_csv

LABELS_PER_CLASS = 5
TRIAL_COUNT = 3


def measure_few_shot_f1(manifest: Path) -> list[float]:
    """Return the test macro F1 of each trial, trained on `LABELS_PER_CLASS` images per class."""
    dataset = open_data(manifest)
    scores = []
    for seed in range(TRIAL_COUNT):
        splits = np.where(dataset.user_splits == "test", "test", "").astype("U5")
        rng = np.random.default_rng(seed)
        for label in range(dataset.num_classes):
            indices = np.flatnonzero((dataset.labels == label) & (dataset.user_splits != "test"))
            splits[rng.choice(indices, LABELS_PER_CLASS, replace=False)] = "train"
        with tempfile.TemporaryDirectory() as run_directory, progress.enable_output(False):
            scores.append(visionkit.train(dataset.resplit(splits), run_directory).metrics["test"]["macro_f1"])
    return scores


def measure_ood_fraction(run: Path, images: list[str] | list[Path]) -> float:
    return float(np.mean([prediction.unfamiliar for prediction in visionkit.load(run).predict(images)]))


def evaluate_heatmap_peaks(run: Path) -> list[bool]:
    """Return, for each test image with a lesion, whether its true class's heatmap peaks inside the mask."""
    model = visionkit.load(run)
    is_inside_mask = []
    for row in read_csv(run / "predictions.csv"):
        if row["label"] != "normal":
            heatmap = model.explain(row["path"], row["label"])[1]
            mask = read_mask(find_masks(Path(row["path"])), heatmap.shape[::-1])
            is_inside_mask.append(bool(mask.ravel()[heatmap.argmax()]))
    return is_inside_mask


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    for name in ("flowers", "land_use"):
        scores = measure_few_shot_f1(options.data / "suite" / f"{name}.csv")
        print(
            f"{name}, {LABELS_PER_CLASS} labels per class: {np.mean(scores):.1%} from {np.round(scores, 3)}"
        )
    ood_paths = find_images(options.data / "cats_and_dogs_filtered" / "validation")[::5]
    for name in ("beans", "flowers", "land_use"):
        run = options.runs / f"{name}-visionkit-auto-0"
        test_paths = [row["path"] for row in read_csv(run / "predictions.csv")]
        recall = measure_ood_fraction(run, ood_paths)
        false_positive_rate = measure_ood_fraction(run, test_paths)
        print(f"{name} flags {recall:.1%} of cats and dogs and {false_positive_rate:.1%} of its test images")
    for run in sorted(options.runs.glob("busi-*-auto-0")):
        is_inside_mask = evaluate_heatmap_peaks(run)
        print(f"{run.name}: {np.mean(is_inside_mask):.1%} of {len(is_inside_mask)} heatmaps peak in the mask")


if __name__ == "__main__":
    main()
