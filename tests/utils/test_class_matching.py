import pytest

from visionkit.errors import OptionError
from visionkit.utils.class_matching import ClassMatcher, Tolerance


@pytest.mark.parametrize(
    ("name", "classes", "as_label", "as_definition", "as_path"),
    [
        ("CAT", ["cat"], "cat", "cat", "cat"),
        ("cafe\u0301", ["café"], "café", "café", "café"),
        ("cats", ["cat"], "cat", None, "cat"),
        ("puppy", ["Puppies"], "Puppies", None, "Puppies"),
        ("a", ["A"], "A", None, "A"),
        ("dark\u00a0pink", ["dark pink"], "dark pink", "dark pink", None),
        ("1", ["1.0"], "1.0", "1.0", None),
        ("GLASS", ["glasses", "glass"], "glass", "glass", "glass"),
        ("dog", ["cat"], None, None, None),
    ],
)
def test_tolerance_selects_ignored_differences(name, classes, as_label, as_definition, as_path):
    assert ClassMatcher(classes, Tolerance.LABEL).find_class(name) == as_label
    assert ClassMatcher(classes, Tolerance.CLASS_DEFINITION).find_class(name) == as_definition
    assert ClassMatcher(classes, Tolerance.PATH).find_class(name) == as_path


@pytest.mark.parametrize("tolerance", Tolerance.__members__.values())
def test_existing_classes_resolve_to_themselves(tolerance):
    classes = ["glasses", "glass", "A", "a", "1", "1.0", "Cat", "cat", "cats"]
    assert [*map(ClassMatcher(classes, tolerance).find_class, classes)] == classes


@pytest.mark.parametrize("label", ["", " ", "\u200b", "a\nb", "a\u202eb"])
def test_resolve_label_rejects_invisible_or_multiline_text(label):
    with pytest.raises(OptionError, match="one line of visible text"):
        ClassMatcher(["cat"]).resolve_label(label)
