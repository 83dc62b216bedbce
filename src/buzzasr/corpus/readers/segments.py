"""Records with a list of timed segments, and the TSV and JSON Lines that `transcribe` writes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from buzzasr.corpus.readers.base import ParsedCorpus
from buzzasr.corpus.readers.columns import find_columns, has_text, is_native
from buzzasr.corpus.readers.records import UNCHECKED_FIELD, Record, RecordFile, Records, format_cell, is_empty
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.transcripts.index import find_checksums, find_recording
from buzzasr.transcripts.status import (
    find_unchecked,
    is_file_confirmed,
    merge_checksums,
    parse_checksums,
    remove_confirmation,
)
from buzzasr.transcripts.tiers import parse_channel
from buzzasr.utils.io import prefix_errors
from buzzasr.utils.logging import log

SEGMENT_COLUMNS = ("segments", "sentences")

_TSV_COLUMNS = {"file", "start", "end", "confidence", "text"}
_JSON_FIELDS = {"file", "text", "segments"}
# `transcribe` puts an apostrophe before a cell that a spreadsheet would evaluate as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@\t\r])")


def is_record(record: Record) -> bool:
    return is_transcription(record) or _has_status(record) or bool(_get_segments(record))


def _has_status(record: Record) -> bool:
    """Return whether `record` is a row that `transcribe` wrote, even if other columns were removed or renamed."""
    cells = _normalize_names(record)
    has_all_columns = cells.keys() >= _TSV_COLUMNS | {"status"}
    return has_all_columns or (isinstance(status := cells.get("status"), str) and bool(parse_checksums(status)))


def _normalize_names(record: Record) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items()}


def is_transcription(record: Record) -> bool:
    return record.keys() >= _TSV_COLUMNS or record.keys() >= _JSON_FIELDS


def flatten_records(file: RecordFile, parsed: ParsedCorpus) -> RecordFile:
    return replace(file, read=partial(_read_segments, file, parsed))


def _get_segments(record: Record) -> list[Record]:
    for column in SEGMENT_COLUMNS:
        value = record.get(column)
        if isinstance(value, list) and all(isinstance(item, dict) and "start" in item for item in value):
            columns = find_columns(record, {})
            # Such a record is one utterance, and its segments only give times within it.
            is_utterance = "start" in columns or (is_native(columns) and has_text(columns))
            return [] if is_utterance or not all("text" in item or "sentence" in item for item in value) else value
    return []


def _read_segments(file: RecordFile, parsed: ParsedCorpus) -> Records:
    find_link = cache(partial(find_recording, file.path))
    for origin, row in read_segment_rows(file, parsed):
        if UNCHECKED_FIELD in row:
            if channel := parse_channel(format_cell(row.get("speaker"))):
                row |= {"audio_channel": channel, "speaker": None}
            with prefix_errors(origin):
                if isinstance(row.get("file"), str) and (link := find_link(row["file"].strip())):
                    row["file"] = link.audio
                    for name in ("start", "end") if link.offset and not is_empty(row.get("start")) else ():
                        row[name] = round(link.offset + parse_seconds(row.get(name), name, file.decimal_comma), 6)
        yield origin, row


def read_segment_rows(file: RecordFile, parsed: ParsedCorpus) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a row for each segment. Those that `transcribe` wrote come last, and have `UNCHECKED_FIELD`."""
    transcribed_rows = []
    has_statuses = any(map(_has_status, file.first_records))
    text_column = "text"
    for origin, record in file.read():
        if has_statuses:
            record = _normalize_names(record)
            text_column = find_columns(record, file.options).get("text", "text")
        is_transcribe_output = is_transcription(record) or (has_statuses and text_column in record)
        if is_transcribe_output and record.get("error"):
            parsed.exclude_row(origin, "not transcribed", format_cell(record["error"]))
            continue
        for row_origin, segment in _expand_record(origin, record):
            row = dict(segment)
            if not is_transcribe_output:
                yield row_origin, row
            elif is_empty(row[text_column]):
                parsed.exclude_row(row_origin, "not transcribed", "`transcribe` found no speech in it.")
            else:
                for name in ("file", text_column, "speaker") if "segments" not in record else ():
                    if type(row.get(name)) is str:
                        row[name] = _FORMULA_ESCAPE.sub("", row[name])
                transcribed_rows.append((row_origin, row))
    _apply_statuses([row for _, row in transcribed_rows], text_column, find_checksums(file.path))
    yield from transcribed_rows


def _apply_statuses(rows: list[dict[str, Any]], text_column: str, indexed_checksums: list[str]) -> None:
    """Set `UNCHECKED_FIELD` in each of `rows`, and remove the confirmations from their texts."""
    rows_by_file = defaultdict(list)
    for row in rows:
        rows_by_file[format_cell(row.get("file"))].append(row)
    for file_rows in rows_by_file.values():
        texts = [format_cell(row[text_column]) for row in file_rows]
        statuses = [format_cell(row.get("status")) for row in file_rows]
        checksums = merge_checksums(parse_checksums(" ".join(statuses)), indexed_checksums)
        is_confirmed = is_file_confirmed(texts, statuses)
        flags = find_unchecked(texts, [[status] for status in statuses], [] if is_confirmed else checksums)
        for row, is_unchecked in zip(file_rows, flags, strict=True):
            row[UNCHECKED_FIELD] = is_unchecked
            if checksums and type(row[text_column]) is str:
                row[text_column] = remove_confirmation(row[text_column])


def _expand_record(origin: str, record: Record) -> Records:
    if not (segments := _get_segments(record)):
        yield origin, record
        return
    text_column = find_columns(record, {}).get("text")
    shared = {name: value for name, value in record.items() if name not in (text_column, *SEGMENT_COLUMNS)}
    segment_texts = [format_cell(segment.get("text") or segment.get("sentence")) for segment in segments]
    whole_text = format_cell(record[text_column]) if text_column else ""
    if whole_text and "".join(whole_text.split()) != "".join("".join(segment_texts).split()):
        log.warning('%s: "%s" differs from the text of the segments. The segments are used.', origin, text_column)
    for number, (segment, text) in enumerate(zip(segments, segment_texts, strict=True), 1):
        fields = {name: value for name, value in segment.items() if name != "sentence"}
        yield f"{origin}, segment {number}", shared | fields | {"text": text}
