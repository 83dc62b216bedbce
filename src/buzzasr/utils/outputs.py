"""Write a command's output to a path that the user named.

One rule holds for every command: nothing that exists is replaced unless `overwrite` is true, and this is checked again
at the moment of writing. A symbolic link is followed, and a FIFO or a device is written through.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from buzzasr.errors import BuzzError, OutputExistsError
from buzzasr.utils.io import PARTIAL_PREFIX, encode_text, lock_directory, sync_files


def check_output_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `BuzzError` if a file may not be written to `path`. None of `inputs` is ever replaced."""
    if path.is_dir():
        raise BuzzError(f"{path} is a directory. Give --out a file name.")
    if path.is_file() and not _is_stream(path):
        _check_inputs(path, inputs)
        if not overwrite:
            raise _create_exists_error(path)


def check_output_directory(path: Path, marker: str, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `BuzzError` unless `path` is absent, empty, or an earlier output that may be replaced.

    `marker` is the name of a file that every output of this kind has.
    """
    if not path.exists():
        return
    if not path.is_dir():
        raise BuzzError(f"{path} is not a directory. Give another --out.")
    if all(name.startswith(PARTIAL_PREFIX) for name in os.listdir(path)):
        return
    _check_inputs(path, inputs)
    if not (path / marker).is_file():
        raise OutputExistsError(
            f"{path} is not empty, and has no {marker}, so is not an earlier output of this command. "
            "Give --out a new or empty directory."
        )
    if not overwrite:
        raise _create_exists_error(path)


def find_unused_path(directory: Path, stem: str, suffix: str = "") -> Path:
    """Return the first of `stem`, `stem-2`, `stem-3`, ... with `suffix` that does not exist in `directory`."""
    path = directory / f"{stem}{suffix}"
    number = 1
    while os.path.lexists(path):
        number += 1
        path = directory / f"{stem}-{number}{suffix}"
    return path


def write_output(path: Path, text: str, overwrite: bool) -> None:
    """Write `text` to `path` atomically. Raises `OutputExistsError` if a file is there and `overwrite` is false."""
    check_output_file(path, overwrite)
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(encode_text(text))
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target.parent) as staging_directory:
        staged_path = Path(staging_directory, target.name)
        staged_path.write_bytes(encode_text(text))
        _publish_file(staged_path, target, overwrite)


@contextmanager
def stage_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path for a file that is slow to create, and move it to `path` once it is complete."""
    check_output_file(path, overwrite, inputs)
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as staging_directory:
            staged_path = Path(staging_directory, path.name)
            yield staged_path
            with staged_path.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    target = path.resolve()
    with _create_staging_path(target.parent, target.name) as staged_path:
        yield staged_path
        with _keep_on_conflict(staged_path, target):
            _publish_file(staged_path, target, overwrite)


@contextmanager
def stage_directory(
    path: Path, marker: str, overwrite: bool, inputs: Iterable[Path] = (), stale_pattern: str = ""
) -> Iterator[Path]:
    """Yield an empty temporary directory, whose content moves to `path` once it is complete.

    With `overwrite`, files of the same names are replaced, and those that match the glob `stale_pattern` are removed.
    The user's other files stay.
    """
    check_output_directory(path, marker, overwrite, inputs)
    target = path.resolve()
    # An existing directory may be a mount point or the working directory, and Windows renames onto none.
    with _create_staging_path(target if target.exists() else target.parent, target.name) as staged_path:
        staged_path.mkdir()
        yield staged_path
        sync_files(staged_path)
        with _keep_on_conflict(staged_path, target):
            if target.exists():
                _publish_entries(staged_path, target, marker, overwrite, stale_pattern)
            else:
                staged_path.rename(target)


def _is_stream(path: Path) -> bool:
    # /dev/stdout resolves to a regular file when the shell redirects it.
    return path.exists() and not path.is_dir() and (not path.is_file() or _is_descriptor(path))


def _is_descriptor(path: Path) -> bool:
    return path.as_posix() in ("/dev/stdout", "/dev/stderr") or path.parent.as_posix() in ("/dev/fd", "/proc/self/fd")


def _check_inputs(path: Path, inputs: Iterable[Path]) -> None:
    resolved_path = path.resolve()
    for input_path in inputs:
        if input_path.resolve().is_relative_to(resolved_path):
            raise BuzzError(f"Writing {path} could replace the input {input_path}. Give another --out.")


def _create_exists_error(path: Path) -> OutputExistsError:
    return OutputExistsError(f"{path} exists already. Give --overwrite to replace it, or another --out.")


@contextmanager
def _create_staging_path(parent: Path, name: str) -> Iterator[Path]:
    """Yield a path in a locked directory. Its name is fixed, so that a rerun cleans up after a killed process."""
    staging_directory = parent / f"{PARTIAL_PREFIX}{name}"
    with lock_directory(staging_directory, f"Another command is writing {name}"):
        try:
            yield Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=staging_directory), name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    # Windows cannot remove the lock file while it is held.
    shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def _keep_on_conflict(staged_path: Path, target: Path) -> Iterator[None]:
    """Keep a complete output under another name if something appeared at `target` while it was being created."""
    try:
        yield
    except OutputExistsError as error:
        alternative_path = find_unused_path(target.parent, target.stem, target.suffix)
        shutil.move(staged_path, alternative_path)
        raise OutputExistsError(
            f"Something else wrote to {target} during the command, and was kept. The output is in {alternative_path}."
        ) from error


def _publish_file(staged_path: Path, target: Path, overwrite: bool) -> None:
    sync_files(staged_path)
    if not overwrite:
        # Unlike a rename, a hard link never replaces its target. FAT and some network file systems have none.
        with suppress(OSError):
            os.link(staged_path, target)
            return
        if target.exists():
            raise _create_exists_error(target)
    staged_path.replace(target)


def _publish_entries(staged_directory: Path, target: Path, marker: str, overwrite: bool, stale_pattern: str) -> None:
    """Move the staged files into `target`. `marker` is removed first and added last, so it implies completeness."""
    names = [path.relative_to(staged_directory) for path in staged_directory.rglob("*") if path.is_file()]
    names.sort(key=lambda name: name == Path(marker))
    old_paths = [target / name for name in reversed(names) if os.path.lexists(target / name)]
    if not target.is_dir() or (old_paths and not overwrite):
        raise _create_exists_error(target)
    if overwrite and stale_pattern:
        old_paths = list(dict.fromkeys([*old_paths, *target.glob(stale_pattern)]))
    replaced_directory = Path(tempfile.mkdtemp(dir=staged_directory.parent))
    moves = [(path, replaced_directory / str(index)) for index, path in enumerate(old_paths)]
    moves += [(staged_directory / name, target / name) for name in names]
    with ExitStack() as rollback:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            rollback.callback(destination.rename, source)
        rollback.pop_all()
