"""report.html in a browser."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from nas.messages import Message
from nas.report.formatting import PICK_DEFINITIONS, sanitize_text
from nas.report.pages import render_run_page
from nas.report.plot_data import build_plot_data
from nas.report.runs import load_runs
from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.log import Trial
from nas.run.pareto import pick_candidate
from nas.run.records import Front
from tests.helpers.browser import (
    PHONE_WIDTH_PX,
    click_element,
    emulate_phone,
    emulate_screen,
    find_cut_cells,
    find_element,
    get_min_printed_font_pt,
    get_text,
    print_to_text,
    read_requested_urls,
    scroll_to_centre,
    send_mouse_events,
    send_touch,
    wait_until,
)
from tests.helpers.page_session import perform_random_actions
from tests.helpers.report_runs import INJECTION_NAME, add_rivals, cut_short

pytestmark = pytest.mark.slow

SELECTED = "#selection > section:not([hidden])"


@pytest.fixture
def open_page(browser):
    """A function that opens a run's page. The teardown checks that it logged no error and contacted no host."""
    browser.get("about:blank")
    read_requested_urls(browser)
    yield lambda directory, fragment="": browser.get((directory / "report.html").as_uri() + fragment)
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    urls = read_requested_urls(browser)
    assert urls
    assert [url for url in urls if url.startswith(("http", "ws"))] == []


@pytest.fixture
def phone_page(browser, open_page, finished_run):
    with emulate_phone(browser):
        open_page(finished_run)
        yield


@pytest.fixture(scope="module")
def overlay(finished_run, float_only_run, tmp_path_factory) -> Path:
    """The page of a run with rivals, a run whose trials coincide with that front, and a float-only run."""
    run, float_run = load_runs([finished_run, float_only_run])
    coincident_trials = [
        Trial(
            number=index,
            id=f"t9{index}",
            choices={},
            architecture=point.architecture,
            cost=point.cost,
            score=point.validation.score,
            tasks=run.trials[0].tasks,
            cost_value=point.cost.latency_ms,
        )
        for index, point in enumerate(run.front.front)
    ]
    front = add_rivals(run.front).model_copy(update={"front": run.front.front[1:]})
    runs = [
        replace(run, front=front, space=None),
        replace(run, name="coincident", front=None, space=None, trials=coincident_trials),
        float_run,
    ]
    return write_page(runs, tmp_path_factory.mktemp("overlay"))


@pytest.fixture(scope="module")
def cut_short_page(finished_run, tmp_path_factory) -> Path:
    """The page of a search on data without ids, whose best network completed none of its steps."""
    [run] = load_runs([finished_run])
    front = cut_short(run.front, 0)
    front = front.model_copy(update={"warnings": (*front.warnings, Message("pseudo_studies", "There are no ids."))})
    return write_page([replace(run, front=front, metadata=front, space=None)], tmp_path_factory.mktemp("cut_short"))


def write_page(runs, directory: Path) -> Path:
    page = render_run_page(runs, build_plot_data(runs, axis="latency_ms"), png=b"")
    (directory / "report.html").write_text(page, encoding="utf-8")
    return directory


def find_markers(browser, kind):
    """Return the marker elements of one point `kind` in the plot, by key."""
    script = """const chart = document.getElementById("pareto");
        const traceIndex = chart.data.findIndex((trace) => trace.name === arguments[0]);
        const markers = chart.querySelectorAll(".scatterlayer .trace")[traceIndex].querySelectorAll(".point");
        return [...markers].map((marker, index) => [chart.data[traceIndex].customdata[index].key, marker]);"""
    return dict(browser.execute_script(script, kind))


def get_selected_key(browser):
    return find_element(browser, SELECTED).get_attribute("id").removeprefix("network-")


def get_x_range(browser):
    return browser.execute_script("return [...document.getElementById('pareto').layout.xaxis.range]")


def select_option(browser, name, value):
    find_element(browser, f"select[name={name}] option[value='{value}']").click()


def get_visible_commands(browser):
    script = """return [...document.querySelectorAll(".command code")]
        .filter((code) => code.offsetParent).map((code) => code.textContent)"""
    return [shlex.split(command) for command in browser.execute_script(script)]


def drag_to_zoom(browser, half_width_px):
    """Zoom in on the centre of the plot, and return the position at which the drag ended."""
    previous_range = get_x_range(browser)
    x, y = scroll_to_centre(browser, find_element(browser, "#pareto"))
    start, end = (x - half_width_px, y - 60), (x + half_width_px, y + 60)
    send_mouse_events(browser, ("Pressed", start), ("Moved", (x, y)), ("Moved", end), ("Released", end))
    wait_until(browser, lambda: get_x_range(browser) != previous_range)
    return end


def find_overlapping_labels(browser):
    """Return the chart texts that extend beyond their chart or overlap another text."""
    return browser.execute_script(
        """const TOLERANCE_PX = 2;
        const overlaps = (a, b) =>
            Math.min(a.right - b.left, b.right - a.left, a.bottom - b.top, b.bottom - a.top) > TOLERANCE_PX;
        const charts = [...document.querySelectorAll(".js-plotly-plot")].filter((chart) => chart.offsetParent);
        return charts.flatMap((chart) => {
            const bounds = chart.getBoundingClientRect();
            const overflows = (box) =>
                Math.max(bounds.left - box.left, box.right - bounds.right, box.bottom - bounds.bottom) > TOLERANCE_PX;
            const labels = [...chart.querySelectorAll("text")]
                .map((element) => [element.textContent, element.getBoundingClientRect()]);
            return labels.filter(([text, box]) =>
                text && (overflows(box) || labels.some(([, other]) => box !== other && overlaps(box, other))));
        }).map(([text]) => text)"""
    )


def test_clicked_point_stays_selected_after_reload(browser, open_page, finished_run, finished_front):
    open_page(finished_run)
    key = f"0-{pick_candidate(finished_front, 'cheapest').id}"
    assert get_selected_key(browser) != key
    click_element(browser, find_markers(browser, "front")[key])
    browser.refresh()
    assert get_selected_key(browser) == key


def test_selected_network_shows_its_details(browser, open_page, finished_run, finished_front):
    network = pick_candidate(finished_front, "cheapest")
    open_page(finished_run, f"#network=0-{network.id}")
    text = get_text(browser, SELECTED)
    assert f"nas export finished --pick {network.id} " in text
    assert f"{network.test.float_score:.3f}" in text
    assert f"slowest layer is {max(network.layers, key=lambda layer: layer.latency_ms).name} " in text
    assert f"peaks at {max(network.layers, key=lambda layer: layer.live_kib).name}," in text
    traces = browser.execute_script("return arguments[0].data", find_element(browser, f"{SELECTED} .layers"))
    assert sum(sum(trace["y"]) for trace in traces[:-1]) == pytest.approx(network.cost.latency_ms)


def test_studies_are_listed_worst_first(browser, open_page, finished_run, finished_front):
    open_page(finished_run)
    results = sorted(pick_candidate(finished_front).test.worst_studies, key=lambda result: result.score)
    for selector in (".studies", ".timelines"):
        names = re.findall(r"^study \d+", get_text(browser, f"{SELECTED} {selector}"), re.MULTILINE)
        assert names == [result.study for result in results]


def test_scaling_curve_is_drawn_and_selectable(browser, open_page, tmp_path):
    run = Run(shutil.copytree(Path(__file__).parents[2] / "reports" / "example", tmp_path / "example"))
    write_report([run.path])
    open_page(run.path, "#split=test")
    baselines = run.read_front().scaling_baselines
    curve = browser.execute_script(
        "const {x, y} = document.getElementById('pareto').data.find(({name}) => name === 'scaling'); return [x, y]"
    )
    expected = [[baseline.cost.latency_ms, baseline.test.score] for baseline in baselines]
    np.testing.assert_allclose(np.transpose(curve), expected, rtol=1e-3)
    key = f"0-{baselines[0].id}"
    click_element(browser, (find_markers(browser, "finalist") | find_markers(browser, "front"))[key])
    assert get_selected_key(browser) == key


def test_repeated_redraws_keep_chart_count(browser, open_page, finished_run):
    open_page(finished_run)
    size = browser.get_window_size()
    try:
        for redraw in range(10):
            axis = ("macs", "latency_ms")[redraw % 2]
            browser.set_window_size(900 + 30 * redraw, size["height"])
            browser.execute_script("dispatchEvent(new Event('resize'))")
            select_option(browser, "axis", axis)
            chart_ids = browser.execute_script(
                "return [...document.querySelectorAll('.js-plotly-plot')].map((chart) => chart.id)"
            )
            assert chart_ids == ["pareto", ""]
    finally:
        browser.set_window_size(size["width"], size["height"])


def test_url_fragment_selects_trial_without_reload(browser, open_page, finished_run, finished_front: Front):
    open_page(finished_run)
    trained_ids = {candidate.id for candidate in finished_front.candidates}
    trial_id = min({f"t{number:03d}" for number in range(16)} - trained_ids)
    browser.execute_script("window.isSameDocument = true")
    open_page(finished_run, f"#network=0-{trial_id}")
    wait_until(browser, lambda: get_selected_key(browser) == "trial")
    assert browser.execute_script("return window.isSameDocument")
    text = get_text(browser, SELECTED)
    assert all(expected in text for expected in (trial_id, "stem", "uncalibrated"))
    assert "nas export" not in text


@pytest.mark.parametrize("kind", ["front", "rival"])
def test_large_marker_takes_precedence_over_coincident_trial(browser, open_page, overlay, kind):
    open_page(overlay)
    key, marker = find_markers(browser, kind).popitem()
    click_element(browser, marker)
    assert get_selected_key(browser) == key


def test_rival_has_no_export_command(browser, open_page, overlay):
    open_page(overlay, "#network=0-rival1")
    text = get_text(browser, SELECTED)
    assert "int8.tflite" in text
    assert "nas export" not in text


def test_overlay_shows_each_summary(browser, open_page, overlay):
    open_page(overlay)
    headlines = [element.text for element in browser.find_elements("css selector", ".headline")]
    assert [headline.split()[0] for headline in headlines] == ["Recommended:", "This", "No"]
    assert "not comparable" in get_text(browser, "#runs")


def test_overlay_labels_do_not_overlap(browser, open_page, overlay):
    open_page(overlay)
    assert "Rival, float.onnx" in find_element(browser, "#pareto").get_property("textContent")
    assert find_overlapping_labels(browser) == []


def test_overlay_names_omitted_runs(browser, open_page, overlay):
    open_page(overlay)
    assert "float is not shown: it has no value for latency" in get_text(browser, "#omissions")
    select_option(browser, "axis", "macs")
    assert get_text(browser, "#omissions") == ""
    select_option(browser, "score", 1)
    assert "float is not shown: it has no score on organ" in get_text(browser, "#omissions")


def test_cost_axis_plots_its_values(browser, open_page, finished_run, finished_front: Front):
    open_page(finished_run, "#split=test")
    for key in ("energy_per_study_j", "params"):
        select_option(browser, "axis", key)
        traces, layout = browser.execute_script(
            "const {data, layout} = document.getElementById('pareto'); return [data, layout]"
        )
        trace = next(trace for trace in traces if trace["name"] == "front")
        is_energy = key == "energy_per_study_j"
        points = finished_front.front
        expected = [(getattr(point.test if is_energy else point.cost, key), point.test.score) for point in points]
        assert sorted(zip(trace["x"], trace["y"], strict=True)) == sorted(expected)
        assert ("assumed" in layout["xaxis"]["title"]["text"]) == is_energy


def test_double_click_resets_zoom_to_current_axis(browser, open_page, finished_run):
    open_page(finished_run)
    select_option(browser, "axis", "params")
    full_range = get_x_range(browser)
    end = drag_to_zoom(browser, 90)

    def try_reset():
        send_mouse_events(browser, *[("Pressed", end), ("Released", end)] * 2)
        return get_x_range(browser) == pytest.approx(full_range)

    wait_until(browser, try_reset)  # on a busy machine, a double click can register as two clicks


def test_timeline_tooltip_matches_frame_under_pointer(browser, open_page, finished_run, finished_front: Front):
    open_page(finished_run)
    test = pick_candidate(finished_front).test
    organs = finished_front.tasks[0].classes
    timeline = next(timeline for timeline in test.timelines if timeline.study == test.worst_studies[0].study)
    tracks = [
        ("truth", "label", timeline.truth),
        ("raw", "raw", timeline.raw),
        ("decoded", "decoded", timeline.decoded),
    ]
    for css_class, label, track in tracks:
        row = find_element(browser, f"{SELECTED} .track.{css_class}")
        x, y = scroll_to_centre(browser, row)
        browser.execute_async_script("requestAnimationFrame(arguments[0])")  # scrolling hides the tooltip
        for index in np.argsort(track.lengths)[-2:]:
            start = sum(track.lengths[:index])
            end = start + track.lengths[index]
            send_mouse_events(browser, ("Moved", (x + row.rect["width"] * ((end - 1.5) / timeline.frames - 0.5), y)))
            frames = f"{'' if track.exact else 'about '}frames {start + 1} to {end}"
            assert find_element(browser, "#tooltip").text == f"{label}: {organs[track.values[index]]}\n{frames}"


def test_only_last_copied_command_is_marked(browser, open_page, finished_run):
    open_page(finished_run)
    browser.execute_script("window.setTimeout = () => {}")
    first = find_element(browser, "#picker .copy")
    second = find_element(browser, f"{SELECTED} .copy")
    for button, other in ((first, second), (second, first)):
        click_element(browser, button)
        wait_until(browser, lambda button=button: button.text == "Copied")
        assert other.text == "Copy"


@pytest.mark.usefixtures("phone_page")
def test_phone_layout_fits_screen(browser):
    assert browser.execute_script("return document.documentElement.scrollWidth") == PHONE_WIDTH_PX
    assert find_overlapping_labels(browser) == []


@pytest.mark.usefixtures("phone_page")
def test_phone_tap_selects_point(browser):
    key, marker = next(iter(find_markers(browser, "front").items()))
    send_touch(browser, scroll_to_centre(browser, marker))
    wait_until(browser, lambda: get_selected_key(browser) == key)


@pytest.mark.usefixtures("phone_page")
def test_phone_swipe_scrolls_without_zooming(browser):
    full_range = get_x_range(browser)
    x, y = scroll_to_centre(browser, find_element(browser, "#pareto"))
    initial_scroll = browser.execute_script("return scrollY")
    send_touch(browser, *((x + distance / 4, y - distance) for distance in range(0, 160, 40)))
    wait_until(browser, lambda: browser.execute_script("return scrollY") > initial_scroll + 50)
    assert get_x_range(browser) == full_range


@pytest.mark.usefixtures("phone_page")
def test_phone_table_keeps_first_column_visible(browser):
    cell = find_element(browser, ".networks [data-key] th")
    initial_x = cell.rect["x"]
    script = "const box = arguments[0].closest('.scroll'); box.scrollLeft = 400; return box.scrollLeft"
    assert browser.execute_script(script, cell) > 0
    assert cell.rect["x"] == pytest.approx(initial_x, abs=1)


def test_printed_page_is_complete(browser, open_page, finished_run, finished_front: Front):
    open_page(finished_run)
    row_elements = browser.find_elements("css selector", ".networks [data-key]")
    rows = [element.get_property("innerText").split() for element in row_elements]
    last_block = find_element(browser, f"{SELECTED} .layers .xtick:last-of-type").get_property("textContent")
    text = print_to_text(browser)
    line_endings = [line.split()[-8:] for line in text.splitlines()]
    assert all(row[-8:] in line_endings for row in rows)
    for expected in (last_block, "Limit 500 ms", "Latency, ms, on", "Recommended:", PICK_DEFINITIONS["best"]):
        assert expected in " ".join(text.split())
    assert re.search(rf"{finished_front.baselines[0].label} .* better .* better\n", text)
    assert len(set(re.findall(r"(study \d+), score", text))) == 12


def test_markup_in_names_is_escaped(browser, open_page, injection_run):
    open_page(injection_run, "#range=all")
    select_option(browser, "score", 3)
    click_element(browser, find_markers(browser, "over_budget")["0-paper"])
    assert browser.execute_script("return [window.injected, document.querySelectorAll('img, a').length]") == [None, 0]
    expected = sanitize_text(INJECTION_NAME)
    assert expected in get_text(browser, "#network-0-paper")
    assert expected in find_element(browser, "#network-0-paper .timelines").get_property("textContent")
    assert shlex.split(find_element(browser, "#network-0-paper code").text)[2] == injection_run.name


@pytest.mark.parametrize(("width_px", "height_px"), [(1280, 720), (PHONE_WIDTH_PX, 844)])
def test_first_screen_has_plot_recommendation_and_caveats(browser, open_page, cut_short_page, width_px, height_px):
    with emulate_screen(browser, width_px, height_px):
        open_page(cut_short_page)
        boxes = {selector: find_element(browser, selector).rect for selector in (".headline", ".caveats", "#pareto")}
        assert max(box["y"] + box["height"] for box in boxes.values()) <= height_px
        assert get_text(browser, ".headline").startswith("Resume the search")
        assert all(expected in get_text(browser, ".caveats") for expected in ("0% of its steps", "no patient ids"))
        assert not find_element(browser, "#picker-export").is_displayed()
        assert not re.search(r"(test|validation|unseen) studies|fully trained", get_text(browser, "main"))


def test_plot_is_scaled_to_front_until_all_points_are_requested(browser, open_page, finished_run, finished_front):
    open_page(finished_run)
    reference_ms = finished_front.references[0].cost.latency_ms
    low, high = np.power(10, get_x_range(browser))
    assert all(low < point.cost.latency_ms < high for point in finished_front.front)
    assert high < min(reference_ms, 2 * finished_front.front[-1].cost.latency_ms)
    select_option(browser, "range", "all")
    assert 10 ** get_x_range(browser)[1] > reference_ms


def test_export_commands_follow_selection_without_reload(browser, open_page, overlay):
    open_page(overlay)
    run_names = {"0": "finished", "2": "float"}
    keys = [row.get_attribute("data-key") for row in browser.find_elements("css selector", ".networks [data-key]")]
    for key in [*keys, "1-t90", keys[0]]:
        select_option(browser, "network", key)
        run_index, network_id = key.split("-")
        commands = get_visible_commands(browser)
        assert bool(commands) == (run_index != "1" and not network_id.startswith("rival"))
        assert all(command[2:5] == [run_names[run_index], "--pick", network_id] for command in commands)


def test_coincident_points_can_each_be_selected(browser, open_page, overlay):
    open_page(overlay)
    key, marker = find_markers(browser, "rival").popitem()
    click_element(browser, marker)
    keys = [button.get_attribute("data-key") for button in browser.find_elements("css selector", "#coincident button")]
    assert {key, "1-t90"} <= set(keys)
    for expected_key in reversed(keys):
        find_element(browser, f"#coincident [data-key='{expected_key}']").click()
        assert find_element(browser, "select[name=network]").get_property("value") == expected_key
    click_element(browser, find_markers(browser, "rival")[key])
    assert find_element(browser, "select[name=network]").get_property("value") == keys[1]


def test_zoomed_axis_keeps_distinct_tick_labels(browser, open_page, finished_run):
    open_page(finished_run)
    full_range = get_x_range(browser)
    for _ in range(3):
        drag_to_zoom(browser, 30)
        script = "return [...document.querySelectorAll('#pareto .xtick text')].map((label) => label.textContent)"
        ticks = [float(label) for label in browser.execute_script(script)]
        low, high = np.power(10, get_x_range(browser))
        assert len(set(ticks)) == len(ticks) >= 3
        assert all(low <= tick <= high for tick in ticks)
    find_element(browser, "#reset-zoom").click()
    assert get_x_range(browser) == pytest.approx(full_range)


def test_trials_and_layer_values_are_reachable_by_keyboard(browser, open_page, finished_run):
    from selenium.webdriver import ActionChains, Keys

    def tab_to(selector):
        for _ in range(40):
            ActionChains(browser, duration=0).send_keys(Keys.TAB).perform()
            if browser.execute_script("return document.activeElement.matches(arguments[0])", selector):
                return browser.switch_to.active_element
        pytest.fail(f"Tab never reaches {selector}")

    open_page(finished_run)
    tab_to("select[name=network]").send_keys(Keys.END)
    assert get_selected_key(browser) == "trial"
    browser.switch_to.active_element.send_keys(Keys.HOME)
    tab_to(".show-details").send_keys(Keys.ENTER)
    tab_to(".layer-table summary").send_keys(Keys.ENTER)
    assert re.search(r"^stem\s+[\d.]+\s+[\d.]+%", get_text(browser, f"{SELECTED} .layer-table"), re.MULTILINE)


@pytest.mark.usefixtures("phone_page")
def test_phone_table_shows_that_it_scrolls_and_cuts_no_number(browser):
    container = find_element(browser, ".scroll:has(.networks)")
    wait_until(browser, lambda: "overflowing" in container.get_attribute("class"))
    assert "Scroll" in browser.execute_script("return getComputedStyle(arguments[0], '::before').content", container)
    for offset_px in range(0, 330, 47):
        assert find_cut_cells(browser, container, offset_px) == []


def test_timeline_axis_matches_frames(browser, open_page, finished_run):
    open_page(finished_run)
    figure = find_element(browser, f"{SELECTED} .timeline")
    frame_count = int(re.search(r"([\d,]+) frames", get_text(figure, "figcaption"))[1].replace(",", ""))
    track = find_element(figure, ".track").rect
    labels = figure.find_elements("css selector", ".frame-axis span")
    assert len(labels) >= 2
    for label in labels:
        frame = int(label.get_property("textContent").replace(",", ""))
        assert label.rect["x"] == pytest.approx(track["x"] + track["width"] * frame / frame_count, abs=1.5)


def test_printed_text_is_at_least_8_pt(browser, open_page, finished_run):
    open_page(finished_run)
    assert get_min_printed_font_pt(browser) >= 8


@pytest.mark.parametrize("page", ["finished_run", "cut_short_page", "overlay"])
def test_page_stays_consistent_under_random_use(browser, open_page, request, page):
    open_page(request.getfixturevalue(page))
    perform_random_actions(browser, Random(0), 40)
