"""Partitioning into train, val and test: completes a predefined split and removes data leakage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from visionkit.datasets.splitting import assign_splits
from visionkit.errors import DataError, OptionError
from visionkit.utils.csv_files import normalize_id
from visionkit.utils.schema import declare_stored_keys

SPLITS = ("train", "val", "test")
EXCLUDED_SPLIT = ""
_DEFAULT_HOLDOUT_FRACTION = 0.15
# Validation images beyond this count do not improve model selection, so the excess is used for training.
_MAX_DEFAULT_VAL_COUNT = 3000


@declare_stored_keys("val", "test", "seed", "duplicates", "keep_leaks")
@dataclass(frozen=True)
class SplitSettings:
    """The settings of a dataset's split.

    Attributes:
        val: The validation fraction. Defaults to 15%, capped at 3,000 images.
        test: The test fraction, used if the data has no predefined test split.
        seed: The random seed of the split.
        duplicates: Which duplicates stay in one split, in addition to specified groups: `near` duplicates,
            those detectable from `pixels` alone (no weights needed), or only `exact` duplicates.
        keep_leaks: Whether to keep, and only report, duplicates of held-out images in a predefined split.
    """

    val: float | None = None
    test: float = _DEFAULT_HOLDOUT_FRACTION
    seed: int = 0
    duplicates: Literal["near", "pixels", "exact"] = "near"
    keep_leaks: bool = False

    def __post_init__(self) -> None:
        val_fraction = _DEFAULT_HOLDOUT_FRACTION if self.val is None else self.val
        if min(val_fraction, self.test) < 0 or val_fraction + self.test >= 1:
            raise OptionError(
                f"`val` and `test` must be >= 0 and sum to < 1; got {val_fraction} and {self.test}."
            )
        if self.duplicates not in ("near", "pixels", "exact"):
            raise OptionError(f"`duplicates` must be 'near', 'pixels' or 'exact'; got {self.duplicates!r}.")
        if self.seed < 0:
            raise OptionError(f"The split's `seed` must be >= 0; got {self.seed}.")


@dataclass(frozen=True)
class Partition:
    """The assignment of images to splits.

    Attributes:
        split_names: `train`, `val`, `test` or `EXCLUDED_SPLIT` for each image, in shape (num_images,).
        leaks: (index, split, match index, match split) for each image with a duplicate or group member in a
            split that is later in `SPLITS`.
    """

    split_names: np.ndarray
    leaks: list[tuple[int, str, int, str]]


def compute_partition(
    labels: np.ndarray,
    groups: np.ndarray,
    pairs: np.ndarray,
    user_splits: np.ndarray | None,
    readable: np.ndarray,
    settings: SplitSettings,
) -> Partition:
    """Split the readable images. `pairs` lists all duplicate pairs, including those in different `groups`.

    `labels` has shape (num_images[, num_classes]), `pairs` (num_pairs, 2), and other arrays (num_images,).
    """
    split_names = (np.full(len(labels), "train") if user_splits is None else user_splits).astype("<U5")
    split_names[~readable] = EXCLUDED_SPLIT
    if not (split_names == "train").any():
        other_splits = ", ".join(sorted(set(split_names) - {EXCLUDED_SPLIT}))
        detail = f", only {other_splits}" if other_splits else ""
        raise DataError(
            f"There are no readable training images{detail}. `splits` must assign at least 1 of the "
            f"{readable.sum():,} readable images to 'train'; got 0."
        )
    if not (split_names == "test").any() and settings.test > 0:
        split_names[split_names == "val"] = "test"
    leaks = _find_leaks(split_names, groups, pairs)
    if not settings.keep_leaks:
        split_names[[index for index, *_ in leaks]] = EXCLUDED_SPLIT
    train_indices = np.flatnonzero(split_names == "train")
    if not len(train_indices):
        raise DataError(
            "Every training image duplicates a held-out image or shares its group (data leakage). Pass "
            "--split none to compute a new split, or --group none if equal ids do not denote the same case."
            f" Found {len(leaks):,} leaked images."
        )
    default_fraction = min(_DEFAULT_HOLDOUT_FRACTION, _MAX_DEFAULT_VAL_COUNT / len(train_indices))
    val_fraction = default_fraction if settings.val is None else settings.val
    val_fraction = 0.0 if (split_names == "val").any() else val_fraction
    test_fraction = 0.0 if (split_names == "test").any() else settings.test
    fractions = (1 - val_fraction - test_fraction, val_fraction, test_fraction)
    split_indices = assign_splits(labels[train_indices], groups[train_indices], fractions, settings.seed)
    split_names[train_indices] = np.array(SPLITS)[split_indices]
    if not settings.keep_leaks:  # duplicate `pairs` in different `groups` may now be in different splits
        new_leaks = _find_leaks(split_names, groups, pairs)
        split_names[[index for index, *_ in new_leaks]] = EXCLUDED_SPLIT
        leaks += new_leaks
    return Partition(split_names, leaks)


def add_test_images(
    partition: Partition,
    image_mask: np.ndarray,
    user_splits: np.ndarray | None,
    user_groups: Sequence[str | None] | None,
    settings: SplitSettings,
) -> Partition:
    """Add the untrainable images of the (num_images,) `image_mask` to the test split. No other image moves.

    An image is omitted if it is outside a predefined test split, or has the specified group of a training
    image. A near-duplicate is kept, because a part with a small defect resembles a normal one.
    """
    if not image_mask.any():
        return partition
    split_names = partition.split_names
    if user_splits is not None and (names := [name for name in ("test", "val") if name in user_splits]):
        image_mask = image_mask & (user_splits == names[0])
    if user_groups is not None and not settings.keep_leaks:
        groups = np.array([normalize_id(group or "") for group in user_groups])
        training_groups = groups[np.isin(split_names, ("train", "val")) & (groups != "")]
        image_mask = image_mask & ~np.isin(groups, training_groups)
    return Partition(np.where(image_mask, "test", split_names), partition.leaks)


def _find_leaks(
    split_names: np.ndarray, groups: np.ndarray, pairs: np.ndarray
) -> list[tuple[int, str, int, str]]:
    """Find the images with a group member or direct match in a later split, in the order of `SPLITS`.

    `split_names` and `groups` have shape (num_images,), and `pairs` has shape (num_pairs, 2).
    """
    split_ranks = np.select([split_names == name for name in SPLITS], range(len(SPLITS)), -1)
    top_index_by_group = np.empty(groups.max() + 1, np.int64)
    for index in np.argsort(split_ranks, kind="stable").tolist():
        top_index_by_group[groups[index]] = index
    match_indices = top_index_by_group[groups]
    for first, second in (*pairs.tolist(), *pairs[:, ::-1].tolist()):
        if split_ranks[second] > split_ranks[match_indices[first]]:
            match_indices[first] = second
    leaked_indices = np.flatnonzero((split_ranks >= 0) & (split_ranks[match_indices] > split_ranks))
    return [
        (int(i), str(split_names[i]), int(match_indices[i]), str(split_names[match_indices[i]]))
        for i in leaked_indices
    ]
