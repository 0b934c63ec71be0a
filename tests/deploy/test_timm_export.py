"""Exports for timm, loaded with the code in their own model card."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import yaml
from markdown_it import MarkdownIt
from PIL import Image

import visionkit
from visionkit.errors import ModelError, OptionError
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.models.serialization import copy_weights, get_architecture
from visionkit.runs import RunDirectory
from visionkit.tasks import MultilabelTask, OperatingThreshold

CLASSES = ["red", "green", "blue"]
PREPROCESSING = Preprocessing(32, mean=(0.4, 0.5, 0.6), std=(0.3, 0.2, 0.1))


def build_model(name="timm/test_resnet", **options):
    model = visionkit.build("model", name, num_classes=3, image_size=32, pretrained=False, **options)
    with torch.no_grad():  # zero-initialized tensors would hide conversion errors
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.add_(
                    torch.rand_like(tensor) * (0.002 if tensor.ndim > 1 and "lora" not in key else 0.1)
                )
        model.head[-1].weight.normal_(std=0.1)
    return model


def write_run(path, model, preprocessing=PREPROCESSING, classes=CLASSES, **fields):
    path.mkdir()
    model_card = ModelCard(classes, preprocessing, get_architecture(model), temperature=1.7, **fields)
    RunDirectory(path).write_model(model_card, safetensors.torch.save(copy_weights(model)))
    return path


@pytest.fixture(autouse=True)
def _seed_weights():
    torch.manual_seed(0)


@pytest.fixture
def assert_equal_predictions(tmp_path):
    """Return a function that exports a run, and compares its model card's example with `predict`."""

    def compare_with_run(run, model=None, tolerance=1e-5):
        export = visionkit.export(run, tmp_path / "export", format="timm", model=model)
        readme = (export.path / "README.md").read_text(encoding="utf-8")
        # A rotated JPEG that is large enough to be decoded at a reduced size.
        exif = Image.Exif()
        exif[0x0112] = 6
        pixels = np.random.default_rng(0).integers(0, 256, (25, 40, 3), np.uint8)
        Image.fromarray(pixels).resize((320, 200)).save(tmp_path / "photo.jpg", exif=exif)
        code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
        code = code.replace("DIRECTORY", export.path.as_posix())
        namespace = {"print": (results := []).append}
        exec(code.replace("IMAGE", (tmp_path / "photo.jpg").as_posix()), namespace)
        [prediction] = visionkit.load(run, model=model).predict(tmp_path / "photo.jpg")
        assert results == [pytest.approx(prediction.probabilities, abs=tolerance)]
        assert export.check.is_exact
        return export

    return compare_with_run


@pytest.mark.parametrize(
    ("name", "options", "preprocessing"),
    [
        ("timm/test_resnet", {"head": "standardized", "dropout": 0.2}, Preprocessing(32, width=48)),
        ("timm/test_efficientnet", {"in_channels": 1}, Preprocessing(32, channels=1)),
        ("timm/test_convnext", {}, PREPROCESSING),
        ("timm/test_vit", {"lora_rank": 2, "depth": 2}, PREPROCESSING),
        ("timm/levit_128s", {"depth": [1, 1, 1]}, PREPROCESSING),
    ],
)
def test_export_matches_run(name, options, preprocessing, tmp_path, assert_equal_predictions):
    assert_equal_predictions(write_run(tmp_path / "run", build_model(name, **options), preprocessing))


def test_export_reproduces_center_crop(tmp_path, assert_equal_predictions):
    run = write_run(tmp_path / "run", build_model(), Preprocessing(32, crop_from=49))
    export = assert_equal_predictions(run, tolerance=1e-4)
    assert int(32 / json.loads((export.path / "config.json").read_text())["pretrained_cfg"]["crop_pct"]) == 49


def test_unregistered_timm_module_exports_with_operating_point(tmp_path, assert_equal_predictions):
    model = timm.create_model("test_resnet", num_classes=3)
    run = write_run(tmp_path / "run", model, operating_point=OperatingThreshold(["blue"], 0.125))
    export = assert_equal_predictions(run, model)
    metadata = json.loads((export.path / "config.json").read_text())["visionkit"]
    assert metadata["operating_point"] == {"positive": ["blue"], "threshold": 0.125}
    assert "(blue) is at least 0.125" in (export.path / "README.md").read_text()
    assert "Apply the decision thresholds" in export.summary()


def test_multilabel_export_folds_calibration_and_escapes_names(tmp_path, assert_equal_predictions):
    task = MultilabelTask(scales=[2.0, 0.5, 0.0], shifts=[1.0, -1.0, -30.0], thresholds=[0.25, 0.5, 0.75])
    classes = ["<script>x</script>", "[a](b) *c*", "猫"]
    run = write_run(tmp_path / "run", build_model(), classes=classes, task=task)
    readme = (assert_equal_predictions(run).path / "README.md").read_text(encoding="utf-8")
    tokens = MarkdownIt().enable("table").parse(readme)
    cells = [[child.content for child in token.children] for token in tokens if token.type == "inline"]
    for name, threshold in zip(classes, task.thresholds, strict=True):
        assert cells[cells.index([name]) + 1] == [str(threshold)]


def test_model_card_has_scores_and_licence_but_no_paths(trained_run, photos, tmp_path, cli):
    run = write_run(tmp_path / "run", build_model("timm/test_resnet.r160_in1k"))
    shutil.copy(trained_run.folder / "metrics.json", run)
    status, stdout, _ = cli("export", run, "--format", "timm", "--out", tmp_path / "export", "--data", photos)
    assert status == 0
    assert "agreement  100.0%" in stdout
    readme = (tmp_path / "export/README.md").read_text(encoding="utf-8")
    assert yaml.safe_load(readme.split("---")[1])["base_model"] == ["timm/test_resnet.r160_in1k"]
    low, high = trained_run.metrics["test"]["intervals"]["accuracy"]
    assert f"| accuracy | 100.0% ({low:.1%} to {high:.1%}) | 33.3% |" in readme
    assert "apache-2.0" in readme
    for path in (tmp_path / "export").iterdir():
        assert photos.parent.name.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"head": "mlp"}, {}, "hidden layers.*visionkit distill"),
        ({"head": "separable"}, {}, "hidden layers.*visionkit distill"),
        ({}, {"mirror_average": True}, "mirror_average.*visionkit distill"),
        ({}, {"preprocessing": Preprocessing(32, clahe=True)}, "has clahe.*onnx"),
        ({}, {"preprocessing": Preprocessing(32, window=(0, 4095))}, "high-bit-depth.*onnx"),
    ],
)
def test_inexpressible_run_is_rejected(options, fields, message, tmp_path):
    run = write_run(tmp_path / "run", build_model(**options), **fields)
    with pytest.raises(ModelError, match=message):
        visionkit.export(run, tmp_path / "export", format="timm")
    assert not (tmp_path / "export").exists()


def test_other_architectures_and_precisions_are_rejected(trained_run, tmp_path):
    with pytest.raises(ModelError, match=r"compact_convnet, is not a timm architecture.*visionkit distill"):
        visionkit.export(trained_run, tmp_path / "export", format="timm")
    with pytest.raises(OptionError, match="must be fp32"):
        visionkit.export(trained_run, tmp_path / "export", format="timm", precision="int8")


def test_export_that_differs_from_run_is_not_written(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", build_model())
    monkeypatch.setattr("visionkit.tasks.MulticlassTask.get_logit_transform", lambda *_: (5.0, 0.0))
    with pytest.raises(ModelError, match="nothing was written"):
        visionkit.export(run, tmp_path / "export", format="timm")
    assert not (tmp_path / "export").exists()


def test_only_unedited_export_is_replaced(tmp_path):
    run = write_run(tmp_path / "run", build_model())
    with pytest.raises(OptionError, match="is not a previous export"):
        visionkit.export(run, run, format="timm")
    assert sorted(path.name for path in run.iterdir()) == ["model.json", "model.safetensors"]
    for _ in range(2):
        export = visionkit.export(run, tmp_path / "export", format="timm")
    (export.path / "README.md").write_text("license: mit")
    with pytest.raises(OptionError, match=r"README\.md was modified"):
        visionkit.export(run, export.path, format="timm")
    assert (export.path / "model.safetensors").exists()


def test_suggested_distill_command_gives_an_exportable_student(cli, trained_run, tmp_path):
    with pytest.raises(ModelError) as error_info:
        visionkit.export(trained_run, tmp_path / "export", format="timm")
    paths = {"RUN": trained_run.folder, "STUDENT": tmp_path / "student"}
    arguments = [
        paths.get(word, word) for word in re.search("`visionkit (.*)`", str(error_info.value))[1].split()
    ]
    status, _, stderr = cli(*arguments, "--epochs", 2, "--image-size", 32)
    assert status == 0, stderr
    assert visionkit.export(paths["STUDENT"], tmp_path / "export", format="timm").check.is_exact
