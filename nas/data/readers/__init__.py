"""One reader for each data layout, all returning a `Source`, and the detection of which one a path needs."""

import os
from collections.abc import Callable
from pathlib import Path

from nas.data.frames import Source, make_path_table
from nas.data.options import DataOptions, Layout
from nas.data.readers.directories import DirectoryTree, is_image, read_class_directories, scan_directory
from nas.data.readers.galar import is_galar, read_galar
from nas.data.readers.kvasir import is_cv2024, is_kvasir_capsule, read_cv2024, read_kvasir_capsule
from nas.data.readers.manifest import read_manifest
from nas.data.readers.rhode_island import is_rhode_island, read_rhode_island
from nas.data.readers.videos import read_unlabelled_videos
from nas.data.video import is_video
from nas.errors import UserError
from nas.tables import read_table

# Each layout's detector and reader, in the order in which they are tried. Capsule Vision 2024 contains
# Kvasir-Capsule's images, so it precedes that layout. Class directories match any directory.
_READERS: dict[Layout, tuple[Callable[[DirectoryTree], bool], Callable[[DirectoryTree, DataOptions], Source]]] = {
    "galar": (is_galar, read_galar),
    "rhode_island": (is_rhode_island, read_rhode_island),
    "cv2024": (is_cv2024, read_cv2024),
    "kvasir_capsule": (is_kvasir_capsule, read_kvasir_capsule),
    "classes": (lambda tree: True, read_class_directories),
}
_MANIFEST_NAMES = ("manifest.csv", "manifest.tsv", "manifest.xlsx")
_PUBLISHED_TABLES = ("training_data.xlsx", "validation_data.xlsx", "path_train.csv", "path_valid.csv", "path_test.csv")


def read_source(path: Path, options: DataOptions) -> Source:
    """Read the manifest, image, video or data set directory at `path`. Raises `UserError` if it is invalid."""
    # Symbolic links are not resolved: the paths in a linked manifest are relative to the link.
    absolute = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100
    if not absolute.exists():
        raise UserError(f"{path}: no such file or directory; pass a manifest or a data set's directory")
    if absolute.is_dir():
        try:
            return _read_directory(absolute, options)
        except UnicodeEncodeError as error:
            raise UserError(f"{path}: the name {error.object!a} is not UTF-8; rename that file") from error
    if is_image(absolute.name):
        return Source(absolute, "image", make_path_table(Path.cwd(), [str(path.expanduser())]))
    if is_video(absolute.name):
        return read_unlabelled_videos(absolute, Path.cwd(), [str(path.expanduser())])
    if absolute.name.lower() in _PUBLISHED_TABLES and options.layout != "manifest":
        raise UserError(f"{path}: this is a label file of a public data set; pass the data set's directory instead")
    return read_manifest(absolute, options)


def find_manifests(directory: Path) -> list[Path]:
    """Return the files in `directory` that have one of `_MANIFEST_NAMES`."""
    return [path for path in directory.iterdir() if path.name.lower() in _MANIFEST_NAMES]


def _read_directory(root: Path, options: DataOptions) -> Source:
    """Read the directory `root` as `options.layout`, or if that is None, by its manifest or its detected layout.

    Raises `UserError` if it has several manifests, or none although that layout is requested, or if detection finds
    only class directories next to a table with a `path` column.
    """
    if options.layout in (None, "manifest"):
        manifests = find_manifests(root)
        if len(manifests) == 1:
            return read_manifest(manifests[0], options)
        if manifests or options.layout:
            raise UserError(f"{root}: it holds {len(manifests)} manifests; pass the path of the one to read")
    tree = scan_directory(root)
    layout: Layout = options.layout or next(name for name, (matches, _) in _READERS.items() if matches(tree))
    if layout == "classes" and not options.layout:
        # Next to a manifest, directories are as likely to be patients as classes.
        manifest = next((table for table in tree.tables if table.parent == root and _is_manifest(table)), None)
        if manifest:
            fix = "to read class directories, pass --layout classes"
            raise UserError(f"{root}: to read {manifest.name}, pass its path; {fix}")
    return _READERS[layout][1](tree, options)


def _is_manifest(path: Path) -> bool:
    """Return whether `path` is a readable table with a `path` column and at least one row."""
    try:
        return not read_table(path, required_columns={"path"}, required_only=True).empty
    except UserError:
        return False
