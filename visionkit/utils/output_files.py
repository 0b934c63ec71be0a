"""User-specified output files. Only an unmodified previous output of the same kind is overwritten."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from visionkit.errors import OptionError
from visionkit.utils import storage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Generated reports and figures are smaller than this limit. Larger files are rejected without being read.
_MAX_SCAN_BYTES = 2**27


class OutputFile:
    """An output path that is validated on construction, so that errors precede any expensive work.

    Args:
        kind: The output's name in errors, such as "table of predictions". It is part of the checksum's key.
        is_previous_output: Returns whether an existing file is a previous output of this kind.
        protect_edits: Also reject a file that differs from what was written to `path`. The checksums are
            stored in the cache, because formats such as CSV have no field for one.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: str,
        is_previous_output: Callable[[Path], bool],
        *,
        protect_edits: bool = True,
    ) -> None:
        self.path = Path(path).expanduser()
        self._kind = kind
        self._is_previous_output = is_previous_output
        key = hashlib.sha256(os.fsencode(f"{kind}:{os.path.realpath(self.path)}")).hexdigest()
        self._checksum_path = storage.get_cache_directory("outputs") / key if protect_edits else None
        self._check_destination()

    @contextlib.contextmanager
    def stage_write(self) -> Iterator[Path]:
        """Yield a temporary path that atomically replaces `path` when the block exits."""
        self._prepare_directory()
        with storage.replace_atomically(self.path) as temporary_path:
            yield temporary_path
            self._check_destination()
            self._record_checksum(storage.compute_sha256(temporary_path))

    def write_bytes(self, content: bytes) -> None:
        self._prepare_directory()
        self._check_destination()
        self._record_checksum(hashlib.sha256(content).hexdigest())
        storage.write_via_unnamed_file(self.path, content)

    def _prepare_directory(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        storage.remove_stale_temporary_files(self.path.parent, self.path.name)

    def _record_checksum(self, checksum: str) -> None:
        if self._checksum_path:
            # Also record the existing file's checksum, in case the process is killed before the rename.
            checksums = [checksum, storage.compute_sha256(self.path)] if self.path.exists() else [checksum]
            with contextlib.suppress(OSError):  # the cache may be read-only
                storage.write_atomically(self._checksum_path, "\n".join(checksums))

    def _is_edited(self) -> bool:
        if not (self._checksum_path and os.path.isfile(self._checksum_path)):
            return False
        return storage.compute_sha256(self.path).encode() not in self._checksum_path.read_bytes().split()

    def _check_destination(self) -> None:
        path = self.path
        if path.is_dir():
            raise OptionError(f"{path} is a directory. Specify a file for the {self._kind}.")
        ancestor = next((parent for parent in path.parents if parent.exists()), None)
        if ancestor and not ancestor.is_dir():
            raise OptionError(f"{ancestor} is not a directory. Choose another path for the {self._kind}.")
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return
        hint = "so it was not overwritten. Choose another path, or delete the file."
        if not (path.is_file() and self._is_previous_output(path)):
            raise OptionError(f"{path} exists and is not a previous {self._kind}, {hint}")
        if self._is_edited():
            raise OptionError(f"{path} was modified after visionkit wrote it, {hint}")


def create_content_matcher(pattern: bytes, *, exclude_pattern: bytes | None = None) -> Callable[[Path], bool]:
    """Return a predicate for files whose content matches the regex `pattern` but not `exclude_pattern`."""

    def match_content(path: Path) -> bool:
        content = path.read_bytes() if path.stat().st_size < _MAX_SCAN_BYTES else b""
        if exclude_pattern and re.search(exclude_pattern, content):
            return False
        return bool(re.search(pattern, content))

    return match_content


class FigureOutputFile(OutputFile):
    """A figure file in the format of its suffix, PNG by default. Its metadata records `kind`."""

    def __init__(self, path: str | os.PathLike[str], kind: str) -> None:
        from matplotlib.backend_bases import FigureCanvasBase

        path = Path(path) if Path(path).suffix or Path(path).is_dir() else Path(f"{path}.png")
        self._creator_tag = f"visionkit {kind}"
        self._format = path.suffix[1:].lower()
        super().__init__(path, kind, create_content_matcher(self._creator_tag.encode()))
        if self._format not in FigureCanvasBase.get_supported_filetypes():
            raise OptionError(f"The {kind} requires an image file suffix, such as .png; got {path}.")

    def save_figure(self, figure: Figure) -> None:
        tag = self._creator_tag
        save_options: dict[str, Any] = {}
        if self._format in ("png", "pdf", "svg", "ps", "eps"):
            save_options = {"metadata": {"Creator": tag}}
        elif self._format in ("jpg", "jpeg", "gif", "tif", "tiff", "webp", "avif"):
            save_options = {"pil_kwargs": {"comment": tag, "description": tag, "xmp": tag.encode()}}
        with self.stage_write() as temporary_path:
            figure.savefig(temporary_path, format=self._format, dpi=120, **save_options)
