"""The model search, and the interface through which a plugin adds a candidate to it."""

from visionkit.pipeline.crossfit.fitting import extract_features, set_output_layer
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.job import FitResult, OutOfFoldLogits, TrainingJob
from visionkit.search.candidate import SearchCandidate

__all__ = [
    "FitResult",
    "FoldAssignment",
    "OutOfFoldLogits",
    "SearchCandidate",
    "TrainingJob",
    "extract_features",
    "set_output_layer",
]
