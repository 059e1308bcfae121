"""Reader of Rhode Island: `s003/3_small_bowel/image-00016.png`, with lists that define the official split."""

import re
from pathlib import Path

import pandas as pd

from nas.data.frames import Source, concat_tables, get_label_column, make_constant, make_path_table, map_categories
from nas.data.names import format_names, normalise_organ
from nas.data.options import DataOptions
from nas.data.readers.directories import DirectoryTree, iterate_entries, iterate_images
from nas.errors import UserError
from nas.messages import Message
from nas.tables import check_cells, read_table
from nas.task import ORGAN

STUDY_COUNT = 424
_LIST_FILES = {"train": "path_train.csv", "val": "path_valid.csv"}
_ORGAN_DIRECTORIES = ("1_esophagus", "2_stomach", "3_small_bowel", "4_colon")
_FRAME_NUMBER = r"^.*?([0-9]{1,18})\.\w+$"


def is_rhode_island(tree: DirectoryTree) -> bool:
    """Return whether `tree` has the official lists, or studies with numbered organ directories."""
    return any(map(tree.find_table, _LIST_FILES.values())) or bool(_find_study_directories(tree))


def read_rhode_island(tree: DirectoryTree, options: DataOptions) -> Source:
    """Read every frame of the studies unpacked in `tree`, or the listed frames if none is unpacked.

    Raises `UserError` if there is no study, or if `options.official_split` is set and a list is missing.

    The studies in path_test.csv are the test split, and the others have none yet. With `options.official_split`, those
    others have only their listed frames, in the official training and validation splits.
    """
    directories = _find_study_directories(tree)
    listed = _read_frame_lists(tree)
    test_studies = _read_test_studies(tree)
    studies = sorted(directories or listed)
    if not studies:
        raise UserError(f"{tree.root}: found no Rhode Island studies, such as s003/2_stomach/, and no path_valid.csv")
    if options.official_split and not (test_studies and all(map(tree.find_table, _LIST_FILES.values()))):
        raise UserError(f"{tree.root}: --official-split needs path_train.csv, path_valid.csv and path_test.csv here")

    tables = []
    for study in studies:
        directory = directories.get(study, tree.root / study)
        splits = listed.get(study, {})
        if not options.official_split or study in test_studies:
            # Listed frames are included even if they are absent, so that they are reported as missing.
            splits = dict.fromkeys([*_list_frames(directory), *splits], "test" if study in test_studies else "")
        if splits:
            tables.append(_build_study_table(tree, study, directory, splits))
    warnings = _build_warnings(studies, test_studies, set(listed), official_split=options.official_split)
    return Source(tree.root, "Rhode Island", concat_tables(tables), ordered=True, warnings=tuple(warnings))


def _find_study_directories(tree: DirectoryTree) -> dict[str, Path]:
    """Return the directories like `s003` in `tree` that have organ directories, by lower-case name; shallowest wins."""
    candidates = [directory for directory in tree.directories[::-1] if re.fullmatch(r"s\d+", directory.name.lower())]
    return {directory.name.lower(): directory for directory in candidates if _find_organ_directories(directory)}


def _find_organ_directories(study: Path) -> list[Path]:
    """Return the subdirectories of the recording's directory `study` that are named like `2_stomach`, unsorted."""
    return [Path(entry.path) for entry in iterate_entries(study) if entry.name.lower() in _ORGAN_DIRECTORIES]


def _list_frames(study: Path) -> list[str]:
    """Return the images of the directory `study` as `<organ directory>/<name>`, or none if it does not exist."""
    organs = _find_organ_directories(study) if study.is_dir() else []
    return [f"{organ.name}/{name}" for organ in organs for name in iterate_images(organ)]


def _read_frame_lists(tree: DirectoryTree) -> dict[str, dict[str, str]]:
    """Return the official split of each listed frame, by study and then by path within the study.

    The result is like `{"s003": {"2_stomach/image-00016.png": "train"}}`, and a split is "train" or "val".
    """
    listed: dict[str, dict[str, str]] = {}
    for split, name in _LIST_FILES.items():
        if file := tree.find_table(name):
            cells = read_table(file, required_columns={"path"})
            paths = cells["path"].str.replace("\\", "/", regex=False)
            is_valid = paths.str.fullmatch(rf"(.*/)?s\d+/({'|'.join(_ORGAN_DIRECTORIES)})/[^/]+", case=False)
            check_cells(cells, "path", ~is_valid, "expected a path like s003/2_stomach/image-00016.png")
            for path in paths.tolist():
                study, organ, image = path.split("/")[-3:]
                listed.setdefault(study.lower(), {})[f"{organ}/{image}"] = split
    return listed


def _read_test_studies(tree: DirectoryTree) -> set[str]:
    """Return the lower-case study ids in path_test.csv, or an empty set if `tree` lacks that file."""
    file = tree.find_table("path_test.csv")  # only ids, with no header
    return {name.decode() for name in re.findall(rb"\bs\d+\b", file.read_bytes().lower())} if file else set()


def _build_study_table(tree: DirectoryTree, study: str, directory: Path, splits: dict[str, str]) -> pd.DataFrame:
    """Return the frame table of the study id `study`, sorted by frame number, with organs from the directory names.

    `splits` maps each image's path within `directory` to its split or "". Raises `UserError` if a name has no number.
    """
    paths = pd.Series(list(splits), dtype="str")
    if not (is_numbered := paths.str.match(_FRAME_NUMBER)).all():
        raise UserError(f"{directory / paths[~is_numbered].iloc[0]}: expected a name like image-00016.png; remove it")
    table = make_path_table(tree.root, f"{tree.format_relative(directory)}/" + paths)
    table["study"] = make_constant(study, len(table))
    table["frame"] = paths.str.replace(_FRAME_NUMBER, r"\1", regex=True).astype("int64")
    table["split"] = map_categories(pd.Series(list(splits.values())))
    table[get_label_column(ORGAN)] = map_categories(paths.str.replace("/.*", "", regex=True), normalise_organ)
    return table.sort_values("frame")


def _build_warnings(
    studies: list[str], test_studies: set[str], listed_studies: set[str], *, official_split: bool
) -> list[Message]:
    """Return a warning on whether the official split is kept, and others if studies or all test studies are absent.

    All three hold study ids: `studies` were read, `test_studies` are in path_test.csv, and `listed_studies` are in the
    other official lists.
    """
    cause = "The official training and validation lists share their patients"
    if official_split:
        warnings = [Message("official_split_leaks", f"{cause}, so validation scores are optimistic.")]
    else:
        text = f"{cause}, so those studies were re-split; --official-split keeps the lists."
        warnings = [Message("official_split_replaced", text)]
    if len(studies) < STUDY_COUNT:
        missing = sorted((test_studies | listed_studies) - set(studies))
        text = f"Read {len(studies)} of Rhode Island's {STUDY_COUNT} studies."
        warnings.append(Message("studies_absent", text, f"no frames for {format_names(missing)}" if missing else ""))
    if test_studies.isdisjoint(studies):
        text = "No study here is named in a path_test.csv, so the test studies are not the official ones."
        warnings.append(Message("official_test_absent", text))
    return warnings
