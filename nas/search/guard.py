"""Isolation of a local Ray: it binds to loopback, sends nothing off the machine, and ends with the search.

As a script, this module is the cleanup process that `create_private_directory` starts.
"""

import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

OBJECT_STORE_BYTES = 256 << 20  # Ray's default is 30% of memory; frames reach workers as files instead
_MAX_TEMP_PATH_BYTES = 20  # Ray's socket paths add 85 bytes, and a socket path is limited to about 105
_KILL_PASS_COUNT = 3  # a process can start another before it is killed


@contextmanager
def guarded() -> Iterator[Path]:
    """Set the environment for a private, local Ray, and yield a temporary directory for its results.

    Call `ray.init(include_dashboard=False)` inside the block. The environment is restored on exit.

    Ray then binds to loopback, requires a random token, sends no usage statistics or cloud metadata queries, and joins
    no running cluster. `HOME` is the temporary directory, which is deleted on exit.
    """
    from nas.files import get_data_directory, resolve_cache_directory  # the cleanup script must not need the package

    original_environment = os.environ.copy()
    with create_private_directory() as directory:
        # Unless this file is in HOME, Ray queries the cloud metadata addresses, even with usage statistics off.
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
        os.environ.update(
            {
                # These four would otherwise move with HOME. On macOS, XDG_CACHE_HOME would move the first too.
                "NAS_CACHE_DIR": str(resolve_cache_directory()),
                "NAS_DATA_DIR": str(get_data_directory()),
                "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path("~/.cache").expanduser()),
                "PYTHONUSERBASE": site.getuserbase(),
                "HOME": str(directory),
                "RAY_TMPDIR": str(directory),
                "RAY_ADDRESS": "local",  # never join a cluster that is already running
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, it keeps Linux on loopback too
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_AUTH_MODE": "token",  # other users of this machine can connect to loopback
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(OBJECT_STORE_BYTES),
            }
        )
        try:
            _reload_ray_settings()
            yield directory
        finally:
            os.environ.clear()
            os.environ.update(original_environment)
            _reload_ray_settings()


@contextmanager
def create_private_directory() -> Iterator[Path]:
    """Yield a temporary directory that only this user can open, with a path short enough for Ray's sockets.

    If this process is killed inside the block, a cleanup process kills the Ray that uses the directory and deletes it.
    """
    root = tempfile.gettempdir()
    if len(root.encode()) > _MAX_TEMP_PATH_BYTES:
        root = "/tmp"
    with tempfile.TemporaryDirectory(prefix="nas", dir=root, ignore_cleanup_errors=True) as directory:
        command = [sys.executable, "-P", __file__, directory]
        cleanup = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            yield Path(directory)
        finally:
            cleanup.communicate(b"done")


def _reload_ray_settings() -> None:
    """Make Ray, if it is already imported, read the environment variables that it reads only on import."""
    if "ray" in sys.modules:
        import ray
        from ray._private import ray_constants as constants
        from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

        constants.ENABLE_RAY_CLUSTER = constants.env_bool(
            constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not constants.IS_WINDOWS_OR_OSX
        )
        ray._config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()


def _clean_up_ray(directory: str) -> None:
    """Kill the processes of the Ray that uses `directory`, and delete `directory`."""
    for _ in range(_KILL_PASS_COUNT):
        killed_processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # Ray's command lines name the directory. A worker renames itself, so its open log file identifies it.
                command = " ".join(process.cmdline())
                paths = str(process.open_files()) if command.startswith("ray::") else command
                if f"{directory}/" in paths:
                    process.kill()
                    killed_processes.append(process)
        psutil.wait_procs(killed_processes, timeout=1)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__" and not sys.stdin.read():  # end of input without data: the parent process died
    _clean_up_ray(sys.argv[1])
