"""Writing files without loss: atomic writes, and the checks that keep a command from overwriting the user's files."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import file_digest, sha256
from pathlib import Path

import platformdirs

from nas.errors import UserError

PRIVATE_DIRECTORY = "private"  # holds keys and files with real names, and only its owner can read it
TABLE_SUFFIXES = (".csv", ".xlsx")
# A new output directory with one of these suffixes was meant to be a file.
_FILE_SUFFIXES = (
    *TABLE_SUFFIXES,
    *(".c", ".cc", ".h", ".htm", ".html", ".jpeg", ".jpg", ".json", ".md", ".onnx", ".pdf", ".png", ".pt", ".pth"),
    *(".safetensors", ".svg", ".tflite", ".tsv", ".txt", ".xls", ".yaml", ".yml", ".zip"),
)


def resolve_cache_directory() -> Path:
    """Return `NAS_CACHE_DIR` or else the platform's cache directory. It may not exist."""
    return Path(os.environ.get("NAS_CACHE_DIR") or platformdirs.user_cache_path("nas")).expanduser().absolute()


def get_data_directory() -> Path:
    """Return `NAS_DATA_DIR` or else the platform's directory for user data. It may not exist."""
    return Path(os.environ.get("NAS_DATA_DIR") or platformdirs.user_data_path("nas")).expanduser().absolute()


@contextmanager
def annotate_os_error(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that has no file name, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_atomic(path: Path, content: bytes | str, *, mode: int = 0o666) -> None:
    """Replace `path` with `content`, so that a crash leaves either the old content or the new.

    Missing parent directories are created, and text is encoded as UTF-8. `mode` holds the file's permission bits,
    before the umask is applied.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.touch(mode)
        with annotate_os_error(path), partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_private_directory(directory: Path) -> None:
    """Create `directory` if necessary, and make it accessible only to its owner."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # some file systems, such as FAT, have no permission bits
        directory.chmod(0o700)  # a copied directory may have lost its mode


def write_private(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` atomically, so that only the owner can read the file or open its directory."""
    create_private_directory(path.parent)
    write_atomic(path, content, mode=0o600)


def truncate_incomplete_line(path: Path) -> None:
    """Remove a last line of `path` that a crash left incomplete, so that the next line can be appended.

    A missing file is created empty.
    """
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that `write_atomic` left under `directory` when its process was killed."""
    for partial in directory.rglob(".*.[0-9]*.partial"):
        partial.unlink(missing_ok=True)


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of `content`, in hexadecimal."""
    return sha256(content).hexdigest()


def check_output_directory(directory: Path, markers: Collection[str] = (), *, option: str = "--out") -> None:
    """Apply the one policy for output directories: a command writes only to a new one, an empty one, or its own.

    Args:
        directory: Where the command is about to write. Hidden files, such as `.DS_Store`, do not count as content.
        markers: File names, any of which shows that the same command wrote the directory before.
        option: The command-line option that named the directory, for the error message.

    Raises:
        UserError: `directory` is a file, is new and has the extension of one, or holds other files.
    """
    if not directory.is_dir():
        if directory.exists() or directory.is_symlink():
            raise UserError(f"{directory}: not a directory; pass a new or empty directory to {option}")
        if directory.suffix.lower() in _FILE_SUFFIXES:
            raise UserError(f"{directory}: {option} takes a directory; pass a name without {directory.suffix}")
        return
    names = {path.name for path in directory.iterdir()}
    if names.isdisjoint(markers) and any(not name.startswith(".") for name in names):
        raise UserError(f"{directory}: it holds other files; pass a new or empty directory to {option}")


def check_replaceable(directory: Path, digests: Mapping[str, Collection[str]]) -> None:
    """Check that a command may replace or delete some files of `directory`, which others may share.

    Args:
        directory: The output directory.
        digests: For each relative path, the `compute_digest` of every content that the command has written there.

    Raises:
        UserError: `directory` is a file, or one of the paths was edited, is another program's, or leads elsewhere.
    """
    if not directory.is_dir():
        check_output_directory(directory)
    if names := [name for name in digests if not _is_replaceable(directory, name, digests[name])]:
        raise UserError(
            f"{directory}: your version of {', '.join(names)} would be lost; move it, or pass a new directory to --out"
        )


def _is_replaceable(directory: Path, name: str, digests: Collection[str]) -> bool:
    """Return whether the file `name` in `directory` is absent, or has a SHA-256 digest among `digests`.

    It is False if `name` is absolute, leaves `directory`, passes through a symbolic link, or has a file as its parent.
    """
    path = directory / name
    if Path(name).is_absolute() or path.resolve() != directory.resolve() / name:  # a link, or outside the directory
        return False
    if path.parent.exists() and not path.parent.is_dir():
        return False
    return not path.exists() or (path.is_file() and compute_digest(path.read_bytes()) in digests)


def check_output_file(
    path: Path, inputs: Iterable[Path] = (), *, suffixes: Collection[str] = TABLE_SUFFIXES, option: str = "--out"
) -> None:
    """Apply the one policy for output files: a command replaces only a file that nas wrote there and nobody has edited.

    Call `register_output_file` after writing the file.

    Args:
        path: Where the command is about to write.
        inputs: The files that the command reads.
        suffixes: The lower-case extensions of the formats that the command can write.
        option: The command-line option that named the file, for the error message.

    Raises:
        UserError: `path` is a directory or an input, has another extension, or is a file of the user's.
    """
    if path.is_dir():
        raise UserError(f"{path}: it is a directory; pass a file name to {option}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise UserError(f"{path}: it is an input, and would be overwritten; pass another name to {option}")
    if path.suffix.lower() not in suffixes:
        raise UserError(
            f"{path}: the extension does not match the format; pass a name that ends in {' or '.join(suffixes)} "
            f"to {option}"
        )
    if path.is_symlink() or (path.exists() and not _is_registered(path)):
        raise UserError(
            f"{path}: it exists, and nas did not write it or it has been edited; "
            f"delete it, or pass another name to {option}"
        )


def register_output_file(path: Path) -> None:
    """Record in the user's data directory that nas wrote the current content of `path`, so that it may replace it.

    Only digests of the path and the content are stored. If the data directory is read-only, nothing is recorded.
    """
    with suppress(OSError):
        write_private(_get_registry_path(path), _compute_file_digest(path))


def _is_registered(path: Path) -> bool:
    """Return whether `path` is a regular file whose content `register_output_file` recorded."""
    try:
        return path.is_file() and _get_registry_path(path).read_text("ascii") == _compute_file_digest(path)
    except OSError:
        return False


def _get_registry_path(path: Path) -> Path:
    """Return the file in the user's data directory that holds the content digest of the output `path`."""
    return get_data_directory() / "outputs" / compute_digest(os.fsencode(path.resolve()))


def _compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
