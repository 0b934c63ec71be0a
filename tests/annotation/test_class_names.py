"""`review`, `serve` and the directory reader resolve a label to the same class."""

import shutil

import pytest

from visionkit.datasets.formats.directories import list_class_directories
from visionkit.datasets.options import DatasetOptions
from visionkit.deploy.server.feedback.directories import DirectoryFeedbackStore
from visionkit.deploy.server.feedback.table import LabelSelection, TableFeedbackStore

CLASSES = ["cat", "glasses", "glass", "A", "a", "1", "dark pink"]
PATH_LABELS = {"cats": "cat", "CAT": "cat", "dog": "dog"} | {name: name for name in CLASSES}
LABELS = PATH_LABELS | {"1.0": "1", "Dark\u00a0pink": "dark pink"}


@pytest.mark.parametrize("task", ["single", "multi"])
def test_review_resolves_labels(workspace, start_review, task):
    client = start_review(unlabelled=workspace.image_pool, dataset_options=DatasetOptions(task=task))
    for name in CLASSES:
        client.post("/classes", json={"name": name}).raise_for_status()
    assert [entry["name"] for entry in client.get_summary()["classes"]] == CLASSES
    client.post("/classes", json={"name": "dog"})
    items = client.get_items("next", count=len(LABELS))
    for item, (label, expected) in zip(items, LABELS.items(), strict=True):
        edits = client.post(
            "/labels", json=[{"id": item["id"], "before": item["annotation"], "action": [label]}]
        ).json()["edits"]
        assert edits[-1]["after"][0] == [expected]


def test_rename_to_plural_does_not_merge_classes(workspace, start_review):
    client = start_review(workspace.data)
    client.post("/rename", json={"old_name": "green", "new_name": "reds"}).raise_for_status()
    assert {entry["name"] for entry in client.get_summary()["classes"]} == {"blue", "red", "reds"}


@pytest.mark.parametrize(("label", "expected"), LABELS.items())
def test_serve_resolves_labels(tmp_path, label, expected):
    assert (
        DirectoryFeedbackStore(tmp_path, CLASSES).add_correction(b"image", "a.png", label)["label"]
        == expected
    )
    assert TableFeedbackStore(tmp_path, CLASSES).add_correction(b"image", "a.png", LabelSelection([label]))[
        "labels"
    ] == [expected]


@pytest.mark.parametrize(("label", "expected"), PATH_LABELS.items())
def test_directory_reader_resolves_labels(photos, tmp_path, label, expected):
    shutil.copytree(photos / "red", tmp_path / label)
    assert set(list_class_directories(tmp_path, DatasetOptions(classes=CLASSES)).labels) == {expected}
