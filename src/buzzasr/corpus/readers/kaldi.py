"""Kaldi data directories: wav.scp and text, with optional segments, utt2spk and utt2lang."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, join_path, parse_split_name, select_split_files
from buzzasr.corpus.readers.record_parser import LanguageResolver
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.corpus.types import Utterance
from buzzasr.errors import BuzzError
from buzzasr.utils.io import prefix_errors, read_lines

_DEV_SUBSET = "train_dev"


class _Entry(NamedTuple):
    origin: str
    value: str
    """The line without its id."""


class _Segment(NamedTuple):
    recording_id: str
    offset: float | None = None
    duration: float | None = None
    channel: int | None = None


_NO_ENTRY = _Entry("", "")


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    candidates = [path.parent for path in source.documents if path.name.lower() == "wav.scp"]
    # Kaldi's scripts leave shards and backups inside a data directory.
    if not (directories := [path for path in candidates if set(path.parents).isdisjoint(candidates)]):
        return None
    root = source.root.resolve()
    parsed = ParsedCorpus(search_directories=[root, *root.parents[:2]])
    splits = select_split_files({path: (split, path.parent) for path, split in _assign_splits(directories).items()})
    languages = LanguageResolver(source.language)
    utterances = {directory: dict(_read_utterances(source, directory, languages)) for directory in splits}
    for directory, split in splits.items():
        held_out = utterances.get(directory.parent / _DEV_SUBSET, {}) if split == "train" else {}
        for utterance_id, utterance in utterances[directory].items():
            if utterance_id in held_out and held_out[utterance_id].text == utterance.text:
                detail = f"it is also in {_DEV_SUBSET}, which is the dev split."
                parsed.exclude_row(utterance.origin, "held out", detail)
            else:
                parsed.splits[split or "train"].append(utterance)
    languages.finalize_corpus(parsed)
    return parsed


def _assign_splits(directories: list[Path]) -> dict[Path, str | None]:
    """Return the split of each directory. Kaldi's recipes divide `train` into `train_dev` and `train_nodev`."""
    splits = {directory: parse_split_name(directory.resolve().name) for directory in directories}
    has_dev = "dev" in splits.values()
    for directory in directories:
        if directory.resolve().name == _DEV_SUBSET and not has_dev:
            splits[directory] = "dev"
            if directory.parent / "train_nodev" in splits:
                splits.pop(directory.parent / "train", None)
    return splits


def _read_utterances(
    source: CorpusSource, directory: Path, languages: LanguageResolver
) -> Iterator[tuple[str, Utterance]]:
    """Yield each utterance of `directory` with its id."""
    paths = {path.name.lower(): path for path in directory.iterdir()}
    if "text" not in paths:
        raise BuzzError(f"{directory} has wav.scp but no file named text. Add the transcripts.")
    recordings, texts, segments, speakers, language_names = (
        _read_entries(paths.get(name)) for name in ("wav.scp", "text", "segments", "utt2spk", "utt2lang")
    )
    for origin, value in recordings.values():
        if value.endswith("|"):
            raise BuzzError(f"{origin}: this is a command, and buzzasr runs none. Give the audio file's path alone.")
    for utterance_id, (origin, _) in ((segments or recordings) | texts).items():
        segment = _Segment(utterance_id)
        if utterance_id in segments:
            with prefix_errors(segments[utterance_id].origin):
                segment = _parse_segment(segments[utterance_id].value)
        language = language_names.get(utterance_id, _NO_ENTRY)
        utterance = source.create_utterance(
            join_path(directory, recordings.get(segment.recording_id, _NO_ENTRY).value.strip('"')),
            texts.get(utterance_id, _NO_ENTRY).value,
            origin,
            is_marked=True,
            offset=segment.offset,
            duration=segment.duration,
            channel=segment.channel,
            speaker=speakers.get(utterance_id, _NO_ENTRY).value,
            language=languages.resolve_name(language.value, language.origin),
        )
        lacks_segment = bool(segments) and utterance_id not in segments
        if lacks_segment or segment.recording_id not in recordings:
            file_name = "segments" if lacks_segment else "wav.scp"
            detail = f"{file_name} has no entry for {segment.recording_id}. Add one, or remove the row."
            utterance = replace(utterance, audio=directory, fault=("missing audio", detail))
        yield utterance_id, utterance


def _parse_segment(value: str) -> _Segment:
    fields = value.split()
    if len(fields) not in (3, 4) or not all(re.fullmatch("[0-9]{1,4}", field) for field in fields[3:]):
        raise BuzzError(
            "expected an utterance id, a recording id, a start, an end and optionally a channel, counted from 0. "
            "Separate them by spaces."
        )
    channel = int(fields[3]) + 1 if fields[3:] else None
    start = parse_seconds(fields[1], "start")
    if re.fullmatch(r"-1(\.0*)?", fields[2]):
        return _Segment(fields[0], start, None, channel)
    if (duration := round(parse_seconds(fields[2], "end") - start, 6)) <= 0:
        raise BuzzError("it does not end after its start. Correct the times.")
    return _Segment(fields[0], start, duration, channel)


def _read_entries(path: Path | None) -> dict[str, _Entry]:
    """Return the lines of a Kaldi table by their id."""
    entries: dict[str, _Entry] = {}
    for line_number, line in read_lines(path) if path else ():
        if fields := line.split(maxsplit=1):
            entry = _Entry(f"{path}, line {line_number}", "".join(fields[1:]).strip())
            if entries.setdefault(fields[0], entry).value != entry.value:
                raise BuzzError(f"{entry.origin}: {fields[0]} has another entry above. Give each its own id.")
    return entries
