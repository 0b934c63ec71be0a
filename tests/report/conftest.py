import numpy as np
import pytest

from visionkit.evaluation import score, score_operating_point
from visionkit.report import CrossValidation, OperatingPoint, Provenance, ReportContent, Results
from visionkit.report.leaderboard import LeaderboardEntry


def generate_noise_image(_path):
    """Return a (224, 224, 3) image of uniform noise, the worst case for compression."""
    return np.random.default_rng(0).integers(0, 256, (224, 224, 3), dtype=np.uint8)


@pytest.fixture
def make_results():
    def create_results(
        classes=("cat", "dog"), image_count=1000, error_count=50, confidence=0.95, groups=None, **fields
    ):
        """Return results in which the first `error_count` images are misclassified as the next class."""
        labels = np.arange(image_count) % len(classes)
        predictions = np.where(np.arange(image_count) < error_count, (labels + 1) % len(classes), labels)
        probabilities = np.where(
            np.eye(len(classes))[predictions], confidence, (1 - confidence) / (len(classes) - 1)
        )
        paths = [f"/home/someone/photos/{index}.png" for index in range(image_count)]
        return Results(
            score(labels, probabilities, classes, groups=groups), paths, labels, probabilities, **fields
        )

    return create_results


@pytest.fixture
def clean_audit():
    return {
        "images": 1000,
        "classes": {name: {"images": 500, "groups": 500} for name in ("cat", "dog")},
        **{key: [] for key in ("unreadable", "duplicates", "conflicts", "leaks", "odd_sizes", "warnings")},
        "unreadable_reasons": {},
        "leaks_left_out": True,
        "typical_size": [64, 48],
        "imbalance": 1.0,
        "groups_given": True,
    }


@pytest.fixture
def make_content(make_results, clean_audit):
    def create_content(num_classes=2, text="plain", finding_count=20, **fields):
        """Return content for every section, with `text` in each user-supplied string."""
        classes = [f"{text} {index}" for index in range(num_classes)]
        operating_point = OperatingPoint(
            classes[:1], 0.3, score_operating_point([0, 1], [0, 1], [0]), sensitivity=0.95
        )
        results = make_results(
            classes,
            operating_point=operating_point,
            temperature=1.2,
            explain=lambda paths, _: [(generate_noise_image(path), np.eye(7)) for path in paths],
        )
        paths = [f"{index} {text}" for index in range(finding_count)]
        audit = clean_audit | {
            "classes": {
                name: {"images": 9, "groups": 8, "train": 5, "val": 2, "test": 2} for name in classes
            },
            "unreadable": paths,
            "unreadable_reasons": dict.fromkeys(paths, text),
            "duplicates": [paths] * 10,
            "conflicts": [[path, paths[0]] for path in paths],
            "leaks": [
                {"path": path, "split": "train", "matches": path, "matches_split": "test"} for path in paths
            ],
            "odd_sizes": [{"path": path, "width": 1, "height": 900} for path in paths],
            "warnings": paths,
        }
        row = {"stage": text, "train_loss": 0.3, "train_accuracy": 0.9, "lr": 1e-3, "seconds": 2.0}
        default_fields = {
            "title": text,
            "facts": {text: text},
            "picture": generate_noise_image,
            "label_of": {path: classes[index % num_classes] for index, path in enumerate(paths)},
            "audit": audit,
            "results": results,
            "history": [row | {"epoch": 1, "stage": "head"}, row | {"epoch": 2, "val_accuracy": 0.88}],
            "best_epoch": 2,
            "cross_validation": CrossValidation(
                [results.scores] * 3, results.paths, results.labels, results.probabilities
            ),
            "decisions": paths,
            "leaderboard": [LeaderboardEntry(text, 0.9, 2.0, 5.0, 1.5, selected=True)],
            "cautions": [text],
            "provenance": Provenance(text, text, {text: text}, text),
        }
        return ReportContent(**default_fields | fields)

    return create_content
