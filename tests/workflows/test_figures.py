import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.datasets import open_data
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.pipeline.report_images import create_image_fields
from visionkit.pipeline.stored_content import load_report_content
from visionkit.report.figures import FIGURE_BUILDERS
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import read_csv

FORMAT_1_RUN = Path(__file__).parents[1] / "stored" / "version_1" / "run"
CHART_NAMES = {"confusion_matrix", "roc_curves", "calibration", "automation"}


def list_available_figures(directory, data_directory=None):
    content = load_report_content(RunDirectory(directory), data_directory)
    return {name for name, build_figure in FIGURE_BUILDERS.items() if build_figure(content)}


@pytest.fixture
def evaluation_with_conflict(trained_run, make_photos, tmp_path):
    """Return an evaluation and its data, in which one 96 x 32 image is labelled both red and green."""
    data = make_photos(tmp_path / "new", ("red", "green", "blue"), count_per_class=2, seed=9)
    Image.open(data / "red" / "0.png").resize((96, 32)).save(data / "red" / "0.png")
    shutil.copy(data / "red" / "0.png", data / "green" / "odd.png")
    return visionkit.evaluate(shutil.copytree(trained_run, tmp_path / "run"), data), data


def test_figures_writes_print_quality_files_for_format_1_run(cli, tmp_path):
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    status, stdout, stderr = cli("figures", run)
    expected = {
        f"{name}.{suffix}" for name in (*CHART_NAMES, "loss", "accuracy") for suffix in ("pdf", "png")
    }
    expected |= {"summary.csv", "summary.tex", "classes.csv", "classes.tex"}
    assert (status, {Path(line).name for line in stdout.splitlines()}) == (0, expected)
    assert "NPV" not in (run / "figures" / "classes.csv").read_text()
    assert "omit 12 missing scored images" in stderr
    assert Image.open(run / "figures" / "loss.png").info["dpi"] == pytest.approx((300, 300), abs=0.1)
    pdf = (run / "figures" / "roc_curves.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)

    (run / "figures" / "roc_curves.png").write_text("mine")
    with pytest.raises(OptionError, match=r"roc_curves\.png exists"):
        visionkit.figures(run)


def test_report_content_restores_stored_scores(trained_run):
    content = load_report_content(RunDirectory(trained_run.folder))
    assert (
        content.results.scores.intervals["accuracy"].low
        == trained_run.metrics["test"]["intervals"]["accuracy"][0]
    )
    assert content.results.scores.confusion.tolist() == trained_run.metrics["test"]["confusion"]
    assert list_available_figures(trained_run.folder) == {*CHART_NAMES, "loss", "accuracy", "sample"}


def test_grids_require_unchanged_images_and_predictions(evaluation_with_conflict, capsys):
    run, data = evaluation_with_conflict
    assert list_available_figures(run.folder) == {*CHART_NAMES, "sample", "mistakes", "evidence_maps"}
    predictions_path = run.folder / "predictions.csv"
    predictions_path.write_text(
        re.sub(r"(odd\.png,green,red),.*", r"\1,0.4,0.3,0.3,0.4", predictions_path.read_text())
    )
    assert "evidence_maps" not in list_available_figures(run.folder)
    assert "does not reproduce the predictions" in capsys.readouterr().err
    shutil.copy(data / "blue" / "0.png", data / "green" / "odd.png")
    assert list_available_figures(run.folder) == {*CHART_NAMES, "sample"}


def test_figure_includes_score_caveat(trained_run, photos, tmp_path, monkeypatch):
    pypdf = pytest.importorskip("pypdf")
    monkeypatch.setattr(
        "visionkit.workflows.figures.FIGURE_BUILDERS", {"calibration": FIGURE_BUILDERS["calibration"]}
    )
    pdf, *_ = visionkit.figures(visionkit.evaluate(trained_run, photos, out=tmp_path, keep_seen=True))
    assert "Scores are inflated" in pypdf.PdfReader(pdf).pages[0].extract_text()


def test_figures_rejects_missing_or_incomplete_run(tmp_path):
    with pytest.raises(ModelError, match="not a trained run"):
        visionkit.figures(tmp_path)
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    (run / "predictions.csv").unlink()
    with pytest.raises(DataError, match=r"predictions\.csv has 0 rows"):
        visionkit.figures(run)
    assert not (run / "figures").exists()


def test_evaluation_lists_conflicts_and_preserves_aspect_ratio(evaluation_with_conflict):
    run, data = evaluation_with_conflict
    rows = [row for row in read_csv(run.folder / "findings.csv") if row["finding"] == "conflict"]
    assert {(row["number"], row["path"], row["label"]) for row in rows} == {
        ("1", str(data / "red" / "0.png"), "red"),
        ("1", str(data / "green" / "odd.png"), "green"),
    }
    errors_html = run.report.read_text(encoding="utf-8").partition('id="mistakes"')[2]
    errors_html = re.search(r'class="tile".*?</section>', errors_html, re.DOTALL)[0]
    images = [base64.b64decode(text) for text in re.findall(r'base64,(.*?)"', errors_html)]
    assert [round(np.divide(*Image.open(io.BytesIO(image)).size)) for image in images] == [3, 3]
    content = load_report_content(RunDirectory(run.folder))
    assert [sorted(paths) for paths in content.duplicates] == [sorted(row["path"] for row in rows)]
    assert content.results.heatmap_methods == ["Grad-CAM"]
    assert "weakest class “green”: 1 of 3 missed" in run.summary()


def test_large_image_lookup_respects_decode_budget(make_photos, tmp_path, monkeypatch):
    data = open_data(make_photos(tmp_path, count_per_class=1, size=900))
    monkeypatch.setattr(
        "visionkit.pipeline.report_images._DECODE_BUDGET_BYTES", Path(data.paths[0]).stat().st_size + 150_000
    )
    first, second = map(create_image_fields(data)["large_image_lookup"], data.paths)
    assert (first.shape, second) == ((720, 720, 3), None)
