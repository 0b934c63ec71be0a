"""Tests that downstream commands use the groups inferred by `train`."""

from collections import defaultdict
from pathlib import Path

import pytest

import visionkit
from tests.datasets.test_inferred_groups import LAYOUTS, get_label, write_cases, write_table
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import read_csv

TRAIN_OPTIONS = {"model": "compact_convnet", "epochs": 1, "image_size": 16}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    write_cases(directory / "data", LAYOUTS["directory"])
    return visionkit.train(directory / "data", directory / "run", folds=2, **TRAIN_OPTIONS)


def get_case_splits(run_directory, file_name="split.csv", column="split"):
    splits = defaultdict(set)
    for row in read_csv(Path(run_directory) / file_name):
        splits[Path(row["path"]).parent.name].add(row[column])
    return splits


def test_splits_and_folds_keep_cases_disjoint(run):
    for splits in (get_case_splits(run), get_case_splits(run, "out_of_fold.csv", "fold")):
        assert [*map(len, splits.values())] == [1] * 20
    assert run.metrics["cross_validation"]["per_group"]["n"] == 20
    assert read_csv(run.folder / "split.csv")[0]["inferred_group"] == "case00"
    page = run.report.read_text(encoding="utf-8")
    assert "Grouped 80 images by subdirectory into 20 groups" in page
    assert "no patient or group ids" not in page


@pytest.mark.parametrize("source", ["data", "run/split.csv"])
def test_stored_recipe_reproduces_split(run, source, tmp_path):
    repeated_run = visionkit.train(
        run.folder.parent / source, tmp_path / "run", recipe=run.folder / "recipe.toml"
    )
    assert get_case_splits(repeated_run) == get_case_splits(run)


def test_evaluate_excludes_new_images_of_training_cases(run, tmp_path):
    write_cases(tmp_path / "new", LAYOUTS["directory"], 24, 2, seed=5)
    evaluation = visionkit.evaluate(run, tmp_path / "new", out=tmp_path / "out")
    training_cases = {case for case, splits in get_case_splits(run).items() if splits != {"test"}}
    scored_cases = get_case_splits(evaluation, "predictions.csv", "label")
    assert scored_cases.keys() == {f"case{case:02}" for case in range(24)} - training_cases


def test_evaluate_reproduces_test_scores(run, tmp_path):
    scores = visionkit.evaluate(run, run.folder.parent / "data", out=tmp_path).metrics["test"]
    assert [scores[key] for key in ("n", "n_groups")] == [
        run.metrics["test"][key] for key in ("n", "n_groups")
    ]


def test_update_does_not_train_on_held_out_cases(run, tmp_path):
    write_cases(tmp_path / "new", LAYOUTS["directory"], 30, 3, seed=5)
    updated = visionkit.update(run, tmp_path / "new", tmp_path / "run", epochs=1)
    assert get_case_splits(updated) == get_case_splits(run) | {f"case{n}": {"train"} for n in range(20, 30)}
    assert len({image.cluster for image in RunDirectory(updated.folder).read_index().images}) == 30


def test_audit_counts_groups_and_omits_group_ids(tmp_path):
    write_table(tmp_path, lambda case, _: {"label": get_label(case), "donor": f"secret{case}"})
    audit = visionkit.audit(tmp_path / "table.csv", out=tmp_path / "audit.html")
    assert [counts["groups"] for counts in audit["classes"].values()] == [10, 10]
    assert "by the column 'donor' into 20 groups" in audit["remarks"][-1]
    assert "secret" not in (tmp_path / "audit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("numbering_restarts", [True, False])
def test_numeric_case_ids_are_not_confused_with_parent_directories(numbering_restarts, tmp_path):
    def get_path(case, index):
        return f"{case % 2}/{case // 2 if numbering_restarts else case}/{index}.png"

    write_cases(tmp_path / "data", get_path)
    run = visionkit.train(tmp_path / "data", tmp_path / "run", **TRAIN_OPTIONS)
    cases = write_cases(tmp_path / "versions/2", get_path, 24, 2, seed=5)
    evaluation = visionkit.evaluate(run, tmp_path / "versions/2", out=tmp_path / "out")
    training_cases = {
        Path(row["path"]).parts[-3:-1] for row in read_csv(run.folder / "split.csv") if row["split"] != "test"
    }
    assert {row["path"] for row in read_csv(evaluation.folder / "predictions.csv")} == {
        path for path in cases if Path(path).parts[-3:-1] not in training_cases
    }


def test_resume_preserves_split_without_inferred_groups(tmp_path, monkeypatch):
    write_cases(tmp_path / "data", LAYOUTS["directory"])
    with monkeypatch.context() as patch:  # formats 1 and 2 had no group inference
        patch.setattr("visionkit.datasets.dataset.find_group_candidates", lambda *_: [])
        run = visionkit.train(tmp_path / "data", tmp_path / "run", **TRAIN_OPTIONS)
    expected = read_csv(run.folder / "split.csv")
    visionkit.train(tmp_path / "data", tmp_path / "run", resume=True)
    assert read_csv(run.folder / "split.csv") == expected
