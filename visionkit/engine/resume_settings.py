"""The settings that must match when a run resumes, and across distributed processes."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from visionkit.datasets import ImageDataset
from visionkit.engine.inputs import EngineData, TensorData
from visionkit.images import Preprocessing
from visionkit.registry import get_registry, get_spec
from visionkit.registry.core import get_signature
from visionkit.utils.schema import encode_record, get_stored_name

_PRIMITIVE_TYPES = bool | int | float | str
# These options select a kernel and do not affect the result.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable", "differentiable")
_HASHED_ROW_COUNT = 256


def describe_component(kind: str, component: object) -> str:
    """Return the stored description of a loss, augmentation or callback, including its options."""
    if description := getattr(component, "resume_description", None):
        return str(description)
    if spec := get_spec(component):
        # Omit default values: a stored recipe lists them explicitly, but the original run may not have.
        defaults = {
            name: param.default for name, param in get_registry(kind).get_parameters(spec.name).items()
        }
        overrides = (
            f"{name}={_to_json(value)}"
            for name, value in sorted(spec.options.items())
            if name not in defaults or _to_json(value) != _to_json(defaults[name])
        )
        return f"{spec.name}({', '.join(overrides)})"
    parameters = get_signature(type(component).__init__).parameters
    options = {name: getattr(component, name, None) for name in parameters}
    primitives = {name: value for name, value in options.items() if isinstance(value, _PRIMITIVE_TYPES)}
    return f"{getattr(component, '__name__', get_stored_name(component))} {primitives or ''}".rstrip()


def _to_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=get_stored_name)


def describe_model(model: nn.Module) -> str:
    weight_count = sum(tensor.numel() for tensor in model.state_dict().values())
    return f"{get_stored_name(model)} with {weight_count:,} weights"


def describe_preprocessing(preprocessing: Preprocessing) -> str:
    """Return the stored description of `preprocessing`. `describe_window` covers its `window`."""
    options = (f"{key}={value!r}" for key, value in encode_record(preprocessing).items() if key != "window")
    return f"{get_stored_name(preprocessing)}({', '.join(options)})"


def describe_window(preprocessing: Preprocessing | None) -> str | None:
    windows = preprocessing.window if preprocessing else ""
    return None if isinstance(windows, str) else "; ".join(map(str, windows))


def describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    groups = optimizer.param_groups
    weight_count = sum(param.numel() for group in groups for param in group["params"] if param.requires_grad)
    class_name = type(optimizer).__name__
    return {
        "the optimizer": f"{class_name} training {weight_count:,} weights in {len(groups)} groups",
        **{
            f"the optimizer's {name}": repr(value)
            for name, value in optimizer.defaults.items()
            if name not in _KERNEL_OPTIONS and isinstance(value, _PRIMITIVE_TYPES | tuple)
        },
    }


def compute_fingerprint(data: EngineData) -> str:
    """Return a hash of `data`. Tensors, torch datasets and loaders are hashed without reading image files."""
    if isinstance(data, ImageDataset):
        return data.fingerprint
    digest = hashlib.sha256()
    for source in (data.inputs, data.labels) if isinstance(data, TensorData) else (data,):
        for chunk in _iterate_hash_inputs(source):
            digest.update(chunk)
    return digest.hexdigest()


def _iterate_hash_inputs(source: Any) -> Iterator[bytes]:
    if isinstance(source, Tensor):
        rows = source[:: max(1, len(source) // _HASHED_ROW_COUNT)] if source.ndim > 1 else source
        yield rows.detach().cpu().float().numpy().tobytes()
    elif isinstance(source, np.ndarray | list | tuple | range):
        yield repr(source.tolist() if isinstance(source, np.ndarray) else source).encode()
    elif source is not None:
        if hasattr(source, "dataset"):
            yield from _iterate_hash_inputs(source.dataset)
        elif hasattr(source, "__len__"):
            yield str(len(source)).encode()
        indices = getattr(getattr(source, "sampler", source), "indices", None)
        for member in (indices, getattr(source, "targets", None), *getattr(source, "tensors", ())):
            yield from _iterate_hash_inputs(member)
