"""Compare a multi-label model of cases with the mean of its images' probabilities, on unseen cases.

    python -m benchmarks.cases RUN TABLE.csv

The table must have none of the run's training cases.
"""

import argparse

import numpy as np

import visionkit
from visionkit.cases.model import index_cases
from visionkit.datasets.loader import open_data_for_model
from visionkit.pipeline.image_outputs import compute_cached_outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("table")
    arguments = parser.parse_args()
    predictor = visionkit.load(arguments.run)
    card = predictor.card
    task = card.task
    dataset = open_data_for_model(card, arguments.table)
    logits = compute_cached_outputs(predictor, dataset, keep_features=False).logits
    cases = index_cases(dataset.columns)
    labels = dataset.labels[[case[0] for case in cases]]
    image_probabilities, _ = task.predict_uncalibrated(logits)
    means = np.array([image_probabilities[case].mean(axis=0) for case in cases])
    case_logits = card.case_model.combine_images(task, logits, dataset.columns).logits
    predictions = task.predict(case_logits, card.calibration), (means, means >= 0.5)
    # The number of images can itself reveal a label, which the second row excludes.
    sizes = np.array([*map(len, cases)])
    for name, mask in (("all cases", sizes > 0), ("complete cases", sizes == sizes.max())):
        first, second = ((values[mask], decisions[mask]) for values, decisions in predictions)
        key = "mean_average_precision"
        model_score, mean_score = (task.compute_metrics(labels[mask], *pair)[key] for pair in (first, second))
        gain = task.compare_metrics(labels[mask], first, second, None)[key]
        print(
            f"{mask.sum():,} {name}: mAP {model_score:.2%} against the mean's {mean_score:.2%}; "
            f"{100 * gain.difference:+.2f} points ({100 * gain.low:+.2f} to {100 * gain.high:+.2f})"
        )


if __name__ == "__main__":
    main()
