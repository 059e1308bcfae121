"""Patient identity across all inputs: which ids are one person, by shared ids or by shared images."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from nas.data.duplicates import group_near_duplicates
from nas.data.frames import LINKED_PATIENT_COLUMN, Frames, Source, map_categories
from nas.data.names import normalise_id

# Two ids are one patient if they share this many scenes (groups of near-duplicates) in this fraction of the frames of
# the smaller one, or `_CONCLUSIVE_SCENE_COUNT` scenes. Fewer are misfiled frames, or title screens.
MIN_SHARED_SCENES = 3
MIN_SHARED_FRACTION = 0.1
_CONCLUSIVE_SCENE_COUNT = 100
_MAX_IDS_PER_PATIENT = 3  # a scene that more ids have identifies nobody


def list_ids(source: Source) -> pd.DataFrame:
    """Return a row for each `study` of `source`, with its `normalise_id` keys `study_id` and `patient_id`.

    `patient_id` is "" if `source` has no patient column.
    """
    pairs = source.table.filter(["study", "patient"]).drop_duplicates().astype("str")
    patient_ids = pairs["patient"].map(normalise_id) if "patient" in pairs else ""
    return pairs[["study"]].assign(study_id=pairs["study"].map(normalise_id), patient_id=patient_ids)


def link_patients(sources: Sequence[Source], aliases: Iterable[tuple[str, str]] = ()) -> list[Source]:
    """Return `sources` with one name in `Source.patients` for all the ids of each patient.

    Ids are one patient if they have the same `normalise_id` key or a study with the same key, in any of `sources`, or
    if they are a pair in `aliases`. The name is the first of those ids. A source without study ids is unchanged.
    """
    nodes = DisjointSet()
    names = []
    patient_id_sets = [_collect_ids(source, "patient") for source in sources if "patient" in source.table]
    for source in sources:
        if "study" not in source.table:
            continue
        pairs = pd.DataFrame({"patient": source.patients, "study": source.table["study"]}).drop_duplicates()
        # A `study` column with exactly the patient ids of another source holds patient ids.
        is_patient_column = "patient" not in source.table and _collect_ids(source, "study") in patient_id_sets
        for patient, study in pairs.itertuples(index=False):
            patient_node = "patient", normalise_id(patient)
            study_node = patient_node if is_patient_column else ("study", normalise_id(study))
            nodes.add(patient_node)
            nodes.add(study_node)
            nodes.merge(patient_node, study_node)
            names.append(patient)
    for first, second in aliases:
        nodes.merge(("patient", normalise_id(first)), ("patient", normalise_id(second)))
    first_names: dict[object, str] = {}
    linked_names = {name: first_names.setdefault(nodes["patient", normalise_id(name)], name) for name in names}
    if all(normalise_id(name) == normalise_id(linked_name) for name, linked_name in linked_names.items()):
        return list(sources)
    return [
        source.assign_columns(**{LINKED_PATIENT_COLUMN: map_categories(source.patients, linked_names.__getitem__)})
        if "study" in source.table
        else source
        for source in sources
    ]


def _collect_ids(source: Source, column: str) -> set[str]:
    """Return the `normalise_id` keys of the ids in `column` of `source`."""
    return set(map(normalise_id, source.table[column].unique()))


def find_aliases(frames: Frames, pairs: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the pairs of patients of `frames` who share so many images that they are one person.

    Args:
        frames: The frames, with digests.
        pairs: The `first` and `second` row index in `frames` of each pair of duplicates or near-duplicates.
    """
    table = frames.table
    is_identified = ~frames.unidentified_mask
    patient_codes, patient_names = pd.factorize(table["patient"])
    pairs = pairs[is_identified[pairs["first"]] & is_identified[pairs["second"]]]
    pairs = pairs.assign(
        patient=patient_codes[pairs["first"]],
        other=patient_codes[pairs["second"]],
        digest=table["digest"].to_numpy()[pairs["first"]],
    )
    pairs = pairs[pairs["patient"] != pairs["other"]]
    if pairs.empty or pairs.groupby(["patient", "other"])["digest"].nunique().max() < MIN_SHARED_SCENES:
        return []
    scenes = _group_scenes(table, pairs)
    patient_counts = pd.Series(patient_codes[scenes.index], scenes.index).groupby(scenes).transform("nunique")
    is_identifying = patient_counts <= min(_MAX_IDS_PER_PATIENT, len(patient_names) - 1)
    pairs = pairs.assign(scene=pairs["first"].map(scenes))[pairs["first"].map(is_identifying)]
    frame_counts = np.bincount(patient_codes)
    aliases = []
    for _, shared in pairs.groupby(["patient", "other"]):
        patient, other = shared[["patient", "other"]].iloc[0]
        fraction = max(
            shared["first"].nunique() / frame_counts[patient], shared["second"].nunique() / frame_counts[other]
        )
        scene_count = shared["scene"].nunique()
        is_mostly_shared = fraction > 0.5 and shared["digest"].nunique() >= MIN_SHARED_SCENES  # a capsule at rest
        is_partly_shared = fraction >= MIN_SHARED_FRACTION and scene_count >= MIN_SHARED_SCENES
        if is_mostly_shared or is_partly_shared or scene_count >= _CONCLUSIVE_SCENE_COUNT:
            aliases.append((patient_names[patient], patient_names[other]))
    return aliases


def _group_scenes(table: pd.DataFrame, pairs: pd.DataFrame) -> pd.Series:
    """Return a scene number for each row of `table` that `pairs` name, indexed by that row.

    Rows have the same number if they are connected through `pairs`, equal digests or other near-duplicates.
    """
    digests = table["digest"].to_numpy()
    rows = np.union1d(pairs["first"], pairs["second"])
    rows = np.flatnonzero(np.isin(digests, digests[rows]))
    scenes = DisjointSet(rows)
    for first, second in zip(pairs["first"], pairs["second"], strict=True):
        scenes.merge(first, second)
    for groups in (digests[rows], group_near_duplicates(table["path"].take(rows))):
        for row, first_row in zip(rows, pd.Series(rows).groupby(groups).transform("first"), strict=True):
            scenes.merge(row, first_row)
    return pd.Series([scenes[row] for row in rows], rows)
