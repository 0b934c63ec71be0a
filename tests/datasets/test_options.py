import dataclasses

import pytest

import visionkit
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords, DatasetOptions, check_keywords

ARGUMENTS = {
    "train": {"data": "data", "out": "run"},
    "audit": {"data": "data"},
    "review": {"labels": "labels.csv"},
    "suggest": {},
    "evaluate": {"model": "run", "data": "data"},
    "update": {"run": "run", "data": "data", "out": "run2"},
}
UNSUPPORTED = {
    "review": {"order", "normal", *CASE_OPTIONS},
    "suggest": {"group", "order", "normal", *CASE_OPTIONS},
    "evaluate": {"level", "task", "order", "features"},
    "update": {"split", "level", "task", "order", "normal", *CASE_OPTIONS},
}


def test_dataset_options_has_field_for_each_keyword():
    field_names = {field.name for field in dataclasses.fields(DatasetOptions)}
    assert DatasetKeywords.__optional_keys__ - set(CASE_OPTIONS) <= field_names


def test_check_keywords_drops_none_and_uses_declaration_order():
    assert list(check_keywords("train", {"task": "multi", "group": None, "label": "dx"})) == ["label", "task"]


@pytest.mark.parametrize("command", ARGUMENTS)
def test_function_rejects_unknown_and_unsupported_keywords(command):
    for keyword in ("lable", "classes", *UNSUPPORTED.get(command, ())):
        with pytest.raises(TypeError, match=rf"{command}\(\) got an unexpected keyword argument '{keyword}'"):
            getattr(visionkit, command)(**ARGUMENTS[command], **{keyword: None})


@pytest.mark.parametrize("command", ARGUMENTS)
def test_command_has_flag_for_each_supported_keyword(cli, command):
    _, help_text, _ = cli(command, "--help")
    missing_flags = {name for name in DatasetKeywords.__optional_keys__ if f"  --{name} " not in help_text}
    assert missing_flags == UNSUPPORTED.get(command, set())
