"""The options that control how a dataset is read.

To add one, declare it in both classes here, and declare its flag in `cli/options.py`.
"""

from __future__ import annotations

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from visionkit.errors import OptionError

if TYPE_CHECKING:
    from visionkit.cases.columns import CaseColumns

CASE_OPTIONS = ("images", "case", "features")


class DatasetKeywords(TypedDict, total=False):
    """The keyword arguments that control how `data` is read. An absent or None option is inferred.

    Attributes:
        label: A table's label column, several comma-separated 0/1 columns, or `"folder"`.
        group: The source of the group ids, each of which stays within one split: a table's column,
            `"subfolder"` (the first directory inside a class), a regex on the file name, or `"none"`.
        split: A table's column that assigns the split, or `"none"`.
        level: The depth of the directories that name the classes, from 1.
        task: A registered task, such as `"single"` (multi-class), `"multi"`, `"regression"` or `"anomaly"`.
        order: The classes from lowest to highest, as a list or comma-separated. It selects the ordinal task.
        normal: The classes of normal images, as a list or comma-separated, or `"all"` or `"none"`. It selects
            the anomaly task.
        images: A table's columns that name the images of one case, as a list or comma-separated.
        case: A table's column whose value is shared by the rows of one case, such as a patient.
        features: A table's numeric or categorical columns that are inputs, as a list or comma-separated.
        root: The directory of a table's images or of a registered dataset's files.
        format: A registered format, such as `"coco"` or `"directory"`. It overrides the detection.
    """

    label: str | None
    group: str | None
    split: str | None
    level: int | None
    task: str | None
    order: str | Sequence[str] | None
    normal: str | Sequence[str] | None
    images: str | Sequence[str] | None
    case: str | None
    features: str | Sequence[str] | None
    root: str | os.PathLike[str] | None
    format: str | None


@dataclass(frozen=True)
class DatasetOptions:
    """The validated `DatasetKeywords`, and the options that only internal callers set.

    Attributes:
        classes: A model's classes. Labels are matched to them, and single-class data is accepted.
        default_label: The `label` option of that model's training data, used if a table has those columns.
        include_unlabelled: Whether to list a table's unlabelled rows too, with the label `UNLABELLED`.
        allow_one_class: Whether to accept a single class, and a flat directory as the class of its name.
        case_columns: The parsed `CASE_OPTIONS`, or a model's.
    """

    label: str | None = None
    group: str | None = None
    split: str | None = None
    level: int | None = None
    task: str | None = None
    root: str | os.PathLike[str] | None = None
    format: str | None = None
    order: str | Sequence[str] | None = None
    normal: str | Sequence[str] | None = None
    classes: Sequence[str] | None = None
    default_label: str | None = None
    include_unlabelled: bool = False
    allow_one_class: bool = False
    case_columns: CaseColumns | None = None

    def __post_init__(self) -> None:
        for name in ("label", "group", "split"):  # `--set data.label=2020` is parsed as an integer
            if isinstance(getattr(self, name), int):
                object.__setattr__(self, name, str(getattr(self, name)))
        if self.task is not None:
            self._create_task(self.task)  # validates the name
        if self.level is not None and not (isinstance(self.level, int) and self.level >= 1):
            raise OptionError(f"`level` must be an integer >= 1 (1: top directories); got {self.level!r}.")

    @staticmethod
    def _create_task(name: str) -> Any:
        from visionkit.tasks import create_task  # `--help` imports this module and must not load NumPy

        return create_task(name)

    @property
    def is_multilabel(self) -> bool:
        """Whether `task` is set and is a multi-label task."""
        return self.task is not None and self._create_task(self.task).is_multilabel

    @property
    def is_regression(self) -> bool:
        """Whether `task` is set and takes a number for each image."""
        return self.task is not None and "value" in self._create_task(self.task).prediction_fields

    @property
    def is_multiclass(self) -> bool:
        """Whether `task` is set and takes one class per image."""
        return self.task is not None and not self.is_multilabel


def check_keywords(
    function_name: str, keywords: Mapping[str, Any], unsupported: Container[str] = ()
) -> dict[str, Any]:
    """Return the `keywords` that are not None, in declaration order, so that stored recipes are reproducible.

    The values are not validated, because a registered dataset may define its own `level` or `task`.

    Raises:
        TypeError: A keyword is not in `DatasetKeywords`, or is in `unsupported`.
    """
    supported_names = [name for name in DatasetKeywords.__annotations__ if name not in unsupported]
    for name in keywords:
        if name not in supported_names:
            raise TypeError(f"{function_name}() got an unexpected keyword argument {name!r}")
    return {name: keywords[name] for name in supported_names if keywords.get(name) is not None}
