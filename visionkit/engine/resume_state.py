"""The resume state file, which is written atomically and loaded without executing code."""

import zipfile
from collections import Counter
from typing import Any

import numpy as np
import torch

from visionkit.engine.state import State
from visionkit.errors import TrainingError
from visionkit.model_card import FORMAT_VERSION
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.storage import replace_atomically

_LOADABLE_TYPES = (type(None), int, float, complex, str, bytes, set, torch.Tensor, torch.dtype, torch.device)


def save_state(run_directory: RunDirectory, state: State, extras: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, "settings": state.settings, "state": state.state_dict()}
    content = _to_serializable(content | extras)
    with (
        replace_atomically(run_directory / RunFile.RESUME) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch wraps a failed or interrupted write
            raise error.__context__ or error from None


def load_state(run_directory: RunDirectory) -> dict[str, Any] | None:
    """Return the saved state, or None if there is none."""
    path = run_directory / RunFile.RESUME
    if not path.exists():
        if run_directory.has_file(RunFile.WEIGHTS):
            raise TrainingError(
                f"Cannot resume {run_directory}: it contains a model but no {RunFile.RESUME}. "
                "Choose another output directory."
            )
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's checksums
            if corrupt_member := archive.testzip():
                raise ValueError(f"checksum mismatch in {corrupt_member}")
        saved_state = torch.load(path, map_location="cpu", weights_only=True)
        is_newer_format = saved_state["format_version"] > FORMAT_VERSION
    except Exception as error:  # a corrupt file can raise almost any exception
        raise TrainingError(
            f"{path} is corrupt or is not a resume state ({str(error)[:200]}). Retrain in another directory."
        ) from error
    if is_newer_format:
        raise TrainingError(
            f"{path} was written by a newer release: upgrade visionkit. Its `format_version` is "
            f"{saved_state['format_version']}; the maximum supported is {FORMAT_VERSION}."
        )
    return saved_state


def _to_serializable(value: Any) -> Any:
    """Convert NumPy values, which metrics and callbacks often produce, to types that `weights_only` loads."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, Counter):  # MultiStepLR stores its milestones in a Counter
        return Counter(_to_serializable(dict(value)))
    if isinstance(value, dict):
        return {_to_serializable(key): _to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_to_serializable, value))
    if not isinstance(value, _LOADABLE_TYPES):  # fail when saving rather than when resuming
        raise TrainingError(
            f"A callback's state or metrics contain a {type(value).__name__}, which cannot be loaded safely. "
            "Use numbers, strings, lists, dictionaries and tensors."
        )
    return value
