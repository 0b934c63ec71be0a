"""Loading of pretrained weights from a file into a module. File contents are never executed as code."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from visionkit.errors import ModelError
from visionkit.models.classifier import add_version_metadata

StateDict = dict[str, Tensor]

_RANDOM_INITIALIZERS = {
    "uniform_",
    "normal_",
    "kaiming_uniform_",
    "kaiming_normal_",
    "trunc_normal_",
    "erfinv_",
}


def read_weights(path: str | Path) -> StateDict:
    """Read the tensors of a safetensors file, or of a state dict saved by `torch.save`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ModelError(f"Weights file not found: {path}. Pass a .safetensors, .pt or .pth file.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
        state_dict = next((content[key] for key in ("state_dict", "model") if key in content), content)
        return {name.removeprefix("module."): tensor.detach() for name, tensor in state_dict.items()}
    except Exception as error:  # a corrupt file can raise almost any exception type
        raise ModelError(
            f"{path} is corrupt, or contains objects other than tensors. Download it again, or save it with "
            "torch.save(model.state_dict(), path)."
        ) from error


def drop_prefixed_keys(state_dict: StateDict, *prefixes: str) -> StateDict:
    return {name: tensor for name, tensor in state_dict.items() if not name.startswith(prefixes)}


def load_module_state(module: nn.Module, state_dict: StateDict) -> None:
    module.load_state_dict(add_version_metadata(state_dict, "", module))


class NanInitMode(TorchFunctionMode):
    """A torch function mode that initializes parameters with NaN instead of random values.

    This is faster, and identifies the parameters that a weights file did not overwrite.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _RANDOM_INITIALIZERS:
            return func(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().fill_(torch.nan)
        return tensor
