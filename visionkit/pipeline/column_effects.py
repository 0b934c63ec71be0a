"""Cross-fitted ridge regression of the labels of cases on their feature columns."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from visionkit.cases.columns import CaseColumns, ColumnEffect
from visionkit.cases.model import Cells
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.models.ridge import fit_ridge

# In units of cases, because the encoded values are in [0, 1].
_PENALTIES = (0.3, 3.0, 30.0, 300.0)
# A column reveals a label if it alone explains this fraction of the label's variance on held-out cases.
_MIN_REVEALING_R2 = 0.75


class ColumnFit(NamedTuple):
    """The model of the columns alone.

    Attributes:
        effects: By name, the selected columns.
        logits: The (num_cases, num_classes) out-of-fold sum of the effects and `biases`.
        biases: The (num_classes,) offsets that give that sum a mean of 0.
        is_informative: Whether the columns clearly predict held-out labels better than a constant.
        revealed_classes: By column name, the index and held-out R² of a class that the column reveals.
    """

    effects: dict[str, ColumnEffect]
    logits: np.ndarray
    biases: np.ndarray
    is_informative: bool
    revealed_classes: dict[str, tuple[int, float]]


def is_clear_gain(gains: np.ndarray, test_count: int = 1) -> bool:
    """Return whether the mean of the (num_cases,) reductions in loss exceeds its standard error.

    The margin grows with `test_count`, because the best of many comparisons is high by chance.
    """
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > standard_error * np.sqrt(1 + 1.5 * np.log(test_count)))


def fit_column_effects(
    columns: CaseColumns, case_cells: Sequence[Cells], targets: np.ndarray, folds: np.ndarray
) -> ColumnFit:
    """Fit the (num_cases, num_classes) ridge `targets`, with cross-validation over (num_cases,) `folds`."""
    effects = {}
    inputs = {}
    for name in columns.features:
        cells = [row[name] for row in case_cells]
        effects[name] = ColumnEffect.fit_encoding(cells, is_numeric=name in (columns.numeric_features or ()))
        inputs[name] = effects[name].encode_cells(cells)
    observed_mask = targets != UNKNOWN_LABEL
    # Dividing a least-squares effect by the target's variance approximates its log odds ratio.
    variances = np.ma.array(targets, mask=~observed_mask).var(axis=0).filled(0)
    scales = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)

    def crossfit_ridge(features: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (num_cases, num_classes) out-of-fold effects and relative squared errors."""
        outputs, biases = np.zeros((2, *targets.shape))
        for fold in np.unique(folds):
            mask = folds == fold
            weight, bias = fit_ridge(features[~mask], targets[~mask], strength=penalty, total_variance=1)
            outputs[mask] = features[mask] @ weight.T
            biases[mask] = bias
        return outputs, (outputs + biases - targets) ** 2 * observed_mask * scales

    _, baseline_errors = crossfit_ridge(np.zeros((len(targets), 1)), 1)
    informative_names = []
    revealed_classes = {}
    for name, features in inputs.items():
        gains = baseline_errors - crossfit_ridge(features, 1)[1]
        informative_names += [name] if is_clear_gain(gains.sum(axis=1), len(inputs)) else []
        r2 = gains.sum(axis=0) / np.maximum(baseline_errors.sum(axis=0), 1e-9)
        if r2.max() >= _MIN_REVEALING_R2:
            revealed_classes[name] = int(r2.argmax()), float(r2.max())
    # Screening suits a few strong columns among noise, and shrinkage alone suits many weak ones.
    name_sets = dict.fromkeys(map(tuple, filter(None, [informative_names, inputs])))
    errors = {
        (names, penalty): crossfit_ridge(np.hstack([inputs[name] for name in names]), penalty)[1].sum(axis=1)
        for names in name_sets
        for penalty in _PENALTIES
    }
    names, penalty = min(errors, key=lambda key: errors[key].sum())
    features = np.hstack([inputs[name] for name in names])
    means = features.mean(axis=0)
    weights = fit_ridge(features, targets, strength=penalty, total_variance=1).weight.T * scales
    # Centering keeps the folds' effects comparable, although each fold has its own intercept.
    logits = crossfit_ridge(features - means, penalty)[0] * scales
    offsets = np.cumsum([inputs[name].shape[1] for name in names])[:-1]
    fitted_effects = {
        name: dataclasses.replace(effects[name], weights=block.tolist())
        for name, block in zip(names, np.split(weights, offsets), strict=True)
    }
    is_informative = is_clear_gain(baseline_errors.sum(axis=1) - errors[names, penalty], len(inputs))
    return ColumnFit(fitted_effects, logits, -means @ weights, is_informative, revealed_classes)
