"""Tests of the regression task: its labels, splits, intervals, Engine inputs and run files."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from visionkit.datasets import open_data
from visionkit.datasets.splitting import assign_splits
from visionkit.errors import DataError, OptionError
from visionkit.evaluation.blending import fit_regression_blend
from visionkit.evaluation.regression_metrics import compute_conformal_margin
from visionkit.tasks import Calibration, RegressionTask
from visionkit.utils.csv_files import read_csv, write_csv
from visionkit.workflows.predict import predict_files

rng = np.random.default_rng(0)


@pytest.fixture
def write_table(photos, tmp_path):
    def write_cells(cells):
        write_csv(
            tmp_path / "table.csv", ["path", "mass"], zip(sorted(photos.rglob("*.png")), cells, strict=False)
        )
        return tmp_path / "table.csv"

    return write_cells


def test_table_cells_are_parsed_as_numbers(write_table):
    dataset = open_data(write_table(["1,5", "-1", "NA", "", "2e3"]), label="mass", task="regression")
    assert dataset.classes == ["mass"]
    assert dataset.labels.tolist() == [1.5, -1, 2000]


@pytest.mark.parametrize("cell", [">89", "1,200", "inf", "20_29"])
def test_text_in_numeric_column_is_located(write_table, cell):
    with pytest.raises(DataError, match=f"line 3.*'mass'; got {cell!r}"):
        open_data(write_table(["1", cell]), label="mass", task="regression")


def test_splits_are_stratified_without_dividing_few_groups():
    values = np.arange(1000.0)
    splits = assign_splits(values, np.arange(1000), [0.8, 0.2], 0)
    assert np.bincount(np.flatnonzero(splits) // 100).tolist() == [20] * 10
    assert assign_splits(values, np.arange(1000) // 100, [0.8, 0.2], 0).sum() == 200


def test_conformal_margin_has_target_coverage():
    errors = rng.standard_t(2, (2000, 20))
    margins = [compute_conformal_margin(row[1:], np.zeros(19)) for row in errors]
    assert np.mean(np.abs(errors[:, 0]) <= margins) == pytest.approx(0.9, abs=0.02)
    assert compute_conformal_margin(np.ones(8), np.zeros(8)) is None


def test_blend_ignores_noise_and_outliers():
    targets = rng.normal(size=500)
    factors, _ = fit_regression_blend(
        np.stack([targets / 2, rng.normal(size=500)]), np.append(targets[:-1], 1e4)
    )
    assert factors.ravel() == pytest.approx([2, 0], abs=0.05)


def test_model_without_margin_has_no_interval():
    task = RegressionTask(mean=10, scale=2)
    outputs, predicted = task.predict(np.array([[0.0], [1.0]]), Calibration(["mass"]))
    scores = task.compute_scores(np.array([11.0, 12.0]), outputs, ["mass"], predicted=predicted, groups=None)
    assert (scores.mean_absolute_error, scores.r2, scores.coverage) == (0.5, -1, None)
    assert task.scores_type.from_dict(json.loads(json.dumps(scores.to_dict(), allow_nan=False))) == scores


@pytest.mark.parametrize("uses_loader", [False, True])
def test_engine_fits_fractional_targets(uses_loader):
    inputs = torch.linspace(-1, 1, 16)[:, None]
    data = (inputs, 0.5 * inputs[:, 0] - 0.25)
    engine = visionkit.Engine(
        torch.nn.Linear(1, 1), optimizer="sgd", lr=0.2, task="regression", progress=False
    )
    data = DataLoader(TensorDataset(*data), batch_size=8) if uses_loader else data
    engine.train(data, epochs=40, val=data)
    assert engine.predict(inputs[:1]).item() == pytest.approx(-0.75, abs=0.1)


def test_engine_rejects_classification_loss():
    engine = visionkit.Engine(torch.nn.Linear(1, 1), "cross_entropy", task="regression")
    with pytest.raises(OptionError, match="'huber'; got CrossEntropy"):
        engine.train((torch.zeros(4, 1), torch.arange(4.0)))


def test_run_predicts_in_label_units_and_rejects_class_commands(write_table, photos, tmp_path):
    # `photos` has 20 blue, 20 green and 20 red images.
    table = write_table(np.repeat([-3000, -2000, -1000], 20) + rng.normal(0, 30, 60).round(1))
    settings = {"crossfit": True, "split.duplicates": "exact"}
    run = visionkit.train(table, tmp_path / "run", label="mass", model="compact_convnet", settings=settings)
    scores = run.metrics["test"]
    assert scores["mean_absolute_error"] < scores["baseline"]["mean_absolute_error"] / 2
    assert "90% prediction intervals" in run.report.read_text(encoding="utf-8")
    assert visionkit.compare(run, run).entries[0].scores["r2"] == pytest.approx(scores["r2"])

    row = read_csv(run.folder / "predictions.csv")[0]
    predictor = visionkit.load(run)
    for _ in range(2):  # the second call must recognize its own table
        [prediction] = predict_files(predictor, [row["path"]], csv_path=tmp_path / "output.csv")
    fields = prediction.to_dict()
    expected = [float(row[column]) for column in ("predicted", "interval_low", "interval_high")]
    assert [fields["value"], *fields["interval"]] == pytest.approx(expected, abs=1)
    with pytest.raises(OptionError, match="--sort requires a classifier"):
        next(predict_files(predictor, [photos], sort_path=tmp_path / "sorted"))
    with pytest.raises(OptionError, match="`update` requires a classifier"):
        visionkit.update(run, table, tmp_path / "updated")
