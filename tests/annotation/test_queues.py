import base64
import io
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.datasets.options import DatasetOptions
from visionkit.utils.csv_files import write_csv


def get_true_labels(item):
    return [item["name"].split("/")[1].split("-")[0]]


def test_predictions_require_labels_and_become_accurate(workspace, start_review):
    client = start_review(unlabelled=workspace.image_pool)
    items = client.get_items("next", count=9)
    assert not any("prediction" in item for item in items)
    assert len({get_true_labels(item)[0] for item in items}) == 3
    client.annotate_items(items, get_true_labels)
    client.annotate_items(client.get_items("next", count=12), get_true_labels)
    assert np.mean([item["prediction"] == get_true_labels(item) for item in client.get_items("next")]) > 0.9
    assert sorted(entry["count"] for entry in client.get_summary()["classes"])[0] > 2


def test_random_sample_metric_requires_contiguous_annotations(workspace, start_review):
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    items = client.get_items("random", count=15)
    assert not any("prediction" in item for item in items)
    client.annotate_items(items[:3] + items[4:], get_true_labels)  # a skipped item introduces selection bias
    metrics = client.get_summary()["metrics"]
    assert (metrics["random"], metrics["all"]["image_count"]) == (None, 18 + 14)
    client.annotate_items(items[3:4], get_true_labels)
    estimate = client.get_summary()["metrics"]["random"]
    assert estimate["image_count"] == 15
    assert estimate["low"] < estimate["value"] <= estimate["high"]


def test_cross_validation_holds_out_duplicate_groups(workspace, start_review):
    """Verify chance-level accuracy for labels that are predictable only from an image's duplicates."""
    rows = [
        [path, "ab"[index % 2]]
        for index, path in enumerate(sorted(workspace.image_pool.iterdir()))
        for _ in range(3)
    ]
    write_csv(table_path := workspace.manifest_path.with_name("t.csv"), ["path", "label"], rows)
    assert start_review(table_path).get_summary()["metrics"]["all"]["value"] < 0.75


def test_label_error_queue_omits_verified_labels_and_test_split(photos, workspace, start_review):
    rows = {path: [path, path.parent.name, "train"] for path in photos.glob("*/*.png")}
    rows[photos / "red/3.png"][1] = "green"
    rows[photos / "blue/3.png"][1:] = ["red", "test"]
    write_csv(
        table_path := workspace.manifest_path.with_name("t.csv"), ["path", "label", "split"], rows.values()
    )
    client = start_review(table_path)
    [item] = client.get_items("label_errors")
    assert (item["name"], item["prediction"]) == ("red/3.png", ["red"])
    assert client.get_summary()["metrics"]["all"]["image_count"] == 59
    assert [entry["recall"] for entry in client.get_summary()["classes"]] == [1, 20 / 21, 1]
    undo_record = client.annotate_items([item], ["green"]).json()
    assert not client.get_items("label_errors")
    client.post("/undo", json=undo_record)
    assert client.get_items("label_errors") == [item]


def test_conflict_queue_groups_duplicates_until_labels_match(workspace, start_review):
    shutil.copy(workspace.data / "red/0.png", workspace.data / "blue/copy.png")
    shutil.copy(workspace.data / "green/0.png", workspace.data / "green/same_label.png")
    client = start_review(workspace.data)
    items = client.get_items("conflicts")
    assert {(item["name"], item["conflict_group"]) for item in items} == {
        ("red/0.png", 0),
        ("blue/copy.png", 0),
    }
    similar_items = client.get_items("similar", items[0]["id"], 2)
    assert {item["id"] for item in similar_items} == {item["id"] for item in items}
    client.annotate_items(items, ["red"])
    assert not client.get_items("conflicts")


@pytest.mark.parametrize("action", [["red"], "keep_conflict"])
def test_resolved_conflict_returns_after_duplicate_is_relabelled(workspace, start_review, action):
    shutil.copy(workspace.data / "red/0.png", workspace.data / "blue/copy.png")
    client = start_review(workspace.data)
    items = client.get_items("conflicts")
    edit = client.annotate_items(items, action).json()["edits"][0]
    assert not client.get_items("conflicts")
    edit = client.annotate_items([{"id": edit["id"], "annotation": edit["after"]}], edit["after"][0]).json()[
        "edits"
    ][0]
    assert not client.get_items("conflicts")
    client.annotate_items([{"id": edit["id"], "annotation": edit["after"]}], ["green"])
    assert len(client.get_items("conflicts")) == 2


def test_unknown_label_is_queued_and_is_not_a_conflict(workspace, start_review):
    shutil.copy(workspace.data / "red/0.png", workspace.data / "red/copy.png")
    client = start_review(workspace.data, dataset_options=DatasetOptions(task="multi"))
    assert not client.get_items("unknown_labels")
    client.post("/classes", json={"name": "dent"})
    items = {item["name"]: item for item in client.get_items("unknown_labels")}
    assert len(items) == 19
    client.annotate_items([items["red/0.png"]], ["red", "dent"])
    assert (len(client.get_items("unknown_labels")), client.get_items("conflicts")) == (18, [])
    client.annotate_items([items["red/copy.png"]], ["red"])
    assert len(client.get_items("conflicts")) == 2


def test_train_command_quotes_manifest_path(workspace, start_review):
    workspace.manifest_path = workspace.manifest_path.with_name("my labels; v2.csv")
    command = start_review(workspace.data).get_summary()["train_command"]
    assert shlex.split(command) == ["visionkit", "train", str(workspace.manifest_path), "--out", "RUN"]


def test_model_predictions_follow_class_rename_across_restart(workspace, start_review, trained_run):
    client = start_review(unlabelled=workspace.image_pool, model=trained_run)
    expected = {
        item["id"]: ["rust"] if item["prediction"] == ["red"] else item["prediction"]
        for item in client.get_items("next")
    }
    assert ["rust"] in expected.values()
    client.post("/rename", json={"old_name": "red", "new_name": "rust"})
    for session_client in (client, start_review(model=trained_run)):
        assert {item["id"]: item["prediction"] for item in session_client.get_items("next")} == expected
        assert len(session_client.get_summary()["classes"]) == 3


def test_model_provides_initial_predictions_and_ood_queue(workspace, start_review, trained_run):
    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 50).save(workspace.image_pool / "outlier.png")
    predictions = {
        f"pool/{Path(prediction.path).name}": prediction
        for prediction in visionkit.load(trained_run).predict(workspace.image_pool)
    }
    client = start_review(unlabelled=workspace.image_pool, model=trained_run)
    assert {item["name"]: item["prediction"] for item in client.get_items("next")} == {
        name: prediction.given for name, prediction in predictions.items()
    }
    ood_names = {name for name, prediction in predictions.items() if prediction.unfamiliar}
    assert (
        {item["name"] for item in client.get_items("out_of_distribution")}
        == ood_names
        >= {"pool/outlier.png"}
    )
    assert client.get_summary()["labelled_count"] == 0


def test_ood_queue_without_model_uses_distance_to_labelled_images(workspace, start_review):
    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 50).save(workspace.image_pool / "outlier.png")
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    assert "pool/outlier.png" in [item["name"] for item in client.get_items("out_of_distribution")]


def test_rename_merges_classes_and_supports_undo(workspace, start_review):
    client = start_review(workspace.data)
    undo_record = client.post("/rename", json={"old_name": "red", "new_name": "Blue"}).json()
    assert [(entry["name"], entry["count"]) for entry in client.get_summary()["classes"]] == [
        ("blue", 12),
        ("green", 6),
    ]
    assert client.post("/rename", json={"old_name": "green", "new_name": ""}).status_code == 422
    client.post("/undo", json=undo_record)
    assert len(client.get_items("class", "red")) == 6


def test_unreadable_queue_lists_file_until_excluded(workspace, start_review):
    (workspace.data / "red/empty.png").touch()
    client = start_review(workspace.data)
    [item] = client.get_items("unreadable")
    assert item["read_error"]
    assert client.get(f"/images/{item['id']}").status_code == 404
    client.annotate_items([item], "exclude")
    assert client.get_items("excluded")[0]["annotation"] == [None, "left out (was given: red)"]
    assert not client.get_items("unreadable")


def test_api_serves_only_manifest_images_to_same_origin(workspace, start_review):
    client = start_review(workspace.data)
    item = client.get_items("class", "red")[0]
    data_url = client.get(f"/images/{item['id']}").json()
    served_image = Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1])))
    assert np.array_equal(served_image, Image.open(workspace.data / item["name"]))
    for path in (
        f"/images/{workspace.image_pool}/red-7.png",
        "/images/..%2Fpool%2Fred-7.png",
        "/images/0",
        "/labels.csv",
    ):
        assert client.get(path).status_code == 404
    assert client.get("/summary", headers={"host": "example.test"}).status_code == 403
    assert client.post("/labels", json=[], headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
    assert client.post("/queue", json={"queue": "__init__"}).status_code == 422
