"""Dotted-key overrides of a recipe, applied before validation."""

import contextlib
import copy
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from visionkit.errors import OptionError
from visionkit.recipes.schema import NestedDict
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.registry import get_registry, names
from visionkit.utils import progress

_COMPONENT_KEYS = ("model", "loss", "optimizer")
_USER_KEYS = (
    "plan",
    "candidates",
    "seed",
    "folds",
    "by",
    "data",
    "unlabelled",
    "split",
    "model",
    "operating_point",
    "review",
    "export",
)
_PARENT_RUN_KEYS = ("backbone", "model", "preprocessing")


def drop_none_values(**options: Any) -> NestedDict:
    return {name: value for name, value in options.items() if value is not None}


def is_tracker_name(name: Any) -> bool:
    from visionkit.engine.callbacks.tracker import ExperimentTracker

    factory = get_registry("callback").get_factory(name) if name in names("callback") else None
    return isinstance(factory, type) and issubclass(factory, ExperimentTracker)


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is read as TOML, or as a plain string if that fails."""
    key, separator, value = (token.strip() for token in text.partition("="))
    if not (key and separator):
        raise OptionError(f"A setting must be KEY=VALUE, such as optimizer.lr=0.001; got {text!r}.")
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"v = {value.lower() if value in ('True', 'False') else value}")["v"]
    return key, float(value) if re.fullmatch(r"-?\.\d+", value) else value


def apply_overrides(recipe_dict: NestedDict, settings: Mapping[str, Any]) -> NestedDict:
    """Return a copy of `recipe_dict` with dotted keys such as `optimizer.lr` or `stages.0.epochs` set."""
    recipe_dict = copy.deepcopy(recipe_dict)
    overrides = {
        f"{key}.name" if key in _COMPONENT_KEYS and isinstance(value, str) else key: value
        for key, value in settings.items()
    }
    _add_trackers(recipe_dict, overrides)
    for kind in _COMPONENT_KEYS:
        config = recipe_dict.get(kind)
        name = overrides.get(f"{kind}.name")
        if isinstance(config, dict) and name is not None and config.get("name", name) != name:
            if options := [option for option in config if option != "name"]:
                progress.log_message(
                    f"{name} replaces {config['name']} and its options: {', '.join(options)}."
                )
            recipe_dict[kind] = {}
            if kind == "model":
                recipe_dict = _drop_model_settings(recipe_dict)
                recipe_dict.pop("candidates", None)
    replan_keys = {key.split(".")[0] for key in overrides} & set(list_settings(SettingEffect.REPLAN))
    is_searched = recipe_dict.get("crossfit") is True or (
        bool(replan_keys & {"candidates", "unlabelled"}) and "stages" in recipe_dict
    )
    if is_searched and "plan" in recipe_dict and replan_keys:
        progress.log_message(f"The model search is repeated to apply {' and '.join(sorted(replan_keys))}.")
        inherited_keys = _PARENT_RUN_KEYS if "backbone" in recipe_dict else ()
        inherited_settings = {key: recipe_dict[key] for key in inherited_keys if key in recipe_dict}
        recipe_dict = _drop_model_settings(recipe_dict) | {"model": {}} | inherited_settings
    _propagate_to_stages(recipe_dict, overrides)
    rescale_dependent_sizes(recipe_dict.get("preprocessing"), overrides.get("preprocessing.size"))
    for key, value in overrides.items():
        _set_dotted_key(recipe_dict, key, value)
    return recipe_dict


def _is_tracker_dict(item: Any) -> bool:
    return isinstance(item, dict) and is_tracker_name(item.get("name"))


def has_only_trackers(callbacks: Any) -> bool:
    return bool(callbacks) and isinstance(callbacks, list) and all(map(_is_tracker_dict, callbacks))


def _add_trackers(recipe_dict: NestedDict, overrides: NestedDict) -> None:
    """Apply a `callbacks` override of only trackers: replace the trackers and keep the other callbacks."""
    callbacks = recipe_dict.get("callbacks", [])
    if has_only_trackers(overrides.get("callbacks")) and isinstance(callbacks, list):
        non_trackers = [item for item in callbacks if not _is_tracker_dict(item)]
        recipe_dict["callbacks"] = [*non_trackers, *overrides.pop("callbacks")]


def rescale_dependent_sizes(config: Any, size: Any) -> None:
    """Scale `crop_from` and `width` in place, preserving the crop fraction and aspect ratio at `size`."""
    for key in ("crop_from", "width"):
        if isinstance(config, dict) and all(
            isinstance(value, int) for value in (size, config.get("size"), config.get(key))
        ):
            config[key] = round(config[key] * size / config["size"])


def _drop_model_settings(recipe_dict: NestedDict) -> NestedDict:
    """Remove the settings specific to the replaced model. A planned recipe is reset for a new search."""
    is_planned = ("plan" in recipe_dict and "stages" in recipe_dict) or "start" in recipe_dict
    retained_settings = {
        key: value for key, value in recipe_dict.items() if not is_planned or key in _USER_KEYS
    }
    retained_settings.pop("backbone", None)
    if is_planned:
        retained_settings["plan"] = recipe_dict.get("plan", "auto")
    dropped_keys = ("mean", "std", "size", "width", "channels") if is_planned else ("mean", "std")
    if isinstance(config := recipe_dict.get("preprocessing"), dict):
        retained_settings["preprocessing"] = {
            key: value for key, value in config.items() if key not in dropped_keys
        }
    return retained_settings


def _propagate_to_stages(recipe_dict: NestedDict, overrides: NestedDict) -> None:
    """Apply `loss.name` and `batch_size` overrides to all stages, and `optimizer.lr` to the last stage."""
    stages = recipe_dict.get("stages")
    if not (isinstance(stages, list) and stages and all(isinstance(stage, dict) for stage in stages)):
        return
    for stage in stages:
        for key, override_key in (("loss", "loss.name"), ("batch_size", "batch_size")):
            if override_key in overrides:
                stage.pop(key, None)
    if "optimizer.lr" in overrides:
        if isinstance(stages[-1].get("optimizer"), dict):
            stages[-1]["optimizer"]["lr"] = overrides["optimizer.lr"]
        for stage in (stage for stage in stages[:-1] if "optimizer" in stage):
            progress.log_message(
                f"stages.{stage.get('name')}.optimizer.lr is unchanged: that stage has its own learning rate."
            )


def _set_dotted_key(recipe_dict: NestedDict, key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    node: Any = recipe_dict
    for name in parents:
        if isinstance(node, list):
            node = node[_find_item_index(node, name, key)]
        else:
            node = node.setdefault(name, {})
        if not isinstance(node, dict | list):
            raise OptionError(f"Cannot set {key}: {name} is a scalar, not a table; got {node!r}.")
    node[_find_item_index(node, leaf, key) if isinstance(node, list) else leaf] = value


def _find_item_index(items: list[Any], name: str, key: str) -> int:
    """Return the index of the list item that `name` identifies, by zero-based index or by its name."""
    item_names = [str(item.get("name")) if isinstance(item, dict) else str(item) for item in items]
    if name.isdecimal() and int(name) < len(items):
        return int(name)
    if name in item_names:
        return item_names.index(name)
    raise OptionError(
        f"Cannot set {key}: the list has no item {name!r}. Items: {', '.join(item_names) or 'none'}."
    )
