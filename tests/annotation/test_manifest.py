import csv
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import visionkit
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets import open_data
from visionkit.datasets.cache import unpacked_archives
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError, OptionError
from visionkit.utils.csv_files import read_csv, write_csv


def load_training_labels(data_path):
    """Return the label text that `train` would read for each image, keyed by `directory/file_name`."""
    data = open_data(data_path)
    return {
        "/".join(Path(path).parts[-2:]): text for path, text in zip(data.paths, data.label_texts, strict=True)
    }


def test_training_labels_include_annotations_and_exclude_predictions(workspace, start_review):
    original_contents = {path: path.read_bytes() for path in workspace.data.parent.rglob("*.png")}
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    expected = load_training_labels(workspace.data)
    first_item, second_item, *remaining_items = client.get_items("next")
    excluded_item = client.get_items("class", "red")[0]
    assert all(item["prediction"] for item in remaining_items)
    client.annotate_items([first_item], ["violet"])
    client.annotate_items([second_item, excluded_item], "exclude")
    del expected[excluded_item["name"]]
    assert load_training_labels(workspace.manifest_path) == expected | {first_item["name"]: "violet"}
    assert original_contents == {path: path.read_bytes() for path in workspace.data.parent.rglob("*.png")}
    data = open_data(workspace.manifest_path)
    assert "not at random" in data.warnings[-1]
    assert not any(data.columns)  # otherwise the status column could be reported as a spurious feature


def test_multilabel_manifest_distinguishes_empty_label_set_from_unlabelled(workspace, start_review):
    client = start_review(unlabelled=workspace.image_pool, dataset_options=DatasetOptions(task="multi"))
    first_item, second_item, negative_item, excluded_item = client.get_items("next", count=4)
    client.post("/classes", json={"name": "a"})
    client.annotate_items([first_item], ["a, b"])
    client.annotate_items([second_item], ["a"])
    client.annotate_items([negative_item], [])
    client.annotate_items([excluded_item], "exclude")
    expected = {first_item["name"]: "a, b", second_item["name"]: "a", negative_item["name"]: ""}
    assert load_training_labels(workspace.manifest_path) == expected
    assert open_data(workspace.manifest_path).task.name == "multi"
    assert start_review().get_summary()["labelled_count"] == 3


def test_new_label_is_unknown_in_prelabelled_images(workspace, start_review):
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    client.post("/multilabel", json={"is_multilabel": True})
    client.post("/classes", json={"name": "dent"})
    item = client.get_items("next", count=1)[0]
    client.annotate_items([item], ["red", "dent"])
    labels = load_training_labels(workspace.manifest_path)
    assert (labels["red/0.png"], labels[item["name"]]) == ("dent (unknown)|red", "dent|red")
    assert client.post("/multilabel", json={"is_multilabel": False}).status_code == 422


@pytest.mark.parametrize(
    "names", [["a", "b", "a, b"], ["1", "2", "unknown", "1 2"], ["=SUM(A1)", "['x']", "a|b", "می\u200cرود"]]
)
def test_class_names_round_trip_through_manifest(workspace, start_review, names):
    client = start_review(unlabelled=workspace.image_pool)
    items = client.get_items("next", count=len(names))
    for item, name in zip(items, names, strict=True):
        client.annotate_items([item], [name]).raise_for_status()
    expected = {item["name"]: name for item, name in zip(items, names, strict=True)}
    assert load_training_labels(workspace.manifest_path) == expected
    assert ",=" not in workspace.manifest_path.read_text(encoding="utf-8")


def test_review_rejects_invalid_labels_and_normalizes_class_names(workspace, start_review):
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    items = client.get_items("next", count=1)
    for labels in (["unlabelled"], ["#N/A"], [" "], ["a\nb"], ["x" * 101], [], ["red", "green"]):
        assert client.annotate_items(items, labels).status_code == 422
    assert client.annotate_items(items, [" RED"]).json()["edits"][0]["after"] == [["red"], "labelled"]


def test_manifest_preserves_columns_of_partially_labelled_table(workspace, start_review):
    paths = sorted(workspace.data.rglob("*.png"))
    rows = [
        [
            path,
            path.parent.name if index % 3 > 0 else "",
            f"p{index // 2}",
            "test" if index > 13 else "train",
            f"={index}",
            "x",
        ]
        for index, path in enumerate(paths)
    ]
    table_path = workspace.manifest_path.with_name("t.csv")
    write_csv(table_path, ["file", "dx", "patient", "set", "note", "label"], rows)
    client = start_review(
        table_path, unlabelled=workspace.image_pool, dataset_options=DatasetOptions(label="dx")
    )
    assert client.get_summary()["pending_count"] == 6 + 42
    table_items = [item for item in client.get_items("next") if "pool" not in item["name"]]
    client.annotate_items(table_items, lambda item: [item["name"].split("/")[0]])
    data = open_data(workspace.manifest_path)
    assert data.label_texts == [path.parent.name for path in paths]
    assert data.user_groups == [row[2] for row in rows]
    assert data.user_splits.tolist() == [row[3] for row in rows]
    assert [(values["note"], values["given label"]) for values in data.columns] == [
        (row[4], "x") for row in rows
    ]


@pytest.mark.parametrize("classes", [(), ("red",), ("red", "green")])
def test_review_accepts_unlabelled_subdirectory_with_any_class_count(workspace, start_review, classes):
    (directory := workspace.data.with_name("mixed")).mkdir()
    workspace.image_pool.rename(directory / "unlabeled")
    for name in classes:
        (workspace.data / name).rename(directory / name)
    summary = start_review(directory).get_summary()
    assert (summary["labelled_count"], summary["pending_count"]) == (6 * len(classes), 42)


def test_review_resumes_from_manifest_inside_data_directory(workspace, start_review):
    workspace.manifest_path = workspace.data / "labels.csv"
    workspace.image_pool.rename(workspace.data / "unlabelled")
    client = start_review(workspace.data)
    client.post("/classes", json={"name": "amber"})
    client.annotate_items(client.get_items("class", "red")[:1], ["blue"])
    client.annotate_items(client.get_items("next")[:2], "exclude")
    summary = client.get_summary()
    content = workspace.manifest_path.read_bytes()
    assert [entry["name"] for entry in summary["classes"]] == ["blue", "green", "red", "amber"]
    for data in (workspace.data, None, workspace.manifest_path):
        assert (start_review(data).get_summary(), workspace.manifest_path.read_bytes()) == (summary, content)


@pytest.mark.parametrize("content", [b"path,label\na.png,cat\n", b"notes", b"\xff\xfe\0\1"])
def test_review_does_not_overwrite_unrelated_file(workspace, start_review, content):
    workspace.manifest_path.write_bytes(content)
    with pytest.raises(OptionError, match="not overwritten"):
        start_review(unlabelled=workspace.image_pool)
    assert workspace.manifest_path.read_bytes() == content


def test_review_preserves_concurrent_external_edits(workspace, start_review):
    client = start_review(unlabelled=workspace.image_pool)
    edited_item, unedited_item = client.get_items("next", count=2)
    rows = [row | {"note": "a;b"} for row in read_csv(workspace.manifest_path)]
    next(row for row in rows if row["path"] == edited_item["name"])["label"] = "dent"
    with workspace.manifest_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    response = client.annotate_items([edited_item], ["scratch"])
    assert response.status_code == 409
    assert response.json()["current_annotations"] == {edited_item["id"]: [["dent"], ""]}
    client.annotate_items([unedited_item], ["scratch"])
    assert load_training_labels(workspace.manifest_path) == {
        edited_item["name"]: "dent",
        unedited_item["name"]: "scratch",
    }
    assert {row["note"] for row in read_csv(workspace.manifest_path)} == {"a;b"}


def test_review_preserves_corrupt_manifest_and_recreates_deleted_manifest(workspace, start_review):
    client = start_review(workspace.data, unlabelled=workspace.image_pool)
    items = client.get_items("next", count=1)
    corrupt_content = workspace.manifest_path.read_bytes() + b'a.png,"b\n'
    workspace.manifest_path.write_bytes(corrupt_content)
    assert client.annotate_items(items, ["red"]).status_code == 503
    assert workspace.manifest_path.read_bytes() == corrupt_content
    with pytest.raises(DataError, match="quotation"):
        start_review()
    workspace.manifest_path.unlink()
    client.annotate_items(items, ["red"])
    assert len(load_training_labels(workspace.manifest_path)) == 19


def test_failed_save_leaves_state_unchanged(workspace, start_review, monkeypatch):
    client = start_review(unlabelled=workspace.image_pool)
    items = client.get_items("next", count=1)
    client.post("/classes", json={"name": "red"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left")))
        assert client.annotate_items(items, ["red"]).status_code == 507
    assert client.get_summary()["labelled_count"] == 0
    # The request must be idempotent, because the page retries after a lost response.
    assert [client.annotate_items(items, ["red"]).status_code for _ in range(2)] == [200, 200]


WRITER_SCRIPT = """
import sys
from visionkit.annotation import manifest
from visionkit.annotation.editor import AnnotationEdit, ManifestEditor
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation
manifest._LOCK_TIMEOUT_SECONDS = 240  # one writer can wait for all edits of the other
editor = ManifestEditor(ReviewManifest(sys.argv[1]))
print(flush=True)
input()
for row_id in [*editor.create_snapshot().rows][int(sys.argv[2]) :: 2]:
    editor.apply_edits([AnnotationEdit(row_id, Annotation(), Annotation((sys.argv[2],)))])
"""


def test_concurrent_writers_preserve_all_labels(tmp_path):
    manifest = ReviewManifest(tmp_path / "labels.csv")
    manifest.save((ManifestRow(tmp_path / f"{index}.png") for index in range(80)), classes=["0", "1"])
    command = [sys.executable, "-c", WRITER_SCRIPT, manifest.path]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with (
        subprocess.Popen([*command, "0"], **pipes) as even_writer,
        subprocess.Popen([*command, "1"], **pipes) as odd_writer,
    ):
        even_writer.stdout.readline()
        odd_writer.stdout.readline()
        for writer in (even_writer, odd_writer):
            os.write(writer.stdin.fileno(), b"\n")
    assert [row["label"] for row in read_csv(manifest.path)] == ["0", "1"] * 40


def test_labels_persist_after_server_is_killed(workspace, start_review):
    item = start_review(unlabelled=workspace.image_pool).get_items("next", count=1)[0]
    ReviewManifest(workspace.manifest_path).save(classes=["dent"])
    command = [
        sys.executable,
        "-m",
        "visionkit",
        "review",
        "--labels",
        workspace.manifest_path,
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            base_url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            body = f'[{{"id": "{item["id"]}", "before": [null, ""], "action": ["dent"]}}]'.encode()
            request = urllib.request.Request(f"{base_url}/labels", body, {"content-type": "application/json"})
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        finally:
            server.kill()
    assert load_training_labels(workspace.manifest_path) == {item["name"]: "dent"}


@pytest.mark.parametrize(
    ("group", "expected_prefix"), [(None, "patient"), (r"patient(\d)", ""), ("subfolder", "patient")]
)
def test_manifest_stores_path_groups_for_labelled_and_unlabelled_images(
    workspace, start_review, group, expected_prefix
):
    for path in [*workspace.data.rglob("*.png"), *workspace.image_pool.iterdir()]:
        (group_directory := path.parent / f"patient{path.stem[-1]}").mkdir(exist_ok=True)
        path.rename(group_directory / f"{group_directory.name}-{path.name}")
    client = start_review(
        workspace.data, unlabelled=workspace.image_pool, dataset_options=DatasetOptions(group=group)
    )
    client.annotate_items(client.get_items("next"), ["red"])
    data = open_data(workspace.manifest_path)
    assert (len(data), data.user_groups) == (
        60,
        [expected_prefix + Path(path).stem[-1] for path in data.paths],
    )


@pytest.mark.parametrize("archive_is_root", [False, True])
def test_archive_labels_persist_after_archive_update_and_cache_eviction(
    workspace, start_review, archive_is_root
):
    def start_archive_review():
        archive = shutil.make_archive(workspace.data, "zip", workspace.data)
        rows = [
            [path.relative_to(workspace.data), path.parent.name] for path in workspace.data.rglob("*.png")
        ]
        write_csv(table_path := workspace.manifest_path.with_name("t.csv"), ["path", "label"], rows)
        return (
            start_review(table_path, dataset_options=DatasetOptions(root=archive))
            if archive_is_root
            else start_review(archive)
        )

    client = start_archive_review()
    item = client.get_items("class", "red")[0]
    client.annotate_items([item], ["blue"])
    original_content = (workspace.data / item["name"]).read_bytes()
    for name in ("red/new.png", item["name"]):
        shutil.copy(workspace.image_pool / "red-7.png", workspace.data / name)
    assert start_archive_review().get_summary()["labelled_count"] == 19
    unpacked_archives.clear_entries()
    assert load_training_labels(workspace.manifest_path) == load_training_labels(workspace.data) | {
        item["name"]: "blue"
    }
    assert (
        workspace.manifest_path.with_name("labels-images") / "data" / item["name"]
    ).read_bytes() == original_content


def test_cleaned_archive_manifest_loads_after_cache_eviction(workspace):
    visionkit.audit(
        shutil.make_archive(workspace.data, "zip", workspace.data),
        clean=workspace.manifest_path,
        duplicates="exact",
    )
    unpacked_archives.clear_entries()
    assert load_training_labels(workspace.manifest_path) == load_training_labels(workspace.data)
    shutil.copy(workspace.image_pool / "red-7.png", workspace.data / "red/0.png")
    with pytest.raises(DataError, match="was not overwritten"):
        visionkit.audit(
            shutil.make_archive(workspace.data, "zip", workspace.data),
            clean=workspace.manifest_path,
            duplicates="exact",
        )


@pytest.mark.parametrize("labels", [None, (), ("a",), ("a|b",), ('"a', "b (unknown)"), ("given: a)",)])
def test_annotation_round_trips_through_exclusion(labels):
    labelled_statuses = [
        "given",
        "given, checked",
        "labelled",
        "labelled, checked",
        "given, conflict kept, checked",
    ]
    for status in ["", "cleared"] if labels is None else labelled_statuses:
        annotation = Annotation(labels, status).to_excluded()
        assert (annotation.is_excluded, annotation.is_prelabelled, annotation.is_verified) == (
            True,
            False,
            False,
        )
        assert annotation.to_included() == (labels, status)


def test_restore_applies_class_rename_after_restart(workspace, start_review):
    client = start_review(workspace.data)
    client.annotate_items(client.get_items("class", "red")[:1], "exclude")
    client.post("/rename", json={"old_name": "red", "new_name": "rust"})
    client = start_review(workspace.data)
    response = client.annotate_items(client.get_items("excluded"), "restore")
    assert response.json()["edits"][0]["after"] == [["rust"], "given"]


def test_new_label_is_unknown_in_existing_annotations_and_after_undo(workspace, start_review):
    client = start_review(
        workspace.data, unlabelled=workspace.image_pool, dataset_options=DatasetOptions(task="multi")
    )
    relabelled_item, excluded_item, *_ = client.get_items("class", "red")
    [pool_item] = client.get_items("next", count=1)
    undo_record = client.annotate_items([relabelled_item], ["blue"]).json()
    client.annotate_items([pool_item], [])
    client.annotate_items([excluded_item], "exclude")
    client.post("/classes", json={"name": "boat"})
    client.annotate_items(client.get_items("excluded"), "restore")
    labels = load_training_labels(workspace.manifest_path)
    assert [labels[item["name"]] for item in (relabelled_item, excluded_item, pool_item)] == [
        "blue|boat (unknown)",
        "boat (unknown)|red",
        "boat (unknown)",
    ]
    client.post("/undo", json=undo_record).raise_for_status()
    assert load_training_labels(workspace.manifest_path)[relabelled_item["name"]] == "boat (unknown)|red"


def test_class_missing_from_data_or_manifest_is_marked_unknown(workspace, start_review, trained_run, capsys):
    def import_labels(labels, **options):
        rows = [[workspace.data / f"red/{index}.png", text] for index, text in labels.items()]
        write_csv(table_path := workspace.manifest_path.with_name("t.csv"), ["path", "labels"], rows)
        start_review(table_path, dataset_options=DatasetOptions(task="multi"), **options)
        return load_training_labels(workspace.manifest_path)

    assert import_labels({0: "red|green", 1: "red"}, model=trained_run)["red/1.png"] == "blue (unknown)|red"
    labels = import_labels({1: "red", 2: "dent|red"})
    assert [labels[f"red/{index}.png"] for index in range(3)] == [
        "blue (unknown)|dent (unknown)|green|red",
        "blue (unknown)|red",
        "blue (unknown)|dent|green (unknown)|red",
    ]
    assert "differ" not in capsys.readouterr().err


def test_class_added_before_multilabel_mode_is_unknown_in_prelabelled_images(workspace, start_review):
    client = start_review(workspace.data)
    client.post("/classes", json={"name": "dent"})
    original_content = workspace.manifest_path.read_bytes()
    client.post("/multilabel", json={"is_multilabel": True})
    assert load_training_labels(workspace.manifest_path)["red/0.png"] == "dent (unknown)|red"
    client.post("/multilabel", json={"is_multilabel": False})
    assert workspace.manifest_path.read_bytes() == original_content
