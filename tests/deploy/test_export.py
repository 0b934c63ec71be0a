import dataclasses
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import visionkit
from visionkit.datasets.index_builder import build_image_index
from visionkit.deploy import Candidate, export_check
from visionkit.engine import Checkpoint
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.images import Preprocessing, prepare
from visionkit.model_card import ModelCard, OperatingThreshold
from visionkit.provenance.export_samples import _read_holdout_logits, find_samples
from visionkit.registry import get_registry
from visionkit.runs import RunDirectory
from visionkit.tasks import MulticlassTask, MultilabelTask
from visionkit.utils.csv_files import read_csv


@pytest.fixture
def stub_exporter(monkeypatch):
    """Register an exporter that runs the PyTorch module, with one candidate per entry of `logit_signs`."""

    class StubExporter:
        suffix = ".json"
        precisions = ("int8", "fp32")
        logit_signs = (1,)
        module = None

        def convert(self, source, precision):
            StubExporter.module = source.module
            return (
                Candidate(str(sign).encode(), f"Attempt {attempt}.")
                for attempt, sign in enumerate(self.logit_signs, 1)
            )

        def pack(self, model, model_card_json):
            return model + b" " + model_card_json.encode()

        def unpack(self, content):
            sign, model_card_json = content.decode().split(" ", 1)
            logit_scale = int(sign)

            def run_inference(batch):
                logits, features = StubExporter.module(torch.tensor(batch))
                return logit_scale * logits.numpy(), features.numpy()

            return model_card_json, run_inference

    monkeypatch.setitem(get_registry("exporter")._user_factories, "plugin", StubExporter)
    return StubExporter


@pytest.fixture
def run_without_images(trained_run, photos, tmp_path):
    """Return the directory of a copy of `trained_run` whose split.csv lists nonexistent paths."""
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    split_path = run_directory / "split.csv"
    split_path.write_text(split_path.read_text().replace(str(photos), "/gone/photos"))
    (run_directory / "metrics.json").unlink()
    return run_directory


def read_model_card(run_directory):
    return RunDirectory(run_directory).read_model_card()


def find_export_samples(run_directory, model_card, data, root):
    return find_samples(RunDirectory(run_directory), model_card, data, root)[1]


def read_split_pixels(run_directory, split):
    rows = read_csv(run_directory / "split.csv")
    preprocessing = read_model_card(run_directory).preprocessing
    return {prepare(row["path"], preprocessing).tobytes() for row in rows if row["split"] == split}


def serialize_images(images):
    return {image.tobytes() for image in images}


def test_export_is_self_contained_and_omits_local_paths(trained_run, onnx_export):
    assert list(onnx_export.path.parent.iterdir()) == [onnx_export.path]
    assert visionkit.load(onnx_export).card == dataclasses.replace(
        read_model_card(trained_run.folder), architecture=None
    )
    assert onnx_export.checked_on == "validation"
    assert onnx_export.check.images == trained_run.metrics["data"]["val"]
    assert onnx_export.check.max_shift < 1e-4
    for path_fragment in (b'.py", line', b"site-packages", bytes(trained_run.folder.parent)):
        assert path_fragment not in onnx_export.path.read_bytes()


@pytest.mark.parametrize(("precision", "max_size_ratio"), [("fp16", 0.6), ("int8", 0.45)])
def test_reduced_precision_preserves_predictions_and_ood_detection(
    cli, trained_run, onnx_export, photos, tmp_path, precision, max_size_ratio
):
    output_path = tmp_path / "new" / "small.onnx"
    status, stdout, _ = cli("export", trained_run.folder, "--out", output_path, "--precision", precision)
    assert status == 0
    row_titles = [line.split()[0] for line in stdout.splitlines()[:5]]
    assert row_titles == ["Wrote", "agreement", "accuracy", "size", "latency"]
    assert output_path.stat().st_size < max_size_ratio * onnx_export.size
    expected = visionkit.load(trained_run).predict(photos)
    actual = visionkit.load(output_path).predict(photos)
    assert [prediction.label for prediction in actual] == [prediction.label for prediction in expected]
    expected_ood_count = sum(prediction.unfamiliar for prediction in expected)
    assert sum(prediction.unfamiliar for prediction in actual) <= expected_ood_count + 3
    checkerboard = np.kron(np.indices((8, 8)).sum(axis=0) % 2 * 255, np.ones((4, 4))).astype(np.uint8)
    assert visionkit.load(output_path).predict(checkerboard)[0].unfamiliar


def test_export_preserves_operating_point_and_temperature(
    stub_exporter, run_without_images, photos, tmp_path
):
    model_card = dataclasses.replace(
        read_model_card(run_without_images),
        temperature=50.0,
        operating_point=OperatingThreshold(["red"], 1e-9),
    )
    (run_without_images / "model.json").write_text(model_card.to_json())
    model = visionkit.load(visionkit.export(run_without_images, tmp_path / "a.json", data=photos))
    assert {prediction.label for prediction in model.predict(photos / "green")} == {"red"}


def test_export_falls_back_to_next_candidate(stub_exporter, trained_run, tmp_path):
    stub_exporter.logit_signs = (-1, 1, -1)
    export = visionkit.export(trained_run, tmp_path / "a.json")
    assert (export.precision, export.notes[0], export.check.agreement) == ("int8", "Attempt 2.", 1)


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_rejected_export_leaves_output_directory_unchanged(stub_exporter, trained_run, tmp_path, precision):
    existing_content = visionkit.export(trained_run, tmp_path / "existing.json").path.read_bytes()
    stub_exporter.logit_signs = (-1,)
    for name in ("existing.json", "new.json"):
        with pytest.raises(ModelError, match=r"loses .* points of accuracy.*nothing was written"):
            visionkit.export(trained_run, tmp_path / name, precision=precision)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [existing_content]


@pytest.mark.parametrize(("latency_seconds", "is_slower"), [(3.0, True), (1.0, False)])
def test_summary_reports_latency_above_fp32(
    stub_exporter, trained_run, tmp_path, monkeypatch, latency_seconds, is_slower
):
    latencies = iter([latency_seconds, 2.0, 2.0])
    monkeypatch.setattr(export_check, "measure_latency", lambda *_: next(latencies))
    assert (
        "slower than an fp32" in visionkit.export(trained_run, tmp_path / "a.json").summary()
    ) == is_slower


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("model.json", {}, "not a previous export"),
        ("model.safetensors", {}, "No installed exporter"),
        ("model.safetensors", {"format": "onnx"}, "must end in .onnx"),
        ("model.onnx", {"precision": "int4"}, "fp32 or fp16 or int8"),
    ],
)
def test_export_never_overwrites_run_files(
    stub_exporter, run_without_images, name, options, expected_message
):
    original_contents = {path: path.read_bytes() for path in run_without_images.iterdir()}
    with pytest.raises(OptionError, match=expected_message):
        visionkit.export(run_without_images, run_without_images / name, **options)
    assert {path: path.read_bytes() for path in run_without_images.iterdir()} == original_contents


def test_export_without_images_supports_only_fp32(stub_exporter, run_without_images, tmp_path):
    with pytest.raises(DataError, match="--data"):
        visionkit.export(run_without_images, tmp_path / "a.json", precision="int8")
    summary = visionkit.export(run_without_images, tmp_path / "a.json", precision="fp32").summary()
    assert all(substring in summary for substring in ("made-up images", "not measured", "--data"))


def test_export_calibrates_on_train_split_and_checks_on_validation_split(
    trained_run, run_without_images, photos, tmp_path
):
    data_copy = shutil.copytree(photos, tmp_path / "data_copy")
    for run_directory, data in [(trained_run.folder, None), (run_without_images, data_copy)]:
        samples = find_export_samples(run_directory, read_model_card(run_directory), data, None)
        assert serialize_images(samples.calibration_inputs) == read_split_pixels(trained_run.folder, "train")
        assert serialize_images(samples.check_inputs) == read_split_pixels(trained_run.folder, "val")


def test_external_data_is_split_into_disjoint_halves(run_without_images, make_photos, tmp_path):
    data = make_photos(tmp_path / "external", count_per_class=4, seed=5)
    (data / "red" / "truncated.png").write_bytes(b"\x89PNG")
    samples = find_export_samples(run_without_images, read_model_card(run_without_images), data, None)
    assert (samples.check_source, len(samples.calibration_inputs), len(samples.check_inputs)) == (
        "given",
        4,
        4,
    )
    assert not serialize_images(samples.calibration_inputs) & serialize_images(samples.check_inputs)


def test_find_samples_resolves_registered_dataset_by_name(tmp_path):
    digits = visionkit.build("dataset", "digits")
    splits = np.select([np.arange(len(digits)) < end for end in (5, 20)], ["val", "train"], "")
    image_index = build_image_index(digits, splits)
    image_index.write_split(tmp_path / "split.csv")
    RunDirectory(tmp_path).write_index(image_index)
    model_card = ModelCard(digits.classes, Preprocessing(size=8, channels=1))
    (tmp_path / "model.json").write_text(model_card.to_json())
    samples = find_export_samples(tmp_path, model_card, None, None)
    np.testing.assert_array_equal(
        samples.check_inputs[np.argsort(samples.labels), ..., 0], digits.store.images[:5]
    )


def create_custom_module():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )


def test_export_supports_custom_module_with_in_memory_images(tmp_path):
    labels = np.arange(40) % 2
    pixels = (
        np.random.default_rng(0).integers(0, 100, (40, 8, 12, 3), np.uint8)
        + 150 * labels.astype(np.uint8)[:, None, None, None]
    )
    data = visionkit.build("dataset", "arrays", images=pixels, labels=labels)
    preprocessing = Preprocessing(size=8, width=12)
    visionkit.Engine(
        create_custom_module(), callbacks=[Checkpoint(tmp_path / "run")], preprocessing=preprocessing
    ).train(data, 1)
    export = visionkit.export(
        tmp_path / "run", tmp_path / "a.onnx", model=create_custom_module(), data=(pixels, labels)
    )
    assert (export.checked_on, export.check.images) == ("validation", len(data.splits["val"]))
    run_predictor = visionkit.load(tmp_path / "run", model=create_custom_module())
    export_predictor = visionkit.load(export)
    assert export_predictor.predict(pixels[0])[0].probabilities == pytest.approx(
        run_predictor.predict(pixels[0])[0].probabilities, abs=1e-5
    )


def test_export_supports_custom_module_with_preprocessed_tensors(tmp_path):
    module = create_custom_module()
    inputs = torch.randn(16, 3, 8, 8)
    labels = torch.arange(16) % 2
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 8)
    visionkit.Engine(module, callbacks=[Checkpoint(tmp_path / "run")]).train(loader, 1, val=loader)
    with pytest.raises(OptionError, match="trained on tensors"):
        visionkit.export(tmp_path / "run", tmp_path / "a.onnx", model=module)
    export = visionkit.export(tmp_path / "run", tmp_path / "a.onnx", model=module, data=(inputs, labels))
    actual = [
        list(prediction.probabilities.values()) for prediction in visionkit.load(export).predict(inputs)
    ]
    np.testing.assert_allclose(actual, module(inputs).softmax(dim=1).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (MulticlassTask(), 2 * np.log([0.8, 0.2])),
        (MultilabelTask(scales=[2, 0], shifts=[1, 0]), [np.log(2) - 0.5, -np.log(4)]),
    ],
)
def test_out_of_fold_probabilities_are_converted_to_logits(tmp_path, task, expected):
    (tmp_path / "out_of_fold.csv").write_text("path,p_a,p_b\nx.png,0.8,0.2\n")
    model_card = ModelCard(["a", "b"], None, temperature=2, task=task)
    logits = _read_holdout_logits(RunDirectory(tmp_path), model_card, ["rare.png", "x.png"])
    np.testing.assert_allclose(logits, [[np.nan, np.nan], expected])
