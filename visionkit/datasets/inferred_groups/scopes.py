"""Scope resolution: whether an id that recurs across directories, classes or splits is the same case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from visionkit.datasets.inferred_groups.candidates import GroupCandidate
from visionkit.datasets.inferred_groups.codes import combine_codes, encode_values
from visionkit.datasets.inferred_groups.similarity import SimilarityTest

# Below this fraction of repeated ids, repeats are treated as the same case, not as per-scope numbering.
_MIN_RESTART_OVERLAP = 0.5
_MIN_SHARED_EFFECT = 0.1
# This effect size is accepted at any p-value: few ids (3 scanners in 2 classes) allow too few permutations.
_CONCLUSIVE_EFFECT = 0.7


@dataclass(frozen=True)
class ScopedCandidate:
    """A candidate whose ids are qualified by the scopes in which their numbering restarts.

    Attributes:
        groups: Group codes of shape (num_images,), with -1 for none.
        qualifiers: For each such scope, outermost first, the per-image split, class or directory name.
    """

    candidate: GroupCandidate
    groups: np.ndarray
    qualifiers: list[Sequence[str]]

    def get_name(self, index: int) -> str:
        qualifiers = filter(None, (texts[index] for texts in self.qualifiers))
        return "/".join([*qualifiers, self.candidate.template.format(self.candidate.ids[index])])


def resolve_scopes(
    candidate: GroupCandidate,
    ids: np.ndarray,
    scopes: Mapping[str, Sequence[str]],
    similarity_test: SimilarityTest,
) -> ScopedCandidate:
    """Qualify (num_images,) `ids` by the `scopes` and directories across which equal ids are unrelated."""
    if candidate.parents:
        scopes = {**scopes, "parents": candidate.parents}
    codes = {name: encode_values(values) for name, values in scopes.items()}
    has_id = ids >= 0
    scoped_codes = combine_codes(ids, *codes.values())
    for name in reversed(list(scopes)):
        unscoped_codes = combine_codes(ids, *(codes[scope] for scope in codes if scope != name))
        if (
            _measure_overlap(scoped_codes[has_id], unscoped_codes[has_id], codes[name][has_id])
            >= _MIN_RESTART_OVERLAP
        ):
            result = similarity_test.measure_similarity(unscoped_codes, scoped_codes, has_id)
            if not (result.is_significant(_MIN_SHARED_EFFECT) or result.effect_size >= _CONCLUSIVE_EFFECT):
                continue
        del codes[name]
        scoped_codes = unscoped_codes
    return ScopedCandidate(candidate, scoped_codes, [scopes[name] for name in codes])


def _measure_overlap(scoped_codes: np.ndarray, unscoped_codes: np.ndarray, scope_codes: np.ndarray) -> float:
    """Return the fraction of possible id repeats across scopes that occur. All arrays are (num_images,)."""
    first_images = np.unique(scoped_codes, return_index=True)[1]
    max_repeats = len(first_images) - np.bincount(scope_codes[first_images]).max()
    return float(len(first_images) - len(np.unique(unscoped_codes))) / max(int(max_repeats), 1)
