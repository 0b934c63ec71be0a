"""The review page saves only labels that the user has seen. The embeddings are synthetic, for speed."""

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

from visionkit.annotation.editor import ManifestEditor
from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.annotation.session import ReviewSession
from visionkit.utils.csv_files import read_csv

CLASSES = ["glass", "plastic", "not ok"]
COUNT_VISIBLE_SCRIPT = """const { top, bottom } = grid.getBoundingClientRect();
    return [...grid.children].map((item) => item.getBoundingClientRect())
        .filter((bounds) => bounds.top >= top - 2 && bounds.bottom <= bottom + 2).length"""
IS_TEXT_CLIPPED_SCRIPT = """return [...document.querySelectorAll('#grid bdi, #classes bdi')].some((text) =>
    text.scrollWidth > text.clientWidth + 1 || text.scrollHeight > text.parentNode.clientHeight + 1)"""


@pytest.fixture
def open_page(open_session_page, tmp_path):
    """Return a function that opens 30 images in `pool`, and 2 labelled images per class in `data`."""

    def open_synthetic_page(
        classes=CLASSES, *, is_multilabel=False, duplicates=(), missing_count=0, **options
    ):
        labels = [*classes, *classes, *[None] * 30]
        rows = []
        for index, label in enumerate(labels):
            path = tmp_path / ("data" if label else "pool") / f"{index}.png"
            path.parent.mkdir(exist_ok=True)
            if index < len(labels) - missing_count:
                Image.new("L", (8, 8), index).save(path)
            rows.append(ManifestRow(path, Annotation((label,), "given") if label else Annotation()))
        manifest = ReviewManifest(tmp_path / "labels.csv")
        manifest.save(rows, is_multilabel=is_multilabel, classes=classes)
        indices = np.arange(len(rows))
        embeddings = np.eye(16, dtype=np.float32)[indices % max(len(classes), 1)]
        pairs = np.array(duplicates, int).reshape(-1, 2)
        indices[pairs[:, 1]] = pairs[:, 0]
        pool = ImagePool([row.id for row in rows], [], embeddings, indices, pairs, indices, {})
        return open_session_page(ReviewSession(manifest, pool), manifest.path, **options)

    return open_synthetic_page


def read_labels(page, count):
    page.wait_until_idle()
    return [row.get("label", row.get("labels")) for row in read_csv(page.manifest_path)[:count]]


def test_consecutive_class_names_label_consecutive_images(open_page):
    page = open_page([])
    item_names = [name for name, _ in page.get_items()]
    names = ["glass", "metal", "glass", "bag", "1mm", "2"]
    page.press_keys("".join(name + Keys.ENTER for name in names))
    assert page.read_pool_labels() == dict(zip(item_names, names, strict=False))


def test_name_typed_outside_class_field_reverts_its_shortcuts(open_page):
    page = open_page()
    item_names = [name for name, _ in page.get_items()]
    names = ["metal", "paper", "xenon", "zinc"]
    for name in names:
        page.press_keys(name, Keys.ENTER, Keys.ESCAPE)
        page.wait_until_idle()
    page.press_keys("bag", Keys.ENTER)  # each of its letters is a shortcut
    assert page.read_pool_labels() == dict(zip(item_names, names, strict=False))
    assert page.find_element("#class-query").get_property("value") == "bag"
    assert "“bag” as the start of a class name" in page.find_element("#notification").text
    assert "left out" not in page.manifest_path.read_text()


def test_slowly_typed_name_reverts_its_shortcuts(open_page):
    page = open_page(["glass", "bag"])

    def type_slowly(*keys):
        for key in keys:
            page.press_keys(key)
            page.wait_until_idle(view_time_ms=1500)
        query = page.find_element("#class-query").get_property("value")
        page.press_keys(Keys.ESCAPE)
        return query, page.manifest_path.read_text().count("left out")

    assert type_slowly(*"xylo") == ("xylo", 0)
    assert type_slowly(*"axe", Keys.ENTER) == ("axe", 0)
    assert type_slowly(*"bag", Keys.ENTER) == ("bag", 0)
    assert page.read_pool_labels() == {}
    assert type_slowly("x", "metal") == ("metal", 1)  # a shortcut before a quickly typed name
    assert type_slowly(*"xxxcx") == ("cx", 4)  # a mistyped key in a series of edits


def test_enter_after_top_class_keys_is_not_read_as_name(open_page):
    page = open_page([f"class {index}" for index in range(11)])
    page.press_keys("qw", Keys.ENTER)
    assert len(page.read_pool_labels()) == 3


def test_ignored_key_is_still_reported_after_next_edit(open_page):
    page = open_page()
    page.browser.execute_script(  # one script, so that the page is still loading at the second key
        "for (const key of 'n1') grid.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
    )
    page.wait_until_idle()
    page.press_keys("2")
    assert [*page.read_pool_labels().values()] == ["plastic"]
    assert "ignored: the images were still loading" in page.find_element("#notification").text


def test_enter_assigns_typed_name_and_refused_name_keeps_focus(open_page):
    page = open_page()
    (first_name, _), (second_name, _), *_ = page.get_items()
    page.press_keys("/", "unlabelled", Keys.ENTER)
    assert page.read_pool_labels() == {}
    assert "reserved" in page.find_element("#notification").text
    page.press_keys(Keys.ESCAPE, "/", "ok", Keys.ENTER, "pla", Keys.DOWN, Keys.ENTER)
    assert page.read_pool_labels() == {first_name: "ok", second_name: "plastic"}


def test_selection_does_not_carry_over_to_next_image(open_page):
    page = open_page(is_multilabel=True, queue="random")
    names = [name for name, _ in page.get_items()]
    for selector in ("#item-0", ".assign[title=glass]", "#item-1", ".assign[title=plastic]", "#item-2"):
        page.click(selector)
    page.press_keys(Keys.RIGHT, "1", "s", Keys.RIGHT, "s", "2", "3", Keys.RIGHT, "1")
    expected = ["glass", "plastic", None, "glass|not ok|plastic", "not ok|plastic", "glass"]
    assert [*map(page.read_pool_labels().get, names[:6])] == expected


def test_enter_copies_corrected_label_to_duplicate(open_page):
    page = open_page(duplicates=[(0, 1), (3, 4)], queue="conflicts")
    page.press_keys("3", Keys.ENTER)
    assert read_labels(page, 5) == ["not ok", "not ok", "not ok", "glass", "plastic"]
    page.press_keys("2", Keys.ENTER, "z", "z")  # the key alone resolves the second conflict
    assert read_labels(page, 5) == ["not ok", "plastic", "not ok", "glass", "plastic"]
    page.press_keys(shifted_key=Keys.ENTER)
    assert read_labels(page, 5) == ["not ok", "plastic", "not ok", "glass", "plastic"]
    assert "No duplicates" in page.find_element("#empty-state").text


def test_repeated_input_does_not_edit_unseen_images(open_page):
    page = open_page()
    items = page.get_items()
    page.double_click(".assign[title=glass]")
    assert page.read_pool_labels() == {items[0][0]: "glass"}
    assert "a double click counts once" in page.find_element("#notification").text
    page.wait_until(page.find_element("#confirm-all").is_enabled)
    page.click("#confirm-all")
    page.wait_until_idle(view_time_ms=200)
    assert page.find_element("#notification").text.startswith(f"Labelled {len(items) - 1} images: ")
    page.press_keys(Keys.ENTER, "1", "x")
    page.wait_until_idle(view_time_ms=500)
    page.click("#confirm-all")
    page.press_keys(shifted_key=Keys.ENTER)
    assert page.read_pool_labels() == {name: label for name, [label] in items} | {items[0][0]: "glass"}
    page.click("#undo")
    assert page.read_pool_labels() == {items[0][0]: "glass"}


def test_confirm_all_skips_images_outside_shrunken_window(open_page):
    page = open_page(viewport_size=(1280, 800))
    items = page.get_items()
    # This listener runs after the page's own, whereas `innerWidth` changes before both.
    page.browser.execute_script("addEventListener('resize', () => (window.size = [innerWidth, innerHeight]))")
    page.browser.browsing_context.set_viewport(
        context=page.browser.current_window_handle, viewport={"width": 780, "height": 500}
    )
    page.wait_until(lambda: page.browser.execute_script("return window.size") == [780, 500])
    page.wait_until_idle()
    assert page.browser.execute_script("return grid.scrollWidth") < 780
    visible_count = page.browser.execute_script(COUNT_VISIBLE_SCRIPT)
    assert 0 < visible_count < len(items)
    page.press_keys(shifted_key=Keys.ENTER)
    assert page.read_pool_labels() == {name: label for name, [label] in items[:visible_count]}


def test_confirm_uses_class_name_from_other_tab(open_page):
    page = open_page()
    (first_name, prediction), (second_name, _), *_ = page.get_items()
    assert prediction == ["glass"]
    ManifestEditor(ReviewManifest(page.manifest_path)).rename_class("glass", "bottle")
    page.press_keys(Keys.ENTER)
    assert page.get_items()[1][1] == ["bottle"]
    page.press_keys(Keys.ENTER)
    assert page.read_pool_labels() == {first_name: "bottle", second_name: "bottle"}


def test_unknown_labels_queue_confirms_displayed_absence(open_page):
    page = open_page(is_multilabel=True)
    page.press_keys("/", "dent", Keys.ENTER)
    page.click("[data-argument=unknown_labels]")
    items = page.get_items()
    assert [predictions for _, predictions in items] == [["not dent"]] * 6
    page.press_keys("4", shifted_key=Keys.ENTER)
    assert sorted(read_labels(page, 6)) == sorted(["dent|glass", *(CLASSES * 2)[1:]])


def test_phone_page_shows_whole_class_names_and_deleted_files(open_page):
    names = [
        f"surface defect of the {side} edge, found at the final inspection" for side in ("left", "right")
    ]
    page = open_page(names, missing_count=30, viewport_size=(380, 740))
    page.press_keys("1")
    assert page.read_pool_labels() == {}
    assert "no such file" in page.find_element("#item-0").text
    page.click(".count")
    assert len(page.get_items()) == page.browser.execute_script(COUNT_VISIBLE_SCRIPT) == 2
    assert not page.browser.execute_script(IS_TEXT_CLIPPED_SCRIPT)
