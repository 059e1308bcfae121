"""The secret keys under which split records store patient ids.

Ids are easy to guess, so a plain hash would reveal them. A key file has one hexadecimal key on each line. Key files
are kept in the user's data directory and in a run's `private/`, and never in an export.
"""

import hmac
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from nas.errors import UserError
from nas.files import PRIVATE_DIRECTORY, create_private_directory, get_data_directory, write_private

KEY_FILE = "patients.key"
_KEY_VARIABLE = "NAS_PATIENT_KEY"
_KEY_BYTES = 32


def compute_id_digests(key: bytes, ids: Iterable[str]) -> np.ndarray:
    """Return the first 64 bits of the HMAC-SHA-256 of each of `ids` under `key`, as uint64."""
    return np.array([int.from_bytes(hmac.digest(key, text.encode(), "sha256")[:8]) for text in ids], np.uint64)


def compute_key_id(key: bytes) -> np.uint64:
    """Return the public identifier of `key`, by which a record says which key it needs."""
    return compute_id_digests(key, ["key id"])[0]


def load_or_create_key() -> bytes:
    """Return the key for new records: that of the file NAS_PATIENT_KEY, or else the user's, which is created once.

    Raises:
        UserError: The key file is invalid, or NAS_PATIENT_KEY names a missing file.
    """
    if shared_keys := _read_shared_keys():
        return shared_keys[0]
    path = get_data_directory() / PRIVATE_DIRECTORY / KEY_FILE
    if not os.path.exists(path):  # noqa: PTH110
        try:
            create_private_directory(path.parent)
            with FileLock(path.with_suffix(".lock")):  # concurrent runs must agree on one key
                if not path.exists():
                    write_private(path, secrets.token_hex(_KEY_BYTES) + "\n")
        except OSError:
            return _create_process_key()
    return _read_key_file(path)[0]


def find_keys(directories: Iterable[Path] = ()) -> tuple[bytes, ...]:
    """Return the keys of NAS_PATIENT_KEY, of the user's `*.key` files and of the run `directories`. Create none.

    A run whose `private/` belongs to another user is skipped. Raises `UserError` if a key file is invalid.
    """
    paths = sorted((get_data_directory() / PRIVATE_DIRECTORY).glob("*.key"))
    paths += [directory / PRIVATE_DIRECTORY / KEY_FILE for directory in directories]
    keys = _read_shared_keys()
    for path in paths:
        if os.access(path, os.R_OK):
            keys += _read_key_file(path)
    return tuple(dict.fromkeys(keys))


def write_run_keys(run_directory: Path, keys: Sequence[bytes]) -> None:
    """Write `keys` to the key file in the `private/` of `run_directory`, unless there are none."""
    if keys:
        write_private(run_directory / PRIVATE_DIRECTORY / KEY_FILE, "".join(f"{key.hex()}\n" for key in keys))


@cache
def _create_process_key() -> bytes:
    """Return a random key for this process, whose data directory is read-only. Only its runs store that key."""
    return secrets.token_bytes(_KEY_BYTES)


def _read_shared_keys() -> list[bytes]:
    """Return the keys in the file that NAS_PATIENT_KEY names, or none if that variable is not set."""
    if not (name := os.environ.get(_KEY_VARIABLE)):
        return []
    path = Path(name).expanduser()
    if not path.is_file():  # the value is not quoted, since it may be the key itself
        raise UserError(f"{_KEY_VARIABLE} does not name a file; set it to the path of a run's private/{KEY_FILE}")
    return _read_key_file(path)


def _read_key_file(path: Path) -> list[bytes]:
    """Return the keys in the file `path`. Raise `UserError` unless it holds at least one key and nothing else."""
    with suppress(OSError, UnicodeDecodeError):
        lines = path.read_text("utf-8-sig").split()
        if lines and all(re.fullmatch(f"[0-9a-fA-F]{{{2 * _KEY_BYTES}}}", line) for line in lines):
            return list(map(bytes.fromhex, lines))
    raise UserError(
        f"{path}: expected a readable file with {2 * _KEY_BYTES} hexadecimal digits on each line; "
        f"restore it from a run's private/{KEY_FILE}"
    )
