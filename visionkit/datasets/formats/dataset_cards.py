"""The splits and class names in the YAML front matter of a Hugging Face dataset's README.md."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.tabular.cell_values import disambiguate_names
from visionkit.errors import DataError
from visionkit.images import natural_key

_FRONT_MATTER_PATTERN = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def read_dataset_card(source: DataSource) -> dict[str, Any]:
    """Return the YAML front matter of the README.md above the shards."""
    for path in source.find_files(f"{os.sep}readme.md")[:1]:
        if match := _FRONT_MATTER_PATTERN.match(path.read_text(encoding="utf-8-sig", errors="replace")):
            try:
                card = yaml.safe_load(match[1])
            except (yaml.YAMLError, RecursionError) as error:
                raise DataError(
                    f"{path} may define the splits, but its YAML is invalid ({type(error).__name__})."
                ) from None
            return card | {"directory": path.parent} if isinstance(card, dict) else {}
    return {}


def _select_default(entries: Any) -> dict[str, Any]:
    """Return the only or the default entry of a card's `configs` or `dataset_info`."""
    entries = [entry for entry in _to_list(entries) if isinstance(entry, dict)]
    defaults = [entry for entry in entries if entry.get("default") or entry.get("config_name") == "default"]
    return next(iter(defaults or entries), {}) if defaults or len(entries) == 1 else {}


def match_data_files(paths: Iterable[Path], card: dict[str, Any]) -> dict[Path, str]:
    """Return the split name of each of `paths` that the default configuration's `data_files` lists."""
    entries = _to_list(_select_default(card.get("configs")).get("data_files"))
    patterns = [
        (entry["split"], pattern)
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("split"), str)
        for pattern in _to_list(entry.get("path"))
        if isinstance(pattern, str)
    ]
    return {
        path: split
        for path in paths
        for split, pattern in patterns
        if path.is_relative_to(card["directory"]) and path.relative_to(card["directory"]).full_match(pattern)
    }


def get_card_class_names(card: dict[str, Any]) -> dict[str, list[str]]:
    class_names = {}
    for feature in _to_list(_select_default(card.get("dataset_info")).get("features")):
        match feature:
            case (
                {"name": str(column), "dtype": {"class_label": {"names": names}}}
                | {"name": str(column), "sequence": {"class_label": {"names": names}}}
                | {"name": str(column), "list": {"class_label": {"names": names}}}
            ):
                if isinstance(names, dict):  # the keys are the indices
                    names = [names[key] for key in sorted(names, key=lambda key: natural_key(str(key)))]
                if isinstance(names, list) and not any(isinstance(name, list | dict) for name in names):
                    class_names[column] = disambiguate_names(names)
    return class_names


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
