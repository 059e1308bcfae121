from pathlib import Path

import pytest

from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.records import Front
from tests.helpers.report_runs import INJECTION_NAME, INJECTION_TASKS, write_float_only_run, write_search_run


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory) -> Path:
    path = write_search_run(tmp_path_factory.mktemp("runs") / "finished")
    write_report([path], names=True)
    return path


@pytest.fixture(scope="session")
def finished_front(finished_run) -> Front:
    return Run(finished_run).read_front()


@pytest.fixture(scope="session")
def float_only_run(tmp_path_factory) -> Path:
    return write_float_only_run(tmp_path_factory.mktemp("runs") / "float")


@pytest.fixture(scope="session")
def injection_run(tmp_path_factory) -> Path:
    """A run whose directory, study, task and class names contain markup."""
    path = tmp_path_factory.mktemp("runs") / "<i> it's $1"
    write_search_run(path, tasks=INJECTION_TASKS, name=INJECTION_NAME, trial_count=3, finalist_count=2, study_count=4)
    write_report([path], names=True)
    return path
