"""The page of `nas review`: one study's organs, alarms, sent frames and battery life, with thumbnails."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pandas as pd

from nas.messages import Message
from nas.report import formatting
from nas.report.pages import render_page
from nas.temporal.battery import ReplayResult


class AlarmEpisode(NamedTuple):
    """Alarms that are close in time. Each field is a row of the study, and `peak` has the highest probability."""

    first: int
    last: int
    peak: int


@dataclass(frozen=True, kw_only=True)
class StudyReview:
    """What an exported network and its transmit policy do over one study. Arrays have a row per captured frame.

    Attributes:
        frame_numbers: Each frame's number in the video or the directory.
        times_s: Each frame's start time, followed by the end of the study.
        has_clock: Whether the times are a video's. Otherwise they assume the capsule's frame period.
        organs: The names of the organs. Empty without an organ task.
        organ_indices: Each frame's organ.
        is_decoded: Whether the organs are those of the temporal decoder, as opposed to single frames' predictions.
        entry_row: The first frame that is decoded as the small intestine, if there is one.
        anomaly_probabilities: Each frame's, or None without an anomaly task.
        alarms: Whether each frame raises an alarm.
        sent: Whether each frame is transmitted.
        episodes: The alarm episodes, in time order.
        battery: The energy of the study, or None if the network has no estimated cost.
        simulated: Whether the frames, or the network's training data, are simulated.
        warnings: What a reader of the page should know.
    """

    frame_numbers: np.ndarray = field(repr=False)
    times_s: np.ndarray = field(repr=False)
    has_clock: bool
    organs: tuple[str, ...]
    organ_indices: np.ndarray = field(repr=False)
    is_decoded: bool
    entry_row: int | None
    anomaly_probabilities: np.ndarray | None = field(repr=False)
    alarms: np.ndarray = field(repr=False)
    sent: np.ndarray = field(repr=False)
    episodes: list[AlarmEpisode] = field(repr=False)
    battery: ReplayResult | None = field(repr=False)
    simulated: bool
    warnings: tuple[Message, ...] = field(repr=False)

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each captured frame, with `frame`, `time_s`, `sent`, and the columns of its tasks.

        An organ task adds `organ`, and an anomaly task adds `anomaly_probability` and `alarm`.
        """
        table = pd.DataFrame({"frame": self.frame_numbers, "time_s": self.times_s[:-1], "sent": self.sent})
        if self.organs:
            table["organ"] = np.array(self.organs)[self.organ_indices]
        if self.anomaly_probabilities is not None:
            table["anomaly_probability"] = self.anomaly_probabilities
            table["alarm"] = self.alarms
        return table


def format_time(seconds: float) -> str:
    """Return `seconds` as hours, minutes and seconds, such as 1:02:03."""
    minutes, whole_seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"


def summarise_review(review: StudyReview) -> dict[str, str]:
    """Return the findings of `review` as sentences, by heading."""
    frame_count = len(review.sent)
    summary = {"Duration": f"{format_time(review.times_s[-1])}, in {formatting.format_count(frame_count, 'frame')}."}
    if not review.has_clock:
        summary["Duration"] += f" The files have no clock, so times assume {review.times_s[1]:g} s per frame."
    if review.entry_row is not None:
        entry_time = format_time(review.times_s[review.entry_row])
        summary["Small intestine"] = f"Entered at {entry_time}, frame {review.frame_numbers[review.entry_row]}."
    elif review.is_decoded:
        summary["Small intestine"] = "Not reached."
    elif review.organs:
        summary["Small intestine"] = "No entry time: the network was trained on unordered frames, and has no decoder."
    if review.anomaly_probabilities is not None:
        episodes = formatting.format_count(len(review.episodes), "episode")
        summary["Alarms"] = f"{episodes}, with {formatting.format_count(int(review.alarms.sum()), 'flagged frame')}."
    summary["Sent"] = f"{review.sent.sum():,} of {frame_count:,} frames ({review.sent.mean():.1%})."
    if battery := review.battery:
        summary["Battery"] = (
            f"{battery.policy.battery_hours:.1f} hours at this study's rate, against "
            f"{battery.send_all.battery_hours:.1f} hours for sending every frame. "
            f"The study used {formatting.format_number(battery.policy.energy_per_study_j)} J."
        )
    return summary


def render_review_page(review: StudyReview, thumbnails: Mapping[int, bytes]) -> str:
    """Return the HTML of `review`. `thumbnails` holds JPEG files by row."""
    rows = sorted(thumbnails)
    data = {
        "organs": review.organs,
        "organIndices": review.organ_indices.tolist(),
        "flags": "".join(map(str, review.sent + 2 * review.alarms.astype(int))),
        "endTime": float(review.times_s[-1]),
        "times": review.times_s[:-1].round(2).tolist() if review.has_clock else None,
        "thumbnailRows": rows,
        "thumbnailFrames": review.frame_numbers[rows].tolist(),
        "thumbnails": [b64encode(thumbnails[row]).decode() for row in rows],
        "startRow": review.entry_row or 0,
    }
    return render_page(
        "review.html.j2",
        [files("nas.report").joinpath("assets", "review.js").read_text("utf-8")],
        review=review,
        summary=summarise_review(review),
        thumbnail_indices={row: index for index, row in enumerate(rows)},
        format_time=format_time,
        data=data,
    )
