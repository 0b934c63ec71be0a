"""Loading and validation of a `Recipe` from a name or file, with the user's overrides."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import pydantic
import tomli_w

from visionkit.errors import OptionError, PluginError, format_suggestion
from visionkit.recipes.overrides import apply_overrides
from visionkit.recipes.schema import NestedDict, Recipe
from visionkit.registry import build, names
from visionkit.runs.migration import migrate_recipe

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
_MAX_BYTES = 2**20


def read_recipe_text(recipe: str | os.PathLike[str]) -> str:
    """Return the TOML text of a registered recipe or a recipe file."""
    recipe_names = names("recipe")
    source = build("recipe", str(recipe)) if recipe in recipe_names else recipe
    if isinstance(source, Mapping):
        return tomli_w.dumps(source)
    if recipe in recipe_names and not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        raise PluginError(f"The recipe {recipe!r} must be a dictionary or a TOML file; got {source!r}.")
    if not (path := Path(source).expanduser()).is_file():
        raise OptionError(
            f"{recipe} is not a registered recipe or a file.{format_suggestion(str(recipe), recipe_names)} "
            "`visionkit list recipes` lists the names."
        )
    if path.stat().st_size > _MAX_BYTES:
        raise OptionError(f"{path} exceeds the recipe size limit of 1 MB; got {path.stat().st_size:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not valid UTF-8, which TOML requires. Save it as UTF-8.") from None


def read_recipe(recipe: RecipeLike, settings: Mapping[str, Any] | None = None) -> Recipe:
    """Read `recipe`, apply the overrides in `settings`, and validate the result against the schema."""
    return _parse_recipe(apply_overrides(read_recipe_dict(recipe), settings or {}))


def read_recipe_dict(recipe: RecipeLike) -> NestedDict:
    if isinstance(recipe, Mapping):
        return dict(recipe)
    try:
        recipe_dict = tomllib.loads(read_recipe_text(recipe))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{recipe} is not valid TOML: {error}. Strings need straight quotes.") from None
    migrate_recipe(Path(recipe).expanduser(), recipe_dict)
    return recipe_dict


def _parse_recipe(recipe_dict: NestedDict) -> Recipe:
    try:
        recipe = Recipe.model_validate(recipe_dict)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = [str(segment) for segment in first_error["loc"]]
        if first_error["type"] == "extra_forbidden":
            annotation: Any = Recipe.model_fields[location[0]].annotation if len(location) > 1 else Recipe
            section = (get_args(annotation) or [annotation])[0]  # unwrap `list[T]` and `T | None`
            keys = list(section.model_fields)
            hint = format_suggestion(location[-1].lower(), [*keys, "optimizer.lr", "preprocessing.size"])
            if location[-1] in ("lr", "learning_rate"):
                hint = " The learning rate is optimizer.lr."
            raise OptionError(
                f"Unknown recipe key {'.'.join(location)}.{hint} Valid keys: {', '.join(keys)}."
            ) from None
        message = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] == "model_type":
            message = "expected a table, such as { name = ... }"
        value_note = "" if isinstance(first_error["input"], dict) else f"; got {first_error['input']!r}"
        key_prefix = f"{'.'.join(location[:3])}: " if location else ""
        raise OptionError(f"In the recipe, {key_prefix}{message}{value_note}.") from None
    stage_epochs = [stage.epochs for stage in recipe.stages if stage.epochs]
    if stage_epochs and len(stage_epochs) == len(recipe.stages) and "epochs" not in recipe_dict:
        return recipe.replace_fields(epochs=sum(stage_epochs))
    return recipe
