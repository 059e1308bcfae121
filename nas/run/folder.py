"""The run directory that `nas search` and `nas train` write. It refers to no path outside it, so it can be moved."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from nas.errors import UserError
from nas.files import PRIVATE_DIRECTORY, remove_partial_files, write_atomic
from nas.run.migrations import LEGACY_SPLIT_FILE, LEGACY_SUPERNET_FILE, read_record
from nas.run.pareto import pick_candidate
from nas.run.private_names import hide_names, restore_names
from nas.run.records import Candidate, Front, RunSettings, compute_operating_digest, compute_weights_digest

LOCK_FILE = ".lock"


@dataclass
class Run:
    """A run directory: the paths of its files, and typed reading and writing of its records.

    Attributes:
        path: The directory.
        front_path: The stored `Front`.
        settings_path: The stored `RunSettings`.
        supernet_path: The weights that a search of an earlier release stored instead of parents.
        journal_path: The Optuna journal.
        teacher_logits_path: The teacher's cached logits.
        labels_path: The labels of the validation and test frames.
        private_directory: Holds keys and real names, and only its owner can read it.
        split_path: The record of each frame's split.
        base_split_path: The split record of the `--from` run or base export, from which this run's split is derived
            on resuming.
    """

    path: Path

    def __post_init__(self) -> None:
        self.front_path = self.path / "front.json"
        self.settings_path = self.path / "settings.json"
        self.supernet_path = self.path / LEGACY_SUPERNET_FILE
        self.journal_path = self.path / "optuna.journal"
        self.teacher_logits_path = self.path / "bank.safetensors"
        self.labels_path = self.path / "labels.safetensors"
        self.private_directory = self.path / PRIVATE_DIRECTORY
        self.split_path = self.path / "split.safetensors"
        self.base_split_path = self.path / ".earlier_split.safetensors"

    def get_initial_weights_path(self, name: str) -> Path:
        """Return the path of the initial weights `name`, which a search keeps for as long as it needs them."""
        return self.path / f".{name}.safetensors"

    def find_split_path(self) -> Path | None:
        """Return the path of the run's split record, in the current format or that of 0.1.0, or None without one."""
        return next(filter(Path.is_file, (self.split_path, self.path / LEGACY_SPLIT_FILE)), None)

    def get_parent_path(self, resolutions: Sequence[int]) -> Path:
        """Return the path of the parent that networks of these `resolutions` are pruned from.

        The file name holds only the lowest and the highest of `resolutions`. The file may not exist.
        """
        return self.path / "parents" / f"{min(resolutions)}-{max(resolutions)}.safetensors"

    def find_parents(self) -> dict[range, Path]:
        """Return the trained parents by the range of resolutions that each serves, lowest first."""
        parents = {}
        for path in self.path.glob("parents/[0-9]*-[0-9]*.safetensors"):
            lowest, highest = map(int, path.stem.split("-"))
            parents[range(lowest, highest + 1)] = path
        return dict(sorted(parents.items(), key=lambda item: item[0].start))

    def has_reusable_weights(self) -> bool:
        """Return whether the run holds weights that `--from` can reuse: parents, or an earlier release's supernet.

        A supernet is the one set of shared weights from which such a search took every candidate.
        """
        return bool(self.find_parents()) or self.supernet_path.exists()

    def weights(self, network_id: str, fold: int = 0) -> Path:
        """Return the path of the exported weights of `network_id`, or of those that score a `fold` above 0."""
        return self.path / (f"folds/{fold}" if fold else "weights") / f"{network_id}.safetensors"

    def get_validation_weights_path(self, network_id: str) -> Path:
        """Return the path of the weights that score the validation split, if `network_id` was trained with `--all`."""
        return self.path / "folds" / "0" / f"{network_id}.safetensors"

    def get_logits_path(self, network_id: str) -> Path:
        """Return the path of the held-out logits of `network_id`."""
        return self.path / "logits" / f"{network_id}.safetensors"

    def read_settings(self) -> RunSettings:
        """Return the run's settings. Raise `UserError` if they are missing or damaged."""
        if not self.settings_path.is_file():
            problem = "not a run directory" if self.path.exists() else "no such directory"
            raise UserError(f"{self.path}: {problem}; pass a directory that `nas search` or `nas train` wrote")
        return self._read_record(RunSettings, self.settings_path)

    def write_settings(self, settings: RunSettings) -> None:
        """Replace the run's stored `settings`."""
        self._write_record(settings, self.settings_path)

    def read_front(self) -> Front:
        """Return the run's results.

        Raises:
            UserError: They are missing or damaged, or a candidate's weights, frames or operating point have changed
                since it was scored.
        """
        if not self.front_path.is_file():
            self.read_settings()  # raises if this is not a run directory
            raise UserError(
                f"{self.path}: this run has no front.json yet; wait for it, or repeat its command to resume"
            )
        front = self._read_record(Front, self.front_path)
        if stale := self._find_stale_candidates(front):
            network_id, changed_input = next(iter(stale.items()))
            raise UserError(
                f"{self.front_path}: the {changed_input} of {network_id} changed after it was scored; "
                "repeat the run's command, which scores it again"
            )
        return front

    def write_front(self, front: Front) -> None:
        """Replace the run's stored results with `front`."""
        self._write_record(front, self.front_path)

    def invalidate_metrics(self, *network_ids: str) -> None:
        """Remove the candidates `network_ids`, and any with stale metrics, from `front.json`, if it exists.

        Metrics are stale if the frames, weights or operating point changed after scoring. If any candidate is removed,
        the rest of the front becomes finalists, as the front has to be selected again, and `gain` is cleared. No
        weights are deleted.
        """
        if not self.front_path.is_file():
            return
        front = self._read_record(Front, self.front_path)
        removed = {*network_ids, *self._find_stale_candidates(front)}
        if any(candidate.id in removed for candidate in front.candidates):
            finalists = [candidate for candidate in (*front.front, *front.finalists) if candidate.id not in removed]
            references = [candidate for candidate in front.references if candidate.id not in removed]
            changes = {"finalists": finalists, "references": references, "front": [], "gain": None}
            self.write_front(front.model_copy(update=changes))

    def pick(self, which: str = "best") -> Candidate:
        """Return the candidate that `which` names: `best`, `knee`, `cheapest` or an id. Raise `UserError` if none."""
        return pick_candidate(self.read_front(), which, source=self.front_path)

    def _read_record[RecordT: BaseModel](self, model: type[RecordT], path: Path) -> RecordT:
        """Return the record of type `model` at `path`, with the real names that `private/` holds."""
        return read_record(model, path, restore=partial(restore_names, run_directory=self.path))

    def _write_record(self, record: Front | RunSettings, path: Path) -> None:
        """Write `record` to `path` as indented JSON, and the names from the user's data to `private/`."""
        values = json.loads(record.model_dump_json())
        if record.data.sources or not record.simulated:  # the built-in simulator's names are public
            hide_names(values, self.path)
        # Each list of numbers goes on one line. A JSON string cannot hold a raw line break.
        write_atomic(path, re.sub(r"\n *(?=[-\d\]])", "", json.dumps(values, indent=1, ensure_ascii=False)) + "\n")

    def _find_stale_candidates(self, front: Front) -> dict[str, str]:
        """Return, by id, the candidates of `front` whose inputs no longer match the digests stored at scoring.

        Each value is the first input that differs: `frames`, `weights` or `operating point`. Candidates without digests
        are skipped. Absent weights cannot be exported, so are not stale.
        """
        fingerprint = self.read_settings().fingerprint if self.settings_path.is_file() else None
        stale = {}
        for candidate in front.candidates:
            if digests := candidate.digests:
                path = self.weights(candidate.id)
                if fingerprint not in (None, digests.frames):
                    stale[candidate.id] = "frames"
                elif path.is_file() and compute_weights_digest(path) != digests.weights:
                    stale[candidate.id] = "weights"
                elif compute_operating_digest(candidate.operating) != digests.operating:
                    stale[candidate.id] = "operating point"
        return stale


def get_default_run(prefix: str, data: Sequence[str | Path], *suffixes: str) -> Run:
    """Return the run under `reports/` whose name joins `prefix`, the directory names of `data`, and `suffixes`.

    The parts are joined by `-`, and each run of characters other than letters, digits, `_`, `.` and `-` becomes `_`. A
    file in `data` contributes its directory's name, and empty `data` contributes `simulated`. Nothing is created.
    """
    paths = [Path(path).resolve() for path in data]
    data_names = [path.parent.name if path.is_file() else path.name for path in paths]
    name = "-".join([prefix, *(data_names or ["simulated"]), *suffixes])
    return Run(Path("reports", re.sub(r"[^\w.-]+", "_", name)))


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Create `run_directory` if necessary, and hold its write lock, which the system releases if the process dies.

    Once the lock is held, delete the partial files that interrupted writes left in the directory.

    Raises:
        UserError: Another command holds the lock.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run_directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"{run_directory}: another nas command is writing to it; wait, or choose another --out"
        ) from None
    try:
        remove_partial_files(run_directory)
        yield
    finally:
        lock.release()
