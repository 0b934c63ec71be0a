"""Tests of the anomaly task: its normal classes, splits, threshold and refusals. The guide trains a run."""

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.audit.findings import describe_class_problems
from visionkit.datasets.loader import open_data_for_model
from visionkit.errors import DataError, OptionError
from visionkit.evaluation.anomaly_metrics import AnomalyScores, compute_conformal_threshold, score_anomalies
from visionkit.model_card import ModelCard
from visionkit.models.architectures.patch_memory import PatchMemory
from visionkit.pipeline.crossfit.patch_memory import _check_sample_size, _fit_memory
from visionkit.pipeline.run import Run
from visionkit.recipes.loader import read_recipe
from visionkit.report import CrossValidation, ReportContent, Results, write_report
from visionkit.report.anomaly import AnomalyReport
from visionkit.report.selection import list_label_errors
from visionkit.search.cost import CostModel
from visionkit.search.planner import Planner, create_planner, plan_job
from visionkit.tasks import AnomalyTask, MulticlassTask

rng = np.random.default_rng(0)


@pytest.fixture
def write_images(tmp_path):
    def write_directories(*directories):
        for directory in directories:
            (tmp_path / "parts" / directory).mkdir(parents=True, exist_ok=True)
            for number in range(2):
                pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
                Image.fromarray(pixels).save(tmp_path / "parts" / directory / f"{number}.png")
        return tmp_path / "parts"

    return write_directories


def create_dataset(labels, **options):
    images = np.random.default_rng(0).integers(256, size=(len(labels), 8, 8), dtype=np.uint8)
    return ImageDataset(images, labels, task="anomaly", **options).resplit(duplicates="exact")


@pytest.mark.parametrize(
    ("directories", "normal", "expected_classes", "anomalous_count"),
    [
        (["."], None, ["parts"], 0),
        (["bolts"], None, ["bolts"], 0),
        (["No_Defect", "crack"], None, ["No_Defect"], 2),
        (["train/good", "test/good", "test/crack"], None, ["good"], 2),
        (["train/a", "test/a", "test/b"], None, ["a"], 2),
        (["train/bolts", "test/good", "test/crack"], None, ["bolts", "good"], 2),
        (["train", "test/crack"], None, ["normal"], 2),
        (["a", "b", "good"], "a,b", ["a", "b"], 2),
        (["a", "b"], "all", ["a", "b"], 0),
    ],
)
def test_normal_classes_are_resolved(write_images, directories, normal, expected_classes, anomalous_count):
    dataset = open_data(write_images(*directories), task="anomaly", normal=normal)
    assert dataset.task == AnomalyTask(expected_classes)
    assert dataset.classes == ["normal", "anomalous"]
    assert dataset.labels.sum() == anomalous_count


def test_ambiguous_or_unknown_normal_class_is_rejected(write_images):
    directory = write_images("a", "b")
    with pytest.raises(DataError, match=r"normal class is unknown.*--normal"):
        open_data(directory, task="anomaly")
    with pytest.raises(OptionError, match="got 'c'"):
        open_data(directory, normal="c")


def test_subdirectory_of_flat_directory_is_not_assumed_normal(write_images):
    directory = write_images(".", "defects")
    (directory / "defects/0.png").unlink()
    with pytest.raises(DataError, match="a directory of their own"):
        open_data(directory, task="anomaly")


def test_single_class_error_suggests_anomaly_task(write_images):
    with pytest.raises(DataError, match="--task anomaly"):
        open_data(write_images("good"))


def test_evaluation_uses_stored_normal_classes(write_images):
    model_card = ModelCard(["normal", "anomalous"], None, task=AnomalyTask(["b"]))
    dataset = open_data_for_model(ModelCard.from_json(model_card.to_json(), "card"), write_images("a", "b"))
    assert dataset.labels.tolist() == [1, 1, 0, 0]


def test_anomalous_images_are_tested_and_do_not_affect_the_split():
    splits = create_dataset(["ok"] * 20 + ["crack"] * 5).splits
    expected_splits = create_dataset(["ok"] * 20).splits
    assert splits["train"].tolist() == expected_splits["train"].tolist()
    assert splits["test"].tolist() == [*expected_splits["test"], *range(20, 25)]


def test_anomalous_images_outside_test_split_or_in_training_group_are_excluded():
    dataset = create_dataset(
        ["ok", "ok", "crack", "crack", "crack"],
        splits=["train", "test", "train", "test", "test"],
        groups=[*"abcad"],
    )
    assert dataset.partition.split_names.tolist() == ["train", "test", "", "", "test"]
    assert describe_class_problems(dataset)[0].startswith("2 of 3 anomalous images are not used")
    assert dataset.resplit(keep_leaks=True).splits["test"].tolist() == [1, 3, 4]


@pytest.mark.parametrize(("count", "expected_rate"), [(199, 0.05), (9, 0.1)])
def test_threshold_gives_expected_false_alarm_rate(count, expected_rate):
    thresholds = [compute_conformal_threshold(scores, 0.05) for scores in rng.random((500, count))]
    assert 1 - np.mean(thresholds) == pytest.approx(expected_rate, rel=0.12)


def test_correlated_groups_raise_false_alarm_rate_within_documented_bound():
    group_scores = rng.random((500, 22))
    thresholds = [compute_conformal_threshold(scores.repeat(10), 0.05) for scores in group_scores]
    assert 0.05 < 1 - np.mean(thresholds) < 0.05 + 1 / 23


def test_sample_size_warning_counts_groups():
    assert not _check_sample_size(np.arange(99), 0.01)
    assert "requires 99 independent ones" in _check_sample_size(np.arange(196) // 2, 0.01)[0]


def test_memory_scores_unusual_patch_highest_and_ignores_other_rows():
    outputs = rng.normal(size=(30, 16 * 4)).astype(np.float32)
    outputs[29, :4] += 20
    memory = PatchMemory(4, 8, 4)
    _fit_memory(memory, outputs, np.arange(20), rng)
    scores = memory(torch.from_numpy(outputs))[:, 0]
    assert scores[29] > 3 * scores[:29].max()


def test_undefined_metrics_are_stored_as_null_and_omitted_from_summary(tmp_path):
    scores = score_anomalies(np.zeros(4, int), np.array([0.5, 0.6, 0.7, 1.2]), np.array([0, 0, 0, 1]), None)
    assert (scores.roc_auc, scores.sensitivity, scores.false_alarm_rate) == (None, None, 0.25)
    assert AnomalyScores.from_dict(scores.to_dict()) == scores
    summary = Run(tmp_path, {"test": scores.to_dict()}).summary()
    assert "detection is untested" in summary
    assert "ROC AUC" not in summary


def create_results(labels, scores, **fields):
    labels = np.array(labels)
    scores = np.array(scores)
    metrics = score_anomalies(labels, scores, (scores > 1).astype(int), None)
    paths = [f"{index}.png" for index in range(len(labels))]
    return Results(metrics, paths, labels, scores[:, None], task_name="anomaly", **fields)


def create_cross_validation(results, **fields):
    arrays = (results.paths, results.labels, results.probabilities)
    return CrossValidation([results.scores], *arrays, pooled=results, **fields)


def test_report_compares_thresholds_from_training_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("visionkit.report.media.encode_figure_url", lambda figure: "")
    normal_results = create_results([0] * 19, [*[0.5] * 17, 0.7, 0.999])
    results = create_results(
        [0, 0, 1, 1], [0.4, 0.6, 0.8, 0.9], calibration_scores=normal_results.probabilities[:, 0]
    )
    rows = AnomalyReport().compare_thresholds(results)
    assert [(row.target_rate, *row[2:]) for row in rows] == [(0.05, 0, 0), (0.1, 2, 0), (0.2, 2, 1)]
    cross_validation = create_cross_validation(normal_results, sets_threshold=True)
    write_report(
        tmp_path / "report.html", ReportContent("run", results=results, cross_validation=cross_validation)
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "false_alarm_rate=0.1, it would detect 2 of 2" in page
    assert "<td>0.701</td>" in page
    assert 'id="fold-scores"' not in page


def test_image_that_sets_threshold_is_listed_as_suspect():
    examples = list_label_errors(create_cross_validation(create_results([0, 0, 1], [0.5, 0.999, 0.7])))
    assert [example.path for example in examples] == ["1.png", "0.png"]


def test_correct_ordinal_prediction_is_not_listed_as_suspect():
    labels = np.array([1, 0])
    probabilities = np.array([[0.45, 0.1, 0.45], [0.05, 0.05, 0.9]])
    results = Results(None, ["correct", "incorrect"], labels, probabilities, task_name="ordinal")
    examples = list_label_errors(create_cross_validation(results, classes=["0", "1", "2"]))
    assert [example.path for example in examples] == ["incorrect"]


def test_summary_omits_rates_of_images_that_set_threshold(tmp_path):
    entry = {"candidate": "patch_memory", "score": None, "seconds": 1.0, "latency_ms": 1.0, "size_mb": 4.0}
    metrics = {
        "test": create_results([0, 1], [0.5, 0.9]).scores.to_dict(),
        "cross_validation": {"sets_threshold": True},
        "leaderboard": [entry],
    }
    summary = Run(tmp_path, metrics).summary()
    assert "most anomalous images are missed" in summary
    assert "folds" not in summary
    assert "Leaderboard" not in summary


def test_suggest_rejects_anomaly_task(write_images):
    with pytest.raises(OptionError, match="does not support the task 'anomaly'"):
        visionkit.suggest(write_images("good"), task="anomaly")


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (AnomalyTask(), {"epochs": 3}, "excludes epochs"),
        (AnomalyTask(), {"model": "resnet18"}, "excludes the model resnet18"),
        (MulticlassTask(), {"anomaly.false_alarm_rate": 0.1}, "require --task anomaly"),
    ],
)
def test_inapplicable_setting_is_rejected(task, overrides, message):
    with pytest.raises(OptionError, match=message):
        create_planner(task).validate_recipe(read_recipe("auto", overrides), task)


class FixedPlanner(Planner):
    def plan_job(self, builder, run_path):
        return builder.data.task.name


class OpenSetTask(MulticlassTask):
    name = "open_set"
    planner = f"{__name__}:FixedPlanner"
    test_only_classes = (2,)


def test_plugin_task_declares_planner_and_test_only_class(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(32, 8, 8), dtype=np.uint8)
    dataset = ImageDataset(images, ["a", "b", "other"] * 10 + ["a", "b"]).resplit(duplicates="exact")
    dataset.task = OpenSetTask()
    assert dataset.counts(dataset.splits["test"])[2] == 10
    assert describe_class_problems(dataset) == []
    assert plan_job(read_recipe("auto"), dataset, CostModel(torch.device("cpu")), tmp_path) == "open_set"


def test_engine_rejects_training():
    with pytest.raises(OptionError, match="--task anomaly"):
        visionkit.Engine(torch.nn.Linear(4, 2)).train(create_dataset(["ok"] * 4))


def test_border_patches_of_uniform_image_equal_central_patches():
    model = visionkit.build("model", "patch_memory", num_classes=2, image_size=96, network="mobilenet")
    [branch] = model.eval().branches
    with torch.no_grad():
        patches = branch(torch.full((1, 3, 96, 96), 1.5)).view(-1, branch.width)
    torch.testing.assert_close(patches, patches[:1].expand_as(patches), atol=1e-3, rtol=1e-3)
