import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.temporal.decode_file import decode_file
from nas.temporal.decoder import decode_viterbi, fit_hmm_emissions
from tests.helpers.traces import ORGANS, simulate_soft_logits, simulate_traces

LENGTHS = (8, 8, 60, 300, 120)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_table(seed, *, organs=ORGANS, probabilities=False, study_count=6):
    options = {"network": simulate_soft_logits, "memory": 3} if probabilities else {"burst_length": 4}
    traces = simulate_traces(seed, study_count=study_count, lengths=LENGTHS[-len(organs) :], organs=organs, **options)
    names = np.array(organs)
    table = pd.DataFrame({"study": [f"s{seed}-{study}" for study in traces.study]})
    table = table.assign(frame=traces.frame_offsets.astype(int) * 5, organ=names[traces.targets])
    if not probabilities:
        return table.assign(predicted=names[traces.logits.argmax(1)])
    odds = np.exp(traces.logits / 16)
    columns = {f"p_{organ}": column for organ, column in zip(organs, odds.T / odds.sum(1), strict=True)}
    return table.assign(p_anomaly=0.99, **columns)


def run_decode(table, fit_table, *options, exit_code=0):
    """Run `nas decode`, and return its output and the table that it wrote."""
    table.to_csv("new.csv", index=False)
    if fit_table is not None:
        fit_table.to_csv("fit.csv", index=False)
        options = ("--fit", "fit.csv", *options)
    result = CliRunner().invoke(main, ["decode", "new.csv", "--out", "out.csv", *options])
    assert result.exit_code == exit_code, result.exception or result.output
    return result.output, None if exit_code else pd.read_csv("out.csv")


def get_warnings(**options):
    """Decode the files of the latest `run_decode` through the API, and return the warnings by code."""
    return {warning.code: warning for warning in decode_file(Path("new.csv"), out=Path("api.csv"), **options).warnings}


def replace_cell(table, column, value):
    """Set `column` in the fourth data row, which is row 5 of the file."""
    return table.assign(**{column: table[column].astype(object).mask(table.index == 3, value)})


@pytest.mark.parametrize("probabilities", [False, True])
def test_output_adds_two_columns(probabilities):
    table = build_table(1, probabilities=probabilities)
    _, output = run_decode(table, build_table(0, probabilities=probabilities))
    assert list(output.columns[-2:]) == ["decoded", "transmit"]
    assert output[["study", "frame", "organ"]].equals(table[["study", "frame", "organ"]])
    assert set(output.transmit) == {0, 1}


@pytest.mark.parametrize("probabilities", [False, True])
def test_json_metrics_match_output(probabilities):
    table = build_table(1, probabilities=probabilities)
    text, output = run_decode(table, build_table(0, probabilities=probabilities), "--json")
    metrics = json.loads(text)
    assert metrics["accuracy"] == pytest.approx((output.decoded == output.organ).mean())
    assert metrics["accuracy"] > metrics["raw_accuracy"]
    inside = output[output.organ == "small intestine"]
    assert metrics["coverage"] == pytest.approx(inside.groupby("study").transmit.mean().mean())
    assert metrics["coverage"] > 0.98


def test_decisions_are_independent_of_row_order_and_labels():
    _, expected = run_decode(build_table(1), build_table(0))
    shuffled = build_table(1).drop(columns="organ").sample(frac=1, random_state=0)
    _, output = run_decode(shuffled, build_table(0))
    columns = ["frame", "decoded", "transmit"]
    assert np.array_equal(output[columns], expected.loc[shuffled.index, columns])


@pytest.mark.parametrize(("options", "lag"), [(["--offline"], None), (["--lag", "5"], 5)])
def test_viterbi_options(options, lag):
    table = build_table(1)
    fit_table = build_table(0)
    _, output = run_decode(table, fit_table, *options)
    hmm = fit_hmm_emissions(
        fit_table.predicted.map(ORGANS.index).to_numpy(), fit_table.organ.map(ORGANS.index).to_numpy(), 5
    )
    expected = decode_viterbi(hmm, table.predicted.map(ORGANS.index).to_numpy(), table.study.to_numpy(), lag=lag)
    assert output.decoded.map(ORGANS.index).tolist() == expected.tolist()
    assert output.transmit.tolist() == (expected == 3).tolist()


@pytest.mark.parametrize("with_fit", [False, True])
def test_labels_of_decoded_study_are_ignored(with_fit):
    table = build_table(1, study_count=8)
    study_mask = table.study == "s1-2"
    relabelled = table.assign(organ=table.organ.mask(study_mask, "colon"))
    _, expected = run_decode(table, table if with_fit else None)
    text, output = run_decode(relabelled, relabelled if with_fit else None)
    assert output[study_mask][["decoded", "transmit"]].equals(expected[study_mask][["decoded", "transmit"]])
    assert get_warnings(fit=Path("fit.csv") if with_fit else None)["cross_fitted"].text in text


@pytest.mark.parametrize(
    "organs", [("Oesophagus", "Stomach", "Small_Bowel", "Colon"), ("stomach", "duodenum", "small intestine", "cecum")]
)
def test_organ_order_is_inferred(organs):
    text, output = run_decode(build_table(1, organs=organs), build_table(0, organs=organs).iloc[::-1])
    assert ", ".join(organs) in text
    assert (output.decoded == output.organ).mean() > 0.9


def test_organs_option_names_numbered_organs():
    table, fit_table = (build_table(seed, organs=tuple("01234")) for seed in (1, 0))
    _, output = run_decode(table, fit_table, "--organs", ", ".join(ORGANS))
    assert (output.decoded.map(ORGANS.index) == output.organ).mean() > 0.9


def test_unfitted_decoder_is_reported():
    text, output = run_decode(build_table(1).drop(columns="organ"), None)
    assert get_warnings()["unfitted_decoder"].text in text
    assert set(output.transmit) == {0, 1}


def test_inference_energy_enables_replay():
    text, _ = run_decode(build_table(1), build_table(0), "--inference-uj", "100000")
    warnings = get_warnings(fit=Path("fit.csv"), inference_uj=100_000)
    assert "Timer only" in text
    assert "0.5 s" in warnings["assumed_clock"].text
    assert warnings["assumed_clock"].text in text
    assert warnings["send_all_cheaper"].text in text


@pytest.mark.parametrize(
    ("modify", "options", "expected"),
    [
        (lambda table: table.drop(columns="frame"), [], "new.csv: no column named frame"),
        (lambda table: table.drop(columns="predicted"), [], "new.csv: no column named predicted"),
        (lambda table: table[:0], [], "no rows"),
        (lambda table: replace_cell(table, "frame", 0), [], "row 5: frame is '0'"),
        (lambda table: replace_cell(table, "study", ""), [], "row 5: study is empty"),
        (lambda table: replace_cell(table, "predicted", ""), [], "row 5: predicted is empty"),
        (lambda table: replace_cell(table, "predicted", "stomache"), [], "row 5: predicted is 'stomache'"),
        (lambda _: replace_cell(build_table(1, probabilities=True), "p_colon", 7), [], "row 5: p_colon is '7'"),
        (lambda _: replace_cell(build_table(1, probabilities=True), "p_colon", ""), [], "row 5: p_colon is empty"),
        (lambda table: table, ["--organs", "stomach,colon"], "--organs"),
        (lambda table: table, ["--coverage", "99.5"], "coverage is 99.5"),
        (lambda table: table, ["--offline", "--lag", "3"], "--offline, --lag"),
        (lambda table: table, ["--out", "fit.csv"], "fit.csv: it is an input"),
        (lambda _: build_table(0), ["--inference-uj", "5"], "'s0-0'"),
    ],
)
def test_invalid_input_is_named(modify, options, expected):
    text, _ = run_decode(modify(build_table(1)), build_table(0), *options, exit_code=2)
    assert expected in text


def test_fit_file_requires_labels():
    text, _ = run_decode(build_table(1), build_table(0).drop(columns="organ"), exit_code=2)
    assert "fit.csv: no frame has a true organ" in text


def test_decode_does_not_import_torch():
    script = "import sys, nas.temporal.decode_file, nas.scoring.metrics; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_firmware_columns_are_kept():
    table = build_table(1).assign(decoded="colon", transmit=0)
    _, output = run_decode(table, build_table(0))
    assert output[["decoded", "transmit"]].equals(table[["decoded", "transmit"]])
    assert (output.decoded_2 == output.organ).mean() > 0.9
    assert output.transmit_2.any()


def test_labels_of_the_same_patient_are_ignored():
    table = build_table(1, study_count=8)
    table["patient"] = table.study.str[-1].astype(int) // 2
    _, expected = run_decode(table, None)
    _, output = run_decode(table.assign(organ=table.organ.mask(table.study == "s1-1", "colon")), None)
    columns = ["decoded", "transmit"]
    assert output[table.patient == 0][columns].equals(expected[table.patient == 0][columns])


@pytest.mark.parametrize("name", ["notes.csv", "out.json"])
def test_users_file_and_wrong_extension_are_rejected(name):
    build_table(1).to_csv("new.csv", index=False)
    Path("notes.csv").write_text("mine")
    assert CliRunner().invoke(main, ["decode", "new.csv", "--out", name]).exit_code == 2
    assert Path("notes.csv").read_text() == "mine"
