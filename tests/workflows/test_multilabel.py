import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import visionkit
from visionkit.datasets import open_data
from visionkit.datasets.splitting import assign_splits
from visionkit.errors import DataError, OptionError
from visionkit.models.ridge import fit_ridge
from visionkit.utils.csv_files import read_csv, write_csv


@pytest.fixture(scope="module")
def manifest(make_multilabel_table, tmp_path_factory):
    return make_multilabel_table(tmp_path_factory.mktemp("findings"), 120)


@pytest.fixture(scope="module")
def run(manifest, tmp_path_factory):
    settings = {"operating_point": {"positive": ["red", "blue"], "sensitivity": 0.9}}
    return visionkit.train(
        manifest, tmp_path_factory.mktemp("runs") / "run", epochs=8, batch_size=16, settings=settings
    )


def test_train_infers_and_scores_multilabel_task(run, manifest):
    scores = run.metrics["test"]
    assert (
        min(scores["mean_average_precision"], scores["micro_f1"])
        > 0.9
        > scores["baseline"]["mean_average_precision"]
    )
    assert [point["positive"] for point in scores["operating_points"]] == [["blue"], ["red"]]
    assert (
        scores["thresholds"]["red"]
        == scores["operating_points"][1]["threshold"]
        != scores["thresholds"]["green"]
    )
    assert "mean average precision" in run.summary()
    assert 'id="label-evidence"' in run.report.read_text()
    reloaded = open_data(run.folder / "split.csv")
    assert dict(zip(reloaded.paths, reloaded.label_texts, strict=True)).items() <= {
        (str(manifest.parent / row["path"]), "|".join(sorted(row["labels"].split("|"))))
        for row in read_csv(manifest)
    }


def test_run_and_export_predictions_apply_thresholds(run, manifest, cli, tmp_path):
    rows = read_csv(run.folder / "predictions.csv")
    paths = [row["path"] for row in rows]
    output_options = ("--csv", tmp_path / "p.csv", "--grid", tmp_path / "g.png")
    export = visionkit.export(run, tmp_path / "m.onnx").path
    for model in (run.folder, export):
        status, stdout, _ = cli("predict", model, *paths, "--json", *output_options)
        predictions = [json.loads(line) for line in stdout.splitlines()]
        assert (status, ["|".join(p["labels"]) for p in predictions]) == (
            0,
            [row["predicted"] for row in rows],
        )
        assert predictions[0].keys() == {"path", "labels", "probabilities", "unfamiliar", "needs_review"}
    multilabel_row = next(row for row in rows if "|" in row["predicted"])
    cli("predict", run.folder, multilabel_row["path"], "--grad-cam", tmp_path / "maps")
    assert len([*(tmp_path / "maps").iterdir()]) == multilabel_row["predicted"].count("|") + 1
    (tmp_path / "p.csv").write_text((tmp_path / "p.csv").read_text().replace(".png,red,", ".png,,"))
    assert "was not overwritten" in cli("predict", export, *paths, *output_options)[2]


def test_evaluate_compare_and_figures_support_multilabel(run, make_multilabel_table, photos, tmp_path):
    other_manifest = make_multilabel_table(tmp_path / "other", 30, seed=5)
    first, second = (visionkit.evaluate(run, other_manifest, out=tmp_path / name) for name in "ab")
    assert (first.metrics["test"]["n"], first.metrics["test"]["macro_f1"] > 0.8) == (30, True)
    scores = visionkit.compare(first, second).entries[1].scores
    assert scores["mean_average_precision"] == pytest.approx(first.metrics["test"]["mean_average_precision"])
    assert "average_precision.pdf" in {path.name for path in visionkit.figures(first)}
    assert visionkit.evaluate(run, photos, out=tmp_path / "folders").metrics["test"]["micro_f1"] > 0.8


def test_labels_missing_from_dataset_or_other_run_are_not_scored(run, make_multilabel_table, tmp_path):
    rows = read_csv(full_manifest := make_multilabel_table(tmp_path, 30, seed=5))
    binary_rows = ([row["path"], *(int(name in row["labels"]) for name in ("red", "green"))] for row in rows)
    write_csv(tmp_path / "two.csv", ["path", "red", "green"], binary_rows)
    scores = visionkit.evaluate(run, tmp_path / "two.csv", out=tmp_path / "a").metrics["test"]
    assert (scores["per_class"]["blue"]["f1"], scores["macro_f1"] > 0.8) == (None, True)
    two_label_run = visionkit.train(
        make_multilabel_table(tmp_path / "two", names=("red", "green", "")), tmp_path / "run", epochs=1
    )
    evaluations = (
        visionkit.evaluate(*arguments)
        for arguments in ((run, full_manifest), (two_label_run, tmp_path / "two.csv"))
    )
    comparison = visionkit.compare(*evaluations)
    assert (comparison.n, comparison.entries[0].scores["macro_f1"]) == (30, scores["macro_f1"])


def test_multiclass_model_rejects_multilabel_data(trained_run, manifest, tmp_path):
    with pytest.raises(DataError, match="is not among the 3 classes"):
        visionkit.evaluate(trained_run, manifest, out=tmp_path)


def test_train_rejects_multiclass_loss(manifest, tmp_path):
    with pytest.raises(OptionError, match="binary_cross_entropy"):
        visionkit.train(manifest, tmp_path / "run", loss="class_weighted")


@pytest.mark.usefixtures("short_patch_training")
def test_update_adds_label_unobserved_in_parent_data(make_multilabel_table, tmp_path):
    old_manifest = make_multilabel_table(tmp_path / "old", 60, names=("red", "green", ""), size=72)
    new_manifest = make_multilabel_table(tmp_path / "new", 30, seed=1, size=72)
    run = visionkit.train(
        old_manifest,
        tmp_path / "run",
        settings={"model": "mobilenet_patches", "preprocessing.size": 64, "epochs": 1},
    )
    updated = visionkit.update(run, new_manifest, tmp_path / "updated")
    assert updated.metrics["update"]["new_classes"] == ["blue"]
    assert updated.metrics["update"]["old_test"]["after"]["mean_average_precision"] > 0.9
    assert read_csv(updated.folder / "split.csv")[0]["labels"].startswith("blue (unknown)")
    predictions = visionkit.load(updated).predict(
        [old_manifest.parent / f"{index}.png" for index in range(60)]
    )
    targets = ["blue" in row["labels"] for row in read_csv(make_multilabel_table(tmp_path / "whole", 60))]
    assert (
        np.mean([("blue" in p.labels) == target for p, target in zip(predictions, targets, strict=True)])
        > 0.85
    )


def test_label_without_negatives_is_never_predicted(run, make_multilabel_table, manifest, tmp_path):
    make_multilabel_table(tmp_path, 2, seed=3).write_text("path,labels\n0.png,red|odd\n1.png,odd")
    updated = visionkit.update(run, tmp_path / "labels.csv", tmp_path / "run", epochs=2)
    assert not any(
        "odd" in prediction.labels for prediction in visionkit.load(updated).predict(manifest.parent)
    )
    assert "“odd” is predicted for 0 of" in updated.summary()


def test_prune_preserves_mean_average_precision(run, tmp_path):
    pruned = visionkit.prune(run, tmp_path / "pruned", keep=0.7, epochs=2)
    assert pruned.metrics["prune"]["old_test"]["after"]["mean_average_precision"] > 0.9


def test_duplicates_conflict_only_on_observed_labels(manifest):
    label_matrix = [[1, 0], [1, np.nan], [0, 1], [1, 1]]
    images = [manifest.parent / f"{index}.png" for index in (0, 0, 1, 1)]
    assert visionkit.audit((images, label_matrix))["conflicts"] == [[str(images[2])] * 2]


@example(438, 3)  # the last positive of the rarest label is also the first positive of another label
@given(st.integers(0, 10**6), st.integers(1, 3))
def test_splits_keep_groups_disjoint_and_stratify_rare_labels(seed, group_size):
    rng = np.random.default_rng(seed)
    label_matrix = (
        (rng.random((200, 6)) < [0.97, 0.5, 0.2, 0.1, 0.05, 0.03]).astype(np.int8).repeat(group_size, axis=0)
    )
    splits = assign_splits(label_matrix, np.arange(200).repeat(group_size), (0.6, 0.2, 0.2), seed)
    assert (splits.reshape(200, group_size) == splits[::group_size, None]).all()
    assert np.abs(np.bincount(splits) / group_size - [120, 40, 40]).max() <= 12
    for column in label_matrix[::group_size].T[1:]:
        positive_counts = np.bincount(splits[::group_size], column, minlength=3)
        assert (
            np.abs(positive_counts - column.sum() * np.array([0.6, 0.2, 0.2])).max()
            <= 2 + 0.05 * column.sum()
        )
        assert positive_counts.min() > 0 or column.sum() < 5


@pytest.mark.parametrize("feature_count", [5, 80])
def test_ridge_ignores_unobserved_labels(feature_count):
    from sklearn.linear_model import Ridge

    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(50, feature_count))
    label_matrix = rng.integers(-1, 2, (50, 3))
    sample_weights = rng.uniform(0.5, 2, 50)
    model = fit_ridge(
        inputs,
        label_matrix,
        strength=0.3 * feature_count + 20,
        total_variance=1,
        sample_weights=sample_weights,
    )
    for column, weight, bias in zip(label_matrix.T, *model, strict=True):
        observed_mask = column >= 0
        reference = Ridge(0.3 * feature_count + 20).fit(
            inputs[observed_mask], column[observed_mask], sample_weights[observed_mask]
        )
        assert [*weight, bias] == pytest.approx([*reference.coef_, reference.intercept_], abs=2e-3)
