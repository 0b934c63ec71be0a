"""Tests for mutually exclusive labels in training, prediction and export."""

import numpy as np
import pytest
import torch

import visionkit
from visionkit.datasets import ImageDataset
from visionkit.utils.csv_files import read_csv


def make_dataset(image_count, seed):
    """Return noise images, on which thresholds alone would predict "normal" together with a disease."""
    rng = np.random.default_rng(seed)
    diseases = rng.random((image_count, 2)) < 0.45
    labels = np.column_stack([~diseases.any(axis=1), diseases]).astype(np.int8)
    images = rng.integers(0, 256, (image_count, 8, 8, 3), np.uint8)
    return ImageDataset(images, labels, classes=["normal", "cataract", "glaucoma"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return visionkit.train(make_dataset(200, 0), tmp_path_factory.mktemp("runs") / "run", epochs=1)


def test_run_and_export_never_predict_exclusive_labels_together(run, tmp_path):
    assert run.metrics["exclusive_labels"] == [["normal", "cataract"], ["normal", "glaucoma"]]
    assert "never predicted together" in run.report.read_text(encoding="utf-8")
    predicted = [row["predicted"].split("|") for row in read_csv(run.folder / "predictions.csv")]
    thresholds = run.metrics["test"]["thresholds"]
    for model in (run.folder, visionkit.export(run, tmp_path / "model.onnx").path):
        predictions = visionkit.load(model).predict(make_dataset(60, 1).store.images)
        assert any(all(p.probabilities[name] >= thresholds[name] for name in thresholds) for p in predictions)
        predicted += [prediction.labels for prediction in predictions]
    assert all(labels == ["normal"] for labels in predicted if "normal" in labels)
    assert ["cataract", "glaucoma"] in predicted


def test_update_drops_exclusive_pair_contradicted_by_new_examples(run, tmp_path):
    examples = ImageDataset(make_dataset(3, 2).store.images, [["normal", "glaucoma"]] * 3)
    updated = visionkit.update(run, examples, tmp_path / "run", epochs=1, old_data=make_dataset(200, 0))
    assert updated.metrics["exclusive_labels"] == [["normal", "cataract"]]


@pytest.mark.parametrize("use_loader", [False, True])
def test_engine_respects_exclusive_labels(use_loader):
    data = (torch.zeros(100, 1), torch.from_numpy(make_dataset(100, 0).labels).float())
    if use_loader:
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 50)
    model = torch.nn.Linear(1, 3)
    model.bias.data = torch.tensor([1.0, 2.0, 3.0])
    engine = visionkit.Engine(model)
    engine.train(data, epochs=1)
    assert engine.test(data).predictions.tolist() == [[False, True, True]] * 100
