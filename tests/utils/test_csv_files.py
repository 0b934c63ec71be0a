import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkit.utils.csv_files import format_csv, unescape_cell, write_csv


def round_trip_cell(value):
    return list(csv.reader(io.StringIO(format_csv(["a"], [[value]]), newline="")))[1][0]


@pytest.mark.parametrize("text", ["=SUM(A1)", "+cmd", "-1+2", "@x", "\t=1", " =1", "'=1"])
def test_format_csv_escapes_formulas(text):
    assert round_trip_cell(text) == "'" + text


@pytest.mark.parametrize("value", [-1, -0.5, "-1", "-1e-05", "'tis", "a=b", 'a,"b"'])
def test_format_csv_preserves_non_formula_cells(value):
    assert round_trip_cell(value) == str(value)


@given(st.text("'=-1a, \t\r\n\""))
def test_escaping_is_reversible(text):
    assert unescape_cell(round_trip_cell(text)) == text


@pytest.mark.parametrize(("label", "expected_prefix"), [("cat", b"path"), ("猫", b"\xef\xbb\xbfpath")])
def test_write_csv_adds_bom_only_for_non_ascii_text(tmp_path, label, expected_prefix):
    write_csv(tmp_path / "a.csv", ["path", "label", "group"], [["a.png", label, None]])
    assert (
        tmp_path / "a.csv"
    ).read_bytes() == expected_prefix + f",label,group\r\na.png,{label},\r\n".encode()
