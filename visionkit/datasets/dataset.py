"""The dataset class: images, labels and groups, with a lazily computed split."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from visionkit.cases.columns import CaseColumns
from visionkit.datasets.audit import findings
from visionkit.datasets.cache.array_cache import compute_cache_key
from visionkit.datasets.duplicate_index import DuplicateIndex
from visionkit.datasets.formats.listing import UnlabelledRow
from visionkit.datasets.image_store import ImageStore, try_stack_images
from visionkit.datasets.index_builder import build_image_index
from visionkit.datasets.inferred_groups import (
    GroupSelector,
    InferredGroups,
    SimilarityTest,
    find_group_candidates,
)
from visionkit.datasets.partition import SPLITS, Partition, SplitSettings, add_test_images, compute_partition
from visionkit.datasets.splitting import merge_groups
from visionkit.errors import DataError
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.images import Preprocessing
from visionkit.images.windows import get_decoding_options
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN
from visionkit.tasks import ClassificationTask, Task, create_task
from visionkit.tasks.classification import is_missing
from visionkit.tasks.label_parsing import has_multilabel_format
from visionkit.utils import progress
from visionkit.utils.csv_files import normalize_column_name, normalize_id


class ImageDataset:
    """A dataset of labelled images. Every registered dataset is an instance of this class.

    Args:
        images: Paths, PIL images or arrays of shape (H, W) or (H, W, C); or one array of shape
            (num_images, H, W) or (num_images, H, W, C). The channel order is RGB.
        labels: A class name or an index into `classes` for each image. For multi-label data, a list of those
            for each image, or a 0/1 array of shape (num_images, num_classes) with NaN for unknown.
        classes: The class names. Defaults to the distinct labels, in natural sort order.
        groups: A patient, part or scene id, or None, for each image. A computed split never divides a group.
            If omitted, groups are inferred from the paths.
        splits: A predefined split: `train`, `val` or `test` for each image. None means `train`.
        name: The prefix of in-memory images' names (`NAME#INDEX`) in `split.csv` and reports.
        task: A registered task. By default, `single` (multi-class) or `multi`, as inferred from `labels`.

    Example:
        >>> data = ImageDataset(np.zeros((4, 8, 8), np.uint8), ["cat", "dog", "cat", "dog"])
        >>> data.classes, data.labels.tolist()
        (['cat', 'dog'], [0, 1, 0, 1])
    """

    def __init__(
        self,
        images: Sequence[Any] | np.ndarray,
        labels: Sequence[Any] | np.ndarray,
        *,
        classes: Sequence[str] | None = None,
        groups: Sequence[Any] | np.ndarray | None = None,
        splits: Sequence[str | None] | np.ndarray | None = None,
        name: str = "image",
        task: str | None = None,
    ) -> None:
        if not len(images):
            raise DataError("`images` is empty. Pass at least one image.")
        for parameter, values in (("labels", labels), ("groups", groups), ("splits", splits)):
            if values is not None and len(values) != len(images):
                raise DataError(
                    f"`{parameter}` needs one entry per image ({len(images)}); got {len(values)}."
                )
        names = [f"{name}#{index}" for index in range(len(images))]
        if isinstance(images[0], str | os.PathLike) and all(
            isinstance(image, str | os.PathLike) for image in images
        ):
            images = names = [os.path.abspath(image) for image in images]
        self.store = ImageStore(images, names)
        self.task = create_task(task or ("multi" if has_multilabel_format(labels) else "single"))
        self.classes, self.labels = self.task.encode_labels(labels, classes)
        has_string_labels = any(isinstance(label, str) for label in labels)
        self.has_index_labels = (
            classes is None and not has_string_labels and all(map(str.isdecimal, self.classes))
        )
        self.user_groups = (
            None if groups is None else [None if is_missing(group) else str(group) for group in groups]
        )
        self.user_splits = None if splits is None else np.array([split or "train" for split in splits])
        if self.user_splits is not None and (invalid_splits := set(self.user_splits.tolist()) - set(SPLITS)):
            raise DataError(
                f"Each of `splits` must be 'train', 'val' or 'test'; got {min(invalid_splits)!r}."
            )
        self.format: str | None = None  # the name of the reader, if the data was read from a path
        self.grouping: str | None = None
        self.should_infer_groups = groups is None
        self.uses_patient_ids = groups is None  # whether ids in paths and DICOM headers define groups
        self.columns: Sequence[Mapping[str, str]] = [{}] * len(images)
        self.case_columns: CaseColumns | None = None  # if set, `columns` has each image's `CASE_COLUMN`
        self.linked_groups = np.arange(len(images))  # additional group ids, such as those of a parent run
        self.unlabelled_rows: list[UnlabelledRow] = []  # the rows of its table that have no label
        self.settings = SplitSettings()
        self.warnings: list[str] = []
        self.info_messages: list[str] = []  # describe how the input was parsed
        self.duplicate_index = DuplicateIndex(self.store)
        self._findings_reported = False

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"ImageDataset({len(self)} images, {self.num_classes} classes)"

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def paths(self) -> list[str]:
        """The absolute path of each image, or `NAME#INDEX` for an in-memory image."""
        return self.store.names

    @property
    def label_texts(self) -> list[str]:
        """The class name of each image; for multi-label data, its labels joined by `|`."""
        return self.task.format_labels(self.labels, self.classes)

    def cells_of(self, index: int) -> dict[str, str]:
        """Return the table column values of image `index`, including `group` if groups were specified."""
        row = {
            name: value
            for name, value in self.columns[index].items()
            if normalize_column_name(name) != "group"
        }
        return row if self.user_groups is None else {"group": self.user_groups[index] or "", **row}

    def get_inferred_group_column(self, index: int) -> dict[str, str]:
        """Return the inferred group of image `index` as a table column. A parent run's value has priority."""
        name = self.columns[index].get(INFERRED_GROUP_COLUMN) or self.inferred_groups.names[index]
        return {INFERRED_GROUP_COLUMN: name} if name else {}

    def has_label_conflict(self, indices: Sequence[int] | np.ndarray) -> bool:
        """Return whether the (num_selected,) image `indices` have contradictory labels."""
        return self.task.has_conflict(self.labels[indices], self.num_classes)

    def discretize_labels(self, indices: np.ndarray | slice = slice(None)) -> Self:
        """Return this dataset with classes. Numbers are binned at the quantiles of the images `indices`."""
        if (bins := self.task.discretize_labels(self.labels, self.labels[indices])) is None:
            return self
        dataset = copy.copy(self)
        dataset.task = create_task("single")
        dataset.classes, dataset.labels = bins
        return dataset

    def fit_label_scale(self) -> Self:
        """Return this dataset with the scale of its task's targets fitted to the training split."""
        if (task := self.task.fit_label_scale(self.labels[self.splits["train"]])) == self.task:
            return self
        dataset = copy.copy(self)
        dataset.task = task
        return dataset

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Return the (num_classes,) counts of `rows`: (num_selected,) indices or a (num_images,) mask."""
        return self.task.count_labels(self.labels[rows], self.num_classes)

    @cached_property
    def readable(self) -> np.ndarray:
        """A boolean mask of shape (num_images,) of the images that can be decoded."""
        return ~np.isin(np.arange(len(self)), list(self.store.decode_errors))

    @property
    def groups(self) -> np.ndarray:
        """The (num_images,) group ids, from specified groups, duplicates and inferred groups."""
        return self.inferred_groups.groups

    @cached_property
    def inferred_groups(self) -> InferredGroups:
        if not self.should_infer_groups or self.readable.sum() < 2:
            return InferredGroups(self.existing_groups, [None] * len(self))
        labels = self.label_texts
        binned = self.discretize_labels()
        strata = binned.task.compute_strata(binned.labels)
        similarity_test = SimilarityTest(
            self.store.get_pixels(self.store.audit_preprocessing),
            cache(lambda: self.duplicate_index.get_features(self.settings.duplicates)),
            strata,
            self.labels if self.task.is_multilabel else None,
        )
        selector = GroupSelector(
            similarity_test,
            self.existing_groups,
            labels=labels,
            strata=strata,
            strata_names=[*binned.classes, "no label"],
            splits=np.full(len(self), "train") if self.user_splits is None else self.user_splits,
            readable=self.readable,
        )
        return selector.infer_groups(find_group_candidates(self.paths, labels, self.columns))

    @cached_property
    def existing_groups(self) -> np.ndarray:
        """The (num_images,) group ids, from specified groups, `linked_groups` and duplicates only."""
        duplicate_groups = self.duplicate_index.find_duplicates(self.settings.duplicates).groups
        if self.user_groups is None:
            return merge_groups(duplicate_groups, self.linked_groups)
        group_keys = [
            f"alone {i}" if group is None else f"group {normalize_id(group)}"
            for i, group in enumerate(self.user_groups)
        ]
        return merge_groups(duplicate_groups, self.linked_groups, np.array(group_keys))

    @cached_property
    def partition(self) -> Partition:
        if len(self.store.decode_errors) == len(self):
            example = f"{self.paths[0]}: {self.store.decode_errors[0]}"
            raise DataError(f"No training image is readable. For example, {example}.")
        pairs = self.duplicate_index.find_duplicates(self.settings.duplicates).pairs
        trainable_mask = self.task.find_trainable_labels(self.labels)
        if not (self.readable & trainable_mask).any():
            raise DataError(
                f"The task {self.task.name!r} cannot train on any of these {len(self):,} images. Add normal "
                "images, or name their class with --normal."
            )
        partition = compute_partition(
            self.labels, self.groups, pairs, self.user_splits, self.readable & trainable_mask, self.settings
        )
        return add_test_images(
            partition, self.readable & ~trainable_mask, self.user_splits, self.user_groups, self.settings
        )

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The (split_size,) image indices of `train`, `val` and `test`. The first access reads all images."""
        return {name: np.flatnonzero(self.partition.split_names == name) for name in SPLITS}

    def report_findings(self) -> None:
        """Print `info_messages` and the audit's warnings to standard error, once per split."""
        if self._findings_reported:
            return
        for message in self.info_messages:
            progress.log_message(message)
        warnings = [f"Warning: {warning}" for warning in findings.collect_audit_warnings(self)]
        for message in [*self.inferred_groups.info_messages, *warnings]:
            progress.log_message(message)
        self._findings_reported = True

    @property
    def fingerprint(self) -> str:
        """A hash of the images, labels and split, independent of the file paths."""
        return compute_cache_key(
            self.store.combined_hash, self.classes, self.labels.tolist(), self.partition.split_names.tolist()
        )

    def resplit(self, splits: Sequence[str] | np.ndarray | None = None, **settings: Any) -> Self:
        """Return a copy with new `SplitSettings` or (num_images,) `splits`, without decoding images again."""
        dataset = copy.copy(self)
        dataset.settings = dataclasses.replace(self.settings, **settings)
        dataset.user_splits = self.user_splits if splits is None else np.asarray(splits)
        dataset._findings_reported = False
        for attribute in ("existing_groups", "partition", "splits"):
            vars(dataset).pop(attribute, None)
        # Keep the cached `inferred_groups` if still valid, so that all folds use the same group ids.
        if dataset.settings.duplicates != self.settings.duplicates or not self.should_infer_groups:
            vars(dataset).pop("inferred_groups", None)
        return dataset

    def merge_train_and_val(self) -> Self:
        """Return a copy for cross-fitting, with `val` merged into `train` and the same test split."""
        dataset = copy.copy(self)
        split_names = self.partition.split_names.copy()
        leaks = self.partition.leaks
        split_names[[index for index, _, _, match_split in leaks if match_split == "val"]] = "train"
        split_names[split_names == "val"] = "train"
        dataset.partition = Partition(split_names, [leak for leak in leaks if leak[3] == "test"])
        vars(dataset).pop("splits", None)
        return dataset

    def with_classes(self, classes: Sequence[str], task: Task | None = None) -> Self:
        """Return this dataset with its labels encoded for a trained model's `classes` and `task`."""
        task = (task or self.task).reset_calibration()
        if list(classes) == self.classes and task == self.task:
            return self
        dataset = self.resplit()
        source_classes = self.classes
        has_classes = isinstance(task, ClassificationTask)
        if has_classes and self.has_index_labels and set(source_classes).isdisjoint(classes):
            source_classes = [
                classes[int(name)] if int(name) < len(classes) else name for name in source_classes
            ]
        label_texts = self.task.format_labels(self.labels, source_classes)
        dataset.classes, dataset.labels = task.encode_labels(label_texts, classes)
        dataset.task = task
        dataset.has_index_labels = self.has_index_labels and dataset.classes == self.classes
        return dataset

    def apply_decoding_options(self, preprocessing: Preprocessing | None) -> Self:
        """Return this dataset with multi-page files readable if `preprocessing` reads only the first page."""
        if preprocessing is None or not get_decoding_options(preprocessing.window).first_page_only:
            return self
        if (store := self.store.select_first_pages()) is self.store:
            return self
        dataset = self.resplit()
        dataset.store = store
        dataset.duplicate_index = DuplicateIndex(store)
        for name in ("readable", "inferred_groups"):
            vars(dataset).pop(name, None)
        return dataset

    def with_validation(self, val: ImageDataset) -> ImageDataset:
        """Return a combined dataset with these images for training and all of `val` for validation."""
        val = val.with_classes(self.classes, self.task)
        splits = self.user_splits if self.user_splits is not None else np.full(len(self), "train")
        return self.concatenate_dataset(val).resplit([*splits.tolist(), *["val"] * len(val)], test=0.0)

    def concatenate_dataset(self, other: ImageDataset) -> ImageDataset:
        """Return this dataset followed by `other`, without a split. New classes are appended to `classes`."""
        datasets = (self, other)
        dataset = ImageDataset(
            try_stack_images(
                [source.store.images[index] for source in datasets for index in range(len(source))]
            ),
            [*self.label_texts, *other.label_texts],
            task=self.task.name,
            classes=list(dict.fromkeys([*self.classes, *other.classes])),
            groups=[group for source in datasets for group in source.user_groups or [None] * len(source)],
        )
        dataset.task = self.task
        if self.task.is_multilabel:  # the existing images were never annotated for the new labels
            dataset.labels[: len(self), self.num_classes :] = UNKNOWN_LABEL
        dataset.store.first_page_only = self.store.first_page_only or other.store.first_page_only
        # In-memory images are numbered from 0 in every dataset, so those of `other` need a unique prefix.
        prefix = f"new-{other.store.combined_hash[:8]}#"
        other_paths = [prefix + path[6:] if path.startswith("image#") else path for path in other.paths]
        dataset.store.names = [*self.paths, *other_paths]
        dataset.user_groups = dataset.user_groups if self.user_groups or other.user_groups else None
        dataset.grouping = self.grouping or other.grouping
        dataset.columns = [*self.columns, *other.columns]
        offset = self.linked_groups.max() + 1
        dataset.linked_groups = np.concatenate([self.linked_groups, other.linked_groups + offset])
        dataset.should_infer_groups = self.should_infer_groups and other.should_infer_groups
        dataset.info_messages = [*self.info_messages, *other.info_messages]
        dataset.settings = self.settings
        dataset.warnings = [*self.warnings, *other.warnings]
        return dataset

    def require_trainable(self) -> None:
        """Call `report_findings`, then raise `DataError` if all training images have the same labels."""
        self.report_findings()
        if not self.task.is_learnable(self.labels[self.splits["train"]], self.num_classes):
            if not isinstance(self.task, ClassificationTask):
                label = self.label_texts[self.splits["train"][0]]
                raise DataError(
                    f"Training needs readable images with different values, but all have {label}."
                )
            class_indices = np.flatnonzero(self.counts(self.splits["train"]))[:20]
            class_names = ", ".join(repr(self.classes[index]) for index in class_indices)
            requirement = "with and without some label" if self.task.is_multilabel else "of 2 or more classes"
            raise DataError(
                f"Training needs readable images {requirement}, but found only {class_names or 'none'}."
                + ("" if self.task.is_multilabel else " If they are good images, pass --task anomaly.")
            )

    def write_split(self, path: Path) -> None:
        """Write the images of the three splits to `path` as a CSV manifest."""
        build_image_index(self).write_split(path)
