"""Post-training calibration on held-out predictions: temperature, thresholds and the OOD detector."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from visionkit import report
from visionkit.datasets import ImageDataset
from visionkit.datasets.splitting import draw_stratified_indices
from visionkit.errors import DataError, OptionError, format_suggestion
from visionkit.evaluation import choose_threshold, independent_count, positives_needed
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.evaluation.selective_prediction import REJECT_ALL_THRESHOLD, select_review_threshold
from visionkit.model_card import ModelCard, ReviewPolicy
from visionkit.models import Classifier
from visionkit.ood import OodDetector
from visionkit.pipeline.case_fitting import CaseFit, fit_case_model
from visionkit.pipeline.drift_reference import fit_drift_reference
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.prediction import predict_from_logits
from visionkit.recipes.schema import OperatingPointConfig
from visionkit.runs import RunDirectory
from visionkit.tasks import OperatingThreshold, require_classification
from visionkit.utils import progress

# Sample sizes for fitting the OOD detector's principal components and its distance threshold.
_OOD_FIT_SAMPLE_SIZE = 256
_OOD_THRESHOLD_SAMPLE_SIZE = 1000
_CONFIDENCE_LEVEL = 0.9


class CalibrationResult(NamedTuple):
    """The scorer of the calibrated model, the calibration warnings, and the fit of any case model."""

    scorer: DatasetScorer
    warnings: list[str]
    case_fit: CaseFit | None = None

    def score_test_split(self) -> report.Results | None:
        dataset = self.scorer.data
        if not len(test_indices := dataset.splits["test"]):
            return None
        return self.scorer.compute_results(test_indices, dataset.labels[dataset.splits["train"]])


def build_threshold_targets(
    config: OperatingPointConfig, dataset: ImageDataset, indices: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a (num_classes,) class mask and (num_samples,) binary targets for each threshold."""
    task = require_classification(dataset.task, "`operating_point`")
    specified_classes = config.positive or config.negative or []
    class_names = [specified_classes] if isinstance(specified_classes, str) else specified_classes
    for name in class_names:
        if name not in dataset.classes:
            hint = format_suggestion(name, dataset.classes)
            raise OptionError(
                f"In the recipe, operating_point: unknown class {name!r}.{hint} "
                f"The classes are: {', '.join(dataset.classes[:20])}."
            )
    class_groups = task.group_positive_classes(
        dataset.classes, class_names, are_negative=config.positive is None
    )
    label_matrix = task.to_label_matrix(dataset.labels[indices], dataset.num_classes)
    class_masks = [np.isin(dataset.classes, names) for names in class_groups]
    targets = [label_matrix[:, mask].max(axis=1) for mask in class_masks]
    if not all({0, 1} <= set(values.tolist()) for values in targets):
        raise DataError(
            "`operating_point` requires both positive and negative validation images; got "
            f"{[int((values == 1).sum()) for values in targets]} positives among {len(indices):,} images. "
            "Add independent images or, if the model trains in stages, increase split.val."
        )
    return list(zip(class_masks, targets, strict=True))


def calibrate_model(
    job: TrainingJob, run_directory: RunDirectory, fit_result: FitResult | None
) -> CalibrationResult:
    """Calibrate the model card on validation or out-of-fold logits, and mark the run as finished."""
    dataset = job.data
    train_indices = dataset.splits["train"]
    train_labels = dataset.labels[train_indices]
    model_card = run_directory.read_model_card(allow_unfinished=True)
    model_card = dataclasses.replace(
        model_card,
        task=model_card.task.fit_constraints(train_labels, dataset.groups[train_indices]),
        mirror_average=job.recipe.mirror_average,
        label_column=job.recipe.data.get("label"),
    )
    cached_outputs = fit_result.cached_outputs if fit_result and isinstance(job.model, Classifier) else None
    scorer = DatasetScorer.from_model(job.model, model_card, dataset, job.device, cached_outputs)
    warnings: list[str] = []
    out_of_fold = fit_result.out_of_fold if fit_result else None
    validation = fit_result.validation if fit_result else None
    held_out = validation or out_of_fold
    indices = dataset.splits["val"] if held_out is None else held_out.indices
    case_fit = None
    if len(indices):
        features = None
        if validation is not None:  # the fine-tuned members have seen the labels of all other images
            logits = validation.logits
            holdout_features = _sample_features(scorer, indices, _OOD_THRESHOLD_SAMPLE_SIZE)
            fit_indices = train_indices
        elif out_of_fold is None:
            logits, features = scorer.compute_outputs(indices, keep_features=True)
            holdout_features = features
            fit_indices = train_indices
        else:  # frozen features are label-independent: fit the OOD threshold on the odd folds' features
            logits = out_of_fold.logits
            odd_fold_indices = indices[np.isin(out_of_fold.folds, np.unique(out_of_fold.folds)[1::2])]
            fit_indices = np.setdiff1d(train_indices, odd_fold_indices)
            holdout_indices = odd_fold_indices if len(odd_fold_indices) else indices
            holdout_features = _sample_features(scorer, holdout_indices, _OOD_THRESHOLD_SAMPLE_SIZE)
        fit_features = _sample_features(scorer, fit_indices, _OOD_FIT_SAMPLE_SIZE)
        if dataset.case_columns:  # the calibration and all thresholds then apply to cases
            case_fit = fit_case_model(model_card, dataset, indices, logits, job.recipe.seed)
            indices, _, logits = case_fit.held_out
        model_card = model_card.replace_calibration(
            *model_card.task.fit_calibration(logits, dataset.labels[indices], model_card.calibration)
        )
        task = model_card.task.disable_untrained_labels(train_labels)
        detector = OodDetector.fit(fit_features, holdout_features)
        model_card = dataclasses.replace(model_card, task=task, detector=detector)
        if config := job.recipe.operating_point:
            model_card, warnings = _fit_operating_points(model_card, config, dataset, indices, logits)
        if review := job.recipe.review:
            model_card, review_warnings = _fit_review_threshold(
                model_card, review.accuracy, dataset, indices, logits
            )
            warnings += review_warnings
        if not case_fit:
            reference = fit_drift_reference(scorer, model_card, indices, logits, features, fit_indices)
            model_card = dataclasses.replace(model_card, drift_reference=reference)
    elif review := job.recipe.review:
        policy = ReviewPolicy(review.accuracy, REJECT_ALL_THRESHOLD)
        model_card = dataclasses.replace(model_card, review=policy)
        warnings = ["No held-out images: confidence is uncalibrated and every prediction needs review."]
    elif out_of_fold is not None:
        warnings = ["No held-out images: calibration and out-of-distribution detection are disabled."]
    if not len(indices):
        task = model_card.task.disable_untrained_labels(train_labels)
        model_card = dataclasses.replace(model_card, task=task)
    warnings += fit_result.warnings if fit_result else ()
    if dataset.case_columns:
        case_fit = case_fit or fit_case_model(
            model_card, dataset, indices, np.zeros((0, dataset.num_classes)), job.recipe.seed
        )
        model_card = dataclasses.replace(model_card, case_model=case_fit.model)
        warnings += case_fit.warnings
        for decision in case_fit.decisions:
            progress.log_message(decision)
    for warning in warnings:
        progress.log_message(f"Warning: {warning}")
    run_directory.finalize_run(model_card)
    return CalibrationResult(dataclasses.replace(scorer, model_card=model_card), warnings, case_fit)


def _sample_features(scorer: DatasetScorer, indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return the (num_sampled, num_features) features of at most `max_count` of the 1-D `indices`."""
    sample_indices = draw_stratified_indices(indices, scorer.data.labels, max_count)
    return scorer.compute_outputs(sample_indices, keep_features=True).features


def _fit_review_threshold(
    model_card: ModelCard, accuracy: float, dataset: ImageDataset, indices: np.ndarray, logits: np.ndarray
) -> tuple[ModelCard, list[str]]:
    probabilities, predictions = predict_from_logits(logits, model_card)
    task = require_classification(model_card.task, "`review`")
    correct_mask = task.is_correct(dataset.labels[indices], predictions)
    confidence = task.compute_confidence(probabilities, predictions)
    threshold = select_review_threshold(confidence, correct_mask, accuracy, dataset.groups[indices])
    min_count = math.ceil(round(accuracy / (1 - accuracy), 6))
    warning = (
        f"Every prediction needs review: no confidence threshold reaches an accuracy of {100 * accuracy:g}% "
        f"on the {len(indices):,} held-out predictions. That requires at least {min_count:,} confident, "
        "independent predictions without an error."
    )
    warnings = [warning] if threshold == REJECT_ALL_THRESHOLD else []
    return dataclasses.replace(model_card, review=ReviewPolicy(accuracy, threshold)), warnings


def _fit_operating_points(
    model_card: ModelCard,
    config: OperatingPointConfig,
    dataset: ImageDataset,
    indices: np.ndarray,
    logits: np.ndarray,
) -> tuple[ModelCard, list[str]]:
    target_rates = config.model_dump(include={"sensitivity", "specificity"})
    unit = "case" if dataset.case_columns else "image"
    warnings = []
    probabilities, _ = predict_from_logits(logits, model_card)
    for class_mask, targets in build_threshold_targets(config, dataset, indices):
        observed_mask = targets != UNKNOWN_LABEL
        positive_classes = np.array(model_card.classes)[class_mask].tolist()
        scores = probabilities[observed_mask][:, class_mask].sum(axis=1)
        positive_mask = targets[observed_mask] == 1
        groups = dataset.groups[indices[observed_mask]]
        threshold = choose_threshold(
            scores, positive_mask, confidence=_CONFIDENCE_LEVEL, groups=groups, **target_rates
        )
        point = OperatingThreshold(positive_classes, threshold, **target_rates)
        task = require_classification(model_card.task, "`operating_point`")
        model_card = model_card.replace_calibration(*task.add_operating_point(point, model_card.calibration))
        label_suffix = task.format_threshold_scope(positive_classes)
        warnings += _get_sample_size_warnings(target_rates, groups, positive_mask, label_suffix, unit)
    if config.sensitivity:
        warnings += _get_exclusivity_warnings(model_card)
    return model_card, warnings


def _get_exclusivity_warnings(model_card: ModelCard) -> list[str]:
    """Return a warning for each exclusive pair of labels that both have a sensitivity target."""
    points = model_card.task.list_operating_points(model_card.calibration)
    target_labels = {label for point in points for label in point.positive}
    return [
        f"The labels {first_label!r} and {second_label!r} are mutually exclusive, so an image that reaches "
        "both thresholds is assigned only one, and their sensitivity may be below the target."
        for first_label, second_label in model_card.task.list_exclusive_labels(model_card.classes)
        if {first_label, second_label} <= target_labels
    ]


def _get_sample_size_warnings(
    target_rates: dict[str, float],
    groups: np.ndarray,
    positive_mask: np.ndarray,
    label_suffix: str,
    unit: str,
) -> list[str]:
    metric, polarity = (
        ("sensitivity", "positive") if target_rates["sensitivity"] else ("specificity", "negative")
    )
    sample_count = independent_count(groups[positive_mask == (polarity == "positive")])
    required_count = positives_needed(target_rates[metric], _CONFIDENCE_LEVEL)
    if required_count is not None and sample_count >= required_count:
        return []
    requirement = "No sample size can guarantee it"
    if required_count is not None:
        requirement = f"It requires {required_count:,} independent {polarity} {unit}s"
    return [
        f"A {metric} of {100 * target_rates[metric]:g}%{label_suffix} may not generalize to new images. "
        f"{requirement}, and the threshold was fitted on {sample_count:,}, with no errors among them."
    ]
