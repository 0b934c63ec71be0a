"""Test the experiment trackers without mocks: MLflow uses a local database, and W&B runs offline."""

import json
import shutil
import socket
import sys
from pathlib import Path

import mlflow
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import visionkit
from tests.engine.helpers import InterruptCallback, make_engine, make_network, make_tensors
from visionkit.engine import Checkpoint, MLflow, TensorBoard, WandB
from visionkit.errors import TrainingError, VisionkitWarning
from visionkit.recipes.loader import read_recipe
from visionkit.runs import RunFile
from visionkit.utils.csv_files import write_csv


@pytest.fixture(autouse=True)
def _change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # with a local database, MLflow writes artifacts to ./mlruns


def read_mlflow_metric(run_id, name="train_loss"):
    return sorted(
        (metric.step, metric.value) for metric in mlflow.MlflowClient().get_metric_history(run_id, name)
    )


def read_tensorboard_scalars(log_directory, name="train_loss"):
    return [
        (event.step, event.value) for event in EventAccumulator(str(log_directory)).Reload().Scalars(name)
    ]


def test_trackers_log_metrics_without_affecting_training(photos, trained_run, tmp_path):
    trackers = [
        {"name": "mlflow", "experiment": "photos", "files": True},
        {"name": "wandb", "folder": str(tmp_path), "files": True},
        {"name": "tensorboard", "folder": str(tmp_path / "board")},
    ]
    run = visionkit.train(
        photos, tmp_path / "first", epochs=8, batch_size=8, settings={"callbacks": trackers}
    )
    assert run.history["train_loss"] == trained_run.history["train_loss"]
    losses = [*enumerate(run.history["train_loss"], 1)]
    accuracy = run.metrics["test"]["accuracy"]

    client = mlflow.MlflowClient()
    (mlflow_run,) = client.search_runs([client.get_experiment_by_name("photos").experiment_id])
    assert (mlflow_run.info.run_name, mlflow_run.info.status) == ("first", "FINISHED")
    assert (mlflow_run.data.params["batch_size"], mlflow_run.data.metrics["test.accuracy"]) == ("8", accuracy)
    assert read_mlflow_metric(mlflow_run.info.run_id) == losses
    assert {file.path for file in client.list_artifacts(mlflow_run.info.run_id)} == {
        RunFile.REPORT,
        RunFile.METRICS,
    }

    (offline_directory,) = tmp_path.glob("wandb/offline-run-*")
    wandb_log = next(offline_directory.glob("*.wandb")).read_bytes()
    assert all(text in wandb_log for text in (b"batch_size", b"test.accuracy", str(losses[-1][1]).encode()))
    assert next(offline_directory.glob("files/media/html/report*")).read_bytes() == run.report.read_bytes()
    assert json.loads((offline_directory / "files" / RunFile.METRICS).read_text()) == run.metrics

    assert read_tensorboard_scalars(tmp_path / "board", "test.accuracy") == [(8, pytest.approx(accuracy))]


def test_trackers_receive_no_files_paths_or_ids_by_default(make_photos, tmp_path, monkeypatch):
    files = sorted(make_photos(tmp_path / "private_images").glob("*/*"))
    rows = [(file, file.parent.name, f"private_site_{index % 2}") for index, file in enumerate(files)]
    write_csv(tmp_path / "labels.csv", ["path", "label", "site"], rows)
    monkeypatch.setattr(sys, "argv", ["train.py", "private_argument"])
    monkeypatch.setattr(socket, "gethostname", lambda: "private_host")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    wandb.teardown()  # W&B reads these once for each session
    log_settings = WandB._log_settings

    def print_and_log_settings(tracker, settings):
        print("private_console_output")
        log_settings(tracker, settings)

    monkeypatch.setattr(WandB, "_log_settings", print_and_log_settings)
    trackers = [{"name": "mlflow", "experiment": "default"}, {"name": "wandb", "folder": str(tmp_path)}]
    settings = {"callbacks": trackers, "data.root": "private_images"}
    run = visionkit.train("labels.csv", "run", epochs=1, by="site", settings=settings)

    client = mlflow.MlflowClient()
    (mlflow_run,) = client.search_runs([client.get_experiment_by_name("default").experiment_id])
    assert mlflow_run.data.metrics["test.accuracy"] == run.metrics["test"]["accuracy"]
    assert mlflow_run.data.params["model.name"] == "compact_convnet"
    assert "private_" not in str(mlflow_run.data.to_dictionary())
    assert not client.list_artifacts(mlflow_run.info.run_id)

    (offline_directory,) = tmp_path.glob("wandb/offline-run-*")
    wandb_log = next(offline_directory.glob("*.wandb")).read_bytes()
    assert b"test.accuracy" in wandb_log
    assert b"private_" not in wandb_log
    assert bytes(tmp_path) not in wandb_log
    assert not list(offline_directory.glob("files/*"))


@pytest.mark.parametrize(("version", "expected"), [(2, False), (3, True)])
def test_files_option_is_disabled_for_format_2_runs(version, expected, tmp_path):
    run_directory = shutil.copytree(
        Path(__file__).parents[1] / f"stored/version_{version}/run", tmp_path / "run"
    )
    (run_directory / RunFile.RECIPE).write_text('callbacks = [{ name = "mlflow", files = true }]')
    assert read_recipe(run_directory / RunFile.RECIPE).callbacks[0].options == {"files": expected}


def test_tracker_logs_stages_as_one_run_and_excludes_fold_epochs(photos, tmp_path):
    recipe = {
        "model": {"name": "compact_convnet", "width": 4, "image_size": 8},
        "stages": [{"name": "a", "epochs": 1, "callbacks": []}, {"name": "b", "epochs": 1}],
        "callbacks": [{"name": "tensorboard", "folder": str(tmp_path / "board")}],
    }
    run = visionkit.train(photos, tmp_path / "run", recipe=recipe, folds=2)
    assert read_tensorboard_scalars(tmp_path / "board") == [
        (row["epoch"], pytest.approx(row["train_loss"])) for row in run.history
    ]
    assert read_tensorboard_scalars(tmp_path / "board", "cross_validation.mean.accuracy")
    assert len([*tmp_path.rglob("events.*")]) == 1


def test_tracker_override_preserves_recipe_callbacks():
    recipe = read_recipe("cats_dogs_transfer", {"callbacks": [{"name": "mlflow"}]})
    assert [callback.name for callback in recipe.callbacks] == ["exponential_lr", "early_stopping", "mlflow"]


def test_resume_continues_tracker_run(tmp_path):
    def run_training(*extra_callbacks):
        trackers = MLflow(), TensorBoard(tmp_path / "board")
        engine = make_engine(
            make_network(), *trackers, Checkpoint(tmp_path / "run", every_epochs=2), *extra_callbacks
        )
        return trackers[0], engine.train(make_tensors(16), 4, resume=True)

    with pytest.raises(KeyboardInterrupt):
        run_training(InterruptCallback(5))
    tracker, history = run_training()
    assert read_mlflow_metric(tracker.run_id) == [*enumerate(history["train_loss"], 1)]
    assert [step for step, _ in read_tensorboard_scalars(tmp_path / "board")] == [1, 2, 3, 4]
    assert mlflow.get_run(tracker.run_id).info.status == "FINISHED"


def test_tensorboard_uses_separate_directory_per_run(tmp_path):
    for tracker in (TensorBoard(), TensorBoard("board")):
        for _ in range(2):
            make_engine(make_network(), tracker).train(make_tensors(8), 1)
    assert len({file.parent for file in tmp_path.rglob("events.*")}) == 4


def test_trackers_reuse_active_run_without_closing_it():
    trackers = MLflow(), WandB()
    with mlflow.start_run() as mlflow_run, wandb.init() as wandb_run:
        make_engine(make_network(), *trackers, lr=0.02, metrics={"f1 @ (top)": lambda *_: 1}).train(
            make_tensors(8), 1, val=make_tensors(6)
        )
        assert [tracker.run_id for tracker in trackers] == [mlflow_run.info.run_id, wandb_run.id]
        assert mlflow.get_run(mlflow_run.info.run_id).info.status == "RUNNING"
        assert mlflow.get_run(mlflow_run.info.run_id).data.params["optimizer.lr"] == "0.02"
        assert read_mlflow_metric(mlflow_run.info.run_id, "val_f1 _ _top_") == [(1, 1)]
        assert (wandb_run.config["batch_size"], wandb_run.summary["epoch"]) == (8, 1)


def test_tracker_failure_raises_at_startup_and_warns_during_training(monkeypatch):
    with pytest.raises(TrainingError, match="Cannot log to MLflow"):
        make_engine(make_network(), MLflow(tracking_uri="nonsense://")).train(make_tensors(8), 1)

    log_epoch = MLflow._log_epoch
    failures = [OSError("connection lost")]

    def log_epoch_or_fail(*arguments):
        if failures:
            raise failures.pop()
        log_epoch(*arguments)

    monkeypatch.setattr(MLflow, "_log_epoch", log_epoch_or_fail)
    with pytest.warns(VisionkitWarning, match="connection lost"):
        make_engine(make_network(), tracker := MLflow()).train(make_tensors(8), 2)
    assert [step for step, _ in read_mlflow_metric(tracker.run_id)] == [1, 2]
