import csv

import pytest

from nas.cost.cost import Cost
from nas.errors import UserError
from nas.run.log import Trial, TrialLog, format_trial_id
from nas.space.space import load_space

SPACE = load_space("mobilenetv3_small")


def make_trial(number, **result) -> Trial:
    choices = SPACE.get_smallest_choices()
    return Trial(
        number=number,
        id=format_trial_id(number),
        choices=choices,
        architecture=SPACE.build_architecture(choices),
        cost=Cost(params=1, macs=2, latency_ms=0.1 + 0.2, sram_kib=4, flash_kib=5, energy_uj=6),
        **result or {"score": 1 / 3, "tasks": {"organ": 0.5}},
    )


def read_csv_rows(log: TrialLog):
    with log.csv_path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_trials_round_trip_in_number_order(tmp_path):
    log = TrialLog(tmp_path)
    assert log.read_trials() == []
    for number in (1, 0, 2):
        log.append_trial(make_trial(number))
    assert TrialLog(tmp_path).read_trials() == [make_trial(0), make_trial(1), make_trial(2)]
    assert [row["id"] for row in read_csv_rows(log)] == ["t001", "t000", "t002"]


@pytest.mark.parametrize("lost_bytes", [1, 2, 500])
def test_truncated_line_is_ignored_then_replaced(tmp_path, lost_bytes):
    log = TrialLog(tmp_path)
    log.append_trial(make_trial(0))
    log.append_trial(make_trial(1))
    truncated = log.path.read_bytes()[:-lost_bytes]
    log.path.write_bytes(truncated)
    resumed = TrialLog(tmp_path)
    assert resumed.read_trials() == [make_trial(0)]
    assert log.path.read_bytes() == truncated
    resumed.append_trial(make_trial(2))
    assert resumed.read_trials() == [make_trial(0), make_trial(2)]
    assert [row["id"] for row in read_csv_rows(log)] == ["t000", "t002"]


def test_damaged_line_error_names_line(tmp_path):
    log = TrialLog(tmp_path)
    log.path.write_bytes(b"\xff{\n" + make_trial(1).model_dump_json().encode() + b"\n")
    with pytest.raises(UserError, match=r"trials\.jsonl: line 1"):
        log.read_trials()


def test_csv_gains_task_columns_after_failed_first_trial(tmp_path):
    log = TrialLog(tmp_path)
    log.append_trial(make_trial(0, status="failed", error="error"))
    log.append_trial(make_trial(1))
    failed, succeeded = read_csv_rows(log)
    assert failed["score"] == ""
    assert (float(succeeded["score"]), succeeded["score_organ"], succeeded["resolution"]) == (1 / 3, "0.5", "32")


def test_csv_escapes_formulas_and_line_breaks(tmp_path):
    log = TrialLog(tmp_path)
    log.append_trial(make_trial(0, status="failed", error='=SUM(A1), "größe"\nmore'))
    assert read_csv_rows(log)[0]["error"] == '\'=SUM(A1), "größe" more'
