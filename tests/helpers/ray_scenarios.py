"""What `test_ray.py` runs inside its namespaces: `python -m tests.helpers.ray_scenarios FUNCTION DIRECTORY`."""

import json
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog
from nas.search.guard import create_private_directory, guarded
from nas.search.search import SearchConfig, open_workers
from nas.training.device import count_local_gpus
from tests.helpers.layouts import write_manifest
from tests.helpers.processes import wait_until
from tests.helpers.synthetic_search import (
    NARROW_SPACE,
    TINY_SPACE,
    SyntheticObjective,
    run_synthetic_search,
    summarise_trials,
)
from tests.helpers.worker_jobs import describe_worker, inject_fault, run_faulty_search

TRIAL_COUNT = 14
SCENARIO_COMMAND = [sys.executable, "-m", "tests.helpers.ray_scenarios"]


def start_workers(*, count=None, gpu=False, **options):
    return open_workers(SearchConfig(workers=count, cpu=not gpu, **options))


def run_search(directory, workers, *, seconds=0.0, **options):
    objective = SyntheticObjective(NARROW_SPACE, seconds=seconds, start_log=directory / "starts")
    _, trials = run_synthetic_search(directory, TRIAL_COUNT, objective, workers=workers, **options)
    return summarise_trials(trials)


def run_reference_search(directory):
    return run_search(directory / "reference", None)


def read_trial_starts(directory):
    """Return the choices and the process id of each trial that started."""
    path = directory / "starts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def describe_workers(workers, directory, files=None, count=None):
    """Run `count` jobs at once, by default one on every worker, and return their descriptions."""
    count = count or workers.count
    return [worker for _, worker in workers.map_jobs(describe_worker, (directory, count), files or {}, range(count))]


def list_other_processes():
    return [
        process
        for process in psutil.process_iter(["status"])
        if process.pid != os.getpid() and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def find_processes(text):
    """Return the other processes whose command line contains `text`."""
    return [process for process in list_other_processes() if text in " ".join(process.cmdline())]


def wait_for_all_exits():
    wait_until(lambda: not list_other_processes(), seconds=30)


def count_unroutable_packets():
    """Return how often the kernel has found no route, as it does for any address beyond loopback."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


@contextmanager
def assert_no_egress():
    """Yield a proxy's URL, and fail if the block connects to it, tries another route, or writes to HOME."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        os.environ.update(dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), url))
        home = Path.home()
        initial_count = count_unroutable_packets()
        yield url
        assert not select.select([proxy], [], [], 0)[0], "a process connected to the proxy"
        assert count_unroutable_packets() == initial_count
        assert not list(home.iterdir())


def assert_loopback_only(ray_directory):
    # Ray writes this line just after the point at which it would have queried the metadata addresses.
    wait_until(
        lambda: any("Usage reporting is disabled" in log.read_text() for log in ray_directory.rglob("dashboard*.log"))
    )
    listeners = [connection for connection in psutil.net_connections() if connection.status == psutil.CONN_LISTEN]
    addresses = {listener.laddr.ip for listener in listeners}
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, addresses


def check_privacy(directory):
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "1", "RAY_AUTH_MODE": "disabled", "OMP_NUM_THREADS": "8"}
    (directory / "pixels").write_bytes(b"frames")
    with assert_no_egress() as proxy_url:
        original_environment = dict(os.environ)
        with start_workers(count=2) as workers:
            worker, _ = describe_workers(workers, directory / "barrier", {"pixels": Path("pixels")})
            environment = worker["env"]
            assert environment["http_proxy"] == proxy_url
            assert environment["OMP_NUM_THREADS"] == "1"
            assert environment["RAY_AUTH_MODE"] == "token"
            assert environment["CUDA_VISIBLE_DEVICES"] == ""
            assert worker["files"]["pixels"][0] == directory / "pixels"
            assert run_search(directory / "run", workers) == run_reference_search(directory)
            assert_loopback_only(Path(environment["HOME"]))
    assert len({pid for _, pid in read_trial_starts(directory / "run")}) <= 2
    wait_for_all_exits()
    assert not Path(environment["HOME"]).exists()
    assert original_environment.items() <= os.environ.items()
    assert "RAY_AUTH_TOKEN" not in os.environ


def check_callbacks(directory):
    """The user imports Ray first, with unsafe settings, and searches twice."""
    os.environ["RAY_AUTH_MODE"] = "disabled"
    from ray import tune
    from ray.tune.logger import TBXLoggerCallback

    class Recorder(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            results[str(trial)] = trial.config, result["score"], result["latency_ms"], result["tasks"]

    with assert_no_egress():
        for run_directory in (directory / "first", directory / "second"):
            results = {}
            with start_workers(count=2, out=run_directory, callbacks=[Recorder(), TBXLoggerCallback()]) as workers:
                run_search(run_directory, workers)
                worker, _ = describe_workers(workers, run_directory / "barrier")
                assert worker["env"]["RAY_AUTH_MODE"] == "token"
                assert_loopback_only(Path(worker["env"]["HOME"]))
            assert results == {
                trial.id: (trial.choices, trial.score, trial.cost.latency_ms, trial.tasks)
                for trial in TrialLog(run_directory).read_trials()
            }
            events = [path.read_bytes() for path in run_directory.glob("tune/t*/events.out.tfevents.*")]
            assert len(events) == TRIAL_COUNT
            assert all(b"ray/tune/score" in content for content in events)


def check_guarded_tuner(directory):
    with assert_no_egress(), guarded() as storage_directory:
        import ray
        from ray import tune

        ray.init(num_cpus=1, include_dashboard=False)
        run_config = tune.RunConfig(storage_path=str(storage_directory), verbose=0)
        results = tune.Tuner(lambda _: {"score": 1}, run_config=run_config).fit()
        assert results[0].metrics["score"] == 1
        assert ray.cluster_resources()["object_store_memory"] <= 256 << 20
        assert_loopback_only(storage_directory)
        ray.shutdown()


def check_dead_workers(directory):
    from nas.search.worker_pool import WORKER_DIED  # imports Ray, which other scenarios need to import later

    faults = ["kill_once", "kill", "none"]
    with start_workers(count=2) as workers:
        results = dict(workers.map_jobs(inject_fault, directory, {}, faults))
        assert isinstance(results["kill_once"], int)
        assert results["kill"] == WORKER_DIED
        assert [(directory / fault).read_text() for fault in faults] == ["xx", "xxx", "x"]
        with pytest.raises(OSError, match="No space"):
            list(workers.map_jobs(inject_fault, directory, {}, ["disk_full"]))
        [(_, failure)] = workers.map_jobs(inject_fault, directory, {}, ["cuda_error"])
        pids = [worker["pid"] for worker in describe_workers(workers, directory / "barrier")]
        assert int(failure.error.split()[-1]) not in pids


def check_dead_trials(directory):
    from nas.search.worker_pool import WORKER_DIED  # imports Ray, which other scenarios need to import later

    with start_workers(count=1) as workers:
        _, trials = run_faulty_search(directory / "run", 2, ["kill", "none", "kill", "kill", "kill"], workers=workers)
        assert [trial.status for trial in trials] == ["ok", "failed"]
        assert trials[1].error == WORKER_DIED.error
        with pytest.raises(OSError, match="No space"):
            run_faulty_search(directory / "full_run", 2, ["disk_full"], workers=workers)
    assert not TrialLog(directory / "full_run").read_trials()


def check_hung_jobs(directory):
    """The only worker hangs in Python, or in native code with and without the GIL."""
    from nas.search.worker_pool import WORKER_DIED  # imports Ray, which other scenarios need to import later

    faults = ["hang_python", "none", "hang_native", "hang_with_gil", "hang_native", "none"]
    with start_workers(count=1) as workers:
        _, trials = run_faulty_search(directory / "run", 4, faults, workers=workers)
        assert [trial.status for trial in trials] == ["failed", "ok", "failed", "ok"]
        assert trials[0].error.startswith("HangError")
        assert trials[2].error == WORKER_DIED.error
        results = dict(workers.map_jobs(inject_fault, directory, {}, ["hang_native", "hang_python", "none"]))
        assert "in _simulate_hang" in results["hang_python"].traceback
        assert results["hang_native"] == WORKER_DIED
        hung_pids = set(map(int, (directory / "hung_pids").read_text().split()))
        assert len(hung_pids) == 8
        assert results["none"] not in hung_pids
        wait_until(lambda: not hung_pids & {process.pid for process in list_other_processes()})


def run_interruptible_search(directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    with suppress(KeyboardInterrupt), start_workers(count=2) as workers:
        run_search(directory, workers, seconds=0.5)


def check_killed_search(directory):
    run_directory = directory / "run"
    log = TrialLog(run_directory)
    faults = [
        (signal.SIGKILL, lambda: any(process.name() == "gcs_server" for process in list_other_processes())),
        (signal.SIGKILL, lambda: len(log.read_trials()) >= 3),
        (signal.SIGINT, lambda: len(log.read_trials()) >= 8),
    ]
    snapshots = []
    for signal_number, condition in faults:
        command = [*SCENARIO_COMMAND, "run_interruptible_search", run_directory]
        process = subprocess.Popen(command, start_new_session=True)
        wait_until(condition)
        [cleanup_process] = find_processes("search/guard.py")
        ray_directory = Path(cleanup_process.cmdline()[-1])
        os.killpg(process.pid, signal_number)
        process.wait()
        wait_for_all_exits()
        assert not ray_directory.exists()
        snapshots.append(([trial.choices for trial in log.read_trials()], len(read_trial_starts(run_directory))))
    with start_workers(count=0) as workers:
        assert run_search(run_directory, workers) == run_reference_search(directory)
    for finished_choices, start_count in snapshots:
        assert not any(choices in finished_choices for choices, _ in read_trial_starts(run_directory)[start_count:])


def build_search_arguments(directory):
    """Write a tiny space and data set to `directory`, and return the arguments of a search on them."""
    (directory / "space.yaml").write_text(TINY_SPACE)
    inputs = ["--data", str(write_manifest(directory / "data")), "--space", str(directory / "space.yaml")]
    return ["search", "--budget", "capsule_1M", "--weights", "none", "--cpu", *inputs]


def check_killed_command(directory):
    """`nas search` on Ray, killed in each stage, ends with the front of an uninterrupted search."""
    command = [sys.executable, "-m", "nas", *build_search_arguments(directory)]
    command += ["--steps", "400", "--trials", "10", "--workers", "2", "--out"]
    run = Run(directory / "run")
    reference_run = Run(directory / "reference")
    conditions = [
        run.find_parents,
        lambda: len(TrialLog(run.path).read_trials()) >= 3,
        lambda: any(run.path.glob("weights/t*")),
    ]
    os.environ |= {"XDG_CACHE_HOME": str(directory / "cache"), "XDG_CONFIG_HOME": str(directory / "config")}
    with assert_no_egress():
        for condition in conditions:
            process = subprocess.Popen([*command, run.path], start_new_session=True)
            wait_until(condition, seconds=300)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            wait_for_all_exits()
        subprocess.run([*command, run.path], check=True)
        subprocess.run([*command, reference_run.path], check=True)
    wait_for_all_exits()
    assert run.read_front() == reference_run.read_front()


def check_full_disk(directory):
    """The disk of the run and the cache fills in each stage. With free space, the same command resumes."""
    disk = directory / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
    os.environ["NAS_CACHE_DIR"] = str(disk / "cache")
    arguments = [*build_search_arguments(directory), "--steps", "16", "--trials", "8", "--workers", "0", "--out"]

    def resize_disk(size):
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)

    def invoke_search(run: Run, *, full_stage=None):
        def fill_disk(_, stage, done, total):
            if stage == full_stage:
                resize_disk(max(shutil.disk_usage(disk).used, 1))

        resize_disk("1g")
        with patch("nas.cli.display._TerminalProgress.advance", fill_disk):
            return CliRunner().invoke(main, [*arguments, str(run.path)])

    run = Run(disk / "run")
    reference_run = Run(directory / "reference")
    trials: list[Trial] = []
    for stage in ("Reading frames", "Caching train frames", "Parents", "Trials", "Finalists", "Testing"):
        result = invoke_search(run, full_stage=stage)
        assert result.exit_code == 2, (stage, result.output, result.exception)
        assert str(disk) in result.output
        assert "free" in result.output, result.output
        assert TrialLog(run.path).read_trials()[: len(trials)] == trials
        trials = TrialLog(run.path).read_trials()
    assert invoke_search(run).exit_code == invoke_search(reference_run).exit_code == 0
    assert run.read_front() == reference_run.read_front()
    assert TrialLog(run.path).read_trials() == trials
    assert [trial.status for trial in trials] == ["ok"] * 8


@contextmanager
def start_gpu_workers(worker_count, gpu_count):
    """Ray only accounts for GPUs, so they need not exist."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with (
        patch(f"nas.search.search.{count_local_gpus.__name__}", lambda: gpu_count),
        start_workers(count=worker_count, gpu=True) as workers,
    ):
        yield workers


def check_shared_gpu(directory):
    with start_gpu_workers(3, gpu_count=1) as workers:
        descriptions = describe_workers(workers, directory / "barrier")
    assert [worker["env"]["CUDA_VISIBLE_DEVICES"] for worker in descriptions] == ["0"] * 3


def check_two_gpus(directory):
    """Two jobs at a time use both GPUs, and each worker process keeps one GPU."""
    gpus_by_pid = defaultdict(set)
    with start_gpu_workers(4, gpu_count=2) as workers:
        describe_workers(workers, directory / "barrier")
        for repeat in range(6):
            descriptions = describe_workers(workers, directory / str(repeat), count=2)
            assert {worker["env"]["CUDA_VISIBLE_DEVICES"] for worker in descriptions} == {"0", "1"}
            for worker in descriptions:
                gpus_by_pid[worker["pid"]].add(worker["env"]["CUDA_VISIBLE_DEVICES"])
    assert all(len(gpus) == 1 for gpus in gpus_by_pid.values())


def start_node(*options, prefix=()):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
    command += ["--object-store-memory=100000000", *options]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    node = subprocess.Popen([*prefix, *command], stdout=subprocess.PIPE, text=True, env=environment)
    assert any("Ray runtime started" in line for line in node.stdout)
    return psutil.Process(node.pid)


def join_cluster(address):
    with start_workers(address=str(address)):
        pass


def check_cluster(directory):
    """Two nodes, of which the second cannot see the data directory."""
    address = "127.0.0.2:6390"
    data_directory = directory / "data"
    data_directory.mkdir()
    (data_directory / "pixels.npy").write_bytes(secrets.token_bytes(40 << 20))
    with guarded(), create_private_directory() as ray_directory:  # `ray start` has no guard of its own
        del os.environ["RAY_ADDRESS"]
        os.environ |= {"NAS_CACHE_DIR": str(directory / "cache"), "RAY_health_check_period_ms": "1000"}
        head_options = ["--head", "--node-ip-address=127.0.0.2", "--port=6390", "--include-dashboard=false"]
        start_node(*head_options, f"--temp-dir={ray_directory}")
        hide_data = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none "{data_directory}" && exec "$@"', "sh"]
        prefix = ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1", *hide_data]
        second_node = start_node(f"--address={address}", "--node-ip-address=127.0.0.3", prefix=prefix)
        assert_wrong_token_is_rejected(address)
        assert_files_reach_both_nodes(directory, address, data_directory / "pixels.npy")
        assert_search_survives_node_loss(directory, address, second_node)


def assert_wrong_token_is_rejected(address):
    environment = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    result = subprocess.run([*SCENARIO_COMMAND, "join_cluster", address], env=environment, capture_output=True)
    assert b"with its token" in result.stderr


def assert_files_reach_both_nodes(directory, address, path):
    with start_workers(address=address, gpu=True) as workers:  # the cluster has no GPU, so its CPUs are used
        descriptions = describe_workers(workers, directory / "barrier", {"pixels": path})
    files = [worker["files"]["pixels"] for worker in descriptions]
    assert [content == path.read_bytes() for _, content in files] == [True, True]
    assert sorted(worker_path == path for worker_path, _ in files) == [False, True]
    assert not list((directory / "cache").iterdir())
    wait_until(lambda: not find_processes("FileCache"), seconds=30)


def assert_search_survives_node_loss(directory, address, node):
    run_directory = directory / "run"
    lost_trials = []

    def kill_node_during_trial(finished_trial):
        if finished_trial.number < 4 or lost_trials:
            return
        processes = [node, *node.children(recursive=True)]
        pids = {process.pid for process in processes}
        finished_choices = [trial.choices for trial in TrialLog(run_directory).read_trials()]
        for choices, pid in read_trial_starts(run_directory):
            if pid in pids and choices not in finished_choices:
                lost_trials.append(choices)
        if lost_trials:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    with start_workers(address=address) as workers:
        describe_workers(workers, directory / "second_barrier")
        trials = run_search(run_directory, workers, seconds=1, on_trial=kill_node_during_trial)
    assert lost_trials
    assert trials == run_reference_search(directory)


if __name__ == "__main__":
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "run this through test_ray.py, which isolates it"
    globals()[sys.argv[1]](Path(sys.argv[2]))
