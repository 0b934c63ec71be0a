"""Browser tests of the built site's search. `make docs` runs them after the build."""

from pathlib import Path
from urllib.parse import urlencode, urljoin

import pytest

from tests.browsers import launch_browser

SEARCH_PAGE = Path(__file__).parent / "_build" / "search.html"
TIMEOUT_SECONDS = 30
# Each page, with the queries for which it must be the first result.
QUERIES_BY_PAGE = {
    "data": ["data leakage"],
    "labels": ["multi-label classification"],
    "labelling": ["active learning", "label noise"],
    "recipes": ["class imbalance"],
    "models": ["transfer learning", "linear probe"],
    "pytorch": [
        "learning rate",
        "learning rate finder",
        "exponential moving average",
        "exponential moving average (EMA)",
        "EMA",
    ],
    "tracking": ["hyperparameter"],
    "scale": ["out of memory", "micro-batching", "distributed training", "distributed training (DDP)", "DDP"],
    "scores": [
        "confidence interval",
        "95% confidence interval",
        "sensitivity",
        "sensitivity (recall)",
        "recall",
        "precision",
        "precision (PPV)",
        "PPV",
        "NPV",
        "temperature scaling",
        "expected calibration error",
        "expected calibration error (ECE)",
        "ECE",
        "overfitting",
    ],
    "plots": ["heatmap", "Grad-CAM", "patch attribution"],
    "shipping": ["inference", "quantization"],
    "deferring": [
        "out-of-distribution",
        "out-of-distribution detection",
        "out-of-distribution (OOD) detection",
        "OOD",
        "selective prediction",
        "accuracy and coverage",
    ],
    "architecture": ["architecture"],
    "_generated/visionkit.datasets": ["open_data"],
    "_generated/visionkit.engine": ["EarlyStopping"],
}


@pytest.fixture(scope="module")
def driver():
    assert SEARCH_PAGE.exists(), f"{SEARCH_PAGE} does not exist: run `make docs`."
    with launch_browser("chromium") as driver:
        driver.implicitly_wait(TIMEOUT_SECONDS)
        yield driver


@pytest.mark.parametrize(
    ("query", "expected_page"),
    [(query, page) for page, queries in QUERIES_BY_PAGE.items() for query in queries],
)
def test_first_search_result_is_expected_page(driver, query, expected_page):
    search_url = SEARCH_PAGE.resolve().as_uri()
    driver.get(f"{search_url}?{urlencode({'q': query})}")
    first_link = driver.find_element("css selector", "ul.search > li > a")
    page_url = first_link.get_property("href").partition("#")[0]
    assert page_url == urljoin(search_url, f"{expected_page}.html"), first_link.text
