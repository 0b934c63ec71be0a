import csv
import dataclasses
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.errors import DataError, OptionError
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.csv_files import read_csv, write_csv


@pytest.fixture(scope="module")
def large_image_run(make_photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("larger")
    photos = make_photos(directory / "photos", size=96)
    settings = {"split.duplicates": "pixels"}
    run = visionkit.train(photos, directory / "run", model="simple_convnet", epochs=1, settings=settings)
    return run.folder


def test_evaluate_excludes_moved_training_images(trained_run, photos, tmp_path):
    moved_directory = shutil.copytree(photos, tmp_path / "moved")
    result = visionkit.evaluate(trained_run, moved_directory, out=tmp_path / "a")
    assert result.metrics["test"]["n"] == trained_run.metrics["test"]["n"]
    assert result.metrics["test"]["loss"] == pytest.approx(trained_run.metrics["test"]["loss"], abs=1e-5)
    unfiltered_result = visionkit.evaluate(trained_run, moved_directory, out=tmp_path / "b", keep_seen=True)
    assert unfiltered_result.metrics["test"]["n"] == 60
    assert "inflated" in unfiltered_result.summary()


@pytest.mark.parametrize("image_size", [96, 160, 48])
def test_evaluate_excludes_reencoded_duplicates_without_originals(
    large_image_run, make_photos, tmp_path, image_size
):
    directory = make_photos(tmp_path / "data", count_per_class=6, size=image_size, seed=9)
    for index, row in enumerate(read_csv(large_image_run / "split.csv")):
        if row["split"] != "test":
            Image.open(row["path"]).resize((image_size, image_size)).save(
                directory / row["label"] / f"copy{index}.jpg", quality=95, subsampling=0
            )
    result = visionkit.evaluate(large_image_run, directory, out=tmp_path / "out")
    scored_paths = [row["path"] for row in read_csv(result.folder / "predictions.csv")]
    assert sorted(scored_paths) == sorted(map(str, directory.glob("*/*.png")))


@pytest.fixture(scope="module")
def patient_study(make_photos, tmp_path_factory):
    """Train on 20 patients at 2 sites, export the run, and write new images of those and 8 other patients."""
    directory = tmp_path_factory.mktemp("clinic")
    header = ["path", "label", "patient_id", "site"]

    def write_manifest(name, seed, patient_count):
        files = sorted(make_photos(directory / name, count_per_class=patient_count, seed=seed).glob("*/*"))
        rows = [
            (f, f.parent.name, f"Meier {f.stem}", "AB"[int(f.stem) % 2] if int(f.stem) < 24 else "C")
            for f in files
        ]
        write_csv(directory / f"{name}.csv", header, rows)
        return directory / f"{name}.csv"

    run = visionkit.train(write_manifest("old", 0, 20), directory / "run", epochs=1, group="patient_id")
    return SimpleNamespace(
        run_directory=run.folder,
        export_path=visionkit.export(run, directory / "model.onnx").path,
        new_manifest=write_manifest("new", 1, 28),
    )


def test_split_file_preserves_columns_and_reproduces_split(patient_study, tmp_path):
    rows = read_csv(patient_study.run_directory / "split.csv")
    assert all(row["group"] == row["patient_id"] == f"Meier {Path(row['path']).stem}" for row in rows)
    assert {row["site"] for row in rows} == {"A", "B"}
    repeated_run = visionkit.train(
        patient_study.run_directory / "split.csv",
        tmp_path / "run",
        recipe=patient_study.run_directory / "recipe.toml",
    )
    assert read_csv(repeated_run.folder / "split.csv") == rows


def test_evaluate_excludes_and_reports_group_leakage(patient_study, tmp_path):
    training_groups = {
        row["group"] for row in read_csv(patient_study.run_directory / "split.csv") if row["split"] != "test"
    }
    result = visionkit.evaluate(patient_study.run_directory, patient_study.new_manifest, out=tmp_path)
    assert (result.metrics["test"]["n"], result.metrics["test"]["n_groups"]) == (
        56 - 2 * len(training_groups),
        28 - len(training_groups),
    )
    assert (
        f"Of 56 images, {2 * len(training_groups)} share their group (patient_id)"
        in result.metrics["notes"][0]
    )


def test_export_reports_that_group_ids_are_unchecked(patient_study, tmp_path):
    metrics = visionkit.evaluate(
        patient_study.export_path, patient_study.new_manifest, out=tmp_path / "new"
    ).metrics
    assert metrics["test"]["n"] == 56
    assert "no group ids (patient_id) and cannot check for group leakage" in metrics["notes"][0]
    metrics = visionkit.evaluate(
        patient_study.export_path, patient_study.new_manifest.with_name("old.csv"), out=tmp_path / "old"
    ).metrics
    assert metrics["test"]["n"] == 6
    assert metrics["notes"] == [
        "Of 40 images, 34 trained or validated the model. They are excluded from the scores."
    ]


def test_export_is_independent_of_ids_paths_and_file_digests(patient_study, tmp_path):
    run = RunDirectory(shutil.copytree(patient_study.run_directory, tmp_path / "run"))
    image_index = run.read_index()
    images = [
        image._replace(
            path=f"other/{index}.dcm",
            content_hash=f"{index:016x}",
            group=f"other {image.cluster}",
            columns={"patient_id": f"other {image.cluster}"},
        )
        for index, image in enumerate(reversed(image_index.images))
    ]
    run.write_index_and_split(dataclasses.replace(image_index, images=images), parent_run_images=[])
    original = visionkit.load(patient_study.export_path).card
    renamed = visionkit.load(visionkit.export(run.path, tmp_path / "other.onnx")).card
    assert vars(renamed) == vars(original) | {"checksums": renamed.checksums}
    assert b"Meier" not in (run / RunFile.MODEL_CARD).read_bytes()


def test_export_reports_training_images_without_hash(make_photos, tmp_path):
    photos = make_photos(tmp_path / "photos")
    Image.new("RGB", (32, 32), "red").save(photos / "red" / "blank.png")
    run = visionkit.train(photos, tmp_path / "run", epochs=1, settings={"split.test": 0.0})
    notes = visionkit.evaluate(visionkit.export(run, tmp_path / "model.onnx"), photos).metrics["notes"]
    assert "no hash for 1 training image " in notes[-1]


def test_site_leakage_is_reported_as_groups_not_duplicates(patient_study, tmp_path):
    new_result = visionkit.evaluate(
        patient_study.run_directory, patient_study.new_manifest, out=tmp_path / "new", group="site"
    )
    assert new_result.metrics["test"]["n"] == 8
    assert "48 share their group (site)" in new_result.metrics["notes"][0]
    old_result = visionkit.evaluate(
        patient_study.run_directory,
        patient_study.new_manifest.with_name("old.csv"),
        out=tmp_path / "old",
        group="site",
    )
    assert old_result.metrics["test"]["n"] == 6
    assert "groups" in old_result.metrics["test"]["caveat"]
    assert "duplicates" not in new_result.metrics["notes"][0] + old_result.metrics["notes"][0]


def test_evaluate_warns_for_export_without_hashes(trained_run, photos, tmp_path):
    export = visionkit.export(trained_run, tmp_path / "a.onnx", hashes=False)
    assert "no record of its training images" in visionkit.evaluate(export, photos).metrics["notes"][0]


def test_compare_preserves_evaluation_groups(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (240, 8, 8), np.uint8)
    labels = np.arange(240) % 2
    data = visionkit.build("dataset", "arrays", images=images, labels=labels, groups=np.arange(240) // 12)
    runs = [visionkit.train(data, tmp_path / f"{seed}", epochs=1, seed=seed) for seed in (0, 1)]
    order = rng.permutation(240)
    shuffled = visionkit.build(
        "dataset", "arrays", images=images[order], labels=labels[order], groups=order // 12
    )
    evaluations = [
        visionkit.evaluate(run, dataset) for run, dataset in zip(runs, (data, shuffled), strict=True)
    ]
    run_differences, evaluation_differences = (
        visionkit.compare(pair).entries[1].differences for pair in (runs, evaluations)
    )
    assert vars(evaluation_differences["accuracy"]) == pytest.approx(vars(run_differences["accuracy"]))
    self_difference = visionkit.compare(runs[0], evaluations[0]).entries[1].differences["accuracy"]
    assert (self_difference.low, self_difference.high) == (0, 0)


def test_compare_reports_differing_decision_rules(trained_run, photos, tmp_path):
    settings = {"operating_point": {"positive": "red", "sensitivity": 0.9}}
    thresholded_run = visionkit.train(photos, tmp_path / "careful", epochs=1, settings=settings)
    first, second = visionkit.compare(trained_run, visionkit.evaluate(thresholded_run, photos)).entries
    assert "predicts the most probable class" in first.verdict
    assert "predicts red at >=" in second.verdict
    assert "predicts" not in str(visionkit.compare(trained_run, trained_run))


def test_evaluate_matches_classes_by_name_in_flat_directory(trained_run, make_photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for path in make_photos(tmp_path / "new", count_per_class=4, seed=5).glob("*/*.png"):
        path.rename(tmp_path / "flat" / f"{path.parent.name} ({path.stem}).png")
    scores = visionkit.evaluate(trained_run, tmp_path / "flat", out=tmp_path / "out").metrics["test"]
    assert (scores["n"], scores["accuracy"], scores["per_class"]["blue"]["sensitivity"]) == (8, 1, None)


def test_evaluate_rejects_unknown_class(trained_run, make_photos, tmp_path):
    with pytest.raises(DataError, match="purple"):
        visionkit.evaluate(
            trained_run,
            make_photos(tmp_path / "new", ("red", "purple"), count_per_class=2),
            out=tmp_path / "out",
        )


def test_evaluate_never_overwrites_run_results(trained_run, photos, tmp_path):
    run = shutil.copytree(trained_run.folder, tmp_path / "run")
    assert visionkit.evaluate(run, photos).folder != visionkit.evaluate(run, photos).folder
    with pytest.raises(OptionError, match="contains a run"):
        visionkit.evaluate(run, photos, out=run)
    assert (run / "metrics.json").read_bytes() == (trained_run.folder / "metrics.json").read_bytes()


def write_predictions(directory, error_count, row_count=200):
    directory.mkdir()
    rows = [f"/{directory.name}/{i}.png,{i % 2},{(i + (i < error_count)) % 2}" for i in range(row_count)]
    (directory / "predictions.csv").write_text("\n".join(["path,label,predicted", *rows]))
    return directory


def test_compare_distinguishes_significant_difference_from_noise(tmp_path):
    runs = [
        write_predictions(tmp_path / name, error_count)
        for name, error_count in (("a", 40), ("b_1", 39), ("c&d", 4))
    ]
    comparison = visionkit.compare(runs)
    assert [entry.verdict.split(",")[0] for entry in comparison.entries] == [
        "reference",
        "within noise",
        "higher accuracy",
    ]
    last_row = list(csv.DictReader(io.StringIO(comparison.to_csv())))[-1]
    assert float(last_row["accuracy_low"]) < float(last_row["accuracy_difference"]) == pytest.approx(0.18)
    assert r"c\&d & 98.0\%" in comparison.to_latex()


def test_compare_rejects_different_test_images(tmp_path):
    with pytest.raises(DataError, match="not tested on the same images"):
        visionkit.compare(
            write_predictions(tmp_path / "a", 0), write_predictions(tmp_path / "b", 0, row_count=100)
        )


def test_compare_scores_run_without_result_files(trained_run, tmp_path):
    engine_run = shutil.copytree(
        trained_run.folder, tmp_path / "bare", ignore=shutil.ignore_patterns("pred*", "metrics*")
    )
    comparison = visionkit.compare(trained_run, engine_run)
    assert comparison.n == len(read_csv(trained_run.folder / "predictions.csv"))
    assert comparison.entries[1].differences["accuracy"].difference == 0


def test_compare_rejects_invalid_run_path(tmp_path):
    (tmp_path / "predictions.csv").write_text("a,b\n1,2\n")
    for name, message in {
        "": "has no path",
        "predictions.csv": "`evaluate` on the export",
        "x": "not exist",
    }.items():
        with pytest.raises(DataError, match=message):
            visionkit.compare(tmp_path / name)
