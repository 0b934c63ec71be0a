"""Selection of the registered format reader for a path."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.discovery import is_labelled_by_directories
from visionkit.datasets.formats.listing import ImageListing
from visionkit.datasets.formats.protocol import FormatReader
from visionkit.datasets.formats.samples import list_samples
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.formats.unused_files import check_unused_files
from visionkit.errors import DataError, PluginError, VisionkitError
from visionkit.registry import build, get_registry
from visionkit.registry.core import BUILT_IN_PROVIDER

# These accept nearly any path, so they are tried after the plugins.
GENERIC_FORMATS = ("table", "directory")


def read_source(source: DataSource) -> ImageListing | ImageDataset:
    """Read `source` with the reader that `options.format` names, or else with the first that detects it.

    Raises:
        DataError: The data is invalid, or does not have the specified format.
    """
    name, reader = _select_reader(source)
    with _attribute_errors(name):
        result = run_reader(reader, source)
    if isinstance(result, ImageListing) and source.path.is_dir():
        # A dataset often has the same annotations in several formats, so only a generic reader must use all.
        check_unused_files(source, replace(result, format=name), include_annotations=name in GENERIC_FORMATS)
    info_messages = [f"The data format is {name!r}.", *result.info_messages, *source.info_messages]
    warnings = [*dict.fromkeys([*source.warnings, *result.warnings])]
    if isinstance(result, ImageListing):
        return replace(result, format=name, info_messages=info_messages, warnings=warnings)
    result.format = name
    result.info_messages = info_messages
    result.warnings = warnings
    return result


def run_reader(reader: FormatReader, source: DataSource) -> ImageListing | ImageDataset:
    result = reader.read(source)
    return result if isinstance(result, ImageListing | ImageDataset) else list_samples(result, source)


def _select_reader(source: DataSource) -> tuple[str, FormatReader]:
    if name := source.options.format:
        reader = build("format", name)
        with _attribute_errors(name):
            # A plugin's `detect` may be stricter than its `read`, and a generic reader reports the cause.
            if _is_built_in(name) and name not in GENERIC_FORMATS and not reader.detect(source):
                raise DataError(
                    f"{source.path} does not have the format {name!r}. Omit --format to detect the format; "
                    f"`visionkit list formats` describes each. {' '.join(source.warnings[:1])}".strip()
                )
        return name, reader
    if source.path.is_dir() and is_labelled_by_directories(source.options):
        return "directory", build("format", "directory")
    # Built-ins are listed first, in the order of `built_ins.toml`.
    names = dict.fromkeys(entry.name for entry in get_registry("format").list_entries())
    for name in sorted(names, key=lambda name: name in GENERIC_FORMATS):
        try:
            if (reader := build("format", name)).detect(source):
                return name, reader
        except (Exception, SystemExit) as error:
            if _is_built_in(name):
                if isinstance(error, DataError) and source.path.is_dir() and "--" not in str(error):
                    error.args = (f"{error} To use the directory names as labels, pass --format directory.",)
                raise
            source.warnings.append(f"Skipped the format {name!r}. {type(error).__name__}: {error}")
    raise DataError(f"{source.path} is neither a directory nor a file.")


def _is_built_in(name: str) -> bool:
    return get_registry("format").get_provider(name) == BUILT_IN_PROVIDER


@contextlib.contextmanager
def _attribute_errors(name: str) -> Iterator[None]:
    """Convert an unexpected exception of a plugin's reader to a `PluginError` that names the reader."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VisionkitError) or _is_built_in(name):
            raise
        raise PluginError(
            f"The format {name!r} failed ({type(error).__name__}: {error}). Select another with --format."
        ) from error
