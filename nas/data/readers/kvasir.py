"""Readers of Kvasir-Capsule, and of Capsule Vision 2024, which includes its images under the same names.

Kvasir-Capsule is `<class>/<video>_<frame>.jpg`, with metadata.csv and two official folds. Capsule Vision 2024 is
`{training,validation}/<Class>/<source set>/*.jpg`, with a workbook for each part.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import (
    Source,
    concat_tables,
    get_label_column,
    make_categorical,
    make_constant,
    make_path_table,
    map_categories,
)
from nas.data.names import LABEL, NORMAL, format_names, normalise_class
from nas.data.options import DataOptions
from nas.data.readers.directories import DirectoryTree, find_any_image, is_image, iterate_images, list_files
from nas.data.splits import PSEUDO_STUDY_COUNT
from nas.errors import UserError
from nas.messages import Message
from nas.settings import normalise_name
from nas.tables import check_cells, parse_integers, read_table

KVASIR_PATHOLOGIES = (
    *("angiectasia", "blood fresh", "blood hematin", "erosion", "erythema"),
    *("foreign body", "lymphangiectasia", "polyp", "ulcer"),
)
KVASIR_CLASSES = (*KVASIR_PATHOLOGIES, "ampulla of vater", "ileocecal valve", NORMAL, "pylorus", "reduced mucosal view")
CV2024_CLASSES = (
    *("angioectasia", "bleeding", "erosion", "erythema", "foreign body"),
    *("lymphangiectasia", NORMAL, "polyp", "ulcer", "worms"),
)
_IMAGE_NAME = r"([0-9a-f]{16})_([0-9]{1,18})\.\w+"
_IMAGE_NAME_FIX = "expected a name like <video id>_<frame>.jpg"
_FOLD_FILES = {"train": "split_0.csv", "test": "split_1.csv"}  # validation studies are then drawn from fold 0
_CLASS_SPELLINGS = {
    "blood": "blood fresh",
    "hematin": "blood hematin",
    "erythematous": "erythema",
    "foreign bodies": "foreign body",
    "ileo cecal valve": "ileocecal valve",
    **dict.fromkeys(("normal clean mucosa", "normal mucosa"), NORMAL),
}
_CV2024_SPLITS = {"training": "train", "validation": "test"}  # papers report on the official validation part
_CV2024_SOURCE_SETS = ("kid", "kvasir", "see-ai", "aiims")


def is_kvasir_capsule(tree: DirectoryTree) -> bool:
    """Return whether `tree` has Kvasir-Capsule's metadata or folds, or class directories with its image names."""
    if metadata := tree.find_table("metadata.csv"):
        with metadata.open("rb") as file:
            if re.search(rb"(?i)finding.class", file.read(4096)):
                return True
    return all(map(tree.find_table, _FOLD_FILES.values())) or bool(_find_class_directories(tree))


def read_kvasir_capsule(tree: DirectoryTree, options: DataOptions) -> Source:
    """Read the labelled images in `tree`. Raises `UserError` if its label files or names are invalid.

    A frame with two classes keeps both as findings, and has its pathology as `label`. Videos are re-split unless
    `options.official_split` is set.
    """
    files = {
        (name, _normalise_kvasir_class(directory.name)): f"{tree.format_relative(directory)}/{name}"
        for directory in _find_class_directories(tree)
        for name in iterate_images(directory)
    }
    classes: dict[str, set[str]] = {}
    for name, finding in _read_kvasir_labels(tree) or files:
        classes.setdefault(name, set()).add(finding)
    if not classes:
        raise UserError(f"{tree.root}: found neither Kvasir-Capsule's metadata.csv nor its class directories")
    if invalid := sorted(set().union(*classes.values()) - set(KVASIR_CLASSES)):
        raise UserError(
            f"{tree.root}: Kvasir-Capsule has no class {format_names(invalid)}; rename it, or use a manifest"
        )

    paths = {name: path for (name, _), path in files.items()}
    unpacked_classes = {finding for name in paths if len(classes.get(name, ())) == 1 for finding in classes[name]}
    names = [name for name in classes if not files or name in paths or classes[name] & unpacked_classes]
    labels = [min(classes[name], key=lambda finding: (finding not in KVASIR_PATHOLOGIES, finding)) for name in names]
    relative_paths = [paths.get(name, f"{label}/{name}") for name, label in zip(names, labels, strict=True)]
    table = make_path_table(tree.root, relative_paths)
    name_parts = pd.Series(names, dtype="str").str.extract(f"^{_IMAGE_NAME}$")
    if name_parts[0].isna().any():
        raise UserError(f"{table['path'][name_parts[0].isna()].iloc[0]}: {_IMAGE_NAME_FIX}")
    table["study"] = map_categories(name_parts[0])
    table["frame"] = name_parts[1].astype("int64")
    table["findings"] = map_categories(pd.Series(["|".join(sorted(classes[name])) for name in names]))
    table[get_label_column(LABEL)] = map_categories(pd.Series(labels))
    source = Source(tree.root, "Kvasir-Capsule", table, ordered=True, pathologies=KVASIR_PATHOLOGIES)
    source = source.add_warnings(*_describe_coverage(classes, set(paths), unpacked_classes))
    if options.official_split:
        return _apply_official_folds(tree, source, names)
    text = "The official folds share videos, so the videos were re-split; --official-split keeps the folds."
    return source.add_warnings(Message("official_split_replaced", text))


def _normalise_kvasir_class(text: str) -> str:
    """Return the class name `text` in lower case, with spaces for hyphens and aliases as in `KVASIR_CLASSES`."""
    name = normalise_class(normalise_class(text).replace("-", " "))
    return _CLASS_SPELLINGS.get(name, name)


def _find_class_directories(tree: DirectoryTree) -> list[Path]:
    """Return the directories below the root of `tree` whose first image is named like `<video id>_<frame>.jpg`."""
    return [directory for directory in tree.directories[1:] if re.fullmatch(_IMAGE_NAME, find_any_image(directory))]


def _read_kvasir_labels(tree: DirectoryTree) -> list[tuple[str, str]]:
    """Return (image name, class) pairs from metadata.csv, or from the fold files if neither it nor any image exists."""
    if metadata := tree.find_table("metadata.csv"):
        return _read_label_file(metadata, "finding_class")
    fold_files = [] if _find_class_directories(tree) else filter(None, map(tree.find_table, _FOLD_FILES.values()))
    return [row for file in fold_files for row in _read_label_file(file, "label")]


def _read_label_file(path: Path, class_column: str) -> list[tuple[str, str]]:
    """Return (image name, normalised class) for each row of the table `path`, whose classes are in `class_column`.

    Raises `UserError` for a malformed name, or a class outside `KVASIR_CLASSES`.
    """
    cells = read_table(path, required_columns={"filename", class_column}, required_only=True)
    check_cells(cells, "filename", ~cells["filename"].str.fullmatch(_IMAGE_NAME), _IMAGE_NAME_FIX)
    classes = map_categories(cells[class_column], _normalise_kvasir_class)
    check_cells(cells, class_column, ~classes.isin(KVASIR_CLASSES), f"expected one of {', '.join(KVASIR_CLASSES)}")
    return list(zip(cells["filename"].tolist(), classes.tolist(), strict=True))


def _describe_coverage(classes: dict[str, set[str]], images: set[str], unpacked_classes: set[str]) -> list[Message]:
    """Return warnings for frames with several classes, classes that are not unpacked, and unlisted images.

    `classes` has the listed classes by image name, `images` the names on disk, and `unpacked_classes` the classes that
    have images on disk.
    """
    warnings = []
    if count := sum(len(findings) > 1 for findings in classes.values()):
        text = f"{count} frames have two classes; each is read once, with a pathology as its label if it has one."
        warnings.append(Message("multi_class_frames", text))
    if images and (absent := sorted(set().union(*classes.values()) - unpacked_classes)):
        text = f"No directory is unpacked for these classes, so they were omitted: {format_names(absent)}."
        warnings.append(Message("classes_absent", text))
    if unlisted := sorted(images - classes.keys()):
        text = "Frames that the metadata does not list were omitted."
        warnings.append(Message("unlisted_frames", text, format_names(unlisted, limit=3)))
    return warnings


def _apply_official_folds(tree: DirectoryTree, source: Source, image_names: list[str]) -> Source:
    """Return `source` with official fold 0 as train and fold 1 as test, and a warning that they share videos.

    `image_names` has the file name of each row, and rows in neither fold are dropped. Raises `UserError` if `tree`
    lacks a fold file.
    """
    splits: dict[str, str] = {}
    for split, file_name in _FOLD_FILES.items():
        if not (file := tree.find_table(file_name)):
            raise UserError(f"{tree.root}: --official-split needs {file_name} here")
        splits |= {name: split for name, _ in _read_label_file(file, "label")}
    table = source.table.assign(split=map_categories(pd.Series([splits.get(name, "") for name in image_names])))
    table = table[table["split"] != ""]
    shared_count = (table.groupby("study")["split"].nunique() > 1).sum()
    text = (
        f"Official folds: 0 to train and validate, 1 to test; {len(image_names) - len(table)} frames in neither are "
        f"omitted. {shared_count} videos are in both, so test scores are optimistic."
    )
    return replace(source, table=table).add_warnings(Message("official_split_leaks", text))


def is_cv2024(tree: DirectoryTree) -> bool:
    """Return whether `tree` has a workbook or a directory of Capsule Vision 2024."""
    return any(tree.find_table(f"{part}_data.xlsx") or _find_part_directory(tree, part) for part in _CV2024_SPLITS)


def read_cv2024(tree: DirectoryTree, options: DataOptions) -> Source:
    """Read both parts in `tree`, recovering studies from the image names. Raises `UserError` if neither is valid.

    The parts are merged and re-split unless `options.official_split` is set.
    """
    parts = [part for part in _CV2024_SPLITS if _find_part_directory(tree, part)]
    parts = parts or [part for part in _CV2024_SPLITS if tree.find_table(f"{part}_data.xlsx")]
    if not parts:
        raise UserError(f"{tree.root}: found neither training_data.xlsx nor training/<Class>/<source set>/ directories")
    table = concat_tables([_read_part(tree, part) for part in parts])
    table["findings"] = table[get_label_column(LABEL)]
    table["study"], table["frame"] = _recover_studies(table["path"])
    warnings = [Message("part_absent", f"The {part} part is absent.") for part in _CV2024_SPLITS if part not in parts]
    if options.official_split:
        text = (
            "Official split: its validation part is the test set here. It holds frames adjacent to training frames, "
            "so test scores are optimistic."
        )
        warnings.append(Message("official_split_leaks", text))
    else:
        table = table.drop(columns="split")
        text = (
            "The official parts share videos, so frames were regrouped by the video in their names. SEE-AI names "
            "have none, and were divided into contiguous blocks. --official-split keeps the parts."
        )
        warnings.append(Message("official_split_replaced", text))
    pathologies = tuple(name for name in CV2024_CLASSES if name != NORMAL)
    return Source(tree.root, "Capsule Vision 2024", table, pathologies=pathologies, warnings=tuple(warnings))


def _find_part_directory(tree: DirectoryTree, part: str) -> Path | None:
    """Return the directory named `part` in `tree` that holds `<Class>/<source set>/` directories, or None."""
    source_sets = (path for path in tree.directories if path.name.lower() in _CV2024_SOURCE_SETS)
    return next((path.parent.parent for path in source_sets if path.parent.parent.name.lower() == part), None)


def _read_part(tree: DirectoryTree, part: str) -> pd.DataFrame:
    """Return the paths, `label` and official `split` of `part`: "training" is train, and "validation" is test.

    Labels come from its workbook in `tree`, or else from its class directories. Raises `UserError` if the workbook is
    empty, or a row does not mark exactly one class.
    """
    directory = _find_part_directory(tree, part)
    root = directory.parent if directory else tree.root
    if workbook := tree.find_table(f"{part}_data.xlsx"):
        # The published validation workbook has totals on a second sheet, under the same header.
        cells = read_table(workbook, required_columns={"image_path", *CV2024_CLASSES}, first_sheet=True)
        if cells.empty:
            raise UserError(f"{workbook}: it has a header and no rows; unpack it again")
        flags = np.stack([parse_integers(cells, normalise_name(name)) for name in CV2024_CLASSES], axis=1)
        check_cells(cells, "image_path", flags.sum(axis=1) != 1, "mark exactly one of its ten classes with 1")
        table = make_path_table(root, cells["image_path"])
        labels = make_categorical(flags.argmax(axis=1), CV2024_CLASSES)
    else:
        assert directory is not None
        images = pd.Series([name for name in list_files(directory) if is_image(name)], dtype="str")
        table = make_path_table(root, f"{directory.name}/" + images)
        labels = map_categories(images.str.replace("/.*", "", regex=True), normalise_class)
    return table.assign(split=make_constant(_CV2024_SPLITS[part], len(table)), **{get_label_column(LABEL): labels})


def _recover_studies(paths: pd.Series) -> tuple[pd.Categorical, np.ndarray]:
    """Return the study id and the frame number of each of Capsule Vision 2024's `paths`.

    Both are parsed from the file names. SEE-AI's name no video, so they form up to `PSEUDO_STUDY_COUNT` contiguous
    blocks.
    """
    names, numbers = zip(*map(_parse_image_path, paths.tolist()), strict=True)
    studies = np.array(names, object)
    frame_numbers = np.array(numbers)
    # SEE-AI numbers its images consecutively across patients and classes, so adjacent numbers stay together.
    rows = np.flatnonzero(studies == "see-ai")
    ranks = np.unique(frame_numbers[rows], return_inverse=True)[1]
    studies[rows] = [f"see-ai run {block + 1}" for block in ranks * PSEUDO_STUDY_COUNT // (ranks.max(initial=0) + 1)]
    return map_categories(pd.Series(studies)), frame_numbers


def _parse_image_path(path: str) -> tuple[str, int]:
    """Return the study id and the frame number (0 if absent) in the file name of a Capsule Vision 2024 `path`.

    The study is Kvasir-Capsule's video id, or `see-ai` for that source set, or else the source set and the name's
    prefix.
    """
    source_set, name = path.lower().split("/")[-2:]
    if video := re.fullmatch(_IMAGE_NAME, name):
        return video[1], int(video[2])
    # `worm1_1016` is a frame of the video worm1. For `normalcolon12`, only the series is known.
    series = re.match(r"[a-z]*(\d+(?=_))?", name)
    number = re.search(r"(\d{1,18})(~\d+)?\.\w+$", name)
    study = source_set if source_set == "see-ai" or not series else f"{source_set} {series[0]}"
    return study, int(number[1]) if number else 0
