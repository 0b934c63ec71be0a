"""Inference of groups from the directories, file-name prefixes and columns whose images are similar."""

from visionkit.datasets.inferred_groups.candidates import find_group_candidates, match_group_names
from visionkit.datasets.inferred_groups.selection import GroupSelector, InferredGroups
from visionkit.datasets.inferred_groups.similarity import SimilarityTest

__all__ = ["GroupSelector", "InferredGroups", "SimilarityTest", "find_group_candidates", "match_group_names"]
