import itertools
import shutil
from collections import defaultdict

import numpy as np
from PIL import Image
from scipy import ndimage

import visionkit
from tests.speedups import enable_full_reports
from visionkit.datasets import open_data
from visionkit.utils.csv_files import read_csv, write_csv


def test_audit_detects_each_defect_type(make_photos, tmp_path):
    data = tmp_path / "data"
    make_photos(data / "train", count_per_class=12)
    make_photos(data / "test", count_per_class=3, seed=1)
    shutil.copy(data / "test/red/0.png", data / "train/red/leak.png")
    shutil.copy(data / "train/red/1.png", data / "train/green/conflict.png")
    (data / "train/red/broken.jpg").write_text("not an image")
    Image.effect_noise((400, 20), 60).save(data / "train/red/strip.png")
    audit = visionkit.audit(data, out=tmp_path / "audit.html")
    assert audit["unreadable"] == [str(data / "train/red/broken.jpg")]
    assert len(audit["duplicates"]) == 2
    assert [set(group) for group in audit["conflicts"]] == [
        {str(data / "train/red/1.png"), str(data / "train/green/conflict.png")}
    ]
    assert [(leak["path"], leak["matches_split"]) for leak in audit["leaks"]] == [
        (str(data / "train/red/leak.png"), "test")
    ]
    assert [outlier["width"] for outlier in audit["odd_sizes"]] == [400]
    assert "conflict.png" in (tmp_path / "audit.html").read_text()


def test_busi_duplicates_match_published_groups(shared_data):
    def collect_pairs(groups):
        return {frozenset(pair) for group in groups for pair in itertools.combinations(group, 2)}

    published_groups = defaultdict(list)
    for row in read_csv(shared_data / "busi/fold0.csv"):
        published_groups[row["group"]].append(str(shared_data / "busi" / row["path"]))
    with enable_full_reports(False):
        audit = visionkit.audit(shared_data / "busi")
    actual = collect_pairs(audit["duplicates"])
    expected = collect_pairs(published_groups.values())
    assert audit["images"] == 780
    assert len(actual & expected) >= 0.95 * max(len(expected), len(actual))
    assert any(
        all(any(p.endswith(n) for p in group) for n in ("benign (433).png", "malignant (145).png"))
        for group in audit["conflicts"]
    )


def test_clean_removes_corrupt_duplicate_and_conflicting_images(make_photos, cli, tmp_path):
    photos = make_photos(tmp_path / "photos", count_per_class=8)
    (photos / "red/empty.png").touch()
    shutil.copy(photos / "red/0.png", photos / "red/copy.png")
    shutil.copy(photos / "red/1.png", photos / "green/wrong.png")
    rows = [
        (path, path.parent.name, f"{path.parent.name}-{path.stem}", "x")
        for path in sorted(photos.glob("*/*"))
    ]
    rows = [
        (path, label, "red-copy" if patient == "red-2" else patient, site)
        for path, label, patient, site in rows
    ]
    write_csv(tmp_path / "all.csv", ["path", "label", "patient", "site"], rows)
    for _ in range(2):
        assert "lists 15 images" in cli("audit", tmp_path / "all.csv", "--clean", tmp_path / "clean.csv")[1]
    audit = visionkit.audit(tmp_path / "clean.csv")
    assert (audit["images"], audit["unreadable"], audit["duplicates"]) == (15, [], [])
    assert audit["classes"]["red"]["groups"] == 6  # the duplicate merges the groups red-0 and red-copy
    assert [row["label"] for row in read_csv(tmp_path / "clean-conflicts.csv")] == ["green", "red"]
    (tmp_path / "clean.csv").write_text("edited")
    assert "was not overwritten" in cli("audit", tmp_path / "all.csv", "--clean", tmp_path / "clean.csv")[2]


def test_shortcut_appears_in_audit_console_and_first_report_warning(make_photos, cli, tmp_path):
    make_photos(tmp_path / "data", ["red"], count_per_class=30, size=16)
    make_photos(tmp_path / "data", ["green"], count_per_class=30, size=24, seed=1)
    [shortcut] = visionkit.audit(tmp_path / "data")["shortcuts"]
    assert (shortcut["class"] in ("red", "green"), shortcut["cue"]) == (True, "width and height")
    assert shortcut["text"] in cli("audit", tmp_path / "data")[1]
    assert shortcut["text"] in cli("train", tmp_path / "data", "--out", tmp_path / "run", "--epochs", 1)[1]
    page = (tmp_path / "run/report.html").read_text()
    assert "<li><b>The dataset has a shortcut." in page.split("<ul>")[1][:60]


def test_audit_detects_multiband_near_duplicates():
    rng = np.random.default_rng(0)
    coarse = rng.integers(20, 230, (20, 8, 8, 5))
    images = ndimage.zoom(coarse, (1, 4, 4, 1), order=1)
    images[1] = images[0, :, ::-1] + rng.integers(-2, 3, images[0].shape)
    assert visionkit.audit((images.astype(np.uint8), [0, 1] * 10))["duplicates"] == [["image#0", "image#1"]]


def test_clean_keeps_image_sequence_and_merges_duplicate_labels(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    scenes = ndimage.zoom(rng.integers(20, 230, (14, 8, 8)), (1, 8, 8), order=1)
    for index, scene in enumerate([*[scenes[0]] * 12, *scenes[1:], scenes[1]]):
        noise = rng.integers(-2, 3, scene.shape)
        pixels = scene + noise if index < 12 else scene
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
        rows.append([f"{index}.png", *{12: (1, ""), 25: ("", 1)}.get(index, (int(index < 6), 0)), "x"])
    write_csv(tmp_path / "all.csv", ["path", "crack", "rust", "class"], rows)
    visionkit.audit(tmp_path / "all.csv", label="crack,rust", clean=tmp_path / "clean.csv")
    data = open_data(tmp_path / "clean.csv")
    assert data.label_texts == [*["crack"] * 6, *[""] * 6, "crack|rust", *[""] * 12]
    assert len(set(data.user_groups[:12])) == 1


def test_audit_and_clean_accept_unlabelled_images(make_photos, cli, tmp_path):
    directory = make_photos(tmp_path, ["images"], count_per_class=6) / "images"
    shutil.copy(directory / "0.png", directory / "copy.png")
    (directory / "empty.png").touch()
    status, stdout, _ = cli(
        "audit", directory, "--clean", tmp_path / "clean.csv", "--out", tmp_path / "audit.html"
    )
    assert (status, "Groups of duplicates: 1" in stdout, "Unreadable files: 1" in stdout) == (0, True, True)
    audit = visionkit.audit(tmp_path / "clean.csv")
    assert ([*audit["classes"]], audit["images"], audit["duplicates"]) == (["unlabelled"], 6, [])
