"""Groupings as arrays with an integer code for each image, and -1 for an image in no group."""

from collections.abc import Hashable, Iterable

import numpy as np

from visionkit.datasets.splitting import merge_groups


def encode_values(values: Iterable[Hashable]) -> np.ndarray:
    """Return (num_values,) integer codes, numbered by first appearance. None gets -1."""
    codes: dict[Hashable, int] = {}
    value_codes = [-1 if value is None else codes.setdefault(value, len(codes)) for value in values]
    return np.array(value_codes, np.int64)


def combine_codes(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return (num_images,) codes for the combinations of (num_images,) arrays; -1 where `first` is -1."""
    joint_codes = first
    for codes in others:
        joint_codes = np.unique(joint_codes * (codes.max() + 1) + codes, return_inverse=True)[1]
    return np.where(first < 0, -1, joint_codes)


def merge_codes(units: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the connected components of `units` and `groups`. All three have shape (num_images,)."""
    return merge_groups(units, _separate_missing(groups)).astype(np.int64)


def count_groups(codes: np.ndarray) -> int:
    """Return the number of groups in (num_images,) `codes`, counting an ungrouped image as a singleton."""
    return len(np.unique(_separate_missing(codes)))


def get_group_sizes(codes: np.ndarray) -> np.ndarray:
    """Return the (num_images,) group sizes for (num_images,) `codes`, with 1 for an ungrouped image."""
    _, inverse, sizes = np.unique(_separate_missing(codes), return_inverse=True, return_counts=True)
    return sizes[inverse]


def _separate_missing(codes: np.ndarray) -> np.ndarray:
    return np.where(codes < 0, -1 - np.arange(len(codes)), codes)
