"""Test a plugin task in training, prediction, evaluation and export."""

import json
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

import visionkit
from tests.engine.helpers import make_engine, make_network, make_tensors
from visionkit.datasets import open_data
from visionkit.errors import ModelError, OptionError, PluginError
from visionkit.model_card import ModelCard
from visionkit.tasks import MultilabelTask, create_task

ENTRY_POINTS = """
[visionkit.tasks]
quantile = ordinal_kit:OrdinalTask
[visionkit.losses]
earth_movers = ordinal_kit:create_loss
"""
LEAD_TEMPLATE = "Within one grade: {{ scores.adjacent_accuracy | percent }}."


@pytest.fixture
def plugin(install_plugin, site_packages):
    (site_packages / "templates").mkdir()
    (site_packages / "templates" / "lead.html").write_text(LEAD_TEMPLATE)
    return install_plugin(
        "ordinal-kit", ENTRY_POINTS, Path(__file__).with_name("ordinal_plugin.py").read_text()
    )


def test_plugin_task_trains_predicts_evaluates_and_exports(plugin, cli, photos, make_photos, tmp_path):
    run_directory = tmp_path / "run"
    exit_code, stdout, stderr = cli(
        "train", photos, "--task", "quantile", "--epochs", 2, "--out", run_directory
    )
    assert exit_code == 0, stderr
    assert "adjacent accuracy" in stdout
    assert tomllib.loads((run_directory / "recipe.toml").read_text())["loss"]["name"] == "earth_movers"
    stored_task = json.loads((run_directory / "model.json").read_text())["task"]
    assert stored_task == {"name": "quantile", "quantile": 1e-6}
    assert "val_adjacent_accuracy" in (run_directory / "history.csv").read_text()
    report = (run_directory / "report.html").read_text(encoding="utf-8")
    assert "Within one grade" in report
    assert "Adjacent accuracy" in report

    visionkit.export(run_directory, tmp_path / "model.onnx")
    for model in (run_directory, tmp_path / "model.onnx"):
        predictor = visionkit.load(model)
        predictions = predictor.predict(photos)
        assert {prediction.label for prediction in predictions} == {predictor.classes[0]}
        assert any(
            prediction.confidence < max(prediction.probabilities.values()) for prediction in predictions
        )

    new_dataset = make_photos(tmp_path / "new", ("red", "green", "blue"), count_per_class=4, seed=1)
    evaluation = visionkit.evaluate(run_directory, new_dataset, out=tmp_path / "evaluation")
    assert evaluation.metrics["task"] == "quantile"
    assert evaluation.metrics["test"]["adjacent_accuracy"] == pytest.approx(2 / 3)
    assert "adjacent accuracy" in evaluation.summary()
    assert "adjacent accuracy" in str(visionkit.compare(evaluation, evaluation))
    figures = visionkit.figures(evaluation)
    assert "Adjacent accuracy" in next(path for path in figures if path.name == "summary.csv").read_text()


def test_plugin_task_is_cross_validated(plugin, photos, tmp_path):
    run = visionkit.train(photos, tmp_path / "run", task="quantile", epochs=1, folds=2)
    assert "adjacent_accuracy" in run.metrics["cross_validation"]["mean"]
    assert "folds: adjacent accuracy" in run.summary()


def test_engine_uses_plugin_loss_and_metric(plugin):
    engine = make_engine(make_network(), task="quantile")
    history = engine.train(make_tensors(16), 1, val=make_tensors(9))
    assert engine.loss.__name__ == "compute_squared_earth_movers_distance"
    assert history[-1]["val_adjacent_accuracy"] == engine.test(make_tensors(9)).metrics["adjacent_accuracy"]


def test_model_card_rejects_unregistered_task(plugin):
    stored = ModelCard(["low", "high"], None, task=create_task("quantile")).to_json()
    shutil.rmtree(plugin)
    with pytest.raises(ModelError, match="needs the task 'quantile'"):
        ModelCard.from_json(stored, "model.json")


def test_unknown_task_error_lists_registered_tasks(plugin, photos):
    with pytest.raises(OptionError, match=r"'multi', .*'quantile', .*'single'; got 'ordnal'"):
        open_data(photos, task="ordnal")


def test_create_task_rejects_mismatched_name():
    visionkit.register("task", "tags")(MultilabelTask)
    with pytest.raises(PluginError, match="with that `name`"):
        create_task("tags")


def test_create_task_rejects_undeclared_field():
    @visionkit.register("task", "tags")
    @dataclass(frozen=True)
    class TagTask(MultilabelTask):
        name = "tags"
        max_count: int = 3

    with pytest.raises(PluginError, match="declare_stored_keys"):
        create_task("tags")
