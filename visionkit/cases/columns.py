"""The table columns that define a case, and the encoding of its feature columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from visionkit.errors import OptionError
from visionkit.utils.csv_files import normalize_column_name, normalize_id
from visionkit.utils.schema import declare_stored_keys

# The column that names each image's case in a dataset's cells and in the tables of a run.
CASE_COLUMN = "case_key"
_MAX_FEATURE_COUNT = 200
_MAX_CATEGORY_COUNT = 50
# A rarer category is not stored: it cannot be learned, and it could identify a person in an export.
_MIN_CATEGORY_SIZE = 3
_MAX_DISCRETE_VALUE_COUNT = 10
_KNOT_QUANTILES = (0, 0.1, 0.35, 0.65, 0.9, 1)

type ColumnNames = str | Sequence[str] | None


@declare_stored_keys("images", "case", "features", "numeric_features")
@dataclass(frozen=True)
class CaseColumns:
    """The values of the options `images`, `case` and `features`.

    Attributes:
        numeric_features: The `features` that are numbers. None until a table has been read.
    """

    images: list[str] = field(default_factory=list)
    case: str | None = None
    features: list[str] = field(default_factory=list)
    numeric_features: list[str] | None = None

    @classmethod
    def from_options(cls, images: ColumnNames, case: str | None, features: ColumnNames) -> Self | None:
        """Parse lists or comma-separated names. Return None if no option is set."""
        columns = cls(_parse_names("images", images), case or None, _parse_names("features", features))
        if len(columns.features) > _MAX_FEATURE_COUNT:
            raise OptionError(
                f"`features` must name <= {_MAX_FEATURE_COUNT} columns; got {len(columns.features):,}."
            )
        names = [*columns.images, *filter(None, [columns.case]), *columns.features]
        key_counts = Counter(map(normalize_column_name, names))
        if repeated_names := [name for name in names if key_counts[normalize_column_name(name)] > 1]:
            raise OptionError(f"`images`, `case` and `features` name the column {repeated_names[0]!r} twice.")
        return columns if names else None


def _parse_names(option: str, value: ColumnNames) -> list[str]:
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    if not all(names := [str(item).strip() for item in items]):
        raise OptionError(f"`{option}` must be a list of column names; got {value!r}.")
    return names


@declare_stored_keys("knots", "categories", "weights", "median")
@dataclass(frozen=True)
class ColumnEffect:
    """The encoding of one feature column, and its contribution to a case's logits.

    Cells are text, and an empty cell is missing. The last encoded value is the missing-value indicator.

    Attributes:
        knots: For numbers, the breakpoints of a piecewise linear function that is constant outside them.
        categories: For text, the values that are one-hot encoded.
        weights: Shape (encoded_width, num_classes).
        median: For numbers, the training median, which replaces a missing value.
    """

    knots: list[float] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    weights: list[list[float]] = field(default_factory=list)
    median: float = 0.0

    @classmethod
    def fit_encoding(cls, cells: Sequence[str], *, is_numeric: bool) -> Self:
        """Return an effect without weights, whose knots or categories are those of the training `cells`."""
        observed_cells = [*filter(None, cells)]
        if not is_numeric:
            counts = Counter(map(normalize_id, observed_cells)).most_common(_MAX_CATEGORY_COUNT)
            return cls(categories=sorted(name for name, count in counts if count >= _MIN_CATEGORY_SIZE))
        knots = np.unique(values := np.array(observed_cells, float))
        if len(knots) > _MAX_DISCRETE_VALUE_COUNT:
            knots = np.unique(np.quantile(values, _KNOT_QUANTILES))
        return cls(knots.tolist(), median=float(np.median(values)) if observed_cells else 0.0)

    def encode_cells(self, cells: Sequence[str]) -> np.ndarray:
        """Return the (num_cases, encoded_width) values, which are in [0, 1]."""
        if self.knots:
            values = np.array([cell or self.median for cell in cells], float)
            encoded = np.clip((values[:, None] - self.knots[:-1]) / np.diff(self.knots), 0, 1)
        else:
            index_by_name = {name: index for index, name in enumerate(self.categories)}
            indices = np.array([index_by_name.get(normalize_id(cell), -1) for cell in cells])
            encoded = indices[:, None] == np.arange(len(self.categories))
        return np.column_stack([encoded, [not cell for cell in cells]]).astype(np.float32)

    def is_unfamiliar(self, cell: str) -> bool:
        """Return whether `cell` is an unknown category, or a number far outside the training range."""
        if not (cell and self.knots):
            return bool(cell) and normalize_id(cell) not in self.categories
        margin = self.knots[-1] - self.knots[0]
        return not self.knots[0] - margin <= float(cell) <= self.knots[-1] + margin
