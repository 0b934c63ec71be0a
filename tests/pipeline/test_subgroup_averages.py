"""Tests that the macro averages of all subgroups use the same classes."""

import numpy as np
import pytest
from sklearn import metrics

import visionkit
from visionkit import report
from visionkit.model_card import ModelCard
from visionkit.pipeline.subgroup_scores import add_subgroup_scores, encode_subgroup_metrics
from visionkit.tasks import infer_task
from visionkit.utils.csv_files import read_csv, write_csv

CLASSES = ["a", "b", "c", "d"]
SITES = np.repeat(["north", "south", "tiny"], [100, 99, 1])


def compute_metrics(labels, probabilities):
    task = infer_task(labels)
    predicted = task.apply_decision_rule(probabilities)
    scores = task.compute_scores(labels, probabilities, CLASSES, predicted=predicted, groups=None)
    column_values = [{"site": site} for site in SITES.tolist()]
    results = report.Results(
        scores, [""] * 200, labels, probabilities, clusters=np.arange(200), cells=column_values
    )
    return encode_subgroup_metrics(
        add_subgroup_scores(results, ModelCard(CLASSES, None, task=task), ["site"])
    )


def test_multiclass_averages_omit_class_missing_from_one_subgroup():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, np.where(SITES == "north", 4, 3))
    probabilities = rng.dirichlet(np.ones(4), 200)
    actual = compute_metrics(labels, probabilities)
    for scores, rows in [
        (actual["by_overall"]["site"], slice(None)),
        (actual["by"]["site"]["north"], slice(100)),
    ]:
        predicted = probabilities[rows].argmax(axis=1)
        _, recall, f1, _ = metrics.precision_recall_fscore_support(
            labels[rows], predicted, labels=[0, 1, 2], average="macro"
        )
        assert scores["averaged_over"] == ["a", "b", "c"]
        assert (scores["balanced_accuracy"], scores["macro_f1"]) == pytest.approx((recall, f1))
        assert scores["accuracy"] == np.mean(labels[rows] == predicted)
    assert actual["by"]["site"]["tiny"]["macro_f1"] is None


def test_multilabel_averages_omit_labels_missing_from_one_subgroup():
    rng = np.random.default_rng(0)
    labels = (rng.random((200, 4)) < 0.3).astype(np.int8)
    labels[:100, 0] = labels[100:, 3] = 0
    probabilities = rng.random((200, 4))
    actual = compute_metrics(labels, probabilities)["by"]["site"]
    for site in ("north", "south"):
        targets = labels[site == SITES, 1:3]
        site_probabilities = probabilities[site == SITES, 1:3]
        assert actual[site]["mean_average_precision"] == pytest.approx(
            metrics.average_precision_score(targets, site_probabilities)
        )
        assert actual[site]["macro_f1"] == pytest.approx(
            metrics.f1_score(targets, site_probabilities >= 0.5, average="macro")
        )


def test_outputs_report_shared_labels_and_undefined_means(make_multilabel_table, tmp_path):
    manifest = make_multilabel_table(tmp_path / "data", 80)
    rows = [
        (
            row["path"],
            row["labels"],
            "test" if index % 2 else "train",
            "blank" if not row["labels"] else "north" if "red" in row["labels"] else "south",
        )
        for index, row in enumerate(read_csv(manifest))
    ]
    write_csv(manifest, ["path", "labels", "split", "site"], rows)
    run = visionkit.train(manifest, tmp_path / "run", epochs=1, by="site")
    assert "site all (means over 2 of 3 classes), 40 images" in run.summary()
    assert "mean average precision undefined" in run.summary()
    assert "cover “blue” and “green”" in run.report.read_text(encoding="utf-8")
    visionkit.figures(run)
    summary = {row["Cases"]: row for row in read_csv(run.folder / "figures/summary.csv")}
    assert summary["site: all (means over 2 of 3 classes)"]["N"] == "40"
    assert summary["site: blank"]["Macro F1 (%)"] == "undefined"
