"""The user-facing record and description of a detected shortcut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from visionkit.datasets.shortcuts.sample import StratifiedSample
from visionkit.datasets.shortcuts.significance import ShortcutCandidate
from visionkit.utils.schema import declare_stored_keys, encode_record

_MAX_EXAMPLE_COUNT = 4
_MAX_LISTED_NAMES = 4
_HINT_BY_FAMILY = {
    "file": "A model may learn the source of the images instead of their content.",
    "column": "Unless the label is defined by this column, a model may learn its visual correlates instead.",
    "region": "Check it for a marker, border or background that a model may learn instead of the subject.",
}


@declare_stored_keys(
    "class", "cue", "sensitivity", "precision", "strength", "text", "examples", "counterexamples", "box",
    "other_cues", "other_classes",
)  # fmt: skip
@dataclass(frozen=True)
class Shortcut:
    """A spurious feature that predicts a class.

    Attributes:
        class_name: The predicted class.
        cue: The feature's name, such as `JPEG quality`, `column 'site'` or `top left corner`.
        sensitivity: The cross-validated recall of the class, with each group counted once.
        precision: The cross-validated precision.
        strength: The Matthews correlation coefficient (MCC) of the predictions.
        text: A human-readable summary.
        examples: Paths of true positives.
        counterexamples: Paths of true negatives.
        box: A region's left, top, right and bottom, as fractions of the image size.
        other_cues: Other features of the same family that also predict the class.
        other_classes: Other classes that the feature predicts.
    """

    class_name: str
    cue: str
    sensitivity: float
    precision: float
    strength: float
    text: str
    examples: tuple[str, ...]
    counterexamples: tuple[str, ...]
    box: tuple[float, ...] | None = None
    other_cues: tuple[str, ...] = ()
    other_classes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        record = encode_record(self)
        return {key: list(value) if isinstance(value, tuple) else value for key, value in record.items()}


def create_shortcut(
    cause: list[ShortcutCandidate], sample: StratifiedSample, classes: Sequence[str], paths: Sequence[str]
) -> Shortcut:
    """Create a `Shortcut` from `cause`, which lists the primary candidate and then the related candidates."""
    primary_candidate, *related_candidates = cause
    evaluation = primary_candidate.evaluation
    feature_name = primary_candidate.feature_name
    names = [classes[index] for index in evaluation.classes]
    related_features = dict.fromkeys(candidate.feature_name for candidate in related_candidates)
    other_features = [name for name in related_features if name != feature_name]
    feature_evaluations = (
        candidate.evaluation for candidate in related_candidates if candidate.feature_name == feature_name
    )
    related_classes = dict.fromkeys(
        classes[index] for result in feature_evaluations for index in result.classes
    )
    other_classes = [name for name in related_classes if name not in names]
    prefix = "The class" if len(names) == 1 else "Together, the classes"
    complement = "the rest"
    if sample.is_binary:
        complement = _join_quoted_names([classes[sample.get_first_class(~evaluation.targets)]])
    sentences = [
        f"{prefix} {_join_quoted_names(names)} can be distinguished from {complement} by the {feature_name} "
        f"alone, with {evaluation.sensitivity:.0%} sensitivity and {evaluation.precision:.0%} precision: "
        f"{primary_candidate.description}."
    ]
    if other_features:
        sentences.append(f"The same applies to {_join_words([f'the {name}' for name in other_features])}.")
    if other_classes:
        sentences.append(f"The {feature_name} also predicts {_join_quoted_names(other_classes)}.")

    def select_examples(mask: np.ndarray) -> tuple[str, ...]:
        indices = np.flatnonzero(mask & (evaluation.weights > 0))
        stride = max(1, len(indices) // _MAX_EXAMPLE_COUNT)
        return tuple(paths[sample.rows[index]] for index in indices[::stride][:_MAX_EXAMPLE_COUNT])

    return Shortcut(
        class_name=names[0],
        cue=feature_name,
        sensitivity=round(evaluation.sensitivity, 4),
        precision=round(evaluation.precision, 4),
        strength=round(evaluation.mcc, 4),
        text=" ".join([*sentences, _HINT_BY_FAMILY[primary_candidate.family]]),
        examples=select_examples(evaluation.targets & evaluation.predictions),
        counterexamples=select_examples(~evaluation.targets & ~evaluation.predictions),
        box=primary_candidate.box and tuple(round(coordinate, 4) for coordinate in primary_candidate.box),
        other_cues=tuple(other_features),
        other_classes=(*names[1:], *other_classes),
    )


def _join_quoted_names(names: Sequence[str]) -> str:
    return _join_words([f"'{name}'" for name in names])


def _join_words(words: Sequence[str]) -> str:
    if len(words) > _MAX_LISTED_NAMES:
        words = [*words[: _MAX_LISTED_NAMES - 1], "others"]
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
