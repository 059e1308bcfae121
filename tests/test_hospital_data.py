"""Videos whose frames have several findings, from the manifest to the firmware."""

import ctypes
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn.metrics import f1_score

from nas.cli.main import main
from nas.data import image_io
from nas.data.load import DataOptions, read_frames
from nas.data.simulator import simulate
from nas.experiment.config import SearchConfig
from nas.export.folder import export
from nas.export.predict import predict
from nas.scoring.objective import Objective
from nas.search.search import search
from nas.task import Task
from tests.helpers.board import Board
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE
from tests.helpers.synthetic_search import TINY_SPACE
from tests.helpers.videos import write_video

FINDINGS = DataOptions(tasks=("findings",))


def read_labels(tmp_path, rows, options=FINDINGS, **arguments):
    lines = [f"{number}.png,{line}" if number else f"path,{line}" for number, line in enumerate(rows)]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    frames = read_frames([tmp_path / "m.csv"], options, **arguments)
    return {task.name: frames.labels(task.name).tolist() for task in frames.tasks}


def test_findings_ignore_order_and_spelling(tmp_path):
    cells = ["blood|ulcer", "Ulcer | blood", '"ulcer, blood"', "blood|blood|", "", "none", "?"]
    assert read_labels(tmp_path, ["findings", *cells]) == {
        "findings:blood": [1, 1, 1, 1, 0, 0, -1],
        "findings:ulcer": [1, 1, 1, 0, 0, 0, -1],
    }


def test_one_finding_can_be_ignored(tmp_path):
    options = DataOptions(tasks=("findings",), ignore_tasks=("findings:Blood",))
    assert list(read_labels(tmp_path, ["findings", "blood|ulcer", "none"], options)) == ["findings:ulcer"]


def test_anomaly_without_finding_is_unknown(tmp_path):
    labels = read_labels(tmp_path, ["anomaly,findings", "1,blood", "1,", "0,", "0,NA", ","])
    assert labels["findings:blood"] == [1, -1, 0, 0, -1]


def test_separator_means_multi_label_unless_model_has_classes(tmp_path):
    rows = ["label", "a|b", "b|a", "b", "c"]
    assert read_labels(tmp_path, rows) == {"label:a": [1, 1, 0, 0], "label:b": [1, 1, 1, 0], "label:c": [0, 0, 0, 1]}
    assert read_labels(tmp_path, rows, tasks=[Task("label", ("a|b", "b", "c"))]) == {"label": [0, -1, 1, 2]}


def test_multi_label_applies_to_all_data_sets(tmp_path):
    for name, cells in (("a", ("x|y", "normal")), ("b", ("x", "normal"))):
        (tmp_path / f"{name}.csv").write_text(f"path,label\n{name}1.png,{cells[0]}\n{name}2.png,{cells[1]}")
    frames = read_frames([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert frames.get_label_matrix().T.tolist() == [[1, 0, 1, 0], [1, 0, 0, 0]]


@pytest.fixture(scope="module")
def decode_counts():
    """How often the search of `video_run` decoded each frame, by path."""
    return Counter()


@pytest.fixture(scope="module")
def video_run(tmp_path_factory, decode_counts):
    """Simulated studies as videos at 5 fps: their directory, an exported candidate, and the search's front."""
    directory = tmp_path_factory.mktemp("videos")
    source = simulate(directory, studies=8, frames=60)
    table = pd.read_csv(source)
    rows = []
    for study, study_rows in table.groupby("study"):
        pixels = [np.asarray(Image.open(source.parent / path)) for path in study_rows["path"]]
        write_video(directory / f"{study}.mp4", pixels, rate=5)
        for organ, frames in study_rows.groupby("organ")["frame"]:
            rows.append((f"{study}.mp4", frames.min() / 5, (frames.max() + 1) / 5, organ, 0, ""))
        rows += [(f"{study}.mp4", 2, 3, "", 1, "blood"), (f"{study}.mp4", 2.6, "0:00:04", "", 1, "ulcer")]
    pd.DataFrame(rows, columns=["path", "start", "end", "organ", "anomaly", "findings"]).to_csv(directory / "rows.csv")
    (directory / "space.yaml").write_text(TINY_SPACE)
    paths = {"data": [directory / "rows.csv"], "space": directory / "space.yaml", "out": directory / "run"}
    config = SearchConfig(**paths, options=FINDINGS, trials=2, steps=8, weights="none", workers=0, cpu=True, folds=2)
    read_frame = image_io._read_frame

    def count_and_read_frame(path, video_frame):
        decode_counts[path] += 1
        return read_frame(path, video_frame)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_io, "_read_frame", count_and_read_frame)
        search(config)
    return directory, export(config.out, out=directory / "model").candidate, config.run.read_front()


@pytest.mark.slow
def test_findings_have_output_threshold_and_score(video_run, tmp_path):
    directory, candidate, front = video_run
    table = predict(directory / "model", [directory / "rows.csv"], options=FINDINGS, split="test").table
    table = table[table["classified"] == 1]  # the capsule takes 2 of the video's 5 frames per second
    library = Board(tmp_path, MINIMAL_ARCHITECTURE, front.tasks, candidate.operating).library
    for output, name in enumerate(("findings:blood", "findings:ulcer"), 2):
        expected = f1_score(table[name].astype(int), table[f"predicted_{name}"], average="macro")
        assert candidate.test.tasks[name].macro_f1 == pytest.approx(expected)
        for step in (-1, 0):
            logits = np.array([0, candidate.operating.thresholds[name] + step], np.int8)
            assert library.nas_answer(output, logits.ctypes.data_as(ctypes.c_void_p)) == step + 1


@pytest.mark.slow
def test_findings_divide_one_task_weight(video_run):
    _, candidate, front = video_run
    scores = [result.score for result in candidate.test.tasks.values()]
    assert candidate.test.score == pytest.approx(np.average(scores, weights=[1, 1, 0.5, 0.5]))
    assert [*Objective(front.tasks, task_weights={"findings": 4}).weights.values()] == [1, 1, 2, 2]


@pytest.mark.slow
def test_data_command_counts_findings(video_run):
    output = CliRunner().invoke(main, ["data", str(video_run[0] / "rows.csv"), "--task", "findings", "--json"]).stdout
    assert json.loads(output)["tasks"]["findings"] == ["blood", "ulcer"]
    test = json.loads(output)["splits"]["test"]
    assert test["tasks"]["findings"] == {"blood": 5 * test["studies"], "ulcer": 7 * test["studies"]}


@pytest.mark.slow
def test_battery_replay_uses_video_timestamps(video_run):
    directory, candidate, _ = video_run
    test = candidate.test
    send_all = test.battery.send_all
    capsule = json.loads((directory / "run/settings.json").read_text())["capsule"]
    seconds = send_all.battery_hours * 3600 * send_all.energy_per_study_j / capsule["battery_j"]
    assert seconds == pytest.approx(test.frames / test.studies / 5, abs=capsule["seconds_per_frame"])
    assert test.battery.warnings[0].code == "video_clock"
    assert "0.5 s" in test.battery.warnings[0].text
    assert export(directory / "run", out=directory / "other", stride=1).candidate.test.battery.send_all == send_all


@pytest.mark.slow
def test_video_and_manifest_give_same_predictions(video_run):
    directory = video_run[0]
    from_video, from_manifest = (
        predict(directory / "model", [directory / name]).table for name in ("sim003.mp4", "rows.csv")
    )
    study_rows = from_manifest[from_manifest["path"] == "sim003.mp4"]
    for column in ("frame", "time_s", "p_anomaly", "decoded", "predicted_findings:ulcer"):
        assert from_video[column].tolist() == study_rows[column].tolist()


@pytest.mark.slow
def test_search_decodes_frames_once(video_run, decode_counts):
    assert decode_counts == Counter(read_frames([video_run[0] / "rows.csv"]).table["path"])
