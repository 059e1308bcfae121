import os
from pathlib import Path

import pytest

from tests.helpers.browser import open_chromium

# Tests import these libraries themselves, as oracles.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# The networks here are tiny, and threads that wait for each other crawl when tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The reasons for a skip that installing a package cannot remove.
EXPECTED_SKIP_REASONS = ("GPU", "NAS_REFERENCE_DATA", "namespaces")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail a test that is skipped for a missing tool.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        _, _, reason = report.longrepr
        if not any(expected in reason for expected in EXPECTED_SKIP_REASONS):
            report.outcome = "failed"
            report.longrepr = f"Unexpected skip. {reason}"
    return report


@pytest.fixture(scope="session")
def reference_data():
    """The directory of real labels, frames and measurements, which the project does not ship."""
    directory = os.environ.get("NAS_REFERENCE_DATA")
    if not directory:
        pytest.skip("NAS_REFERENCE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    """One Chromium for every test of a page."""
    with open_chromium(tmp_path_factory.mktemp("profile")) as session:
        yield session


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NAS_DATA_DIR", str(tmp_path_factory.mktemp("data")))  # for keys, and the digests of outputs
        patch.delenv("NAS_PATIENT_KEY", raising=False)
        yield
