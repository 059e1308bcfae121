"""Random use of a page without reloading it, and the properties that must hold after every action."""

import re
import shlex

from tests.helpers.browser import (
    PHONE_WIDTH_PX,
    click_element,
    scroll_to_centre,
    send_mouse_events,
    set_screen_size,
)

SCREEN_SIZES_PX = ((PHONE_WIDTH_PX, 844), (820, 1100), (1280, 720), (1920, 1080))
STATE_SCRIPT = """const done = arguments[0];
    const queryVisible = (query) => [...document.querySelectorAll(query)].filter((item) => item.checkVisibility());
    requestAnimationFrame(() => requestAnimationFrame(() => done({
        key: document.querySelector("select[name=network]")?.value,
        sections: queryVisible("#selection > section").map((section) => section.id),
        commands: queryVisible(".command code").map((code) => code.textContent),
        tickCounts: queryVisible("#pareto .xaxislayer-above, #pareto .yaxislayer-above")
            .map((axis) => new Set([...axis.querySelectorAll("text")].map((tick) => tick.textContent)).size),
        nestedCharts: document.querySelectorAll(".js-plotly-plot .js-plotly-plot").length,
        overflowPx: document.documentElement.scrollWidth - document.documentElement.clientWidth,
        text: document.body.innerText,
    })));"""


def find_visible_elements(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].filter((element) => element.checkVisibility())"
    return browser.execute_script(script, selector)


def click_random_element(browser, rng, selector):
    if elements := find_visible_elements(browser, selector):
        click_element(browser, rng.choice(elements))


def select_random_option(browser, rng):
    if selects := find_visible_elements(browser, "select"):
        rng.choice(rng.choice(selects).find_elements("css selector", "option:enabled")).click()


def click_marker(browser, rng):
    click_random_element(browser, rng, "#pareto .scatterlayer .point")


def click_control(browser, rng):
    click_random_element(browser, rng, "[data-key], #reset-zoom, .show-details")


def toggle_details(browser, rng):
    click_random_element(browser, rng, "summary")


def drag_across_chart(browser, rng):
    if charts := find_visible_elements(browser, ".chart, .timelines svg"):
        x, y = scroll_to_centre(browser, rng.choice(charts))
        offset_px = rng.randint(20, 120)
        start, end = (x - offset_px, y - 50), (x + offset_px, y + 50)
        send_mouse_events(browser, ("Moved", start), ("Pressed", start), ("Moved", (x, y)), ("Moved", end))
        send_mouse_events(browser, ("Released", end))


def resize_screen(browser, rng):
    set_screen_size(browser, *rng.choice(SCREEN_SIZES_PX))


def preview_print(browser, _rng):
    browser.execute_script("for (const name of ['beforeprint', 'afterprint']) dispatchEvent(new Event(name))")


ACTION_WEIGHTS = {
    select_random_option: 5,
    click_marker: 3,
    click_control: 3,
    toggle_details: 2,
    drag_across_chart: 2,
    resize_screen: 2,
    preview_print: 1,
}


def check_page_state(browser):
    state = browser.execute_async_script(STATE_SCRIPT)
    assert state["nestedCharts"] == 0
    assert state["overflowPx"] <= 0
    assert all(count >= 2 for count in state["tickCounts"]), state["tickCounts"]
    assert not re.findall(r"\b(?:NaN|nan|undefined|null|Infinity)\b|\[object", state["text"])
    if key := state["key"]:
        assert state["sections"] in ([f"network-{key}"], ["trial"])
        commands = [shlex.split(command) for command in state["commands"]]
        picks = {command[command.index("--pick") + 1] for command in commands if command[1] == "export"}
        assert picks <= {key.partition("-")[2]}


def perform_random_actions(browser, rng, action_count):
    """Perform `action_count` actions that `rng` draws on the open page, and check its state after each."""
    try:
        for action in rng.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()), k=action_count):
            action(browser, rng)
            check_page_state(browser)
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
