"""Writing an export directory. Only files that an export wrote, and that are unchanged since, are replaced."""

import json
from pathlib import Path

from nas.errors import UserError
from nas.files import check_output_directory, check_replaceable, compute_digest, write_atomic
from nas.run.records import MANIFEST_FILE, ExportManifest

# Lists the old and the new files while they are swapped, so that an interrupted export can be repeated.
JOURNAL_FILE = ".export-in-progress.json"
_CHECKSUM_KEY = "seal"


def read_exported_digests(directory: Path) -> dict[str, list[str]]:
    """Return, for each relative path in `directory`, the digests of the contents that exports have written there.

    The journal of an interrupted export takes precedence over the manifest. A new or empty directory gives `{}`.

    Raises:
        UserError: `directory` exists, is not empty and is not an export, or its manifest was edited.
    """
    check_output_directory(directory, (MANIFEST_FILE, JOURNAL_FILE))
    if (directory / JOURNAL_FILE).is_file():
        return _read_checked_json(directory / JOURNAL_FILE)["files"]
    manifest_path = directory / MANIFEST_FILE
    if not manifest_path.is_file():
        return {}
    digests = _read_checked_json(manifest_path)["files"] | {MANIFEST_FILE: compute_digest(manifest_path.read_bytes())}
    return {name: [digest] for name, digest in digests.items()}


def write_export(directory: Path, files: dict[str, bytes], manifest: ExportManifest) -> list[Path]:
    """Write `files` and their `manifest` to `directory`, remove the rest of the last export, and return the new paths.

    `files` maps paths that are relative to `directory` to their contents.

    Raises:
        UserError: A file of the user's would be lost. Nothing has been written then.
    """
    new_digests = {name: compute_digest(content) for name, content in files.items()}
    files = files | {MANIFEST_FILE: _encode_with_checksum(manifest.model_dump(mode="json") | {"files": new_digests})}
    digests = read_exported_digests(directory)
    for name, content in files.items():
        digests.setdefault(name, []).append(compute_digest(content))
    check_replaceable(directory, digests)
    write_atomic(directory / JOURNAL_FILE, _encode_with_checksum({"files": digests}))
    # The manifest is deleted first and written last, so that a mix of two exports never appears complete.
    for name in [MANIFEST_FILE, *(digests.keys() - files.keys())]:
        (directory / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomic(directory / name, content)
    for parent in sorted({(directory / name).parent for name in digests}, reverse=True):  # subdirectories first
        if parent.is_dir() and not any(parent.iterdir()):
            parent.rmdir()
    (directory / JOURNAL_FILE).unlink()
    return [directory / name for name in files]


def _compute_checksum(values: dict) -> str:
    """Return the digest of `values` as JSON, which does not depend on the order of their keys."""
    return compute_digest(json.dumps(values, sort_keys=True).encode())


def _encode_with_checksum(values: dict) -> bytes:
    """Return `values` as JSON with their checksum under `_CHECKSUM_KEY`, so that any edit can be detected."""
    return (json.dumps(values | {_CHECKSUM_KEY: _compute_checksum(values)}, indent=1) + "\n").encode()


def _read_checked_json(path: Path) -> dict:
    """Return the JSON object at `path`, without its checksum.

    Raises:
        UserError: The file is not a JSON object, or its checksum is missing or wrong.
    """
    try:
        values = json.loads(path.read_bytes())
    except ValueError, RecursionError:
        values = None
    if not isinstance(values, dict) or values.pop(_CHECKSUM_KEY, None) != _compute_checksum(values):
        raise UserError(f"{path}: it was edited, or `nas export` did not write it; pass a new directory to --out")
    return values
