"""Drives headless Chromium, from the programs on PATH. It downloads nothing and sends no statistics."""

import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from contextlib import contextmanager

import pytest

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1300,1000",
)
PHONE_WIDTH_PX = 390


@contextmanager
def open_chromium(profile_directory):
    """Yield a Selenium driver, or skip the test if Chromium is not installed."""
    webdriver = pytest.importorskip("selenium.webdriver")
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in (*CHROMIUM_FLAGS, f"--user-data-dir={profile_directory}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With an explicit driver path, Selenium never starts its manager, which downloads drivers and sends statistics.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser


def find_element(parent, selector):
    return parent.find_element("css selector", selector)


def get_text(parent, selector):
    """Return the rendered text of an element. Selenium's `text` property takes minutes on a chart."""
    return find_element(parent, selector).get_property("innerText")


def scroll_to_centre(browser, element):
    """Scroll `element` into view, and return the viewport coordinates of its centre."""
    return browser.execute_script(
        """arguments[0].scrollIntoView({block: "center"});
        const box = arguments[0].getBoundingClientRect();
        return [box.x + box.width / 2, box.y + box.height / 2];""",
        element,
    )


def send_mouse_events(browser, *events):
    """Send `events`, each a pair of `Moved`, `Pressed` or `Released` and viewport coordinates."""
    is_pressed = False
    for kind, (x, y) in events:
        is_pressed = kind == "Pressed" or (is_pressed and kind == "Moved")
        button = {"button": "left", "clickCount": 1} if is_pressed or kind == "Released" else {}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": f"mouse{kind}", "x": x, "y": y, **button})


def click_element(browser, element):
    """Click the centre of `element` with the mouse, so that the page's own hit testing decides the target."""
    position = scroll_to_centre(browser, element)
    send_mouse_events(browser, ("Moved", position), ("Pressed", position), ("Released", position))


def send_touch(browser, *positions):
    """Tap one position, or swipe through several `positions`."""
    for index, (x, y) in enumerate(positions):
        event = {"type": "touchMove" if index else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
    browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def wait_until(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, timeout=20, poll_frequency=0.05).until(lambda _: condition())


def set_screen_size(browser, width_px, height_px, *, is_mobile=False):
    screen = {"width": width_px, "height": height_px, "deviceScaleFactor": 1, "mobile": is_mobile}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)


@contextmanager
def emulate_screen(browser, width_px, height_px):
    """Emulate a viewport of this size, with touch input if it is as narrow as a phone's."""
    is_phone = width_px <= PHONE_WIDTH_PX
    set_screen_size(browser, width_px, height_px, is_mobile=is_phone)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def emulate_phone(browser):
    return emulate_screen(browser, PHONE_WIDTH_PX, 800)


def find_cut_cells(browser, container, offset_px):
    """Scroll the table `container` sideways to `offset_px`, and return the visible texts that an edge cuts."""
    script = """const [container, offset, done] = arguments;
        container.scrollIntoView();
        container.scrollLeft = offset;
        requestAnimationFrame(() => requestAnimationFrame(() => {
            const firstColumn = container.querySelector("tbody th").getBoundingClientRect();
            const edges = [firstColumn.right, container.getBoundingClientRect().right];
            done([...container.querySelectorAll("td:not([colspan])")].filter((cell) => {
                const range = document.createRange();
                range.selectNodeContents(cell);
                const {left, right} = range.getBoundingClientRect();
                const isVisible = getComputedStyle(cell).color !== "rgba(0, 0, 0, 0)";
                return isVisible && edges.some((edge) => left + 1 < edge && edge < right - 1);
            }).map((cell) => cell.textContent));
        }));"""
    return browser.execute_async_script(script, container, offset_px)


def read_requested_urls(browser):
    """Return the URLs that were requested since the previous call."""
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    return [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]


def print_to_pdf(browser) -> bytes:
    """Print the page on A4 paper, or skip the test if Poppler's tools, which read the result, are not installed."""
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    return b64decode(browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})["data"])


def print_to_text(browser):
    """Print the page to an A4 PDF, and return the PDF's text."""
    command = ["pdftotext", "-layout", "-", "-"]
    return subprocess.run(command, input=print_to_pdf(browser), capture_output=True, check=True).stdout.decode()


def get_min_printed_font_pt(browser) -> float:
    """Print the page to an A4 PDF, and return the size of its smallest font, after any scaling to fit the paper."""
    zoom = 3  # sizes are reported as integers, and this is the highest zoom
    command = ["pdftohtml", "-xml", "-i", "-stdout", "-zoom", str(zoom), "-", "page"]
    xml = subprocess.run(command, input=print_to_pdf(browser), capture_output=True, check=True).stdout.decode()
    sizes = [int(size) for size in re.findall(r'<fontspec id="\d+" size="(\d+)"', xml)]
    return min(size for size in sizes if size) / zoom  # rotated text has size 0
