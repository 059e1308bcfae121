"""CPU seconds per frame for our radiomics and for MIRP's, and their agreement, on WCEBleedGen at 224 px."""

import time
from collections import Counter

import numpy as np

from benchmarks.support.harness import get_manifest
from nas.data.load import load_frames
from nas.data.pixels import stream_pixels
from nas.data.radiomics import FEATURE_COUNT, compute_frame_features
from tests.helpers.radiomics_oracle import compare_features, compute_mirp_features

FRAME_COUNT = 40


def time_extraction(compute_features, frames):
    """Return `compute_features` of each of `frames`, and the CPU seconds per frame."""
    compute_features(frames[0])  # warm-up: compiles or imports
    start_time = time.process_time()
    features = [compute_features(pixels) for pixels in frames]
    return features, round((time.process_time() - start_time) / len(frames), 4)


def compare_with_mirp():
    frames = load_frames([get_manifest("wcebleedgen")])
    sample = frames.take(np.linspace(0, len(frames) - 1, FRAME_COUNT).astype(int))
    pixels = np.concatenate([batch[224] for batch in stream_pixels(sample, [224])])
    nas_features, nas_seconds = time_extraction(compute_frame_features, pixels)
    mirp_tables, mirp_seconds = time_extraction(compute_mirp_features, pixels)
    mismatch_counts = Counter()
    for features, table in zip(nas_features, mirp_tables, strict=True):
        _, columns = (~compare_features(features, table)).nonzero()
        mismatch_counts.update(table.columns[column] for column in columns)
    seconds = {"ours": nas_seconds, "mirp": mirp_seconds}
    return {"cpu_seconds_per_frame": seconds, "values": FRAME_COUNT * FEATURE_COUNT, "mismatches": mismatch_counts}


PARTS = {"mirp": compare_with_mirp}
