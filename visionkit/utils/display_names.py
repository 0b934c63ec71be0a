"""Display names of datasets and their files, for the report and the console."""

import os
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any


def create_path_formatter(paths: Iterable[str]) -> Callable[..., str]:
    """Return a function that formats a path, and optionally its label, relative to the root of `paths`.

    The root is their deepest common directory. Absolute paths would expose the user's home directory.

    Example:
        >>> format_path = create_path_formatter(["/data/benign/1.jpg", "/data/malignant/1.jpg"])
        >>> format_path("/data/benign/1.jpg"), format_path("/data/malignant/1.jpg", "malignant")
        ('benign/1.jpg', 'malignant/1.jpg (malignant)')
    """
    root = find_common_directory(paths)
    home = _normalize_separators(os.path.expanduser("~")).rstrip("/") + "/"

    def format_path(path: str, label: str | None = None) -> str:
        text = _normalize_separators(path)
        if len(home) > max(len(root), 1) and text.startswith(home):  # `root` is an ancestor of `home`
            text = f"~/{text.removeprefix(home)}"
        text = text.removeprefix(root)
        return f"{text} ({label})" if label else text

    return format_path


def find_common_directory(paths: Iterable[str]) -> str:
    """Return the deepest directory that contains all `paths`, with a trailing slash, or "" if none does."""
    # In-memory images have no directory, and would otherwise make the common prefix empty.
    directories = {tuple(_normalize_separators(path).split("/")[:-1]) for path in paths} - {()}
    common_levels = takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))
    return "".join(f"{names[0]}/" for names in common_levels)


def _normalize_separators(path: str) -> str:
    return str(path).replace(os.sep, "/")


def get_dataset_title(data: Any) -> str:
    return Path(os.path.abspath(data)).name if isinstance(data, str | os.PathLike) else "Images in memory"
