"""Capsule studies assembled from GastroVision's flexible-endoscope stills, along Galar's label sequences.

The recipe is in docs/benchmarks/battery.md. It was fixed before any network was trained on these studies.
"""

from functools import lru_cache

import cv2
import numpy as np
import pandas as pd

from benchmarks.support.harness import RESULTS_DIRECTORY, get_reference_directory
from nas.files import write_atomic

ORGANS = ("esophagus", "stomach", "small intestine", "colon")  # GastroVision has no mouth
NORMAL_LABELS = {"", "mouth", *ORGANS, "z-line", "pylorus", "ampulla of vater", "ileocecal valve"}
SPLITS = ("test", "val", "train", "train")  # by the study's number modulo 4
STUDY_FRAMES = 500
MIN_ORGAN_FRAMES = 8
EXCERPT_FRAMES = 100
MEAN_DWELL_FRAMES = 8
FRAME_SIZE = 128
OVERLAY_FRACTION = 0.38  # of the width and the height, from the lower left corner
FIELD_OF_VIEW = cv2.circle(np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8), (64, 64), 68, 1, cv2.FILLED)[..., None]


def shorten_sequence(runs, rng):
    """Return (organ, is_anomalous) for each frame of a study with Galar's label `runs`, shortened to STUDY_FRAMES.

    Each organ keeps its share of the study. It consists of excerpts at random positions, so lesions keep their length.
    """
    labels = runs["labels"].str.split("|").map(set)
    lengths = runs["last_index"] - runs["first_index"] + 1
    is_anomalous = labels.map(lambda names: bool(names - NORMAL_LABELS))
    sequence = []
    for organ in ORGANS:
        is_in_organ = labels.map(lambda names, organ=organ: organ in names)
        flags = np.repeat(is_anomalous[is_in_organ].to_numpy(), lengths[is_in_organ])
        frame_count = min(max(round(STUDY_FRAMES * len(flags) / lengths.sum()), MIN_ORGAN_FRAMES), len(flags))
        excerpt_count = max(round(frame_count / EXCERPT_FRAMES), 1)
        excerpt_length = frame_count // excerpt_count
        for section in np.array_split(flags, excerpt_count):
            start = rng.integers(len(section) - excerpt_length + 1)
            sequence += [(organ, bool(flag)) for flag in section[start : start + excerpt_length]]
    return sequence


def cycle_stills(stills, split, organ, is_anomalous, rng):
    """Yield for ever, in random order, the paths of the `stills` of `split` that can show `organ`.

    Anomalous stills without an organ label can show any organ. They are the only lesions of the small intestine.
    """
    matches_organ = (stills["organ"] == organ) | stills["organ"].isna()
    paths = stills["path"][(stills["split"] == split) & (stills["anomaly"] == is_anomalous) & matches_organ]
    while True:
        yield from rng.permutation(paths.to_numpy())


@lru_cache(maxsize=1)
def read_masked_still(path):
    """Return the image at `path`, with the corner that can hold the green overlay set to black."""
    image = cv2.imread(str(path))
    height, width = image.shape[:2]
    image[round((1 - OVERLAY_FRACTION) * height) :, : round(OVERLAY_FRACTION * width)] = 0
    return image


def render_frame(still, pose):
    """Return the view of `still` at `pose`: degrees of rotation, x and y shifts, and log zoom and brightness."""
    angle, shift_x, shift_y, log_zoom, log_brightness = pose
    height, width = still.shape[:2]
    centre = np.array([width, height]) / 2 + height * np.array([shift_x, shift_y])
    matrix = cv2.getRotationMatrix2D(tuple(centre), angle, np.exp(log_zoom) * FRAME_SIZE / (0.9 * height))
    matrix[:, 2] += FRAME_SIZE / 2 - centre
    frame = cv2.warpAffine(still, matrix, (FRAME_SIZE, FRAME_SIZE))
    return cv2.convertScaleAbs(frame, alpha=np.exp(log_brightness)) * FIELD_OF_VIEW


def write_assembled_studies():
    """Write the studies under benchmarks/results/ unless they exist, and return the path of their manifest."""
    directory = RESULTS_DIRECTORY / "assembled"
    if (directory / "manifest.csv").exists():
        return directory / "manifest.csv"
    data_directory = get_reference_directory()
    stills = pd.read_csv(data_directory / "gastrovision" / "manifest.csv")
    events = pd.read_csv(data_directory / "galar" / "events.csv", keep_default_na=False)
    rng = np.random.default_rng(0)
    sources = {
        (split, organ, is_anomalous): cycle_stills(stills, split, organ, is_anomalous, rng)
        for split in SPLITS
        for organ in ORGANS
        for is_anomalous in (False, True)
    }
    pose_decay = np.array([1, 0.8, 0.8, 0.8, 0.8])
    pose_noise = np.array([5, 0.02, 0.02, 0.03, 0.04])
    rows = []
    for study, runs in events.groupby("study"):
        split = SPLITS[study % len(SPLITS)]
        (directory / str(study)).mkdir(parents=True, exist_ok=True)
        pose = np.array([rng.uniform(0, 360), 0, 0, 0, 0])
        previous_label = None
        for index, label in enumerate(shorten_sequence(runs, rng)):
            if label != previous_label or rng.random() < 1 / MEAN_DWELL_FRAMES:
                still_path = data_directory / "gastrovision" / next(sources[split, *label])
            previous_label = label
            pose = pose_decay * pose + rng.normal(0, pose_noise)
            path = f"{study}/{index}.jpg"
            cv2.imwrite(str(directory / path), render_frame(read_masked_still(still_path), pose))
            organ, is_anomalous = label
            rows.append((path, f"study{study}", index, organ, int(is_anomalous), split))
    manifest = pd.DataFrame(rows, columns=["path", "study", "frame", "organ", "anomaly", "split"])
    write_atomic(directory / "manifest.csv", manifest.to_csv(index=False))
    return directory / "manifest.csv"
