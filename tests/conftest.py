import gc
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

import visionkit
from tests.browsers import browser, get_driver  # noqa: F401 (fixtures)
from visionkit.cli import main

# Test processes run in parallel, and OpenMP threads that busy-wait for a core slow all of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.set_threshold(20_000)  # the same threshold as the CLI
# Prevent network requests by experiment trackers, regardless of the developer's environment.
for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
    del os.environ[_name]
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")

import torch  # noqa: E402 (it reads `OMP_NUM_THREADS`)

from tests import speedups  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Select the detail of reports for a test and the fixtures that it sets up."""
    with speedups.enable_full_reports(item.nodeid.startswith(speedups.FULL_REPORT_PATHS)):
        return (yield)


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # otherwise initial weights depend on which tests ran earlier in this process
    if sys.platform == "win32" and item.get_closest_marker("links"):
        pytest.skip("creating symbolic links requires a privilege on Windows")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_and_trackers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISIONKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        # All tests share one MLflow database, because creating it takes a second.
        tracker_directory = tmp_path_factory.mktemp("trackers")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tracker_directory}/mlflow.db")
        for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tracker_directory))
        yield


@pytest.fixture(scope="session", autouse=True)
def _patch_slow_operations(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(speedups.TEMPLATE_CACHE_VARIABLE, str(tmp_path_factory.mktemp("templates")))
        speedups.patch_slow_operations(patch)
        yield


@pytest.fixture
def short_patch_training(monkeypatch):
    """Reduce the minimum step count of a patch head from 200 to 20, for tests that ignore its accuracy."""
    monkeypatch.setattr("visionkit.search.candidate._MIN_STEPS", 20)


@pytest.fixture
def full_transformer(monkeypatch):
    """Build DINOv2 with all 12 blocks. In other tests it has 3."""
    speedups.restore_transformer_depth(monkeypatch)


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("VISIONKIT_TEST_DATA"):
        pytest.skip("set VISIONKIT_TEST_DATA to the directory of real datasets")
    return Path(os.environ["VISIONKIT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def make_photos():
    """Return a function that writes class directories of distinct images, with one dominant color each."""

    def write_photos(directory, classes=("red", "green"), count_per_class=14, size=32, seed=0):
        rng = np.random.default_rng(seed)
        for class_index, class_name in enumerate(classes):
            (directory / class_name).mkdir(parents=True, exist_ok=True)
            for image_index in range(count_per_class):
                pixels = rng.integers(0, 140, (8, 8, 3), np.uint8)
                pixels[..., class_index % 3] += 110
                image = Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)
                image.save(directory / class_name / f"{image_index}.png")
        return directory

    return write_photos


@pytest.fixture(scope="session")
def make_multilabel_table():
    """Return a function that writes images with one label per bright channel and returns the CSV path."""

    def write_table(directory, count=60, seed=0, names=("red", "green", "blue"), size=16):
        rng = np.random.default_rng(seed)
        rows = ["path,labels"]
        directory.mkdir(parents=True, exist_ok=True)
        for image_index in range(count):
            label_mask = rng.random(3) < 0.4
            image = Image.fromarray((rng.integers(0, 130, (8, 8, 3)) + 110 * label_mask).astype(np.uint8))
            image.resize((size, size), Image.Resampling.BICUBIC).save(directory / f"{image_index}.png")
            labels = [name for name, is_present in zip(names, label_mask, strict=True) if name and is_present]
            rows.append(f"{image_index}.png," + "|".join(labels))
        (directory / "labels.csv").write_text("\n".join(rows))
        return directory / "labels.csv"

    return write_table


@pytest.fixture(scope="session")
def photos(make_photos, tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"), ("red", "green", "blue"), count_per_class=20)


@pytest.fixture(scope="session")
def trained_run(photos, tmp_path_factory):
    """A completed run on `photos`, shared by all tests. Copy it before modifying it."""
    with speedups.enable_full_reports(True):
        return visionkit.train(photos, tmp_path_factory.mktemp("runs") / "photos", epochs=8, batch_size=8)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Return a function that runs the CLI in-process and returns (exit status, stdout, stderr)."""

    def run_cli(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["visionkit", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        return (1, stdout, stderr + code) if isinstance(code, str) else (code or 0, stdout, stderr)

    return run_cli
