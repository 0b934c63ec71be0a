"""Validation that a resumed run's requested settings match its stored settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from visionkit.errors import TrainingError
from visionkit.runs.directory import RunDirectory


def find_differences(
    stored_value: Any, requested_value: Any, key: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted key, stored value, requested value) for each mismatch, ignoring extra stored keys."""
    if (
        isinstance(requested_value, list)
        and isinstance(stored_value, list)
        and len(requested_value) == len(stored_value)
    ):
        requested_value = dict(enumerate(requested_value))
        stored_value = dict(enumerate(stored_value))
    if isinstance(requested_value, dict) and isinstance(stored_value, dict):
        for name, value in requested_value.items():
            yield from find_differences(stored_value.get(name), value, f"{key}.{name}".lstrip("."))
    elif requested_value != stored_value:
        yield key, stored_value, requested_value


def require_same_settings(
    run_directory: RunDirectory, stored_settings: Mapping[str, Any], requested_settings: Mapping[str, Any]
) -> None:
    if changes := [
        "the data (images, labels or split) has changed"
        if key == "data"
        else f"{key} was {'not set' if old_value is None else old_value}, and is now {new_value}"
        for key, old_value, new_value in find_differences(stored_settings, requested_settings)
    ]:
        raise TrainingError(
            f"Cannot resume the run in {run_directory}: {'; '.join(changes[:5])}. "
            "Revert the change, or use another directory."
        )
