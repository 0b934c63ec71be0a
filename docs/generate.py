"""A Sphinx extension that generates the table of contents, the catalogue and the reference pages."""

import dataclasses
import inspect
import pkgutil
import re
import shutil
import textwrap
import tomllib
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import typer.main
from sphinx.application import Sphinx
from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util import logging
from sphinx.util.inspect import signature, stringify_signature
from typer.testing import CliRunner

from visionkit import cli
from visionkit.recipes.loader import read_recipe_text
from visionkit.registry import KINDS, get_registry
from visionkit.registry.core import BUILT_IN_PROVIDER, pluralize_kind

PUBLIC_API = tomllib.loads(Path(__file__).with_name("public_api.toml").read_text(encoding="utf-8"))
PUBLIC_MEMBERS = {
    f"{module}.{name}": members
    for module, exports in PUBLIC_API.items()
    for name, members in exports.get("classes", {}).items()
}
ENGINE_PATH = "visionkit.Engine"  # documented on a separate page
# The order of the guides. Unlisted guides go into a final section, "More".
SECTIONS = {
    "Start": ["start"],
    "Data": [
        "data",
        "layouts",
        "images",
        "labels",
        "ordinal",
        "regression",
        "anomaly",
        "cases",
        "audit",
        "shortcuts",
        "duplicates",
        "groups",
        "labelling",
    ],
    "Training": [
        "auto",
        "recipes",
        "models",
        "python",
        "pytorch",
        "scikit_learn",
        "tracking",
        "scale",
        "speed",
    ],
    "Results": [
        "runs",
        "scores",
        "paper",
        "plots",
        "shipping",
        "timm",
        "deferring",
        "serving",
        "drift",
        "improving",
        "distillation",
    ],
    "Extending": ["callbacks", "plugins", "architecture"],
}
# Options shared by the components of a kind. Each factory's docstring must describe its remaining options.
SHARED_OPTIONS = {
    "dataset": {"root": "The data directory. By default, a public dataset is downloaded into the cache."},
    "model": {
        "num_classes": "The number of outputs. `train` infers it from the dataset.",
        "in_channels": "The number of input channels: 1 for greyscale, 3 for RGB.",
        "image_size": "The height and width of the input, in pixels. `None` selects the pretraining "
        "resolution, or 224 if that exceeds 384.",
        "pretrained": "Whether to load the pretrained weights, which are downloaded on first use.",
        "weights": "A .safetensors, .pt or .pth file to load instead of the pretrained weights.",
        "freeze": "The backbone stages to freeze: `True` for all, so that only the head trains; `2` for the "
        "first two; `-1` for all except the last.",
        "head": "The layers after the backbone: `linear`, `mlp`, `separable` or `standardized`. "
        "See :doc:`/models`.",
        "hidden": "The width of the hidden layer of an `mlp` or `separable` head, or a list of widths.",
        "dropout": "The dropout probability before the last layer, during training.",
        "lora_rank": "The rank of a transformer's LoRA updates, or 0 for none. See :doc:`/pytorch`.",
        "library_options": "Keyword arguments for the library that builds the model. See :doc:`/pytorch`.",
    },
    "augmentation": {
        "p": "The probability of applying the augmentation.",
        "border": "The padding mode for pixels outside the source image: `black`, `nearest` or `reflect`.",
    },
    "optimizer": {
        "params": "The model's `named_parameters()`. `train` and the Engine supply them.",
        "lr": "The learning rate.",
        "weight_decay": "The weight decay coefficient, which shrinks the weights towards zero.",
        "decay_only": "Name patterns such as `head.*`. Weight decay applies only to matching parameters.",
        "momentum": "The momentum factor: the fraction of the accumulated gradient retained at each step.",
    },
}


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-signature", hide_internal_parameters)
    app.connect("autodoc-process-docstring", hide_internal_attributes, priority=600)  # after napoleon


def write_pages(app: Sphinx) -> None:
    output_directory = Path(app.srcdir) / "_generated"
    pages = {
        "contents.inc": render_contents(Path(app.srcdir)),
        "commands.rst": render_commands_page(),
        "catalogue.rst": render_catalogue_page(app),
        "engine.rst": render_engine_page(),
        "api.rst": [
            format_heading("Python reference", "="),
            format_toctree(list(PUBLIC_API), ":maxdepth: 1"),
        ],
        **{f"{module}.rst": render_module_page(module) for module in PUBLIC_API},
    }
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    for name, paragraphs in pages.items():
        (output_directory / name).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def format_heading(text: str, underline: str) -> str:
    return f"{text}\n{underline * len(text)}"


def format_directive(header: str, body: str, *options: str) -> str:
    return f".. {header}\n" + textwrap.indent("\n".join([*options, "", body]), "   ")


def format_toctree(pages: list[str], *options: str) -> str:
    return format_directive("toctree::", "\n".join(pages), *options)


def render_contents(source_directory: Path) -> Iterator[str]:
    guides = {path.stem for path in source_directory.glob("*.md")} - {"index"}
    sections = {caption: [page for page in pages if page in guides] for caption, pages in SECTIONS.items()}
    sections["More"] = sorted(guides.difference(*SECTIONS.values()))
    sections["Reference"] = [f"_generated/{page}" for page in ("commands", "catalogue", "engine", "api")]
    for caption, pages in sections.items():
        if pages:
            yield format_toctree(pages, f":caption: {caption}", ":maxdepth: 1")


def render_commands_page() -> Iterator[str]:
    yield format_heading("Commands", "=")
    yield "Run each command as `visionkit COMMAND` or `python -m visionkit COMMAND`."
    for name, command in typer.main.get_command(cli.app).commands.items():
        if not command.hidden:
            result = CliRunner().invoke(
                cli.app, [name, "--help"], prog_name="visionkit", catch_exceptions=False
            )
            yield f".. _command-{name}:"
            yield format_heading(name, "-")
            yield format_directive("code-block:: text", result.output)


def render_catalogue_page(app: Sphinx) -> Iterator[str]:
    yield format_heading("Catalogue", "=")
    yield "This page lists the built-in components and their options. `visionkit list` also shows plugins."
    for kind in KINDS:
        yield f".. _catalogue-{kind}:"
        yield format_heading(pluralize_kind(kind).capitalize(), "-")
        if shared_options := SHARED_OPTIONS.get(kind, {}):
            yield "These options have the same meaning in every component that accepts them:"
            rows = (f"* - `{name}`\n  - {text}" for name, text in shared_options.items())
            yield format_directive("list-table::", "\n".join(rows))
        registry = get_registry(kind)
        for entry in (entry for entry in registry.list_entries() if entry.provider == BUILT_IN_PROVIDER):
            factory = registry.get_factory(entry.name)
            parameters = registry.get_parameters(entry.name)
            options = [f"``{option.replace(annotation=option.empty)}``" for option in parameters.values()]
            docstring = inspect.getdoc(factory.func if entry.name.endswith("/") else factory)
            for option in parameters:
                is_documented = re.search(rf"`{option}\b|^ +{option}:", docstring, re.M)
                if option not in shared_options and not is_documented:
                    logging.getLogger(__name__).warning(f"{kind} {entry.name} does not document `{option}`")
            yield format_heading(entry.display_name, "~")
            yield str(GoogleDocstring(docstring, app.config)).replace("\n:param ", "\n:")
            if options:
                yield f"Options: {', '.join(options)}"
            if kind == "recipe":
                yield format_directive("code-block:: toml", read_recipe_text(entry.name))


def render_engine_page() -> Iterator[str]:
    yield format_heading("Engine", "=")
    yield "The guide is :doc:`/python`. Callbacks and results are in :doc:`visionkit.engine`."
    yield render_class(ENGINE_PATH)


def render_module_page(module: str) -> Iterator[str]:
    """Yield the paragraphs that document the names that `PUBLIC_API` lists for `module`."""
    exports = PUBLIC_API[module]
    yield format_heading(module, "=")
    yield f".. automodule:: {module}"
    for name in exports.get("functions", []):
        yield f".. autofunction:: {module}.{name}"
    for name in exports.get("classes", {}):
        path = f"{module}.{name}"
        yield "See also :doc:`engine`." if path == ENGINE_PATH else render_class(path)
    for name in exports.get("type_aliases", []):
        yield f".. py:type:: {name}"
    for name in exports.get("reexports", []):
        yield f":py:obj:`~visionkit.{name}` can also be imported from here."


def render_class(path: str) -> str:
    """Return the directive that documents the class at `path` and its public members."""
    class_object = pkgutil.resolve_name(path)
    directives = [f".. {select_directive(class_object, name)}:: {name}" for name in PUBLIC_MEMBERS[path]]
    return format_directive(f"autoclass:: {path}", "\n".join(directives))


def select_directive(class_object: type, member_name: str) -> str:
    member = getattr(class_object, member_name, None)
    if isinstance(member, property | cached_property):
        return "autoproperty"
    if inspect.isfunction(member) or inspect.ismethod(member):
        return "automethod"
    if member_name in inspect.get_annotations(class_object, format=Format.STRING):
        return "autoattribute"
    return "py:attribute"  # autodoc cannot import an attribute that only instances have


def hide_internal_parameters(
    app: Sphinx, kind: str, path: str, class_object: Any, *_: object
) -> tuple[str, None] | None:
    """Remove an internal constructor's signature, or a dataclass's internal fields from its signature."""
    if path not in PUBLIC_MEMBERS:
        return None
    module, _separator, name = path.rpartition(".")
    if name in PUBLIC_API[module].get("internal_constructors", []):
        return "", None
    if not dataclasses.is_dataclass(class_object):
        return None
    parameters = []
    is_after_internal_field = False
    for parameter in signature(class_object).parameters.values():
        if parameter.name not in PUBLIC_MEMBERS[path]:
            is_after_internal_field = True
        elif is_after_internal_field:  # its position depends on the omitted field
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
        else:
            parameters.append(parameter)
    text = stringify_signature(inspect.Signature(parameters), unqualified_typehints=True)
    return text.replace("<factory>", "..."), None  # Sphinx formats only a signature that is valid Python


def hide_internal_attributes(
    app: Sphinx, kind: str, path: str, class_object: object, options: object, lines: list[str]
) -> None:
    """Remove the internal attributes from the `Attributes` section of a class's docstring, in place."""
    if path in PUBLIC_MEMBERS:
        public_names = "|".join(PUBLIC_MEMBERS[path])
        internal_entry = rf"^:ivar (?!(?:{public_names}):).*(?:\n +.*)*\n?"
        lines[:] = re.sub(internal_entry, "", "\n".join(lines), flags=re.MULTILINE).split("\n")
