import sys

from visionkit.utils.shell import format_shell_command


def test_shell_command_uses_platform_quoting(monkeypatch):
    arguments = ["train", r"C:\my photos", "R&D"]
    monkeypatch.setattr(sys, "platform", "linux")
    assert format_shell_command(arguments) == r"train 'C:\my photos' 'R&D'"
    monkeypatch.setattr(sys, "platform", "win32")
    assert format_shell_command(arguments) == r'train "C:\my photos" R^&D'
