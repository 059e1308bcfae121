"""The decoders on simulated predictions over real Galar label sequences: fitted on studies 1-60, scored on 61-80."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from hmmlearn.hmm import CategoricalHMM

from benchmarks.support.harness import get_reference_directory
from nas.scoring.metrics import compute_pooled_metrics
from nas.temporal.battery import compute_transmission_metrics, replay, run_policy
from nas.temporal.capsule import load_capsule
from nas.temporal.decoder import (
    Hmm,
    cross_decode,
    decode_logits,
    decode_viterbi,
    find_small_intestine,
    fit_decoder,
    fit_hmm_emissions,
)
from nas.temporal.forward_filter import BELIEF_ONE
from nas.temporal.policy import Policy, choose_policy, choose_threshold
from nas.temporal.traces import Traces
from tests.helpers.galar import Galar

SEED_COUNT = 20
FIT_STUDIES = range(1, 61)
TEST_STUDIES = range(61, 81)
METRICS = ("macro_f1", "coverage", "worst_coverage", "withheld_share")
INFERENCE_UJ = (1.5, 230, 2_300, 23_000)  # a custom accelerator; then 10 ms, 100 ms and 1 s at 23 mW


def fit_decoders(traces: Traces) -> tuple[Policy, Hmm]:
    """Fit what `nas decode` fits to `traces`, except the energy replay, which a stride of 1 does not need."""
    arrays = (traces.logits, traces.targets, traces.study, traces.organs)
    policy = Policy(decoder=fit_decoder(*arrays), threshold=choose_threshold(traces, cross_decode(*arrays).belief))
    return policy, fit_hmm_emissions(traces.logits.argmax(axis=1), traces.targets, len(traces.organs))


def score_decoders(policy: Policy, hmm: Hmm, test: Traces) -> dict[str, list[float]]:
    """Return the METRICS of each decoder on `test`."""
    raw_organs = test.logits.argmax(axis=1)
    schedule = run_policy(policy, test)
    predictions = {
        "none": raw_organs,
        "paper, causal": decode_viterbi(hmm, raw_organs, test.study, lag=0),
        "paper, lag 300": decode_viterbi(hmm, raw_organs, test.study, lag=300),
        "paper, whole study": decode_viterbi(hmm, raw_organs, test.study),
        "default": schedule.organ,
    }
    rows = {}
    for name, organs in predictions.items():
        sent_mask = schedule.sent if name == "default" else organs == find_small_intestine(test.organs)
        transmission = compute_transmission_metrics(test, test.frame_counts * sent_mask)
        macro_f1 = compute_pooled_metrics(test.organs, test.targets, organs).macro_f1
        rows[name] = [macro_f1, transmission.coverage, transmission.worst_coverage, transmission.withheld_share]
    return rows


def measure_accuracy(galar: Galar) -> dict:
    """Return the mean METRICS over `seed_count` seeds, for each error model and decoder."""
    runs = defaultdict(list)
    for seed in range(SEED_COUNT):
        short_bursts = galar.simulate_predictions(seed)
        heavy_tails = galar.simulate_predictions(seed, "heavy")
        default_decoders = fit_decoders(galar.build_traces(short_bursts, FIT_STUDIES))
        cases = {
            "bursts of 50": (default_decoders, short_bursts),
            "bursts of 300, fitted on 50": (
                default_decoders,
                galar.simulate_predictions(seed, "300", study_ids=TEST_STUDIES),
            ),
            "heavy tails, fitted on 50": (default_decoders, heavy_tails),
            "heavy tails": (fit_decoders(galar.build_traces(heavy_tails, FIT_STUDIES)), heavy_tails),
        }
        for case, (decoders, predictions) in cases.items():
            for name, row in score_decoders(*decoders, galar.build_traces(predictions, TEST_STUDIES)).items():
                runs[case, name].append(row)
        print(f"seed {seed}: threshold {default_decoders[0].threshold / BELIEF_ONE:.3f}", file=sys.stderr)
    return report_means(runs)


def report_means(runs: dict[tuple[str, str], list]) -> dict:
    """Print the mean and standard error over seeds of each entry of `runs`, and return the means."""
    results: dict[str, dict] = defaultdict(dict)
    for (case, name), rows in runs.items():
        means = np.mean(rows, axis=0)
        errors = np.std(rows, axis=0) / np.sqrt(max(len(rows) - 1, 1))
        print(f"{case:<29}{name:<20}", *(f"{mean:.4f} ±{error:.4f}" for mean, error in zip(means, errors, strict=True)))
        results[case][name] = dict(zip(METRICS, means.round(5).tolist(), strict=True))
    return results


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the minimum CPU time of three calls of `function`, after a warm-up call that compiles."""
    function()
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return round(min(durations), 4)


def measure_speed(galar: Galar) -> dict:
    """Return the decoding times on all 80 studies."""
    traces = galar.build_traces(galar.simulate_predictions(0), [*FIT_STUDIES, *TEST_STUDIES])
    raw_organs = traces.logits.argmax(axis=1)
    decoder = fit_decoder(traces.logits, traces.targets, traces.study, traces.organs)
    hmm = fit_hmm_emissions(raw_organs, traces.targets, 5)
    reference = CategoricalHMM(5, n_features=5)
    reference.startprob_, reference.transmat_, reference.emissionprob_ = hmm.to_matrices()
    return {
        "frames": len(raw_organs),
        "default_s": measure_cpu_seconds(lambda: decode_logits(decoder, traces.logits, traces.study)),
        "viterbi_s": measure_cpu_seconds(lambda: decode_viterbi(hmm, raw_organs, traces.study)),
        "hmmlearn_s": measure_cpu_seconds(lambda: reference.decode(raw_organs[:, None], np.diff(traces.bounds))),
    }


def measure_battery(galar: Galar) -> dict:
    """Return the energy replays at seed 0, with policies chosen on the 38 studies from the test studies' device."""
    predictions = galar.simulate_predictions(0)
    capsule = load_capsule()
    fit_traces = galar.build_traces(predictions, range(1, 39))
    test_traces = galar.build_traces(predictions, TEST_STUDIES)
    results = {}
    for inference_uj in INFERENCE_UJ:
        policy = choose_policy(fit_traces, capsule, inference_uj=inference_uj)
        battery = replay(policy, test_traces, capsule, inference_uj=inference_uj)
        results[f"{inference_uj:g} uJ"] = battery.policy.model_dump() | {"stride": policy.stride}
    results |= {"timer": battery.timer.model_dump(), "send all": battery.send_all.model_dump()}
    keys = ("stride", "energy_per_study_j", "coverage", "worst_coverage", "withheld_share", "entry_delay_s")
    for name, row in results.items():
        print(f"{name:<10}", *(f"{key} {row[key]:.4g}" for key in keys if key in row), sep="  ")
    return results


PARTS = {
    "accuracy": lambda: measure_accuracy(Galar(get_reference_directory())),
    "speed": lambda: measure_speed(Galar(get_reference_directory())),
    "battery": lambda: measure_battery(Galar(get_reference_directory())),
}
