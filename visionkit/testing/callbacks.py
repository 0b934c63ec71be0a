"""Conformance checks for callbacks."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.engine import Callback, Checkpoint, Engine, State
from visionkit.engine.callbacks.base import SaveEvent
from visionkit.errors import format_suggestion
from visionkit.registry import build
from visionkit.testing.contract import ComponentUnderTest, describe_value, require_condition, use_fixed_seed

_EPOCHS = 4
_INTERRUPTION_EPOCH = 2
_RUN_DIRECTORY_NAME = "checked-run"


def check_callback(callback: Any, /, **options: Any) -> None:
    """Check that a callback's hooks are valid and run, and that a resumed run matches an uninterrupted run.

    A small model is trained three times, each in a temporary working directory, so files that the callback
    writes to relative paths are deleted.

    Args:
        callback: A registered name, a factory or an instance.
        **options: The factory's options.
    """
    subject = ComponentUnderTest("callback", callback, options)
    with tempfile.TemporaryDirectory() as root:
        baseline_dir, checkpoint_dir, resume_dir = (Path(tempfile.mkdtemp(dir=root)) for _ in range(3))
        with contextlib.chdir(baseline_dir):
            instance = subject.create_typed_instance(Callback, "a visionkit.engine.Callback")
            _check_hooks(subject, instance)
            with subject.check_clause("complete a training run"):
                baseline_values = _run_training(instance)
        clause = "return a dictionary of numbers, strings, lists and tensors from `state_dict`"
        with contextlib.chdir(checkpoint_dir), subject.check_clause(clause):
            callback_state = instance.state_dict()
            require_condition(isinstance(callback_state, dict), f"Got {describe_value(callback_state)}.")
            repeated_values = _run_training(
                subject.create_instance(), Checkpoint(_RUN_DIRECTORY_NAME), _SnapshotCallback(resume_dir)
            )
        clause = "save and restore its state in `state_dict` and `load_state_dict`, so that resuming is exact"
        with contextlib.chdir(resume_dir), subject.check_clause(clause):
            resumed_values = _run_training(
                subject.create_instance(), Checkpoint(_RUN_DIRECTORY_NAME), resume=True
            )
            for name, expected_value in baseline_values.items():
                # Skip values that differ even between uninterrupted runs, such as timestamps.
                if repeated_values.get(name) == expected_value:
                    actual_value = resumed_values.get(name)
                    message = f"{name} is {actual_value} after resuming, not {expected_value}."
                    require_condition(actual_value == expected_value, message)


def _check_hooks(subject: ComponentUnderTest, callback: Callback) -> None:
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    with subject.check_clause("define only hooks that the Engine calls"):
        for name in dir(type(callback)):
            if name.startswith("on_"):
                require_condition(name in hooks, f"Unknown hook {name}.{format_suggestion(name, hooks)}")


class _SnapshotCallback(Callback):
    """A callback that copies the working directory mid-run to simulate an interruption."""

    def __init__(self, snapshot_directory: Path) -> None:
        self._snapshot_directory = snapshot_directory

    def on_save(self, state: State, moment: SaveEvent) -> None:
        if moment == "epoch" and state.epoch <= _INTERRUPTION_EPOCH:
            ignore = shutil.ignore_patterns(".lock")
            shutil.copytree(".", self._snapshot_directory, ignore=ignore, dirs_exist_ok=True)


@use_fixed_seed()
def _run_training(callback: Callback, *other_callbacks: Callback, resume: bool = False) -> dict[str, str]:
    """Train, and return the history and primitive attributes as strings, so that NaN compares equal."""
    images = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
    dataset = ImageDataset(images, np.arange(len(images)) % 2).resplit(duplicates="exact")
    model = build("model", "compact_convnet", num_classes=2, image_size=8, width=4)
    engine = Engine(model, callbacks=[callback, *other_callbacks], batch_size=8, device="cpu", progress=False)
    history = engine.train(dataset, _EPOCHS, resume=resume)
    columns = {f"History column {name}": history[name] for name in history.columns if "seconds" not in name}
    attributes = {f"self.{name}": value for name, value in vars(callback).items() if _is_primitive(value)}
    return {name: repr(value) for name, value in (attributes | columns).items()}


def _is_primitive(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | str) for item in items)
