"""Tests for inferring groups from a directory, a file-name prefix or a table column."""

import os
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.inferred_groups import match_group_names
from visionkit.utils.csv_files import write_csv

PERSON_NAMES = [
    f"{first_name}{last_name}"
    for first_name in ("ann", "bo", "cy_j", "dee")
    for last_name in ("lee", "_wu", "ito", "ek", "_al")
]


def write_cases(directory, get_path, case_count=20, images_per_case=4, get_tint=None, seed=0):
    """Write images whose tint depends on the case only. Return the case index of each path."""
    rng = np.random.default_rng(seed)
    cases = {}
    tints = np.random.default_rng(1).integers(40, 200, (200, 3))
    for case in range(case_count):
        for index in range(images_per_case):
            if not (name := get_path(case, index)):
                continue
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            tint = tints[get_tint(case, index) if get_tint else case]
            Image.fromarray((tint + rng.integers(-40, 40, (16, 16, 3))).astype(np.uint8)).save(path)
            cases[str(path)] = case
    return cases


def write_table(directory, get_row, **options):
    """Write images to `directory`, and a table with extra columns from `get_row(case, index)`."""
    cases = write_cases(directory, lambda case, index: f"{(case * 8 + index) * 7919 % 10007}.png", **options)
    image_count = options.get("images_per_case", 4)
    rows = [
        {"path": path, **get_row(case, row_index % image_count)}
        for row_index, (path, case) in enumerate(cases.items())
    ]
    write_csv(directory / "table.csv", rows[0], [row.values() for row in rows])
    return cases


def get_label(case):
    return "ab"[case % 2]


def list_group_cases(dataset, cases):
    """Return the sorted case indices of each group."""
    cases_by_group = defaultdict(set)
    for path, group in zip(dataset.paths, dataset.groups, strict=True):
        cases_by_group[group].add(cases[path])
    return sorted(map(sorted, cases_by_group.values()))


def assert_grouped_by_case(dataset, cases):
    assert list_group_cases(dataset, cases) == [[case] for case in sorted(set(cases.values()))]
    train_cases, test_cases = (
        {cases[dataset.paths[index]] for index in dataset.splits[split]} for split in ("train", "test")
    )
    assert train_cases.isdisjoint(test_cases)
    assert dataset.counts(dataset.splits["test"]).all()


def assert_ungrouped(dataset):
    assert len(set(dataset.groups)) == len(dataset)


LAYOUTS = {
    "directory": lambda case, index: f"{get_label(case)}/case{case:02}/{index}.png",
    "per-class numbering": lambda case, index: f"{get_label(case)}/{case // 2}/{index}.png",
    "site, case and study": lambda case, index: (
        f"{get_label(case)}/site{case // 2 % 3}/x{case // 6}/study{index // 2}/{index}.png"
    ),
    "case nested in view": lambda case, index: (
        f"{get_label(case)}/{('top', 'side')[index % 2]}/x{case}/{index}.png"
    ),
    "varying depth": lambda case, index: (
        f"{get_label(case)}/x{case}/{'extra/' if index % 2 else ''}{index}.png"
    ),
    "alphabetic directory": lambda case, index: f"{get_label(case)}/{PERSON_NAMES[case]}/{index}.png",
    "underscore": lambda case, index: f"{get_label(case)}/person{case}_virus_{case * 4 + index}.png",
    "inner field": lambda case, index: f"{get_label(case)}/SOB-14-{case * 7919:x}-40-{index:03}.png",
    "space": lambda case, index: f"{get_label(case)}/{case}{f' ({index})' if index > 0 else ''}.png",
    "no separator": lambda case, index: f"{get_label(case)}/{case}{'LRTB'[index]}.png",
    "alphabetic prefix": lambda case, index: f"{get_label(case)}/{PERSON_NAMES[case]}{index}.png",
    "singletons": lambda case, index: (
        f"{get_label(case)}/r{case}_{index}.png"
        if case < 6
        else index == 0 and f"{get_label(case)}/{case}.png"
    ),
    "one case in two classes": lambda case, index: (
        f"{get_label(index if case == 0 else case)}/case{case}/{index}.png"
    ),
    "all cases in two classes": lambda case, index: f"{get_label(index)}/eye{case}_{index}.png",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cases_in_paths_are_grouped(layout, tmp_path):
    cases = write_cases(tmp_path, LAYOUTS[layout])
    assert_grouped_by_case(open_data(tmp_path), cases)


def test_group_inference_is_reported_and_can_be_disabled(tmp_path, capsys):
    cases = write_cases(tmp_path, LAYOUTS["directory"])
    dataset = open_data(tmp_path)
    assert_grouped_by_case(dataset, cases)
    dataset.report_findings()
    assert "Grouped 80 images by subdirectory into 20 groups" in capsys.readouterr().err
    assert_ungrouped(open_data(tmp_path, group="none"))
    assert_grouped_by_case(ImageDataset([*cases], [*map(get_label, cases.values())]), cases)


@pytest.mark.parametrize("layout", ["directory", "underscore", "all cases in two classes"])
def test_dissimilar_members_are_not_grouped(layout, tmp_path):
    write_cases(tmp_path, LAYOUTS[layout], get_tint=lambda case, index: case * 4 + index)
    assert_ungrouped(open_data(tmp_path))


def test_similar_cases_are_grouped_by_batch(tmp_path):
    def get_path(case, index):
        return f"{get_label(case)}/batch{case % 8}/case{case}/{index}.png"

    cases = write_cases(tmp_path, get_path, 32, 2, get_tint=lambda case, _: case % 8)
    assert list_group_cases(open_data(tmp_path), cases) == [[*range(batch, 32, 8)] for batch in range(8)]


@pytest.mark.parametrize("get_id", [lambda case: f"D{case}", lambda case: 100 + case, lambda case: case // 2])
def test_group_column_is_inferred_regardless_of_name(get_id, tmp_path):
    def get_row(case, index):
        return {"label": get_label(case), "sex": "mf"[case // 2 % 2], "view": index, "donor": get_id(case)}

    cases = write_table(tmp_path, get_row)
    assert_grouped_by_case(open_data(tmp_path / "table.csv"), cases)


def test_inferred_column_merges_groups_of_id_column(tmp_path):
    cases = write_table(
        tmp_path,
        lambda case, index: {"label": get_label(case), "lesion_id": case * 2 + index // 2, "donor": case},
    )
    dataset = open_data(tmp_path / "table.csv")
    assert_grouped_by_case(dataset, cases)
    assert len(set(open_data(tmp_path / "table.csv", group="lesion_id").groups)) == 40


def test_multilabel_cases_are_grouped(tmp_path):
    labels = ["x", "y", "x|y", "y|z", "x|z"]
    cases = write_table(tmp_path, lambda case, _: {"labels": labels[case % 5], "donor": case}, case_count=30)
    assert_grouped_by_case(open_data(tmp_path / "table.csv"), cases)


@pytest.mark.parametrize("value_count", [2, 3, 6])
def test_attribute_shared_across_classes_is_not_grouped(value_count, tmp_path, capsys):
    def get_scanner(case, _):
        return case // 2 % value_count

    write_table(
        tmp_path,
        lambda case, index: {"label": get_label(case), "scanner": get_scanner(case, index)},
        get_tint=get_scanner,
    )
    dataset = open_data(tmp_path / "table.csv")
    assert_ungrouped(dataset)
    assert dataset.inferred_groups.warnings == []


def test_continuous_column_is_not_grouped(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(160):
        pixels = 40 + 4 * (index // 4) + rng.integers(-40, 40, (16, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
        rows.append((f"{index}.png", get_label(index), 20 + index // 4))
    write_csv(tmp_path / "table.csv", ["path", "label", "age"], rows)
    assert_ungrouped(open_data(tmp_path / "table.csv"))


def test_two_cases_per_class_are_grouped_among_singletons(tmp_path):
    def get_path(case, index):
        return (
            f"{get_label(case)}/x{case}/{index}.png"
            if case < 4
            else index == 0 and f"{get_label(case)}/{case}.png"
        )

    cases = write_cases(tmp_path, get_path, 12, 12)
    assert_grouped_by_case(open_data(tmp_path), cases)


def test_three_cases_per_class_are_grouped(tmp_path):
    cases = write_cases(tmp_path, LAYOUTS["directory"], 6, 8)
    assert_grouped_by_case(open_data(tmp_path), cases)


@pytest.mark.parametrize(("layout", "case_count"), [("directory", 4), ("alphabetic directory", 8)])
def test_subtypes_and_too_few_cases_are_split_by_image_with_warning(layout, case_count, tmp_path, capsys):
    write_cases(tmp_path, LAYOUTS[layout], case_count, 8)
    dataset = open_data(tmp_path)
    assert_ungrouped(dataset)
    assert dataset.counts(dataset.splits["test"]).all()
    dataset.report_findings()
    assert "too few such groups for a holdout set" in capsys.readouterr().err


def test_ungrouped_class_retains_test_images(tmp_path):
    write_cases(
        tmp_path,
        lambda case, index: f"a/person{case}_{index}.png" if case % 2 else f"b/IMG_{case * 4 + index}.png",
    )
    dataset = open_data(tmp_path)
    assert len(set(dataset.groups)) == 10 + 40
    assert dataset.counts(dataset.splits["test"]).all()


def test_per_split_numbering_is_not_leakage(tmp_path):
    cases = write_cases(
        tmp_path,
        lambda case, index: f"{('train', 'test')[case // 14]}/{get_label(case)}/{case % 14}/{index}.png",
    )
    dataset = open_data(tmp_path)
    assert_grouped_by_case(dataset, cases)
    assert (len(dataset.splits["test"]), dataset.partition.leaks) == (24, [])


def test_case_spanning_user_splits_is_excluded_from_training(tmp_path):
    def get_path(case, index):
        split = "test" if case >= 16 or (case, index) == (0, 0) else "train"
        return f"{split}/{get_label(case)}/x{case}_{index}.png"

    cases = write_cases(tmp_path, get_path)
    dataset = open_data(tmp_path)
    assert [cases[dataset.paths[index]] for index, *_ in dataset.partition.leaks] == [0, 0, 0]


def test_image_level_user_split_is_retained_with_warning(tmp_path, capsys):
    write_cases(
        tmp_path,
        lambda case, index: f"{'train' if index else 'test'}/{get_label(case)}/case{case}/{index}.png",
    )
    dataset = open_data(tmp_path)
    assert sum(map(len, dataset.splits.values())) == 80
    dataset.report_findings()
    assert "are similar, and span the provided splits" in capsys.readouterr().err


def test_multilabel_cases_with_distinct_label_sets_are_grouped(tmp_path):
    def get_row(case, _):
        return {
            "labels": "|".join(name for bit, name in enumerate("uvwxyz") if case + 1 >> bit & 1),
            "donor": case,
        }

    cases = write_table(tmp_path, get_row, case_count=50, images_per_case=3)
    assert_grouped_by_case(open_data(tmp_path / "table.csv"), cases)


@pytest.mark.parametrize(
    ("path", "label", "expected"),
    [
        ("/new/7/cat/a.png", "cat", "7"),
        ("/new/case3/cat/study/a.png", "cat", "case3"),
        ("/new/site1/case4/a.png", "cat", "site1/case4"),
        ("/new/site2/case4/a.png", "cat", None),
        ("/new/7/a.png", "7", None),
        ("/versions/1/7/1/a.png", "1", "7"),
        ("/new/1/2/a.png", "1", "1/2"),
        ("/new/2/1/a.png", "2", None),
    ],
)
def test_match_group_names_resolves_single_path(path, label, expected):
    group_names = ["7", "case3", "site1/case4", "1/2"]
    assert match_group_names(group_names, [os.path.abspath(path)], [label], [{}]) == [expected]
