"""Test that stored keys and class names are independent of Python identifiers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from visionkit.utils.schema import (
    declare_stored_keys,
    declare_stored_name,
    decode_record,
    encode_record,
    get_stored_name,
)


class Bounds(NamedTuple):
    lower: float
    upper: float


@declare_stored_keys("n", "range")
@dataclass
class Child:
    sample_count: int
    bounds: Bounds | None = None


@declare_stored_keys("first", "rest")
@dataclass
class Parent:
    first_child: Child | None
    other_children: Mapping[str, Child]


def test_nested_records_round_trip_through_stored_keys():
    record = Parent(Child(1, Bounds(0.1, 0.2)), {"a": Child(2)})
    stored = {"first": {"n": 1, "range": (0.1, 0.2)}, "rest": {"a": {"n": 2, "range": None}}}
    assert encode_record(record) == stored
    assert decode_record(Parent, stored) == record
    assert decode_record(Parent, stored).first_child.bounds.upper == 0.2


def test_decode_rejects_unknown_key_unless_ignored():
    stored = {"first": {"n": 1, "extra": 0}, "rest": {}}
    with pytest.raises(TypeError, match="unknown key 'extra'"):
        decode_record(Parent, stored)
    assert decode_record(Parent, stored, ignore_unknown=True) == Parent(Child(1), {})


def test_schema_requires_one_key_per_field():
    with pytest.raises(ValueError, match="zip"):
        declare_stored_keys("low")(Bounds)


def test_subclass_does_not_inherit_stored_name():
    @declare_stored_name("Original")
    class Renamed:
        pass

    class UserSubclass(Renamed):
        pass

    assert get_stored_name(Renamed()) == "Original"
    assert get_stored_name(UserSubclass()) == "UserSubclass"
