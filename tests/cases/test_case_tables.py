from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from visionkit.cases.columns import CASE_COLUMN
from visionkit.datasets import open_data
from visionkit.datasets.audit.summary import _find_dataset_shortcuts
from visionkit.errors import DataError, OptionError


def list_images(dataset):
    rows = zip(dataset.columns, dataset.paths, dataset.label_texts, strict=True)
    return [(cells[CASE_COLUMN], Path(path).stem, label) for cells, path, label in rows]


def test_wide_table_merges_repeated_rows_and_skips_missing_files(write_table):
    repeated_row = "1,0.png,1.png,glare,1,1"
    table = write_table(
        "ID,left,right,left notes,a,b",
        repeated_row,
        repeated_row,
        "2,2.png,lost.png,dust,0,1",
        "3,,3.png,dust,1,0",
    )
    dataset = open_data(table, images="left,right")
    assert list_images(dataset) == [
        ("0.png|1.png", "0", "a|b"), ("0.png|1.png", "1", "a|b"), ("2.png|lost.png", "2", "b"),
        ("3.png", "3", "a")
    ]  # fmt: skip
    assert any("1 case with a missing file, such as 'lost.png'" in warning for warning in dataset.warnings)


def test_multiple_image_columns_suggest_images_option(write_table):
    with pytest.raises(DataError, match="pass --images 'left,right'"):
        open_data(write_table("left,right,label", "0.png,1.png,a", "2.png,3.png,b"))


@pytest.mark.parametrize("group", [None, "none"])
def test_long_table_fills_cells_and_links_images_of_case(write_table, group):
    table = write_table("path,part,label,mass", "0.png,p1,a,", "2.png,p2,b,NA", '1.png,P1,,"1,5"')
    frame = pd.read_csv(table, dtype=str)
    dataset = open_data(frame, root=table.parent, case="part", features=["mass"], group=group)
    assert list_images(dataset) == [("p1", "0", "a"), ("p2", "2", "b"), ("p1", "1", "a")]
    assert [cells["mass"] for cells in dataset.columns] == ["1.5", "", "1.5"]
    assert dataset.linked_groups.tolist() == [0, 1, 0]


def test_patient_column_groups_cases_that_share_an_image(write_table):
    table = write_table("path,patient_id,dose,labels", "0.png,7,1,a", "0.png,7,2,b", "1.png,8,1,a")
    dataset = open_data(table, features="dose")
    assert list_images(dataset) == [("0.png", "0", "a"), ("0.png (2)", "0", "b"), ("1.png", "1", "a")]
    assert dataset.user_groups == ["7", "7", "8"]


@pytest.mark.parametrize(
    ("last_row", "options", "message"),
    [
        (
            "9.png,9,a,old",
            {"features": "age"},
            "line 9: --features requires a plain number in the column 'age'",
        ),
        ("9.png,0,b,0", {"case": "part"}, "line 9: the case '0' has both 'a' and 'b' in the column 'label'"),
        ("9.png,0,a,5", {"case": "part", "features": "age"}, "both '0' and '5' in the column 'age'"),
        ("9.png,,a,9", {"case": "part"}, "line 9: the case id is missing"),
        ("lost.png,0,a,0", {"case": "part"}, "line 9: there is no file 'lost.png'"),
        ("", {"features": "agee"}, "no column 'agee' for --features"),
        ("", {"features": "age", "label": "age"}, "both --label and --features"),
        ("", {"features": "part", "case": "Part"}, "twice"),
    ],
)
def test_invalid_table_error_names_cell_or_column(write_table, last_row, options, message):
    rows = [f"{index}.png,{index},{'ab'[index % 2]},{index}" for index in range(7)]
    with pytest.raises((DataError, OptionError), match=message):
        open_data(write_table("path,part,label,age", *rows, last_row), **options)


def test_case_options_reject_directory(tmp_path):
    with pytest.raises(DataError, match="require a table"):
        open_data(tmp_path, case="part")


def test_equal_file_names_in_different_directories_are_separate_cases(write_table, tmp_path):
    table = write_table("patient,left,right,label", *(f"p{i},l.png,r.png,{'aab'[i]}" for i in range(3)))
    for index in range(6):
        (directory := tmp_path / f"p{index // 2}").mkdir(exist_ok=True)
        (tmp_path / f"{index}.png").move(directory / f"{'lr'[index % 2]}.png")
    keys = [cells[CASE_COLUMN] for cells in open_data(table, images="left,right").columns]
    assert keys == ["l.png|r.png"] * 2 + ["l.png|r.png (2)"] * 2 + ["l.png|r.png (3)"] * 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"{value} mmHg" for value in range(110, 122)], "12 of its values start with a number"),
        (["AA", "Aa"], "'AA' and 'Aa' of the feature 'finding' are one category"),
        (["1", "2", "3a", "3b"], None),
    ],
)
def test_misread_categorical_feature_has_warning(write_table, values, message):
    rows = [f"{index % 10}.png,{'ab'[index % 2]},{value}" for index, value in enumerate(values)]
    warnings = open_data(write_table("path,label,finding", *rows), features="finding").warnings
    assert [message in warning for warning in warnings if "'finding'" in warning] == [True] * bool(message)


def test_case_has_one_split(write_table):
    lines = ["path,part,label,split", "0.png,p,a,test", "1.png,p,a,", "2.png,q,b,", "3.png,q,b,train"]
    dataset = open_data(write_table(*lines), case="part")
    assert dataset.user_splits.tolist() == ["test", "test", "train", "train"]
    with pytest.raises(DataError, match="case 'q' has images in both the train and the test split"):
        open_data(write_table(*lines, "4.png,q,b,test"), case="part")


def test_table_of_case_predictions_is_rejected(write_table):
    table = write_table("path,case_key,label,predicted", "0.png,0.png|1.png,a,a", "2.png,2.png|3.png,b,a")
    with pytest.raises(DataError, match="only the deciding image"):
        open_data(table, images="left,right")


def test_feature_column_is_not_reported_as_shortcut(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(60):
        Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,{'ab'[index % 2]},{('north', 'south')[index % 2]}" for index in range(60)]
    (table := tmp_path / "sites.csv").write_text("\n".join(["path,label,site", *rows]))
    assert "site" in str(_find_dataset_shortcuts(open_data(table)))
    assert "site" not in str(_find_dataset_shortcuts(open_data(table, features="site")))
