"""Measurement of an ONNX model's latency on one CPU core."""

import time
import timeit
from collections.abc import Callable

import numpy as np

from visionkit.deploy.onnx.runtime import OnnxSession


def measure_cpu_milliseconds(function: Callable[[], object]) -> float:
    """Return this thread's mean CPU time for a call. Unlike wall time, it omits waiting for a busy core."""
    function()  # the first call allocates memory
    call_count, seconds = timeit.Timer(function, timer=time.thread_time).autorange()
    return 1000 * seconds / call_count


def measure_single_core_latency(content: bytes, inputs: np.ndarray) -> float:
    """Return the milliseconds for the first of the (num_samples, ...) `inputs`, without decoding."""
    session = OnnxSession(content, thread_count=1)
    return measure_cpu_milliseconds(lambda: session(inputs[:1]))
