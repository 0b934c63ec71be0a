"""A simulated GPU that computes on the CPU, appears as `mps` or `cuda` and raises real device errors.

A tensor is on the device if its storage has the `on_accelerator` attribute, so views and
`parameter.data = ...` behave as on a real device. Calls are checked at the Python level, in the thread that
entered the simulation. Speed, memory limits and rounding are not simulated.
"""

import contextlib
import re
from unittest import mock

import torch
import torch._dynamo  # import before patching: it stores the functions that `simulate_accelerator` replaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_RANDOM_OPS = re.compile("rand|dropout|bernoulli|normal|uniform|multinomial|attention")
_CROSS_DEVICE_OPS = re.compile("(_foreach_)?copy_|_has_compatible_shallow_copy_type|(view|expand|reshape)_as")
_FEATURE_MAP_OPS = re.compile("conv2d|batch_norm|(avg|max)_pool2d")


@contextlib.contextmanager
def simulate_accelerator(device_type, *, bfloat16=True):
    """Make PyTorch detect one GPU of `device_type` (`mps` or `cuda`); yield its `SimulatedAccelerator`."""
    gpu = SimulatedAccelerator(torch.device(device_type, 0))
    patches = {
        "cuda.is_available": lambda: device_type == "cuda",
        "backends.mps.is_available": lambda: device_type == "mps",
        f"{device_type}.get_rng_state": lambda *_: gpu.generator.get_state(),
        f"{device_type}.set_rng_state": lambda state, *_: gpu.generator.set_state(state),
        "mps.manual_seed": gpu.generator.manual_seed,
    }
    if device_type == "cuda":
        patches |= {
            "accelerator.current_accelerator": lambda **_: None,  # otherwise optimizers query its stream
            "cuda.is_current_stream_capturing": lambda: False,
            "cuda.current_device": lambda: 0,
            "cuda.device_count": lambda: 1,
            "cuda.default_generators": [gpu.generator],
            "cuda.get_device_name": lambda *_: "simulated",
            "cuda.is_bf16_supported": lambda **_: bfloat16,
        }
    with contextlib.ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(f"torch.{name}", replacement))
        yield stack.enter_context(gpu)


class SimulatedAccelerator(TorchFunctionMode):
    """A function mode that simulates `device`. `calls` contains the names of the functions executed on it."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.generator = torch.Generator()
        self.calls = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = kwargs or {}
        if name == "__get__":
            return self._get_attribute(function.__self__.__name__, args[0], function(*args))
        if name == "_parse_to":
            return self._parse_to(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, *args, **kwargs)
        if name == "pin_memory" and self.device.type == "cuda" and not _is_on_device(args[0]):
            return args[0].clone()
        if name == "__set__" or _CROSS_DEVICE_OPS.fullmatch(name):
            return function(*args, **kwargs)
        tensors = _collect_tensors([*args, *kwargs.values()])
        on_device = any(map(_is_on_device, tensors))
        if name != "device" and kwargs.get("device") is not None:
            if on_device := self._matches_device(kwargs["device"]):
                kwargs = kwargs | {"device": _CPU}
            if name in ("as_tensor", "asarray") and (not tensors or on_device != _is_on_device(tensors[0])):
                return self._tag_storage(function(*args, **kwargs).clone(), on_device)
        elif on_device:
            _check_same_device(name, args, kwargs)
        return self._run_on_device(function, args, kwargs) if on_device else function(*args, **kwargs)

    def _run_on_device(self, function, args, kwargs):
        name = function.__name__
        self.calls.add(name)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator but found 'cpu'")
        with contextlib.ExitStack() as stack:
            if _RANDOM_OPS.search(name):
                stack.enter_context(self._use_device_generator())
            if torch.is_autocast_enabled(self.device.type):
                stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype(self.device.type)))
            result = function(*args, **kwargs)
        if self.device.type == "mps" and args:
            _check_mps_support(name, args, result)
        for tensor in _collect_tensors([result]):
            self._tag_storage(tensor, True)
        return result

    @contextlib.contextmanager
    def _use_device_generator(self):
        """Sample from the device's generator, which is independent of the CPU seed."""
        cpu_rng_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(cpu_rng_state)

    def _get_attribute(self, name, tensor, value):
        if not _is_on_device(tensor):
            return value
        if name == "grad" and value is not None:
            return self._tag_storage(value, True)
        return {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}.get(name, value)

    def _tag_storage(self, tensor, on_device):
        if on_device:
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
            tensor.untyped_storage().on_accelerator = True
        return tensor

    def _matches_device(self, device):
        return torch.device(device).type == self.device.type

    def _parse_to(self, *args, **kwargs):
        device, *options = torch._C._nn._parse_to(*args, **kwargs)
        return (self.device if any(map(_is_on_device, _collect_tensors(args))) else device, *options)

    def _move_tensor(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = self._parse_to(*([name] if name in ("cpu", "cuda") else args), **kwargs)
        on_device = _is_on_device(tensor) if device is None else self._matches_device(device)
        options = {
            "copy": copy or on_device != _is_on_device(tensor),
            "memory_format": layout or torch.preserve_format,
        }
        return self._tag_storage(tensor.to(None if on_device else device, dtype, **options), on_device)


def _collect_tensors(values):
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _collect_tensors(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def _is_on_device(tensor):
    return type(tensor) in (Tensor, nn.Parameter) and hasattr(tensor.untyped_storage(), "on_accelerator")


def _check_same_device(name, args, kwargs):
    """Raise if an operand is on the CPU, unless it is a scalar, an index or a value assigned to a slice."""
    operands = [*args, *kwargs.values()]
    if name in ("__getitem__", "__setitem__"):
        indexed_tensor, indices, *values = args
        if not _collect_tensors([indices]):
            return
        operands = [[indexed_tensor], *values]
    elif re.fullmatch(r"[a-z]\w*_|__i(add|sub|mul|truediv|and|or)__", name) and args:
        operands[0] = [args[0]]
    for operand in operands:
        is_scalar = isinstance(operand, Tensor) and operand.ndim == 0
        if not is_scalar and not all(map(_is_on_device, _collect_tensors([operand]))):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got a CPU tensor.")


def _check_mps_support(name, args, result):
    """Raise for calls that the MPS backend of torch 2.9 rejects or silently computes incorrectly."""
    if _FEATURE_MAP_OPS.fullmatch(name) and not all(map(Tensor.is_contiguous, _collect_tensors(args[:2]))):
        # pytorch#174345, #175189, #175190, #180984 and #192212
        raise RuntimeError(f"{name} on MPS may crash or return incorrect values for non-contiguous input.")
    if name.startswith("adaptive_"):
        size_pairs = list(zip(args[0].shape, _collect_tensors([result])[0].shape, strict=True))
        is_downsampling = all(in_size % out_size == 0 for in_size, out_size in size_pairs)
        is_upsampling = "avg" in name and all(out_size % in_size == 0 for in_size, out_size in size_pairs)
        # Real max pooling returns incorrect values instead of raising (pytorch#190064).
        if not (is_downsampling or is_upsampling):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
