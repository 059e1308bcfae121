"""Data at full size: reading Galar's labels, sampling them, growth with size, near-duplicates and video.

Each part runs in a separate process, so that its peak memory is measured in isolation.
"""

import io
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.support.galar_labels import write_galar_labels
from benchmarks.support.harness import (
    RESULTS_DIRECTORY,
    get_reference_directory,
)
from nas.data import digests
from nas.data.duplicates import find_near_duplicates, group_near_duplicates
from nas.data.frames import Frames
from nas.data.load import load_frames, read_frames
from nas.data.options import DataOptions
from nas.data.pixels import cache_pixels, stream_pixels
from nas.data.readers.galar import PAPER_PATHOLOGIES
from nas.data.sampling import sample_training_frames, sample_validation_frames
from nas.data.summary import summarise_frames

INPUT_DIRECTORY = RESULTS_DIRECTORY / "data"
PAPER_OPTIONS = DataOptions(anomalies=PAPER_PATHOLOGIES)


def time_call(function: Callable, *args):
    """Return the result of `function(*args)`, and its wall time and CPU time on all cores."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    result = function(*args)
    wall_s = round(time.perf_counter() - wall_start, 3)
    return result, {"wall_s": wall_s, "cpu_s": round(time.process_time() - cpu_start, 3)}


def get_peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def run_isolated(function: Callable, *args):
    """Return `function(*args)`, computed in a new process with an empty cache."""
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        os.environ["NAS_CACHE_DIR"] = cache_directory
        return pool.submit(function, *args).result()


def ensure_inputs(name: str, write_inputs: Callable[[Path], None]) -> Path:
    """Return the input directory `name`, which `write_inputs` fills on first use."""
    directory = INPUT_DIRECTORY / name
    if not directory.exists():
        partial_directory = INPUT_DIRECTORY / f"{name}.draft"
        partial_directory.mkdir(parents=True, exist_ok=True)
        write_inputs(partial_directory)
        partial_directory.rename(directory)
    return directory


def read_wcebleedgen_paths() -> pd.Series:
    return read_frames([get_reference_directory() / "wcebleedgen"], DataOptions(layout="classes")).table["path"]


def write_galar(directory: Path) -> None:
    write_galar_labels(get_reference_directory() / "galar" / "events.csv", directory)


def measure_label_reading(directory: Path) -> dict:
    frames: Frames
    frames, read_time = time_call(load_frames, [directory], PAPER_OPTIONS)
    results = {"frames": len(frames), "read": read_time, "peak_mib": get_peak_mib()}
    splits = summarise_frames(frames)["splits"]
    return results | {
        "fingerprint": time_call(frames.compute_fingerprint)[1],
        "test": splits["test"]["tasks"],
        "val": {key: splits["val"][key] for key in ("studies", "frames", "findings", "devices")},
        "train": {key: splits["train"][key] for key in ("studies", "frames", "findings", "devices")},
    }


def compute_macro_f1(targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
    class_count = targets.max() + 1
    matrix = np.bincount(targets * class_count + predicted, weights, class_count**2).reshape(class_count, class_count)
    return float(np.mean(2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1))))


def measure_sampling(directory: Path) -> dict:
    """Compare scores on all validation frames and on a sample, for simulated errors in bursts of 50 frames."""
    frames = load_frames([directory], PAPER_OPTIONS)
    train, sampling_time = time_call(lambda: sample_training_frames(frames.split("train"), seed=0))
    anomaly_studies = train.table["study"][train.labels("anomaly") == 1]
    results = {"train": summarise_frames(train)["splits"]["train"]["tasks"], "train_sample": sampling_time}
    results["largest_study_share"] = round(float(anomaly_studies.value_counts(normalize=True).max()), 3)
    validation = frames.split("val")
    validation = validation.take(validation.labels("organ") >= 0)
    validation.table["row"] = np.arange(len(validation))
    studies = validation.table["study"].cat.codes.to_numpy()
    task_targets = {"zones": np.clip(validation.labels("organ") - 2, 0, 2), "anomaly": validation.labels("anomaly")}
    samples = {size: sample_validation_frames(validation, max_frames=size).table for size in (3_000, 10_000)}
    bursts = np.arange(len(validation)) // 50
    burst_count = bursts[-1] + 1
    rng = np.random.default_rng(0)
    for task, targets in task_targets.items():
        gaps: dict[int, list[float]] = {size: [] for size in samples}
        for error_rate in np.linspace(0.02, 0.4, 20):
            is_error = rng.random(burst_count) < error_rate
            random_classes = rng.integers(0, targets.max() + 1, burst_count)
            predicted = np.where(is_error[bursts], random_classes[bursts], targets)
            exact_score = compute_macro_f1(targets, predicted, 1 / np.bincount(studies)[studies])
            for size, sample in samples.items():
                rows = sample["row"].to_numpy()
                weights = sample["weight"].to_numpy()
                weights = weights / np.bincount(studies[rows], weights)[studies[rows]]
                gaps[size].append(abs(compute_macro_f1(targets[rows], predicted[rows], weights) - exact_score))
        results[task] = {
            size: {"mean_gap": np.mean(values).round(4), "worst": np.max(values).round(4)}
            for size, values in gaps.items()
        }
    return results


def write_small_frames(frame_count: int, directory: Path) -> None:
    rng = np.random.default_rng(frame_count)
    lines = ["path,study,frame,anomaly"]
    for index in range(frame_count):
        study = index * 20 // frame_count
        (directory / str(study)).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).resize((32, 32))
        image.save(directory / f"{study}/{index}.bmp")
        lines.append(f"{study}/{index}.bmp,{study},{index},{index % 2}")
    (directory / "manifest.csv").write_text("\n".join(lines))


def measure_growth(directory: Path) -> dict:
    frames, first_read_time = time_call(load_frames, [directory])
    results = {"frames": len(frames), "first_read": first_read_time}
    results["second_read"] = time_call(load_frames, [directory])[1]
    cache_files, results["cache"] = time_call(cache_pixels, frames, [48])
    results["second_cache"] = time_call(cache_pixels, frames, [48])[1]
    results |= {"cache_mib": cache_files[48].path.stat().st_size >> 20, "peak_mib": get_peak_mib()}
    digests.DECODE_LIMIT = 0  # digest file bytes, as for a data set of millions of frames
    return results | {"first_read_by_bytes": time_call(load_frames, [directory])[1]}


def reencode_as_jpeg(image: Image.Image) -> Image.Image:
    content = io.BytesIO()
    image.resize((48, 48)).save(content, "JPEG", quality=70)
    return Image.open(content)


def apply_combined_transform(image: Image.Image) -> Image.Image:
    transformed = ImageOps.mirror(image.rotate(90, translate=(6, 4)))
    return reencode_as_jpeg(transformed.point(lambda value: 0.8 * value))


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    **{
        f"shifted {percent}%": partial(Image.Image.rotate, angle=0, translate=(2.24 * percent, 1.5 * percent))
        for percent in (3, 6, 10)
    },
    "zoomed 10%": lambda image: image.crop((11, 11, 213, 213)),
    "dimmed 40%": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "brightened 30%": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "mirrored": ImageOps.mirror,
    "turned 90": lambda image: image.rotate(90),
    "turned 20": lambda image: image.rotate(20, Image.Resampling.BILINEAR),
    "48 px JPEG": reencode_as_jpeg,
    "all": apply_combined_transform,
}


def measure_near_duplicates() -> dict:
    """Return WCEBleedGen's near-duplicate groups, and the fraction of transformed frames that match its frames."""
    paths = read_wcebleedgen_paths()
    group_sizes = np.bincount(group_near_duplicates(paths))
    flower_paths = read_frames([get_reference_directory() / "flowers"]).table["path"]
    results: dict[str, float] = {
        "frames": len(paths),
        "grouped": int(group_sizes[group_sizes > 1].sum()),
        "groups": int((group_sizes > 1).sum()),
        "largest": int(group_sizes.max()),
        "flowers_taken_for_copies": int(find_near_duplicates(flower_paths, paths).sum()),
    }
    for name, transform in TRANSFORMS.items():
        with tempfile.TemporaryDirectory() as directory:
            transformed_paths = pd.Series([f"{directory}/{row}.bmp" for row in range(0, len(paths), 6)])
            for source, destination in zip(paths[::6], transformed_paths, strict=True):
                transform(Image.open(source).convert("RGB")).save(destination)
            results[name] = round(float(find_near_duplicates(transformed_paths, paths).mean()), 3)
    return results


def write_long_video(hours: int, directory: Path) -> None:
    """Write WCEBleedGen's frames in a loop for `hours`, as 336 px H.264 at 2 frames per second."""
    paths = read_wcebleedgen_paths()[:1_000]
    images = [np.asarray(Image.open(path).convert("RGB").resize((336, 336))) for path in paths]
    with av.open(directory / "study.mp4", "w") as file:
        stream = file.add_stream("libx264", 2, {"preset": "veryfast"}, width=336, height=336, pix_fmt="yuv420p")
        for index in range(hours * 7_200):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(images[index % len(images)])))
        file.mux(stream.encode())


def measure_video(directory: Path) -> dict:
    """Return frames per second of wall time. The rate of `nas` includes indexing and the resize to 96 px."""

    def decode_with_pyav(convert: Callable) -> int:
        with av.open(directory / "study.mp4") as file:
            return sum(convert(frame) is not None for frame in file.decode(video=0))

    def decode_with_nas() -> int:
        return sum(len(batch[96]) for batch in stream_pixels(read_frames([directory / "study.mp4"]), [96]))

    runs = {
        "ours": decode_with_nas,
        "decode": lambda: decode_with_pyav(lambda frame: frame),
        "decode_to_rgb": lambda: decode_with_pyav(lambda frame: frame.to_ndarray(format="rgb24")),
    }
    results = {}
    for name, run in runs.items():
        frame_count, timing = time_call(run)
        results[name] = round(frame_count / timing["wall_s"])
    return results | {"peak_mib": get_peak_mib()}


PARTS = {
    "labels": lambda: run_isolated(measure_label_reading, ensure_inputs("galar", write_galar)),
    "sampling": lambda: run_isolated(measure_sampling, ensure_inputs("galar", write_galar)),
    "growth": lambda: [
        run_isolated(measure_growth, ensure_inputs(f"small_{count}", partial(write_small_frames, count)))
        for count in (4_000, 50_000, 500_000)
    ],
    "copies": lambda: run_isolated(measure_near_duplicates),
    "video": lambda: [
        run_isolated(measure_video, ensure_inputs(f"video_{hours}h", partial(run_isolated, write_long_video, hours)))
        for hours in (1, 8)
    ],
}
