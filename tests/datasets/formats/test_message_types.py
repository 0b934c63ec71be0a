"""File names that resemble the text of a message must not change how the message is handled."""

from visionkit.annotation.sources import read_dataset_rows
from visionkit.datasets import open_data
from visionkit.datasets.options import DatasetOptions
from visionkit.utils.csv_files import write_csv


def test_missing_file_is_skipped_regardless_of_name(make_photos, tmp_path):
    directory = make_photos(tmp_path / "data", classes=["images"], count_per_class=8)
    rows = [[f"images/{index}.png", "ab"[index % 2]] for index in range(8)]
    write_csv(directory / "labels.csv", ["path", "label"], [*rows, ["images/it may be lost.png", "a"]])
    dataset = open_data(directory)
    assert len(dataset) == 8
    assert any("Left out 1 row" in warning for warning in dataset.warnings)


def test_review_omits_unlabelled_image_warning_regardless_of_file_name(make_photos, tmp_path, capsys):
    directory = make_photos(tmp_path / "data", classes=["images"], count_per_class=8)
    (directory / "images/7.png").rename(directory / "images/front row.png")
    rows = [[f"images/{index}.png", "ab"[index % 2]] for index in range(7)]
    write_csv(directory / "labels.csv", ["path", "label"], rows)
    assert any("front row.png" in warning for warning in open_data(directory).warnings)
    capsys.readouterr()
    read_dataset_rows(directory, DatasetOptions())
    assert "Left out" not in capsys.readouterr().err
