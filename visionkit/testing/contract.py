"""Shared code of the checks: component construction, and reporting of failures by contract clause."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from visionkit.registry import build, get_registry
from visionkit.registry.core import Factory, get_signature


class ContractError(AssertionError):
    """A component violates its contract. The message names the clause and the observed behavior."""


class _RequirementError(Exception):
    pass


class ComponentUnderTest:
    """The component under test.

    Attributes:
        name: The registered name, if the component was specified by name.
        factory: The factory, or None if an instance was passed.
    """

    def __init__(
        self, kind: str, component: Any, options: Mapping[str, Any], *, is_instance: bool = False
    ) -> None:
        self.kind = kind
        self.options = dict(options)
        self._component = component
        self.name = component if isinstance(component, str) else None
        self.factory: Factory | None = None
        if self.name is not None:
            self.factory = get_registry(kind).get_factory(self.name)
        elif not is_instance and (
            inspect.isroutine(component) or isinstance(component, type | functools.partial)
        ):
            self.factory = component
        elif options:
            raise TypeError(f"Options {[*options]} require a name or a factory; got a {kind} instance.")

    def has_option(self, option: str) -> bool:
        return self.factory is not None and option in get_signature(self.factory).parameters

    def create_instance(self, **options: Any) -> Any:
        """Return a new instance. A user's instance is deep-copied, so that the checks do not modify it."""
        options = self.options | options
        if self.name is not None:
            return build(self.kind, self.name, **options)
        return copy.deepcopy(self._component) if self.factory is None else self.factory(**options)

    def create_typed_instance(self, expected_type: Any, type_description: str, **options: Any) -> Any:
        with self.check_clause("be constructible from the specified options"):
            instance = self.create_instance(**options)
        with self.check_clause(f"be {type_description}"):
            require_condition(isinstance(instance, expected_type), f"Got {describe_value(instance)}.")
        return instance

    @contextlib.contextmanager
    def check_clause(self, clause: str) -> Iterator[None]:
        """Report any exception in the block as a violation of `clause`."""
        title = self.name or getattr(self._component, "__name__", type(self._component).__name__)
        requirement = f"The {self.kind} {title!r} must {clause}."
        try:
            yield
        except ContractError:
            raise
        except _RequirementError as error:
            raise ContractError(f"{requirement} {error}".strip()) from None
        except Exception as error:
            raise ContractError(f"{requirement} It raised {type(error).__name__}: {error}") from error


def require_condition(condition: object, message: str = "") -> None:
    if not condition:
        raise _RequirementError(message)


def describe_value(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def assert_tensors_close(first: Tensor, second: Tensor) -> None:
    """Assert that two tensors of any equal shape match, within a tolerance that scales with `first`."""
    max_error = float((first - second).abs().max())
    scale = float(first.abs().max())
    require_condition(
        max_error <= 1e-5 + 1e-3 * scale, f"Values up to {scale:.3g} differ by {max_error:.3g}."
    )


@contextlib.contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed torch for deterministic checks, and restore the caller's RNG state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
