"""Tests for pooled, per-group and subgroup scores, run comparison and selective prediction."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import visionkit
from visionkit.errors import OptionError
from visionkit.evaluation.selective_prediction import REJECT_ALL_THRESHOLD, select_review_threshold
from visionkit.evaluation.subgroups import find_underperforming_subgroups
from visionkit.pipeline.stored_content import load_report_content
from visionkit.report.paper_tables import build_paper_tables
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import read_csv, write_csv

TRAIN_OPTIONS = {"epochs": 6, "batch_size": 16}


@pytest.fixture(scope="module")
def study_manifest(tmp_path_factory):
    """Write 3 images for each of 60 patients. At site `far`, color is independent of the label."""
    directory = tmp_path_factory.mktemp("study")
    rng = np.random.default_rng(0)
    rows = []
    for index in range(180):
        patient = index // 3
        site = ("north", "south", "far")[patient % 3]
        pixels = rng.integers(0, 130, (8, 8, 3), np.uint8)
        pixels[..., patient // 6 % 2 if site == "far" else patient % 2] += 110
        Image.fromarray(pixels).save(directory / f"{index}.png")
        rows.append((f"{index}.png", ("well", "ill")[patient % 2], f"P{patient}", site, 20 + patient, "=1+1"))
    write_csv(directory / "study.csv", ["image", "dx", "patient_id", "site", "age", "p_note"], rows)
    return directory / "study.csv"


@pytest.fixture(scope="module")
def run(study_manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "run"
    return visionkit.train(
        study_manifest,
        directory,
        folds=2,
        by=["Site", "age"],
        settings={"review.accuracy": 0.6},
        **TRAIN_OPTIONS,
    )


def test_pooled_scores_match_out_of_fold_predictions(run):
    rows = read_csv(run.folder / "out_of_fold.csv")
    pooled = run.metrics["cross_validation"]["pooled"]
    labels, predicted = ([row[key] for row in rows] for key in ("label", "predicted"))
    assert (pooled["n"], pooled["n_groups"]) == (180, 60)
    assert pooled["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    expected_auc = metrics.roc_auc_score(np.equal(labels, "ill"), [float(row["p_ill"]) for row in rows])
    assert pooled["per_class"]["ill"]["roc_auc"] == pytest.approx(expected_auc, abs=1e-3)
    assert (rows[0]["group"], rows[0]["data_p_note"]) == (rows[0]["patient_id"], "=1+1")


def test_per_group_scores_use_one_prediction_per_patient(run):
    probabilities_by_patient = {}
    for row in read_csv(run.folder / "predictions.csv"):
        probabilities_by_patient.setdefault((row["group"], row["label"]), []).append(float(row["p_ill"]))
    correct = [
        (np.mean(probabilities) > 0.5) == (label == "ill")
        for (_, label), probabilities in probabilities_by_patient.items()
    ]
    assert (run.metrics["per_group"]["n"], run.metrics["per_group"]["accuracy"]) == (
        len(correct),
        np.mean(correct),
    )


def test_underperforming_subgroup_is_reported(run):
    sites = run.metrics["cross_validation"]["by"]["site"]
    assert [site for site, scores in sites.items() if scores["shortfall"]] == ["far"]
    assert sites["far"]["accuracy"] < 0.7 < sites["north"]["accuracy"]
    assert "clearly worse where site is “far”" in run.report.read_text()
    assert [*run.metrics["cross_validation"]["by"]["age"]] == ["20 to 34", "35 to 49", "50 to 64", "65 to 79"]
    assert run.metrics["by"]["age"].keys() <= run.metrics["cross_validation"]["by"]["age"].keys()
    assert f"clearly worse: accuracy {100 * sites['far']['shortfall']:.1f} points" in run.summary()
    assert sum(scores["n"] for scores in run.metrics["by"]["site"].values()) == run.metrics["test"]["n"]


def test_subgroup_false_positive_rate_is_bounded_under_class_shift():
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(200):
        sites = rng.integers(0, 4, 100).repeat(3)
        labels = (rng.random(100).repeat(3) < np.where(sites == 0, 0.8, 0.2)).astype(int)
        correct = rng.random(100).repeat(3) < np.where(labels, 0.6, 0.95)
        false_positive_count += bool(
            find_underperforming_subgroups(correct, labels, np.arange(300) // 3, sites)
        )
    assert false_positive_count <= 12


def test_folds_by_column_hold_out_one_site_each(study_manifest, cli, tmp_path):
    status, stdout, _ = cli(
        "train", study_manifest, "--out", tmp_path / "run", "--folds", "site", "--epochs", 1
    )
    assert (status, "site far, 60 images" in stdout) == (0, True)
    assert all(row["fold"] == row["site"] for row in read_csv(tmp_path / "run/out_of_fold.csv"))
    site_assignments = {
        (row["site"], row["split"] == "test") for row in read_csv(tmp_path / "run/folds/1/split.csv")
    }
    assert site_assignments == {("far", True), ("north", False), ("south", False)}


def test_train_rejects_unknown_subgroup_column(study_manifest, tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'site'"):
        visionkit.train(study_manifest, tmp_path / "run", by="sit")


def test_compare_uses_shared_out_of_fold_images(run, study_manifest, tmp_path):
    (cleaned_manifest := study_manifest.with_name("cleaned.csv")).write_text(
        "".join(study_manifest.read_text().splitlines(True)[:-9])
    )
    comparison = visionkit.compare(
        run, visionkit.train(cleaned_manifest, tmp_path / "run", folds=2, epochs=1)
    )
    assert "the 171 out-of-fold images that they share, of 180 and 171" in str(comparison)
    first, second = csv.DictReader(io.StringIO(comparison.to_csv()))
    assert (
        float(first["roc_auc_interval_low"]) < float(first["roc_auc"]) < float(first["roc_auc_interval_high"])
    )
    assert float(second["roc_auc_difference"]) == pytest.approx(
        float(second["roc_auc"]) - float(first["roc_auc"])
    )
    assert f"({100 * float(first['accuracy_interval_low']):.1f} to" in comparison.to_latex()
    assert visionkit.compare(run, run, test=True).n == run.metrics["test"]["n"]


def test_figures_include_pooled_and_subgroup_tables(run):
    file_names = {path.name for path in visionkit.figures(run)}
    assert {"pooled_scores_by.pdf", "pooled_roc_curves.png", "classes.tex"} <= file_names
    rows = {(row["Answers"], row["Cases"]): row for row in read_csv(run.folder / "figures/summary.csv")}
    assert (rows["pooled folds", "each group once"]["N"], rows["pooled folds", "site: far"]["N"]) == (
        "60",
        "60",
    )


def test_review_threshold_meets_target_accuracy():
    rng = np.random.default_rng(0)
    accuracies = []
    for _ in range(200):
        confidence = 1 - rng.random(600) ** 4 / 2
        threshold = select_review_threshold(confidence, rng.random(600) < confidence, 0.97)
        accuracies.append(confidence[confidence >= threshold].mean())
    assert 0.97 <= np.mean(accuracies) < 0.98
    assert select_review_threshold(np.ones(98), np.ones(98, bool), 0.99) == REJECT_ALL_THRESHOLD
    assert select_review_threshold(np.ones(99), np.ones(99, bool), 0.99) < 1
    assert (
        select_review_threshold(np.ones(200), np.ones(200, bool), 0.99, np.arange(200) // 4)
        == REJECT_ALL_THRESHOLD
    )


def test_predict_sort_copies_files_without_overwriting(run, study_manifest, cli, tmp_path):
    paths = [row["path"] for row in read_csv(run.folder / "predictions.csv")]
    predictions = visionkit.load(run).predict(paths)
    review = run.metrics["test"]["review"]
    assert [p.needs_review for p in predictions] == [
        p.unfamiliar or p.confidence < review["threshold"] for p in predictions
    ]
    assert sum(not prediction.needs_review for prediction in predictions) == review["n"]
    Image.new("RGB", (8, 8), "blue").save(outlier_path := tmp_path / "odd.png")
    (same_name_path := tmp_path / "other/odd.png").parent.mkdir()
    Image.new("RGB", (9, 9), "blue").save(same_name_path)
    for _ in range(2):
        assert (
            cli("predict", run.folder, *paths, same_name_path, outlier_path, "--sort", tmp_path / "sorted")[0]
            == 0
        )
    actual = {path.relative_to(tmp_path / "sorted") for path in tmp_path.glob("sorted/*/*")}
    expected = {Path("_review" if p.needs_review else p.label, Path(p.path).name) for p in predictions}
    assert (len(actual - expected), (tmp_path / "sorted/_review/odd.png").read_bytes()) == (
        2,
        same_name_path.read_bytes(),
    )
    assert outlier_path.read_bytes() in [
        path.read_bytes() for path in tmp_path.glob("sorted/_review/odd-*.png")
    ]


@pytest.mark.parametrize(("column", "is_reported"), [("group", False), ("patient_id", True)])
def test_per_group_scores_are_hidden_for_duplicate_only_groups(column, is_reported, make_photos, tmp_path):
    rows = []
    for index, path in enumerate(
        sorted(make_photos(tmp_path / "photos", count_per_class=12).glob("*/*.png"))
    ):
        Image.open(path).save(path.with_suffix(".bmp"))
        rows += [(file, path.parent.name, index) for file in (path, path.with_suffix(".bmp"))]
    write_csv(tmp_path / "table.csv", ["path", "label", column], rows)
    run = visionkit.train(
        tmp_path / "table.csv", tmp_path / "run", model="compact_convnet", epochs=1, folds=2
    )
    page = run.report.read_text(encoding="utf-8")
    tables = build_paper_tables(load_report_content(RunDirectory(run.folder)))
    assert run.metrics["per_group"]["duplicates_only"] is not is_reported
    assert ("per group, " in run.summary()) is is_reported
    assert ("each group once" in str(tables)) is is_reported
    assert ("per-group" in page) is is_reported
    assert ("identify only duplicates" in page) is not is_reported
    if is_reported:
        assert page.index('id="classes"') < page.index('id="per-group"')
