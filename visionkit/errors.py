"""Exceptions for user errors. The CLI prints them without a traceback."""

import contextlib
import difflib
import importlib.util
from collections.abc import Iterable, Iterator

# Modules that inference may import but the light install omits, mapped to their PyPI packages.
_OPTIONAL_PACKAGE_BY_MODULE = {
    "cv2": "opencv-python-headless",
    "imagecodecs": "imagecodecs",
    "matplotlib": "matplotlib",
}


class VisionkitError(Exception):
    """Base class for invalid input or configuration. The message states the cause and the fix."""


class UnknownNameError(VisionkitError, LookupError):
    """No component is registered under the requested name."""


class OptionError(VisionkitError, TypeError, ValueError):
    """An option is unknown, missing, or has an invalid value."""


class PluginError(VisionkitError):
    """An installed plugin failed to load."""


class DuplicateNameError(VisionkitError, ValueError):
    """Two providers register the same component name."""


class NotInstalledError(VisionkitError, ImportError):
    """A required library is not included in the light install."""


class DataError(VisionkitError, ValueError):
    """A dataset or manifest is invalid."""


class ImageError(DataError):
    """An image cannot be read. `reason` is the cause, without the file name."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}"


class ModelError(VisionkitError):
    """Weights or a saved model are unavailable or invalid."""


class TrainingError(VisionkitError, RuntimeError):
    """Training cannot start or continue."""


class DivergedError(TrainingError):
    """The training loss is NaN or infinite."""


class VisionkitWarning(UserWarning):
    """A non-fatal problem with the data or the run."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the `choices` closest to `name`, or an empty string."""
    matches = difflib.get_close_matches(name, list(choices))
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def describe_missing_extra(extra: str, *packages: str) -> str:
    """Return an install hint that lists `packages`, because `visionkit` on PyPI is an unrelated project."""
    return f"requires the '{extra}' extra: pip install {' '.join(packages)}"


def describe_missing_module(module_name: str) -> str:
    """Return an install hint for the module `module_name`, which the light install omits."""
    hint = "`pip install .` in visionkit's source directory installs all dependencies"
    if package := _OPTIONAL_PACKAGE_BY_MODULE.get(module_name):
        return f"requires {package}, which the light install omits: pip install {package}. Or {hint}"
    return f"requires {module_name}, which the light install omits. {hint}"


@contextlib.contextmanager
def translate_import_errors(feature: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to `NotInstalledError`, unless torch is present (a full install)."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not error.name or importlib.util.find_spec("torch"):
            raise
        hint = describe_missing_module(error.name.partition(".")[0])
        raise NotInstalledError(f"{feature} {hint}.") from error
