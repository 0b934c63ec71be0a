import os
import shutil
import sys

import pytest
from torch import nn

from visionkit import build, names, register
from visionkit.errors import DuplicateNameError, PluginError, VisionkitWarning
from visionkit.losses import Focal

LOSS_SOURCE = """
from torch import nn

def create_loss():
    return nn.CrossEntropyLoss()
"""


def format_registering_source(name):
    return f"{LOSS_SOURCE}\nimport visionkit\nvisionkit.register('loss', {name!r})(create_loss)\n"


def format_entry_points(**modules):
    """Return entry points that map each loss name to `create_loss` in its module."""
    lines = [f"{name} = {module}:create_loss" for name, module in modules.items()]
    return "\n".join(["[visionkit.losses]", *lines])


def list_loss_entries(cli, name):
    exit_code, stdout, _ = cli("list", "losses")
    assert exit_code == 0
    return sorted(" ".join(line.split()[1:]) for line in stdout.splitlines() if line.split()[0] == name)


def test_plugins_are_imported_lazily(install_plugin, cli):
    install_plugin("first-kit", format_entry_points(first="first_kit"), LOSS_SOURCE)
    install_plugin("second-kit", format_entry_points(second="second_kit"), LOSS_SOURCE)

    assert list_loss_entries(cli, "first") == ["first-kit"]
    assert "first_kit" not in sys.modules
    assert build("loss", "first").spec.provider == "first-kit"
    assert "second_kit" not in sys.modules


def test_plugin_installed_at_runtime_is_discovered(install_plugin, site_packages):
    os.utime(site_packages, (0, 0))
    assert "late" not in names("loss")
    install_plugin("late-kit", format_entry_points(late="late_kit"), LOSS_SOURCE)
    assert "late" in names("loss")


@pytest.mark.parametrize("is_preimported", [False, True])
def test_decorator_and_entry_point_can_register_same_factory(install_plugin, cli, is_preimported):
    install_plugin("both-kit", format_entry_points(both="both_kit"), format_registering_source("both"))
    if is_preimported:
        __import__("both_kit")
    assert build("loss", "both").spec.provider == "both-kit"
    assert list_loss_entries(cli, "both") == ["both-kit"]


def test_register_rejects_name_provided_by_plugin(install_plugin):
    install_plugin("vendor-kit", format_entry_points(vendor="vendor_kit"), LOSS_SOURCE)
    with pytest.raises(DuplicateNameError, match=r"Cannot register .*L1Loss: .*registered by vendor-kit"):
        register("loss", "vendor")(nn.L1Loss)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import missing_library", "ModuleNotFoundError: .*missing_library"),
        ("def create_loss(:", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("", "AttributeError: .*create_loss"),
        ("create_loss = 3", "TypeError: 3 is not a callable"),
    ],
)
def test_plugin_load_failure_is_isolated(install_plugin, cli, source, cause):
    install_plugin("broken-kit", format_entry_points(broken="broken_kit"), source)
    install_plugin("valid-kit", format_entry_points(valid="valid_kit"), LOSS_SOURCE)

    with pytest.raises(PluginError, match=rf"plugin broken-kit failed to load \({cause}"):
        build("loss", "broken")
    assert list_loss_entries(cli, "broken") == ["broken-kit"]
    assert isinstance(build("loss", "valid"), nn.CrossEntropyLoss)
    assert isinstance(build("loss", "focal"), Focal)


def test_cli_reports_plugin_load_failure_in_one_line(install_plugin, cli, photos, tmp_path):
    install_plugin("broken-kit", format_entry_points(broken="broken_kit"), "1 / 0")
    exit_code, _, stderr = cli("train", photos, "--out", tmp_path / "run", "--loss", "broken")
    assert exit_code == 1
    _device_line, error_line = stderr.splitlines()
    assert "broken-kit failed to load (ZeroDivisionError" in error_line


def test_plugin_name_conflict_disables_only_conflicting_name(install_plugin, cli):
    for name in ("one", "two"):
        module = f"{name}_kit"
        entry_points = format_entry_points(shared=module, **{name: module})
        install_plugin(f"{name}-kit", entry_points, format_registering_source("shared"))

    assert [build("loss", name).spec.provider for name in ("one", "two")] == ["one-kit", "two-kit"]
    with pytest.raises(DuplicateNameError, match="defined by one-kit and two-kit"):
        build("loss", "shared")
    assert list_loss_entries(cli, "shared") == [
        f"{name}-kit Unusable: multiple plugins have this name." for name in ("one", "two")
    ]


def test_plugin_does_not_override_built_in(install_plugin, cli):
    entry_points = format_entry_points(focal="shadow_kit", other="shadow_kit")
    install_plugin("shadow-kit", entry_points, format_registering_source("focal"))

    assert build("loss", "other").spec.provider == "shadow-kit"
    with pytest.warns(
        VisionkitWarning, match="built-in loss 'focal' and ignoring plugin shadow-kit"
    ) as records:
        losses = [build("loss", "focal") for _ in range(2)]
    assert len(records) == 1
    assert all(isinstance(loss, Focal) and loss.spec.provider == "visionkit" for loss in losses)
    assert "shadow-kit Ignored: a built-in has this name." in list_loss_entries(cli, "focal")


@pytest.mark.parametrize(
    "content", [b"[visionkit.losses]\nno equals sign\n", b"[visionkit.losses]\n\xff\xfe"]
)
def test_discovery_skips_malformed_entry_points_file(install_plugin, content):
    (install_plugin("corrupt-kit", "") / "entry_points.txt").write_bytes(content)
    install_plugin("unrelated", "[console_scripts]\nno equals sign")
    install_plugin("valid-kit", format_entry_points(valid="valid_kit"), LOSS_SOURCE)

    with pytest.warns(VisionkitWarning, match="corrupt-kit: its entry_points.txt is malformed") as records:
        assert build("loss", "valid").spec.provider == "valid-kit"
    assert len({str(record.message) for record in records}) == 1  # writing bytecode causes a second scan


def test_discovery_tolerates_missing_metadata(install_plugin):
    (install_plugin("partial-kit", format_entry_points(partial="partial_kit")) / "METADATA").unlink()
    install_plugin("valid-kit", format_entry_points(valid="valid_kit"), LOSS_SOURCE)
    assert build("loss", "valid").spec.provider == "valid-kit"


def test_distribution_on_two_path_entries_does_not_conflict(install_plugin, tmp_path, monkeypatch):
    dist_info = install_plugin("twice-kit", format_entry_points(twice="twice_kit"), LOSS_SOURCE)
    shutil.copytree(dist_info, tmp_path / "second_site" / dist_info.name)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "second_site")])
    assert build("loss", "twice").spec.provider == "twice-kit"
