import numpy as np
import pytest

from visionkit.evaluation import score_operating_point
from visionkit.report import CrossValidation, OperatingPoint, ReportContent
from visionkit.report.diagnostics import collect_warnings

LEAK = {"path": "a", "split": "train", "matches": "b", "matches_split": "test"}
UNMET_OPERATING_POINT = OperatingPoint(
    ["dog"], 0.4, score_operating_point([1, 1, 0], [1, 0, 0], [1]), sensitivity=0.95
)


def format_warnings(**fields):
    return " ".join(" ".join(warning) for warning in collect_warnings(ReportContent("run", **fields)))


def test_valid_run_has_no_warnings(make_results, clean_audit):
    history = [{"epoch": 1, "train_accuracy": 0.97, "val_accuracy": 0.95}]
    assert (
        format_warnings(results=make_results(), audit=clean_audit | {"leaks": [LEAK]}, history=history) == ""
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"image_count": 40, "error_count": 2}, "test set is small"),
        ({"groups": np.arange(1000) // 50}, "1,000 images in 20 independent cases"),
        ({"image_count": 150, "error_count": 40}, "interval is wide"),
        ({"error_count": 490}, "not clearly better than the baseline"),
        ({"error_count": 600}, "only 40.0% of “cat”"),
        ({"image_count": 9, "error_count": 0}, "“dog” (4)"),
        ({"confidence": 0.99, "error_count": 200}, "overconfident"),
        ({"confidence": 0.6}, "underconfident"),
        ({"operating_point": UNMET_OPERATING_POINT}, "sensitivity target was missed"),
    ],
)
def test_low_or_imprecise_metrics_trigger_warning(make_results, options, expected):
    assert expected in format_warnings(results=make_results(**options))


def test_calibration_warning_ignores_sampling_noise(make_results):
    results = make_results(image_count=10, error_count=3, confidence=0.8)
    assert "poorly calibrated" not in format_warnings(results=results)


@pytest.mark.parametrize(
    ("finding", "expected"),
    [
        ({"leaks": [LEAK], "leaks_left_out": False}, "data leakage between splits"),
        ({"conflicts": [["a", "b"]]}, "labels conflict"),
        ({"unreadable": ["a"]}, "1 file could not be read"),
        ({"imbalance": 30.0}, "30.0 times"),
        ({"groups_given": False}, "no patient or group ids"),
    ],
)
def test_audit_finding_triggers_warning(clean_audit, finding, expected):
    assert expected in format_warnings(audit=clean_audit | finding)


def test_training_accuracy_of_cross_fitted_run_triggers_no_warning():
    history = [
        {"epoch": 1, "stage": "patch head", "train_loss": 1, "train_accuracy": 0.7, "val_accuracy": 0.7},
        {"epoch": 2, "stage": "head", "train_accuracy": 0.99, "val_accuracy": 0.8},
    ]
    assert format_warnings(history=history, best_epoch=2) == ""


@pytest.mark.parametrize(("error_count", "is_expected"), [(10, False), (110, False), (250, True)])
def test_test_accuracy_far_below_cross_validation_triggers_warning(make_results, error_count, is_expected):
    pooled = make_results(error_count=100)
    folds = CrossValidation([pooled.scores], pooled.paths, pooled.labels, pooled.probabilities, pooled=pooled)
    warnings = format_warnings(results=make_results(error_count=error_count), cross_validation=folds)
    assert ("than in cross-validation. Its accuracy is" in warnings) == is_expected


def test_cross_validated_run_is_not_advised_to_cross_validate(make_results):
    results = make_results(image_count=150, error_count=40)
    folds = CrossValidation([results.scores], results.paths, results.labels, results.probabilities)
    assert "Cross-validation or more images" in format_warnings(results=results)
    assert "Cross-validation" not in format_warnings(results=results, cross_validation=folds)


def test_overfitting_check_uses_best_epoch():
    history = [
        {"epoch": 1, "train_accuracy": 0.8, "val_accuracy": 0.8},
        {"epoch": 2, "train_accuracy": 1.0, "val_accuracy": 0.7},
    ]
    assert "overfits" in format_warnings(history=history)
    assert format_warnings(history=history, best_epoch=1) == ""
