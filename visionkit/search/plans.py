"""Each plan's candidates, and the resolution of the names in `--candidates`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.errors import OptionError, PluginError, UnknownNameError, format_suggestion
from visionkit.models.linear_view import attach_output_layer, format_module_name
from visionkit.recipes.schema import Recipe
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.registry import build, get_registry, names
from visionkit.search import from_scratch
from visionkit.search.candidate import PATCH_MODELS, SearchCandidate
from visionkit.search.finetuning_candidates import ModelProbe, StagedCandidate
from visionkit.search.recipe_builder import RecipeBuilder

_QUICK_CANDIDATES = [
    "mobilenet_probe",
    "covariance_probe",
    "shallow_probe",
    "dinov2_small_probe",
    "augmented_probe",
    "shallow_finetune",
]
# In order of expected gain per second, so that a time limit drops the least useful candidates.
CANDIDATES_BY_PLAN = {
    "small": ["mobilenet_probe", "covariance_probe", "augmented_probe", "shallow_probe"],
    "auto": _QUICK_CANDIDATES,
    "best": [
        *_QUICK_CANDIDATES,
        "high_resolution_probe",
        "convnext_probe",
        "dinov2_base_probe",
        "dinov2_small_lora",
    ],
}
CUDA_CANDIDATES_BY_PLAN = {"small": [], "auto": ["dinov2_small_lora"], "best": ["dinov2_base_lora"]}


class PlannedCandidate(NamedTuple):
    """A candidate, its registered name if it has one, and whether the user named it and not only its plan."""

    candidate: SearchCandidate
    name: str | None = None
    is_requested: bool = False


def is_frozen_patch_recipe(recipe: Recipe) -> bool:
    return (
        recipe.model.name in PATCH_MODELS
        and recipe.model.options.get("freeze", True) is True
        and not any(getattr(recipe, key) for key in list_settings(SettingEffect.PATCH_STAGES))
        and recipe.dump_specified().get("crossfit", True)
    )


def list_candidates(builder: RecipeBuilder) -> list[PlannedCandidate]:
    user_recipe = builder.user_recipe
    engine_keys = [
        key for key in list_settings(SettingEffect.ENGINE) if user_recipe.dump_specified().get(key)
    ]
    if name := user_recipe.model.name:
        if engine_keys and name not in PATCH_MODELS:
            raise OptionError(
                f"In the recipe, {engine_keys[0]} has no effect with crossfit, which fits the head of "
                f"{name} in closed form. Remove one of the two settings."
            )
        return [PlannedCandidate(SearchCandidate(name, title=name), is_requested=True)]
    planned_candidates = []
    for name in dict.fromkeys(user_recipe.candidates or [str(user_recipe.plan)]):
        if name not in CANDIDATES_BY_PLAN:
            planned_candidates += resolve_candidate(name)
        elif user_recipe.candidates and from_scratch.get_reason(builder):
            planned_candidates.append(PlannedCandidate(StagedCandidate("", title="Compact network")))
        else:
            planned_candidates += _list_plan_candidates(builder, name, has_engine_settings=bool(engine_keys))
    # A candidate keeps the position of its first occurrence, and is requested if any occurrence is.
    item_by_title = {item.candidate.title: item for item in planned_candidates}
    item_by_title |= {item.candidate.title: item for item in planned_candidates if item.is_requested}
    return [*item_by_title.values()]


def _list_plan_candidates(
    builder: RecipeBuilder, plan: str, *, has_engine_settings: bool
) -> Iterator[PlannedCandidate]:
    cuda_names = CUDA_CANDIDATES_BY_PLAN[plan] if builder.device.type == "cuda" else []
    candidate_names = [*CANDIDATES_BY_PLAN[plan], *cuda_names]
    if has_engine_settings:  # a closed-form head would ignore them, and could end the search
        candidate_names.sort(key=lambda name: name != "shallow_probe")
    for name in candidate_names:
        candidate = build("candidate", name)
        if not (has_engine_settings and candidate.model == FEATURE_MODEL):
            yield PlannedCandidate(replace(candidate, margin=1) if plan == "small" else candidate, name)


def resolve_candidate(name: str) -> list[PlannedCandidate]:
    """Return the registered candidate `name`, or else the model `name` both frozen and trained in stages."""
    if name in names("candidate"):
        candidate = build("candidate", name)
        if not isinstance(candidate, SearchCandidate):
            raise PluginError(
                f"The candidate {name!r} must be a SearchCandidate; got {type(candidate).__name__}."
            )
        candidate.title = candidate.title or name
        candidate.is_requested = True
        return [PlannedCandidate(candidate, name, is_requested=True)]
    try:
        get_registry("model").get_factory(name)
    except UnknownNameError as error:
        hint = format_suggestion(name, [*CANDIDATES_BY_PLAN, *names("candidate")])
        raise UnknownNameError(
            f"`candidates`: {name!r} is not a plan, candidate or model.{hint} {error}"
        ) from None
    candidates = [ModelProbe(name, title=name), StagedCandidate(name, title=f"{name}, trained")]
    return [PlannedCandidate(candidate, is_requested=True) for candidate in candidates]


def register_modules(candidates: Sequence[str | nn.Module]) -> list[str]:
    """Return `candidates` with each module replaced by the name of a model that copies it."""
    model_names: list[str] = []
    for item in candidates:
        model_names.append(item if isinstance(item, str) else _register_module(item, model_names))
    return model_names


def _register_module(module: nn.Module, used_names: list[str]) -> str:
    if not isinstance(module, nn.Module):
        raise OptionError(f"`candidates` must be names or torch modules; got {type(module).__name__}.")
    template = copy.deepcopy(module).cpu()

    def copy_module(num_classes: int) -> nn.Module:
        return attach_output_layer(copy.deepcopy(template), num_classes)

    name = format_module_name(module)
    if name in used_names:  # the same architecture with other weights
        name += f"_{len(used_names)}"
    get_registry("model").add_factory(name, copy_module)
    return name
