import re
import shutil
import stat
from base64 import b64decode
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy.special import logit

from nas.cli.main import main
from nas.data.load import load_frames
from nas.errors import UserError
from nas.evaluation.review import (
    MAX_THUMBNAILS,
    compute_thumbnail_limit,
    encode_thumbnail,
    find_alarm_episodes,
    review_study,
    select_thumbnail_rows,
)
from nas.export.predict import predict
from nas.report.review import StudyReview, render_review_page
from nas.space.lowering import lower
from nas.task import LOGIT_SCALE
from tests.helpers.browser import click_element, find_element, get_text, read_requested_urls, send_mouse_events
from tests.helpers.evaluation_models import ORGANS, write_scored_export
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE
from tests.helpers.networks import build_calibrated_network
from tests.helpers.videos import generate_texture, write_video

FRAME_COUNT = 40


@pytest.fixture(scope="module")
def export(tmp_path_factory, study):
    """An export of a random network, whose threshold flags about half of the frames of `study`."""
    directory = tmp_path_factory.mktemp("studies")
    rows = []
    for number, split in enumerate(["train"] * 2 + ["val"] * 4 + ["test"] * 2):
        for frame, organ in enumerate(np.repeat(range(5), [1, 1, 3, 7, 3])):
            generate_texture(100 * number + frame, 32).save(directory / f"{number}_{frame}.png")
            rows.append((f"{number}_{frame}.png", f"s{number}", frame, split, ORGANS[organ], int(frame % 5 == 0)))
    table = pd.DataFrame(rows, columns=["path", "study", "frame", "split", "organ", "anomaly"])
    table.to_csv(directory / "manifest.csv", index=False)
    frames = load_frames([directory / "manifest.csv"])
    network = build_calibrated_network(lower(MINIMAL_ARCHITECTURE, frames.tasks), 0).to_quantised_model()
    path, _ = write_scored_export(frames, directory / "model", network=network, record=False)
    probability = predict(path, [study]).table["p_anomaly"].median()
    threshold = round(logit(probability) / LOGIT_SCALE)
    text = (path / "export.json").read_text()
    (path / "export.json").write_text(re.sub(r'(?<="anomaly_threshold": )-?\d+', str(threshold), text))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A directory of frames, whose red value is 30 plus five times their number."""
    directory = tmp_path_factory.mktemp("private_patient_name")
    for number in range(FRAME_COUNT):
        pixels = np.array(generate_texture(number, 48))
        pixels[..., 0] = 30 + 5 * number
        Image.fromarray(pixels).save(directory / f"frame{number}.png")
    return directory


def test_decisions_equal_those_of_predict(export, study, tmp_path):
    paths = [study / f"frame{number}.png" for number in range(FRAME_COUNT)]
    pd.DataFrame({"path": paths, "study": "a", "frame": range(FRAME_COUNT)}).to_csv(tmp_path / "a.csv", index=False)
    expected = predict(export, [tmp_path / "a.csv"]).table
    review = review_study(export, study, out=tmp_path / "review")
    assert review.to_dataframe()["sent"].tolist() == review.sent.tolist()
    assert [review.organs[index] for index in review.organ_indices] == expected["decoded"].tolist()
    assert review.sent.tolist() == expected["transmit"].tolist()
    assert review.alarms.tolist() == expected["alarm"].tolist()
    assert review.alarms.any()
    assert review.entry_row == next(iter(np.flatnonzero(expected["decoded"] == "small intestine")), None)


def test_command_writes_a_private_page_without_names(export, study, tmp_path):
    for _ in range(2):
        result = CliRunner().invoke(main, ["review", str(export), str(study), "--out", str(tmp_path)])
        assert result.exit_code == 0, result.output
    page = (tmp_path / "review.html").read_text("utf-8")
    assert "holds patient images" in page
    assert "private_patient_name" not in page
    assert stat.S_IMODE((tmp_path / "review.html").stat().st_mode) == 0o600


@pytest.mark.parametrize(("rate", "expected_frames"), [(10, range(0, 40, 5)), (2, range(40)), (1, range(40))])
def test_video_is_sampled_at_the_capsules_rate(export, rate, expected_frames, tmp_path):
    review = review_study(export, write_video(tmp_path / "study.mp4", 40, rate=rate), out=tmp_path / "review")
    assert review.frame_numbers.tolist() == list(expected_frames)
    assert review.times_s == pytest.approx([*(number / rate for number in expected_frames), 40 / rate])


def test_several_studies_are_rejected(export, tmp_path):
    with pytest.raises(UserError, match="8 studies"):
        review_study(export, export.parent / "manifest.csv", out=tmp_path / "review")
    assert not (tmp_path / "review").exists()


def test_directories_of_several_studies_are_rejected(export, study, tmp_path):
    shutil.copytree(study, tmp_path / "data" / "first")
    assert len(review_study(export, tmp_path / "data", out=tmp_path / "review").sent) == FRAME_COUNT
    shutil.copytree(study, tmp_path / "data" / "second")
    with pytest.raises(UserError, match=r"2 directories \(first/, second/\)"):
        review_study(export, tmp_path / "data", out=tmp_path / "review")


def test_videos_of_a_manifest_are_reviewed_in_full(export, tmp_path):
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, 20, rate=2)
    (tmp_path / "study.csv").write_text("path,study,start,end,anomaly\na.mp4,s,3,4,1\nb.mp4,s,6,8,1\n")
    review = review_study(export, tmp_path / "study.csv", out=tmp_path / "review")
    assert review.times_s == pytest.approx(np.arange(41) / 2)


def test_users_page_is_not_replaced(export, study, tmp_path):
    (tmp_path / "review.html").write_text("notes")
    with pytest.raises(UserError, match=r"review\.html"):
        review_study(export, study, out=tmp_path)
    assert (tmp_path / "review.html").read_text() == "notes"


def test_close_alarms_form_one_episode():
    alarms = np.isin(np.arange(30), [2, 3, 9, 16])
    probabilities = np.where(np.arange(30) == 3, 0.9, 0.6)
    assert find_alarm_episodes(alarms, np.arange(31.0), probabilities) == [(2, 9, 3), (16, 16, 16)]
    assert find_alarm_episodes(np.zeros(30, bool), np.arange(31.0), probabilities) == []


@pytest.mark.parametrize("frame_rate", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_page_of_eight_noisy_hours_is_under_25_mb(frame_rate):
    frame_count = 8 * 3600 * frame_rate
    rng = np.random.default_rng(0)
    times_s = np.arange(frame_count + 1) / frame_rate
    alarms = np.arange(frame_count) % (6 * frame_rate) == 0  # the largest possible number of episodes
    probabilities = rng.random(frame_count)
    review = StudyReview(
        frame_numbers=15 * np.arange(frame_count),
        times_s=times_s,
        has_clock=True,
        organs=ORGANS,
        organ_indices=rng.integers(5, size=frame_count),
        is_decoded=True,
        entry_row=1001,
        anomaly_probabilities=probabilities,
        alarms=alarms,
        sent=alarms,
        episodes=find_alarm_episodes(alarms, times_s, probabilities),
        battery=None,
        simulated=False,
        warnings=(),
    )
    rows = select_thumbnail_rows(review)
    assert len(rows) <= MAX_THUMBNAILS
    assert {1001, (probabilities * alarms).argmax(), frame_count - 1} <= set(rows)
    max_bytes = compute_thumbnail_limit(review, rows)
    assert len(encode_thumbnail(Image.fromarray(rng.integers(0, 256, (576, 576, 3), np.uint8)), max_bytes)) <= max_bytes
    assert len(render_review_page(review, dict.fromkeys(rows, bytes(max_bytes))).encode()) < 25_000_000


def read_shown_frame_number(browser):
    source = find_element(browser, "#frame").get_attribute("src")
    return round(np.asarray(Image.open(BytesIO(b64decode(source.partition(",")[2]))))[..., 0].mean() / 5) - 6


@pytest.mark.slow
def test_timeline_and_episodes_show_their_frames(browser, export, study, tmp_path):
    review = review_study(export, study, out=tmp_path)
    read_requested_urls(browser)
    browser.get_log("browser")
    browser.get((tmp_path / "review.html").as_uri())
    timeline = find_element(browser, "#timeline")
    bounds = timeline.rect
    for number in (0, 31, 39):
        position = (bounds["x"] + bounds["width"] * (number + 0.5) / FRAME_COUNT, bounds["y"] + 30)
        send_mouse_events(browser, ("Pressed", position), ("Released", position))
        assert read_shown_frame_number(browser) == number
        assert get_text(browser, "#frame-caption").startswith(f"Frame {number} at 0:00:{number // 2:02}")
    timeline.send_keys("\ue012")  # the left arrow
    assert read_shown_frame_number(browser) == 38
    click_element(browser, find_element(browser, "#episodes button"))
    assert read_shown_frame_number(browser) == review.episodes[0].peak
    assert not browser.get_log("browser")
    assert not [url for url in read_requested_urls(browser) if url.startswith("http")]
