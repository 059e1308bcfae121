"""Workers in this process, worker options, and the guard's environment."""

import os
import sys
from unittest.mock import patch

import platformdirs
import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

from nas.data import parallel
from nas.errors import UserError
from nas.files import get_data_directory, resolve_cache_directory
from nas.search.guard import guarded
from nas.search.search import SearchConfig, open_workers
from nas.search.workers import Failure
from nas.training import watchdog
from tests.helpers.worker_jobs import run_faulty_search, run_faulty_trial


def divide_context(context, files, job):
    return context / job


@pytest.fixture
def without_ray(monkeypatch):
    """MIRP imports Ray, so a radiomics test may have imported it in this process."""
    for name in [name for name in sys.modules if name.split(".")[0] == "ray"]:
        monkeypatch.delitem(sys.modules, name)


def test_inline_workers_return_results_and_failures(without_ray):
    with open_workers(SearchConfig(workers=0)) as workers:
        results = dict(workers.map_jobs(divide_context, 6, {}, [3, 0, 2]))
    assert (results[3], results[2]) == (2, 3)
    assert isinstance(results[0], Failure)
    assert "in divide_context" in results[0].traceback
    assert 'File "workers.py"' in results[0].traceback  # without its directory
    assert "ray" not in sys.modules


def test_hung_inline_trial_fails_and_search_continues(tmp_path):
    def run_and_restore_timeout(*arguments):
        with patch.object(watchdog, "TIMEOUT_SECONDS", watchdog.TIMEOUT_SECONDS):
            return run_faulty_trial(*arguments)

    faults = ["none", "hang_python", "none"]
    reason, trials = run_faulty_search(tmp_path / "run", 3, faults, function=run_and_restore_timeout)
    assert reason == "done"
    assert [trial.status for trial in trials] == ["ok", "failed", "ok"]
    assert trials[1].error.startswith("HangError")
    assert "20 min" in trials[1].error


@pytest.mark.parametrize(
    "options", [{"workers": -1}, {"workers": 0, "address": "auto"}, {"address": "ray://127.0.0.1:1"}]
)
def test_invalid_worker_options_are_rejected(options):
    with pytest.raises(UserError, match=r"--workers|--address"):
        open_workers(SearchConfig(**options))


@pytest.mark.parametrize(
    ("cpu_limit", "memory_limit", "gpu_count", "expected"),
    [("max 100000", "max", 0, 16), ("250000 100000", "max", 0, 2), ("max 1", 4 << 30, 0, 2), ("max 1", "max", 2, 8)],
)
def test_default_worker_count_respects_cgroup(tmp_path, monkeypatch, cpu_limit, memory_limit, gpu_count, expected):
    (tmp_path / "cpu.max").write_text(f"{cpu_limit}\n")
    (tmp_path / "memory.max").write_text(f"{memory_limit}\n")
    monkeypatch.setattr(parallel, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    memory = parallel.psutil.virtual_memory()._replace(total=64 << 30)
    monkeypatch.setattr(parallel.psutil, "virtual_memory", lambda: memory)
    assert parallel.count_local_workers(gpus=gpu_count) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/jobs/1/step", {"jobs/1/cpu.max": "300000 100000", "jobs/1/step/cpu.max": "max 100000"}, 3),
        ("0::/jobs/1", {"jobs/memory.max": 4 << 30, "jobs/1/memory.max": 32 << 30}, 2),
        ("4:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": 200, "cpu,cpuacct/a/cpu.cfs_period_us": 50}, 4),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 500, "cpu/cpu.cfs_period_us": 100}, 5),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 16),
        (
            "3:memory:/a/b\n4:cpu:/c",
            {"memory/a/memory.limit_in_bytes": 8 << 30, "memory/c/memory.limit_in_bytes": 1},
            6,
        ),
    ],
)
def test_worker_count_respects_v1_and_nested_cgroups(tmp_path, monkeypatch, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(parallel, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(parallel, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    memory = parallel.psutil.virtual_memory()._replace(total=64 << 30)
    monkeypatch.setattr(parallel.psutil, "virtual_memory", lambda: memory)
    assert parallel.count_local_workers() == expected


@pytest.mark.parametrize("platform", [Unix, MacOS])
def test_guard_keeps_default_cache_and_data_directories(tmp_path, monkeypatch, without_ray, platform):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "NAS_CACHE_DIR", "NAS_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platformdirs, "PlatformDirs", platform)
    expected = platform("nas").user_cache_path, platform("nas").user_data_path
    with guarded():
        assert (resolve_cache_directory(), get_data_directory()) == expected


def test_guard_moves_home_but_not_caches(tmp_path, monkeypatch, without_ray):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with guarded() as directory:
        assert os.environ["HOME"] == str(directory)
        assert os.environ["XDG_CACHE_HOME"] == str(tmp_path / ".cache")


def test_guard_restores_environment_and_leaves_no_files(tmp_path, monkeypatch, without_ray):
    monkeypatch.setenv("HOME", str(tmp_path))
    original_environment = dict(os.environ)
    with guarded() as directory:
        pass
    assert dict(os.environ) == original_environment
    assert not directory.exists()
    assert not list(tmp_path.iterdir())
