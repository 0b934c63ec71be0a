import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.annotation.active_learning import select_by_coverage
from visionkit.annotation.embedding import ImageEmbedder
from visionkit.annotation.image_pool import ImagePool
from visionkit.utils.csv_files import write_csv


def test_suggest_excludes_labelled_duplicate_and_unreadable_images(workspace, cli, monkeypatch):
    monkeypatch.chdir(workspace.image_pool.parent)
    shutil.copy(workspace.data / "red/0.png", workspace.image_pool / "same.png")
    Image.open(workspace.data / "red/1.png").save(workspace.image_pool / "saved again.jpg", quality=95)
    shutil.copy(workspace.image_pool / "red-7.png", workspace.image_pool / "duplicate.png")
    (workspace.image_pool / "broken.png").touch()
    status, stdout, stderr = cli("suggest", "data", "--unlabelled", "pool", "--count", 50)
    names = [Path(line).relative_to("pool").name for line in stdout.splitlines()]
    assert (status, len(names), len(set(names))) == (0, 42, 42)
    assert len({"duplicate.png", "red-7.png"} & {*names}) == 1
    assert not {"same.png", "saved again.jpg", "broken.png"} & {*names}
    assert "found 42 images, not 50" in stderr
    assert (
        cli("suggest", "data", "--unlabelled", "pool", "--count", 5)[1].splitlines()
        == stdout.splitlines()[:5]
    )


def test_suggest_covers_all_classes_without_labels(workspace):
    assert len({path.name.split("-")[0] for path in visionkit.suggest(None, workspace.image_pool, 6)}) == 3


def test_suggest_treats_empty_data_as_no_labels(workspace, tmp_path):
    (tmp_path / "empty/red").mkdir(parents=True)
    workspace.manifest_path.write_text("path,label\n")
    for data in (tmp_path / "empty", workspace.manifest_path):
        assert visionkit.suggest(data, workspace.image_pool, 3) == visionkit.suggest(
            None, workspace.image_pool, 3
        )


def test_suggest_skips_images_annotated_in_review_manifest(workspace, start_review):
    client = start_review(unlabelled=workspace.image_pool)
    items = client.get_items("next")
    client.annotate_items(items[:20], ["a"])
    client.annotate_items(items[20:39], "exclude")
    for unlabelled_directory in (None, workspace.image_pool):
        suggested_paths = visionkit.suggest(workspace.manifest_path, unlabelled_directory, 10)
        assert {f"pool/{path.name}" for path in suggested_paths} == {item["name"] for item in items[39:]}


@pytest.mark.parametrize("archive_is_root", [False, True])
def test_suggest_prints_archive_relative_paths(workspace, cli, archive_is_root):
    workspace.image_pool.rename(workspace.data / "unlabelled")
    expected = [
        path.relative_to(workspace.data.parent) for path in visionkit.suggest(workspace.data, count=4)
    ]
    archive = shutil.make_archive(workspace.data, "zip", workspace.data.parent, "data")
    rows = [[path.relative_to(workspace.data), path.parent.name] for path in workspace.data.rglob("*.png")]
    write_csv(workspace.manifest_path, ["path", "label"], rows)
    (table_directory := workspace.manifest_path.parent / "tables").mkdir()
    data_arguments = (
        [workspace.manifest_path.rename(table_directory / "t.csv"), "--root", archive]
        if archive_is_root
        else [archive]
    )
    status, stdout, stderr = cli("suggest", *data_arguments, "--count", 4)
    assert (status, [*map(Path, stdout.splitlines())]) == (0, expected)
    assert f"relative to the archive {archive}" in stderr


def test_suggest_embeds_only_uncached_images(workspace, monkeypatch, make_photos):
    initial_paths = visionkit.suggest(workspace.data, workspace.image_pool, 5)
    embedded_indices = []
    compute_records = ImageEmbedder.compute_records
    monkeypatch.setattr(
        ImageEmbedder,
        "compute_records",
        lambda self, indices: embedded_indices.extend(indices) or compute_records(self, indices),
    )
    moved_pool = workspace.image_pool.rename(workspace.image_pool.with_name("moved"))
    assert [path.name for path in visionkit.suggest(workspace.data, moved_pool, 5)] == [
        path.name for path in initial_paths
    ]
    assert not embedded_indices
    make_photos(moved_pool, ["new"], count_per_class=2, seed=71)
    visionkit.suggest(workspace.data, moved_pool, 5)
    assert len(embedded_indices) == 2


def test_suggest_succeeds_with_cache_disabled(workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "0")
    assert len(visionkit.suggest(None, workspace.data / "red", 3)) == 3


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "No candidate images"),
        (["data"], "no unlabelled images"),
        (["--unlabelled", "pool", "--label", "dx"], "require DATA"),
        (["data", "--root", "pool"], "is not a table"),
        (["--unlabelled", "absent"], "must be a directory"),
        (["absent", "--unlabelled", "pool"], "must be a directory, an archive or a table"),
        (["--unlabelled", "pool", "--count", 0], "`count` must be >= 1"),
    ],
)
def test_suggest_rejects_invalid_arguments(workspace, cli, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(workspace.image_pool.parent)
    status, stdout, stderr = cli("suggest", *arguments)
    assert (status, stdout) == (1, "")
    assert expected_message in stderr


def test_coverage_selection_prefers_low_margins_and_unlabelled_clusters():
    cluster_ids = np.repeat(np.arange(3), 10)
    indices = np.arange(30)
    duplicate_pairs = np.array([[0, 1]])
    embeddings = np.eye(3, dtype=np.float32)[cluster_ids]
    image_pool = ImagePool([""] * 30, [], embeddings, indices, duplicate_pairs, indices, {})
    eligible_mask = np.ones(30, bool)
    empty_indices = indices[:0]
    for cluster_id in range(3):
        margins = np.where(cluster_ids == cluster_id, 0.0, 1.0)
        assert (
            cluster_ids[select_by_coverage(image_pool, eligible_mask, empty_indices, margins, 1)]
            == cluster_id
        )
    assert {*cluster_ids[select_by_coverage(image_pool, eligible_mask, indices[:1], None, 2)]} == {1, 2}
    assert len(select_by_coverage(image_pool, eligible_mask, empty_indices, None, 30)) == 29


def test_suggest_excludes_near_duplicate_of_labelled_image(shared_data, tmp_path):
    source_paths = sorted((shared_data / "suite/beans").iterdir())[::80]
    for index, path in enumerate(source_paths):
        directory = tmp_path / (f"data/{index % 2}" if index < 4 else "pool")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    with Image.open(source_paths[0]) as image:
        image.resize((160, 160)).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "pool/copy.jpg")
    suggested_paths = visionkit.suggest(tmp_path / "data", tmp_path / "pool", 20)
    assert {path.name for path in suggested_paths} == {path.name for path in source_paths[4:]}
