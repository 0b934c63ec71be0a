import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkit.datasets.formats.path_labels import escape_class_name, unescape_class_name


@given(st.text(min_size=1) | st.text("%2F./\\_ train", min_size=1))
def test_escaped_class_name_round_trips_and_is_valid_directory_name(class_name):
    directory_name = escape_class_name(class_name)
    assert unescape_class_name(directory_name) == class_name
    assert not set(directory_name) & set('/\\:*?"<>|')
    assert not directory_name.startswith(".")


@pytest.mark.parametrize("class_name", ["cats", "St. Bernard", "猫", "50%", "10%20mg"])
def test_unescape_preserves_unescaped_names(class_name):
    assert unescape_class_name(class_name) == class_name


@given(st.lists(st.text("aAéÉ/%F", min_size=1, max_size=2), unique=True))
def test_escaped_names_are_unique_ignoring_case(classes):
    directory_names = [escape_class_name(class_name, classes) for class_name in classes]
    assert len({directory_name.casefold() for directory_name in directory_names}) == len(classes)
    assert [*map(unescape_class_name, directory_names)] == classes


def test_uppercase_is_escaped_only_on_case_collision():
    assert [escape_class_name(class_name, "ABa") for class_name in "ABa"] == ["%41", "B", "a"]
