"""Tests for `time_limit`. They use fixed cost estimates and a mock clock, never the elapsed time."""

import re
import time
from types import SimpleNamespace

import pytest

import visionkit
from visionkit.errors import OptionError
from visionkit.pipeline import execution, stages
from visionkit.recipes.loader import read_recipe
from visionkit.search.cost import CostModel
from visionkit.utils.time_limit import TimeLimit, format_duration, parse_duration

OPTIONS = {"model": "simple_convnet", "batch_size": 8}


@pytest.fixture
def fix_estimates(monkeypatch):
    """Return a function that sets the estimated seconds. No time elapses for the scheduler."""
    monkeypatch.setattr(TimeLimit, "elapsed_seconds", 0)

    def set_estimates(*, epoch=1, crossfit=1):
        monkeypatch.setattr(CostModel, "_measure_seconds", lambda *_: 1e-3)
        monkeypatch.setattr(CostModel, "estimate_epoch", lambda *_: epoch)
        monkeypatch.setattr(CostModel, "estimate_crossfit", lambda *_: crossfit)

    set_estimates()
    return set_estimates


def read_weights(run):
    return (run.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("value", "expected"), [(90, 90), ("90", 90), ("1.5m", 90), ("1h30m", 5400), (" 2 Minutes 5s", 125)]
)
def test_duration_is_parsed_and_formatted(value, expected):
    assert parse_duration(value) == expected
    assert expected <= parse_duration(format_duration(expected)) < expected + 60


@pytest.mark.parametrize("value", [0, -5, "", "0m", "5x", "1h30", "nan", "inf", True])
def test_invalid_duration_is_rejected(value):
    with pytest.raises(OptionError, match=f"`time_limit` must be .* got {value!r}"):
        parse_duration(value)


def test_insufficient_limit_reports_minimum_that_skips_candidates(search_photos, tmp_path, fix_estimates):
    fix_estimates(crossfit=1000)
    with pytest.raises(OptionError, match="must be at least") as error_info:
        visionkit.train(search_photos, tmp_path / "run", time_limit=1)
    assert not (tmp_path / "run").exists()
    [minimum] = re.findall(r"at least (\w+)", str(error_info.value))
    options = {"candidates": "mobilenet_probe,shallow_probe", "image_size": 32}
    run = visionkit.train(search_photos, tmp_path / "run", time_limit=minimum, **options)
    assert [entry.candidate for entry in run.leaderboard] == ["MobileNetV3"]
    assert "does not fit in the time limit" in " ".join(read_recipe(run.folder / "recipe.toml").reasons)


def test_limit_reduces_planned_epochs_but_not_specified_epochs(photos, tmp_path, fix_estimates):
    fix_estimates(epoch=400)
    assert len(visionkit.train(photos, tmp_path / "planned", time_limit=1000, **OPTIONS).history) == 2
    run = visionkit.train(photos, tmp_path / "specified", time_limit=1000, epochs=3, **OPTIONS)
    assert len(run.history) == 3


@pytest.mark.usefixtures("fix_estimates")
def test_deadline_is_recorded_so_that_replay_and_resume_are_exact(photos, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    times = iter([0] * 7)  # the deadline is reached at step 8, in the second epoch
    with monkeypatch.context() as patch:
        patch.setattr(stages, "time", SimpleNamespace(monotonic=lambda: next(times, time.monotonic() + 1e9)))
        patch.setattr(execution, "_record_step_limit", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            visionkit.train(photos, tmp_path / "run", time_limit="1h", epochs=4, **OPTIONS)
    run = visionkit.train(photos, tmp_path / "run", resume=True)
    recipe = read_recipe(run.folder / "recipe.toml")
    assert (recipe.stages[-1].max_steps, len(run.history)) == (8, 2)
    expected_weights = read_weights(run)
    replayed_run = visionkit.train(photos, tmp_path / "replay", recipe=run.folder / "recipe.toml")
    assert read_weights(replayed_run) == expected_weights
    assert read_weights(visionkit.train(photos, run.folder, resume=True)) == expected_weights
    assert read_recipe(run.folder / "recipe.toml") == recipe
