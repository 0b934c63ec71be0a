"""Interrupting CLI subprocesses with POSIX signals, and resuming their runs."""

import json
import random
import signal
import sys

import pytest

from tests.engine.subprocesses import TWO_STAGE_RECIPE, ChildProcess, run_cli
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import read_csv

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals and resource limits")

# Each value is (qualified function name, call count), in the order that successive resumed runs reach them.
INTERRUPTION_POINTS = {
    "caching pixels": ("ImageStore.decode_images.<locals>.decode_image", 30),
    "caching features": ("FeatureComputation._compute_batch_features", 2),
    "in the first epoch": ("TrainingLoop._train_step", 3),
    "saving the first weights": ("RunDirectory.write_model", 1),
    "between stages": ("build_training_loop", 2),
    "in a later epoch": ("TrainingLoop._train_step", 9),
    "saving the resume state": ("replace_atomically", 4),
    "calibrating": ("calibrate_model", 1),
    "writing the report": ("write_report", 1),
}


@pytest.fixture(scope="module")
def make_command(photos, tmp_path_factory):
    recipe_path = tmp_path_factory.mktemp("recipe") / "two_stage.toml"
    recipe_path.write_text(TWO_STAGE_RECIPE)

    def make_train_command(run_directory, data_directory=photos):
        return ["train", data_directory, "--out", run_directory, "--recipe", recipe_path, "--resume"]

    return make_train_command


def read_outputs(run_directory):
    outputs = {name: (run_directory / name).read_bytes() for name in ("model.safetensors", "predictions.csv")}
    outputs["temperature"] = json.loads((run_directory / "model.json").read_text())["temperature"]
    return outputs, [row | {"seconds": 0} for row in read_csv(run_directory / "history.csv")]


@pytest.fixture(scope="module")
def expected_outputs(make_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    status, output = ChildProcess(directory / "log", run_cli, make_command(directory / "run")).wait()
    assert status == 0, output
    return read_outputs(directory / "run")


@pytest.fixture
def run_subprocess(tmp_path):
    def run_function(*arguments, function=run_cli):
        return ChildProcess(tmp_path / "log", function, *arguments, VISIONKIT_CACHE=tmp_path / "cache").wait()

    return run_function


@pytest.mark.parametrize("signal_names", [["SIGKILL"], ["SIGINT", "SIGTERM"]], ids=["forced", "graceful"])
def test_resume_after_each_interruption_point_is_byte_identical(
    make_command, run_subprocess, expected_outputs, tmp_path, signal_names
):
    command = make_command(tmp_path / "run")
    for index, (phase, (function_name, call_count)) in enumerate(INTERRUPTION_POINTS.items()):
        signal_number = signal.Signals[signal_names[index % len(signal_names)]]
        status, output = run_subprocess(command, signal_number, function_name, call_count)
        expected_status = -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
        assert status == expected_status, (phase, output)
        assert "Traceback" not in output
        if signal_number != signal.SIGKILL:
            assert output.endswith("Interrupted. Add --resume to the same command to continue.\n")
    assert run_subprocess(command)[0] == 0
    assert read_outputs(tmp_path / "run") == expected_outputs
    assert not list(tmp_path.rglob("*.partial"))


def test_resume_after_random_kills_is_byte_identical(
    make_command, run_subprocess, expected_outputs, tmp_path
):
    rng = random.Random(0)
    command = make_command(tmp_path / "run")
    statuses = [run_subprocess(command, signal.SIGKILL, "", rng.randint(3000, 9000))[0] for _ in range(4)]
    assert statuses.count(-signal.SIGKILL) >= 3
    assert run_subprocess(command)[0] == 0
    assert read_outputs(tmp_path / "run") == expected_outputs


def run_cli_with_file_size_limit(arguments):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    run_cli(arguments)


def test_failed_write_preserves_last_checkpoint(make_command, run_subprocess, expected_outputs, tmp_path):
    run_directory = tmp_path / "run"
    command = make_command(run_directory)
    run_subprocess(command, signal.SIGKILL, "TrainingLoop._train_step", 9)
    checkpoint_bytes = (run_directory / "resume.pt").read_bytes()
    status, output = run_subprocess(command, function=run_cli_with_file_size_limit)
    assert status == 1
    assert "Error: Cannot save" in output
    assert "Traceback" not in output
    assert (run_directory / "resume.pt").read_bytes() == checkpoint_bytes
    assert run_subprocess(command)[0] == 0
    assert read_outputs(run_directory) == expected_outputs


def test_resume_rejects_changed_data_or_settings(make_command, run_subprocess, cli, make_photos, tmp_path):
    run_directory = tmp_path / "run"
    command = make_command(run_directory)
    run_subprocess(command, signal.SIGKILL, "TrainingLoop._train_step", 9)
    original_files = {path: path.read_bytes() for path in run_directory.glob("[!.]*")}
    changed_data = make_photos(tmp_path / "changed", ("red", "green", "blue"), count_per_class=20, seed=1)
    for arguments, expected_message in (
        ([*command, "--batch-size", 4], "batch_size was 8, and is now 4"),
        (make_command(run_directory, changed_data), "the data (images, labels or split) has changed"),
        (command[:-1], "already contains a run"),
    ):
        status, _, stderr = cli(*arguments)
        assert status == 1
        assert expected_message in stderr
    assert {path: path.read_bytes() for path in run_directory.glob("[!.]*")} == original_files


def test_concurrent_runs_share_cache_but_not_run_directory(
    make_command, run_subprocess, expected_outputs, tmp_path
):
    with RunDirectory(tmp_path / "a").acquire_lock():
        status, output = run_subprocess(make_command(tmp_path / "a"))
    assert status == 1
    assert "Another run is writing" in output

    cache_directory = tmp_path / "cache"
    processes = [
        ChildProcess(
            tmp_path / f"{name}.log", run_cli, make_command(tmp_path / name), VISIONKIT_CACHE=cache_directory
        )
        for name in "ab"
    ]
    assert [process.wait()[0] for process in processes] == [0, 0]
    assert read_outputs(tmp_path / "a") == read_outputs(tmp_path / "b") == expected_outputs
