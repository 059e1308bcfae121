import pytest

from nas.data.simulator import simulate


@pytest.fixture(scope="session")
def manifest_path(tmp_path_factory):
    """The manifest of a few short simulated studies."""
    return simulate(tmp_path_factory.mktemp("studies"), studies=8, frames=40)
