"""Pin the serialized keys, so that a rename that changes a stored format fails."""

import json
from pathlib import Path

import pytest
import torch

import visionkit
from tests.stored.test_formats import generate_dataset
from visionkit import engine
from visionkit.datasets.shortcuts.shortcut import Shortcut
from visionkit.engine import resume_settings
from visionkit.evaluation import Difference, LabelScores, OperatingScores, Scores
from visionkit.evaluation.selective_prediction import SelectiveScores
from visionkit.images.windows import IntensityWindow
from visionkit.losses import Focal
from visionkit.model_card import FORMAT_VERSION, ModelCard, ReviewPolicy
from visionkit.models.architectures.patch_classifier import PatchClassifier
from visionkit.runs import ImageIndex
from visionkit.tasks import OperatingThreshold
from visionkit.utils.schema import get_schema, get_stored_name

STORED_RUN = Path(__file__).parent / f"version_{FORMAT_VERSION}" / "run"


def list_key_paths(value, prefix=""):
    """Return the dotted path of every dictionary key in `value`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths |= {f"{prefix}{key}", *list_key_paths(item, f"{prefix}{key}.")}
    return paths


@pytest.fixture(scope="module")
def new_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("stored_keys") / "run"
    visionkit.train(generate_dataset(), output_directory, recipe=STORED_RUN / "recipe.toml")
    return output_directory


@pytest.mark.parametrize("file_name", ["model.json", "metrics.json", "images.json"])
def test_new_run_writes_stored_json_keys(new_run, file_name):
    expected, actual = (json.loads((run / file_name).read_text()) for run in (STORED_RUN, new_run))
    assert list_key_paths(expected) <= list_key_paths(actual)


def test_new_run_writes_stored_resume_keys_and_settings(new_run):
    expected, actual = (torch.load(run / "resume.pt") for run in (STORED_RUN, new_run))
    assert list_key_paths(actual) == list_key_paths(expected)
    assert actual["settings"] == expected["settings"]


def test_model_card_round_trips():
    text = (STORED_RUN / "model.json").read_text()
    assert ModelCard.from_json(text, "model.json").to_json() == text


def test_image_index_round_trips():
    text = (STORED_RUN / "images.json").read_text()
    assert ImageIndex.from_json(text.encode()).to_json() == text


def test_scores_round_trip():
    stored = json.loads((STORED_RUN / "metrics.json").read_text())["test"]
    encoded = json.loads(json.dumps(Scores.from_dict(stored).to_dict()))
    assert [row.pop("npv") for row in encoded["per_class"].values()] == [None] * len(stored["classes"])
    assert encoded == {key: stored[key] for key in encoded}


@pytest.mark.parametrize(
    ("record_type", "expected_keys"),
    [
        (IntensityWindow, "black white seen"),
        (ReviewPolicy, "accuracy threshold"),
        (OperatingThreshold, "positive threshold sensitivity specificity"),
        (OperatingScores, "positives negatives sensitivity specificity intervals precision npv"),
        (SelectiveScores, "n share accuracy interval"),
        (Difference, "difference low high"),
        (
            LabelScores,
            "n n_groups mean_average_precision macro_f1 micro_f1 accuracy exact_match loss "
            "calibration_error baseline intervals per_class",
        ),
        (
            Shortcut,
            "class cue sensitivity precision strength text examples counterexamples box other_cues "
            "other_classes",
        ),
    ],
)
def test_optional_record_has_stored_keys(record_type, expected_keys):
    assert list(get_schema(record_type)) == expected_keys.split()


@pytest.mark.parametrize(
    "name",
    [
        "EarlyStopping",
        "ExponentialLR",
        "GradientClipping",
        "MLflow",
        "TensorBoard",
        "TorchScheduler",
        "WandB",
    ],
)
def test_public_callback_is_stored_under_public_name(name):
    assert get_stored_name(object.__new__(getattr(engine, name))) == name


def test_stateful_callbacks_have_stored_keys():
    assert list(engine.WeightAverage().state_dict()) == ["other", "model_holds_average"]
    assert list(engine.EarlyStopping().state_dict()) == ["monitor", "waited"]


def test_internal_components_have_stored_names():
    assert get_stored_name(object.__new__(PatchClassifier)) == "PatchClassifier"
    assert (
        resume_settings.describe_component("loss", Focal().for_several_labels())
        == "BinaryFocal {'gamma': 2.0}"
    )
