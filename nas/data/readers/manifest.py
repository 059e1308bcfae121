"""Reader of manifests: CSV or xlsx files with a row for each image, or for each segment of a video."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nas.data.frames import Source, get_label_column, make_path_table, map_categories
from nas.data.inputs import PATH_ROOT
from nas.data.leakage import check_disjoint_splits
from nas.data.names import (
    ANOMALOUS,
    FLAGS,
    LABEL,
    NO_FINDING_SPELLINGS,
    NORMAL,
    ORGANS,
    SPLIT_SPELLINGS,
    format_names,
    normalise_class,
    normalise_flag,
    normalise_id,
    normalise_organ,
    split_findings,
)
from nas.data.options import DataOptions
from nas.data.readers.columns import (
    METADATA_COLUMNS,
    SEGMENT_COLUMNS,
    check_unread_columns,
    describe_unread_columns,
    read_columns,
)
from nas.data.readers.videos import expand_segments, is_video_manifest
from nas.errors import UserError
from nas.messages import Message
from nas.tables import check_cells, parse_integers
from nas.task import ANOMALY, ORGAN

_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")  # as spreadsheets, R and pandas write them
_VISIT_WORDS = "baseline|screening|follow|visit|week|month|year"
_NO_LABEL = "none"
_ANOMALY_COLUMN = get_label_column(ANOMALY)


def read_manifest(path: Path, options: DataOptions) -> Source:
    """Read the manifest at `path`, with the task columns that `options` name. Its paths are relative to its directory.

    Raises `UserError` if a cell is invalid, if rows contradict each other, or if a patient is in two splits.
    """
    cells, warnings = read_columns(path, options)
    if cells.empty:
        raise UserError(f"{path}: it lists no images; add a row for each under the header")
    tasks = [name for name in dict.fromkeys((ORGAN, ANOMALY, LABEL, *options.columns)) if name in cells]
    has_videos = is_video_manifest(cells)
    known_columns = {*tasks, *METADATA_COLUMNS, *(SEGMENT_COLUMNS if has_videos else ()), *options.ignore_tasks}
    unread_columns = [name for name in cells if name not in known_columns]
    empty_columns = [name for name in ("patient", "study", "frame") if name in cells and (cells[name] == "").all()]
    cells = cells.drop(columns=empty_columns)

    table = _parse_metadata(path, cells.drop(columns="frame", errors="ignore") if has_videos else cells)
    if has_videos and "study" not in table:
        table["study"] = map_categories(table["path"].str.removeprefix(f"{path.parent.as_posix()}/"))
    if "patient" in cells and "patient" not in tasks:
        table, patient_warnings = _add_patients(table, cells, has_videos=has_videos)
        warnings += patient_warnings
    check_unread_columns(cells, unread_columns, table.get("patient", table.get("study")), has_videos=has_videos)
    tasks = [name for name in tasks if name not in options.ignore_tasks]
    multi_label_tasks = [name for name in tasks if _is_multi_label(cells, name, options)]
    table = _add_labels(table, cells, tasks, multi_label_tasks, options)
    derives_anomaly = bool(options.anomalies) and ANOMALY not in cells and ("findings" in cells or LABEL in cells)
    if derives_anomaly and "findings" not in cells:
        table["findings"] = map_categories(cells[LABEL], _normalise_findings)

    if has_videos:
        check_disjoint_splits(path, table)
        set_columns = ["findings", *map(get_label_column, multi_label_tasks)]
        event_columns = [get_label_column(name) for name in tasks if name not in (ORGAN, *options.ordered)]
        event_columns += ["findings"] if "findings" in table else []
        table, row_warnings = expand_segments(table, cells, set_columns, event_columns)
    else:
        table, row_warnings = _drop_repeated_rows(path, table)
        check_disjoint_splits(path, table)
    for name in multi_label_tasks:
        table[get_label_column(name)] = _resolve_label_sets(table, name)
    warnings += [*row_warnings, *describe_unread_columns(unread_columns)]
    source = Source(path, "manifest", table, "study" in table and "frame" in table, () if derives_anomaly else None)
    return source.add_warnings(*warnings)


def _parse_metadata(path: Path, cells: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the METADATA_COLUMNS, except `patient`, in the `cells` of the manifest at `path`.

    Values are normalised, and `path` becomes `given_path` and an absolute `path`. Raises `UserError` for an empty path
    or study, or an invalid frame number or split.
    """
    check_cells(cells, "path", cells["path"] == "", "fill it in on every row")
    table = make_path_table(path.parent, cells["path"])
    if PATH_ROOT in cells:
        for root, rows in cells.groupby(PATH_ROOT)["path"]:
            table.loc[rows.index, "path"] = make_path_table(path.parent / root, rows)["path"]
    if "study" in cells:
        check_cells(cells, "study", cells["study"] == "", "fill it in on every row")
        table["study"] = _unify_ids(cells["study"])
    if "frame" in cells:
        table["frame"] = parse_integers(cells, "frame")
    if "device" in cells:
        table["device"] = map_categories(cells["device"], _normalise_cell)
    if "split" in cells:
        table["split"] = _parse_choice(
            cells, "split", SPLIT_SPELLINGS, str, "write train, val or test, or leave it empty"
        )
    if "findings" in cells:
        table["findings"] = map_categories(cells["findings"], _normalise_findings)
    return table


def _unify_ids(column: pd.Series) -> pd.Categorical:
    """Return each id in its first spelling. Otherwise `P01` and `p1` could put one patient in two splits."""
    first_spellings: dict[str, str] = {}
    return map_categories(column, lambda name: first_spellings.setdefault(normalise_id(name), name))


def _add_patients(table: pd.DataFrame, cells: pd.DataFrame, *, has_videos: bool) -> tuple[pd.DataFrame, list[Message]]:
    """Return `table` with `patient` from `cells` and a `study` that is unique across patients, and any warning.

    An empty patient cell is filled from its study, or raises `UserError`. Studies that are labelled per patient
    become `patient/study`, and otherwise patients who share a study are merged, with a warning. Without a
    `study` column each patient is one study, and `frame` is dropped if it repeats within one.
    """
    patients = pd.Series(_unify_ids(cells["patient"]), table.index).astype("str")
    patients = patients.mask(patients.isin([name for name in patients.unique() if not _normalise_cell(name)]))
    if "study" in table:  # a sheet often names the patient only on a study's first row
        by_study = patients.groupby(table["study"])
        patients = patients.fillna(by_study.transform("first").where(by_study.transform("nunique") == 1))
    check_cells(cells, "patient", patients.isna(), "name the patient on at least one row of each study")
    studies = table["study"].astype("str") if "study" in table else patients
    if _are_studies_per_patient(patients, studies, table.get("frame"), has_videos=has_videos):
        studies = patients + "/" + studies
    # Patient ids that share a study are merged, so that a mistyped id cannot separate them.
    patient_codes, patient_ids = pd.factorize(patients)
    study_codes, study_ids = pd.factorize(studies)
    node_count = len(patient_ids) + len(study_ids)
    edges = coo_array((np.ones(len(table)), (patient_codes, len(patient_ids) + study_codes)), (node_count, node_count))
    merged = patients.groupby(connected_components(edges)[1][patient_codes]).transform("first")
    aliases = (patients + " with " + merged)[patients != merged].unique()
    text = "Patient ids that share a study were merged into one patient."
    warnings = [Message("patients_merged", text, format_names(aliases))] if len(aliases) else []
    if "study" not in table and "frame" in table and table[["frame"]].assign(study=studies).duplicated().any():
        table = table.drop(columns="frame")  # several recordings, which only a study column could distinguish
    return table.assign(study=map_categories(studies), patient=map_categories(merged)), warnings


def _are_studies_per_patient(
    patients: pd.Series, studies: pd.Series, frame_numbers: pd.Series | None, *, has_videos: bool
) -> bool:
    """Return whether `studies` are labels such as `1` or `baseline`, which identify a study only with its patient.

    Otherwise they are ids, and a study with two patient ids has a mistyped one. Labels are assumed if there are about
    as many as one patient has studies. They are also assumed if most patients share one, provided that one has
    `_VISIT_WORDS`, that three patients share one, or that `frame_numbers` repeat within one. Unless `has_videos`,
    `patients` that never repeat may be image ids, so only the words count then.
    """
    pairs = pd.DataFrame({"patient": patients, "study": studies}).drop_duplicates()
    patient_count = pairs["patient"].nunique()
    if pairs["study"].nunique() <= pairs["patient"].value_counts().max() + 1 < patient_count:
        return True
    sharer_counts = pairs.groupby("study")["patient"].transform("size")
    if pairs["patient"][sharer_counts > 1].nunique() <= patient_count / 2:
        return False
    if pairs["study"].str.contains(_VISIT_WORDS, case=False).any():
        return True
    if patients.is_unique and not has_videos:
        return False
    if sharer_counts.max() > 2:
        return True
    return frame_numbers is not None and pd.DataFrame({"study": studies, "frame": frame_numbers}).duplicated().any()


def _normalise_cell(text: str) -> str:
    """Return `normalise_class(text)`, or "" for any spelling of a missing value."""
    name = normalise_class(text)
    return "" if name in _MISSING_VALUES else name


def _normalise_findings(text: str) -> str:
    """Return the findings in `text`, normalised and joined by `|`, without those that spell a missing value."""
    return "|".join(name for name in split_findings(text) if name not in _MISSING_VALUES)


def _add_labels(
    table: pd.DataFrame, cells: pd.DataFrame, tasks: list[str], multi_label_tasks: list[str], options: DataOptions
) -> pd.DataFrame:
    """Add a column of normalised label text to `table` for each of `tasks`, and return it.

    Those in `multi_label_tasks` are parsed as label sets. If there is an anomaly column, `findings` is cleared on
    frames that are not anomalous. Raises `UserError` for an invalid anomaly flag or organ in `cells`.
    """
    for name in tasks:
        if name in multi_label_tasks:
            labels = map_categories(cells[name], _parse_label_set)
        elif name == ANOMALY:
            fix = "write 1 or 0, yes or no, or leave it empty if unknown"
            labels = _parse_choice(cells, name, FLAGS, normalise_flag, fix)
        elif name == ORGAN:
            organs = options.organs or ORGANS
            fix = f"write one of {', '.join(organs)}, or list other organs in passage order with --organs"
            labels = _parse_choice(cells, name, {organ: organ for organ in organs}, normalise_organ, fix)
        else:  # in an open set of classes, `NA` or `-` may be a class, so only an empty cell is unknown
            labels = map_categories(cells[name], normalise_class)
        table[get_label_column(name)] = labels
    if "findings" in cells and _ANOMALY_COLUMN in table:
        # Findings are reported as kinds of anomaly, so those of a normal frame, such as `bubbles`, are removed.
        table["findings"] = map_categories(
            table["findings"].astype("str").where(table[_ANOMALY_COLUMN] == ANOMALOUS, "")
        )
    return table


def _parse_choice(
    cells: pd.DataFrame, column: str, choices: Mapping[str, str], normalise: Callable[[str], str], fix: str
) -> pd.Categorical:
    """Return the value in `choices` of each normalised cell of `column`, or "". Raises with `fix` for any other."""
    values = map_categories(cells[column], lambda text: normalise(_normalise_cell(text)))
    check_cells(cells, column, ~values.isin(["", *choices]), fix)
    return map_categories(pd.Series(values), lambda value: choices.get(value, ""))


def _is_multi_label(cells: pd.DataFrame, column: str, options: DataOptions) -> bool:
    """Return whether `column` is in `options.multi_label`, or if that is None, is `findings` or has `|` in a cell.

    Detection never selects the organ, anomaly or an ordered column.
    """
    if options.multi_label is not None:
        return column in options.multi_label
    if column in (ORGAN, ANOMALY, *options.ordered):
        return False
    return column == "findings" or cells[column].str.contains("|", regex=False).any()


def _parse_label_set(text: str) -> str:
    """Return the labels in the cell `text` joined by `|`, with _NO_LABEL for none and `?` for unknown."""
    names = split_findings(text)
    return "|".join(_NO_LABEL if name in NO_FINDING_SPELLINGS else _normalise_cell(name) or "?" for name in names)


def _resolve_label_sets(table: pd.DataFrame, task: str) -> pd.Categorical:
    """Return the label column of `task` in `table` as `|a|b` for labels, `|` for no label, and "" for unknown.

    Its cells come from `_parse_label_set`. `?` alone means unknown, as does an empty cell, except in `findings`, where
    it means no label. For `findings` with an anomaly column, both mean no label on a normal frame, and
    unknown on any other.
    """

    def resolve_cell(text: str, *, if_empty: str, if_unknown: str) -> str:
        """Return the sorted labels of `text` as `|a|b`, or `|` for `none`, `if_unknown` for `?`, else `if_empty`."""
        parts = set(text.split("|")) - {""}
        if labels := sorted(parts - {"?", _NO_LABEL}):
            return "|" + "|".join(labels)
        if _NO_LABEL in parts:
            return "|"
        return if_unknown if parts else if_empty

    column = table[get_label_column(task)]
    if task != "findings" or _ANOMALY_COLUMN not in table:
        return map_categories(column, partial(resolve_cell, if_empty="|" if task == "findings" else "", if_unknown=""))
    if_normal = map_categories(column, partial(resolve_cell, if_empty="|", if_unknown="|")).astype("str")
    otherwise = map_categories(column, partial(resolve_cell, if_empty="", if_unknown="")).astype("str")
    return map_categories(pd.Series(np.where(table[_ANOMALY_COLUMN] == NORMAL, if_normal, otherwise)))


def _drop_repeated_rows(path: Path, table: pd.DataFrame) -> tuple[pd.DataFrame, list[Message]]:
    """Return the `table` of the manifest at `path` without exact repeats of a row, and a warning if there were any.

    Raises `UserError` if two rows disagree on an image, or have the same study and frame number.
    """
    warnings = []
    if (has_shared_path := table["path"].duplicated(keep=False)).any():
        rows = table[has_shared_path].drop(columns="given_path")
        repeats = rows.index[rows.duplicated()]
        _check_unique(path, rows.drop(index=repeats), ["path"], "have different values for one image; keep one")
        table = table.drop(index=repeats)
        text = f"{len(repeats):,} rows repeat an earlier row and were read once: {format_names(repeats)}."
        warnings.append(Message("repeated_rows", text))
    if "study" in table and "frame" in table:
        _check_unique(path, table, ["study", "frame"], "have the same study and frame; number each image differently")
    return table, warnings


def _check_unique(path: Path, table: pd.DataFrame, key: list[str], problem: str) -> None:
    """Raise `UserError` with `problem` if two rows of the manifest at `path` agree in all columns of `key`."""
    if (is_duplicate := table.duplicated(key)).any():
        rows = table.index[(table[key] == table.loc[is_duplicate.idxmax(), key]).all(axis=1)]
        raise UserError(f"{path}: rows {rows[0]} and {rows[1]} ({table.at[rows[0], 'path']}) {problem}")
