"""The tables of a network's blocks, layers and classes."""

from pathlib import Path

import numpy as np
import pytest

from nas.report.formatting import STUDY_NOUN
from nas.report.layers import (
    build_architecture_table,
    build_layer_table,
    collect_latency_parts,
    describe_layer_extremes,
)
from nas.report.tables import build_confusion_table, build_data_table
from nas.run.folder import Run
from nas.run.records import DataSummary, SplitSummary
from nas.space.architecture import load_architecture
from nas.task import PAPER_TASKS


@pytest.mark.parametrize(("stem_stride", "channels", "sizes"), [(2, 3, (112, 56, 7)), (4, 1, (56, 28, 4))])
def test_architecture_table_follows_stem_stride_and_channels(stem_stride, channels, sizes):
    """At stride 2, the rows are those of Table 2 of "Searching for MobileNetV3"."""
    changes = {"resolution": 224, "stem_stride": stem_stride, "channels": channels}
    architecture = load_architecture("mobilenetv3_small").model_copy(update=changes)
    rows = {row[0]: row[1:] for row in build_architecture_table(architecture, PAPER_TASKS).rows}
    stem_size, block_size, last_size = sizes
    assert rows["input"][0] == f"224×224×{channels}"
    assert rows["stem"] == [f"{stem_size}×{stem_size}×16", "3", str(stem_stride), "", "hard-swish", ""]
    assert rows["s1b1"] == [f"{block_size}×{block_size}×16", "3", "2", "", "ReLU", "SE"]
    assert rows["s5b3"] == [f"{last_size}×{last_size}×96", "5", "1", "576", "hard-swish", "SE, residual"]
    assert rows["classifier"][0] == "7 logits"


def test_layer_times_sum_to_latency_with_resize_and_overhead():
    network = Run(Path(__file__).parents[1] / "stored" / "cf8762a").pick()
    inference_ms = network.cost.latency_ms
    cost = network.cost.model_copy(update={"latency_ms": 4 * inference_ms, "resize_ms": 2 * inference_ms})
    parts = collect_latency_parts(network.model_copy(update={"cost": cost}))
    assert sum(part.latency_ms for part in parts) == pytest.approx(cost.latency_ms)
    fractions = {row[0]: row[2] for row in build_layer_table(parts).rows}
    assert (fractions["resize"], fractions["overhead"]) == ("50.0%", "25.0%")
    slowest_ms = max(layer.latency_ms for layer in network.layers)
    assert f"or {slowest_ms / cost.latency_ms:.0%} of the total" in describe_layer_extremes(parts)


def test_many_classes_give_short_tables(finished_front):
    names = [f"c{index}" for index in range(1000)]
    confusion = np.ones((1000, 1000), int)
    confusion[7, 7], confusion[3, 900] = 50, 9
    result = finished_front.front[0].test.tasks["anomaly"]
    result = result.model_copy(update={"classes": dict.fromkeys(names), "confusion": confusion.tolist()})
    rows = build_confusion_table("label", result).rows
    assert rows[0] == ["c3", "c900", "9 of 1,008"]
    split = SplitSummary(frames=2000, studies=4, tasks={"label": dict.fromkeys(names, 2)})
    data_rows = build_data_table(DataSummary(splits={"train": split}), STUDY_NOUN).rows
    assert max(len(rows), len(data_rows)) < 50
    assert sum(int(row[1].replace(",", "")) for row in data_rows[2:]) == 2000
