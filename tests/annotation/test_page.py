"""End-to-end tests of the review page in Chromium and Firefox."""

import os
import shutil
from pathlib import Path

import pytest
from selenium.webdriver import Keys

import visionkit
from visionkit.annotation.loader import open_review_session
from visionkit.datasets.options import DatasetOptions
from visionkit.utils.csv_files import read_csv, write_csv

HTML_INJECTION_LABEL = "<img src=x onerror=document.title=1>"


@pytest.fixture
def open_review_page(open_session_page, workspace):
    def open_page(data=None, viewport_size=(1100, 700), **options):
        session = open_review_session(
            data, workspace.manifest_path, unlabelled=workspace.image_pool, **options
        )
        return open_session_page(session, workspace.manifest_path, viewport_size)

    return open_page


def get_true_class(item_name):
    return item_name.removeprefix("pool/").split("-")[0]


def test_keyboard_annotation_of_unlabelled_pool_produces_training_labels(
    open_review_page, workspace, tmp_path
):
    page = open_review_page()
    hotkeys = {}
    expected = {}
    for name, _ in page.get_items():  # no delay between key presses
        class_name = get_true_class(name)
        page.press_keys(*([hotkeys[class_name]] if class_name in hotkeys else ["/", class_name, Keys.ENTER]))
        hotkeys.setdefault(class_name, str(len(hotkeys) + 1))
        expected[name] = class_name
    assert page.read_pool_labels() == expected

    page.press_keys(Keys.ENTER)
    (excluded_name, _), *items = page.get_items()
    assert page.read_pool_labels() == expected  # predictions are displayed but not saved as labels
    page.press_keys(
        "x",
        *(
            Keys.RIGHT if prediction == [get_true_class(name)] else hotkeys[get_true_class(name)]
            for name, prediction in items
        ),
    )
    corrected_labels = page.read_pool_labels()
    page.press_keys(shifted_key=Keys.ENTER)
    expected |= {name: get_true_class(name) for name, _ in items}
    assert page.read_pool_labels() == expected != corrected_labels
    page.press_keys("z")
    assert (page.read_pool_labels(), page.get_items()[0][0]) == (corrected_labels, excluded_name)
    page.press_keys(shifted_key="z")
    assert page.read_pool_labels() == expected

    page.browser.refresh()
    page.wait_until(lambda: page.find_element("#label-count").text.startswith(f"{len(expected)} labelled"))
    visionkit.train(workspace.manifest_path, tmp_path / "run", epochs=1)
    actual = {"pool/" + Path(row["path"]).name: row["label"] for row in read_csv(tmp_path / "run/split.csv")}
    assert actual == expected


def test_multilabel_page_supports_mobile_viewport_and_escapes_html(open_review_page, workspace):
    page = open_review_page(viewport_size=(380, 740), dataset_options=DatasetOptions(task="multi"))
    (first_name, _), (second_name, _), *_ = page.get_items()
    page.press_keys("/", HTML_INJECTION_LABEL, Keys.ENTER, "/", "dent", Keys.ENTER)
    assert page.read_pool_labels() == {first_name: f"{HTML_INJECTION_LABEL}|dent"}
    page.find_element("#item-1").click()
    assert page.browser.execute_script("return document.querySelectorAll('.class').length") == 2
    page.browser.execute_script("document.querySelector('.assign[title=dent]').click()")
    assert page.read_pool_labels() == {first_name: f"{HTML_INJECTION_LABEL}|dent", second_name: "dent"}
    assert page.find_element("#item-0").text.splitlines()[0] == HTML_INJECTION_LABEL
    page.find_element("#enlarge").click()
    assert page.find_element("#canvas img").is_displayed()
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 380
    assert page.browser.title == "visionkit review"


def test_tags_do_not_overflow_grid_and_undo_keeps_new_class_unknown(open_review_page, workspace):
    label_text = "|".join(f"a finding with the number {index}" for index in range(6))
    table_path = workspace.data / "t.csv"
    write_csv(table_path, ["path", "labels"], [[path, label_text] for path in workspace.data.rglob("*.png")])
    page = open_review_page(table_path)
    page.browser.execute_script("document.querySelector('[data-action=browseClass]').click()")
    assert "pool/" not in page.get_items()[0][0]
    assert page.browser.execute_script("return grid.scrollHeight <= grid.clientHeight")
    assert page.find_element(".assign").get_attribute("aria-pressed") == "true"
    page.press_keys(Keys.BACKSPACE, Keys.RIGHT, "/", "dent", Keys.ENTER, Keys.ESCAPE, "z", "z")
    page.wait_until_idle()
    assert page.find_element("#item-0").text.endswith("unknown: dent")
    assert {row["labels"] for row in read_csv(workspace.manifest_path)} == {
        f"{label_text}|dent (unknown)",
        "unlabelled",
    }


def test_page_resolves_duplicate_conflict_and_renames_class(open_review_page, workspace):
    shutil.copy(workspace.image_pool / "red-7.png", workspace.data / "red/duplicate.png")
    shutil.copy(workspace.image_pool / "red-7.png", workspace.data / "blue/duplicate.png")
    page = open_review_page(workspace.data)
    page.press_keys("j")
    assert len(page.get_items()) == 2
    page.find_element("[data-name='red/duplicate.png']").click()
    page.press_keys(Keys.ENTER)
    page.wait_until_idle()
    page.browser.execute_script("document.querySelector('.count[data-argument=red]').click()")
    assert len(page.get_items()) == 8
    page.find_element("#rename").click()
    page.press_keys(Keys.END, "dish", Keys.ENTER)
    page.wait_until_idle()
    assert [row["label"] for row in read_csv(workspace.manifest_path)].count("reddish") == 8


def test_toggling_exclusion_twice_restores_manifest(open_review_page, workspace):
    page = open_review_page(workspace.data)
    original_content = workspace.manifest_path.read_bytes()
    page.browser.execute_script("document.querySelector('.count[data-argument=red]').click()")
    assert len(page.get_items()) == 6
    page.press_keys("x")
    page.wait_until_idle()
    assert b"left out" in workspace.manifest_path.read_bytes()
    page.press_keys("x")
    page.wait_until_idle()
    assert workspace.manifest_path.read_bytes() == original_content


def test_page_reports_and_retries_failed_save(open_review_page, workspace):
    page = open_review_page(workspace.data)
    item_name = page.get_items()[0][0]
    original_content = workspace.manifest_path.read_bytes()
    workspace.manifest_path.write_bytes(original_content + b'"')
    page.press_keys("1")
    page.wait_until(lambda: "1 action not saved" in page.find_element("#request-error").text)
    assert page.find_element("#save-status").text == "Not saved"
    # Unlike a rewrite, truncation never exposes an empty file to a concurrent retry.
    os.truncate(workspace.manifest_path, len(original_content))
    assert page.read_pool_labels() == {item_name: "blue"}
    assert not page.find_element("#request-error").is_displayed()


def test_enter_selects_singular_class_and_shift_enter_creates_plural_class(open_review_page, workspace):
    page = open_review_page(workspace.data)
    (first_name, _), (second_name, _), *_ = page.get_items()
    page.press_keys("/", "reds", Keys.ENTER)
    assert page.read_pool_labels()[first_name] == "red"
    page.press_keys("/", "reds", shifted_key=Keys.ENTER)
    assert page.read_pool_labels()[second_name] == "reds"
