"""Discovery of the entry points of installed plugins, without importing them."""

import functools
import os
import re
import sys
import warnings
from importlib import metadata
from typing import NamedTuple

from visionkit.errors import VisionkitWarning


class PluginEntryPoint(NamedTuple):
    distribution: str
    entry_point: metadata.EntryPoint


def find_entry_points(group: str) -> list[PluginEntryPoint]:
    # Installing a package changes its directory's mtime, which invalidates the cache in a running process.
    path_mtimes = tuple((path, _get_mtime(path)) for path in sys.path)
    return [plugin for plugin in _scan_distributions(path_mtimes) if plugin.entry_point.group == group]


def _get_mtime(path: str) -> int | None:
    try:
        return os.stat(path or ".").st_mtime_ns
    except OSError:
        return None


@functools.lru_cache(maxsize=1)
def _scan_distributions(path_mtimes: tuple[tuple[str, int | None], ...]) -> list[PluginEntryPoint]:
    # Scan each distribution: one malformed file makes `metadata.entry_points()` fail for all plugins.
    plugins_by_name: dict[str, list[PluginEntryPoint]] = {}
    for distribution in metadata.distributions(path=[path for path, _ in path_mtimes]):
        try:
            if "[visionkit." not in (distribution.read_text("entry_points.txt") or ""):
                continue
            distribution_name = _get_distribution_name(distribution)
            entry_points = [PluginEntryPoint(distribution_name, entry) for entry in distribution.entry_points]
        except TypeError, ValueError:
            distribution_name = _get_distribution_name(distribution)
            message = f"Ignoring {distribution_name}: its entry_points.txt is malformed. Reinstall it."
            warnings.warn(message, VisionkitWarning, stacklevel=2)
        else:
            # As with imports, the first distribution on `sys.path` shadows later ones of the same name.
            plugins_by_name.setdefault(re.sub(r"[-_.]+", "-", distribution_name).lower(), entry_points)
    return [entry for entry_points in plugins_by_name.values() for entry in entry_points]


def _get_distribution_name(distribution: metadata.Distribution) -> str:
    """Return the name, or a placeholder if an interrupted install left no METADATA file."""
    return distribution.metadata.get("Name") or "an unnamed package"
