"""ELAN's tab-delimited export of one document.

By default it has no header, and a row holds a tier, a participant, times and an annotation. With a column for each
tier, it has a header in the language of ELAN's interface. Either way, the times are the begin, the end and optionally
the duration, each in one or more formats.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.readers.base import AnnotationFile, Interval, format_list
from buzzasr.corpus.readers.columns import find_columns
from buzzasr.corpus.readers.tables import Row, split_lines
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.errors import BuzzError
from buzzasr.transcripts.index import is_elan
from buzzasr.utils.io import prefix_errors

_TIME_FORMATS = re.compile(r"(\d+:\d\d:\d\d\.\d+)|(\d+\.\d+)|(\d+)|(\d+:\d\d:\d\d[:;]\d\d)", re.ASCII)
_MILLISECONDS_GROUP = 3
_TIMECODE_GROUP = 4
_UNITS_PER_SECOND = {"hh:mm:ss.ms": 1, "ss.msec": 1, "msec": 1000}
_TIME_REMEDY = "Export both times in seconds or milliseconds, or give the .eaf file as the corpus."
# Three times in four formats.
_MAX_TIME_CELLS = 12
_TIME_COLUMN = re.compile(r".+ - (?:hh:mm:ss\.ms|ss\.msec|msec|PAL|PAL-50|NTSC)")
_MAX_ROUNDING_SECONDS = 0.002
_SAMPLED_ROW_COUNT = 20


def is_export_file(path: Path) -> bool:
    """Return whether `path` is the export of one document. One whose rows name their files is read as a table."""
    with suppress(BuzzError):
        rows = list(islice(_read_rows(path), _SAMPLED_ROW_COUNT))
        if not rows:
            return False
        if _count_time_columns(header := rows[0][1]):
            return "audio" not in find_columns(header, {}) and not any(is_elan(cells[-1]) for _, cells in rows)
        return _find_time_slice(rows) is not None
    return False


def read_export(path: Path, options: ReadOptions) -> AnnotationFile:
    rows = list(_read_rows(path))
    has_header = _count_time_columns(rows[0][1])
    tiers: dict[str, list[Interval]] = defaultdict(list)
    for tier, interval in _parse_tier_columns(path, rows, options) if has_header else _parse_tier_rows(path, rows):
        tiers[tier].append(interval)
    return AnnotationFile(dict(tiers))


def _parse_tier_columns(path: Path, rows: list[Row], options: ReadOptions) -> Iterator[tuple[str, Interval]]:
    header = rows[0][1]
    time_count = _count_time_columns(header)
    columns = find_columns(header, options)
    # The first column of each of the begin, the end and the duration.
    time_columns: dict[str, str] = {}
    for name in header[:time_count]:
        label, _, time_format = name.rpartition(" - ")
        if time_format in _UNITS_PER_SECOND:
            time_columns.setdefault(label, name)
    span_columns = list(time_columns.values())[:2]
    if len(span_columns) < 2 or columns.get("duration") in span_columns:
        raise BuzzError(f"{path} lacks a usable begin or end time. {_TIME_REMEDY}")
    names = header[time_count:]
    text_column = None if "tier" in options else columns.get("text")
    if "text_column" in options and "tier" not in options and not text_column:
        remedy = f"Give --text-column one of: {format_list(names)}."
        raise BuzzError(f"{path} has no column {options['text_column']}. {remedy}")
    for line_number, cells in rows[1:]:
        record = dict(zip_longest(header, cells, fillvalue=""))
        with prefix_errors(f"{path}, line {line_number}"):
            start, end = (_parse_time(record[name], name) for name in span_columns)
        speaker = record[columns["speaker"]] if "speaker" in columns else None
        for name in [text_column] if text_column else names:
            yield name, Interval(start, end, record[name], speaker, line_number)


def _parse_time(cell: str, column: str) -> float:
    return parse_seconds(cell, column) / _UNITS_PER_SECOND[column.rpartition(" - ")[2]]


def _parse_tier_rows(path: Path, rows: list[Row]) -> Iterator[tuple[str, Interval]]:
    time_slice = _find_time_slice(rows[:_SAMPLED_ROW_COUNT])
    assert time_slice
    for line_number, cells in rows:
        if not (span := _parse_span(cells[time_slice])):
            raise BuzzError(f"{path}, line {line_number}: it has no valid begin and end time. {_TIME_REMEDY}")
        if any(map(str.strip, cells[time_slice.stop + 1 :])):
            raise BuzzError(
                f"{path}, line {line_number}: a column follows the annotation. "
                "Give the .eaf files as the corpus, or export each document to its own file."
            )
        participant = cells[1].strip() if time_slice.start > 1 else None
        yield cells[0], Interval(*span, "".join(cells[time_slice.stop :]), participant, line_number)


def _read_rows(path: Path) -> Iterator[Row]:
    for line_number, cells in split_lines(path, "\t", literal_quotes=True):
        # ELAN can put a comment with the document's URL above the rows.
        is_comment = len(cells) == 1 and cells[0].startswith("#")
        if any(map(str.strip, cells)) and not is_comment:
            yield line_number, cells


def _count_time_columns(header: list[str]) -> int:
    return next((index for index, name in enumerate(header) if not _TIME_COLUMN.fullmatch(name)), 0)


def _find_time_slice(rows: list[Row]) -> slice | None:
    """Return the cells that hold times in an export without a header. Old versions of ELAN omit the participant."""
    first_cells = rows[0][1]
    if is_media(first_cells[0]) or _TIME_FORMATS.fullmatch(first_cells[0]):
        return None
    # Without the participant, a row of whole numbers could be any table.
    has_fractions = any("." in cell for cell in first_cells[1:2])
    for start in (2, 1) if has_fractions else (2,):
        # An annotation can be a number too, so the last cell is never a time.
        for stop in range(min(len(first_cells) - 1, start + _MAX_TIME_CELLS), start + 1, -1):
            if all(_parse_span(cells[start:stop]) for _, cells in rows):
                return slice(start, stop)
    return None


def _parse_span(cells: list[str]) -> tuple[float, float] | None:
    matches = [match for cell in cells if (match := _TIME_FORMATS.fullmatch(cell))]
    formats = [match.lastindex for match in matches]
    format_count = len(set(formats))
    if len(matches) != len(cells) or not cells or formats[0] == _TIMECODE_GROUP:
        return None
    if formats not in (2 * formats[:format_count], 3 * formats[:format_count]):
        return None
    units_per_second = 1000 if formats[0] == _MILLISECONDS_GROUP else 1
    start, end, *durations = (parse_seconds(cell, "time") / units_per_second for cell in cells[::format_count])
    is_consistent = all(abs(end - start - duration) <= _MAX_ROUNDING_SECONDS for duration in durations)
    return (start, end) if start <= end and is_consistent else None
