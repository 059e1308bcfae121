import re

from nas.cli import display
from tests.helpers.processes import wait_until


def test_log_repeats_stage_and_estimate_while_idle(monkeypatch, capsys):
    monkeypatch.setattr(display, "LOG_SECONDS", 0.01)
    lines = []

    def has_three_stage_lines():
        lines.extend(line for line in capsys.readouterr().err.splitlines() if line.startswith("Finalists"))
        return len(lines) >= 3

    with display.display_progress() as progress:
        progress.estimate_remaining(3600)
        progress.advance("Finalists", 0, 16)
        wait_until(has_three_stage_lines)
    assert all(re.fullmatch(r"Finalists: 0 of 16 \(\d+ s; about 60 min left in all\)", line) for line in lines)
