"""Recipes: TOML files that specify registered components and their options."""

import tomllib
from pathlib import Path

from visionkit.registry import register


def _register_built_in_recipe(path: Path) -> None:
    def get_recipe_path() -> Path:
        return path

    get_recipe_path.__doc__ = tomllib.loads(path.read_text(encoding="utf-8"))["description"]
    register("recipe", path.stem)(get_recipe_path)


for _path in Path(__file__).with_name("built_in").glob("*.toml"):
    _register_built_in_recipe(_path)
