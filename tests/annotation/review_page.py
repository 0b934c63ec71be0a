"""A Selenium driver for the review page. It controls the page's clock, so no test depends on elapsed time."""

from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from visionkit.utils.csv_files import read_csv

_IS_IDLE_SCRIPT = """return !document.querySelector('[aria-busy=true]')
    && document.querySelector('#save-status').textContent === 'All saved'"""
_ADVANCE_CLOCK_SCRIPT = """const time = performance.now() + arguments[0];
    performance.now = () => time;
    Object.defineProperty(Event.prototype, 'timeStamp', { get: () => time })"""
# Shortens the refresh and retry intervals, and disables the longer timers, which hide a notification.
_PATCH_TIMERS_SCRIPT = """const originalSetTimeout = setTimeout;
    window.setTimeout = (callback, delayMs) =>
        delayMs < 5000 ? originalSetTimeout(callback, delayMs / 4) : 0"""
_GET_ITEMS_SCRIPT = """return [...document.querySelectorAll('#grid .item')].map((item) =>
    [item.dataset.name, [...item.querySelectorAll('.prediction bdi')].map((tag) => tag.textContent)])"""


class ReviewPage:
    def __init__(self, browser, manifest_path):
        self.browser = browser
        self.manifest_path = manifest_path
        browser.execute_script(_PATCH_TIMERS_SCRIPT)

    def wait_until(self, condition):
        ignored_exceptions = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self.browser, 60, 0.05, ignored_exceptions).until(lambda _: condition())

    def wait_until_idle(self, view_time_ms=2000):
        """Wait for the saves, thumbnails and summary, then advance the page's clock by `view_time_ms`."""
        self.wait_until(lambda: self.browser.execute_script(_IS_IDLE_SCRIPT))
        self.browser.execute_script(_ADVANCE_CLOCK_SCRIPT, view_time_ms)

    def create_action_chain(self):
        return ActionChains(self.browser, duration=0)

    def press_keys(self, *keys, shifted_key=None):
        chain = self.create_action_chain().send_keys(*keys)
        if shifted_key:
            chain.key_down(Keys.SHIFT).send_keys(shifted_key).key_up(Keys.SHIFT)
        chain.perform()

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, selector):
        """Click the center of `selector` once the page is idle, because a response can move the element."""
        self.wait_until_idle(view_time_ms=0)
        script = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
        bounds = self.browser.execute_script(script, selector)
        chain = self.create_action_chain()
        pointer = chain.w3c_actions.pointer_action
        pointer.move_to_location(bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
        pointer.click()
        chain.perform()

    def double_click(self, selector):
        """Click twice. The second event is synthetic, because a driver counts clicks by elapsed time."""
        self.click(selector)
        self.browser.execute_script(
            "document.querySelector(arguments[0])"
            ".dispatchEvent(new MouseEvent('click', { bubbles: true, detail: 2 }))",
            selector,
        )

    def get_items(self):
        """Return the name and the predicted labels of each item."""
        self.wait_until_idle()
        return self.browser.execute_script(_GET_ITEMS_SCRIPT)

    def read_pool_labels(self):
        self.wait_until_idle()
        labels = {row["path"]: row.get("label", row.get("labels")) for row in read_csv(self.manifest_path)}
        return {
            path: label
            for path, label in labels.items()
            if "pool/" in path and label not in ("", "unlabelled")
        }
