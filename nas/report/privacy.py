"""Keeps the names of patients, studies, files, directories and columns out of output that leaves the hospital."""

import hmac
import json
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nas.files import PRIVATE_DIRECTORY, create_private_directory, write_private
from nas.messages import Message
from nas.report.formatting import get_study_noun
from nas.report.runs import PATH_PLACEHOLDER, RunSummary, disambiguate_paths, make_unique
from nas.scoring.records import Evaluation

_KEY_FILE = "pseudonyms.key"
_TABLE_FILE = "pseudonyms.json"


def format_warnings(warnings: Iterable[Message], *, names: bool) -> list[str]:
    """Return the distinct texts of `warnings`, which include their private details only if `names` is true."""
    return list(dict.fromkeys(warning.format_with_details() if names else warning.text for warning in warnings))


def anonymize_runs(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Return copies of `runs` with pseudonyms for their test studies, and with non-identifying names and paths.

    This writes the pseudonym key and lookup table to each run directory. A default run directory is named after the
    data from its first hyphen on, so that suffix is removed, and `display_path` then becomes `PATH_PLACEHOLDER`.
    Otherwise `display_path` loses its parent directories, unless they are just `reports`. A run on the built-in
    simulator's studies keeps its directory name and has no pseudonyms.
    """
    names = [_get_public_name(run) for run in runs]
    anonymized_runs = []
    for run, name, unique_name in zip(runs, names, make_unique(names), strict=True):
        display_path = run.display_path if run.display_path.parent == Path("reports") else Path(name)
        if name != run.path.resolve().name:
            display_path = Path(PATH_PLACEHOLDER)
        networks = [*run.candidates, *run.front.rivals] if run.front else []
        studies = collect_study_names(network.test for network in networks if network.test)
        # The built-in simulator's studies have no source, and need no pseudonyms.
        noun = get_study_noun(run.metadata.warnings).singular
        pseudonyms = create_pseudonyms(studies, run.path, noun) if studies and run.metadata.data.sources else {}
        anonymized_runs.append(replace(run, name=unique_name, display_path=display_path, pseudonyms=pseudonyms))
    return disambiguate_paths(anonymized_runs)


def _get_public_name(run: RunSummary) -> str:
    """Return the directory name of `run` up to its first hyphen (`run` if empty), or in full without data sources."""
    name = run.path.resolve().name
    return (name.partition("-")[0] or "run") if run.metadata.data.sources else name


def collect_study_names(evaluations: Iterable[Evaluation]) -> set[str]:
    """Return the name of every study that has a score or a timeline in `evaluations`."""
    names: set[str] = set()
    for evaluation in evaluations:
        names.update(result.study for result in evaluation.worst_studies)
        names.update(timeline.study for timeline in evaluation.timelines)
    return names


def create_pseudonyms(studies: Iterable[str], directory: Path, noun: str = "study") -> dict[str, str]:
    """Return a pseudonym such as `study 1a2b3c4d` by name in `studies`, and store a key and a table in `directory`.

    A pseudonym is `noun` and an HMAC of the name, so guessing names cannot reverse it. Both files are in the private
    subdirectory, to which those of an earlier release are moved. An existing key is reused and an existing table is
    extended, so pseudonyms are stable. If `directory` is read-only or the table is invalid JSON, no error is raised and
    the table is not updated.
    """
    key_path, table_path = (_find_private_file(directory, name) for name in (_KEY_FILE, _TABLE_FILE))
    key = key_path.read_bytes() if key_path.exists() else secrets.token_hex().encode()
    pseudonyms = {name: f"{noun} {hmac.digest(key, name.encode(), 'sha256').hex()[:8]}" for name in sorted(studies)}
    if key_path.parent == directory:  # it is read-only
        return pseudonyms
    with suppress(OSError, json.JSONDecodeError):
        write_private(key_path, key)
        table = json.loads(table_path.read_bytes()) if table_path.exists() else {}  # another page may share it
        table |= {pseudonym: name for name, pseudonym in pseudonyms.items()}
        write_private(table_path, json.dumps(table, indent=1))
    return pseudonyms


def _find_private_file(directory: Path, name: str) -> Path:
    """Return the path of the file `name` in the private subdirectory of `directory`. The file may not exist.

    An earlier release wrote it to `directory` itself. It is then moved, or if that fails, read there.
    """
    path = directory / PRIVATE_DIRECTORY / name
    legacy_path = directory / name
    if legacy_path.is_file() and not path.exists():
        try:
            create_private_directory(path.parent)
            legacy_path.rename(path)
        except OSError:
            return legacy_path
    return path
