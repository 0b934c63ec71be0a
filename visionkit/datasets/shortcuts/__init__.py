"""Detection of shortcuts: file metadata, manifest columns or border regions that predict a class."""

from visionkit.datasets.shortcuts.finder import find_shortcuts
from visionkit.datasets.shortcuts.shortcut import Shortcut

__all__ = ["Shortcut", "find_shortcuts"]
