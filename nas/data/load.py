"""Loading: from paths on disk to one table of frames, split by patient."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.digests import add_digests, are_images_absent, exceeds_decode_limit, sample_paths
from nas.data.disk_cache import get_cache_directory, protect_simulated_studies
from nas.data.duplicates import group_near_duplicates, may_have_duplicates
from nas.data.frames import (
    LINKED_PATIENT_COLUMN,
    SPLITS,
    UNASSIGNED,
    UNNAMED_STUDY,
    Frames,
    Source,
    concat_tables,
    get_label_column,
    make_constant,
    map_categories,
)
from nas.data.image_io import detect_bit_depth
from nas.data.leakage import (
    apply_recorded_split,
    check_joined_splits,
    drop_exact_duplicates,
    drop_near_duplicates,
    drop_seen_duplicates,
    exclude_seen_patients,
    find_split_aliases,
    report_label_conflicts,
)
from nas.data.names import ORGANS, format_names, get_natural_key, normalise_id
from nas.data.options import DataOptions
from nas.data.patients import link_patients, list_ids
from nas.data.readers import read_source
from nas.data.simulator import is_simulated, simulate
from nas.data.split_record import SplitRecord
from nas.data.splits import assign_pseudo_studies, assign_splits, get_patient_splits
from nas.data.tasks import check_task_columns, derive_labels, encode_labels, find_multi_label_columns, find_tasks
from nas.errors import UserError
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.task import MULTI_LABEL, ORDERED, ORGAN, UNKNOWN, Task, find_task

_DEFAULT_OPTIONS = DataOptions()
_LEADING_COLUMNS = ("path", "given_path", "study", "patient", "frame", "device", "split", "findings", "weight")


def load_frames(
    paths: Sequence[Path],
    options: DataOptions = _DEFAULT_OPTIONS,
    *,
    seed: int = 0,
    previous_split: SplitRecord | None = None,
    progress: Progress = SILENT,
) -> Frames:
    """Read labelled frames, split them by patient, and check that a network can be trained and tested on them.

    Args:
        paths: Manifests or data set directories. If empty, the simulated studies are read.
        options: How to read them.
        seed: The seed of the split.
        previous_split: The split of a previous run. Its patients keep their splits, and new ones are distributed.
        progress: Receives the progress of reading the images.

    Returns:
        The frames, with no patient, image or near-duplicate in two splits.

    Raises:
        UserError: The data is invalid, has no task to learn, or leaves a split empty.
    """
    frames = split_frames(paths, options, seed=seed, previous_split=previous_split, progress=progress)
    if problem := find_training_problem(frames):
        if previous_split and frames.tasks and _find_empty_splits(frames):
            problem += ". Patients whom the previous run trained on cannot be held out, so add new ones"
        raise UserError(f"{format_names(paths)}: {problem}")
    return frames


def split_frames(
    paths: Sequence[Path],
    options: DataOptions = _DEFAULT_OPTIONS,
    *,
    seed: int = 0,
    previous_split: SplitRecord | None = None,
    drop_seen_patients: bool = False,
    progress: Progress = SILENT,
) -> Frames:
    """Return the labelled frames at `paths`, split by patient with `seed`, without duplicates across splits.

    The arguments are those of `load_frames`, but the result may have no task or an empty split. Empty `paths` select
    the simulated studies. The patients of `previous_split`, if it is not None, keep their splits. If the data holds out
    one whom it has in an earlier split, this raises `UserError`, or with `drop_seen_patients` drops those frames with a
    warning.
    """
    sources = _read_sources(paths or [ensure_simulated_studies()], options)
    check_task_columns(sources, options)
    aliases: list[tuple[str, str]] = []
    while True:  # each pass but the last merges some patients, and splits the data again
        frames = _split_under_record(link_patients(sources, aliases), aliases, options, seed, previous_split, progress)
        new_aliases = [] if _has_published_split(sources, options) else find_split_aliases(frames, progress)
        if not new_aliases:
            break
        aliases += new_aliases
    if aliases:
        text = f"{len(aliases):,} pairs of ids share many images, so each pair is treated as one patient."
        frames = frames.add_warnings(Message("patients_merged", text, format_names(map(" and ".join, aliases))))
    frames = report_label_conflicts(frames)
    if previous_split:
        if drop_seen_patients:
            frames = exclude_seen_patients(previous_split, frames)
        frames = drop_seen_duplicates(previous_split, frames, progress)
    return drop_near_duplicates(drop_exact_duplicates(frames), progress)


def ensure_simulated_studies() -> Path:
    """Return the manifest of the built-in simulated studies, which are generated in the cache if they are not there."""
    protect_simulated_studies(get_cache_directory())
    return simulate(get_cache_directory())


def _has_published_split(sources: Sequence[Source], options: DataOptions) -> bool:
    """Return whether a public data set among `sources` keeps its official split, which is known to share patients."""
    return options.official_split and any(source.title != "manifest" for source in sources)


def _split_under_record(
    sources: list[Source],
    aliases: Sequence[tuple[str, str]],
    options: DataOptions,
    seed: int,
    record: SplitRecord | None,
    progress: Progress,
) -> Frames:
    """Return the linked `sources` as split frames, in which the patients of `record`, if any, keep their splits.

    Raises:
        UserError: The data specifies two splits for one patient, or for a pair of `aliases`.
    """
    frames = _split_sources(sources, aliases, options, seed, progress)
    if record is None or record.matches_split(drop_exact_duplicates(frames)):
        return frames
    recorded = pd.Series(record.get_patient_splits(frames), frames.table["path"])
    splits_by_path = recorded[recorded != UNASSIGNED].groupby(level=0).min()
    sources = [apply_recorded_split(source, splits_by_path) for source in sources]
    warning = Message("previous_split_kept", "Patients of the previous run stay in their splits.")
    return _split_sources(sources, aliases, options, seed, progress).add_warnings(warning)


def read_specified_training(paths: Sequence[Path], options: DataOptions) -> SplitRecord | None:
    """Return a record of the training images at `paths`, or None unless the data specifies every frame's split.

    Each data set must also specify all three splits. Empty `paths` select the simulated studies. The record is marked
    as incomplete, since nothing shows that a model was trained on this split.
    """
    sources = _read_sources(paths or [ensure_simulated_studies()], options)
    if any(set(source.table["split"].unique()) != set(SPLITS) for source in sources):
        return None
    frames = drop_exact_duplicates(_split_sources(link_patients(sources), (), options, 0, SILENT))
    return replace(SplitRecord.from_frames(frames.split("train")), is_complete=False)


def read_frames(
    paths: Sequence[Path], options: DataOptions = _DEFAULT_OPTIONS, *, tasks: Sequence[Task] | None = None
) -> Frames:
    """Return every frame at `paths`, labelled or not, read with `options` and without generating a split.

    Labels are encoded as the classes of a model's `tasks`; if None, tasks are derived from the labels. Frames without a
    study id get `UNNAMED_STUDY`. Digests are 0 unless `options.skip_bad_images` is set, which reads every image and
    drops the unreadable ones. Raises `UserError` for invalid data.
    """
    if tasks is not None:
        organs = [name for task in tasks if task.name == ORGAN for name in task.classes]
        update = {
            "tasks": tuple(task.column for task in tasks),
            "organs": tuple(dict.fromkeys((*organs, *ORGANS))),
            "multi_label": tuple(task.column for task in tasks if task.kind == MULTI_LABEL),
        }
        options = options.model_copy(update=update)
    sources = []
    for source in link_patients(_read_sources(paths, options)):
        if "study" not in source.table:
            source = source.assign_columns(study=make_constant(UNNAMED_STUDY, len(source.table)))
        sources.append(_sort_source(source))
    frames = _merge_sources(sources, options, tasks)
    return add_digests(frames, skip_bad=True) if options.skip_bad_images else frames


def find_training_problem(frames: Frames) -> str | None:
    """Return why no network can be trained and tested on `frames`, with the fix, or None if one can."""
    if not frames.tasks:
        return (
            "there is nothing to learn; add an organ, anomaly or label column, or directories, with two or more classes"
        )
    if empty_splits := _find_empty_splits(frames):
        return (
            f"no frames are left for {' or '.join(empty_splits)}; training, validation and test each need "
            "a separate study, with images that the others do not have"
        )
    is_training = (frames.table["split"] == "train").to_numpy()
    for task in frames.tasks:
        if len(np.setdiff1d(frames.labels(task.name)[is_training], UNKNOWN)) < 2:
            return (
                f"the training frames have fewer than two {task.name} classes; "
                f"add studies, change the split, or pass --ignore-task {shlex.quote(task.name)}"
            )
    return None


def _find_empty_splits(frames: Frames) -> list[str]:
    """Return the names of the splits that have no frame, in the order train, val, test."""
    return [name for name in SPLITS if not (frames.table["split"] == name).any()]


def _read_sources(paths: Sequence[Path], options: DataOptions) -> list[Source]:
    """Return a `Source` for each of `paths`, with the `options` that are common to all layouts applied.

    It marks raw frames' bit depth, derives labels from findings, drops ignored tasks, adds any missing `device`,
    `split` and `findings` column, and filters by device. Raises `UserError` for invalid data or a repeated path.
    """
    sources = [read_source(Path(path), options) for path in paths]
    if options.multi_label is None and len(sources) > 1 and (columns := find_multi_label_columns(sources)):
        # A column that is multi-label in one data set must be so in all, even in those whose cells have no `|`.
        sources = [read_source(Path(path), options.model_copy(update={"multi_label": columns})) for path in paths]
    origins = [source.origin.resolve() for source in sources]
    if len(set(origins)) < len(origins):
        raise UserError(f"{max(origins, key=origins.count)}: it is passed twice; pass each data set once")
    sources = derive_labels([_mark_bit_depth(source, options.sensor_bits) for source in sources], options)
    return [_filter_devices(_normalise_columns(source, options.ignore_tasks), options.devices) for source in sources]


def _mark_bit_depth(source: Source, sensor_bits: int) -> Source:
    """Return `source` with a suffix such as `#10bit` on its image paths, if they are raw frames of `sensor_bits`.

    Raises `UserError` if they are other 16-bit images that would read as almost black.
    """
    bits = detect_bit_depth(source.origin, sample_paths(source.table), sensor_bits)
    if bits == 16:
        return source
    paths = source.table["path"]
    return source.assign_columns(path=paths.where(paths.str.contains(r"#\d+$"), paths + f"#{bits}bit"))


def _normalise_columns(source: Source, ignored_tasks: Sequence[str]) -> Source:
    """Drop the label columns of `ignored_tasks`, and add `device`, `split` and `findings` as unknown if absent."""
    table = source.table.drop(columns=[get_label_column(name) for name in ignored_tasks], errors="ignore")
    missing = {name: make_constant("", len(table)) for name in ("device", "split", "findings") if name not in table}
    return replace(source, table=table.assign(**missing))


def _filter_devices(source: Source, substrings: Sequence[str]) -> Source:
    """Keep the frames whose device contains one of `substrings`, or all frames if there are no substrings.

    Filtering adds a warning with the excluded count. Raises `UserError` if no frame of `source` matches.
    """
    if not substrings:
        return source
    devices = source.table["device"]
    is_kept = devices.isin([name for name in devices.cat.categories if any(part in name for part in substrings)])
    if not is_kept.any():
        names = format_names(filter(None, devices.cat.categories)) or "not recorded"
        raise UserError(
            f"{source.origin}: --device {format_names(substrings)} matches no frame; its devices are {names}"
        )
    warning = Message("devices_filtered", f"--device excluded {(~is_kept).sum():,} frames of other devices.")
    return replace(source, table=source.table[is_kept]).add_warnings(warning)


def _split_sources(
    sources: list[Source], aliases: Sequence[tuple[str, str]], options: DataOptions, seed: int, progress: Progress
) -> Frames:
    """Assign a split to every frame of `sources`, and merge them into one table with image digests.

    Data without study ids gets pseudo-studies, and a patient in several sources gets one split.
    `options.skip_bad_images` drops unreadable images. Duplicates across splits are not removed. Raises `UserError`
    if the data specifies two splits for one patient, or for a pair of `aliases`.
    """
    sources = [_sort_source(_ensure_studies(source, progress)) for source in sources]
    shared = [index for index, source in enumerate(sources) if not source.has_pseudo_studies]
    shared = [index for index in shared if not _has_published_split([sources[index]], options)]
    check_joined_splits([sources[index] for index in shared], aliases)
    # A patient in several data sets gets the same split in all, so each is split in turn under those before it.
    fixed_splits = {patient: split for source in sources for patient, split in get_patient_splits(source).items()}
    for index, source in enumerate(sources):
        final_splits: dict[str, str] = {}
        for other in shared if index in shared else ():
            if other < index or (other > index and set(SPLITS) <= set(sources[other].table["split"].unique())):
                final_splits |= get_patient_splits(sources[other])
        sources[index] = assign_splits(source, seed=seed, fixed_splits=fixed_splits, final_splits=final_splits)
        fixed_splits |= get_patient_splits(sources[index])
    return add_digests(_merge_sources(sources, options, None), skip_bad=options.skip_bad_images, progress=progress)


def _ensure_studies(source: Source, progress: Progress) -> Source:
    """Return `source`, with pseudo-studies if it has no study ids.

    The frames are then sorted by path. Up to `DECODE_LIMIT` frames, near-duplicates are found and kept together.
    """
    if "study" in source.table:
        return source
    table = _sort_by_path(source.table).reset_index(drop=True)
    duplicate_groups = np.arange(len(table))
    if not exceeds_decode_limit(table["path"]) and may_have_duplicates(table):
        duplicate_groups = group_near_duplicates(table["path"], progress)
    return assign_pseudo_studies(replace(source, table=table), duplicate_groups)


def _sort_by_path(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` in the natural, case-insensitive order of `path` (`2` before `10`), keeping its index labels."""
    keys = [(get_natural_key(path), path) for path in table["path"].tolist()]
    return table.take(sorted(range(len(keys)), key=keys.__getitem__))


def _sort_source(source: Source) -> Source:
    """Sort `source` by study and then by frame number. Unnumbered frames are numbered in natural file order."""
    studies = source.table["study"].cat.remove_unused_categories()
    table = source.table.assign(
        study=studies.cat.reorder_categories(sorted(studies.cat.categories, key=get_natural_key))
    )
    if "frame" not in table:
        table = _sort_by_path(table)
        table["frame"] = table.groupby("study").cumcount()
    order = np.lexsort((table["frame"], table["study"].cat.codes))
    if (np.diff(order) < 0).any():  # large data sets are already sorted, and a copy of their paths takes much memory
        table = table.take(order)
    return replace(source, table=table.reset_index(drop=True))


def _merge_sources(sources: list[Source], options: DataOptions, tasks: Sequence[Task] | None) -> Frames:
    """Return the sorted `sources` as one `Frames`, with labels encoded as the class indices of `tasks`.

    If `tasks` is None, they are derived from the labels and `options`. Patient ids with the same `normalise_id` key
    become one patient, across sources too. With several sources, study ids and pseudo-studies' patient ids get the
    source's number as a prefix, such as `2/`, and warnings get `Data set 2: `.

    Every frame has weight 1 and digest 0. The warnings describe each source, dropped tasks and unmatched classes. The
    result is `ordered` if all sources with labels for the ordered task are, or all sources if none has any.
    """
    tables = []
    id_tables = []
    warnings: list[Message] = []
    pseudo_studies: set[str] = set()
    first_spellings: dict[str, str] = {}
    for number, source in enumerate(sources, 1):
        add_prefix = f"{number}/{{}}".format
        if len(sources) > 1 and source.has_pseudo_studies:
            patients = map_categories(source.patients, add_prefix)
        else:
            patients = map_categories(
                source.patients, lambda name: first_spellings.setdefault(normalise_id(name), name)
            )
        table = source.table.assign(patient=patients).drop(columns=LINKED_PATIENT_COLUMN, errors="ignore")
        ids = list_ids(source)
        ids = ids[(ids["study"] != UNNAMED_STUDY) & (not source.has_pseudo_studies)]
        if len(sources) > 1:
            table["study"] = map_categories(table["study"], add_prefix)
            ids["study"] = ids["study"].map(add_prefix)
        if source.has_pseudo_studies:
            pseudo_studies.update(table["study"].unique())
        id_tables.append(ids)
        tables.append(table)
        prefix = f"Data set {number}: " if len(sources) > 1 else ""
        warnings += [warning.add_prefix(prefix) for warning in _describe_source(source)]
    table = concat_tables(tables)
    if tasks is None:
        tasks, task_warnings = find_tasks(table, options)
        warnings += task_warnings
    table, label_warnings = encode_labels(table, tasks)
    table = table.assign(weight=1.0, digest=np.uint64(0))
    for name in ("device", "findings"):
        table[name] = table[name].cat.remove_unused_categories()
    # A data set without labels for the ordered task needs no frame order, since its decoding is never scored.
    ordered_column = get_label_column(task.name if (task := find_task(tasks, ORDERED)) else ORGAN)
    decoded_sources = [source for source in sources if ordered_column in source.table] or sources
    return Frames(
        table[list(dict.fromkeys((*_LEADING_COLUMNS, *table)))],
        tuple(tasks),
        ordered=all(source.ordered for source in decoded_sources),
        simulated=any(is_simulated(path) for source in sources for path in sample_paths(source.table)),
        warnings=(*warnings, *label_warnings),
        pseudo_studies=frozenset(pseudo_studies),
        ids=pd.concat(id_tables, ignore_index=True),
        has_patient_ids=any("patient" in source.table for source in sources),
    )


def _describe_source(source: Source) -> list[Message]:
    """Return a message with the size and layout of `source`, followed by its warnings.

    A last warning is added if its images are absent.
    """
    table = source.table
    size = f"{len(table):,} frames"
    if (study_count := table["study"].nunique()) > 1:
        size += f" in {study_count:,} studies"
    if "patient" in table and source.patients.nunique() > 1:
        size += f" of {source.patients.nunique():,} patients"
    messages = [Message("data_read", f"Read {size} ({source.title}).", source.origin.name), *source.warnings]
    if are_images_absent(table["path"]):
        text = "Only the labels are present: no images were found."
        messages.append(Message("images_absent", text, f"the first should be {table['given_path'][0]}"))
    return messages
