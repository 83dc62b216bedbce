"""Read text files with errors that name the line, and write files atomically."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from buzzasr.errors import BuzzError

StrPath = str | os.PathLike[str]

MAX_LINE_CHARACTERS = 10_000_000
PARTIAL_PREFIX = ".partial-"

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def to_list(paths: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def to_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(path) for path in to_list(paths)]


def list_visible_files(directory: StrPath) -> Iterator[str]:
    """Yield the paths of the non-hidden files below `directory`, following symbolic links."""
    visited_paths = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        yield from (os.path.join(parent, name) for name in file_names if not name.startswith("."))


@contextmanager
def prefix_errors(origin: str) -> Iterator[None]:
    """Prefix the message of any `BuzzError` with `origin`, which is a file and line."""
    try:
        yield
    except BuzzError as error:
        raise BuzzError(f"{origin}: {error}") from error


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each line of a UTF-8 file, plain or compressed."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        # Invalid bytes are decoded as surrogates, so that the error can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if _NOT_TEXT.search(line):
                    remedy = "Save the file as UTF-8 (plain, .gz, .xz or .bz2)."
                    raise BuzzError(f"{path}, line {line_number}: not UTF-8 text. {remedy}")
                if len(line) > MAX_LINE_CHARACTERS:
                    remedy = "Add line breaks."
                    raise BuzzError(f"{path}, line {line_number}: over {MAX_LINE_CHARACTERS:,} characters. {remedy}")
                yield line_number, line.rstrip("\n")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BuzzError(f"{path} cannot be read ({cause}). Check the path, and that the file is complete.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`."""
    try:
        content = json.loads("\n".join(line for _, line in read_lines(path)))
    except json.JSONDecodeError as error:
        raise BuzzError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Restore the file.") from error
    if not isinstance(content, dict):
        raise BuzzError(f"{path} does not contain a JSON object. Restore the file.")
    return content


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the objects of a JSON Lines file that buzzasr wrote."""
    rows = []
    for line_number, line in read_lines(path):
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError) as error:
            raise BuzzError(f"{path}, line {line_number}: not a JSON object. Restore the file.") from error
    return rows


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format_version(path: Path, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version > max_version:
        raise BuzzError(f"{path} has format {version}, and this release reads up to {max_version}. Upgrade buzzasr.")


@contextmanager
def lock_directory(directory: Path, conflict_message: str) -> Iterator[None]:
    """Lock `directory` against other processes, and remove the partial files of a killed one.

    `conflict_message` starts the error if the lock is held, as in "Another process is training".
    """
    from filelock import FileLock, Timeout

    if directory.is_file():
        raise BuzzError(f"{directory} is a file. Give --out a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise BuzzError(f"{conflict_message} in {directory}. Wait for it, or give another --out.") from error
    with lock:
        remove_partial_files(directory)
        yield


def remove_partial_files(directory: Path) -> None:
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        remove_path(path)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once complete. For a user's `--out`, see `buzzasr.utils.outputs`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        yield temporary_path
        sync_files(temporary_path)
        temporary_path.replace(path)


def sync_files(path: Path) -> None:
    """Flush the file `path`, or every file below the directory `path`, to the disk."""
    for file_path in [path, *path.rglob("*")]:
        if file_path.is_file():
            with file_path.open("r+b") as file:
                os.fsync(file.fileno())


def encode_text(text: str) -> bytes:
    # File names that are not UTF-8 keep their bytes.
    return text.encode("utf-8", "surrogateescape")


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_text(text))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, ensure_ascii=False, indent=2) + "\n")


def format_json_line(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, default=os.fspath) + "\n"


def write_json_lines(path: Path, rows: Iterable[object]) -> None:
    write_text(path, "".join(map(format_json_line, rows)))


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
