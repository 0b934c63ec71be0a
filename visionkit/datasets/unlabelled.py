"""Loading of unlabelled training images, without those that would leak the test split."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.duplicate_index import DuplicateIndex
from visionkit.datasets.formats.listing import (
    UNLABELLED,
    ImageListing,
    UnlabelledRow,
    extract_groups_by_pattern,
    normalize_unicode,
)
from visionkit.datasets.group_inference import add_implicit_groups
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.inferred_groups import match_group_names
from visionkit.datasets.inferred_groups.codes import encode_values, merge_codes
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError, OptionError
from visionkit.images import find_images, without_masks
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN
from visionkit.utils.csv_files import normalize_id
from visionkit.utils.formatting import format_count

_EXCLUSION_TEXTS = {
    "test_duplicates": "duplicates of test images",
    "test_groups": "in the groups of test images",
    "held_out": "in a held-out split of the table",
    "labelled": "already labelled",
    "unreadable": "unreadable",
    "validation_groups": "duplicates or group members of validation images",
    "out_of_distribution": "out-of-distribution",
    "too_few": "too few to learn from",
    "not_sampled": "over the size limit",
}


@dataclass(frozen=True)
class UnlabelledImages:
    """The unlabelled images that may be trained on together with a dataset.

    Attributes:
        store: The dataset's images at their dataset indices, followed by the unlabelled images.
        indices: The (num_unlabelled,) indices in `store` of the usable unlabelled images. May be empty.
        groups: The (len(store),) group ids, which join duplicates and the images of one case.
        pairs: The (num_pairs, 2) indices of duplicates. A pair may span two groups.
        excluded_counts: The number of unused images for each reason that applies.
    """

    store: ImageStore
    indices: np.ndarray
    groups: np.ndarray
    pairs: np.ndarray
    excluded_counts: dict[str, int]

    def find_related(self, dataset_indices: np.ndarray) -> np.ndarray:
        """Return a mask over `indices` of the duplicates and group members of the 1-D `dataset_indices`."""
        related_mask = _find_related(self.groups, self.pairs, dataset_indices)
        return related_mask[self.indices]

    def exclude_images(self, mask: np.ndarray, reason: str) -> UnlabelledImages:
        """Return a copy without the images in the (num_unlabelled,) `mask`, counted under `reason`."""
        counts = {reason: int(mask.sum())} if mask.any() else {}
        return replace(self, indices=self.indices[~mask], excluded_counts=self.excluded_counts | counts)

    def format_summary(self) -> str:
        summary = f"Loaded {format_count(len(self.indices), 'unlabelled image')}."
        details = [f"{count:,} {_EXCLUSION_TEXTS[reason]}" for reason, count in self.excluded_counts.items()]
        return f"{summary} Excluded: {', '.join(details)}." if details else summary


def list_directory_images(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the images under `directory`, without masks. Raise `DataError` if there are none."""
    path = Path(directory).expanduser()
    if not path.is_dir():
        raise DataError(f"`unlabelled` must be a directory of images; got {directory}.")
    if not (image_paths := without_masks(find_images(path))):
        raise DataError(f"There are no images in {directory}. Pass a directory of images as `unlabelled`.")
    return image_paths


def load_unlabelled_images(
    dataset: ImageDataset, directory: str | os.PathLike[str] | None = None, *, max_count: int | None = None
) -> UnlabelledImages | None:
    """Load the images under `directory` and the unlabelled rows of `dataset`. Return None if there are none.

    Args:
        max_count: If there are more images, only a fixed random sample of this size is read.
    """
    all_rows = _list_rows(dataset, directory)
    if not all_rows:
        return None
    labelled_paths = set(dataset.paths)
    new_rows = [row for row in all_rows if str(row.path) not in labelled_paths]
    held_out_groups = {row.group for row in new_rows if row.split == "test"} - {None}
    rows = [row for row in new_rows if row.split != "test" and row.group not in held_out_groups]
    test_paths = {dataset.paths[index] for index in dataset.splits["test"]}
    test_path_count = sum(str(row.path) in test_paths for row in all_rows)
    counts = dict.fromkeys(_EXCLUSION_TEXTS, 0)
    counts["test_duplicates"] = test_path_count
    counts["labelled"] = len(all_rows) - len(new_rows) - test_path_count
    counts["held_out"] = len(new_rows) - len(rows)
    if max_count is not None and len(rows) > max_count:
        counts["not_sampled"] = len(rows) - max_count
        sample_indices = np.random.default_rng(0).choice(len(rows), max_count, replace=False)
        rows = [rows[index] for index in np.sort(sample_indices)]

    store = _extend_store(dataset.store, [str(row.path) for row in rows])
    duplicate_index = DuplicateIndex(store) if rows else dataset.duplicate_index
    duplicates = duplicate_index.find_duplicates(dataset.settings.duplicates)
    groups = duplicates.groups
    for keys in _list_group_keys(dataset, rows):
        groups = merge_codes(groups, encode_values(keys))
    test_indices = dataset.splits["test"]
    labelled_digests = set(dataset.store.digests)
    exclusion_masks = {
        "unreadable": np.isin(np.arange(len(store)), list(store.decode_errors)),
        "test_duplicates": _find_related(duplicates.groups, duplicates.pairs, test_indices),
        "test_groups": np.isin(groups, groups[test_indices]),
        "labelled": np.array([digest in labelled_digests for digest in store.digests]),
    }
    usable_mask = np.arange(len(store)) >= len(dataset)
    for reason, mask in exclusion_masks.items():
        counts[reason] += int((usable_mask & mask).sum())
        usable_mask &= ~mask
    counts = {reason: count for reason, count in counts.items() if count}
    return UnlabelledImages(store, np.flatnonzero(usable_mask), groups, duplicates.pairs, counts)


def _list_rows(dataset: ImageDataset, directory: str | os.PathLike[str] | None) -> list[UnlabelledRow]:
    """List each image once. A table's row has priority, because it may have a group and a split."""
    paths = [] if directory is None else list_directory_images(directory)
    rows = [UnlabelledRow(Path(os.path.abspath(path))) for path in paths]
    table_paths = set(without_masks(row.path for row in dataset.unlabelled_rows))
    rows += [row for row in dataset.unlabelled_rows if row.path in table_paths]
    return [*{os.path.realpath(row.path): row for row in rows}.values()]


def _extend_store(store: ImageStore, paths: list[str]) -> ImageStore:
    if not paths:
        return store
    added_store = ImageStore(paths, paths)
    images = [store.images[index] for index in range(len(store))]
    combined_store = ImageStore([*images, *paths], [*store.names, *paths])
    combined_store.first_page_only = store.first_page_only
    combined_store.reuse_scan_results(
        [(source, index) for source in (store, added_store) for index in range(len(source))]
    )
    return combined_store


def _list_group_keys(dataset: ImageDataset, rows: list[UnlabelledRow]) -> list[Sequence[int | str | None]]:
    """Return several groupings of the dataset's images followed by `rows`. None means no group."""
    paths = [row.path for row in rows]
    user_groups = [*(dataset.user_groups or [None] * len(dataset)), *_assign_user_groups(dataset, rows)]
    inferred_names = [
        dataset.get_inferred_group_column(index).get(INFERRED_GROUP_COLUMN) for index in range(len(dataset))
    ]
    groupings: list[Sequence[int | str | None]] = [
        [*dataset.groups.tolist(), *[None] * len(rows)],
        [group and normalize_id(group) for group in user_groups],
    ]
    if rows and (names := set(filter(None, inferred_names))):
        columns = [row.columns for row in rows]
        matches = match_group_names(names, [*map(str, paths)], [UNLABELLED] * len(rows), columns)
        groupings.append([*inferred_names, *matches])
    if dataset.uses_patient_ids:
        all_paths = [*map(Path, dataset.paths), *paths]
        listing = ImageListing(all_paths, [*dataset.label_texts, *[""] * len(rows)], None, None, Path())
        groupings += filter(None, [add_implicit_groups(listing, DatasetOptions()).groups])
    return groupings


def _assign_user_groups(dataset: ImageDataset, rows: list[UnlabelledRow]) -> list[str | None]:
    """Return each row's group: its table's, or else that of its path under the dataset's `group` option."""
    path_groups: list[str | None] = [None] * len(rows)
    if dataset.grouping == "subfolder":
        known_groups = set(dataset.user_groups or ())
        parent_names = (map(normalize_unicode, reversed(row.path.parent.parts)) for row in rows)
        path_groups = [next(filter(known_groups.__contains__, names), None) for names in parent_names]
    elif dataset.grouping and rows:
        with contextlib.suppress(DataError, OptionError):  # a column name, or no file matches
            path_groups = extract_groups_by_pattern([row.path for row in rows], dataset.grouping, [])
    return [row.group or group for row, group in zip(rows, path_groups, strict=True)]


def _find_related(groups: np.ndarray, pairs: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a (num_images,) mask of the images that share a group or a pair with the 1-D `indices`."""
    related_mask = np.isin(groups, groups[indices])
    related_mask[pairs[np.isin(pairs, indices).any(axis=1)]] = True
    return related_mask
