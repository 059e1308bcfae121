"""Energy and lesions under `capsule_triage`, and the multi-task paper's comparison, on simulated and assembled studies.

Assembled studies are made from flexible-endoscope stills.
"""

import pandas as pd

from benchmarks.support.assembled_studies import write_assembled_studies
from benchmarks.support.harness import load_or_run

TITLES = {"simulated": "Simulated studies", "assembled": "Studies assembled from flexible-endoscope stills"}
# The paper's 10 epochs at 224 px take hours on a CPU.
PAPER_OPTIONS = ("--resolution", 64, "--steps", 400)


def describe_candidate(candidate):
    """Return one row of the table: the test figures of `candidate`, beside those of a capsule without a network."""
    battery = candidate.test.battery
    return {
        "px": candidate.architecture.resolution,
        "µJ": candidate.cost.energy_uj,
        "frame interval": candidate.operating.policy.stride,
        "validation saving": candidate.validation.battery.saving,
        "score": candidate.test.score,
        "saving": battery.saving,
        "hours": battery.policy.battery_hours,
        "lesions": battery.anomalies.lesions,
        "sent": battery.anomalies.lesions_sent,
        "false alarms/h": battery.anomalies.false_alarms_per_hour,
        "N without a network": battery.interval_baseline.send_interval,
        "sent by every N-th": battery.interval_baseline.lesions_sent,
    }


def print_triage(name, *data_options):
    """Search `capsule_triage` with default settings, and print the front with its recommendation."""
    run, _ = load_or_run(f"battery/{name}", "search", "--budget", "capsule_triage", *data_options)
    front = run.read_front()
    table = pd.DataFrame({point.id: describe_candidate(point) for point in front.front}).T
    print(f"{TITLES[name]}, on test\n{table.round(3).to_string()}")
    print(f"best: {run.pick('best').id}; recommendation: {front.recommendation}", flush=True)


def print_paper_comparison():
    run, _ = load_or_run("battery/paper", "paper", "--data", write_assembled_studies(), *PAPER_OPTIONS)
    print(f"{TITLES['assembled']}, on test\n{pd.read_csv(run.path / 'tables.csv').round(3).to_string()}")


PARTS = {
    "simulated": lambda: print_triage("simulated"),
    "assembled": lambda: print_triage("assembled", "--data", write_assembled_studies()),
    "paper": print_paper_comparison,
}
