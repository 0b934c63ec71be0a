import json
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import visionkit

pytest.importorskip("torch_pruning")


def count_flops(run):
    with FlopCounterMode(display=False) as counter:
        visionkit.load(run).backend.model(torch.zeros(1, 3, 32, 32))
    return counter.get_total_flops()


def test_pruned_run_meets_target_and_supports_export_and_update(
    cli, trained_run, photos, make_photos, tmp_path, monkeypatch
):
    output_directory = tmp_path / "pruned"
    status, stdout, _ = cli("prune", trained_run.folder, "--out", output_directory, "--keep", 0.4)
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert status == 0
    assert 0.3 < count_flops(output_directory) / count_flops(trained_run) <= 0.4
    assert metrics["prune"]["operations"] == {
        "before": count_flops(trained_run) / 2,
        "after": count_flops(output_directory) / 2,
    }
    assert "100.0% before, 100.0% after" in stdout
    assert (output_directory / "split.csv").read_text() == (trained_run.folder / "split.csv").read_text()

    monkeypatch.setitem(sys.modules, "torch_pruning", None)
    visionkit.export(output_directory, tmp_path / "pruned.onnx")
    expected, actual = (
        visionkit.load(model).predict(photos / "red" / "0.png")[0]
        for model in (output_directory, tmp_path / "pruned.onnx")
    )
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    new_data = make_photos(tmp_path / "new", ["pink"], count_per_class=1, seed=1)
    settings = {"stages.0.passes": 1, "stages.1.passes": 1}
    updated = visionkit.update(output_directory, new_data, tmp_path / "updated", epochs=2, settings=settings)
    assert visionkit.load(updated).classes == ["blue", "green", "red", "pink"]
    assert count_flops(updated) == pytest.approx(count_flops(output_directory), rel=0.01)


def test_prune_fine_tunes_frozen_backbone(photos, tmp_path):
    recipe = {
        "model": {"name": "compact_convnet", "width": 8, "freeze": True, "head": "standardized"},
        "epochs": 1,
        "batch_size": 128,
    }
    frozen = visionkit.train(photos, tmp_path / "frozen", recipe=recipe)
    pruned = visionkit.prune(frozen, tmp_path / "pruned", epochs=1, settings={"stages.0.passes": 1})
    assert count_flops(pruned) <= count_flops(frozen) / 2
    assert visionkit.load(pruned).backend.model.backbone[0][2].num_batches_tracked > 0
    # With the batch_size of 128 used for cached features, backbone training would need gigabytes of memory.
    assert "batch_size = 16\n" in (pruned.folder / "recipe.toml").read_text()


@pytest.mark.parametrize(
    ("keep_fraction", "message"), [(1.5, "must be in (0, 1)"), (0.001, "cannot reduce this model")]
)
def test_prune_rejects_invalid_or_unreachable_target(cli, trained_run, tmp_path, keep_fraction, message):
    status, _, stderr = cli("prune", trained_run.folder, "--out", tmp_path / "run", "--keep", keep_fraction)
    assert (status, message in stderr, (tmp_path / "run").exists()) == (1, True, False)


def test_prune_reports_missing_extra(cli, trained_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_pruning", None)
    assert "'prune' extra" in cli("prune", trained_run.folder, "--out", tmp_path / "run")[2]
