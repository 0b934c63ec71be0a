"""Selenium drivers for the system's Chromium and Firefox, with DNS resolution disabled.

A test that uses the `browser` fixture runs in both browsers, and is skipped for one that is not installed.
"""

import functools
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager

import pytest

BROWSER_NAMES = ("chromium", "firefox")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,  # 127.0.0.1 requires no DNS lookup
    "network.trr.mode": 5,  # disables DNS over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


def find_executable(*names):
    """Return the path of the first installed executable in `names`, or skip the test.

    Selenium downloads a program unless it receives its path. `.ci/run` installs all of them.
    """
    search_path = os.pathsep.join([os.environ["PATH"], os.path.join(sys.prefix, "geckodriver", "bin")])
    paths = (shutil.which(name, path=search_path) for name in names)
    return next(filter(None, paths), None) or pytest.skip(f"{names[0]} is not installed")


@contextmanager
def launch_browser(name, *, dark=False):
    webdriver = pytest.importorskip("selenium.webdriver")
    if name == "chromium":
        driver_class = webdriver.Chrome
        options = webdriver.ChromeOptions()
        options.binary_location = find_executable("chromium")
        service = webdriver.ChromeService(find_executable("chromedriver"))
        theme_flag = f"--blink-settings=preferredColorScheme={int(not dark)}"
        for flag in (*CHROMIUM_FLAGS, "--headless", "--no-sandbox", "--hide-scrollbars", theme_flag):
            options.add_argument(flag)
    else:
        driver_class = webdriver.Firefox
        options = webdriver.FirefoxOptions()
        options.binary_location = find_executable("firefox-esr", "firefox")
        service = webdriver.FirefoxService(find_executable("geckodriver"))
        options.add_argument("-headless")
        theme_preference = {"layout.css.prefers-color-scheme.content-override": int(not dark)}
        for key, value in (FIREFOX_PREFERENCES | theme_preference).items():
            options.set_preference(key, value)
    options.enable_bidi = True
    with driver_class(options=options, service=service) as driver:
        yield driver


def open_page(driver, url, width=1280, height=800):
    """Open `url`. Resize the viewport, because the minimum window width exceeds that of a phone."""
    driver.browsing_context.set_viewport(
        context=driver.current_window_handle, viewport={"width": width, "height": height}
    )
    driver.get(url)


@pytest.fixture(scope="session")
def get_driver():
    """Return a function that launches each browser only once, because Firefox takes over 10 seconds."""
    with ExitStack() as stack:
        yield functools.cache(lambda name, dark: stack.enter_context(launch_browser(name, dark=dark)))


@pytest.fixture(scope="module", params=BROWSER_NAMES)
def browser(request, get_driver):
    """A Selenium WebDriver, which prefers the dark color scheme if the test module sets `DARK`."""
    driver = get_driver(request.param, getattr(request.module, "DARK", False))
    yield driver
    driver.get("about:blank")
