"""Measure the test accuracy and coverage of selective prediction at two values of `review.accuracy`.

    python -m benchmarks.selective_prediction RUN...

The runs must be cross-fitted, like most that `benchmarks.training` saves. `review.accuracy` does not change
the model, so each threshold is selected from the run's out-of-fold predictions, as `train` does.
"""

import argparse
from pathlib import Path

import numpy as np

import visionkit
from visionkit.evaluation.selective_prediction import compute_selective_scores, select_review_threshold
from visionkit.utils.csv_files import read_csv
from visionkit.utils.formatting import format_interval, format_percent

TARGET_ACCURACIES = (0.95, 0.99)


def parse_predictions(rows: list[dict[str, str]]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the (num_rows,) confidences, mask of correct predictions and groups."""
    confidence = np.array([float(row["confidence"]) for row in rows])
    correct_mask = np.array([row["label"] == row["predicted"] for row in rows])
    return confidence, correct_mask, [row["group"] for row in rows]


def measure_coverage(run: Path) -> None:
    fold_confidence, fold_correct_mask, fold_groups = parse_predictions(read_csv(run / "out_of_fold.csv"))
    test_rows = read_csv(run / "predictions.csv")
    confidence, correct_mask, groups = parse_predictions(test_rows)
    predictions = visionkit.load(run).predict([row["path"] for row in test_rows])
    ood_mask = np.array([prediction.unfamiliar for prediction in predictions])
    print(f"{run.name}: accuracy {correct_mask.mean():.1%}, {ood_mask.mean():.1%} out of distribution")
    for target in TARGET_ACCURACIES:
        threshold = select_review_threshold(fold_confidence, fold_correct_mask, target, fold_groups)
        scores = compute_selective_scores(correct_mask, (confidence >= threshold) & ~ood_mask, groups)
        interval = f" ({format_interval(scores.interval)})" if scores.interval else ""
        accuracy = format_percent(scores.accuracy)
        print(f"  target {target:.0%}: coverage {scores.coverage:.0%} at {accuracy}{interval}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path, nargs="+")
    for run in parser.parse_args().runs:
        measure_coverage(run)


if __name__ == "__main__":
    main()
