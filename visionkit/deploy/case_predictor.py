"""Inference on tables of cases."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.cases.columns import CASE_COLUMN
from visionkit.cases.model import CaseModel, Cells, index_cases
from visionkit.datasets.tabular.case_rows import CaseRows, list_distinct_rows, read_case_rows
from visionkit.datasets.tabular.reader import TABLE_SUFFIXES, create_table_from_rows, read_table
from visionkit.deploy.backend import ModelOutputs
from visionkit.deploy.postprocessing import create_predictions
from visionkit.deploy.predictor import Predictor
from visionkit.errors import DataError, ImageError
from visionkit.images.discovery import CONTAINER_SUFFIXES
from visionkit.prediction import Prediction, ReviewReason
from visionkit.utils import progress
from visionkit.utils.formatting import format_list, shorten_text

type TableRoot = str | os.PathLike[str] | None


class CasePredictor(Predictor):
    """The predictor of a model that was trained with `images`, `case` or `features`."""

    @property
    def case_model(self) -> CaseModel:
        assert self.card.case_model is not None
        return self.card.case_model

    def predict(self, images: Any, root: TableRoot = None) -> list[Prediction]:
        """Return one prediction for each case. That of a case with an unreadable image has `error` set.

        Args:
            images: A table's path or a DataFrame, with the model's input columns, or a list of them.
            root: The directory of the images. Defaults to the table's, or for a DataFrame the working one.
        """
        return list(self.stream(images, root))

    def stream(self, images: Any, root: TableRoot = None) -> Iterator[Prediction]:
        """Yield the predictions of `predict` lazily, after validating all tables."""
        sources = images if isinstance(images, list | tuple) else [images]
        for rows in [self._read_table(source, root) for source in sources]:
            for warning in rows.warnings:
                progress.log_message(f"Warning: {warning}")
            yield from self._predict_table(rows)

    def predict_case(
        self, cells: Cells, paths: Sequence[str], outputs: ModelOutputs, reasons: Sequence[ReviewReason]
    ) -> Prediction:
        """Combine the feature `cells` of one case with the `outputs` of its images, which have `paths`."""
        card = self.card
        case = self.case_model.combine_images(
            card.task, outputs.logits, [{CASE_COLUMN: "", **cells}] * len(paths)
        )
        has_outlier = card.detector and card.detector.detect_outliers(outputs.features).any()
        if has_outlier or self.case_model.is_unfamiliar(cells):
            reasons = [*reasons, "unfamiliar"]
        [prediction] = create_predictions(
            dataclasses.replace(card, detector=None),
            ModelOutputs(case.logits, outputs.features[:1]),
            [(paths[case.select_images()[0]], [*dict.fromkeys(reasons)])],
            self.origin,
        )
        path_by_class = dict(zip(self.classes, (paths[i] for i in case.deciding_indices[0]), strict=True))
        deciding_images = {label: path_by_class[label] for label in prediction.given}
        return dataclasses.replace(
            prediction,
            path=deciding_images.get(prediction.label or "", prediction.path),
            case=cells.get(CASE_COLUMN),
            deciding_images=deciding_images,
        )

    def _read_table(self, source: Any, root: TableRoot) -> CaseRows:
        columns = self.case_model.columns
        if hasattr(source, "itertuples"):
            table = create_table_from_rows(source.columns, source.itertuples(index=False))
        elif isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in TABLE_SUFFIXES:
            table = read_table(path := Path(source).expanduser())
            root = root or path.parent
        else:
            names = [*filter(None, [columns.case]), *(columns.images or ["path"]), *columns.features]
            value = source if isinstance(source, str | os.PathLike) else type(source).__name__
            raise DataError(
                f"This model predicts cases, so it requires a table with the columns "
                f"{format_list([*map(repr, names)], max_items=30)}; got {shorten_text(value, 200)}."
            )
        if not len(table):
            raise DataError(f"{table.source} lists no cases. Add a row for each case.")
        return read_case_rows(table, columns, Path(root or "").expanduser().resolve())

    def _predict_table(self, rows: CaseRows) -> Iterator[Prediction]:
        table = rows.table
        distinct_rows = np.array(list_distinct_rows(table))
        keys = table.columns[CASE_COLUMN]
        cases = [distinct_rows[case] for case in index_cases([{CASE_COLUMN: keys[i]} for i in distinct_rows])]
        # A container would expand to several images, which would shift the outputs of all later cases.
        row_errors = rows.errors | {
            row: "it is a dataset file, not an image"
            for row, path in enumerate(table.paths)
            if path.suffix.lower() in CONTAINER_SUFFIXES
        }
        results = self._iterate_outputs(
            [table.paths[row] for case in cases for row in case if row not in row_errors]
        )
        for case in cases:
            cells = {name: table.columns[name][case[0]] for name in (CASE_COLUMN, *rows.columns.features)}
            paths = [str(table.paths[row]) for row in case]
            image_results = [row_errors.get(row) or next(results) for row in case]
            if error := next((result for result in image_results if isinstance(result, str)), None):
                path = paths[[*map(type, image_results)].index(str)]
                yield Prediction(
                    path, error=error, needs_review=True, review_reasons=["unreadable"], case=keys[case[0]]
                )
                continue
            logits, features, image_reasons = zip(*image_results, strict=True)
            reasons: list[Any] = [*itertools.chain(*image_reasons)]
            reasons += ["missing_image"] if keys[case[0]] in rows.incomplete_cases else []
            yield self.predict_case(cells, paths, ModelOutputs(np.stack(logits), np.stack(features)), reasons)

    def _iterate_outputs(self, paths: list[Path]) -> Iterator[Any]:
        """Yield each image's logits, features and review reasons, or the reason that it is unreadable."""
        for batch in self._iterate_batches(paths):
            outputs = zip(*batch.outputs or (), strict=True)
            for status in batch.statuses:
                yield status.reason if isinstance(status, ImageError) else (*next(outputs), status)
