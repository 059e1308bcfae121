"""evaluation.html."""

import json
import re
from random import Random

import pytest

from nas.evaluation.evaluate import evaluate
from nas.messages import Message
from nas.report.evaluation_summary import summarize_evaluation
from nas.report.pages import render_evaluation_page
from nas.scoring.evaluation_results import EvaluationReport
from nas.scoring.records import Comparison, Interval, Track
from tests.helpers.browser import get_min_printed_font_pt, get_text, read_requested_urls, send_touch, set_screen_size
from tests.helpers.evaluation_models import HTML_INJECTION_NAME
from tests.helpers.page_session import perform_random_actions

A4_WIDTH_PX = 703  # inside the page margins
PRIVATE_NAMES = r"secret\d|manifest\.csv|\.png"


@pytest.fixture
def open_page(browser, compared):
    def open_at_width(width_px, media="screen"):
        set_screen_size(browser, width_px, 700, is_mobile=width_px < 500)
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
        # Reading the logs discards the entries of earlier tests.
        browser.get_log("browser")
        read_requested_urls(browser)
        browser.get((compared[1] / "evaluation.html").as_uri())

    yield open_at_width
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})


def count_overflowing_elements(browser, selector):
    script = """return [...document.querySelectorAll(arguments[0])]
        .filter((element) => element.getBoundingClientRect().right > document.documentElement.clientWidth + 1).length"""
    return browser.execute_script(script, selector)


def test_default_page_has_no_frames_or_names(exported, manifest, tmp_path):
    evaluate([exported[0]], [manifest], out=tmp_path)
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert "contains no frames" in page
    assert not re.search(f"data:image|patient frames|{PRIVATE_NAMES}", page)
    assert all(pseudonym in page for pseudonym in json.loads((tmp_path / "private" / "pseudonyms.json").read_text()))


def test_gallery_page_has_frames_but_no_names(compared):
    page = (compared[1] / "evaluation.html").read_text(encoding="utf-8")
    assert "data:image" in page
    assert "patient frames" in page
    assert not re.search(f"contains no frames|{PRIVATE_NAMES}", page)


def test_names_option_shows_study_names(exported, manifest, tmp_path):
    evaluate([exported[0]], [manifest], out=tmp_path, names=True)
    assert re.search(r"secret\d", (tmp_path / "evaluation.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("names", [False, True])
def test_private_details_appear_only_with_names(compared, tmp_path, names):
    report: EvaluationReport = compared[0]
    locations = ("report", "exclusion", "model", "evaluation")
    warnings = {key: (Message("any_code", f"Public {key} text.", f"surname {key}"),) for key in locations}
    evaluation = report.models[0].evaluation.model_copy(update={"warnings": warnings["evaluation"]})
    model_changes = {"warnings": warnings["model"], "evaluation": evaluation, "curves": {}, "robustness": ()}
    models = [report.models[0].model_copy(update=model_changes)]
    changes = {"warnings": warnings["report"], "exclusions": warnings["exclusion"], "models": models}
    page = render_evaluation_page(report.model_copy(update=changes), tmp_path, names=names)
    for location in locations:
        assert f"Public {location} text" in page
        assert (f"surname {location}" in page) == names


def test_page_opens_with_summary(browser, open_page):
    open_page(1200)
    assert HTML_INJECTION_NAME in get_text(browser, ".summary")
    assert not re.search(r"[-−]0\.000\b|\bnan\b|\bNone\b", get_text(browser, "body"))


def test_gallery_images_load(browser, open_page, compared):
    open_page(1200)
    assert browser.execute_script("return [...document.images].every((image) => image.naturalWidth === 192)")
    assert [len(model.misclassifications[0].images) for model in compared[0].models] == [2, 1]


def test_page_makes_no_requests_and_logs_no_errors(browser, open_page):
    open_page(1200)
    assert [url for url in read_requested_urls(browser) if url.startswith(("http", "ws"))] == []
    assert browser.get_log("browser") == []


def test_page_fits_a4(browser, open_page):
    open_page(A4_WIDTH_PX, "print")
    assert count_overflowing_elements(browser, "td, th, svg, img, p") == 0


def test_page_fits_phone(browser, open_page):
    open_page(360)
    assert count_overflowing_elements(browser, "svg, img, p, .scroll") == 0


def test_swipe_on_chart_scrolls_page(browser, open_page):
    open_page(360)
    initial_scroll = browser.execute_script("document.querySelector('svg').scrollIntoView(); return scrollY")
    send_touch(browser, (180, 220), (180, 180), (180, 120), (180, 70))
    assert browser.execute_async_script("setTimeout(() => arguments[0](scrollY), 300)") > initial_scroll + 50


@pytest.mark.slow
def test_page_stays_consistent_under_random_use(browser, open_page):
    open_page(1200)
    perform_random_actions(browser, Random(0), 30)
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_printed_text_is_at_least_8_pt(browser, open_page):
    open_page(1200)
    assert get_min_printed_font_pt(browser) >= 8


@pytest.mark.slow
def test_timelines_have_no_empty_rows(browser, compared, tmp_path):
    report: EvaluationReport = compared[0]
    evaluation = report.models[0].evaluation
    timeline = evaluation.timelines[0]
    timeline = timeline.model_copy(update={"anomaly": Track(values=[0], lengths=[timeline.frames])})
    evaluation = evaluation.model_copy(update={"timelines": (timeline,)})
    models = [report.models[0].model_copy(update={"evaluation": evaluation, "curves": {}, "robustness": ()})]
    path = tmp_path / "evaluation.html"
    page = render_evaluation_page(report.model_copy(update={"models": models}), tmp_path, names=False)
    path.write_text(page, encoding="utf-8")
    browser.get(path.as_uri())
    assert browser.execute_script("return document.querySelectorAll('.track:empty').length") == 0
    assert "no labelled lesion" in get_text(browser, ".timeline figcaption")


def create_pair(report: EvaluationReport, *, has_few_studies: bool, auroc_lead: float) -> EvaluationReport:
    """Return `report` with two copies of its best model, of which the first leads significantly, by 0.2."""
    best = report.ranked[0]
    lead = Comparison(difference=0.2, interval=Interval(low=0.1, high=0.3), few_studies=has_few_studies)
    differences = dict.fromkeys(("second", *(baseline.name for baseline in report.baselines)), lead)
    evaluation = best.evaluation.model_copy(update={"few_studies": has_few_studies})
    first = best.model_copy(update={"name": "first", "differences": differences, "evaluation": evaluation})
    tasks = {name: task.model_copy(update={"auroc": task.auroc - auroc_lead}) for name, task in best.tasks.items()}
    second = first.model_copy(update={"name": "second", "score": best.score - 0.2, "tasks": tasks})
    return report.model_copy(update={"models": [first, second]})


def get_result_codes(report: EvaluationReport) -> list[str]:
    return [item.code for item in summarize_evaluation(report)["Result"]]


@pytest.mark.parametrize(("has_few_studies", "expected"), [(False, "best_model"), (True, "too_few_to_rank")])
def test_winner_is_named_only_on_enough_studies(compared, has_few_studies, expected):
    assert get_result_codes(create_pair(compared[0], has_few_studies=has_few_studies, auroc_lead=0.2))[0] == expected


@pytest.mark.parametrize("auroc_lead", [0, 0.2])
def test_lead_from_thresholds_is_reported(compared, auroc_lead):
    codes = get_result_codes(create_pair(compared[0], has_few_studies=False, auroc_lead=auroc_lead))
    assert ("lead_from_thresholds" in codes) == (auroc_lead == 0)


def test_lead_is_not_attributed_to_thresholds_if_auroc_error_is_halved(compared):
    report = create_pair(compared[0], has_few_studies=False, auroc_lead=0)
    models = []
    for model, score, auroc in zip(report.models, (0.97, 0.94), (0.996, 0.992), strict=True):
        tasks = {name: task.model_copy(update={"auroc": auroc}) for name, task in model.tasks.items()}
        models.append(model.model_copy(update={"score": score, "tasks": tasks}))
    assert "lead_from_thresholds" not in get_result_codes(report.model_copy(update={"models": models}))


def test_untested_classes_are_named_in_result(compared):
    report: EvaluationReport = compared[0]
    evaluation = report.models[0].evaluation
    tasks = {name: task.model_copy(update={"absent": ("ulcer",)}) for name, task in evaluation.tasks.items()}
    models = [report.models[0].model_copy(update={"evaluation": evaluation.model_copy(update={"tasks": tasks})})]
    items = summarize_evaluation(report.model_copy(update={"models": models}))["Result"]
    assert any(item.code == "classes_untested" and "ulcer" in item.text for item in items)
