"""Test subprocesses, started from a fork server so that torch is imported only once."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from tests import speedups
from visionkit.cli import main

TWO_STAGE_RECIPE = """
epochs = 3
batch_size = 8
augmentations = [{name = "flip"}, {name = "rotate"}, {name = "mixup"}]
callbacks = [{name = "cosine_lr", warmup = 0.2}, {name = "early_stopping", patience = 5}]
model = {name = "compact_convnet", width = 4, dropout = 0.2}
preprocessing = {size = 16}
checkpoint = {every_seconds = 0.0, tolerance = 2.0}  # the tolerance makes the last epoch the best one
stages = [{name = "head", epochs = 1, freeze = true, augmentations = []}, {name = "tune", freeze = false}]
"""
_PRELOADED_MODULES = [
    __name__,
    "torch._dynamo",
    "visionkit.workflows.train",
    "visionkit.augmentations.per_image",
    "visionkit.models.architectures.compact",
    "visionkit.models.backbones.pretrained",
    "visionkit.report.figures",
]


class ChildProcess:
    """Run `function(*arguments)` in a subprocess, redirecting stdout and stderr to `log_path`."""

    def __init__(self, log_path, function, *arguments, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED_MODULES)
        self._log_path = Path(log_path)
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self.process = context.Process(target=_run_child, args=(log_path, environment, function, arguments))
        self.process.start()

    def wait(self):
        """Wait for the process and return its exit status (negative for a signal) and output."""
        self.process.join(240)
        timed_out = self.process.is_alive()
        if timed_out:
            self.process.kill()
        assert not timed_out, self._log_path.read_text()
        return self.process.exitcode, self._log_path.read_text()


def _run_child(log_path, environment, function, arguments):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log_path, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    speedups.patch_slow_operations(pytest.MonkeyPatch())
    with speedups.enable_full_reports(False):
        function(*arguments)


def run_cli(arguments, signal_number=None, function_name="", call_count=1):
    """Run the CLI, sending `signal_number` to this process at call `call_count` of `function_name`.

    If `function_name` is empty, calls to every function in the package are counted.
    """

    def trace_call(frame, event, _):
        nonlocal call_count
        code = frame.f_code
        if (
            event == "call"
            and frame.f_globals.get("__name__", "").startswith("visionkit.")
            and (code.co_qualname == function_name or (not function_name and code.co_name.isidentifier()))
        ):
            call_count -= 1
            if not call_count:
                os.kill(os.getpid(), signal_number)

    sys.argv = ["visionkit", *map(str, arguments)]
    if signal_number is not None:
        sys.settrace(trace_call)
    main()
