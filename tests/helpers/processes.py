"""Waiting for other processes, and isolating them."""

import shutil
import subprocess
import time
from functools import cache


def wait_until(condition, *, seconds=180):
    """Poll `condition` for up to `seconds`, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {seconds} s"
        time.sleep(0.05)
    return value


@cache
def find_isolation_prefix():
    """Return the command prefix for new PID and loopback-only network namespaces, or None if there is none."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return None
    for user_options in ([], ["--map-root-user"]):
        namespaces = ["unshare", *user_options, "--net", "--pid", "--mount-proc", "--kill-child"]
        prefix = [*namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None
