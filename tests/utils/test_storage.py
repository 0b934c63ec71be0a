import signal
import subprocess
import sys

import pytest

from visionkit.utils.output_files import OutputFile
from visionkit.utils.storage import replace_atomically

KILLED_WRITE_SCRIPT = """
import os, sys
from visionkit.utils.output_files import OutputFile
os.fsync = lambda _: os.kill(os.getpid(), int(sys.argv[2]))
OutputFile(sys.argv[1], "export", bool).write_bytes(b"new")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_killed_write_leaves_only_original_file(tmp_path, signal_name):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    signal_number = int(getattr(signal, signal_name))
    process = subprocess.run(
        [sys.executable, "-c", KILLED_WRITE_SCRIPT, path, str(signal_number)], check=False
    )
    assert process.returncode == -signal_number
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"model.onnx": b"old"}


def test_write_removes_only_stale_temporary_files(tmp_path):
    (stale_path := tmp_path / ".model.onnx.0123abcd.partial").touch()
    with replace_atomically(tmp_path / "model.onnx") as active_path, active_path.open("wb"):
        OutputFile(tmp_path / "model.onnx", "export", bool).write_bytes(b"new")
        assert active_path.exists()
    OutputFile(tmp_path / "model.onnx", "export", bool).write_bytes(b"new")
    assert not stale_path.exists()


def test_temporary_file_is_not_locked(tmp_path):
    """Guard against file locks: on SMB, they make writes through other file descriptors fail."""
    fcntl = pytest.importorskip("fcntl")
    with replace_atomically(tmp_path / "model.onnx") as temporary_path, temporary_path.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
