import re
from dataclasses import replace

import numpy as np
import pytest

from visionkit.errors import ImageError
from visionkit.evaluation import score_operating_point
from visionkit.report import Caution, OperatingPoint, ReportContent, selection, write_report
from visionkit.report.error_selection import select_heatmap_errors
from visionkit.report.figures import FIGURE_BUILDERS

LARGE_IMAGE = np.random.default_rng(0).integers(0, 256, (720, 720, 3), dtype=np.uint8)


@pytest.fixture
def render_report(tmp_path):
    def render_normalized_html(content):
        write_report(tmp_path / "report.html", content)
        return " ".join((tmp_path / "report.html").read_text(encoding="utf-8").split())

    return render_normalized_html


def list_section_ids(page):
    return re.findall(r'<section id="(\w+)"', page)


def test_evaluation_report_starts_with_summary(render_report, make_results):
    page = render_report(ReportContent("run", results=make_results()))
    assert list_section_ids(page) == ["summary", "scores", "mistakes"]
    assert "950 of 1,000 test images (95.0%)" in page
    assert "would score 50.0%" in page
    assert "/home/someone" not in page


def test_single_epoch_report_omits_training_curves(render_report):
    rows = [{"epoch": epoch, "val_loss": 0.5, "val_accuracy": 0.75} for epoch in (1, 2)]
    one_epoch_page = render_report(ReportContent("run", history=rows[:1]))
    assert "Training curves" not in one_epoch_page
    assert "75.0%" in one_epoch_page
    assert "Training curves" in render_report(ReportContent("run", history=rows))


def test_audit_report_omits_scores(render_report, clean_audit):
    page = render_report(ReportContent("photos", audit=clean_audit))
    assert list_section_ids(page) == ["summary", "data"]
    assert "1,000 readable images in 2 classes" in page
    assert "found no unreadable files, duplicates" in page
    assert "Training" not in page


def test_report_marks_undefined_scores_and_skips_heatmaps_without_errors(render_report, make_results):
    results = make_results(
        list("abc"), image_count=2, error_count=0, explain=lambda *_: pytest.fail("unexpected `explain` call")
    )
    page = render_report(ReportContent("run", results=results))
    assert page.count("<small>undefined</small>") == 5
    assert "no errors" in page


def test_missing_image_renders_placeholder(render_report):
    def raise_image_error(path):
        raise ImageError(path, "no such file")

    content = ReportContent("run", picture=raise_image_error, label_of={"missing.png": "cat"})
    assert "no image" in render_report(content)


def test_report_size_is_bounded(tmp_path, make_content):
    content = make_content(
        1000, text="<long> " * 100 + "\udcff", finding_count=20_000, large_image_lookup=lambda _: LARGE_IMAGE
    )
    requested_paths = []
    spied_content = replace(
        content, picture=lambda path: requested_paths.append(path) or content.picture(path)
    )
    write_report(tmp_path / "report.html", spied_content)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert 7_000_000 < len(page.encode()) < 10_000_000
    assert len(requested_paths) == len(set(requested_paths)) < 400
    assert "of 20,000 label conflicts shown" in page
    assert "visionkit audit --json</code> lists them all" in page


def test_image_budget_prioritizes_errors_and_conflicts_over_duplicates(
    render_report, make_results, clean_audit
):
    groups = [[f"/data/{label}/{index}/1.png" for label in "ab"] for index in range(500)]
    audit = clean_audit | {"duplicates": groups, "conflicts": groups[:20]}
    content = ReportContent(
        "run",
        audit=audit,
        results=make_results(error_count=90),
        picture=lambda _: LARGE_IMAGE[:224, :224],
        detail_files={"audit": "findings.csv"},
    )
    page = render_report(content)
    assert page.count("Model: <b") == 90
    assert all(page.count(f"<small>data/{label}/19/1.png") == 1 for label in "ab")
    assert re.findall(r"of ([\d,]+) [\w ]*shown. <code>(.*?)<", page) == [("480", "findings.csv")]


def test_conflict_table_lists_relative_paths_and_labels(render_report, clean_audit):
    labels = {f"/home/someone/scans/benign/patient{index}/1.jpg": "benign" for index in range(40)}
    labels["/home/someone/scans/malignant/patient1/1.jpg"] = "malignant"
    page = render_report(
        ReportContent("run", label_of=labels, audit=clean_audit | {"conflicts": [[*labels]]})
    )
    rows = re.findall(r'path">(.*?)</td><td class="text">(.*?)<', page)
    assert dict(rows) == {path.removeprefix("/home/someone/scans/"): label for path, label in labels.items()}
    assert "someone" not in page


@pytest.mark.parametrize(
    ("error_count", "expected"),
    [
        (3, 'detects, is <b>“cat”</b>: the model <a href="#confusion">missed 2 of its 500 images'),
        (3, "Next, it missed 1 of 500 “dog”."),
        (0, "smallest class is <b>“cat”</b>"),
    ],
)
def test_summary_reports_class_with_lowest_sensitivity(render_report, make_results, error_count, expected):
    assert expected in render_report(ReportContent("run", results=make_results(error_count=error_count)))


def test_warnings_link_to_existing_anchors(render_report, make_content, make_results):
    point = OperatingPoint(["a"], 0.4, score_operating_point([1, 1, 0], [1, 0, 0], [1]), sensitivity=0.95)
    results = make_results(list("abc"), image_count=29, error_count=25, operating_point=point)
    history = [{"epoch": 1, "train_accuracy": 1.0, "val_accuracy": 0.7}]
    content = make_content(results=results, history=history, picture=None)
    merges = [{"groups": ["p", "q"], "images": 2, "pairs": [["a", "b"]]}]
    findings = {"leaks_left_out": False, "imbalance": 9, "groups_given": False, "joined_groups": merges}
    custom_warning = Caution("Custom.", "", "loss")
    page = render_report(replace(content, audit=content.audit | findings, cautions=[custom_warning]))
    element_ids = re.findall(r' id="(.*?)"', page)
    warnings_html = re.search(r'class="warnings.*?</ul>', page)[0]
    assert warnings_html.count("<li>") == warnings_html.count("See details") == 14
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(element_ids)
    assert len(element_ids) == len(set(element_ids))


@pytest.mark.parametrize(("prefix", "is_rotated"), [("", False), ("a long name ", True)])
def test_confusion_matrix_rotates_only_long_class_names(render_report, make_results, prefix, is_rotated):
    page = render_report(
        ReportContent("run", results=make_results([f"{prefix}{index}" for index in range(10)]))
    )
    assert ('class="matrix compact rotated"' in page) == is_rotated


def test_report_distinguishes_calibrated_loss_from_training_loss(render_report, make_content):
    page = render_report(make_content(picture=None))
    assert "they were measured before calibration" in page
    assert "less confident (temperature 1.20" in page


def test_report_starts_with_scores_and_defines_each_metric(render_report, make_content):
    page = render_report(make_content(picture=None, history=[]))
    assert list_section_ids(page) == ["summary", "scores", "mistakes", "folds", "training", "data", "repeat"]
    assert page.count('class="definition"') == 3
    assert (
        re.findall("<dt>([^<]*)</dt> <dd>", page)
        == re.findall("<th>([^<]*)</th>", page.partition('id="classes"')[2])[2:9]
    )


def test_cross_fitted_run_reports_final_fit_outside_epochs(render_report):
    epoch = {"stage": "patch head", "train_loss": 0.5, "val_loss": 0.6}
    final_fit = {"epoch": 3, "stage": "head", "train_accuracy": 0.9, "val_accuracy": 0.85, "val_loss": 0.1}
    content = ReportContent(
        "run", history=[epoch | {"epoch": 1}, epoch | {"epoch": 2}, final_fit], best_epoch=3
    )
    lines = {line.get_label(): [*line.get_xdata()] for line in FIGURE_BUILDERS["loss"](content).axes[0].lines}
    assert lines == {"training": [1, 2], "held-out": [1, 2]}
    page = render_report(content)
    assert "<b>85.0%</b> on held-out images, and <b>90.0%</b> on training images" in page
    assert re.findall(r"Validation|\(selected\)", page) == []


def test_heatmaps_skip_duplicates_and_include_every_label(make_results):
    results = make_results(image_count=100, error_count=0, explain=lambda *_: [])
    confidences = np.linspace(0.99, 0.6, 100)  # the errors of the last label have the lowest confidences
    labels = (np.arange(100) >= 95).astype(int)
    probabilities = np.where(np.eye(2)[labels], 1 - confidences[:, None], confidences[:, None])
    results = replace(results, labels=labels, probabilities=probabilities)
    errors = select_heatmap_errors(ReportContent("run", results=results, duplicates=[results.paths[:5]]))
    assert [results.paths.index(error.path) for error in errors] == [0, *range(5, 17), *range(95, 100)]


def test_errors_and_galleries_share_finding_numbers(render_report, make_results, clean_audit):
    results = make_results(
        error_count=3,
        explain=lambda paths, _: [(LARGE_IMAGE[:8, :8], np.eye(2))] * len(paths),
        heatmap_methods=["Grad-CAM"],
    )
    conflict, duplicates = [results.paths[2], "other.png"], results.paths[:2]
    audit = clean_audit | {"duplicates": [conflict, duplicates], "conflicts": [conflict]}
    page = render_report(ReportContent("run", results=results, audit=audit))
    assert re.findall('class="tag">(.*?)<', page) == [
        "Duplicate set 2",
        "Label conflict 1",
        "Duplicate set 2",
    ]
    assert re.findall("<h4>(.*?)<", page) == ["Label conflict 1", "Duplicate set 2"]
    assert page.count('alt="Heatmap"') == 2
    assert "Method: <b>Grad-CAM</b>" in page
    assert "visionkit review DATA --labels" in page


def test_list_errors_uses_explicit_predictions_and_sorts_by_confidence(make_results):
    results = replace(
        make_results(image_count=3),
        probabilities=np.array([[0.7, 0.3], [0.9, 0.1], [0.8, 0.2]]),
        predicted=np.array([1, 0, 0]),
    )
    assert [example[1:] for example in selection.list_errors(results)] == [
        ("dog", "cat", 0.9, 0),
        ("cat", "dog", 0.3, 1),
    ]


def test_conflict_group_sorts_minority_label_first():
    labels = dict.fromkeys("abcde", "benign") | {"f": "malignant"}
    assert selection.sort_by_label_frequency(list("abcdef"), labels) == list("fabcde")


def test_sample_paths_include_minority_class():
    labels = {str(index): "common" for index in range(500)} | {"only": "rare"}
    assert "only" in selection.select_sample_paths(labels)


def test_confusion_submatrix_keeps_confused_classes_and_row_totals(make_results):
    scores = make_results([str(index) for index in range(100)], error_count=0).scores
    scores.confusion[70, 90] = 5
    matrix = selection.select_confusion_submatrix(scores)
    assert matrix.classes[-2:] == ["70", "90"]
    assert sum(matrix.counts[-2]) + matrix.other_counts[-2] == 15
