"""Validation, default options and construction of a recipe's registered components."""

import contextlib
import dataclasses
import inspect
import json
import tomllib
from collections.abc import Iterator
from typing import Any

import pydantic
import tomli_w
import torch
from torch import nn

from visionkit.datasets.intensity_windows import describe_windows
from visionkit.errors import OptionError, VisionkitError
from visionkit.images import Preprocessing
from visionkit.models.serialization import get_untrained_options
from visionkit.recipes.backbone import load_backbone
from visionkit.recipes.schema import MODEL_OPTION_BY_FIELD, ComponentConfig, NestedDict, Recipe
from visionkit.registry import build, get_registry, get_spec
from visionkit.utils.schema import encode_record

_DEFAULT_NAMES = {"loss": "cross_entropy", "optimizer": "adamw"}
# Arguments that the pipeline passes at run time, so a recipe cannot set them.
_RUNTIME_OPTIONS = {"model": ("num_classes",), "optimizer": ("params",)}


@contextlib.contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    try:
        yield
    except VisionkitError as error:
        error.args = (f"In the recipe, {key}: {error}",)
        raise


def _iterate_components(recipe: Recipe) -> Iterator[tuple[str, str, ComponentConfig]]:
    yield "model", "model", recipe.model
    if recipe.distillation:
        yield "distillation.loss", "loss", recipe.distillation.loss
    stages_by_prefix = {f"stages.{index}.": stage for index, stage in enumerate(recipe.stages)}
    for prefix, section in [("", recipe), *stages_by_prefix.items()]:
        for kind in ("loss", "optimizer"):
            if (config := getattr(section, kind)) is not None:
                yield prefix + kind, kind, config
        for kind in ("augmentation", "callback"):
            for index, config in enumerate(getattr(section, f"{kind}s") or ()):
                yield f"{prefix}{kind}s.{index}", kind, config


def validate_recipe(recipe: Recipe) -> None:
    """Raise on unknown names, unknown options and invalid values that are detectable without the dataset."""
    for key, kind, config in _iterate_components(recipe):
        name = config.name or _DEFAULT_NAMES.get(kind)
        if recipe.is_unplanned and config.name is None and kind in ("model", "loss", "optimizer"):
            continue
        with prefix_errors(key):
            if name is None:
                raise OptionError(f"`name` is required; got only {[*config.options]}.")
            if (kind, name) == ("callback", "checkpoint"):
                raise OptionError("every run already has this callback. Set its options under [checkpoint].")
            _validate_options(kind, name, config.options, _RUNTIME_OPTIONS.get(kind, ()))
            if kind not in _RUNTIME_OPTIONS:
                build_component(kind, config)
    for index, member in enumerate(recipe.finetuned_members or ()):
        with prefix_errors(f"finetuned_members.{index}"):
            validate_recipe(member)
    with prefix_errors("checkpoint"):
        _validate_options("callback", "checkpoint", recipe.checkpoint, ("folder",))


def _validate_options(kind: str, name: str, options: NestedDict, runtime_options: tuple[str, ...]) -> None:
    registry = get_registry(kind)
    registry.check_options(name, options, deferred_options=(*runtime_options, "in_channels"))
    for option, value in options.items():
        if option in runtime_options:
            raise OptionError(f"`{option}` is set by the run; got {value!r}. Remove it from the recipe.")
        try:
            signature = inspect.signature(registry.get_factory(name), eval_str=True)
            type_hint = signature.parameters[option].annotation
            adapter = pydantic.TypeAdapter(type_hint, config={"arbitrary_types_allowed": True})
        except KeyError, NameError, pydantic.PydanticUserError:  # the annotation cannot be validated
            continue
        try:
            if type_hint is not inspect.Parameter.empty:
                adapter.validate_json(json.dumps(value, default=str), strict=True)
        except pydantic.ValidationError as error:
            raise OptionError(f"invalid `{option}`: {error.errors()[0]['msg']}; got {value!r}.") from None


def build_component(kind: str, config: ComponentConfig, **runtime_options: Any) -> Any:
    try:
        return build(kind, config.name or _DEFAULT_NAMES[kind], **{**config.options, **runtime_options})
    except ValueError as error:  # torch rejected a value, such as a negative learning rate
        raise (
            error if isinstance(error, VisionkitError) else OptionError(f"Invalid {kind}: {error}")
        ) from None


def build_optimizer(config: ComponentConfig, model: nn.Module) -> torch.optim.Optimizer:
    return build_component("optimizer", config, params=list(model.named_parameters()))


def build_model(recipe: Recipe, num_classes: int) -> tuple[nn.Module, Preprocessing]:
    """Return the model, initialized from `recipe.seed` alone, and its preprocessing."""
    name = str(recipe.model.name)
    overrides = recipe.preprocessing.model_dump(exclude_defaults=True)
    parameters = get_registry("model").get_parameters(name)
    options = recipe.model.options
    for field, option in MODEL_OPTION_BY_FIELD.items():
        value = overrides.get(field)
        if value and option in parameters and options.setdefault(option, value) != value:
            raise OptionError(f"preprocessing.{field} is {value}, but model.{option} is {options[option]}.")
    # Pass the defaults explicitly, so that the run is unaffected if a later release changes them.
    options = _get_default_options("model", name) | options
    if "in_channels" in parameters and parameters["in_channels"].default is inspect.Parameter.empty:
        options.setdefault("in_channels", 3)
    if recipe.backbone:
        options |= get_untrained_options(parameters)
    with torch.random.fork_rng(devices=[]), prefix_errors("model"):
        torch.default_generator.manual_seed(recipe.seed)
        model = build("model", name, num_classes=num_classes, **options)
    if recipe.backbone:
        load_backbone(model, recipe.backbone, keep_head=recipe.keeps_parent_head)
    spec = get_spec(model)
    assert spec is not None
    assert spec.preprocessing is not None
    with prefix_errors("preprocessing"):
        return model, dataclasses.replace(spec.preprocessing, **overrides)


def to_toml(recipe: Recipe, preprocessing: Preprocessing) -> str:
    """Serialize `recipe` with all defaults filled in. None values are omitted because TOML has no null."""
    recipe_dict = recipe.model_dump(exclude_none=True)
    encoded_preprocessing = encode_record(preprocessing)
    fields = type(recipe.preprocessing).model_fields
    recipe_dict["preprocessing"] = {
        field: encoded_preprocessing[field] for field in fields if encoded_preprocessing[field] is not None
    }
    # Store the requested `window`, not the resolved one: "auto" is recomputed from the dataset.
    recipe_dict["preprocessing"]["window"] = recipe.preprocessing.window
    recipe_dict["checkpoint"] = _get_default_options("callback", "checkpoint") | recipe.checkpoint
    for key, kind, config in _iterate_components(recipe):
        node: Any = recipe_dict
        for segment in key.split("."):
            node = node[int(segment) if segment.isdecimal() else segment]
        name = config.name or _DEFAULT_NAMES[kind]
        options = _get_default_options(kind, name) | node
        node.clear()
        node.update({"name": name} | options)
    for option in MODEL_OPTION_BY_FIELD.values():  # stored only under `preprocessing`, to avoid conflicts
        recipe_dict["model"].pop(option, None)
    if recipe.finetuned_members:
        recipe_dict["finetuned_members"] = [
            tomllib.loads(to_toml(member, preprocessing)) for member in recipe.finetuned_members
        ]
    comment = "".join(f"# {line}\n" for line in describe_windows(preprocessing))
    return comment + tomli_w.dumps(json.loads(json.dumps(recipe_dict, default=str)))


def to_stored_dict(recipe: Recipe) -> NestedDict:
    """Return the specified settings, with the model's input options under `preprocessing` as in `to_toml`."""
    recipe_dict: NestedDict = {"model": {}, "preprocessing": {}} | recipe.dump_specified()
    for field, option in MODEL_OPTION_BY_FIELD.items():
        if option in recipe_dict["model"]:
            recipe_dict["preprocessing"][field] = recipe_dict["model"].pop(option)
    return {key: value for key, value in recipe_dict.items() if key not in ("description", "reasons")}


def _get_default_options(kind: str, name: str) -> NestedDict:
    parameters = get_registry(kind).get_parameters(name).values()
    runtime_options = _RUNTIME_OPTIONS.get(kind, ())
    return {
        param.name: param.default
        for param in parameters
        if isinstance(param.default, bool | int | float | str) and param.name not in runtime_options
    }
