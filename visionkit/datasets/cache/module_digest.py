"""A process-independent hash of everything that determines a module's outputs.

It covers weights, buffers, attributes, hooks and code, and for user code also closures and globals.
The packages in `_LIBRARIES` are identified by name and version, which keeps the traversal short.
"""

import enum
import functools
import hashlib
import sys
import types
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = {"numpy", "timm", "torch", "torchvision", "visionkit", *sys.stdlib_module_names}
_PRIMITIVE_TYPES = (
    types.NoneType, int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.generic,
    torch.dtype, torch.device,
)  # fmt: skip
# Outputs are always computed in eval mode, and the other attributes are metadata that do not affect them.
_IGNORED_ATTRIBUTES = {"training", "pretrained_cfg", "default_cfg", "_is_full_backward_hook"}


def compute_module_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    pending_values: list[Any] = [module]
    # `visited_by_id` holds a reference to each object, so that its id cannot be reused.
    visited_by_id: dict[int, tuple[int, Any]] = {}
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, _PRIMITIVE_TYPES):
            digest.update(f"{value!r};".encode(errors="backslashreplace"))
        elif id(value) in visited_by_id:
            digest.update(f"@{visited_by_id[id(value)][0]};".encode())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape};".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            # Hash these types by value only, because the object identity of equal values is arbitrary.
            if not isinstance(value, tuple | frozenset | Tensor):
                visited_by_id[id(value)] = len(visited_by_id), value
            children = list(_get_children(value))
            digest.update(f"{type(value).__name__}[{len(children)}];".encode())
            pending_values += children
    return digest.hexdigest()


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor):
        dense_tensor = value.detach().cpu().to_dense().contiguous()
        return (
            str(dense_tensor.dtype),
            tuple(dense_tensor.shape),
            dense_tensor.reshape(-1).view(torch.uint8).numpy(),
        )
    if isinstance(value, nn.Module):
        return _get_module_children(value)
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, type):
        return _get_class_children(value)
    if isinstance(value, types.FunctionType):
        return _get_function_children(value)
    return _get_object_children(value)


def _get_module_children(module: nn.Module) -> Iterable[Any]:
    yield from (type(module), type(module).forward)
    for name, value in sorted(vars(module).items()):
        if name.startswith("_") and "hooks" in name and isinstance(value, Mapping):
            # Hooks are keyed by a process-wide counter, so only their values are hashed.
            yield from (name, list(value.values())) if value and name.startswith("_forward") else ()
        elif name not in _IGNORED_ATTRIBUTES:
            yield from (name, value)


def _get_class_children(cls: type) -> Iterable[Any]:
    if library := _get_library_version(cls.__module__):
        return cls.__module__, cls.__qualname__, library
    # Python adds some dunder attributes lazily, such as `__slotnames__` on the first copy.
    members = [item for item in vars(cls).items() if not item[0].startswith("__") or callable(item[1])]
    return cls.__qualname__, cls.__bases__, members


def _get_function_children(function: types.FunctionType) -> Iterable[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, function.__closure__)
    if not _get_library_version(function.__globals__.get("__name__")):
        names = _collect_referenced_names(function.__code__) & function.__globals__.keys()
        yield from ((name, function.__globals__[name]) for name in sorted(names))


def _get_object_children(value: Any) -> Iterable[Any]:
    match value:
        case types.CodeType():
            return value.co_code, value.co_consts, value.co_names
        case types.CellType():
            return [] if value == types.CellType() else [value.cell_contents]
        case types.MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.ModuleType() | types.BuiltinFunctionType() | types.MethodDescriptorType() | np.ufunc():
            return [value.__name__]
    # Standard library objects, such as loggers and files, reference the state of the whole process.
    is_stdlib = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_stdlib and not isinstance(value, types.SimpleNamespace | Namespace):
        return type(value), getattr(value, "__wrapped__", None)
    return type(value), object.__getstate__(value)  # includes `__slots__`


def _collect_referenced_names(code: types.CodeType) -> set[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_collect_referenced_names, nested_code))


def _get_library_version(module_name: str | None) -> str | None:
    """Return the name and version of the package of `module_name`, or None if it is not in `_LIBRARIES`."""
    package = (module_name or "").partition(".")[0]
    if package not in _LIBRARIES:
        return None
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}"
