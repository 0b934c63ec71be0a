import sys
import textwrap

import pytest

from visionkit.registry import KINDS, get_registry


@pytest.fixture(autouse=True)
def _reset_registries(monkeypatch):
    for kind in KINDS:
        monkeypatch.setattr(get_registry(kind), "_user_factories", {})
        monkeypatch.setattr(get_registry(kind), "_warned_plugin_keys", set())


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    directory = tmp_path / "site"
    directory.mkdir()
    monkeypatch.syspath_prepend(directory)
    yield directory
    for module_path in directory.glob("*.py"):
        sys.modules.pop(module_path.stem, None)


@pytest.fixture
def install_plugin(site_packages):
    """Return a function that installs a single-module distribution and returns its dist-info directory."""

    def write_distribution(name, entry_points, source=""):
        module_name = name.replace("-", "_")
        dist_info = site_packages / f"{module_name}-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(textwrap.dedent(entry_points))
        (site_packages / f"{module_name}.py").write_text(textwrap.dedent(source))
        return dist_info

    return write_distribution
