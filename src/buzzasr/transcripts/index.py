"""The hidden index that links each transcript in an output directory to its recording.

It is a JSON Lines file that is only appended to, so concurrent and killed commands lose no entry. The last entry for a
file name counts. Paths are relative to the directory, so they survive moving it together with the recordings.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from buzzasr.transcripts.elan import ElanDocument
from buzzasr.transcripts.status import parse_checksums

INDEX_NAME = ".buzzasr-transcripts"

_NAME_SEPARATOR = re.compile(r"[-_. (]")


@dataclass(frozen=True)
class RecordingLink:
    audio: Path
    offset: float = 0.0
    """The second of `audio` at which the transcript's times start. Only an ELAN `TIME_ORIGIN` makes it nonzero."""


@dataclass(frozen=True)
class IndexEntry:
    output: str
    """The transcript's file name."""
    source: str | None = None
    """The input file: a recording or an ELAN document. None for standard input and for audio in memory."""
    audio: str | None = None
    offset: float = 0.0
    size: int = 0
    """Of `source` when it was transcribed, as are `mtime_ns` and `sha256`."""
    mtime_ns: int = 0
    sha256: str = ""
    unchecked: str = ""
    """The status of its unchecked segments. SubRip and plain text cannot store one, and an editor may drop it."""


def find_recording(transcript: Path, file: str | None = None) -> RecordingLink | None:
    """Return the existing recording of a transcript that `transcribe` wrote, or None.

    `file` is the field of that name in a TSV or JSON Lines row. It links a transcript that was printed, or joined from
    several, and is tried relative to `transcript` and then to the working directory.
    """
    entry = read_index(transcript.parent).get(transcript.name)
    file_path = Path(file.replace("\\", os.sep)) if file else None
    if entry and entry.audio and entry.source:
        audio = (transcript.parent / entry.audio).absolute()
        is_same_source = file_path is None or file_path.name == Path(entry.source).name
        if is_same_source and os.path.isfile(audio):
            return RecordingLink(resolve_parent(audio), entry.offset)
    for path in (transcript.parent / file_path, file_path) if file_path else ():
        if os.path.isfile(path):
            return RecordingLink(*ElanDocument.read(path).find_media()) if is_elan(path) else RecordingLink(path)
    return None


def find_checksums(transcript: Path) -> list[str]:
    """Return the checksums of the machine text that was written to `transcript`.

    A copy whose name extends that of the original, such as talk-corrected.srt, gets those of the original.
    """
    entries = read_index(transcript.parent)
    stem = transcript.stem
    prefixes = [stem[: separator.start()] for separator in _NAME_SEPARATOR.finditer(stem)] if entries else []
    names = [transcript.name, *(prefix + transcript.suffix for prefix in reversed(prefixes))]
    return next((parse_checksums(entries[name].unchecked) for name in names if name in entries), [])


def is_elan(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".eaf")


def resolve_parent(path: Path) -> Path:
    """Return an absolute path that keeps the file's own name, even if it is a symbolic link."""
    return path.parent.resolve() / path.name


def make_relative_path(path: Path, directory: Path) -> str:
    absolute_path = resolve_parent(path)
    try:
        return Path(os.path.relpath(absolute_path, directory.resolve())).as_posix()
    except ValueError:  # Windows has no relative path between drives.
        return absolute_path.as_posix()


def read_index(directory: Path) -> dict[str, IndexEntry]:
    """Return the entries by file name. The result is cached until the index changes; do not modify it."""
    path = directory.absolute() / INDEX_NAME
    if not os.path.isfile(path):
        return {}
    status = path.stat()
    return _parse_index(path, (status.st_size, status.st_mtime_ns))


def append_entry(directory: Path, entry: IndexEntry) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / INDEX_NAME).open("ab", buffering=0) as file:
        # The leading newline ends any line that a killed command left incomplete.
        file.write(f"\n{json.dumps(asdict(entry))}".encode())


@lru_cache(maxsize=16)
def _parse_index(path: Path, _version: tuple[int, int]) -> dict[str, IndexEntry]:
    adapter = TypeAdapter(IndexEntry)
    entries = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            entry = adapter.validate_python(json.loads(line))
            entries[entry.output] = entry
    return entries
