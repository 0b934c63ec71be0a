"""Tests of tables with 0/1 label columns: spreadsheet artifacts, Roboflow and CheXpert."""

import pytest

from visionkit.datasets import open_data
from visionkit.datasets.loader import open_data_for_model
from visionkit.errors import DataError
from visionkit.model_card import ModelCard
from visionkit.tasks import create_task

FLAG_ROWS = [f"{index}.png,{index % 2},{index // 2 % 2}" for index in range(20)]
FLAG_LABELS = ["", "rust", "scab", "rust|scab"] * 5


@pytest.fixture
def write_table(tmp_path):
    def write_lines(name, lines, image_names=tuple(f"{index}.png" for index in range(20))):
        for path in (tmp_path / image_name for image_name in image_names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / name

    return write_lines


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("Remarks", ["ok", "dark"] * 10),
        ("Status", ["checked"] * 20),
        ("Info", ["dark", "wet", "", "", ""] * 4),
    ],
)
def test_remarks_column_is_not_a_label(write_table, column, cells):
    rows = map(",".join, zip(FLAG_ROWS, cells, strict=True))
    assert open_data(write_table("m.csv", [f"path,rust,scab,{column}", *rows])).label_texts == FLAG_LABELS


def write_flags_with_column(write_table, column, cells):
    image_names = [f"{index}.png" for index in range(len(cells))]
    rows = [f"{index}.png,{index % 2},{index // 2 % 2},{cell}" for index, cell in enumerate(cells)]
    return write_table("labels.csv", [f"path,rust,scab,{column}", *rows], image_names)


@pytest.mark.parametrize(
    "cells",
    [["no lesion seen"] * 30 + [f"spots on leaf {index}" for index in range(20)], ["a", "b", "", "", ""] * 4],
)
def test_skipped_column_is_named_in_warning_and_can_be_selected(write_table, cells):
    path = write_flags_with_column(write_table, "impression", cells)
    for dataset in (open_data(path), open_data(path.parent)):
        assert dataset.classes == ["rust", "scab"]
        [warning] = dataset.warnings
        assert "not read as labels: 'impression'" in warning
    assert cells[0] in open_data(path, label="impression").classes


@pytest.mark.parametrize(
    "cells",
    [
        ["pear", "apple", "plum"] * 8,
        ["Malus domestica"] * 30 + [f"Prunus p{index}" for index in range(20)],
        [f"apple cultivar {index}" for index in range(20)] * 2,
        ["no lesion seen"] * 30 + ["mild leaf spot", "severe leaf spot"],
    ],
)
def test_class_column_beside_flags_is_ambiguous_despite_its_name(write_table, cells):
    with pytest.raises(DataError, match="multiple candidate label columns: 'keywords'"):
        open_data(write_flags_with_column(write_table, "keywords", cells))


def test_ambiguous_columns_error_suggests_flag_columns(write_table):
    rows = [f"{row},{('pear', 'apple', 'plum')[index % 3]}" for index, row in enumerate(FLAG_ROWS)]
    with pytest.raises(DataError, match="--label 'rust,scab'"):
        open_data(write_table("m.csv", ["path,rust,scab,fruit", *rows]))


@pytest.mark.parametrize("summary_row", ["Total,10,10", "Grand total:,10,10", ",10,10"])
def test_summary_row_is_skipped(write_table, summary_row):
    path = write_table("labels.csv", ["path,rust,scab", *FLAG_ROWS, summary_row])
    for dataset in (open_data(path), open_data(path.parent)):
        assert (dataset.label_texts, dataset.warnings) == (FLAG_LABELS, [])


@pytest.mark.parametrize("one", ["1E+00", "1.00E+00", "1.000000000000000000e+00"])
def test_flag_in_scientific_notation_is_parsed(write_table, one):
    rows = [row.replace(",1", f",{one}") for row in FLAG_ROWS]
    assert open_data(write_table("m.csv", ["path,rust,scab", *rows])).label_texts == FLAG_LABELS


@pytest.mark.parametrize("cell", ["2", "l"])
def test_invalid_flag_is_located(write_table, cell):
    rows = [f"{row},{cell if index == 3 else index % 3 % 2}" for index, row in enumerate(FLAG_ROWS)]
    with pytest.raises(DataError, match=f"line 5: .* 'spot' contains '{cell}'"):
        open_data(write_table("m.csv", ["path,rust,scab,spot", *rows]))


@pytest.mark.parametrize(
    "lines",
    [
        ["id,label", "2.02301E+14,a", "2.02301E+14,b"],
        ["Barcode;label", "2,02301E+14;a", "2,02302E+14;b"],
        ["path,label,patient_id", "0.png,a,2.02301E+14", "1.png,b,7"],
    ],
)
def test_rounded_ids_are_rejected(write_table, lines):
    path = write_table("labels.csv", lines)
    for data in (path, path.parent):
        with pytest.raises(DataError, match=r"line 2: the id 2.02301E\+14 .* Excel"):
            open_data(data)


@pytest.mark.parametrize(
    "lines", [["path,label", "{},a"], ["path,label,split", "0.png,a,{}"], ["{},x", "1,2"]]
)
def test_error_quotes_a_bounded_amount_of_data(write_table, lines):
    with pytest.raises(DataError) as error:
        open_data(write_table("m.csv", [line.format("iVBOR" * 9000) for line in lines]))
    assert len(str(error.value)) < 700


def test_every_roboflow_column_is_a_label(write_table, tmp_path):
    names = ["train/a.jpg", "train/b.jpg", "train/c.jpg", "valid/a.jpg"]
    lines = [
        "filename, Unlabeled, camera, label, orchid, split",
        "a.jpg, 0, 1, 1, 0, 0",
        "b.jpg, 0, 0, 0, 1, 1",
    ]
    write_table("train/_classes.csv", [*lines, "c.jpg, 1, 0, 0, 0, 0"], names)
    write_table("valid/_classes.csv", ["filename, camera", "a.jpg, 1"], [])
    dataset = open_data(tmp_path)
    assert (dataset.format, dataset.label_texts) == ("roboflow", ["camera|label", "orchid|split", "camera"])
    assert dataset.user_splits.tolist() == ["train", "train", "val"]


def test_chexpert_blank_is_negative_and_uncertain_is_unknown(write_table, tmp_path):
    header = "Path ,Sex ,Age ,Frontal/Lateral ,AP/PA ,No Finding ,Edema ,Fracture"
    names = [
        f"{split}/patient0{index}/study1/view1.jpg" for index, split in enumerate(["train"] * 3 + ["valid"])
    ]
    flags = ["1.0,,", ",-1.0,1.0", ",1.0,1.0", "0.0,1.0,0.0"]
    rows = [f"CheXpert-v1.0/{name},Male,50,Frontal,AP,{row}" for name, row in zip(names, flags, strict=True)]
    write_table("train.csv", [header, *rows[:3]], names)
    write_table("train_cheXbert.csv", [header, rows[0].replace("1.0,,", ",1.0,")], [])
    write_table("valid.csv", [header, rows[3]], [])
    dataset = open_data(tmp_path)
    assert dataset.label_texts == ["No Finding", "Edema (unknown)|Fracture", "Edema|Fracture", "Edema"]
    assert dataset.user_splits.tolist() == ["train", "train", "train", "val"]
    assert dataset.user_groups == [f"patient{index}" for index in range(4)]
    assert open_data(tmp_path, label="Edema").label_texts == ["0", "1", "1"]
    model_card = ModelCard(
        ["Edema", "Fracture"], None, task=create_task("multi"), label_column="Edema,Fracture"
    )
    assert open_data_for_model(model_card, tmp_path / "train.csv").label_texts[0] == ""
