"""The `list`, `recipe`, `summary` and `fetch` commands."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from visionkit.errors import OptionError
from visionkit.registry import KINDS, get_registry
from visionkit.registry.core import RegistryEntry, pluralize_kind


def list_components(
    kind: Annotated[str | None, Argument(help="A component kind, such as models, losses or recipes.")] = None,
) -> None:
    """List the registered components and their providers."""
    if kind and kind not in (*KINDS, *map(pluralize_kind, KINDS)):
        raise OptionError(f"`kind` must be one of {', '.join(map(pluralize_kind, KINDS))}; got {kind!r}.")
    for name in [kind] if kind else KINDS:
        if not kind:
            print(f"{pluralize_kind(name)}:")
        for line in _format_entries(get_registry(name).list_entries()):
            print(line if kind else f"  {line}")


def _format_entries(entries: list[RegistryEntry]) -> list[str]:
    name_width = max((len(entry.display_name) for entry in entries), default=0)
    provider_width = max((len(entry.provider) for entry in entries), default=0)
    return [
        f"{entry.display_name:{name_width}}  {entry.provider:{provider_width}}  {entry.description}".rstrip()
        for entry in entries
    ]


def print_recipe(
    name: Annotated[str, Argument(metavar="NAME", help="See `list recipes`.")],
    out: Annotated[Path | None, Option(help="Write the recipe to this new file.")] = None,
) -> None:
    """Print a recipe, or save it for editing."""
    from visionkit.recipes.loader import read_recipe_text
    from visionkit.utils.output_files import OutputFile

    text = read_recipe_text(name)
    if out is None:
        print(text, end="")
    else:  # an existing file with different content may contain the user's edits
        content = text.encode()
        OutputFile(out, "copy of this recipe", lambda path: path.read_bytes() == content).write_bytes(content)


def summarize_model(
    name: Annotated[str, Argument(metavar="MODEL_NAME", help="See `list models`.")],
    classes: Annotated[int, Option("--classes", "--num-classes", help="The number of classes.")] = 10,
    channels: Annotated[
        int | None, Option("--channels", "--in-channels", help="The input channel count.  [default: 3]")
    ] = None,
    image_size: Annotated[
        int | None, Option(help="The input size in pixels.  [default: the model's input size]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="OPTION=VALUE", help="An option of the model. May be repeated."),
    ] = None,
) -> None:
    """Print each layer's output shape and parameter count, without downloading weights."""
    from visionkit.models import summarize
    from visionkit.recipes import components, loader, overrides

    recipe_overrides: dict[str, Any] = {
        "model.name": name,
        "preprocessing.size": image_size,
        "preprocessing.channels": channels,
    }
    if "pretrained" in get_registry("model").get_parameters(name):
        recipe_overrides["model.pretrained"] = False
    for option, value in map(overrides.parse_setting, settings or ()):
        recipe_overrides[f"model.{option.removeprefix('model.')}"] = value
    try:
        recipe = loader.read_recipe({}, recipe_overrides)
        components.validate_recipe(recipe)
        model, preprocessing = components.build_model(recipe, classes)
    except OptionError as error:  # strip the "In the recipe" prefix: the user passed no recipe
        raise OptionError(re.sub(r"^In the recipe, (model: )?", "", str(error))) from error
    print(summarize(model, preprocessing))


def download_weights(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Models or recipes.  [default: auto]")
    ] = None,
) -> None:
    """Download pretrained weights for offline training."""
    from visionkit.search.prefetch import fetch_weights

    for model in fetch_weights(names or ["auto"]):
        print(f"Ready: {model}")
