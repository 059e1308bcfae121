import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from nas.temporal.battery import run_policy
from nas.temporal.decoder import decode_logits, find_small_intestine, fit_decoder
from nas.temporal.firmware import render_decoder_sources
from nas.temporal.forward_filter import BELIEF_ONE
from nas.temporal.policy import Policy, Schedule, forward_fill
from nas.temporal.traces import Traces
from tests.helpers.compilers import WARNINGS, run_tool, write_sources
from tests.helpers.galar import Galar
from tests.helpers.traces import remove_organs, simulate_hard_logits, simulate_soft_logits, simulate_traces

STRICT_C99 = ["-std=c99", *WARNINGS]
HARNESS = """
#include <stdio.h>
#include "nas_decoder.h"
int main(void) {
    nas_decoder decoder;
    int8_t row[3 + NAS_DECODER_ORGANS]; /* a start-of-study flag, two anomaly logits, the organ logits */
    nas_decoder_init(&decoder);
    while (fread(row, sizeof row, 1, stdin)) {
        if (row[0]) nas_decoder_init(&decoder);
        const bool captured = nas_decoder_wants_frame(&decoder);
        const bool classified = nas_decoder_wants_logits(&decoder);
        const nas_decision step = nas_decoder_step(&decoder, classified ? row + 3 : NULL, classified ? row + 1 : NULL);
#if NAS_SMALL_INTESTINE < 0
        const uint32_t belief = 0;
#else
        const uint32_t belief = decoder.belief[NAS_SMALL_INTESTINE];
#endif
        const uint32_t output[] = {classified, step.organ, step.state, step.alarm, step.send, captured, belief};
        fwrite(output, sizeof output, 1, stdout);
    }
    return 0;
}
"""


def fit_policy(traces: Traces, **rules) -> Policy:
    mask = traces.frame_offsets % rules.get("stride", 1) == 0
    decoder = fit_decoder(traces.logits[mask], traces.targets[mask], traces.study[mask], traces.organs)
    return Policy(decoder=decoder, **rules)


def assert_c_matches_python(policy: Policy, traces: Traces, directory) -> Schedule:
    write_sources(render_decoder_sources(policy) | {"main.c": HARNESS}, directory)
    sanitiser_flags = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    run_tool("cc", *STRICT_C99, *sanitiser_flags, "-O1", "main.c", "nas_decoder.c", "-o", "run", cwd=directory)
    anomaly_logits = traces.anomaly_logits
    if anomaly_logits is None:
        anomaly_logits = np.zeros((len(traces.study), 2), np.int8)
    rows = np.column_stack([traces.frame_offsets == 0, anomaly_logits, traces.logits])
    output = subprocess.run([directory / "run"], input=rows.tobytes(), capture_output=True, check=True).stdout
    *decisions, belief = np.frombuffer(output, np.uint32).reshape(len(rows), -1).T

    schedule = run_policy(policy, traces)
    classified = schedule.classified
    captured = classified | schedule.sent
    expected = [classified, schedule.organ, schedule.state, schedule.alarm, schedule.sent, captured]
    assert np.array_equal(decisions, expected)
    if find_small_intestine(traces.organs) is not None:
        decoded = decode_logits(policy.decoder, traces.logits[classified], traces.study[classified])
        assert np.array_equal(belief, forward_fill(decoded.belief, classified))
    return schedule


@pytest.mark.parametrize(
    ("network", "rules"),
    [
        (simulate_hard_logits, {}),
        (simulate_soft_logits, {"stride": 7, "anomaly_threshold": -10, "alert_frames": 10, "send_before": True}),
        (simulate_soft_logits, {"stride": 2, "anomaly_threshold": -20, "send_alarms": False, "send_after": True}),
    ],
)
def test_c_matches_python(network, rules, tmp_path):
    policy = fit_policy(simulate_traces(0, network=network), threshold=BELIEF_ONE // 20, **rules)
    schedule = assert_c_matches_python(policy, simulate_traces(1, network=network), tmp_path)
    assert 0.5 < schedule.sent.mean() < 0.95


@pytest.mark.parametrize(
    ("has_organs", "rules"),
    [
        (True, {"send_intervals": (9, 5, 1), "stride": 2, "anomaly_threshold": -10, "alert_frames": 3}),
        (True, {"send_intervals": (None, 4, 7), "anomaly_threshold": -10, "send_alarms": False, "send_before": True}),
        (True, {"send_intervals": (None, 16, None), "stride": 3}),
        (False, {"send_intervals": (2, 8, None), "stride": 3, "anomaly_threshold": -10, "alert_frames": 2}),
    ],
)
def test_c_matches_python_under_triage(has_organs, rules, tmp_path):
    traces = simulate_traces(0, study_count=4)
    policy = fit_policy(traces, threshold=BELIEF_ONE // 20, **rules) if has_organs else Policy(**rules)
    schedule = assert_c_matches_python(policy, traces if has_organs else remove_organs(traces), tmp_path)
    assert 0.02 < schedule.sent.mean() < 0.6


@pytest.mark.parametrize("organs", [("stomach", "small bowel"), ("*/ a", "b", "c")])
def test_c_matches_python_on_other_organs(organs, tmp_path):
    traces = simulate_traces(0, organs=organs, lengths=(200,) * len(organs), network=simulate_soft_logits)
    threshold = 0 if find_small_intestine(organs) is None else BELIEF_ONE // 20
    assert_c_matches_python(fit_policy(traces, threshold=threshold), traces, tmp_path)


def test_c_matches_python_on_extreme_and_constant_logits(tmp_path):
    traces = simulate_traces(1, study_count=1, lengths=(60_000,) * 5)
    logits = np.random.default_rng(0).choice(np.array([-128, 0, 127], np.int8), traces.logits.shape)
    logits[20_000:120_000] = [-128, -128, -128, -128, 127]
    validation = simulate_traces(0, network=simulate_soft_logits, memory=1)
    policy = fit_policy(validation, threshold=1000, anomaly_threshold=255)
    assert_c_matches_python(policy, replace(traces, logits=logits, anomaly_logits=logits[:, :2]), tmp_path)


def test_c_matches_python_on_galar(reference_data, tmp_path):
    galar = Galar(reference_data)
    predictions = galar.simulate_predictions(0)
    policy = fit_policy(galar.build_traces(predictions, range(1, 61)), threshold=BELIEF_ONE // 20)
    assert_c_matches_python(policy, galar.build_traces(predictions, range(1, 81)), tmp_path)


@pytest.fixture(scope="module", params=["cortex-m0", "cortex-m4"])
def build_directory(request, tmp_path_factory):
    """A directory with `nas_decoder.o`, compiled for a Cortex-M together with one decoder's state."""
    directory = tmp_path_factory.mktemp(request.param)
    sources = render_decoder_sources(fit_policy(simulate_traces(0), threshold=1000, anomaly_threshold=3, stride=4))
    sources["nas_decoder.c"] += "nas_decoder state;\n"
    write_sources(sources, directory)
    flags = [f"-mcpu={request.param}", "-mthumb", "-Os", "-fstack-usage"]
    run_tool("arm-none-eabi-gcc", *STRICT_C99, *flags, "-c", "nas_decoder.c", cwd=directory)
    return directory


def test_cortex_m_flash_and_ram_are_small(build_directory):
    sizes = run_tool("arm-none-eabi-size", "nas_decoder.o", cwd=build_directory).splitlines()[1]
    text_bytes, data_bytes, bss_bytes = map(int, sizes.split()[:3])
    stack_lines = (build_directory / "nas_decoder.su").read_text().splitlines()
    stack_bytes = sum(int(line.split("\t")[1]) for line in stack_lines)
    assert text_bytes < 3 * 1024
    assert data_bytes + bss_bytes + stack_bytes < 512


def test_cortex_m_needs_no_heap_or_floating_point(build_directory):
    undefined_symbols = run_tool("arm-none-eabi-nm", "-uj", "nas_decoder.o", cwd=build_directory).split()
    assert all(re.fullmatch(r"memset|__aeabi_(uidiv|uldivmod|lmul)", name) for name in undefined_symbols)
