"""The `Registry` class, which maps names to built-in, plugin and user-defined factories."""

import annotationlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from visionkit.errors import (
    DuplicateNameError,
    OptionError,
    PluginError,
    UnknownNameError,
    VisionkitWarning,
    format_suggestion,
)
from visionkit.registry import plugins

Factory = Callable[..., Any]
BUILT_IN_PROVIDER = "visionkit"


@dataclass(frozen=True)
class RegistryEntry:
    """One line of `visionkit list`."""

    name: str
    provider: str
    description: str

    @property
    def display_name(self) -> str:
        return f"{self.name}NAME" if self.name.endswith("/") else self.name


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may use `TYPE_CHECKING` imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


class Registry:
    """The component factories of one kind.

    Args:
        kind: The component kind, such as `"model"`.
        built_ins: Module and description by name. A name that ends in `/` is a prefix, whose factory takes
            the suffix as its first argument. That factory may have two function attributes that take the
            suffix: `knows`, and `further_options`, which lists the accepted `**kwargs`.
    """

    def __init__(self, kind: str, built_ins: Mapping[str, Mapping[str, str]]) -> None:
        self.kind = kind
        self._built_ins = built_ins
        self._built_in_factories: dict[str, Factory] = {}
        self._user_factories: dict[str, Factory] = {}
        self._warned_plugin_keys: set[str] = set()

    def add_factory(self, name: str, factory: Factory) -> None:
        factory_name = _get_qualified_name(factory)
        built_in_key = self._find_built_in_key(name)
        matching_plugins = self._find_plugins(name)
        if built_in_key == name and getattr(factory, "__module__", None) == self._built_ins[name]["module"]:
            self._built_in_factories[name] = factory
            return
        package = _get_top_level_package(factory_name)
        if any(_get_top_level_package(plugin.entry_point.value) == package for plugin in matching_plugins):
            # `factory` is loaded via its entry point. Raising here would fail the whole plugin import.
            return
        if built_in_key is not None or matching_plugins:
            provider = BUILT_IN_PROVIDER if built_in_key is not None else matching_plugins[0].distribution
        else:
            provider = _get_qualified_name(self._user_factories.get(name, factory))
        if provider != factory_name:  # re-running a notebook cell registers the same factory again
            raise DuplicateNameError(
                f"Cannot register {factory_name}: the {self.kind} name {name!r} is already registered by "
                f"{provider}. Choose another name."
            )
        self._user_factories[name] = factory

    def get_factory(self, name: str) -> Factory:
        """Return the factory registered under `name`, importing only its module."""
        if (key := self._find_built_in_key(name)) is not None:
            self._warn_ignored_plugins(name)
            importlib.import_module(self._built_ins[key]["module"])
            factory = self._built_in_factories[key]
            return functools.partial(factory, name.removeprefix(key)) if key.endswith("/") else factory
        if matching_plugins := self._find_plugins(name):
            return self._load_plugin(name, matching_plugins)
        if name in self._user_factories:
            return self._user_factories[name]
        prefixed_names = " or ".join(repr(prefix + name) for prefix in self._find_matching_prefixes(name))
        hint = format_suggestion(name, self.list_names())
        if prefixed_names:
            hint = f" Did you mean {prefixed_names}?"
        raise UnknownNameError(
            f"Unknown {self.kind} {name!r}.{hint} `visionkit list {pluralize_kind(self.kind)}` lists them."
        )

    def get_parameters(self, name: str) -> Mapping[str, inspect.Parameter]:
        return get_signature(self.get_factory(name)).parameters

    def check_options(
        self, name: str, options: Collection[str], *, deferred_options: Collection[str] = ()
    ) -> None:
        """Validate `options` against the factory's signature. `deferred_options` will be passed later."""
        parameters = self.get_parameters(name).values()
        keyword_parameters = [
            parameter
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        valid_names = [parameter.name for parameter in keyword_parameters]
        accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        factory = self.get_factory(name)
        if isinstance(factory, functools.partial) and hasattr(factory.func, "further_options"):
            accepts_kwargs = False
            if set(options) - set(valid_names):
                valid_names += factory.func.further_options(*factory.args)
        unknown_options = [option for option in options if option not in valid_names]
        if unknown_options and not accepts_kwargs:
            hint = format_suggestion(unknown_options[0], valid_names)
            raise OptionError(
                f"The {self.kind} {name!r} has no option {unknown_options[0]!r}.{hint} "
                f"It accepts: {', '.join(valid_names) or 'no options'}."
            )
        required_options = [
            parameter.name for parameter in keyword_parameters if parameter.default is parameter.empty
        ]
        if missing_options := [
            option for option in required_options if option not in {*options, *deferred_options}
        ]:
            raise OptionError(f"The {self.kind} {name!r} requires a value for: {', '.join(missing_options)}.")

    def get_provider(self, name: str) -> str | None:
        """Return the distribution that provides `name`, or None for user-defined code."""
        if self._find_built_in_key(name) is not None:
            return BUILT_IN_PROVIDER
        return next((plugin.distribution for plugin in self._find_plugins(name)), None)

    def list_names(self) -> list[str]:
        return sorted({entry.name for entry in self.list_entries() if not entry.name.endswith("/")})

    def list_entries(self) -> list[RegistryEntry]:
        entries = [
            RegistryEntry(name, BUILT_IN_PROVIDER, built_in["description"])
            for name, built_in in self._built_ins.items()
        ]
        for distribution, entry_point in self._find_plugins():
            description = ""
            if self._find_built_in_key(entry_point.name) is not None:
                description = "Ignored: a built-in has this name."
            elif len(self._find_plugins(entry_point.name)) > 1:
                description = "Unusable: multiple plugins have this name."
            entries.append(RegistryEntry(entry_point.name, distribution, description))
        listed_names = {entry.name for entry in entries}
        return entries + [
            RegistryEntry(name, _get_qualified_name(factory), "")
            for name, factory in self._user_factories.items()
            if name not in listed_names
        ]

    def _find_built_in_key(self, name: str) -> str | None:
        prefix, slash, _ = name.partition("/")
        return prefix + slash if prefix + slash in self._built_ins else None

    def _find_matching_prefixes(self, name: str) -> Iterator[str]:
        for prefix in (key for key in self._built_ins if key.endswith("/")):
            importlib.import_module(self._built_ins[prefix]["module"])
            if hasattr(factory := self._built_in_factories[prefix], "knows") and factory.knows(name):
                yield prefix

    def _find_plugins(self, name: str | None = None) -> list[plugins.PluginEntryPoint]:
        installed_plugins = plugins.find_entry_points(f"visionkit.{pluralize_kind(self.kind)}")
        return [plugin for plugin in installed_plugins if name in (None, plugin.entry_point.name)]

    def _warn_ignored_plugins(self, name: str) -> None:
        for distribution, _ in self._find_plugins(name):
            if distribution + name not in self._warned_plugin_keys:
                self._warned_plugin_keys.add(distribution + name)
                message = f"Using the built-in {self.kind} {name!r} and ignoring plugin {distribution}."
                warnings.warn(message, VisionkitWarning, stacklevel=2)

    def _load_plugin(self, name: str, matching_plugins: list[plugins.PluginEntryPoint]) -> Factory:
        if len(matching_plugins) > 1:
            providers = " and ".join(sorted(plugin.distribution for plugin in matching_plugins))
            raise DuplicateNameError(
                f"The {self.kind} name {name!r} is defined by {providers}. Uninstall one."
            )
        distribution, entry_point = matching_plugins[0]
        try:
            factory = entry_point.load()
            get_signature(factory)
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"The {self.kind} {name!r} of the plugin {distribution} failed to load "
                f"({type(error).__name__}: {error}). Repair or reinstall {distribution}."
            ) from error
        return factory


def pluralize_kind(kind: str) -> str:
    return kind + ("es" if kind.endswith("s") else "s")


def _get_qualified_name(factory: Factory) -> str:
    """Return the module and qualified name of `factory`, which are stable when its code is re-executed."""
    if isinstance(factory, functools.partial):
        return _get_qualified_name(factory.func)
    return f"{factory.__module__}.{getattr(factory, '__qualname__', type(factory).__qualname__)}"


def _get_top_level_package(dotted_path: str) -> str:
    return dotted_path.replace(":", ".").partition(".")[0]
