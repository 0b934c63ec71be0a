"""Distributed training (DDP) in two processes, with the gloo backend on the loopback interface."""

import json
import os
import signal
import socket
import sys

import numpy as np
import pytest
import torch
from torch.distributed.run import main as torchrun
from torch.utils.data import DataLoader, TensorDataset

from tests.datasets.cache.test_features import CPU, create_store
from tests.engine.helpers import make_engine, make_images, make_network, make_tensors
from tests.engine.subprocesses import TWO_STAGE_RECIPE, ChildProcess, run_cli
from visionkit import build
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.engine import Checkpoint, EarlyStopping, GradientClipping
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import TrainingError
from visionkit.utils.csv_files import read_csv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the Linux loopback interface name")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_workers(log_directory, function, *arguments, rank1_arguments=None):
    """Run `function` in two processes with torchrun's environment; return each exit status and output."""
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": 2,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    workers = [
        ChildProcess(
            log_directory / f"{rank}.log",
            function,
            *rank_arguments,
            RANK=rank,
            LOCAL_RANK=rank,
            **environment,
        )
        for rank, rank_arguments in enumerate([arguments, rank1_arguments or arguments])
    ]
    return [worker.wait() for worker in workers]


def make_multilabel_tensors(count, seed=0):
    inputs, labels = make_tensors(count, seed)
    return inputs, torch.tensor([[1, 1, 0], [0, torch.nan, 0], [0, 1, 1]])[labels]


class IndexWeightedLoss:
    uses_indices = True

    def __call__(self, logits, targets, indices=None):
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return (losses if indices is None else losses * (indices % 2)).mean()


# Each factory returns (training data, Engine options).
SCENARIOS = {
    "sample indices": lambda: (make_tensors(25), {"loss": IndexWeightedLoss()}),
    "unequal shards": lambda: (
        make_tensors(25),
        {"loss": build("loss", "class_weighted", weights=[1, 5, 2])},
    ),
    "accumulation": lambda: (make_tensors(30), {"batch_size": 5, "accumulation": 4}),
    "multi-label": lambda: (
        make_multilabel_tensors(25),
        {"loss": build("loss", "binary_cross_entropy", positive_weights="balanced")},
    ),
    "loader": lambda: (DataLoader(TensorDataset(*make_tensors(25)), 7, shuffle=True), {}),
    "image augmentation": lambda: (make_images(25), {"augmentations": [build("augmentation", "affine")]}),
    "batch augmentation": lambda: (
        make_images(25),
        {"augmentations": [build("augmentation", "mixup")], "oversample": True},
    ),
}


def train_scenarios(output_directory):
    """Train each scenario without distributed code; the rank only sets the initial weights and file name."""
    rank = os.environ.get("RANK", "single")
    results = {}
    for name, make_scenario in SCENARIOS.items():
        data, options = make_scenario()
        batch_sizes = []

        def record_batch_size(layer, inputs, batch_sizes=batch_sizes):
            if layer.training:
                batch_sizes.append(len(inputs[0]))

        model = make_network(norm=False, dropout=0, seed=int(rank == "1"))
        model.register_forward_pre_hook(record_batch_size)
        callbacks = [GradientClipping(), EarlyStopping(2, min_delta=9), Checkpoint(output_directory / name)]
        engine = make_engine(model, *callbacks, optimizer=torch.optim.SGD(model.parameters(), 0.3), **options)
        make_validation_data = make_multilabel_tensors if name == "multi-label" else make_tensors
        history = engine.train(data, 9, val=make_validation_data(7, seed=1))
        test_result = engine.test(make_images(11, seed=2))
        results[name] = {
            "weights": model.state_dict(),
            "losses": history["train_loss"] + history["val_loss"],
            "sample_count": sum(batch_sizes),
            "logits": torch.from_numpy(test_result.logits),
        }
    torch.save(results, output_directory / f"{rank}.pt")


@pytest.fixture(scope="module")
def process_results(tmp_path_factory):
    single_directory = tmp_path_factory.mktemp("single")
    distributed_directory = tmp_path_factory.mktemp("distributed")
    train_scenarios(single_directory)
    for status, output in run_workers(distributed_directory, train_scenarios, distributed_directory):
        assert status == 0, output
    paths = (single_directory / "single.pt", distributed_directory / "0.pt", distributed_directory / "1.pt")
    return [torch.load(path) for path in paths]


@pytest.mark.parametrize("name", SCENARIOS)
def test_distributed_training_matches_single_process(process_results, name):
    expected, rank0_result, rank1_result = (dict(results[name]) for results in process_results)
    sample_counts = [result.pop("sample_count") for result in (expected, rank0_result, rank1_result)]
    assert max(sample_counts[1:]) <= 0.65 * sample_counts[0]
    assert len(expected["losses"]) == 2 * 3  # early stopping after 3 epochs
    assert len(expected["logits"]) == 11
    torch.testing.assert_close(rank0_result, rank1_result, rtol=0, atol=0)
    torch.testing.assert_close(rank0_result, expected, rtol=0, atol=1e-5)


def assert_data_mismatch_raises(seed):
    loader = DataLoader(
        TensorDataset(*make_tensors()), 8, True, generator=torch.Generator().manual_seed(seed)
    )
    with pytest.raises(TrainingError, match="Processes 0 and 1 differ in: the first batch"):
        make_engine(make_network()).train(loader, 1)
    with pytest.raises(TrainingError, match="Processes 0 and 1 differ in: data"):
        make_engine(make_network()).train(make_images(seed=seed), 1)


def test_train_rejects_data_mismatch_between_processes(tmp_path):
    for status, output in run_workers(tmp_path, assert_data_mismatch_raises, 0, rank1_arguments=[1]):
        assert status == 0, output


class RecordingPool(torch.nn.Module):
    batch_sizes = []  # noqa: RUF012

    def forward(self, images):
        self.batch_sizes.append(len(images))
        return images.mean(dim=(2, 3))


def assert_features_are_sharded(directory):
    processes = DistributedContext(CPU)
    rank = processes.rank
    indices = np.arange(1, 75)  # 5 batches

    def get_features(cache_name, **options):
        """Return the rows of `indices`, and the number of full batches that this rank computed."""
        os.environ["VISIONKIT_CACHE"] = str(directory / cache_name)
        store = create_store(range(76))
        RecordingPool.batch_sizes.clear()
        options = {"indices": indices, "processes": processes} | options
        features = get_frozen_features(store, RecordingPool(), store.audit_preprocessing, CPU, **options)
        return features[options["indices"]].tobytes(), RecordingPool.batch_sizes.count(16)

    expected, _ = get_features(f"single{rank}", processes=None)
    assert get_features("shared") == (expected, [3, 2][rank])
    assert get_features("shared") == (expected, 0)
    assert get_features(f"separate{rank}") == (expected, [3, 2][rank])
    assert get_features(["shared", "empty"][rank]) == (expected, [3, 2][rank])
    # Each rank verifies one cached batch, and the union of the missing rows is 2 batches.
    get_features(f"partial{rank}", indices=indices[[slice(16, None), slice(-16)][rank]], processes=None)
    assert get_features(f"partial{rank}") == (expected, 2)
    assert get_features(f"mismatch{rank}", indices=indices[rank:])[1] == 5
    os.environ["VISIONKIT_CACHE_GB"] = "0"
    assert get_features("full") == (expected, [3, 2][rank])


def test_sharded_features_equal_single_process_features(tmp_path):
    for status, output in run_workers(tmp_path, assert_features_are_sharded, tmp_path):
        assert status == 0, output


def test_killed_worker_terminates_job_and_resume_is_byte_identical(photos, tmp_path):
    recipe_path = tmp_path / "two_stage.toml"
    recipe_path.write_text(TWO_STAGE_RECIPE)
    base_command = ["train", photos, "--recipe", recipe_path, "--device", "cpu", "--resume", "--out"]
    reference_command = [*base_command, tmp_path / "uninterrupted"]
    command = [*base_command, tmp_path / "interrupted"]
    (status, output), rank1_result = run_workers(tmp_path, run_cli, reference_command)
    assert (status, rank1_result) == (0, (0, "")), output

    kill_arguments = [command, signal.SIGKILL, "TrainingLoop._train_step", 9]
    (status, output), _ = run_workers(tmp_path, run_cli, command, rank1_arguments=kill_arguments)
    assert status == 1
    assert "Another process has exited" in output
    assert "Traceback" not in output
    assert [status for status, _ in run_workers(tmp_path, run_cli, command)] == [0, 0]
    run_names = ("uninterrupted", "interrupted")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in run_names}) == 1

    command_without_resume = [argument for argument in reference_command if argument != "--resume"]
    for status, output in run_workers(tmp_path, run_cli, command_without_resume):
        assert status == 1
        assert "already contains a run" in output


@pytest.fixture(scope="module")
def torchrun_result(photos, tmp_path_factory):
    """The run directory and output of a cross-validated run whose workers print thread names at exit."""
    directory = tmp_path_factory.mktemp("torchrun")
    (directory / "script.py").write_text(
        "import atexit, pathlib, runpy\n"
        "task_directory = pathlib.Path('/proc/self/task')\n"
        "@atexit.register\n"
        "def print_thread_names():\n"
        "    print('threads:', *(path.read_text() for path in task_directory.glob('*/comm')))\n"
        "runpy.run_module('visionkit', run_name='__main__')\n"
    )
    port = find_free_port()
    # Forked workers do not import torch again.
    launcher = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --start-method fork"
    run_directory = directory / "run"
    command = ["train", photos, "--out", run_directory, "--epochs", "2", "--folds", "2", "--device", "cpu"]
    arguments = [*launcher.split(), "--run-path", *map(str, [directory / "script.py", *command])]
    status, output = ChildProcess(directory / "log", torchrun, arguments, GLOO_SOCKET_IFNAME="lo").wait()
    assert status == 0, output
    return run_directory, output


def test_torchrun_cross_validates_default_recipe(torchrun_result):
    run_directory, output = torchrun_result
    assert output.count("report.html") == output.count("Fold 1 of 2") == 1
    assert json.loads((run_directory / "metrics.json").read_text())["test"]["n"] == 9
    paths = [row["path"] for row in read_csv(run_directory / "out_of_fold.csv")]
    assert len(paths) == len(np.unique(paths)) == 60


def test_process_group_threads_stop_before_exit(torchrun_result):
    """A gloo thread that is still running at exit can abort the process."""
    _, output = torchrun_result
    assert output.count("threads:") == 2
    assert "pt_gloo" not in output


def test_distributed_training_cross_fits_patch_head(make_photos, tmp_path):
    data_directory = make_photos(tmp_path / "data", size=72)
    options = ["--model", "mobilenet_patches", "--image-size", "64", "--device", "cpu"]
    options += ["--set", 'stages=[{name = "patch head", passes = 4}]']
    command = ["train", data_directory, *options, "--out", tmp_path / "run"]
    (status, output), rank1_result = run_workers(tmp_path, run_cli, command)
    assert (status, rank1_result) == (0, (0, "")), output
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test"]["accuracy"] == 1
