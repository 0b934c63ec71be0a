"""Top-level names are imported lazily at run time and are visible to static type checkers."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import visionkit
from visionkit.registry import KINDS

SLOW_IMPORTS = {
    "torch",
    "torchvision",
    "timm",
    "albumentations",
    "numpy",
    "scipy",
    "sklearn",
    "matplotlib",
    "PIL",
}


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import visionkit; visionkit.names('model')"],
        ["-m", "visionkit", "--help"],
        ["-m", "visionkit", "train", "--help"],
        ["-m", "visionkit", "list"],
    ],
    ids=" ".join,
)
def test_help_and_list_do_not_import_numerical_libraries(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    import_log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "visionkit" in imported_modules
    assert not imported_modules & SLOW_IMPORTS


def test_every_public_name_loads():
    assert set(visionkit.__all__) <= set(dir(visionkit))
    assert all(getattr(visionkit, name) for name in dir(visionkit))
    assert not hasattr(visionkit, "trian")


def test_type_checkers_see_every_public_name_and_component_kind():
    """`make lint` checks the types themselves, in public_types.py."""
    tree = ast.parse(Path(visionkit.__file__).read_text(encoding="utf-8"))
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    assert set(visionkit.__all__) <= {alias.name for node in imports for alias in node.names}
    type_assertions = Path(__file__).with_name("public_types.py").read_text(encoding="utf-8")
    assert set(re.findall(r'build\("(\w+)"', type_assertions)) == set(KINDS)
