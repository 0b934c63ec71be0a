"""Validation of the result of a candidate that overrides `fit`."""

import numpy as np

from visionkit.errors import PluginError
from visionkit.pipeline.crossfit.fitting import append_head_epoch
from visionkit.pipeline.job import FitResult, OutOfFoldLogits, TrainingJob


def complete_custom_fit(fit_result: FitResult, job: TrainingJob) -> FitResult:
    """Validate the `fit_result` of `job.recipe.candidate`, and append its scores to its history."""
    if error := find_fit_error(fit_result, job):
        raise PluginError(f"The candidate {job.recipe.candidate!r} returned an invalid result. {error}")
    return append_head_epoch(fit_result, job.data)


def find_fit_error(fit_result: object, job: TrainingJob) -> str | None:
    """Return why `fit_result` is not a valid result of cross-fitting `job`, or None if it is valid."""
    if not isinstance(fit_result, FitResult):
        return f"`fit` must return a FitResult; got {type(fit_result).__name__}."
    out_of_fold = fit_result.out_of_fold
    if not isinstance(out_of_fold, OutOfFoldLogits):
        return f"`out_of_fold` must be an OutOfFoldLogits; got {type(out_of_fold).__name__}."
    for name, array in out_of_fold._asdict().items():
        if not isinstance(array, np.ndarray):
            return f"`out_of_fold.{name}` must be a NumPy array; got {type(array).__name__}."
        dtype_kinds, dtype_name = ("f", "floating-point") if name == "logits" else ("iu", "integer")
        sample_count = out_of_fold.indices.size
        expected_shape = (sample_count, job.data.num_classes) if name == "logits" else (sample_count,)
        if array.shape != expected_shape or array.dtype.kind not in dtype_kinds:
            return (
                f"`out_of_fold.{name}` must be {dtype_name} of shape {expected_shape}; got {array.dtype} of "
                f"shape {array.shape}."
            )
    indices = out_of_fold.indices
    if invalid_count := len(indices) - len(np.intersect1d(indices, job.data.splits["train"])):
        return (
            '`out_of_fold.indices` must be distinct elements of `job.data.splits["train"]`; '
            f"{invalid_count} of {len(indices)} are not."
        )
    if nonfinite_count := np.count_nonzero(~np.isfinite(out_of_fold.logits)):
        return f"`out_of_fold.logits` must be finite; got {nonfinite_count} NaN or infinite values."
    return None
