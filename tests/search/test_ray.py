"""Real Ray, always inside namespaces with only a loopback network and only their own processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.processes import find_isolation_prefix

ROOT = Path(__file__).parents[2]


def run_scenario(scenario, directory):
    """Run `check_<scenario>` of `ray_scenarios` in isolation, and return its output."""
    prefix = find_isolation_prefix()
    if not prefix:
        pytest.skip("needs `unshare`, `ip` and permission to create namespaces")
    (directory / "home").mkdir()
    # No Ray setting is inherited, so the product must set them itself.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RAY_") and "proxy" not in name.lower()
    }
    environment["HOME"] = str(directory / "home")
    environment["MPLCONFIGDIR"] = str(directory / "matplotlib")  # importing the search would create it in HOME
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    command = [*prefix, sys.executable, "-m", "tests.helpers.ray_scenarios", f"check_{scenario}", str(directory)]
    result = subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=900)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    return output


@pytest.mark.slow
def test_local_ray_is_private_and_silent(tmp_path):
    assert run_scenario("privacy", tmp_path) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "guarded_tuner",
        "dead_workers",
        "dead_trials",
        "hung_jobs",
        "callbacks",
        "killed_search",
        "killed_command",
        "full_disk",
        "shared_gpu",
        "two_gpus",
        "cluster",
    ],
)
def test_scenario(scenario, tmp_path):
    run_scenario(scenario, tmp_path)
