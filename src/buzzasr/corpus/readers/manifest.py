"""Manifests in JSON or JSON Lines, which include the native form."""

from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from buzzasr.corpus.readers import label_studio, lhotse, segments
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list, parse_split_name
from buzzasr.corpus.readers.columns import find_columns, has_text
from buzzasr.corpus.readers.record_reader import INFO_FILE, read_selected_files
from buzzasr.corpus.readers.records import RecordFile, Records, read_json_records
from buzzasr.corpus.types import SPLITS, Utterance
from buzzasr.errors import BuzzError
from buzzasr.transcripts.index import read_index
from buzzasr.utils.logging import log

__all__ = ["INFO_FILE", "SUFFIXES", "ManifestRow", "create_manifest_row", "open_file", "read_corpus"]

SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".json.gz")

_NATIVE_NAMES = [f"{split}.jsonl" for split in SPLITS]
_SAMPLED_RECORD_COUNT = 5


class ManifestRow(TypedDict):
    """One line of a manifest in the native form."""

    audio_filepath: Path | str
    text: str
    offset: NotRequired[float]
    duration: NotRequired[float]
    speaker: NotRequired[str]
    language: str
    audio_channel: NotRequired[int]
    source: NotRequired[str]


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    return read_selected_files(source, [open_file(source, path) for path in _find_manifests(source)])


def open_file(source: CorpusSource, path: Path) -> RecordFile:
    return RecordFile(path, partial(_read_records, path), source.options, checks_duration=True)


def _read_records(path: Path) -> Records:
    """Yield the records, with any times of their `audio` object copied to the top level."""
    for origin, record in read_json_records(path):
        if isinstance(audio := record.get("audio"), dict):
            columns = find_columns(audio, {})
            if "start" in columns:
                times = {name: audio[name] for role, name in columns.items() if role in ("start", "end", "duration")}
                record = {**times, **record}
        yield origin, record


def create_manifest_row(utterance: Utterance) -> ManifestRow:
    """Return `utterance` in the native form, with an absolute audio path and without the fields that are None."""
    row = {
        "audio_filepath": utterance.audio.resolve(),
        "text": utterance.text,
        "offset": utterance.offset,
        "duration": utterance.duration,
        "speaker": utterance.speaker,
        "language": utterance.language,
        "audio_channel": utterance.channel,
    }
    return cast(ManifestRow, {key: value for key, value in row.items() if value is not None})


def _find_manifests(source: CorpusSource) -> list[Path]:
    paths = source.list_documents(*SUFFIXES)
    if not source.path.is_dir():
        return paths
    top_level_paths = [path for path in paths if path.parent == source.path]
    transcript_names = read_index(source.path)
    native_paths = [
        path for path in top_level_paths if path.name.lower() in _NATIVE_NAMES and path.name not in transcript_names
    ]
    if native_paths:
        # Subdirectories of a native corpus can hold runs and other corpora.
        other_paths = [path for path in top_level_paths if path not in native_paths and _is_manifest(source, path)]
        return sorted(native_paths + _select_other_splits(other_paths, native_paths))
    paths = [path for path in paths if _is_manifest(source, path)]
    # Lhotse's cuts contain the supervisions that are stored beside them.
    return [path for path in paths if lhotse.CUTS_NAME.search(path.name)] or paths


def _select_other_splits(paths: list[Path], native_paths: list[Path]) -> list[Path]:
    """Return `paths` without those, such as backups, whose split one of `native_paths` already provides."""
    native_splits = {parse_split_name(path.name) for path in native_paths}
    if unread_paths := [path for path in paths if parse_split_name(path.name) in native_splits]:
        log.warning(
            "Not read, because train.jsonl, dev.jsonl or test.jsonl has that split: %s. "
            "To use one, give it as a corpus too.",
            format_list(unread_paths),
        )
    return [path for path in paths if path not in unread_paths]


def _is_manifest(source: CorpusSource, path: Path) -> bool:
    with suppress(BuzzError):
        for _, record in islice(read_json_records(path, lenient=True), _SAMPLED_RECORD_COUNT):
            if lhotse.is_record(record) or label_studio.is_record(record):
                return True
            columns = find_columns(record, source.options)
            if columns.get("audio", "id") != "id" and (has_text(columns) or segments.is_record(record)):
                return True
    return False
