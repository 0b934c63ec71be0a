"""Parsing, formatting and binning of numeric labels."""

import contextlib
import math

import numpy as np

_MAX_STRATUM_COUNT = 10
_MIN_GROUPS_PER_STRATUM = 10


def parse_number(text: str) -> float | None:
    """Return the finite number that `text` spells, or None."""
    with contextlib.suppress(ValueError):
        if "_" not in text and math.isfinite(value := float(text)):  # `float` reads `20_29` as 2029
            return value
    return None


def format_number(value: float) -> str:
    """Return the shortest text from which `parse_number` recovers `value`."""
    return repr(float(value)).removesuffix(".0")


def format_estimate(value: float, uncertainty: float) -> str:
    """Format `value` with the decimals that show 2 significant digits of `uncertainty`."""
    return f"{value:z.{max(0, 1 - math.floor(math.log10(uncertainty or 1)))}f}"


def stratify_values(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (num_samples,) strata of equally many `groups`, ranked by the mean of their `values`."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_means = np.bincount(group_indices, values) / group_sizes
    ranks = np.argsort(np.argsort(group_means, kind="stable"))
    stratum_count = min(max(len(ranks) // _MIN_GROUPS_PER_STRATUM, 1), _MAX_STRATUM_COUNT)
    return ranks[group_indices] * stratum_count // max(len(ranks), 1)


def bin_by_quartile(values: np.ndarray, reference_values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the name of each quartile of `reference_values`, and the (num_samples,) quartile of `values`."""
    quartiles = np.searchsorted(np.quantile(reference_values, [0.25, 0.5, 0.75]), values)
    _, bins = np.unique(quartiles, return_inverse=True)
    bin_values = [values[bins == index] for index in range(bins.max() + 1)]
    return [f"{members.min():.10g} to {members.max():.10g}" for members in bin_values], bins
