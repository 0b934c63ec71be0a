"""An array indexed by dataset index, of which only some rows are stored."""

from typing import Any, NoReturn

import numpy as np


class RowSubset:
    """A substitute for a (num_images, ...) array that raises `LookupError` when an absent row is read.

    Args:
        rows: The stored rows, of shape (num_stored, ...).
        indices: The dataset index of each stored row, of shape (num_stored,).
    """

    def __init__(self, rows: np.ndarray, indices: np.ndarray, image_count: int) -> None:
        self._rows = rows
        self._indices = indices
        self._row_by_index = np.full(image_count, -1)
        self._row_by_index[indices] = np.arange(len(indices))
        self.shape = (image_count, *rows.shape[1:])
        self.ndim = rows.ndim
        self.dtype = rows.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """Return the selected rows. `subset[:, columns]` returns another `RowSubset`."""
        row_key, *column_keys = key if isinstance(key, tuple) else (key,)
        if column_keys and isinstance(row_key, slice) and row_key == slice(None):
            return RowSubset(self._rows[key], self._indices, len(self))
        rows = self._row_by_index[row_key]
        if np.any(rows < 0):
            # An `IndexError` would end an iteration silently.
            absent_index = np.extract(rows < 0, np.arange(len(self))[row_key])[0]
            raise LookupError(f"The features of image {absent_index} were not computed: add it to `indices`.")
        return self._rows[rows, *column_keys]

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise LookupError(f"Only {len(self._indices)} of {len(self)} rows were computed: select rows first.")


def has_rows(array: np.ndarray | RowSubset, indices: np.ndarray) -> bool:
    """Return whether the (num_images, ...) `array` stores all of the (num_samples,) `indices`."""
    return not isinstance(array, RowSubset) or bool((array._row_by_index[indices] >= 0).all())
