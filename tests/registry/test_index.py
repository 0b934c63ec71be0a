"""Check that built_ins.toml is consistent with the `@register` decorators."""

import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import visionkit
from visionkit.registry import KINDS, get_registry

PACKAGE_DIRECTORY = Path(visionkit.__file__).parent
INDEX = tomllib.loads((PACKAGE_DIRECTORY / "registry" / "built_ins.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in INDEX for name in INDEX[kind]])
def test_index_entry_matches_factory_module_and_docstring(kind, name):
    factory = get_registry(kind).get_factory(name)
    factory = factory.func if name.endswith("/") else factory
    expected = {"module": factory.__module__, "description": inspect.getdoc(factory).splitlines()[0]}
    assert INDEX[kind][name] == expected


def test_index_lists_all_registered_factories():
    registrations = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(r"\bregister\(", source):
            module = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
            importlib.import_module(module.removesuffix(".__init__"))
            registrations += re.findall(r'^@register\("(\w+)", "(.+)"\)', source, re.MULTILINE)

    assert registrations
    assert [(kind, name) for kind, name in registrations if name not in INDEX.get(kind, {})] == []
    # A factory that is registered by a call and missing from the index has a module path as its `provider`.
    unindexed_entries = [
        entry
        for kind in KINDS
        for entry in get_registry(kind).list_entries()
        if entry.provider.startswith("visionkit.")
    ]
    assert unindexed_entries == []
