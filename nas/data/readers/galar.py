"""Reader of Galar: a label file and a directory of frames for each of 80 studies."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import Source, concat_tables, get_label_column, make_categorical, make_constant, map_categories
from nas.data.names import FLAGS, NORMAL, ORGANS, format_names, normalise_class, normalise_flag, normalise_organ
from nas.data.options import DataOptions
from nas.data.parallel import map_parallel
from nas.data.readers.directories import DirectoryTree, find_any_image
from nas.errors import UserError
from nas.messages import Message
from nas.settings import normalise_name
from nas.tables import check_cells, parse_integers, read_table
from nas.task import ORGAN

PATHOLOGIES = (
    *("ulcer", "polyp", "active bleeding", "blood", "erythema", "erosion", "angiectasia"),
    *("ibd", "foreign body", "esophagitis", "varices", "hematin", "celiac", "cancer", "lymphangioectasis"),
)
PAPER_PATHOLOGIES = PATHOLOGIES[:7]
STUDIES = range(1, 81)
TEST_STUDIES = range(61, 81)
OLYMPUS_STUDIES = range(39, 61)


def is_galar(tree: DirectoryTree) -> bool:
    """Return whether `tree` has Galar's label files or its frames."""
    study = next((directory for directory in tree.directories if directory.name.isdecimal()), None)
    has_frames = study and re.fullmatch(r"frame_\d{6}\.PNG", find_any_image(study))
    return bool(has_frames or _find_label_files(tree, original=False))


def read_galar(tree: DirectoryTree, options: DataOptions) -> Source:
    """Read the studies in `tree` that have labels and frames, or all labels if no frames are unpacked.

    Corrected labels are preferred unless `options.original_labels` is set. Raises `UserError` for invalid labels.

    Studies 61 to 80 are the test split, unless no other study is read. The others have no split yet.
    """
    label_files = _find_label_files(tree, original=options.original_labels)
    if not label_files:
        release = "original " if options.original_labels else ""
        raise UserError(f"{tree.root}: found none of Galar's {release}label files; unpack Labels/1.csv to 80.csv here")
    directories = {
        int(path.name): path for path in tree.directories[::-1] if path.name.isdecimal() and find_any_image(path)
    }
    studies = sorted(label_files.keys() & directories.keys() or label_files)
    devices, warnings = _read_devices(tree, studies)
    has_development = any(study not in TEST_STUDIES for study in studies)

    def read_study(study: int) -> pd.DataFrame:
        """Return the frame table of recording number `study`, with `study`, `device` and `split` ("test" or "")."""
        table = _read_label_file(tree, label_files[study], directories.get(study, tree.root / str(study)))
        split = "test" if study in TEST_STUDIES and has_development else ""
        for name, value in (("study", str(study)), ("device", devices[study]), ("split", split)):
            table[name] = make_constant(value, len(table))
        return table

    if corrected_count := sum(_is_corrected(label_files[study]) for study in studies):
        text = f"Read the corrected labels of {corrected_count} studies; --original-labels reads the first release."
        warnings.append(Message("corrected_labels", text))
    if missing := [study for study in STUDIES if study not in studies]:
        details = f"no frames or no labels for {_format_ranges(missing)}"
        warnings.append(Message("studies_absent", f"Read {len(studies)} of Galar's 80 studies.", details))
    if not has_development or not any(study in TEST_STUDIES for study in studies):
        text = "Galar's split (1-60, then 61-80 for test) needs studies from both parts, so another was generated."
        warnings.append(Message("official_test_absent", text))
    table = concat_tables(list(map_parallel(read_study, studies)))
    source = Source(tree.root, "Galar", table, ordered=True, pathologies=PATHOLOGIES, val_fraction=0.3)
    return source.add_warnings(*warnings)


def _is_corrected(label_file: Path) -> bool:
    """Return whether the name of the parent or grandparent directory of `label_file` contains `labels_updated`."""
    return any("labels_updated" in directory.name.lower() for directory in label_file.parents[:2])


def _find_label_files(tree: DirectoryTree, *, original: bool) -> dict[int, Path]:
    """Return the label file in `tree` of each study, by number. Corrected files take precedence.

    With `original`, corrected files are ignored.
    """
    files = [path for path in tree.tables if re.fullmatch(r"[0-9]{1,3}", path.stem)]
    files = [path for path in files if not (original and _is_corrected(path))]
    return {int(path.stem): path for path in sorted(files, key=_is_corrected)}


def _read_label_file(tree: DirectoryTree, label_file: Path, directory: Path) -> pd.DataFrame:
    """Return one study's paths, frame numbers, findings and organs from `label_file`, sorted by frame number.

    The paths are in `directory`, which need not exist; `given_path` is relative to the root of `tree`. Raises
    `UserError` if the file has no rows, a repeated frame or an invalid cell.
    """
    cells = read_table(label_file, required_columns={"frame", "section", *PATHOLOGIES}, required_only=True)
    if cells.empty:
        raise UserError(f"{label_file}: it has a header and no rows; unpack it again")
    # `frame` names the image. `index` counts rows, and in PillCam studies it is a fifth of `frame`.
    frame_numbers = parse_integers(cells, "frame")
    check_cells(cells, "frame", pd.Index(frame_numbers).duplicated(), "an earlier row has that frame; keep one")
    organs = map_categories(cells["section"], normalise_organ)
    check_cells(cells, "section", ~organs.isin(["", *ORGANS]), f"expected one of {', '.join(ORGANS)}")

    suffix = Path(find_any_image(directory)).suffix if directory.is_dir() else ""
    names = pd.Series(frame_numbers).astype("str").str.pad(6, fillchar="0") + (suffix or ".PNG")
    table = pd.DataFrame(
        {
            "given_path": f"{tree.format_relative(directory)}/frame_" + names,
            "path": f"{directory.as_posix()}/frame_" + names,
            "frame": frame_numbers,
            "findings": _parse_findings(cells),
            get_label_column(ORGAN): organs,
        }
    )
    return table if table["frame"].is_monotonic_increasing else table.sort_values("frame")


def _parse_findings(cells: pd.DataFrame) -> pd.Categorical:
    """Return each row's flagged pathologies joined by `|`, or NORMAL if it has none."""
    bit_masks = np.zeros(len(cells), np.int32)
    for bit, name in enumerate(map(normalise_name, PATHOLOGIES)):
        column = cells[name].array
        flags = column != "0"
        if flags.any() and (flags != (column == "1")).any():  # the published files have only 0 and 1
            values = map_categories(cells[name], lambda text: FLAGS.get(normalise_flag(text), ""))
            check_cells(cells, name, values == "", "expected 0 or 1")
            flags = values != NORMAL
        bit_masks[flags] |= 1 << bit
    codes, distinct_masks = pd.factorize(bit_masks)
    names = ["|".join(name for bit, name in enumerate(PATHOLOGIES) if mask >> bit & 1) for mask in distinct_masks]
    return make_categorical(codes, [name or NORMAL for name in names])


def _read_devices(tree: DirectoryTree, studies: list[int]) -> tuple[dict[int, str], list[Message]]:
    """Return the capsule system by study number, for `studies`, and a warning if metadata.csv does not state them all.

    A study that it omits is assumed to be `olympus` if it is in `OLYMPUS_STUDIES`, and otherwise `pillcam`.
    """
    stated = {}
    if metadata := tree.find_table("metadata.csv"):
        cells = read_table(metadata, required_columns={"file name", "capsule system"})
        for name, system in zip(cells["file_name"], cells["capsule_system"], strict=True):
            if (number := re.search(r"\d+", name)) and system:
                stated[int(number[0])] = normalise_class(system)
    assumed = {study: "olympus" if study in OLYMPUS_STUDIES else "pillcam" for study in studies if study not in stated}
    text = "Assumed Olympus for studies 39-60 and PillCam for the others, where no metadata names the capsule system."
    warnings = [Message("devices_assumed", text, _format_ranges(list(assumed)))] if assumed else []
    return stated | assumed, warnings


def _format_ranges(numbers: list[int]) -> str:
    """Return the ascending `numbers` as ranges, such as `1-3, 7`. After 40 ranges, the rest are only counted."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    ranges = [f"{start}-{end}" if start < end else start for start, end in zip(starts, ends, strict=True)]
    return format_names(ranges, limit=40)
