"""Quoting of shell commands that are displayed to the user."""

import shlex
import sys
from collections.abc import Sequence

import mslex


def format_shell_command(arguments: Sequence[object]) -> str:
    """Quote `arguments` for a POSIX shell or, on Windows, for cmd.exe, where single quotes are literal."""
    return (mslex if sys.platform == "win32" else shlex).join([*map(str, arguments)])
