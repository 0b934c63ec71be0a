"""Selection and fitting of the case model, on the held-out logits of the image model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from visionkit.cases.model import CaseModel, index_cases, pool_logits
from visionkit.datasets import ImageDataset
from visionkit.datasets.splitting import assign_splits
from visionkit.evaluation.arrays import encode_groups
from visionkit.model_card import ModelCard
from visionkit.pipeline.case_weights import (
    COLUMNS,
    MAXIMUM,
    MEAN,
    MINIMUM,
    PRIOR_WEIGHTS,
    TermFit,
    crossfit_terms,
)
from visionkit.pipeline.column_effects import ColumnFit, fit_column_effects, is_clear_gain
from visionkit.pipeline.crossfit.fold_assignment import FOLD_COUNT
from visionkit.pipeline.job import OutOfFoldLogits
from visionkit.report.leaderboard import InputScore
from visionkit.utils.formatting import format_list, quote_name

_MIN_CASE_COUNT = 10


class CaseFit(NamedTuple):
    """The case model, and its cross-validated logits with the dataset index of each case's deciding image."""

    model: CaseModel
    held_out: OutOfFoldLogits
    input_scores: list[InputScore]
    decisions: list[str]
    warnings: list[str]


def fit_case_model(
    model_card: ModelCard, dataset: ImageDataset, indices: np.ndarray, logits: np.ndarray, seed: int
) -> CaseFit:
    """Fit to the held-out (num_samples, num_classes) `logits` of the (num_samples,) images `indices`."""
    assert dataset.case_columns is not None
    image_cells = [dataset.columns[index] for index in indices]
    cases = index_cases(image_cells)
    case_indices = indices[[case[0] for case in cases]]
    normalized_logits = model_card.task.normalize_logits(logits)
    terms = np.zeros((len(cases), len(PRIOR_WEIGHTS), dataset.num_classes))
    for case_terms, case in zip(terms, cases, strict=True):
        case_terms[:COLUMNS] = pool_logits(normalized_logits[case])
    weights = np.outer(PRIOR_WEIGHTS, np.ones(dataset.num_classes))
    biases = np.zeros(dataset.num_classes)
    if column_fit := _fit_columns(model_card, dataset, case_indices, seed):
        terms[:, COLUMNS] = column_fit.logits[: len(cases)]
    if not (column_fit and column_fit.is_informative):
        weights[COLUMNS] = 0
    case_logits = (terms * weights).sum(axis=1)
    warnings = _describe_target_leakage(column_fit, dataset.classes) if column_fit else []
    input_scores = []
    if (folds := _assign_folds(dataset, case_indices, seed)) is None:
        folds = np.zeros(len(cases), int)
        warnings.append(
            f"Learning the weights of a case's inputs requires {_MIN_CASE_COUNT} held-out cases in several "
            f"groups; got {len(cases)}. The model has default weights."
        )
    else:
        fit_terms = functools.partial(crossfit_terms, model_card, terms, dataset.labels[case_indices], folds)
        fits, best_fit = _select_terms(fit_terms, len(cases) < len(indices), column_fit)
        weights, biases, case_logits, *_ = best_fit
        group_ids = encode_groups(dataset.groups[case_indices], len(cases))
        for name, fit in fits.items():
            interval = fit.estimate.compute_interval(group_ids)
            loss = float(fit.losses.mean())
            input_scores.append(
                InputScore(name, fit.estimate.value, interval, loss, len(cases), fit is best_fit)
            )
    effects = {}
    if column_fit and weights[COLUMNS].any():
        biases = biases + weights[COLUMNS] * column_fit.biases
        for name, effect in column_fit.effects.items():
            effects[name] = dataclasses.replace(effect, weights=(weights[COLUMNS] * effect.weights).tolist())
    model = CaseModel(dataset.case_columns, weights[:COLUMNS].tolist(), biases.tolist(), effects)
    if cases:
        outputs = model.combine_images(model_card.task, logits, image_cells)
        case_indices = indices[outputs._replace(logits=case_logits).select_images()]
    held_out = OutOfFoldLogits(case_indices, folds, case_logits)
    return CaseFit(model, held_out, input_scores, _describe_model(model), warnings)


def _select_terms(
    fit_terms: Callable[[Sequence[int]], TermFit], can_pool: bool, column_fit: ColumnFit | None
) -> tuple[dict[str, TermFit], TermFit]:
    """Return the fit with each set of inputs, by name, and the simplest that is not clearly worse."""
    image_terms = [MEAN]
    best_fit = fit_terms(image_terms)
    fits = {"images alone": best_fit}
    if can_pool:
        pooled_fit = fit_terms([MEAN, MAXIMUM, MINIMUM])
        fits = {"images alone, mean pooling": best_fit, "images alone, learned pooling": pooled_fit}
        if is_clear_gain(best_fit.losses - pooled_fit.losses):
            image_terms = [MEAN, MAXIMUM, MINIMUM]
            best_fit = pooled_fit
    if column_fit:
        joint_fit = fit_terms([*image_terms, COLUMNS])
        fits |= {"columns alone": fit_terms([COLUMNS]), "images and columns": joint_fit}
        # The columns were tested on all training cases, which can far outnumber the held-out ones.
        if column_fit.is_informative and not is_clear_gain(joint_fit.losses - best_fit.losses):
            best_fit = joint_fit
    return fits, best_fit


def _assign_folds(dataset: ImageDataset, indices: np.ndarray, seed: int) -> np.ndarray | None:
    """Return the (num_cases,) folds of the images `indices`, or None if they are too few."""
    if len(indices) < _MIN_CASE_COUNT:
        return None
    fractions = [1 / FOLD_COUNT] * FOLD_COUNT
    groups = dataset.groups[indices]
    folds = assign_splits(dataset.labels[indices], groups, fractions, seed, first_is_training=False)
    return folds if len(np.unique(folds)) > 1 else None


def _fit_columns(
    model_card: ModelCard, dataset: ImageDataset, case_indices: np.ndarray, seed: int
) -> ColumnFit | None:
    """Fit on all cases outside the test split. Those of the (num_cases,) images `case_indices` come first."""
    indices = np.concatenate([case_indices, dataset.splits["train"], dataset.splits["val"]])
    indices = indices[[case[0] for case in index_cases([dataset.columns[index] for index in indices])]]
    columns = dataset.case_columns
    if not (columns and columns.features) or (folds := _assign_folds(dataset, indices, seed)) is None:
        return None
    targets = model_card.task.to_ridge_targets(dataset.labels[indices], dataset.num_classes)
    return fit_column_effects(columns, [dataset.columns[index] for index in indices], targets, folds)


def _describe_model(model: CaseModel) -> list[str]:
    pooling = "learned" if np.any(model.pooling_weights[MAXIMUM]) else "mean"
    decisions = [f"The images of a case are combined by {pooling} pooling."]
    if model.effects:
        decisions.append(
            f"The model uses the features {format_list([*map(quote_name, model.effects)], max_items=20)}."
        )
    elif model.columns.features:
        decisions.append("The model uses no feature column, because they do not help on held-out cases.")
    return decisions


def _describe_target_leakage(column_fit: ColumnFit, classes: Sequence[str]) -> list[str]:
    return [
        f"The column {quote_name(name)} gives the label away: it explains {r2:.0%} of the variance of "
        f"{quote_name(classes[class_index])} on held-out cases. Unless it is known before the label is, "
        "that is target leakage, which inflates the scores. Remove it from --features."
        for name, (class_index, r2) in column_fit.revealed_classes.items()
    ]
