"""The groups that the option `group` derives from the subdirectories or file names of class directories."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from visionkit.datasets.formats import path_labels
from visionkit.datasets.formats.listing import extract_groups_by_pattern, normalize_unicode, parse_split_name
from visionkit.errors import DataError
from visionkit.utils.formatting import format_count


def assign_groups(
    directories_by_path: Mapping[Path, tuple[str, ...]], grouping: str, warnings: list[str]
) -> list[str | None]:
    """Return each image's group, given its directories below the class directory."""
    paths = [*directories_by_path]
    if grouping != "subfolder":
        return extract_groups_by_pattern(paths, grouping, warnings)
    groups = [normalize_unicode(names[0]) if names else None for names in directories_by_path.values()]
    if not any(groups):
        raise DataError(
            "group='subfolder' needs subdirectories in each class, as in benign/patient7/1.png; "
            f"got none for {len(paths):,} images, such as {paths[0]}."
        )
    if ungrouped_count := groups.count(None):
        warnings.append(f"Found {format_count(ungrouped_count, 'ungrouped image')} outside any subdirectory.")
    return groups


def get_subdirectory_group(path: Path, label: str) -> str | None:
    """Return the group that `group="subfolder"` assigns to the file `path` of class `label`."""
    matcher = path_labels.create_path_matcher([label])
    names = [name for name in path.parts[:-1] if not parse_split_name(name)]
    for child, parent in pairwise(reversed(names)):
        if matcher.find_class(path_labels.unescape_class_name(parent)):
            return normalize_unicode(child)
    return None
