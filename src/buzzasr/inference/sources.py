"""Resolve the `audio` argument of `transcribe` to the recordings to transcribe."""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio import SAMPLE_RATE, Samples, convert_samples, is_media
from buzzasr.errors import BuzzError
from buzzasr.inference.recordings import Recording
from buzzasr.transcripts.elan import ElanDocument
from buzzasr.transcripts.index import RecordingLink, is_elan
from buzzasr.transcripts.media_search import MediaSearch
from buzzasr.transcripts.types import matches_tier
from buzzasr.transcripts.writers import STANDARD_INPUT
from buzzasr.utils.io import StrPath, list_visible_files, prefix_errors
from buzzasr.utils.logging import log

type AudioInput = StrPath | bytes | bytearray | memoryview | IO[bytes] | NDArray[Any]


@dataclass(frozen=True)
class TierInterval:
    """An annotation of an ELAN tier, with its times in seconds."""

    tier: str
    start: float
    end: float
    link: RecordingLink
    speaker: str | None = None


@dataclass
class Source:
    """One input of `transcribe`, which gets one `Transcription`."""

    name: str
    """The path as given, or else a description for messages."""
    relative_path: Path
    """Its path under `out`, before the suffix changes."""
    content: IO[bytes] | Samples | None = None
    """None if `name` is a path."""
    link: RecordingLink | None = None
    """None for audio without a path, and for tiers that have different recordings."""
    intervals: list[TierInterval] = field(default_factory=list)
    error: BuzzError | None = None

    @property
    def file(self) -> str:
        """The value of `Transcription.file`."""
        return self.name if self.content is None else STANDARD_INPUT

    def open_recordings(self) -> Iterator[Recording]:
        """Yield one recording for each interval, or else one for the whole source."""
        if self.intervals:
            for interval in self.intervals:
                audio = interval.link.audio
                yield Recording(audio, str(audio), interval.link.offset + interval.start, interval.end - interval.start)
        elif self.link:
            yield Recording(self.link.audio, str(self.link.audio), self.link.offset)
        elif self.content is None:
            yield Recording(Path(self.name), self.name, error=self.error)
        elif isinstance(self.content, np.ndarray):
            yield Recording(self.content, self.name)
        else:
            # Some formats keep their index at the end, where a pipe cannot seek.
            with tempfile.TemporaryFile() as copy:
                yield Recording(copy, self.name, error=_copy_stream(self.content, copy, self.name))


def find_sources(
    audio: AudioInput | Iterable[AudioInput], tier_patterns: Sequence[str] = (), sample_rate: int | None = None
) -> list[Source]:
    """Return the sources in order. A directory expands to its media files or, with `tier_patterns`, ELAN documents."""
    inputs: Any = [audio] if _is_single_input(audio) else audio
    sources = []
    for number, item in enumerate(inputs, 1):
        if not isinstance(item, str | os.PathLike):
            name = f"Audio input {number}"
            with prefix_errors(name):
                sources.append(Source(name, Path(f"audio-{number}"), _convert_content(item, sample_rate)))
        elif (path := os.fspath(item)) == STANDARD_INPUT:
            sources.append(Source("Standard input", Path("stdin"), sys.stdin.buffer))
        elif os.path.isdir(path):
            sources += _list_directory(Path(path), bool(tier_patterns))
        else:
            sources.append(Source(path, Path(Path(path).name or "unnamed")))
    if sample_rate is not None and not any(isinstance(source.content, np.ndarray) for source in sources):
        raise BuzzError("sample_rate is for arrays, and audio has none. For raw PCM bytes, use numpy.frombuffer.")
    for source in sources:
        if tier_patterns and not is_elan(source.file):
            raise BuzzError(f"--tier is for ELAN documents, and {source.name} is not one. Give its .eaf file.")
        if source.content is None and not is_elan(source.name):
            source.link = RecordingLink(Path(source.name))
    _read_elan_documents([source for source in sources if is_elan(source.file)], tier_patterns)
    return sources


def find_single_source(audio: AudioInput, sample_rate: int | None = None) -> Source:
    """Like `find_sources`, but raises `BuzzError` for a list or a directory."""
    remedy = "Call transcribe for each recording, or use buzzasr.transcribe."
    if not _is_single_input(audio):
        raise BuzzError(f"audio is a {type(audio).__name__} of inputs, not one recording. {remedy}")
    if isinstance(audio, str | os.PathLike) and os.path.isdir(audio):
        raise BuzzError(f"{audio} is a directory, not one recording. {remedy}")
    [source] = find_sources(audio, sample_rate=sample_rate)
    return source


def _is_single_input(audio: object) -> bool:
    if isinstance(audio, str | bytes | bytearray | memoryview | Mapping) or hasattr(audio, "read"):
        return True
    return _is_numeric_array(audio) or not isinstance(audio, Iterable)


def _is_numeric_array(value: object) -> bool:
    """An array or a pandas column of paths is a list of inputs."""
    has_strings = getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U", "T")
    return hasattr(value, "__array__") and not has_strings


def _convert_content(item: Any, sample_rate: int | None) -> IO[bytes] | Samples:
    if isinstance(item, bytes | bytearray | memoryview):
        return io.BytesIO(item)
    if _is_numeric_array(item):
        try:
            return convert_samples(item, SAMPLE_RATE if sample_rate is None else sample_rate)
        except (TypeError, RuntimeError) as error:
            raise BuzzError(f"it cannot be converted ({error}). Give a NumPy array and an int sample_rate.") from error
    if isinstance(item, io.TextIOBase):
        raise BuzzError("it is open in text mode. Open it with mode 'rb'.")
    if not hasattr(item, "read"):
        raise BuzzError(
            f"{type(item).__name__} is not audio. Give a path, the bytes of an audio file, a binary file object, "
            "a NumPy array (with sample_rate=, unless it is 16000), or a list of these."
        )
    stream: IO[bytes] = item
    return stream


def _copy_stream(stream: IO[bytes], copy: IO[bytes], name: str) -> BuzzError | None:
    try:
        with suppress(AttributeError, OSError):
            stream.seek(0)
        shutil.copyfileobj(stream, copy)
    except (OSError, TypeError, ValueError) as error:
        return BuzzError(f"{name} cannot be read ({error}). Give a binary file object that is open for reading.")
    return None


def _list_directory(directory: Path, lists_documents: bool) -> list[Source]:
    is_input = is_elan if lists_documents else is_media
    visible_paths = sorted(Path(file).relative_to(directory) for file in list_visible_files(directory))
    input_paths = list(filter(is_input, visible_paths))
    if not input_paths:
        suffixes = ".eaf, which --tier needs" if lists_documents else "of audio or video"
        raise BuzzError(f"{directory} holds no file with the suffix {suffixes}. Name the files themselves.")
    if other_suffixes := {path.suffix.lower() or path.name for path in visible_paths if not is_input(path)}:
        log.info("Skipping other files in %s: %s.", directory, " ".join(sorted(other_suffixes)[:20]))
    return [Source(str(directory / path), path) for path in input_paths]


def _read_elan_documents(sources: list[Source], tier_patterns: Sequence[str]) -> None:
    """Set the `link` and `intervals` of each ELAN source, or its `error`."""
    search = MediaSearch()
    tier_names: dict[str, None] = {}
    for source in sources:
        try:
            document = ElanDocument.read(Path(source.name))
            if tier_patterns:
                tier_names |= dict.fromkeys(document.read_annotations())
                source.intervals = _list_intervals(document, source.name, tier_patterns, search)
                links = {interval.link for interval in source.intervals}
                source.link = links.pop() if len(links) == 1 else None
            else:
                source.link = RecordingLink(*document.find_media(search=search))
        except BuzzError as error:
            source.error = error
    # A document need not have every tier, but a pattern that matches in no document is an error.
    for pattern in tier_patterns if any(source.intervals for source in sources) else ():
        if not any(matches_tier(name, pattern) for name in tier_names):
            raise BuzzError(f"No document has a tier like {pattern!r}. Give one of: {', '.join(tier_names)}.")


def _list_intervals(
    document: ElanDocument, name: str, patterns: Sequence[str], search: MediaSearch
) -> list[TierInterval]:
    annotations = document.read_annotations()
    tiers = [tier for tier in annotations if any(matches_tier(tier, pattern) for pattern in patterns)]
    if not tiers:
        listed_patterns = " or ".join(map(repr, patterns))
        raise BuzzError(f"{name} has no tier like {listed_patterns}. Give one of: {', '.join(annotations)}.")
    intervals = []
    # Templates leave empty tiers for absent speakers.
    for tier in [tier for tier in tiers if annotations[tier]] or tiers:
        link = RecordingLink(*document.find_media(tier, search, tiers))
        speaker = document.list_participants().get(tier, tier if len(tiers) > 1 else None)
        intervals += [TierInterval(tier, start, end, link, speaker) for start, end in document.read_intervals(tier)]
    return intervals
