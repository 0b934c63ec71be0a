"""The component registry's public functions: `build`, `register` and `names`."""

from __future__ import annotations

import contextlib
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from visionkit.errors import UnknownNameError, format_suggestion
from visionkit.registry.core import Factory, Registry, get_signature, pluralize_kind
from visionkit.registry.pretrained_cfg import read_pretrained_cfg

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from visionkit.augmentations import Augmentation
    from visionkit.datasets import FormatReader, ImageDataset
    from visionkit.deploy import Exporter
    from visionkit.engine import Callback
    from visionkit.images import Preprocessing
    from visionkit.tasks import Task

KINDS = (
    "dataset", "model", "loss", "augmentation", "optimizer", "callback", "exporter", "recipe", "task",
    "candidate", "format",
)  # fmt: skip

_BUILT_IN_INDEX = tomllib.loads(Path(__file__).with_name("built_ins.toml").read_text(encoding="utf-8"))
_REGISTRIES = {kind: Registry(kind, _BUILT_IN_INDEX.get(kind, {})) for kind in KINDS}


@dataclass(frozen=True)
class ComponentSpec:
    """A component's build arguments. `build` attaches them as `spec`, so a saved run can rebuild it."""

    name: str
    options: Mapping[str, Any]
    provider: str | None = None
    preprocessing: Preprocessing | None = None


def get_registry(kind: str) -> Registry:
    """Return the registry for `kind`, which may be singular or plural."""
    for singular in KINDS:
        if kind in (singular, pluralize_kind(singular)):
            return _REGISTRIES[singular]
    raise UnknownNameError(
        f"Unknown kind {kind!r}.{format_suggestion(kind, KINDS)} Valid kinds: {', '.join(KINDS)}."
    )


def register[FactoryT: Factory](kind: str, name: str) -> Callable[[FactoryT], FactoryT]:
    """Return a decorator that registers a function or class under `name` and returns it unchanged.

    The factory's signature is its schema: `build` rejects any other option.

    Raises:
        DuplicateNameError: `name` is already registered by a built-in, a plugin or other user code.
    """

    def register_factory(factory: FactoryT) -> FactoryT:
        get_registry(kind).add_factory(name, factory)
        return factory

    return register_factory


def names(kind: str) -> list[str]:
    """Return all registered names of `kind`, including those of plugins, without importing them."""
    return get_registry(kind).list_names()


def get_spec(component: object) -> ComponentSpec | None:
    spec = getattr(component, "spec", None)
    return spec if isinstance(spec, ComponentSpec) else None


@overload
def build(kind: Literal["dataset"], name: str, /, **options: Any) -> ImageDataset: ...
@overload
def build(kind: Literal["model", "loss"], name: str, /, **options: Any) -> nn.Module: ...
@overload
def build(kind: Literal["augmentation"], name: str, /, **options: Any) -> Augmentation: ...
@overload
def build(kind: Literal["optimizer"], name: str, /, **options: Any) -> Optimizer: ...
@overload
def build(kind: Literal["callback"], name: str, /, **options: Any) -> Callback: ...
@overload
def build(kind: Literal["exporter"], name: str, /, **options: Any) -> Exporter: ...
@overload
def build(kind: Literal["recipe"], name: str, /, **options: Any) -> Path | Mapping[str, Any]: ...
@overload
def build(kind: Literal["task"], name: str, /, **options: Any) -> Task: ...
@overload
def build(kind: Literal["format"], name: str, /, **options: Any) -> FormatReader: ...
@overload
def build(kind: str, name: str, /, **options: Any) -> Any: ...
def build(kind: str, name: str, /, **options: Any) -> Any:
    """Build the component that is registered under `name`.

    Args:
        kind: `dataset`, `model`, `loss`, `augmentation`, `optimizer`, `callback`, `exporter`, `recipe`,
            `task`, `candidate` or `format`.
        name: One of `names(kind)`, or a prefix such as `timm/` followed by a name from that library.
        **options: The arguments of the component's factory.

    Example:
        >>> build("loss", "focal", gamma=1.0).spec.options
        {'gamma': 1.0}

    Raises:
        UnknownNameError: `name` is not registered.
        OptionError: An option is unknown or missing.
        PluginError: The plugin that provides `name` failed to load.
    """
    registry = get_registry(kind)
    registry.check_options(name, options)
    factory = registry.get_factory(name)
    component = factory(**options)
    preprocessing = resolve_preprocessing(component, factory, options) if registry.kind == "model" else None
    spec = ComponentSpec(name, options, registry.get_provider(name), preprocessing)
    with contextlib.suppress(AttributeError):  # a component with `__slots__` cannot store `spec`
        object.__setattr__(component, "spec", spec)
    return component


def resolve_preprocessing(model: object, factory: Factory, options: Mapping[str, Any]) -> Preprocessing:
    """Return `model.preprocessing`, or else timm's `pretrained_cfg` or ImageNet's settings.

    The options `image_size` and `in_channels` override `pretrained_cfg` and ImageNet's settings.
    """
    from visionkit.images import Preprocessing

    if isinstance(preprocessing := getattr(model, "preprocessing", None), Preprocessing):
        return preprocessing
    parameters = get_signature(factory).parameters.values()
    arguments = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    } | dict(options)
    overrides = {"size": arguments.get("image_size"), "channels": arguments.get("in_channels")}
    fields: dict[str, Any] = {field: value for field, value in overrides.items() if value is not None}
    if "size" in fields:
        fields["width"] = None
    return Preprocessing(**read_pretrained_cfg(model) | fields)
