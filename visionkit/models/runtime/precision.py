"""Enforcement of IEEE float32 precision, instead of TF32, during inference."""

import contextlib
import threading
from collections.abc import Iterator
from operator import attrgetter

import torch

_BACKEND_NAMES = ("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv", "mkldnn.matmul")
_BACKENDS = attrgetter(*_BACKEND_NAMES)(torch.backends)
_lock = threading.Lock()
# One entry per open `disable_tf32` context. The last context to exit restores the process-wide settings.
_restore_stacks: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, which cuDNN uses by default, and the effect of `set_float32_matmul_precision`."""
    with _lock:
        _restore_stacks.append(restore_stack := contextlib.ExitStack())
        for backend in _BACKENDS:
            restore_stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # Reading a legacy flag, as `cudnn.flags` does, raises if it conflicts with `fp32_precision`.
        with contextlib.suppress(RuntimeError):
            restore_stack.callback(
                setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32
            )
            torch.backends.cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            restore_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in _BACKENDS:
            backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            _restore_stacks.pop().close()
