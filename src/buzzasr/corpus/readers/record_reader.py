"""Select the record files of a corpus, assign their splits, and read them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from buzzasr.corpus.leakage import CONFLICTING_TRANSCRIPTS
from buzzasr.corpus.options import MAX_LOST_PERCENT
from buzzasr.corpus.readers import label_studio, lhotse, segments
from buzzasr.corpus.readers.base import (
    SPLIT_NAMES,
    CorpusSource,
    ParsedCorpus,
    format_list,
    parse_locale,
    parse_split_name,
    select_split_files,
)
from buzzasr.corpus.readers.columns import Columns, find_columns, is_native, normalize_column_name
from buzzasr.corpus.readers.record_parser import LanguageResolver, RecordParser
from buzzasr.corpus.readers.records import EmbeddedAudio, Record, RecordFile, Records, format_cell
from buzzasr.corpus.readers.times import flag_overlaps
from buzzasr.corpus.types import Fault, Utterance
from buzzasr.corpus.validation import RowCounts
from buzzasr.errors import BuzzError
from buzzasr.storage.migrations import migrate_corpus_info
from buzzasr.text.normalization import compute_sentence_key
from buzzasr.transcripts.index import read_index
from buzzasr.utils.io import prefix_errors, read_json
from buzzasr.utils.logging import log, track_progress

_SHARD_NUMBER = re.compile(r"[-_.]?\d+-of-\d+")
_RECORD_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".jsonl.gz", ".json.gz", ".parquet")

INFO_FILE = "buzzasr-corpus.json"
UNASSIGNED = "unassigned"

_TRANSLATION_TASKS = ("ast", "translate", "s2t_translation")


def read_selected_files(source: CorpusSource, files: Sequence[RecordFile]) -> ParsedCorpus | None:
    """Read those of `files` whose split is unambiguous, in a corpus without a dataset card."""
    if not files:
        return None
    parsed = read_record_files(source, _assign_splits(source, files))
    warn_about_unread_splits(source, files, parsed)
    return parsed


def _assign_splits(source: CorpusSource, files: Sequence[RecordFile]) -> dict[RecordFile, str | None]:
    """Return the split of each file to read. Shards and per-recording files may share a split and a directory."""
    splits = {file: source.get_directory_split(file.path) for file in files}
    # `transcribe` names a file after its recording, so a word in that name is not a split.
    named_files = [file for file in files if not _is_transcription(file)]
    transcriptions = [file for file in splits.keys() - named_files if file.first_records]
    if named_files and transcriptions:
        paths = format_list(sorted(file.path for file in transcriptions))
        log.warning("Not read, because `transcribe` wrote them: %s. To use them, give them as a corpus too.", paths)
        splits = {file: splits[file] for file in named_files}
    for file in named_files:
        splits[file] = parse_split_name(file.sheet) or parse_split_name(file.path.name) or splits[file]
    competing_files = [file for file in named_files if file.path.stem in SPLIT_NAMES or not _has_one_recording(file)]
    if any(splits[file] == "train" for file in competing_files):
        competing_files = named_files
    shard_groups = defaultdict(list)
    for file in competing_files:
        shard_groups[_SHARD_NUMBER.sub("*", str(file))].append(file)
    selected = select_split_files({first: (splits[first], first.path.parent) for first, *_ in shard_groups.values()})
    unselected = {file for shards in shard_groups.values() if shards[0] not in selected for file in shards}
    return {file: split for file, split in splits.items() if file not in unselected}


def _is_transcription(file: RecordFile) -> bool:
    if file.path.name in read_index(file.path.parent):
        return True
    if not file.first_records:
        # A recording without speech.
        return not parse_split_name(file.sheet or file.path.name)
    return segments.is_transcription(file.first_records[0]) and _has_one_recording(file)


def _has_one_recording(file: RecordFile) -> bool:
    """Return whether the first records all have the recording that the file is named after."""
    values = {str(record.get(find_columns(record, file.options).get("audio", ""))) for record in file.first_records}
    paths = [PureWindowsPath(value) for value in values]
    return bool(paths) and not file.sheet and all(file.path.stem in (path.stem, path.name) for path in paths)


def warn_about_unread_splits(source: CorpusSource, files: Sequence[RecordFile], parsed: ParsedCorpus) -> None:
    """Log the unread files, of another format or with other columns, that are named for an empty split."""
    if not (empty_splits := {split for split, rows in parsed.splits.items() if not rows}):
        return
    read_paths = {file.path for file in files}
    unread_paths = [
        path
        for path in source.list_documents(*_RECORD_SUFFIXES)
        if path not in read_paths and (parse_split_name(path.name) or SPLIT_NAMES.get(path.parent.name)) in empty_splits
    ]
    if unread_paths:
        paths = format_list(unread_paths)
        log.warning("Not read, though named for a split: %s. To use one, give it as a corpus too.", paths)


def read_record_files(source: CorpusSource, file_splits: Mapping[RecordFile, str | None]) -> ParsedCorpus:
    """Read the keys of `file_splits`. Each value is the split that the file's name or dataset card implies, if any."""
    parsed = ParsedCorpus()
    info_path = source.root / INFO_FILE
    is_prepared = info_path.is_file()
    if is_prepared:
        parsed.licences = migrate_corpus_info(read_json(info_path), info_path)["licences"]
    languages = LanguageResolver(source.language)
    has_train_file = "train" in file_splits.values()
    for file, file_split in file_splits.items():
        # The marks of a corpus that buzzasr wrote were removed when it was written.
        flat_file = _flatten_records(source, replace(file, is_marked=False) if is_prepared else file, parsed)
        if not file_split and (split_column := _find_split_column(file)):
            log.info("%s: the column %s gives the splits.", file, split_column)
            flat_file = replace(flat_file, read=partial(_add_split, flat_file.read, split_column))
        _FileReader(source, flat_file, file_split, has_train_file, languages, parsed).read_rows()
        if file.licence:
            parsed.licences[source.name] = file.licence
    languages.finalize_corpus(parsed)
    if embedded := {file.embedded_audio.directory: file.embedded_audio for file in file_splits if file.embedded_audio}:
        parsed.fetch_audio = partial(_unpack_audio, embedded)
    return parsed


def _flatten_records(source: CorpusSource, file: RecordFile, parsed: ParsedCorpus) -> RecordFile:
    """Return a file with one flat record for each utterance."""
    if any(map(lhotse.is_record, file.first_records[:1])):
        return lhotse.flatten_records(file, parsed)
    if any(map(label_studio.is_record, file.first_records)):
        return label_studio.flatten_records(source, file, parsed)
    if any(map(segments.is_record, file.first_records)):
        return segments.flatten_records(file, parsed)
    return file


def _find_split_column(file: RecordFile) -> str | None:
    """Return a column with an unusual name, such as `dataset`, whose first values are all names of splits."""
    records = file.first_records
    if not records or "split" in (columns := find_columns(records[0], file.options)):
        return None
    for name in records[0]:
        values = (record.get(name) for record in records)
        is_split = all(isinstance(value, str) and value.strip().lower() in SPLIT_NAMES for value in values)
        if is_split and name not in columns.values():
            return name
    return None


def _add_split(read_records: Callable[[], Records], column: str) -> Records:
    for origin, record in read_records():
        yield origin, {"split": record.get(column), **record}


def _unpack_audio(embedded: Mapping[Path, EmbeddedAudio], paths: set[Path]) -> None:
    for directory in track_progress(sorted({path.parent for path in paths} & embedded.keys()), "Unpacking audio"):
        embedded[directory].unpack(paths)


class _FileReader:
    """Adds the rows of one file to a `ParsedCorpus`."""

    def __init__(
        self,
        source: CorpusSource,
        file: RecordFile,
        file_split: str | None,
        has_train_file: bool,
        languages: LanguageResolver,
        parsed: ParsedCorpus,
    ) -> None:
        self._source = source
        self._file = file
        self._file_split = file_split
        self._is_held_out = has_train_file and file_split in ("dev", "test")
        self._parsed = parsed
        self._parser = RecordParser(source, file, languages)
        self._cell_splits: dict[str, str | None] = {}
        self._unknown_split: tuple[str, str, str] | None = None
        self._directory_splits: dict[str, str | None] = {}

    def read_rows(self) -> None:
        parsed = self._parsed
        utterances = []
        splits = []
        for origin, record in self._file.read():
            with prefix_errors(origin):
                columns = self._parser.get_columns(record)
                cell_split = self._parse_split(record, columns, origin)
                if exclusion := _find_exclusion(record, columns, cell_split):
                    parsed.exclude_row(origin, *exclusion)
                    continue
                utterance = self._parser.parse_record(record, columns, origin)
            if "source" in columns and (source_name := str(record[columns["source"]])) in parsed.licences:
                utterance = replace(utterance, source=source_name)
            utterances.append(utterance)
            splits.append(cell_split or self._file_split or self._get_directory_split(utterance.audio) or "train")
        self._check_split_cells()
        _fill_first_offsets(utterances)
        if self._file.can_overlap:
            _flag_overlaps(utterances)
        else:
            self._check_conflicts(utterances)
        for utterance, split in zip(utterances, splits, strict=True):
            parsed.splits[split].append(utterance)
            if parsed.licences:
                parsed.licences.setdefault(utterance.source, None)
        for columns in self._parser.mappings:
            if "start" in columns and not (is_native(columns) and columns["start"] == "offset"):
                parsed.may_have_source_times = True

    def _parse_split(self, record: Record, columns: Columns, origin: str) -> str | None:
        if "split" not in columns or not (value := format_cell(record[columns["split"]]).lower()):
            return None
        if value not in self._cell_splits:
            split = UNASSIGNED if value == UNASSIGNED else parse_split_name(value)
            if not split:
                self._unknown_split = self._unknown_split or (origin, columns["split"], value)
            if split == "train" and self._is_held_out:
                # A split column can be left over from before the files were divided.
                log.warning("%s: the split %r is ignored, since the file is %s.", origin, value, self._file_split)
                split = self._file_split
            self._cell_splits[value] = split
        return self._cell_splits[value]

    def _check_split_cells(self) -> None:
        if not self._unknown_split:
            return
        origin, column, value = self._unknown_split
        if any(self._cell_splits.values()) or (normalize_column_name(column) == "split" and not self._file_split):
            remedy = f"Write train, dev, test or {UNASSIGNED}, or rename the column {column}."
            raise BuzzError(f"{origin}: {value!r} is not a split name. {remedy}")
        log.warning("%s: the column %s is not used: no value is train, dev or test.", self._file, column)

    def _get_directory_split(self, audio: Path) -> str | None:
        if (directory := os.path.dirname(audio)) not in self._directory_splits:
            self._directory_splits[directory] = self._source.get_directory_split(audio)
        return self._directory_splits[directory]

    def _check_conflicts(self, utterances: list[Utterance]) -> None:
        """Reject rows with different texts on identical audio, which usually indicate an unrecognised time column."""
        unused_columns = self._parser.unused_columns
        mappings = self._parser.mappings
        has_span = any("start" in columns and ("end" in columns or "duration" in columns) for columns in mappings)
        has_one_time = not has_span and any("start" in columns or "end" in columns for columns in mappings)
        if not unused_columns and not has_one_time:
            return
        conflicts = _find_conflicts(utterances, has_span, self._file.path.parent)
        remedy = (
            f"These columns are not used: {format_list(unused_columns) or 'none'}. "
            "If the rows are parts of a recording, give their times in columns named start and end. "
            "If they are its channels, give audio_channel, counted from 1."
        )
        for index, other_index in conflicts.items():
            detail = f"{utterances[index].audio} has another text at {utterances[other_index].origin}. {remedy}"
            if RowCounts(total=len(utterances), rejected=len(conflicts)).exceeds(MAX_LOST_PERCENT):
                raise BuzzError(
                    f"{len(conflicts):,} of {len(utterances):,} rows have different texts on identical audio. "
                    f"{utterances[index].origin}: {detail}"
                )
            utterances[index] = replace(utterances[index], fault=(CONFLICTING_TRANSCRIPTS, detail))


def _find_exclusion(record: Record, columns: Columns, cell_split: str | None) -> Fault | None:
    """Return the kind and detail of the reason why the corpus itself excludes a row."""
    if cell_split == UNASSIGNED:
        return UNASSIGNED, "it belongs to no split. To use it, set its split to train, dev or test."
    if "skip" in columns and format_cell(record[columns["skip"]]).lower() not in ("", "0", "0.0", "false"):
        return "skipped", "it has _skipme set. To use it, remove that field."
    if _is_translation(record, columns):
        return "translation", "its text is a translation of the speech, and not a transcript."
    return None


def _is_translation(record: Record, columns: Columns) -> bool:
    """Return whether a row of NeMo's multitask manifests has its text in another language than its speech."""
    if "task" not in columns and "target_language" not in columns:
        return False
    if columns.get("text", "text").lower() not in ("text", "answer"):
        return False
    task, source, target = (
        format_cell(record[columns[role]]).lower() if role in columns else ""
        for role in ("task", "source_language", "target_language")
    )
    if task in _TRANSLATION_TASKS:
        return True
    return bool(source and target) and (parse_locale(source) or source) != (parse_locale(target) or target)


def _fill_first_offsets(utterances: list[Utterance]) -> None:
    """Set a missing offset to 0 if other rows of the recording have one. Some writers omit the first segment's."""
    untimed_indices = [index for index, row in enumerate(utterances) if row.offset is None and row.duration is not None]
    recordings = {row.audio for row in utterances if row.offset is not None} if untimed_indices else set()
    for index in untimed_indices:
        if recordings and utterances[index].audio in recordings:
            utterances[index] = replace(utterances[index], offset=0.0)


def _find_conflicts(utterances: list[Utterance], has_span: bool, directory: Path) -> dict[int, int]:
    """Map the index of each row to that of a row with the same audio and another text."""
    first_indices: dict[Hashable, int] = {}
    conflicts: dict[int, int] = {}
    for index, row in enumerate(utterances):
        # An empty audio cell resolves to `directory`.
        if row.text and row.audio != directory:
            span = (row.offset, row.duration) if has_span and row.offset is not None else None
            first_index = first_indices.setdefault((row.audio, span, row.channel), index)
            texts = {utterances[first_index].text, row.text}
            if len(texts) > 1 and len({compute_sentence_key(text, row.language) for text in texts}) > 1:
                conflicts.setdefault(first_index, index)
                conflicts[index] = first_index
    return conflicts


def _flag_overlaps(utterances: list[Utterance]) -> None:
    track_indices = defaultdict(list)
    for index, utterance in enumerate(utterances):
        track_indices[utterance.audio, utterance.channel].append(index)
    for indices in track_indices.values():
        indices.sort(key=lambda index: utterances[index].offset or 0)
        flagged = flag_overlaps([utterances[index] for index in indices])
        for index, utterance in zip(indices, flagged, strict=True):
            utterances[index] = utterance
