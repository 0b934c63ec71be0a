"""Tests that a table that could exhaust memory is either read correctly or rejected before loading."""

import json
import tracemalloc
import zipfile

import openpyxl
import pytest

from visionkit.datasets.formats import manifests
from visionkit.datasets.formats.detection import read_source
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import size_limits, workbooks
from visionkit.datasets.tabular.reader import read_table
from visionkit.errors import DataError

EXPECTED_COLUMNS = {"path": ["a/1.png", "b/1.png"], "label": ["a", "b"]}
ROWS = [["path", "label"], ["a/1.png", "a"], ["b/1.png", "b"]]


@pytest.fixture(autouse=True)
def _low_workbook_limit(monkeypatch):
    monkeypatch.setattr(workbooks, "_BASE_BYTES", 150 * 10**6)


def write_xlsx(path, stray_cell, *, on_other_sheet=False):
    workbook = openpyxl.Workbook()
    for row in ROWS:
        workbook.active.append(row)
    (workbook.create_sheet() if on_other_sheet else workbook.active)[stray_cell] = "stray"
    workbook.save(path)
    return path


def write_ods(path, trailing_xml=""):
    cell_template = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell_template.format, row))}</table:table-row>" for row in ROWS
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml", f'<table:table table:name="labels">{rows}{trailing_xml}</table:table>'
        )
    return path


@pytest.mark.parametrize(("stray_cell", "last_row"), [("C1048576", 1048576), ("XFD3", 3)])
def test_workbook_with_stray_cell_is_read(tmp_path, stray_cell, last_row):
    table = read_table(write_xlsx(tmp_path / "labels.xlsx", stray_cell))
    assert {name: [*filter(None, values)] for name, values in table.columns.items()} == EXPECTED_COLUMNS
    assert table.row_locations[-1].endswith(f"row {last_row}")


def test_stray_cell_on_another_sheet_is_ignored(tmp_path):
    assert (
        read_table(write_xlsx(tmp_path / "t.xlsx", "XFD1048576", on_other_sheet=True)).columns
        == EXPECTED_COLUMNS
    )


@pytest.mark.parametrize("stray_cell", ["Z1048576", "XFD1048576"])
def test_workbook_with_oversized_used_range_is_rejected(tmp_path, stray_cell):
    with pytest.raises(DataError, match=r"Cannot read the workbook .* stray cell"):
        read_table(write_xlsx(tmp_path / "labels.xlsx", stray_cell))


def test_oversized_workbook_in_dataset_directory_is_skipped(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    write_xlsx(tmp_path / "notes.xlsx", "Z1048576")
    listing = read_source(DataSource(tmp_path))
    assert listing.labels == ["a", "b"]
    assert "stray cell" in " ".join(listing.warnings)


def test_ods_is_rejected_only_when_repeated_cells_exceed_limit(tmp_path):
    assert read_table(write_ods(tmp_path / "labels.ods")).columns == EXPECTED_COLUMNS
    repeated_cells = (
        '<table:table-row table:number-rows-repeated="1000000"><table:table-cell office:value-type="float" '
        'office:value="1" table:number-columns-repeated="20"/></table:table-row>'
    )
    with pytest.raises(DataError, match="needs more than"):
        read_table(write_ods(tmp_path / "labels.ods", repeated_cells))


OVERSIZED_TABLES = {
    "long.csv": lambda: "path,label\n" + "a/1.png,a\n" * 10**6,
    "blank_lines.csv": lambda: "path,label\na/1.png,a\n" + "\n" * 10**6,
    "short_rows.csv": lambda: "path,label," + ",".join(map(str, range(2000))) + "\na/1.png,a" * 10**4,
    "one_line.csv": lambda: "a," * 10**7,
    "many_columns.csv": lambda: "," * 200_000 + "a",
    "long.json": lambda: json.dumps([{"path": "a/1.png"}] * 10**5),
    "distinct_keys.jsonl": lambda: "".join(f'{{"key{index}": 1}}\n' for index in range(1500)),
    "long.xml": lambda: "<root>" + '<image name="a/1.png"/>' * 10**5 + "</root>",
    "entities.xml": lambda: f'<!DOCTYPE root [<!ENTITY e "{"<a/>" * 1000}">]><root>{"&e;" * 500}</root>',
}


@pytest.mark.parametrize("filename", OVERSIZED_TABLES)
def test_oversized_table_is_rejected_within_memory_budget(tmp_path, monkeypatch, filename):
    monkeypatch.setattr(size_limits, "get_memory_limit", lambda: 20 * 10**6)
    (tmp_path / filename).write_text(OVERSIZED_TABLES[filename]())
    expected_message = "exceeds 2,000,000 characters" if filename == "one_line.csv" else "limit"
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=rf"{filename}.* {expected_message}"):
            read_table(tmp_path / filename)
        assert tracemalloc.get_traced_memory()[1] < 10 * 10**6
    finally:
        tracemalloc.stop()


def test_imagenet_manifest_fits_4_gb_limit(monkeypatch):
    monkeypatch.setattr(size_limits, "get_memory_limit", lambda: 4 * 10**9 // 100)
    rows = [["train/n01440764/n01440764_10026.JPEG", "n01440764"]] * (1_281_167 // 100)
    size_limits.check_rows("train.csv", 2, rows)


def test_wide_header_is_not_truncated(tmp_path):
    header = ["path", *(f"gene_{index}" for index in range(20_000))]
    (tmp_path / "wide.csv").write_text(",".join(header) + "\n1.png" + ",7" * 20_000)
    assert list(read_table(tmp_path / "wide.csv").columns) == header


def test_memory_error_becomes_data_error(tmp_path, monkeypatch):
    (tmp_path / "labels.csv").write_text("path,label\n1.png,a")
    monkeypatch.setattr(manifests, "resolve_image_paths", lambda *_: bytes(2**60))
    with pytest.raises(DataError, match=r"labels\.csv is too large"):
        manifests.list_manifest(tmp_path / "labels.csv", DatasetOptions())
