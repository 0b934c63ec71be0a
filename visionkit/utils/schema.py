"""Explicit keys and names for stored objects, so that renaming a field or class never changes a file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Union, cast, get_args, get_origin, get_type_hints

_SCHEMA_ATTRIBUTE = "__stored_schema__"
_NAME_ATTRIBUTE = "__stored_name__"


def declare_stored_keys[T](*keys: str) -> Callable[[type[T]], type[T]]:
    """Declare the stored key of each field of a dataclass or named tuple, in field order."""

    def attach_schema(record_type: Any) -> Any:
        if dataclasses.is_dataclass(record_type):
            attributes = [field.name for field in dataclasses.fields(record_type)]
        else:
            attributes = record_type._fields
        setattr(record_type, _SCHEMA_ATTRIBUTE, dict(zip(keys, attributes, strict=True)))
        return record_type

    return attach_schema


def declare_stored_name[T](name: str) -> Callable[[type[T]], type[T]]:
    """Declare the name by which `resume.pt` identifies an internal class. Subclasses do not inherit it."""

    def attach_name(component_type: type[T]) -> type[T]:
        setattr(component_type, _NAME_ATTRIBUTE, name)
        return component_type

    return attach_name


def get_stored_name(component: object) -> str:
    """Return the declared stored name of `component`'s class, or else its class name."""
    return str(vars(type(component)).get(_NAME_ATTRIBUTE, type(component).__name__))


def get_schema(record: object) -> Mapping[str, str]:
    """Return the attribute name for each stored key of a record or its class; empty if undeclared."""
    return getattr(record, _SCHEMA_ATTRIBUTE, {})


def encode_record(value: Any) -> Any:
    """Convert each record in `value` to a dictionary with its stored keys, recursively."""
    if schema := get_schema(value):
        return {key: encode_record(getattr(value, attribute)) for key, attribute in schema.items()}
    if isinstance(value, Mapping):
        return {key: encode_record(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(encode_record, value))
    return value


def decode_record[T](
    record_type: type[T], stored_fields: Mapping[str, Any], *, ignore_unknown: bool = False
) -> T:
    """Build a record from its stored keys. The annotations of its fields select nested record types.

    Raises:
        TypeError: A required key is missing, or a key is unknown and `ignore_unknown` is false.
    """
    schema = get_schema(record_type)
    if not ignore_unknown and (unknown_keys := [key for key in stored_fields if key not in schema]):
        raise TypeError(f"unknown key {unknown_keys[0]!r} for {record_type.__name__}")
    annotations = get_type_hints(record_type)
    arguments = {
        attribute: _decode_field(annotations[attribute], stored_fields[key], ignore_unknown)
        for key, attribute in schema.items()
        if key in stored_fields
    }
    return record_type(**arguments)


def _decode_field(annotation: Any, value: Any, ignore_unknown: bool) -> Any:
    if value is None:
        return None
    if get_origin(annotation) is cast("object", Union):  # `X | None`
        return _decode_field(get_args(annotation)[0], value, ignore_unknown)
    if get_origin(annotation) is Mapping:
        item_type = get_args(annotation)[1]
        return {key: _decode_field(item_type, item, ignore_unknown) for key, item in value.items()}
    if get_schema(annotation):
        return decode_record(annotation, value, ignore_unknown=ignore_unknown)
    if hasattr(annotation, "_fields"):  # a named tuple without keys is stored as a list
        return annotation(*value)
    return value
