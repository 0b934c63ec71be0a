"""Tests for format readers from plugins, and for `check_format`."""

import json
import random

import pytest
from PIL import Image

from visionkit import register
from visionkit.datasets import Sample, open_data
from visionkit.errors import PluginError, UnknownNameError
from visionkit.provenance.locations import find_run_format
from visionkit.runs import RunDirectory
from visionkit.testing import ContractError, check_format


class IndexReader:
    def detect(self, source):
        return bool(source.find_files(".index"))

    def read(self, source):
        return [
            Sample(path, [path.stem], group=path.parent.name, split="test" if "west" in path.parts else None)
            for path in source.images
        ]


@pytest.fixture
def sites(tmp_path):
    for site in ("east", "west"):
        (tmp_path / "sites" / site).mkdir(parents=True)
        for name in ("deer", "fox"):
            Image.new("L", (8, 8)).save(tmp_path / "sites" / site / f"{name}.png")
    (tmp_path / "sites/survey.index").touch()
    return tmp_path / "sites"


def write_coco(directory):
    document = {
        "images": [{"id": k, "file_name": f"{site}/fox.png"} for k, site in enumerate(("east", "west"))],
        "categories": [{"id": 0, "name": "day"}, {"id": 1, "name": "night"}],
        "annotations": [{"image_id": k, "category_id": k} for k in range(2)],
    }
    (directory / "coco.json").write_text(json.dumps(document))


def test_plugin_reader_is_tried_after_specific_and_before_generic_readers(sites):
    register("format", "index")(IndexReader)
    dataset = open_data(sites)
    assert (dataset.format, dataset.classes) == ("index", ["deer", "fox"])
    assert dataset.user_groups == ["east", "east", "west", "west"]
    assert dataset.user_splits.tolist() == ["train", "train", "test", "test"]
    dataset = open_data(sites, group="none", split="none")
    assert (dataset.user_groups, dataset.user_splits) == (None, None)
    write_coco(sites)
    assert open_data(sites).format == "coco"
    assert open_data(sites, format="index").classes == ["deer", "fox"]


def test_broken_plugin_reader_breaks_only_itself(sites, install_plugin):
    entry_points = (
        "[visionkit.formats]\nbroken = bad_kit:Missing\nfailing = bad_kit:Reader\ncoco = bad_kit:Reader"
    )
    install_plugin("bad-kit", entry_points, "class Reader:\n    detect = read = lambda self, source: 1 / 0")
    with pytest.warns(match="ignoring plugin bad-kit"):
        dataset = open_data(sites)
    assert dataset.classes == ["east", "west"]
    assert [warning.split("'")[1] for warning in dataset.warnings] == ["broken", "failing"]
    for name in ("broken", "failing"):
        with pytest.raises(PluginError, match=name):
            open_data(sites, format=name)
    with pytest.raises(UnknownNameError, match="Did you mean 'yolo'"):
        open_data(sites, format="yollo")


def test_run_format_applies_only_to_run_data(sites, tmp_path):
    (tmp_path / "recipe.toml").write_text('[data]\nformat = "directory"')
    (tmp_path / "metrics.json").write_text(json.dumps({"data": {"source": str(sites)}}))
    assert find_run_format(RunDirectory(tmp_path), sites) == "directory"
    assert find_run_format(RunDirectory(tmp_path), sites / "east") is None


def test_audit_reports_format(sites, cli):
    write_coco(sites)
    _, stdout, _ = cli("audit", sites, "--format", "directory", "--duplicates", "exact", "--json")
    assert json.loads(stdout)["format"] == "directory"


def test_check_format_accepts_conforming_readers(sites):
    check_format(IndexReader, sites)
    check_format("directory", sites)
    write_coco(sites)
    check_format("coco", sites)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"detect": lambda self, source: False}, "must detect the example"),
        ({"detect": lambda self, source: True}, "It detected class directories"),
        ({"read": lambda self, source: [Sample(path, "deer") for path in source.images]}, "not a string"),
        (
            {"read": lambda self, source: [*IndexReader().read(source), Sample("absent.png", ["fox"])]},
            "only readable images",
        ),
        ({"read": lambda self, source: IndexReader().read(source) * 2}, "each image once"),
        (
            {"read": lambda self, source: [Sample(path, [str(random.random())]) for path in source.images]},
            "The classes changed",
        ),
    ],
)
def test_check_format_rejects_faulty_reader(sites, methods, message):
    with pytest.raises(ContractError, match=message):
        check_format(type("FaultyReader", (IndexReader,), methods), sites)
