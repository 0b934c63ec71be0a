"""Measure the gain in test macro F1 from unlabelled images, with five labels for each class.

    python -m benchmarks.unlabelled MANIFEST.csv... [--recipe small] [--draws 3]

A manifest has the columns `path,label,group,split`. Its other non-test images become unlabelled rows.
"""

import argparse
import csv
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import visionkit

LABELS_PER_CLASS = 5


def write_few_labels(manifest, output_path, seed):
    with manifest.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    label_counts = Counter()
    for row in random.Random(seed).sample(rows, len(rows)):
        row["path"] = manifest.parent.resolve() / row["path"]
        if row["split"] != "test":
            label_counts[row["label"]] += 1
            row["split"] = "train"
            row["label"] = row["label"] if label_counts[row["label"]] <= LABELS_PER_CLASS else ""
    with output_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def measure_scores(manifest, recipe, seed):
    """Return the test macro F1 without and with the unlabelled rows."""
    with tempfile.TemporaryDirectory() as directory:
        write_few_labels(manifest, table := Path(directory, "labels.csv"), seed)
        runs = (
            visionkit.train(table, Path(directory, name), recipe=recipe, settings=settings, report=False)
            for name, settings in (("without", {"unlabelled": False}), ("with", {}))
        )
        return [100 * run.metrics["test"]["macro_f1"] for run in runs]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--recipe", default="auto")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    for manifest in arguments.manifests:
        scores = [measure_scores(manifest, arguments.recipe, seed) for seed in range(arguments.draws)]
        baseline, score = map(statistics.mean, zip(*scores, strict=True))
        print(f"{manifest.stem}: {baseline:.1f} without, {score:.1f} with unlabelled images", flush=True)


if __name__ == "__main__":
    main()
