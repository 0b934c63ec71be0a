"""Test the rendered report in Chromium and Firefox."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from tests.browsers import open_page
from visionkit.report import ReportContent, write_report

INJECTION_TEXT = "\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}$^$\x01猫"
DARK = True
CSS_SELECTOR = "css selector"
ESCAPE_KEY = "\ue00c"


@pytest.fixture
def open_report(browser, tmp_path):
    def write_and_open_report(content, *viewport_size):
        """Open the report, and return a function that evaluates a JavaScript expression in it."""
        write_report(tmp_path / "report.html", content)
        open_page(browser, (tmp_path / "report.html").as_uri(), *viewport_size)
        return lambda expression: browser.execute_script(f"return {expression}")

    return write_and_open_report


def create_wide_image(_path):
    return np.full((20, 60, 3), 128, np.uint8)


def test_report_is_self_contained_and_escapes_user_text(browser, open_report, make_content):
    console_messages = []
    handler = browser.script.add_console_message_handler(console_messages.append)
    content = make_content(100, INJECTION_TEXT, score_caveat=INJECTION_TEXT, picture=create_wide_image)
    evaluate_js = open_report(content, 360, 740)
    evaluate_js("document.querySelectorAll('details').forEach(details => details.open = true)")
    browser.script.remove_console_message_handler(handler)

    def count_elements(selector):
        return evaluate_js(f"document.querySelectorAll({selector!r}).length")

    assert console_messages == []
    assert (
        count_elements("script, [onerror], [src]:not([src^=data]), [href]:not([href^=data], [href^='#'])")
        == 0
    )
    assert evaluate_js("document.querySelector('h1').textContent") == INJECTION_TEXT
    row_headers = evaluate_js(
        "[...document.querySelectorAll('#scores tbody th')].map(cell => cell.textContent)"
    )
    assert row_headers.count(f"{INJECTION_TEXT} 99") == 1
    assert count_elements("section") == 7
    assert count_elements("img") > 50
    assert evaluate_js("[...document.images].every(image => image.naturalWidth > 0)")
    assert evaluate_js("document.documentElement.scrollWidth <= innerWidth && innerWidth") == 360
    for selector in (".lead", ".card", ".chart", "#folds table", "#training table", "#classes table"):
        assert count_elements(f"{selector}:has(.caveat)") == count_elements(selector) > 0


def test_report_supports_mobile_viewport_and_dark_mode(browser, open_report, make_results):
    results = make_results(["adenocarcinoma in situ", "Tomato_Septoria_leaf_spot"], error_count=5)
    evaluate_js = open_report(ReportContent("run", results=results, picture=create_wide_image), 390, 700)
    assert evaluate_js("document.querySelector('#weakest').getBoundingClientRect().bottom") < 700
    assert np.median(Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("L")) < 40

    scroll_offset = evaluate_js(
        "(table = document.querySelector('#classes .scroll'), table.scrollLeft = 999, table.scrollLeft)"
    )
    assert scroll_offset > 99
    class_label = browser.find_element(CSS_SELECTOR, "#classes tbody span")
    assert evaluate_js("document.querySelector('#classes tbody span').getBoundingClientRect().left") > 0
    first_word_line_count = evaluate_js(
        "(range = new Range(), textNode = document.querySelector('#classes tbody span').firstChild, "
        "range.setStart(textNode, 0), range.setEnd(textNode, 14), range.getClientRects().length)"
    )
    assert first_word_line_count == 1, class_label.text

    thumbnail = browser.find_element(CSS_SELECTOR, "#mistakes .tile img")
    initial_width = thumbnail.size["width"]
    for close_zoom in (thumbnail.click, lambda: browser.switch_to.active_element.send_keys(ESCAPE_KEY)):
        thumbnail.click()
        assert thumbnail.size["width"] > 1.9 * initial_width
        close_zoom()
        assert thumbnail.size["width"] == initial_width


def test_enlarged_view_steps_into_collapsed_images_and_closes(browser, open_report, make_results):
    from selenium.webdriver import ActionChains

    content = ReportContent("run", results=make_results(error_count=20), picture=create_wide_image)
    evaluate_js = open_report(content, 390, 700)
    browser.find_element(CSS_SELECTOR, "#errors-image-12 img").click()
    for button, expected in (("next", ["errors-image-13"]), ("previous", ["errors-image-12"]), ("close", [])):
        control = browser.find_element(CSS_SELECTOR, f":popover-open + .controls .{button}")
        ActionChains(browser, duration=0).click(control).perform()
        assert evaluate_js("[...document.querySelectorAll(':popover-open')].map(view => view.id)") == expected
        if expected:
            assert evaluate_js("document.elementFromPoint(195, 300).closest('figure').id") == expected[0]
    assert evaluate_js("document.querySelector('#errors-image-20 + .controls .next')") is None


def test_print_expands_details_and_avoids_orphan_headings(browser, open_report, make_content, make_results):
    pypdf = pytest.importorskip("pypdf")
    from selenium.webdriver.common.print_page_options import PrintOptions

    results = make_results([f"class {index}" for index in range(16)], error_count=20)
    evaluate_js = open_report(
        make_content(16, finding_count=4, picture=create_wide_image, results=results, cross_validation=None)
    )
    headings = set(evaluate_js("[...document.querySelectorAll('h2, h3, summary')].map(h => h.textContent)"))
    assert evaluate_js("document.querySelectorAll('details:not([open])').length") > 5
    options = PrintOptions()
    options.page_width, options.page_height = 21, 16  # a small page height produces many page breaks
    pdf = pypdf.PdfReader(io.BytesIO(base64.b64decode(browser.print_page(options))))
    pages = [page.extract_text().strip() for page in pdf.pages]
    assert sorted(headings & {page.splitlines()[-1].strip() for page in pages if page}) == []
    # The last misclassified image and the class table are both collapsed on screen.
    text = re.sub(r"\s", "", "".join(pages))
    assert "19.png" in text.partition("Erroranalysis")[2]
    assert "Averageprecision" in text
