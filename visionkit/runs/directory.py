"""Access to a run's files, with locking and overwrite protection."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from visionkit.errors import DataError, ModelError, TrainingError
from visionkit.model_card import ModelCard
from visionkit.runs.image_index import ImageIndex, RunImage
from visionkit.utils.csv_files import read_csv, write_csv
from visionkit.utils.storage import compute_sha256, write_atomically

_NUMBER_LIST_PATTERN = re.compile(r"\[\n[\d\s,.e+-]*\]")


class RunFile(StrEnum):
    MODEL_CARD = "model.json"
    WEIGHTS = "model.safetensors"
    RESUME = "resume.pt"
    HISTORY = "history.csv"
    SPLIT = "split.csv"
    IMAGE_INDEX = "images.json"
    METRICS = "metrics.json"
    PREDICTIONS = "predictions.csv"
    REPORT = "report.html"
    OUT_OF_FOLD = "out_of_fold.csv"
    SUSPECT_LABELS = "suspect_labels.csv"
    FINDINGS = "findings.csv"
    RECIPE = "recipe.toml"
    LEADERBOARD = "leaderboard.json"


# The files that store the outcome of the search. They are written before training starts.
PLAN_FILES = (RunFile.RECIPE, RunFile.LEADERBOARD)


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A run written by `Engine` or `train`. `directory / RunFile.WEIGHTS` is the path of one of its files."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, file: RunFile) -> Path:
        return self.path / file

    def has_file(self, file: RunFile) -> bool:
        return (self / file).exists()

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for this process. The operating system releases the lock if the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path.resolve() / ".lock", is_singleton=True).acquire(blocking=False)
        except Timeout:
            raise TrainingError(
                f"Another run is writing to {self}. Wait for it to finish, or choose another directory."
            ) from None
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self}: {error.strerror}. Choose another directory."
            ) from error
        with lock:
            for temporary_path in self.path.glob(".*.????????.partial"):  # left by a killed run
                temporary_path.unlink()
            yield

    @contextlib.contextmanager
    def reserve_for_recipe(self, *, resume: bool) -> Iterator[None]:
        """Lock the directory for a recipe, and restore it if an error occurs before anything is saved."""
        had_directory = self.path.exists()
        had_recipe = self.has_file(RunFile.RECIPE)
        try:
            with self.acquire_lock():
                allowed_files = PLAN_FILES if resume and self.has_file(RunFile.RECIPE) else ()
                self.reject_overwrite(*allowed_files, resume=resume)
                try:
                    yield
                except Exception:
                    if not (had_recipe or self.has_file(RunFile.RESUME) or self.has_file(RunFile.WEIGHTS)):
                        for file in reversed(PLAN_FILES):
                            (self / file).unlink(missing_ok=True)
                    raise
        finally:
            if (
                not had_directory
                and self.path.is_dir()
                and {path.name for path in self.path.iterdir()} <= {".lock"}
            ):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def reject_overwrite(self, *allowed_files: RunFile, resume: bool) -> None:
        """Raise `TrainingError` for a run file that is not in `allowed_files` or part of a resumed run."""
        if resume and any(map(self.has_file, (RunFile.RESUME, RunFile.WEIGHTS))):
            return
        if resume and self.has_file(RunFile.RECIPE):  # a cross-fitted run writes its model card first
            allowed_files = (*allowed_files, RunFile.MODEL_CARD)
        history_path = self / RunFile.HISTORY
        if resume and history_path.exists() and history_path.read_bytes().startswith(b"epoch,stage,"):
            allowed_files = (*allowed_files, RunFile.HISTORY)  # written just before the first checkpoint
        if conflicting_files := [
            file for file in RunFile if file not in allowed_files and self.has_file(file)
        ]:
            hint = "." if resume else ", or resume that run with --resume (resume=True in Python)."
            raise TrainingError(
                f"{self} already contains a run ({conflicting_files[0]}), and nothing was changed. "
                f"Choose another directory{hint}"
            )

    def read_model_card(self, *, allow_unfinished: bool = False) -> ModelCard:
        """Return the model card. Raise `ModelError` for an unfinished run, unless `allow_unfinished`."""
        path = self / RunFile.MODEL_CARD
        if not path.is_file():
            if self.has_file(RunFile.RECIPE) or self.has_file(RunFile.RESUME):
                raise self._create_unfinished_error()
            reason = "is a file" if self.path.exists() else "does not exist"
            raise ModelError(
                f"{self} {f'has no {RunFile.MODEL_CARD}' if self.path.is_dir() else reason}, "
                "so it is not a trained run. Pass the directory that `train --out` wrote."
            )
        model_card = ModelCard.from_json(path.read_bytes(), path)
        if model_card.format_version == 1:
            # Format 1 does not store `finished`, so infer it from the outputs of a recipe's last steps.
            has_results = any(map(self.has_file, (RunFile.METRICS, RunFile.REPORT)))
            is_finished = model_card.detector is not None or has_results or not self.has_file(RunFile.RECIPE)
            model_card = dataclasses.replace(model_card, finished=is_finished)
        if not (allow_unfinished or model_card.finished):
            raise self._create_unfinished_error()
        return model_card

    def _create_unfinished_error(self) -> ModelError:
        return ModelError(
            f"The run in {self} is not finished, so it lacks its calibration and any operating point. "
            "If it was interrupted, add --resume to the command that started it (resume=True in Python)."
        )

    def finalize_run(self, model_card: ModelCard) -> None:
        """Write the calibrated `model_card` and mark the run as finished, which allows it to be loaded."""
        checksum = self.compute_weights_checksum()
        self._write_model_card(dataclasses.replace(model_card, finished=True), checksum)

    def read_weights(self) -> bytes:
        path = self / RunFile.WEIGHTS
        if not path.exists():
            raise ModelError(f"{path} is missing. If training was interrupted, finish it with --resume.")
        content = path.read_bytes()
        expected_checksums = self.read_model_card(allow_unfinished=True).checksums
        if expected_checksums and hashlib.sha256(content).hexdigest() not in expected_checksums:
            raise ModelError(
                f"{path} fails its checksum: it is corrupt or belongs to another run. "
                f"Restore it from a backup, or regenerate it from {RunFile.RESUME} with --resume."
            )
        return content

    def compute_weights_checksum(self) -> str:
        return compute_sha256(self / RunFile.WEIGHTS)

    def write_model(self, model_card: ModelCard, weights: bytes) -> None:
        """Write the model card and `weights`. The old checksums stay valid until both are written."""
        checksum = hashlib.sha256(weights).hexdigest()
        try:
            old_checksums = self.read_model_card(allow_unfinished=True).checksums
        except ModelError:
            old_checksums = []
        self._write_model_card(model_card, checksum, *old_checksums)
        write_atomically(self / RunFile.WEIGHTS, weights)
        if old_checksums:
            self._write_model_card(model_card, checksum)

    def _write_model_card(self, model_card: ModelCard, *checksums: str) -> None:
        content = dataclasses.replace(model_card, checksums=[*checksums]).to_json()
        write_atomically(self / RunFile.MODEL_CARD, content)

    def read_index(self) -> ImageIndex | None:
        """Return the image index, or None if the run has format 1 or was not trained on images."""
        path = self / RunFile.IMAGE_INDEX
        try:
            return ImageIndex.from_json(path.read_bytes()) if path.exists() else None
        except (ValueError, TypeError, KeyError) as error:
            raise DataError(f"{path} is corrupt ({error}). Restore it from a backup.") from error

    def write_index(self, image_index: ImageIndex) -> None:
        write_atomically(self / RunFile.IMAGE_INDEX, image_index.to_json())

    def write_index_and_split(self, image_index: ImageIndex, parent_run_images: Sequence[RunImage]) -> None:
        image_index = image_index.add_parent_images(parent_run_images)
        image_index.write_split(self / RunFile.SPLIT)
        self.write_index(image_index)

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        columns = list(dict.fromkeys(column for row in history for column in row))
        rows = ([row.get(column) for column in columns] for row in history)
        write_csv(self / RunFile.HISTORY, columns, rows)

    def read_rows(self, file: RunFile) -> list[dict[str, str]]:
        """Return the rows of the CSV `file`, or an empty list if it does not exist."""
        return read_csv(self / file) if self.has_file(file) else []

    def read_split(self) -> list[dict[str, str]]:
        """Return the rows of `split.csv`, with the labels under the key `label` for every task."""
        model_card = self.read_model_card(allow_unfinished=True)
        try:
            label_column = model_card.task.label_column
            rows = [row | {"label": row[label_column]} for row in self.read_rows(RunFile.SPLIT)]
            if rows and not {"path", "group", "split"} <= rows[0].keys():
                raise KeyError
            model_card.task.encode_labels([row["label"] for row in rows], model_card.classes)
        except KeyError, DataError:
            raise DataError(
                f"{self / RunFile.SPLIT} is corrupt. Restore it, or delete it to continue without it. "
                "It must have a label column with the model's classes, and `path`, `group` and `split`."
            ) from None
        return rows

    def read_metrics(self) -> dict[str, Any]:
        """Return the content of `metrics.json`, or an empty dict for a run written by `Engine` alone."""
        path = self / RunFile.METRICS
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"{path} is corrupt ({error}). Restore it from a backup, or delete it."
            ) from error

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        # Numeric lists are collapsed to one line; otherwise a confusion matrix takes one line per element.
        text = json.dumps(metrics, indent=2)
        text = _NUMBER_LIST_PATTERN.sub(lambda match: "".join(match[0].split()), text)
        write_atomically(self / RunFile.METRICS, text + "\n")
