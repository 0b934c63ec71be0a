"""Browser tests of the prediction page, against a loopback server whose routes can be blocked."""

import asyncio
import socket
import threading

import numpy as np
import pytest
from PIL import Image

import visionkit
from tests.browsers import open_page
from visionkit.deploy.server import create_app
from visionkit.model_card import OperatingThreshold, ReviewPolicy
from visionkit.utils.csv_files import read_csv

uvicorn = pytest.importorskip("uvicorn")
ui = pytest.importorskip("selenium.webdriver.support.ui")
Keys = pytest.importorskip("selenium.webdriver").Keys
chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # reduces test duration
TIMEOUT_SECONDS = 60
HTML_INJECTION_LABEL = "<img src=x onerror=alert(1)>/../x"
# Records page errors. Divides request timeouts by 1,000 while `useShortTimeouts` is set, and always divides
# `setTimeout` delays by 4, which shortens the server polling interval.
INSTRUMENTATION_SCRIPT = """
window.pageErrors = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(type, (event) => pageErrors.push(`${event.reason ?? event.message ?? event.blockedURI}`));
const originalAbortTimeout = AbortSignal.timeout;
const originalSetTimeout = setTimeout;
AbortSignal.timeout = (delayMs) =>
  originalAbortTimeout.call(AbortSignal, window.useShortTimeouts ? delayMs / 1000 : delayMs);
window.setTimeout = (callback, delayMs) => originalSetTimeout(callback, delayMs / 4);
"""


class BlockingProxy:
    """ASGI wrapper that delays each request while its path is in `blocked_routes`."""

    def __init__(self):
        self.app = None
        self.blocked_routes = set()
        self.request_blocked = threading.Event()

    async def __call__(self, scope, receive, send):
        while scope["path"] in self.blocked_routes:
            self.request_blocked.set()
            await asyncio.sleep(0.1)
        await self.app(scope, receive, send)


class PredictionPage:
    def __init__(self, driver):
        self.driver = driver
        self.execute_script = driver.execute_script

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def wait_until(self, script, *arguments):
        try:
            ui.WebDriverWait(self.driver, TIMEOUT_SECONDS, 0.15).until(
                lambda _: self.execute_script(f"return {script}", *arguments)
            )
        except ui.TimeoutException:
            pytest.fail(f"{script} {arguments}\n{self['body'].text}")

    def wait_for_text(self, selector, text):
        self.wait_until(
            "[...document.querySelectorAll(arguments[0])].some("
            "(element) => element.checkVisibility() && element.textContent.includes(arguments[1]))",
            selector,
            text,
        )

    def wait_for_heatmap(self, label):
        """Wait for the last response for an image. Its legend moves the controls, so a click could miss."""
        self.wait_until(
            "legend.checkVisibility() && legend.textContent.includes(`to “${arguments[0]}”`)"
            " && legend.textContent.includes('Select a class')",
            label,
        )

    def wait_for_prediction(self, label):
        self.wait_for_heatmap(label)
        assert self["#label"].text == label

    def wait_until_hidden(self, selector):
        self.wait_until("!document.querySelector(arguments[0])?.checkVisibility()", selector)

    def get_values(self, selector):
        return self.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map((element) => element.value)", selector
        )

    def get_bounds(self, selector):
        return self.execute_script("return arguments[0].getBoundingClientRect().toJSON()", self[selector])

    def get_focused_id(self):
        return self.execute_script("return document.activeElement.id")

    def select_files(self, *paths):
        self["#file"].send_keys("\n".join(map(str, paths)))

    def save_feedback(self, label=None, new_class=None):
        if label is not None:
            ui.Select(self["#class"]).select_by_value(label)
        if new_class:
            self["#new-class"].send_keys(new_class)
        self["#save"].click()


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = BlockingProxy()
        proxy.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            proxy, log_level="error", ws="none", lifespan="off", timeout_graceful_shutdown=1
        )
        uvicorn_server = uvicorn.Server(config)
        (thread := threading.Thread(target=uvicorn_server.run, args=([listener],))).start()
        yield proxy
        uvicorn_server.should_exit = True
        thread.join()


@pytest.fixture
def open_prediction_page(browser, server, tmp_path):
    """Yield a function that serves a model and opens its page in a 360-pixel-wide viewport."""
    page = PredictionPage(browser)

    def serve_model(model):
        server.app = create_app(model, feedback=tmp_path / "feedback")
        open_page(browser, server.base_url, 360, 740)
        page.wait_for_text("#model-info", "The model has")
        page.execute_script(INSTRUMENTATION_SCRIPT)
        return page

    yield serve_model
    server.blocked_routes.clear()
    assert page.execute_script("return pageErrors") == []
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    resource_urls = page.execute_script(
        "return performance.getEntriesByType('resource').map((entry) => entry.name)"
    )
    assert all(url.startswith((server.base_url, "data:")) for url in resource_urls)
    browser.get("about:blank")


@pytest.fixture(scope="module")
def upload_paths(make_photos, tmp_path_factory):
    directory = make_photos(tmp_path_factory.mktemp("uploads"), count_per_class=1, seed=5)
    return directory / "red" / "0.png", directory / "green" / "0.png"


@pytest.fixture(scope="module")
def update_run():
    """Return `visionkit.update`, memoized by feedback content so that both browsers reuse one result."""
    run_cache = {}

    def update_with_cache(run, feedback_directory):
        cache_key = frozenset(
            (path.relative_to(feedback_directory), path.read_bytes())
            for path in feedback_directory.rglob("[!.]*.*")
            if path.is_file()
        )
        if cache_key not in run_cache:
            run_cache[cache_key] = visionkit.update(
                run, feedback_directory, feedback_directory.with_name("updated")
            )
        return run_cache[cache_key]

    return update_with_cache


def test_update_trains_on_multiclass_page_feedback(
    open_prediction_page, predictor, trained_run, upload_paths, update_run, tmp_path
):
    page = open_prediction_page(predictor)
    page.select_files(*upload_paths)
    page.wait_for_prediction("red")
    assert "contribute most to “red”" in page["#legend"].text
    red_heatmap_url = page["#preview"].get_attribute("src")
    page["#probabilities button[value=blue]"].click()
    page.wait_for_heatmap("blue")
    assert page["#preview"].get_attribute("src") != red_heatmap_url
    page.save_feedback("green")
    page.wait_for_text("#save-status.succeeded", "Saved as “green”")
    ui.Select(page["#class"]).select_by_value("blue")
    page.wait_until_hidden("#save-status.succeeded")
    page.save_feedback()
    page.wait_for_text("#save-status.succeeded", "Saved as “blue”")
    page["#next"].click()
    page.wait_for_prediction("green")
    page.save_feedback("", HTML_INJECTION_LABEL)
    page.wait_for_text("#save-status", f"“{HTML_INJECTION_LABEL}”, a new class")

    page = open_prediction_page(predictor)
    page.select_files(upload_paths[1])
    page.wait_for_text("#label", "green")
    assert page.get_values("#class option") == ["blue", "green", "red", HTML_INJECTION_LABEL, ""]

    updated_run = update_run(trained_run, tmp_path / "feedback")
    predictions = visionkit.load(updated_run).predict(upload_paths)
    assert [prediction.label for prediction in predictions] == ["blue", HTML_INJECTION_LABEL]
    assert updated_run.metrics["update"]["old_test"]["after"]["accuracy"] >= 8 / 9


def test_update_trains_on_multilabel_page_feedback(
    open_prediction_page, multilabel_predictor, multilabel_run, update_run, tmp_path
):
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for seed, (path, channel_offsets) in enumerate(zip(paths, ([110, 0, 110], [0, 110, 0]), strict=True)):
        pixels = np.random.default_rng(seed + 9).integers(0, 130, (8, 8, 3)) + channel_offsets
        Image.fromarray(pixels.astype(np.uint8)).resize((16, 16), Image.Resampling.BICUBIC).save(path)
    page = open_prediction_page(multilabel_predictor)
    page.select_files(*paths)
    page.wait_for_text("#legend", "Select a class")
    assert sorted(page.get_values(".checkbox :checked")) == ["blue", "red"]
    marker_positions = page.execute_script(
        "return [...document.querySelectorAll('.bar u')].map((marker) => parseFloat(marker.style.left))"
    )
    thresholds = dict(
        zip(multilabel_predictor.classes, multilabel_predictor.card.task.thresholds, strict=True)
    )
    assert marker_positions == pytest.approx(
        [100 * thresholds[name] for name in page.get_values(".checkbox input")], abs=0.01
    )
    page["#probabilities button[value=green]"].click()
    page.wait_for_heatmap("green")
    page.save_feedback(new_class="deep purple")
    page.wait_for_text("#save-status.succeeded", "New to the model: “deep purple”")
    page["#next"].click()
    page.wait_for_prediction("green")
    page[".checkbox input[value=green]"].click()
    page.save_feedback()
    page.wait_for_text("#save-status.succeeded", "Saved with no label")
    rows = read_csv(tmp_path / "feedback" / "labels.csv")
    assert [row["labels"] for row in rows] == ["blue|deep purple|red", ""]

    updated_run = update_run(multilabel_run, tmp_path / "feedback")
    first_prediction, second_prediction = visionkit.load(updated_run).predict(paths)
    assert (first_prediction.labels, second_prediction.labels) == (["blue", "red", "deep purple"], [])


@chromium_only
def test_long_label_list_keeps_preview_visible_and_saves_hidden_labels_as_unknown(
    open_prediction_page, multilabel_predictor, override_model_card, upload_paths
):
    model = override_model_card(
        multilabel_predictor,
        classes=[f"label {index}" for index in range(36)],
        task=type(multilabel_predictor.card.task)(),
    )

    def compute_tiled_logits(batch):
        outputs = multilabel_predictor.backend(batch)
        return outputs._replace(logits=np.tile(outputs.logits, 12))

    compute_tiled_logits.batch_size = 1
    compute_tiled_logits.compute_heatmaps = lambda pixels, classes: np.zeros(pixels.shape[:3])
    model.backend = compute_tiled_logits
    page = open_prediction_page(model)
    page.select_files(upload_paths[0])
    page.wait_for_text("#legend", "the heatmap is empty")
    page.save_feedback()
    page.wait_for_text("#save-status.succeeded", "6 hidden labels are saved as unknown")
    page.execute_script("scrollTo(0, 900)")
    assert 0 <= page.execute_script("return preview.getBoundingClientRect().top") < 20


@chromium_only
def test_page_explains_suppressed_label(
    open_prediction_page, multilabel_predictor, override_model_card, upload_paths
):
    task = type(multilabel_predictor.card.task)(
        thresholds=[0.0, 0.0, 1.0], exclusive_pairs=[[0, 1]], scales=[0.0] * 3, shifts=[1.0, 0.0, 0.0]
    )
    page = open_prediction_page(override_model_card(multilabel_predictor, task=task))
    page.select_files(upload_paths[0])
    page.wait_for_text("#decision-rule", "“blue” excludes “green”.")
    assert page.get_values(".checkbox :checked") == ["blue"]


@chromium_only
def test_page_explains_threshold_and_low_confidence(
    open_prediction_page, predictor, override_model_card, upload_paths
):
    operating_point = OperatingThreshold(["blue"], 0.0, sensitivity=0.95)
    page = open_prediction_page(
        override_model_card(
            predictor, operating_point=operating_point, review=ReviewPolicy(0.99, 0.9), detector=None
        )
    )
    page.select_files(upload_paths[0])
    page.wait_for_text("#label", "blue")
    page.wait_for_text("#decision-rule", "not the most probable class. The model predicts “blue”")
    page.wait_for_text("#decision-rule", "threshold of <0.1%")
    page.wait_for_text("#decision-rule", "sensitivity of 95%")
    page.wait_for_text("#review", "too low for the target accuracy of 99%")


@chromium_only
def test_page_recovers_from_save_failure_timeout_and_model_change(
    open_prediction_page, server, predictor, override_model_card, upload_paths, tmp_path
):
    page = open_prediction_page(predictor)
    class_directory = tmp_path / "feedback" / "red"
    page.select_files(*upload_paths)
    page.wait_for_prediction("red")
    class_directory.touch()  # a regular file at this path makes the save fail
    server.blocked_routes.add("/feedback")
    page.save_feedback()
    page["#next"].click()
    page.wait_for_prediction("green")
    server.blocked_routes.clear()
    page.wait_for_text("#failed-saves", "0.png was not saved with “red”")
    assert not page.execute_script("return dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    class_directory.unlink()
    page["#failed-saves .retry"].click()
    page.wait_until("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    assert [path.read_bytes() for path in class_directory.iterdir()] == [upload_paths[0].read_bytes()]

    server.blocked_routes.add("/model")
    page.execute_script("window.useShortTimeouts = true")
    page["#previous"].click()
    page.wait_for_text("#error", "did not respond within 10 seconds")
    page.wait_for_text("#offline", "did not respond")
    page.execute_script("window.useShortTimeouts = false")
    server.blocked_routes.clear()
    page.wait_for_prediction("red")
    page.wait_until_hidden("#offline")
    page.wait_until_hidden("#error")

    server.app = create_app(
        override_model_card(predictor, classes=["bleu", "vert", "rouge"]), feedback=tmp_path / "other"
    )
    page.wait_for_text("#label", "rouge")
    assert page.get_values("#class option") == ["bleu", "vert", "rouge", ""]


def test_navigation_preserves_button_position_and_focus(
    open_prediction_page, server, predictor, override_model_card, upload_paths
):
    page = open_prediction_page(override_model_card(predictor, review=ReviewPolicy(0.99, 2.0)))
    page.select_files(*upload_paths)
    page.wait_for_prediction("red")
    page.wait_for_text("[role=status] #review", "Needs review")
    target_sizes = page.execute_script(
        "return [...document.querySelectorAll('button, select, label')]"
        ".filter((element) => element.checkVisibility())"
        ".map((element) => Math.min(element.offsetWidth, element.offsetHeight))"
    )
    assert min(target_sizes) >= 44
    page.execute_script("scrollTo(0, 1000)")
    expected_bounds = pytest.approx(page.get_bounds("#next"), abs=1)
    server.blocked_routes.add("/predict")
    page["#next"].click()
    page.wait_for_text("#loading", "Predicting")
    assert page.get_bounds("#next") == expected_bounds
    server.blocked_routes.clear()
    page.wait_for_prediction("green")
    assert page.get_bounds("#next") == expected_bounds
    assert page.get_focused_id() == "next"

    ui.Select(page["#class"]).select_by_value("")
    page["#new-class"].send_keys("pink", Keys.ENTER)
    page.wait_for_text("#save-status", "Saved as “pink”")
    assert page.get_focused_id() == "save"
    page["#save"].send_keys(Keys.ARROW_LEFT)
    page.wait_for_text("#label", "red")
    assert page.get_focused_id() == "save"


def test_status_messages_follow_duplicates_and_connection_state(
    open_prediction_page, server, predictor, upload_paths, tmp_path
):
    page = open_prediction_page(predictor)
    page.select_files(upload_paths[0], upload_paths[0].copy(tmp_path / "copy.png"))
    page.wait_for_prediction("red")
    page.save_feedback("green")
    page.wait_for_text("#save-status", "Saved as “green”")
    page["#next"].click()
    page.wait_for_prediction("red")
    page.wait_for_text("#save-status", "Saved as “green”")
    page.save_feedback("blue")
    page.wait_for_text("#save-status", "Saved as “blue”")
    page["#previous"].click()
    page.wait_for_prediction("red")
    page.wait_for_text("#save-status", "Saved as “blue”")

    ui.Select(page["#class"]).select_by_value("red")
    server.request_blocked.clear()
    server.blocked_routes.update(["/model", "/explain"])
    # Polls are sequential: once one is blocked, no earlier response can reset the connection error.
    assert server.request_blocked.wait(TIMEOUT_SECONDS)
    page.execute_script("window.useShortTimeouts = true")
    page["#probabilities button[value=green]"].click()
    page.wait_for_text("#legend", "“green” failed to load")
    assert page.get_values("[aria-pressed=true]") == ["red"]
    page.execute_script("feedback.requestSubmit()")
    page.wait_for_text("#save-status", "Not saved: the server did not respond")
    for scroll_offset in (0, 1000):
        page.execute_script("scrollTo(0, arguments[0])", scroll_offset)
        bounds = page.get_bounds("#offline")
        assert 0 <= bounds["top"] < bounds["bottom"] <= 741
    page.execute_script("window.useShortTimeouts = false")
    server.blocked_routes.clear()
    page.wait_for_text("#save-status", "Not saved: the connection was lost. It is restored")
    page.wait_until_hidden("#offline")
    assert [path.parent.name for path in (tmp_path / "feedback").glob("*/*.png")] == ["blue"]


@chromium_only
def test_page_loads_dropped_directory_and_reports_file_errors(
    open_prediction_page, predictor, upload_paths, tmp_path
):
    page = open_prediction_page(predictor)
    deleted_path = tmp_path / "deleted.png"
    page.execute_script(
        """const createEntry = (name, bytes) =>
            ({ name, file: (callback) => callback(new File([new Uint8Array(bytes)], name)) });
        const batches = [
            [createEntry("b.txt", [65]), createEntry(".hidden", [])],
            [createEntry("<b>a.png", arguments[0])],
            [],
        ];
        const reader = { readEntries: (callback) => callback(batches.shift()) };
        const directory = { isDirectory: true, createReader: () => reader };
        const items = [{ kind: "file", webkitGetAsEntry: () => directory, getAsFile: () => null }];
        document.dispatchEvent(Object.assign(new Event("drop"), { dataTransfer: { items } }));""",
        list(upload_paths[1].read_bytes()),
    )
    page.wait_for_text("#label", "green")
    assert (page["#file-name"].text, page["#position"].text) == ("<b>a.png", "1 of 2")
    page["#next"].click()
    page.wait_for_text("#error", "not an image")
    page.wait_until_hidden("#prediction")
    deleted_path.write_bytes(upload_paths[0].read_bytes())
    page.select_files(upload_paths[0], deleted_path)
    page.wait_for_text("#label", "red")
    deleted_path.unlink()
    page["#next"].click()
    page.wait_for_text("#error", "moved or changed")
    page.wait_until_hidden("#offline")


@chromium_only
def test_page_shows_multi_frame_review_reason(open_prediction_page, predictor, upload_paths, tmp_path):
    with Image.open(upload_paths[0]) as image:
        image.save(tmp_path / "stack.tif", save_all=True, append_images=[image.rotate(90)])
    page = open_prediction_page(predictor)
    page.select_files(tmp_path / "stack.tif")
    page.wait_for_text("#review", "several frames")
