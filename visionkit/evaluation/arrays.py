"""Array types, activation functions and input validation for the metrics."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visionkit.errors import DataError, VisionkitError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
# Shape (num_samples, num_classes): 1 for present, 0 for absent and `UNKNOWN_LABEL` for unknown.
LabelMatrix = NDArray[np.int8]
UNKNOWN_LABEL = -1


def softmax(logits: np.ndarray, temperature: float = 1.0) -> Floats:
    scaled_logits = logits.astype(np.float64) / temperature
    exponentials = np.exp(scaled_logits - scaled_logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def sigmoid(logits: np.ndarray) -> Floats:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits.astype(np.float64)))


def validate_label_matrix(labels: ArrayLike) -> LabelMatrix:
    """Convert (num_samples, num_classes) `labels` of 0 and 1, with NaN or -1 for unknown, to int8."""
    matrix = np.asarray(labels)
    if matrix.dtype.kind == "f":
        matrix = np.where(np.isnan(matrix), UNKNOWN_LABEL, matrix)
    if matrix.ndim != 2 or matrix.dtype.kind not in "iubf":
        raise DataError(
            "Multi-label `labels` must be a numeric array of shape (num_samples, num_classes); "
            f"got {matrix.dtype} of shape {matrix.shape}."
        )
    if len(invalid_values := matrix[~np.isin(matrix, (0, 1, UNKNOWN_LABEL))]):
        raise DataError(
            f"Multi-label `labels` must be 0, 1, or NaN or -1 for unknown; got {invalid_values[0]}."
        )
    return matrix.astype(np.int8, copy=False)


def validate_class_indices(
    values: ArrayLike, num_classes: int | None, sample_count: int | None = None, name: str = "labels"
) -> Indices:
    """Return `values` as (num_samples,) indices below `num_classes`, of length `sample_count` if set."""
    indices = np.asarray(values)
    if indices.size == 0:
        raise VisionkitError(f"`{name}` has no images to score; got shape {indices.shape}.")
    if indices.ndim != 1 or indices.dtype.kind not in "iub":
        raise VisionkitError(
            f"`{name}` must be a 1-D integer array; got {indices.dtype} of shape {indices.shape}."
        )
    if sample_count is not None and len(indices) != sample_count:
        raise VisionkitError(
            f"`{name}` must have the length of `labels`, {sample_count}; got {len(indices)}."
        )
    if indices.min() < 0:
        raise VisionkitError(f"`{name}` must be >= 0; got {indices.min()}.")
    if num_classes is not None and indices.max() >= num_classes:
        raise VisionkitError(f"`{name}` must be < `num_classes` ({num_classes}); got {indices.max()}.")
    return indices.astype(np.intp, copy=False)


def validate_model_outputs(
    labels: ArrayLike, outputs: ArrayLike, name: str = "probabilities"
) -> tuple[Indices, Floats]:
    """Return (num_samples,) class indices and finite (num_samples, num_classes) probabilities or logits."""
    outputs = np.asarray(outputs, dtype=np.float64)
    targets = validate_class_indices(labels, outputs.shape[1] if outputs.ndim == 2 else None)
    if outputs.ndim != 2 or len(outputs) != len(targets) or outputs.shape[1] < 2:
        raise VisionkitError(
            f"`{name}` must have shape ({len(targets)}, num_classes) with num_classes >= 2; "
            f"got {outputs.shape}."
        )
    if not np.isfinite(outputs).all():
        raise VisionkitError(
            f"`{name}` must be finite; got {np.sum(~np.isfinite(outputs))} NaN or infinite values. "
            "Retrain with a lower learning rate."
        )
    return targets, outputs


def encode_groups(groups: ArrayLike | None, sample_count: int) -> Indices:
    """Return (sample_count,) group indices from 0. If `groups` is None, each sample is its own group."""
    if groups is None:
        return np.arange(sample_count)
    group_ids = np.asarray(groups)
    if group_ids.shape != (sample_count,):
        raise VisionkitError(
            f"`groups` must have shape ({sample_count},), one id per image; got {group_ids.shape}."
        )
    return np.unique(group_ids.astype(str), return_inverse=True)[1]


def sample_from_strata(indices: np.ndarray, strata: np.ndarray, max_count: int) -> np.ndarray:
    """Return a shuffled, stratified sample of up to `max_count` `indices`. Both arrays are (num_samples,)."""
    by_stratum = indices[np.argsort(strata, kind="stable")]
    sample = by_stratum[np.linspace(0, len(indices) - 1, min(len(indices), max_count)).astype(int)]
    return np.random.default_rng(0).permutation(sample)
