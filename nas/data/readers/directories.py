"""Scanning a data set's directory, and reading the generic layout `[<split>/][<class>/]*.jpg`."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from nas.data.frames import Source, get_label_column, make_path_table, map_categories
from nas.data.names import (
    LABEL,
    NOT_PATHOLOGIES,
    ORGANS,
    SPLIT_SPELLINGS,
    format_names,
    get_natural_key,
    normalise_class,
    normalise_organ,
)
from nas.data.options import DataOptions
from nas.data.readers.videos import read_unlabelled_videos
from nas.data.video import is_video
from nas.errors import UserError
from nas.messages import Message
from nas.task import ORGAN

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_STUDY_NAME = re.compile(r"[sS]?[0-9]+")
_NORMAL_NAME = re.compile(r"(normal|healthy|negative)\b.*")
_SCAN_DEPTH = 4


@dataclass(frozen=True)
class DirectoryTree:
    """The `directories` and `tables` in the top levels of `root`, shallowest first."""

    root: Path
    directories: tuple[Path, ...]
    tables: tuple[Path, ...]

    def find_table(self, name: str) -> Path | None:
        """Return the first table whose file name in lower case is `name`, or None."""
        return next((path for path in self.tables if path.name.lower() == name), None)

    def format_relative(self, path: Path) -> str:
        """Return `path` relative to `root`, with forward slashes."""
        return path.relative_to(self.root).as_posix()


def scan_directory(root: Path) -> DirectoryTree:
    """Return the directories and table files up to `_SCAN_DEPTH` levels below `root`, with `root` itself first.

    A directory named like a study (`12`, `s003`) is listed, but its contents are not.
    """
    directories = [root]
    tables = []
    level = [root]
    for _ in range(_SCAN_DEPTH):
        children = []
        for directory in level:
            entries = [entry for entry in iterate_entries(directory) if not is_image(entry.name)]
            for entry in sorted(entries, key=lambda entry: get_natural_key(entry.name)):
                if entry.is_dir():
                    children.append(Path(entry.path))
                elif entry.name.lower().endswith(_TABLE_SUFFIXES):
                    tables.append(Path(entry.path))
        directories += children
        level = [directory for directory in children if not _STUDY_NAME.fullmatch(directory.name)]
    return DirectoryTree(root, tuple(directories), tuple(tables))


def iterate_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the entries of `directory`, except names that start with `.`, `~$`, `__MACOSX` or `lost+found`."""
    with os.scandir(directory) as entries:
        yield from (entry for entry in entries if not entry.name.startswith((".", "~$", "__MACOSX", "lost+found")))


def is_image(name: str) -> bool:
    """Return whether the file `name` has an image suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def iterate_images(directory: Path) -> Iterator[str]:
    """Yield the names of the images directly in `directory`."""
    return (entry.name for entry in iterate_entries(directory) if is_image(entry.name))


def find_any_image(directory: Path) -> str:
    """Return the name of one image directly in `directory`, or "" if there is none."""
    return next(iterate_images(directory), "")


def list_files(root: Path) -> list[str]:
    """Return every file below `root`, as a relative path. A directory that links reach several times is listed once.

    Hidden and system entries are skipped, as in `iterate_entries`.
    """
    files = []
    pending = [(root, "")]
    visited = {root.resolve()}
    for directory, prefix in pending:
        for entry in iterate_entries(directory):
            if not entry.is_dir():
                files.append(prefix + entry.name)
            elif (resolved := Path(entry.path).resolve()) not in visited:
                visited.add(resolved)
                pending.append((Path(entry.path), f"{prefix}{entry.name}/"))
    return files


def read_class_directories(tree: DirectoryTree, options: DataOptions) -> Source:
    """Read the images in `tree`, each labelled with its directory, or else its videos. Raises `UserError` if empty.

    Single wrapper directories are skipped, and top directories named like splits set the `split` column. Videos are
    read, unlabelled, only if there is no image.
    """
    files = list_files(tree.root)
    images = [name for name in files if is_image(name)]
    if not images and (videos := sorted(filter(is_video, files))):
        return read_unlabelled_videos(tree.root, tree.root, videos)
    if not images:
        raise UserError(
            f"{tree.root}: found no images and no known label files. Pass a manifest (CSV or xlsx with a `path` "
            "column), or the directory of Galar, Rhode Island, Kvasir-Capsule, Capsule Vision 2024 or of classes"
        )
    table = make_path_table(tree.root, images)
    paths = table["given_path"]
    # Unpacking an archive leaves a single wrapper directory, which is skipped while there are directories below it.
    while _get_top_directories(paths).nunique() == 1 and paths.str.contains("/.*/").any():
        paths = paths.str.replace(r"^[^/]*/", "", regex=True)
    directories = _get_top_directories(paths)
    if set(map(normalise_class, directories.unique())) - {""} <= SPLIT_SPELLINGS.keys():
        table["split"] = map_categories(directories, lambda name: SPLIT_SPELLINGS.get(normalise_class(name), ""))
        directories = _get_top_directories(paths.str.replace(r"^[^/]*/", "", regex=True))
    source = _label_by_directory(tree.root, table, directories, options)
    if other_files := sorted(name for name in files if not is_image(name)):
        text = "Some files were not read, as they are not images."
        source = source.add_warnings(Message("unread_files", text, format_names(other_files, limit=5)))
    return source


def _get_top_directories(paths: pd.Series) -> pd.Series:
    """Return the first component of each of the relative `paths`, or "" for a bare file name."""
    return paths.str.replace(r"/.*|^[^/]*$", "", regex=True)


def _label_by_directory(root: Path, table: pd.DataFrame, directories: pd.Series, options: DataOptions) -> Source:
    """Return the `Source` of `root`, adding labels to `table` in place from each frame's entry in `directories`.

    If all are organ names, they label the organ task. Otherwise, if one is a normal class or `options.anomalies` is
    set, they are findings, and with more than two classes also `label`. Otherwise they are only `label`. If all are "",
    no label is added.
    """
    classes = map_categories(directories, normalise_class)
    names = sorted(set(classes.categories) - {""})
    if not names:
        return Source(root, "images", table)
    pathologies = None
    normal_names = [name for name in names if _is_normal_class(name, names)]
    if set(map(normalise_organ, names)) <= set(options.organs or ORGANS):
        table[get_label_column(ORGAN)] = map_categories(directories, normalise_organ)
    elif not normal_names and not options.anomalies:
        table[get_label_column(LABEL)] = classes
    else:
        table["findings"] = classes
        if len(names) > 2:  # with two classes, it would repeat the anomaly task
            table[get_label_column(LABEL)] = classes
        pathologies = tuple(name for name in names if name not in (*normal_names, *NOT_PATHOLOGIES))
    return Source(root, "class directories", table, pathologies=pathologies)


def _is_normal_class(name: str, names: Collection[str]) -> bool:
    """Return whether `name` is like `normal` or `healthy`, or negates one of `names`, as `non-bleeding` does."""
    is_negation = any(re.fullmatch(f"(non|not|no)[ -]?{re.escape(other)}", name) for other in names)
    return is_negation or bool(_NORMAL_NAME.fullmatch(name))
