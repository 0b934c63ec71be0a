"""Shortcut search: evaluates every candidate feature, and merges related candidates into one finding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.shortcuts.columns import extract_column_features
from visionkit.datasets.shortcuts.headers import extract_file_features
from visionkit.datasets.shortcuts.regions import evaluate_regions
from visionkit.datasets.shortcuts.sample import StratifiedSample, draw_sample
from visionkit.datasets.shortcuts.scalar_features import evaluate_scalar_feature
from visionkit.datasets.shortcuts.shortcut import Shortcut, create_shortcut
from visionkit.datasets.shortcuts.significance import ShortcutCandidate

_MCC_TOLERANCE = 0.05


def find_shortcuts(
    store: ImageStore,
    label_matrix: np.ndarray,
    classes: Sequence[str],
    groups: np.ndarray,
    columns: Sequence[Mapping[str, str]],
    rows: np.ndarray,
) -> list[Shortcut]:
    """Find the file metadata, columns and border regions that predict a class, strongest first.

    Args:
        store: The images.
        label_matrix: Shape (num_images, num_classes): 1 for positive, 0 for negative and -1 for unobserved.
        classes: The class names.
        groups: Group ids of shape (num_images,). A group never spans cross-validation folds.
        columns: Each image's additional manifest columns.
        rows: The (num_rows,) indices of the readable images to analyze.
    """
    if not len(rows):
        return []
    sample = draw_sample(label_matrix, groups, rows)
    candidates = evaluate_candidates(store, classes, columns, sample)
    causes = _group_by_cause([candidate for candidate in candidates if candidate.is_confirmed])
    shortcuts = [create_shortcut(cause, sample, classes, store.names) for cause in causes]
    return sorted(shortcuts, key=lambda shortcut: -shortcut.strength)


def evaluate_candidates(
    store: ImageStore, classes: Sequence[str], columns: Sequence[Mapping[str, str]], sample: StratifiedSample
) -> list[ShortcutCandidate]:
    """Return every cross-validated candidate, including those that are not confirmed."""
    if not len(sample.target_classes):
        return []
    features = extract_file_features(store, sample.rows)
    features += extract_column_features(columns, classes, sample)
    candidates = [candidate for feature in features for candidate in evaluate_scalar_feature(feature, sample)]
    return [*candidates, *evaluate_regions(store.get_pixels(store.audit_preprocessing), sample)]


def _group_by_cause(candidates: list[ShortcutCandidate]) -> Iterator[list[ShortcutCandidate]]:
    """Yield lists of a primary candidate followed by the candidates with the same classes or feature."""
    while candidates:
        min_mcc = max(candidate.evaluation.mcc for candidate in candidates) - _MCC_TOLERANCE
        name = next(candidate.feature_name for candidate in candidates if candidate.evaluation.mcc >= min_mcc)
        feature_candidates = (candidate for candidate in candidates if candidate.feature_name == name)
        primary_candidate = max(feature_candidates, key=lambda candidate: candidate.evaluation.mcc)
        related_candidates = []
        remaining_candidates = []
        for candidate in candidates:
            if candidate is primary_candidate:
                continue
            evaluation = candidate.evaluation
            if candidate.family != primary_candidate.family:
                remaining_candidates.append(candidate)
            elif evaluation.classes == primary_candidate.evaluation.classes:
                related_candidates.append(candidate)
            elif not candidate.is_explained_by(primary_candidate):
                (related_candidates if candidate.feature_name == name else remaining_candidates).append(
                    candidate
                )
            elif (
                candidate.feature_name != name
                and (evaluation.targets != primary_candidate.evaluation.targets).all()
            ):
                related_candidates.append(candidate)  # The complementary class of a binary task.
        yield [primary_candidate, *related_candidates]
        candidates = remaining_candidates
