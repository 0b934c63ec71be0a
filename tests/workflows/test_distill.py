import json
import tomllib
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.datasets import ImageDataset
from visionkit.errors import OptionError, TrainingError
from visionkit.losses.distillation import StudentLoss
from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.schema import DistillationConfig
from visionkit.runs import RunDirectory, RunFile
from visionkit.search.continuation.recipes import build_child_recipe
from visionkit.search.cost import CostModel
from visionkit.search.distillation import input_size
from visionkit.search.distillation import job as student_job
from visionkit.search.distillation.small_plan import should_distill
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.utils.time_limit import TimeLimit

TINY_STUDENT = {"model": "compact_convnet", "settings": {"model.width": 8}}


def read_split_paths(run, split):
    return [row["path"] for row in RunDirectory(run.folder).read_rows(RunFile.SPLIT) if row["split"] == split]


def test_student_is_an_ordinary_run_and_excludes_held_out_unlabelled_images(
    cli, trained_run, make_photos, tmp_path
):
    pool = make_photos(tmp_path / "pool", ("a", "b", "c"), count_per_class=4, seed=5)
    Image.open(read_split_paths(trained_run, "test")[0]).save(pool / "test_copy.bmp")
    Image.open(read_split_paths(trained_run, "val")[0]).save(pool / "val_copy.bmp")
    Image.fromarray(np.indices((32, 32)).sum(0) % 2 == 0).save(pool / "checkerboard.png")
    student = tmp_path / "student"
    arguments = ["--model", "compact_convnet", "--set", "model.width=8", "--epochs", 6, "--unlabelled", pool]
    status, stdout, stderr = cli("distill", trained_run.folder, "--out", student, *arguments)
    assert status == 0, stderr
    assert (
        "Macro F1 on the parent run's 9 test images: 100.0% for the teacher, 100.0% for the student" in stdout
    )
    metrics = json.loads((student / "metrics.json").read_text())["distill"]
    assert metrics["size_mb"]["after"] < metrics["size_mb"]["before"]
    excluded_counts = metrics["unlabelled"]["excluded"]
    assert excluded_counts["test_duplicates"] == excluded_counts["validation_groups"] == 1
    assert excluded_counts["out_of_distribution"] >= 1
    assert metrics["unlabelled"]["used"] == 15 - sum(excluded_counts.values()) >= 6
    assert (student / "split.csv").read_text() == (trained_run.folder / "split.csv").read_text()
    stage_names = [row["stage"] for row in RunDirectory(student).read_rows(RunFile.HISTORY)]
    assert stage_names == ["distill"] * 3 + ["unlabelled"] * 3
    assert RunDirectory(student).read_model_card().detector is not None
    recipe_text = (student / "recipe.toml").read_text().replace('name = "unlabelled"', 'name = "second"')
    with pytest.raises(OptionError, match="no stage named 'unlabelled'"):
        visionkit.train(student / "split.csv", tmp_path / "again", recipe=tomllib.loads(recipe_text))
    with pytest.raises(TrainingError, match="epochs was 6, and is now 7"):
        visionkit.distill(trained_run, student, epochs=7, resume=True)


def test_resumed_student_equals_uninterrupted_student(trained_run, tmp_path, monkeypatch):
    expected = visionkit.distill(trained_run, tmp_path / "expected", epochs=2, **TINY_STUDENT)
    compute_loss = StudentLoss.forward
    evaluation_count = 0

    def interrupt_second_validation(loss, outputs, targets, indices=None):
        nonlocal evaluation_count
        evaluation_count += indices is None
        if indices is None and evaluation_count == 2:
            raise KeyboardInterrupt
        return compute_loss(loss, outputs, targets, indices)

    monkeypatch.setattr(StudentLoss, "forward", interrupt_second_validation)
    with pytest.raises(KeyboardInterrupt):
        visionkit.distill(trained_run, tmp_path / "actual", epochs=2, **TINY_STUDENT)
    # The stored recipe repeats the distillation, so `train` can resume it too.
    actual = visionkit.train(expected.folder / "split.csv", tmp_path / "actual", resume=True)
    assert RunDirectory(actual.folder).read_weights() == RunDirectory(expected.folder).read_weights()


def test_teacher_outputs_ignore_validation_labels(make_multilabel_table, tmp_path, monkeypatch):
    recipe = {"model": {"name": "compact_convnet", "width": 8, "image_size": 16}, "crossfit": True}
    teacher = visionkit.train(make_multilabel_table(tmp_path / "data"), tmp_path / "teacher", recipe=recipe)
    compute_outputs = student_job.compute_teacher_outputs
    jobs = []

    def record_job(job, *arguments):
        jobs.append(job)
        return compute_outputs(job, *arguments)

    monkeypatch.setattr(student_job, "compute_teacher_outputs", record_job)
    settings = {"model.width": 8, "crossfit": True, "preprocessing.size": 16}
    student = visionkit.distill(
        teacher, tmp_path / "student", model="compact_convnet", epochs=1, settings=settings
    )
    assert student.metrics["changes"][0].startswith("The distilled head is")
    assert visionkit.load(student).classes == visionkit.load(teacher).classes
    assert read_split_paths(student, "test") == read_split_paths(teacher, "test")
    [job] = jobs
    expected = compute_outputs(job, RunDirectory(teacher.folder).read_model_card(), None)[0].targets
    job.data.labels[job.data.splits["val"]] ^= 1
    crossfit_head(job)
    actual = compute_outputs(job, RunDirectory(teacher.folder).read_model_card(), None)[0].targets
    assert actual == pytest.approx(expected, abs=1e-6)


def test_unlabelled_images_of_test_patients_are_excluded(make_photos, tmp_path, monkeypatch):
    photos = make_photos(tmp_path / "photos", count_per_class=10)
    for patient, path in enumerate(sorted(photos.glob("*/*.png"))):
        path.rename(path.with_stem(f"patient{patient}"))
    pool = make_photos(tmp_path / "pool", ("a",), count_per_class=20, seed=1)
    for path in sorted(pool.glob("*/*.png")):
        path.rename(path.with_stem(f"patient{path.stem}"))
    recipe = {"model": {"name": "compact_convnet", "width": 8, "image_size": 8}, "crossfit": True}
    teacher = visionkit.train(photos, tmp_path / "teacher", recipe=recipe, report=False)
    compute_outputs = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(student_job, "compute_teacher_outputs", compute_outputs)
    with pytest.raises(KeyboardInterrupt):
        visionkit.distill(teacher, tmp_path / "student", unlabelled=pool)
    images = compute_outputs.call_args.args[2]
    assert images.excluded_counts == {"test_groups": len(read_split_paths(teacher, "test"))}


def test_regression_student_predicts_on_the_scale_of_the_labels(tmp_path):
    rng = np.random.default_rng(0)
    brightness = rng.integers(0, 150, 80)
    images = (rng.integers(0, 100, (80, 8, 8, 3)) + brightness[:, None, None, None]).astype(np.uint8)
    data = ImageDataset(images, 1000 + brightness, task="regression")
    recipe = {"model": {"name": "compact_convnet", "width": 8, "image_size": 8}, "crossfit": True}
    teacher = visionkit.train(data, tmp_path / "teacher", recipe=recipe, report=False)
    settings = {"model.width": 8, "crossfit": True, "preprocessing.size": 8}
    student = visionkit.distill(
        teacher, tmp_path / "student", model="compact_convnet", settings=settings, old_data=data
    )
    assert student.history[-2]["val_mean_absolute_error"] < 25  # the distilled head; the mean scores 37
    assert student.metrics["test"]["r2"] > 0.5


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"distillation": DistillationConfig()}, ["distilled head"]),
        ({"pseudo_labels": True}, ["pseudo-labels"]),
    ],
)
def test_update_and_prune_warn_about_omitted_training(trained_run, tmp_path, settings, expected):
    parent = ParentRun(trained_run, RunDirectory(tmp_path / "child"), {})
    parent.recipe = parent.recipe.model_copy(update=settings)
    reasons = build_child_recipe(parent, parent.recipe, []).reasons
    assert all(text in reason for text, reason in zip(expected, reasons, strict=True))


@pytest.mark.parametrize(
    ("settings", "seconds", "expected"),
    [({}, 3600, True), ({}, 60, False), ({}, None, False), ({"epochs": 2}, 3600, False)],
)
def test_small_plan_distills_only_with_enough_time(make_photos, tmp_path, settings, seconds, expected):
    cost_model = CostModel(torch.device("cpu"), seconds and TimeLimit(seconds))
    cost_model.operations_per_second = 3e10
    photos = make_photos(tmp_path, count_per_class=2, size=72)
    assert should_distill(read_recipe("small", settings), photos, None, cost_model) is expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"split.seed": 1}}, "split.seed cannot be set for a student"),
        ({"settings": {"augmentations": [{"name": "mixup"}]}}, "cannot include mixup"),
        ({"settings": {"distillation.loss.temperature": 0.0}}, "`temperature` must be > 0"),
    ],
)
def test_distill_rejects_invalid_settings(trained_run, tmp_path, arguments, message):
    with pytest.raises(OptionError, match=message):
        visionkit.distill(trained_run, tmp_path / "student", **arguments)
    assert not (tmp_path / "student").exists()


@pytest.mark.parametrize(
    ("settings", "teacher_score", "expected_size"),
    [
        ({}, 0.81, 160),
        ({}, 0.83, 192),
        ({}, 0.9, 224),
        ({}, None, 224),
        ({"preprocessing.size": 224}, 0.8, 224),
    ],
)
def test_student_has_smallest_input_near_the_teacher_score(
    monkeypatch, settings, teacher_score, expected_size
):
    scores_by_size = {160: 0.8, 192: 0.82}
    monkeypatch.setattr(input_size, "_MIN_IMAGE_COUNT", 0)
    monkeypatch.setattr(input_size.components, "build_model", lambda *_: (None, None))
    monkeypatch.setattr(input_size, "_read_out_of_fold_score", lambda _: teacher_score)
    monkeypatch.setattr(
        input_size, "_measure_out_of_fold_score", lambda job: scores_by_size[job.recipe.preprocessing.size]
    )
    images = np.random.default_rng(0).integers(0, 256, (4, 80, 80, 3), np.uint8)
    dataset = ImageDataset(images, [0, 1, 0, 1]).resplit(test=0.0, duplicates="exact")
    builder = RecipeBuilder(read_recipe("small", settings), dataset, CostModel(torch.device("cpu")))
    recipe = read_recipe(
        {"model": {"name": "mobilenet_covariance"}, "crossfit": True, "preprocessing": {"size": 224}}
    )
    assert input_size.reduce_input_size(builder, recipe, Mock()).preprocessing.size == expected_size
    few_images_recipe = read_recipe(recipe.dump_specified(), {"model.augmented_views": True})
    assert input_size.reduce_input_size(builder, few_images_recipe, Mock()).preprocessing.size == 224
