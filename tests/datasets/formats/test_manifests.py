import csv
import json
from pathlib import Path

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkit.datasets.formats.manifests import list_manifest, list_rows
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError
from visionkit.utils.csv_files import write_csv

VALID_CSV = "path,label,group,split\nx/1.png,café,p1,train\nx/2.png,dog,,val\n"


@pytest.fixture
def list_csv(tmp_path):
    (tmp_path / "x").mkdir()
    for name in ("x/1.png", "x/2.png", "x/2_mask.png", "=a.png"):
        (tmp_path / name).touch()

    def write_and_list_csv(content, **options):
        (tmp_path / "m.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return list_manifest(tmp_path / "m.csv", DatasetOptions(**options))

    return write_and_list_csv


def test_valid_csv_is_parsed(list_csv, tmp_path):
    listing = list_csv(VALID_CSV.replace("x/2", f"{tmp_path}/x/2"))
    assert listing.paths == [tmp_path / "x/1.png", tmp_path / "x/2.png"]
    assert (listing.labels, listing.groups, listing.splits) == (
        ["café", "dog"],
        ["p1", None],
        ["train", "val"],
    )


@pytest.mark.parametrize(
    ("substring", "replacement"),
    [
        ("path", "\ufeffpath"),
        (",", ";"),
        (",", "\t"),
        (",", " , "),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", ",,\n\n,,,\n"),
        ("path,label", "File Name, Label "),
        ("path", "My study; 2024,,\n\npath"),
        ("/", "\\"),
        ("val", "Validation"),
        ("é", "e\u0301"),
        ("x/2", "path,label,group,split\nx/2"),
    ],
)
def test_csv_dialects_yield_equal_listings(list_csv, substring, replacement):
    assert list_csv(VALID_CSV.replace(substring, replacement)) == list_csv(VALID_CSV)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + VALID_CSV.replace("2.png", "3.png"), "line 5: there is no file 'x/3.png'"),
        (VALID_CSV.replace("x/2.png", ""), "line 3: the path is empty"),
        (VALID_CSV.replace("val", "not_train"), "line 3: unknown split 'not_train'"),
        (VALID_CSV.replace("dog", "Café"), "line 3: .*letter case from 'café' in line 2"),
        (VALID_CSV.replace("dog", "dog, big"), "line 3: there are more cells"),
        (VALID_CSV.replace("café", '"café'), "line 2: check the quotation marks"),
        (VALID_CSV.replace("group", "Label"), "multiple columns named 'label'"),
        ("path,kind,shape\nx/1.png,a,c\nx/2.png,b,c\n", "multiple candidate label columns: 'kind', 'shape'"),
        ("path,dx,target\nx/1.png,a,0\nx/2.png,b,0\n", "multiple candidate label columns: 'target', 'dx'"),
        ("path,age\nx/1.png,3\n", "no 'label' column. Its columns are 'path', 'age'"),
        ("id,photo_id,label\n1,2,a\n2,1,b\n", "multiple candidate image columns: 'id', 'photo_id'"),
        ("path,a,b\n" + "x/1.png,0,1\n" * 12 + "x/2.png,l,0\n", "line 14: .* 0/1, but 'a'"),
        ("who,label\nnobody,3\n", "No column .* matches images"),
        (
            "path,label,one,two\nx/1.png,a,train,test\nx/2.png,b,test,train\n",
            "conflicting split columns: 'one', 'two'",
        ),
        (VALID_CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        (VALID_CSV.encode("utf-16"), "CSV UTF-8"),
        ("path,label\n", "lists no images"),
        ("path,label\n" + "gone.png,a\n" * 50, "45 more rows"),
        ("", "empty"),
    ],
)
def test_invalid_manifest_error_includes_line_and_cause(list_csv, content, message):
    with pytest.raises(DataError, match=message):
        list_csv(content)


def test_group_option_accepts_column_or_pattern(list_csv):
    content = "path,label,Patient ID,group\nx/1.png,a,7,g\nx/2.png,A,8,g\n"
    assert list_csv(content, group="patient_id").groups == ["7", "8"]
    assert list_csv(content, group=r"(\d)\.png").groups == ["1", "2"]


def test_masks_are_excluded(list_csv):
    listing = list_csv(VALID_CSV + "x/2_mask.png,dog,,val\n")
    assert listing.labels == ["café", "dog"]
    assert "1 mask" in listing.warnings[0]


def test_write_csv_round_trips_formula_like_cells(list_csv, tmp_path):
    write_csv(
        tmp_path / "split.csv", ["path", "label", "group", "split"], [["=a.png", "=SUM(1,2)", None, None]]
    )
    listing = list_manifest(tmp_path / "split.csv", DatasetOptions())
    assert (listing.paths, listing.labels) == ([tmp_path / "=a.png"], ["=SUM(1,2)"])
    assert listing.groups is listing.splits is None


def test_list_rows_normalizes_in_memory_values(list_csv, tmp_path):
    rows = [(tmp_path / "x/1.png", 0, 7.0), ("x/2.png", 1.0, float("nan")), ("=a.png", pandas.NA, 1)]
    listing = list_rows(["path", "label", "group"], rows, tmp_path, DatasetOptions())
    assert (listing.labels, listing.groups) == (["0", "1"], ["7", None])


@pytest.fixture
def list_columns(tmp_path):
    """Return a function that writes and lists a manifest with a `path` column plus `columns`."""

    def write_and_list_columns(dataset_options=None, **columns):
        paths = [f"{index}.png" for index in range(len(next(iter(columns.values()))))]
        columns = {"path": paths} | columns
        for path in columns["path"]:
            (tmp_path / path).touch()
        write_csv(tmp_path / "m.csv", columns, zip(*columns.values(), strict=True))
        return list_manifest(tmp_path / "m.csv", DatasetOptions(**dataset_options or {}))

    return write_and_list_columns


@pytest.mark.parametrize(
    ("column_values", "expected_labels", "expected_warning"),
    [
        ("1.0/1/0/0,0", "1/1/0/0", None),
        ("0.5/1.0/1/1.10", "0.5/1.0/1.0/1.10", None),
        ("a/b//#REF!/Unlabeled", "a/b", "3 unlabelled images (treated as missing: '#REF!', 'Unlabeled')"),
        ("1.1/1.10/0/00", "1.1/1.10/0/00", None),
        ("0/0,5/1/1,5/5", "0/0,5/1/1,5/5", None),
        ("0/1/NA", "0/1", "missing: 'NA'"),
        ("EU/NA", "EU/NA", "Treated 'NA' as a class"),
        ("None/1/2", "None/1/2", "Treated 'None' as a class"),
        ("hot/dog/hot dog", "hot/dog/hot dog", None),
        ("tench, a fish/pug", "tench, a fish/pug", "as one class"),
    ],
)
def test_class_labels_are_normalized(list_columns, column_values, expected_labels, expected_warning):
    listing = list_columns(label=column_values.split("/"))
    assert (listing.labels, listing.is_multilabel) == (expected_labels.split("/"), False)
    assert expected_warning in " ".join(listing.warnings) if expected_warning else not listing.warnings


def test_labels_are_normalized_to_existing_class_names(list_columns):
    assert list_columns({"classes": ["0.0", "1.0"]}, label=["1", "0"]).labels == ["1.0", "0.0"]


def test_group_ids_are_normalized(list_columns):
    listing = list_columns(label="abababa", patient=["p1", "P1", "007", "7.0", "NA", "NA", ""])
    assert listing.groups == ["p1", "p1", "007", "007", None, None, None]
    assert "3 images without a 'patient' (treated as missing: 'NA')" in listing.warnings[0]


def test_grouping_prefers_coarsest_id_column_with_fallback(list_columns):
    listing = list_columns(dx="aabb", lesion_id="1233", patient_id=["p", "p", "", ""])
    assert (listing.grouping, listing.groups) == ("patient_id", ["p", "p", "lesion_id 3", "lesion_id 3"])
    assert list_columns({"group": "none"}, dx="ab", patient_id="pq").groups is None
    assert list_columns(dx="abab", group_id="1233", MRN=["p", "p", "q", ""]).groups == ["1", "1", "3", "3"]
    assert "--group 'cow_id'" in list_columns(dx="aabba", cow_id="22334").warnings[0]
    assert list_columns(dx="aabb", group="ccdd", subject="1123").grouping == "subject"


@pytest.mark.parametrize(
    ("columns", "dataset_options", "expected_splits"),
    [
        ({"is_valid": ["False", "False", "True"]}, {}, ["train", "train", "val"]),
        ({"is_valid": "110"}, {}, None),
        ({"is_valid": "110"}, {"split": "is_valid"}, ["val", "val", "train"]),
        ({"is_val": "010", "is_test": "001"}, {}, ["train", "val", "test"]),
        ({"whatever": ["Training", "train", "TEST"]}, {}, ["train", "train", "test"]),
        ({"set": "xyz"}, {}, None),
        ({"split": ["train", "val", "test"]}, {"split": "none"}, None),
    ],
)
def test_split_column_is_detected_or_selected(list_columns, columns, dataset_options, expected_splits):
    assert list_columns(dataset_options, label="aba", **columns).splits == expected_splits


def test_label_column_is_detected_or_selected_and_reported(list_columns):
    listing = list_columns(class_id="01", class_name="ab", sex="mf")
    assert listing.labels == ["a", "b"]
    assert listing.info_messages == ["Read m.csv: images in 'path'; classes in 'class_name'."]
    assert list_columns(has_cactus="01").labels == ["0", "1"]
    assert list_columns({"label": "Shape"}, label="ab", shape="cd").labels == ["c", "d"]
    assert list_columns({"default_label": "shape"}, label="ab", shape="cd").labels == ["c", "d"]
    assert list_columns({"default_label": "shape"}, label="ab").labels == ["a", "b"]
    with pytest.raises(DataError, match=r"no column 'shap' for --label\. Did you mean 'shape'"):
        list_columns({"label": "shap"}, label="ab", shape="cd")


@pytest.mark.parametrize(
    ("columns", "expected_labels"),
    [
        ({"labels": ["b|a", "", "c", "#N/A"]}, ["a|b", "", "c"]),
        (
            {"Finding Labels": ["No Finding", "Mass|Pleural Thickening"]},
            ["No Finding", "Mass|Pleural Thickening"],
        ),
        ({"label": ["a; b", "a", "b"]}, ["a|b", "a", "b"]),
        ({"labels": ["a,b", "a", "b"]}, ["a|b", "a", "b"]),
        ({"tags": ["a b", "a", "b", "b a"]}, ["a|b", "a", "b", "a|b"]),
        ({"Target": ["16 0", "7"]}, ["0|16", "7"]),
        ({"choice": ['{"choices": ["a", "b c"]}', "a"]}, ["a|b c", "a"]),
        ({"labels": ["['a', 'b']", "[]"]}, ["a|b", ""]),
        ({"a": ["1.0", "0.0", ""], "b": ["1.0", "-1.0", "1"]}, ["a|b", "b (unknown)", "a (unknown)|b"]),
        ({"a": ["x", "", "x"], "b": ["x", "", ""]}, ["a|b", "", "a"]),
        ({"a": ["1", "-1"], "b": ["1", "-1"]}, ["a|b", ""]),
        ({"labels": ["a", "", "b"]}, ["a", "", "b"]),
        ({"labels": ["a|b", "", ""], "split": ["train", "train", "test"]}, ["a|b", ""]),
        ({"a": ["1", *[""] * 20], "b": "1" + "0" * 20}, ["a|b", *[""] * 20]),
        ({"a": "1000", "b": "0100"}, ["a", "b", "", ""]),
        ({"labels": ["a (unknown)|b", "a"]}, ["a (unknown)|b", "a"]),
        ({"path": ["1.png", "1.png", "2.png"], "labels": "aba"}, ["a|b", "a"]),
        ({"path": ["1.png", "1.png", "2.png"], "label": "aba", "present": "100"}, ["a", "b (unknown)"]),
    ],
)
def test_multilabel_formats_are_parsed(list_columns, columns, expected_labels):
    listing = list_columns(**columns)
    assert (listing.labels, listing.is_multilabel) == (expected_labels, True)


def test_ambiguous_labels_default_to_single_label(list_columns):
    assert not list_columns(labels=["golden retriever", "labrador retriever", "pug"]).is_multilabel
    assert not list_columns({"task": "single"}, labels=["a|b", "a", "b"]).is_multilabel
    repeated_path_columns = {"path": ["1.png", "1.png", "2.png"], "label": "aba"}
    assert list_columns(**repeated_path_columns).labels == ["a", "b", "a"]
    assert "--task multi" in list_columns(**repeated_path_columns).warnings[0]
    assert list_columns({"task": "multi"}, **repeated_path_columns).labels == ["a|b", "a"]


def test_class_without_column_is_marked_unknown(list_columns):
    listing = list_columns({"task": "multi", "classes": ["a", "b", "c"]}, a="11", b="01")
    assert listing.labels == ["a|c (unknown)", "a|b|c (unknown)"]


def test_merged_workbook_cells_apply_to_each_row(list_csv, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["patient", "file", "label"], [7, "x/1.png", 0], [None, "x/2.png", 1.0]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "m.xlsx")
    listing = list_manifest(tmp_path / "m.xlsx", DatasetOptions())
    assert (listing.groups, listing.labels) == (["7", "7"], ["0", "1"])


def write_table(path, header, rows, delimiter, has_title):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in ([["My study"]] if has_title else []) + [header, *rows]:
            workbook.active.append(row)
        workbook.create_sheet("notes").append(["read me"])
        workbook.save(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            title_rows = [["My study"], []] if has_title else []
            csv.writer(file, delimiter=delimiter).writerows([*title_rows, header, *rows])
    else:
        records = [dict(zip(header, row, strict=True)) for row in rows]
        path.write_text(
            json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    (directory / "images").mkdir()
    for index in range(12):
        (directory / f"images/{index:03}.png").touch()
    return directory


@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["cat", "big dog", "猫", 'say "a"', "é"]),
            st.integers(1, 4),
            st.sampled_from(["train", "val", "test"]),
        ),
        min_size=1,
        max_size=12,
    ),
    header=st.tuples(
        st.sampled_from(["path", "File Name", "image_id", "id"]),
        st.sampled_from(["label", "Class", "target", "dx", "choice"]),
        st.sampled_from(["group", "PatientID", "subject_id", "lesion id"]),
        st.sampled_from(["split", "Set", "subset"]),
    ),
    column_order=st.permutations(range(4)),
    path_template=st.sampled_from(
        ["images/{:03}.png", "{:03}", "{}", "{:03}.jpg", r"C:\Users\me\images\{:03}.png"]
    ),
    suffix=st.sampled_from([".csv", ".xlsx", ".json", ".jsonl"]),
    delimiter=st.sampled_from(",;\t"),
    has_title=st.booleans(),
)
def test_table_formats_yield_equal_listings(
    dataset_directory, rows, header, column_order, path_template, suffix, delimiter, has_title
):
    all_rows = [header, *((path_template.format(index), *row) for index, row in enumerate(rows))]
    header_row, *data_rows = ([row[index] for index in column_order] for row in all_rows)
    write_table(dataset_directory / f"table{suffix}", header_row, data_rows, delimiter, has_title)
    listing = list_manifest(dataset_directory / f"table{suffix}", DatasetOptions())
    assert listing.paths == [dataset_directory / f"images/{index:03}.png" for index in range(len(rows))]
    assert list(zip(listing.labels, map(int, listing.groups), listing.splits, strict=True)) == rows


@given(
    st.lists(
        st.sampled_from(
            [
                *[
                    "path",
                    "label",
                    "labels",
                    "images/001.png",
                    "002",
                    "a",
                    "1",
                    "0",
                    '"',
                    ",",
                    ";",
                    "|",
                    "[",
                    "]",
                    "{",
                    "}",
                    ":",
                    "<",
                    ">",
                ],
                "\n",
                " ",
            ]
        )
    ),
    st.sampled_from([".csv", ".xlsx", ".json", ".jsonl", ".xml"]),
)
def test_arbitrary_text_yields_listing_or_data_error(dataset_directory, tokens, suffix):
    (dataset_directory / f"any{suffix}").write_text("".join(tokens))
    try:
        listing = list_manifest(dataset_directory / f"any{suffix}", DatasetOptions())
    except DataError as error:
        listing = str(error)
    assert f"any{suffix}" in listing if isinstance(listing, str) else all(map(Path.is_file, listing.paths))
