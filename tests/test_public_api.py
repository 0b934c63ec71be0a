"""Tests that compare docs/public_api.toml, from which the Python reference is generated, with the code."""

import importlib
import inspect
import re
import tomllib
from annotationlib import Format
from pathlib import Path

import pytest

import visionkit

PUBLIC_API = tomllib.loads((Path(__file__).parents[1] / "docs/public_api.toml").read_text(encoding="utf-8"))


def list_members(class_object):
    """Return the names of the class attributes, annotated fields and attributes assigned to `self`."""
    names = set(dir(class_object))
    for base in class_object.__mro__:
        if base.__module__.startswith("visionkit."):
            names.update(inspect.get_annotations(base, format=Format.STRING))
            for targets in re.findall(r"^ +(self\.[^=(\n]*) = ", inspect.getsource(base), re.MULTILINE):
                names.update(re.findall(r"self\.(\w+)", targets))
    return names


def list_exports(module):
    """Return `__all__` or, for `visionkit.errors`, which has none, the exception classes."""
    if module.__name__ != "visionkit.errors":
        return module.__all__
    return [
        name for name, value in inspect.getmembers(module, inspect.isclass) if issubclass(value, Exception)
    ]


@pytest.mark.parametrize("module_name", PUBLIC_API)
def test_listed_names_equal_module_exports(module_name):
    module = importlib.import_module(module_name)
    exports = PUBLIC_API[module_name]
    listed_names = [
        name for key in ("functions", "classes", "type_aliases", "reexports") for name in exports.get(key, [])
    ]
    assert sorted(listed_names) == sorted(list_exports(module))
    assert [name for name in listed_names if not hasattr(module, name)] == []
    for name in exports.get("reexports", []):
        assert getattr(module, name) is getattr(visionkit, name)


@pytest.mark.parametrize("module_name", PUBLIC_API)
def test_listed_members_exist(module_name):
    module = importlib.import_module(module_name)
    for class_name, members in PUBLIC_API[module_name].get("classes", {}).items():
        assert set(members) - list_members(getattr(module, class_name)) == set(), class_name


def test_top_level_functions_return_public_classes():
    for name in PUBLIC_API["visionkit"]["functions"]:
        return_type = inspect.signature(getattr(visionkit, name)).return_annotation
        if inspect.isclass(return_type) and return_type.__module__.startswith("visionkit."):
            assert any(return_type.__name__ in exports.get("classes", {}) for exports in PUBLIC_API.values())
