"""Compare labels selected by active learning with 1.5 times as many random labels.

    python -m benchmarks.active_learning DATA_DIRECTORY [--datasets beans land_use] [--split val] [--train]

Each trial takes a random 80% of the training images as its unlabelled pool, and labels it in rounds with the
dataset's ground truth. Tune settings with `--split val`, and use `test` only for the final results.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np

import visionkit
from visionkit.annotation.active_learning import select_images_to_label
from visionkit.annotation.embedding import PcaProjection, load_embedding_records
from visionkit.annotation.image_pool import build_image_pool
from visionkit.annotation.linear_probe import TrainingLabels
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets import ImageDataset, open_data
from visionkit.utils import progress

TRIAL_COUNT = 3
ROUND_COUNT = 4
RANDOM_ORDER_COUNT = 10
RANDOM_BUDGET_FACTOR = 1.5


class ActiveLearningTrial:
    """An image pool and a holdout split. Its methods take `labelled_indices` into the pool."""

    def __init__(self, dataset: ImageDataset, holdout_split: str, seed: int) -> None:
        self.dataset = dataset
        self.rng = np.random.default_rng(seed)
        self.holdout_indices = np.flatnonzero(dataset.user_splits == holdout_split)
        train_indices = np.flatnonzero(dataset.user_splits == "train")
        sampled_indices = self.rng.permutation(train_indices)[: len(train_indices) * 4 // 5]
        rows = {index: ManifestRow(Path(dataset.paths[index])) for index in sampled_indices.tolist()}
        self.image_pool = build_image_pool([*rows.values()], "cpu")
        index_by_id = {row.id: index for index, row in rows.items()}
        self.dataset_indices = np.array([index_by_id[row_id] for row_id in self.image_pool.row_ids])
        self.unlabelled_rows = [rows[index] for index in self.dataset_indices]
        records, _ = load_embedding_records([*map(Path, dataset.paths)], dataset.store.digests, "cpu")
        projection = PcaProjection([records[i] for i in self.dataset_indices])
        self.holdout_embeddings = projection.project_records([records[i] for i in self.holdout_indices])

    def annotate_rows(self, labelled_indices: list[int]) -> list[ManifestRow]:
        rows = list(self.unlabelled_rows)
        labels = self.dataset.label_texts
        for index in labelled_indices:
            annotation = Annotation((labels[self.dataset_indices[index]],))
            rows[index] = dataclasses.replace(rows[index], annotation=annotation)
        return rows

    def select_images(self, round_size: int) -> list[int]:
        labelled_indices: list[int] = []
        for _ in range(ROUND_COUNT):
            rows = self.annotate_rows(labelled_indices)
            labelled_indices += select_images_to_label(self.image_pool, rows, False, round_size)
        return labelled_indices

    def evaluate_probe(self, labelled_indices: list[int]) -> float:
        """Return the holdout accuracy of the linear probe that `review` uses."""
        labels = TrainingLabels.from_rows(self.annotate_rows(labelled_indices), is_multilabel=False)
        embeddings = self.image_pool.embeddings
        scores = labels.predict_scores(embeddings, labels.train_indices, self.holdout_embeddings)
        predictions = np.array(labels.classes)[scores.argmax(1)]
        return float(np.mean(predictions == np.array(self.dataset.label_texts)[self.holdout_indices]))

    def evaluate_training(self, labelled_indices: list[int]) -> float:
        """Return the holdout accuracy of a default `train` run."""
        splits = np.full(len(self.dataset), "", "U5")
        splits[self.dataset_indices[labelled_indices]] = "train"
        splits[self.holdout_indices] = "test"
        with tempfile.TemporaryDirectory() as run_directory:
            return visionkit.train(self.dataset.resplit(splits), run_directory).metrics["test"]["accuracy"]


def measure_dataset(manifest: Path, holdout_split: str, include_training: bool) -> None:
    dataset = open_data(manifest)
    round_size = max(20, 2 * dataset.num_classes)
    results: dict[tuple[str, int], list[list[float]]] = {}
    for seed in range(TRIAL_COUNT):
        trial = ActiveLearningTrial(dataset, holdout_split, seed)
        selected_indices = trial.select_images(round_size)
        orders = [trial.rng.permutation(len(trial.image_pool)).tolist() for _ in range(RANDOM_ORDER_COUNT)]
        for label_count in range(round_size, round_size * ROUND_COUNT + 1, round_size):
            random_accuracies = [
                np.mean([trial.evaluate_probe(order[: int(label_count * factor)]) for order in orders])
                for factor in (1, RANDOM_BUDGET_FACTOR)
            ]
            accuracies = [trial.evaluate_probe(selected_indices[:label_count]), *random_accuracies]
            results.setdefault(("Probe", label_count), []).append(accuracies)
        if include_training:
            random_indices = orders[0][: int(len(selected_indices) * RANDOM_BUDGET_FACTOR)]
            accuracies = [
                trial.evaluate_training(selected_indices),
                np.nan,
                trial.evaluate_training(random_indices),
            ]
            results.setdefault(("`train`", round_size * ROUND_COUNT), []).append(accuracies)
    for (model, label_count), trials in results.items():
        means = " | ".join("" if np.isnan(mean) else f"{100 * mean:.1f}" for mean in np.mean(trials, axis=0))
        margins = ", ".join(f"{100 * (accuracies[0] - accuracies[2]):+.1f}" for accuracies in trials)
        print(f"| `{manifest.stem}` | {model} | {label_count} | {means} | {margins} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", default=["beans", "land_use"])
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--train", action="store_true", help="also evaluate the last round with `train`")
    options = parser.parse_args()
    print("| Dataset | Model | Labels | Suggested | Random | Random, 1.5 times as many | Margin per trial |")
    with progress.enable_output(False):
        for name in options.datasets:
            measure_dataset(options.data / "suite" / f"{name}.csv", options.split, options.train)


if __name__ == "__main__":
    main()
