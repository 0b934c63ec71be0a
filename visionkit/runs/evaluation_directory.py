"""The output directory of `evaluate`, in which only an unedited result of the same evaluation is replaced."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from visionkit.errors import OptionError
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.output_files import OutputFile
from visionkit.utils.storage import compute_sha256, remove_stale_temporary_files, write_atomically

_RESULT_FILES = (RunFile.METRICS, RunFile.PREDICTIONS, RunFile.REPORT, RunFile.FINDINGS, RunFile.IMAGE_INDEX)
_RECORD_NAME = ".visionkit-evaluation.json"


def check_output_directory(directory: RunDirectory, evaluation_id: str | None = None) -> None:
    """Raise `OptionError` if writing the results would overwrite a run, an edit or another evaluation.

    Args:
        directory: The output directory, which need not exist.
        evaluation_id: The hash of the model and the scored data, or None if not yet computed.
    """
    if any(map(directory.has_file, (RunFile.MODEL_CARD, RunFile.RESUME))):
        raise OptionError(f"{directory} contains a run, whose results would be lost. Choose another --out.")
    record = _read_record(directory)
    for file in _RESULT_FILES:
        OutputFile(
            directory / file,
            "evaluation's unedited file",
            lambda path: compute_sha256(path) == record.get(path.name),
            protect_edits=False,
        )
    is_other_evaluation = evaluation_id and record.get("evaluation_id", evaluation_id) != evaluation_id
    if is_other_evaluation and any(map(directory.has_file, _RESULT_FILES)):
        raise OptionError(
            f"{directory} contains the evaluation of other data or of another model, which was not "
            "overwritten. Choose another directory for --out, or delete that one."
        )


@contextlib.contextmanager
def record_results(directory: RunDirectory, evaluation_id: str) -> Iterator[None]:
    """Check `directory` again, and store the checksums of the result files that the block writes."""
    check_output_directory(directory, evaluation_id)
    directory.path.mkdir(parents=True, exist_ok=True)
    remove_stale_temporary_files(directory.path)
    try:
        yield
    finally:
        files = filter(directory.has_file, _RESULT_FILES)
        checksums: dict[str, str] = {file: compute_sha256(directory / file) for file in files}
        record = {"evaluation_id": evaluation_id, **checksums}
        write_atomically(directory.path / _RECORD_NAME, json.dumps(record))


def _read_record(directory: RunDirectory) -> dict[str, Any]:
    try:
        return dict(json.loads((directory.path / _RECORD_NAME).read_bytes()))
    except OSError, ValueError, TypeError:
        return {}
