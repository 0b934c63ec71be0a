"""Device selection, and detection of errors caused by the device instead of the model."""

import os
import shutil
import warnings
from collections.abc import Callable

import torch

from visionkit.errors import OptionError, TrainingError, VisionkitError, VisionkitWarning
from visionkit.utils import progress

_INSTALL_HINT = "Install a PyTorch build for this GPU and driver: https://pytorch.org/get-started/locally/"


def select_device(request: str | torch.device = "auto") -> torch.device:
    """Return the requested device. "auto" selects the first usable one of CUDA, MPS and the CPU."""
    availability_checks: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    device_name = request
    if request == "auto":
        device_name = next(
            device_type for device_type, is_available in availability_checks.items() if is_available()
        )
    device_type, _, index = str(device_name).partition(":")
    if device_type not in availability_checks or (index and not index.isdigit()):
        raise OptionError(f"`device` must be auto, cpu, mps, cuda or cuda:N; got {request!r}.")
    if not availability_checks[device_type]():
        raise OptionError(f"The device {request} is not available to PyTorch. Set `device` to auto or cpu.")
    if device_type == "cpu":
        return torch.device(device_type)
    device = _resolve_cuda_device(index) if device_type == "cuda" else torch.device(device_type)
    try:  # `is_available` is also true for a GPU without compiled kernels, and in a macOS virtual machine
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        message = f"PyTorch cannot use the GPU {device} ({_get_first_line(error)})."
        if device_type == "cuda" and not is_out_of_memory(error):
            message += f" {_INSTALL_HINT}"
        if request != "auto" or "LOCAL_RANK" in os.environ:  # all DDP ranks need the same device type
            raise OptionError(message) from error
        warnings.warn(f"Falling back to the CPU. {message}", VisionkitWarning, stacklevel=2)
        return torch.device("cpu")
    return device


def select_and_log_device(request: str | torch.device) -> torch.device:
    """Call `select_device` and log the result, so that a fallback to the CPU is visible."""
    device = select_device(request)
    if device.type == "cuda":
        progress.log_message(f"Using the GPU {device}, {torch.cuda.get_device_name(device)}.")
    elif device.type == "mps":
        progress.log_message("Using Apple's GPU.")
    elif request == "auto" and _has_undetected_gpu():
        reason = "An NVIDIA driver is installed, but PyTorch detects no GPU."
        progress.log_message(f"Using the CPU. {reason} {_INSTALL_HINT}")
    else:
        progress.log_message("Using the CPU.")
    return device


def raise_if_device_error(error: Exception) -> None:
    """Raise `TrainingError` if `error` comes from the device, so that it is not attributed to the model."""
    if isinstance(error, VisionkitError):
        return
    if is_out_of_memory(error):
        raise TrainingError(
            f"The device ran out of memory ({_get_first_line(error)}). Close other programs that use it, "
            "or use a smaller model, image size or batch size."
        ) from error
    if isinstance(error, torch.AcceleratorError) or "MPS" in str(error):
        raise TrainingError(
            f"The GPU cannot run this model ({_get_first_line(error)}). Set `device` to cpu."
        ) from error


def _resolve_cuda_device(index: str) -> torch.device:
    gpu_index = int(index or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if gpu_index >= (gpu_count := torch.cuda.device_count()):
        raise OptionError(
            f"The device cuda:{gpu_index} does not exist: PyTorch detects {gpu_count} GPUs. "
            "Set `device` to auto or a lower index."
        )
    return torch.device("cuda", gpu_index)


def _has_undetected_gpu() -> bool:
    has_device_filter = "CUDA_VISIBLE_DEVICES" in os.environ
    return not (has_device_filter or torch.cuda.is_available()) and shutil.which("nvidia-smi") is not None


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an OOM error. The CUDA driver, MPS and the CPU report it only as text."""
    oom_messages = ("out of memory", "can't allocate memory", "not enough memory")
    is_oom_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_oom_type or any(phrase in str(error) for phrase in oom_messages)


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
