"""Tests for the leaderboard: its measurements, its storage and its console table."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import visionkit
from visionkit.errors import ModelError, TrainingError
from visionkit.images import Preprocessing
from visionkit.pipeline import execution, leaderboard
from visionkit.pipeline.job import TrainingJob
from visionkit.pipeline.run import Run
from visionkit.recipes.loader import read_recipe
from visionkit.tasks import MulticlassTask


def test_run_without_search_has_one_entry(trained_run):
    metrics = trained_run.metrics
    (entry,) = trained_run.leaderboard
    assert metrics["leaderboard"] == [vars(entry)]
    assert (entry.candidate, entry.selected, entry.loss) == (metrics["model"], True, None)
    assert (entry.score, entry.held_out) == (metrics["val"]["macro_f1"], metrics["data"]["val"])
    assert entry.seconds >= sum(row["seconds"] for row in trained_run.history) - 1e-3
    weights_mb = (trained_run.folder / "model.safetensors").stat().st_size / 1e6
    assert entry.size_mb == pytest.approx(weights_mb, abs=0.02)
    page = trained_run.report.read_text(encoding="utf-8").replace("<wbr>", "")
    assert f"{entry.candidate} (selected)" in page


@pytest.mark.parametrize(("mirror_average", "expected_ms"), [(False, 1000), (True, 2000)])
def test_latency_counts_forward_passes_without_side_effects(mirror_average, expected_ms, monkeypatch):
    forward_calls = []
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    model.register_forward_hook(lambda *_: forward_calls.append(torch.rand(1)))
    monkeypatch.setattr(leaderboard, "time", SimpleNamespace(perf_counter=lambda: len(forward_calls)))
    dataset = SimpleNamespace(classes=["a", "b"], task=MulticlassTask())
    recipe = read_recipe({"mirror_average": mirror_average})
    job = TrainingJob(recipe, dataset, model, Preprocessing(8), torch.device("cpu"))
    expected_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert leaderboard.measure_latency_ms(job) == expected_ms
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), expected_state, rtol=0, atol=0)
    assert model.training


def test_run_interrupted_after_search_keeps_leaderboard(photos, tmp_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    options = {"model": "mobilenet_v3", "image_size": 32, "settings": {"crossfit": True}, "resume": True}
    path = tmp_path / "leaderboard.json"
    path.write_text("user data")
    with pytest.raises(TrainingError, match=r"leaderboard\.json"):
        visionkit.train(photos, tmp_path, **options)
    path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(execution, "fit_model", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            visionkit.train(photos, tmp_path, **options)
    expected_entries = json.loads(path.read_text())
    assert expected_entries[0]["loss"] is not None
    path.write_text("{")
    with pytest.raises(ModelError, match=r"leaderboard\.json is corrupt"):
        visionkit.train(photos, tmp_path, **options)
    path.write_text(json.dumps(expected_entries))
    assert visionkit.train(photos, tmp_path, **options).metrics["leaderboard"] == expected_entries


def test_summary_aligns_leaderboard_columns(tmp_path):
    entries = [
        leaderboard.LeaderboardEntry("small", None, 0.52, 4.0, 9.0),
        leaderboard.LeaderboardEntry("a larger model", 0.958, 1200.0, 110.3, 105.2, True, 0.1117, 1876),
    ]
    run = Run(tmp_path, {"test": None, "val": {}, "leaderboard": [*map(vars, entries)]})
    assert run.summary().splitlines()[2:5] == [
        "  Candidate       Macro F1    Loss  Held out       Time   Latency       Size",
        "  small                n/a     n/a         0      0.5 s    4.0 ms    9.00 MB",
        "* a larger model     95.8%  0.1117     1,876  1,200.0 s  110.3 ms  105.20 MB",
    ]


def test_summary_wraps_long_candidate_names(tmp_path):
    name = " + ".join(["timm/a-long-model-name"] * 4)
    entry = leaderboard.LeaderboardEntry(name, None, 0.52, 4.0, 9.0)
    run = Run(tmp_path, {"test": None, "val": {}, "leaderboard": [vars(entry)]})
    lines = [line for line in run.summary().splitlines() if "timm/" in line]
    assert "".join(lines).count("timm/a-long-model-name") == 4
    assert max(map(len, lines)) <= 110
