"""Selection of the candidate groupings whose groups must stay within one split."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from visionkit.datasets.formats.listing import format_quoted_names
from visionkit.datasets.inferred_groups import codes, feasibility
from visionkit.datasets.inferred_groups.candidates import GroupCandidate
from visionkit.datasets.inferred_groups.scopes import ScopedCandidate, resolve_scopes
from visionkit.datasets.inferred_groups.similarity import SimilarityTest
from visionkit.utils.formatting import format_count

_MIN_NESTED_FRACTION = 0.8
_MIN_NESTED_EFFECT = 0.05
# A grouping that spans the classes leaks less label information, so it requires a larger effect.
_MIN_SPANNING_EFFECT = 0.2
_MIN_COMPLETION_RATIO = 0.8
# A numeric column is a measurement (such as age), not an id, if binning `_VALUES_PER_BIN` adjacent values
# retains at least `_MIN_MEASUREMENT_RATIO` of the effect size.
_VALUES_PER_BIN = 4
_MIN_MEASUREMENT_RATIO = 0.7
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")


@dataclass(frozen=True)
class InferredGroups:
    """The result of group inference.

    Attributes:
        groups: Codes of shape (num_images,) that merge the inferred groups with the existing ones.
        names: Each image's inferred group, such as `case07` or `donor=12`, or None.
        columns: The table columns that contain the ids.
        info_messages: Messages that describe the accepted groupings.
        warnings: Messages about similar images that cannot be grouped.
    """

    groups: np.ndarray
    names: list[str | None]
    columns: list[str] = field(default_factory=list)
    info_messages: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class GroupSelector:
    """The state of one group inference. The arrays have shape (num_images,).

    Attributes:
        similarity_test: The permutation test for the same images.
        existing_groups: Codes of the duplicate groups and the user-specified groups.
        labels: Each image's label text.
        strata: Each image's class index or, in multi-label data, its rarest label's.
        strata_names: The class name for each value of `strata`.
        splits: Each image's user-specified split, or `train` if it has none.
        readable: Whether each image can be decoded.
    """

    similarity_test: SimilarityTest
    existing_groups: np.ndarray
    labels: Sequence[str]
    strata: np.ndarray
    strata_names: Sequence[str]
    splits: np.ndarray
    readable: np.ndarray

    def __post_init__(self) -> None:
        self._groups = self.existing_groups
        self._label_codes = codes.encode_values(self.labels)
        train_mask = self.readable & (self.splits == "train")
        # The holdout images of a user-specified split are not tested, unless there are no training images.
        self._train_mask = train_mask if train_mask.any() else self.readable
        self._holdout_mask = self.readable & ~self._train_mask & np.isin(self.splits, ("val", "test"))
        self._accepted_candidates: list[ScopedCandidate] = []
        self._accepted_index = np.full(len(self.strata), -1)
        self._warnings: dict[str, str] = {}

    def infer_groups(self, candidates: Iterable[GroupCandidate]) -> InferredGroups:
        """Test `candidates` from fine to coarse, each conditional on the previously accepted groups.

        A site is therefore accepted only if the images of its different patients are similar.
        """
        scopes = {"split": self.splits.tolist(), "class": self.labels}
        scoped_candidates: list[ScopedCandidate] = []
        visited_partitions: set[tuple[str, bytes]] = set()
        for candidate in candidates:
            ids = np.where(self.readable, codes.encode_values(candidate.ids), -1)
            partition = (candidate.source, ids.tobytes())
            if partition not in visited_partitions and self._try_merge(ids) is not None:
                scoped_candidates.append(resolve_scopes(candidate, ids, scopes, self.similarity_test))
            visited_partitions.add(partition)
        # Among equivalent candidates, the stable sort prefers columns, then directories, then prefixes.
        scoped_candidates.sort(
            key=lambda scoped_candidate: (
                not self._is_nested(scoped_candidate.groups),
                _get_mean_group_size(scoped_candidate.groups),
            )
        )
        for scoped_candidate in scoped_candidates:
            self._evaluate_candidate(scoped_candidate)
        return self._build_result()

    def _try_merge(self, groups: np.ndarray) -> np.ndarray | None:
        """Return the current groups merged with `groups`, all (num_images,), or None if none are joined."""
        merged_groups = codes.merge_codes(self._groups, groups)
        return merged_groups if codes.count_groups(merged_groups) < codes.count_groups(self._groups) else None

    def _is_nested(self, groups: np.ndarray) -> bool:
        """Return whether most images that share a code in (num_images,) `groups` also share their label."""
        groups = np.where(self._train_mask, groups, -1)
        sizes = codes.get_group_sizes(groups)
        is_pure = codes.get_group_sizes(codes.combine_codes(groups, self._label_codes)) == sizes
        return bool((is_pure & (sizes > 1)).sum() >= _MIN_NESTED_FRACTION * max(int((sizes > 1).sum()), 1))

    def _evaluate_candidate(self, scoped_candidate: ScopedCandidate) -> None:
        """Accept the candidate's groups that pass the similarity test and keep a split feasible."""
        candidate = scoped_candidate.candidate
        groups = scoped_candidate.groups
        train_mask = self._train_mask
        if (merged_groups := self._try_merge(groups)) is None:
            return
        is_nested = self._is_nested(groups)
        if not is_nested and not feasibility.has_many_groups(merged_groups[train_mask & (groups >= 0)]):
            return
        groupable_mask = feasibility.find_groupable_images(
            candidate.ids, self._groups, merged_groups, self.strata, train_mask
        )
        if is_nested and (rejected_groups := np.where(groupable_mask, -1, groups)).max() >= 0:
            self._warn_about_few_groups(candidate, rejected_groups)
        groups = np.where(groupable_mask, groups, -1)
        merged_groups = self._try_merge(groups)
        if merged_groups is None or not self._is_similar(
            candidate, groups, merged_groups, is_nested=is_nested
        ):
            return
        is_leaked = np.isin(merged_groups, merged_groups[self._holdout_mask])
        was_leaked = np.isin(self._groups, self._groups[self._holdout_mask])
        if not feasibility.can_exclude_leaked(is_leaked & ~was_leaked, self.strata, train_mask):
            self._warnings[candidate.source] = (
                f"images that share {_describe_source(candidate)} are similar, and span the provided splits. "
                "If they are one case, data leakage inflates the scores: pass --split none."
            )
            return
        self._groups = merged_groups
        self._accepted_index[groups >= 0] = len(self._accepted_candidates)
        self._accepted_candidates.append(scoped_candidate)

    def _build_result(self) -> InferredGroups:
        candidate_indices = self._accepted_index.tolist()
        names = [
            None if index < 0 else self._accepted_candidates[index].get_name(row)
            for row, index in enumerate(candidate_indices)
        ]
        sources = dict.fromkeys(
            self._accepted_candidates[index].candidate.source
            for index in sorted(set(candidate_indices) - {-1})
        )
        info_messages = []
        if sources:
            group_count = codes.count_groups(self._groups[self._accepted_index >= 0])
            info_messages.append(
                f"Grouped {format_count(len(names) - names.count(None), 'image')} by {' and '.join(sources)} "
                f"into {format_count(group_count, 'group')}, because similarity is higher within groups than "
                "within classes. Each group stays within one split. To disable this, pass --group none."
            )
        columns = [
            scoped_candidate.candidate.column
            for scoped_candidate in self._accepted_candidates
            if scoped_candidate.candidate.column
        ]
        return InferredGroups(self._groups, names, columns, info_messages, [*self._warnings.values()])

    def _is_similar(
        self, candidate: GroupCandidate, groups: np.ndarray, merged_groups: np.ndarray, *, is_nested: bool
    ) -> bool:
        min_effect = _MIN_NESTED_EFFECT if is_nested else _MIN_SPANNING_EFFECT
        measure_similarity = self.similarity_test.measure_similarity
        unit_ids = self._groups
        similarity = measure_similarity(groups, unit_ids, self._train_mask)
        if not similarity.is_significant(min_effect):
            # If `groups` nearly equal the accepted groups, the conditional test has too few pairs to be
            # significant. Fall back to a test conditional only on `existing_groups`.
            min_group_count = _MIN_COMPLETION_RATIO * codes.count_groups(unit_ids)
            if not self._accepted_candidates or codes.count_groups(merged_groups) < min_group_count:
                return False
            marginal_result = measure_similarity(groups, self.existing_groups, self._train_mask)
            required_effect = _MIN_COMPLETION_RATIO * marginal_result.effect_size
            return marginal_result.is_significant(min_effect) and similarity.effect_size >= required_effect
        if is_nested or not all(_NUMBER_PATTERN.fullmatch(text) for text in set(candidate.ids) if text):
            return True
        value_ranks = np.unique([float(text or 0) for text in candidate.ids], return_inverse=True)[1]
        bins = np.where(groups < 0, -1, value_ranks // _VALUES_PER_BIN)
        binned_effect = measure_similarity(bins, unit_ids, self._train_mask).effect_size
        return binned_effect < _MIN_MEASUREMENT_RATIO * similarity.effect_size

    def _warn_about_few_groups(self, candidate: GroupCandidate, groups: np.ndarray) -> None:
        similarity = self.similarity_test.measure_similarity(groups, self._groups, self._train_mask)
        if similarity.is_significant(_MIN_SPANNING_EFFECT):
            class_names = (self.strata_names[index] for index in np.unique(self.strata[groups >= 0]))
            self._warnings[candidate.source] = (
                f"in {format_quoted_names(class_names, 4)}, images that share {_describe_source(candidate)} "
                "are similar, but there are too few such groups for a holdout set. If they are cases rather "
                "than subtypes, data leakage inflates the scores."
            )


def _get_mean_group_size(groups: np.ndarray) -> float:
    """Return the mean group size of (num_images,) codes. Singletons would bias it low, and are excluded."""
    sizes = codes.get_group_sizes(groups)
    return float(sizes[sizes > 1].sum() / max(int((sizes > 1).sum()), 1))


def _describe_source(candidate: GroupCandidate) -> str:
    return f"a value of {candidate.source}" if candidate.column else f"a {candidate.source}"
