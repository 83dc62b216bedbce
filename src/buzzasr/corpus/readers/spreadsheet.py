"""CSV, TSV and xlsx tables with a row for each utterance, which include Hugging Face's audiofolder."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.corpus.options import ReadOptions, list_patterns
from buzzasr.corpus.readers import label_studio
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list
from buzzasr.corpus.readers.columns import check_unambiguous_columns, find_columns, has_text, normalize_column_name
from buzzasr.corpus.readers.record_reader import read_selected_files
from buzzasr.corpus.readers.records import RecordFile, Records
from buzzasr.corpus.readers.tables import SUFFIXES, Table, find_tables
from buzzasr.errors import BuzzError
from buzzasr.transcripts.types import matches_tier
from buzzasr.utils.io import prefix_errors, read_lines

_FIRST_TWO_COLUMNS: ReadOptions = {"audio_column": "1", "text_column": "2"}


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    return read_selected_files(source, [file for path in list_tables(source) for file in open_files(source, path)])


def read_timed_tables(source: CorpusSource) -> ParsedCorpus | None:
    """Read tables of times and texts, such as ELAN's export, also if they end in .txt or have no audio column.

    This runs after the annotation readers, because tools write such a table beside subtitles of the same recording.
    """
    is_header = partial(_is_timed_header, source.options)
    text_paths = [path for path in source.list_documents(".txt") if source.path.is_dir() and _starts_with_times(path)]
    files = []
    for path in sorted([*list_tables(source), *text_paths]):
        if not (tables := find_tables(path, is_header)) and path in text_paths:
            raise BuzzError(f"{path} is a table of times. Name its column of transcripts with --text-column.")
        for table in tables:
            file = create_record_file(table, source.options)
            if "audio" not in find_columns(table.header, source.options):
                file = replace(file, read=partial(_add_recording_name, file.read, path))
            if tier_column := next((name for name in table.header if normalize_column_name(name) == "tier"), None):
                file = replace(file, read=partial(_select_tiers, file, tier_column))
            files.append(file)
    return read_selected_files(source, files)


def list_tables(source: CorpusSource) -> list[Path]:
    # A .txt in a directory is more likely a transcript, and ~$ starts the lock file of an open workbook.
    suffixes = SUFFIXES if source.path.is_dir() else (*SUFFIXES, ".txt")
    return [path for path in source.list_documents(*suffixes) if not path.name.startswith("~$")]


def open_files(source: CorpusSource, path: Path) -> list[RecordFile]:
    """Return the table in `path`, or each of its sheets, that has columns of audio and text."""
    options = source.options
    if tables := find_tables(path, partial(_is_header, options)):
        return [create_record_file(table, options) for table in tables]
    numbers = [str(options.get("audio_column", "")), str(options.get("text_column", ""))]

    def is_first_row(cells: list[str]) -> bool:
        if all(number.isdecimal() and int(number) for number in numbers):
            return len(cells) >= max(map(int, numbers)) and all(cells[int(number) - 1].strip() for number in numbers)
        return not any(numbers) and len(cells) == 2 and is_media(cells[0].strip())

    tables = [table for table in find_tables(path, is_first_row) if not table.has_preceding_rows]
    return [create_record_file(table, _FIRST_TWO_COLUMNS | options, has_header=False) for table in tables]


def create_record_file(table: Table, options: ReadOptions, has_header: bool = True) -> RecordFile:
    header = table.header if has_header else [str(number) for number in range(1, len(table.header) + 1)]
    # A record cannot show that two columns have the same name.
    with prefix_errors(str(table)):
        check_unambiguous_columns(header, find_columns(header, options), options)

    def read_records() -> Records:
        name = str(table)
        for line, cells in table.iterate_rows(with_header=not has_header):
            yield f"{name}, line {line}", dict(zip(header, cells, strict=True))

    return RecordFile(table.path, read_records, options, table.sheet, decimal_comma=table.separator == ";")


def _is_header(options: ReadOptions, cells: list[str]) -> bool:
    columns = find_columns(cells, options)
    return label_studio.is_header(cells) or ("audio" in columns and has_text(columns))


def _is_timed_header(options: ReadOptions, cells: list[str]) -> bool:
    columns = find_columns(cells, options)
    return {"start", "text"} <= columns.keys() and ("end" in columns or "duration" in columns)


def _starts_with_times(path: Path) -> bool:
    with suppress(BuzzError):
        # ELAN can put a line with the document's URL, and an empty line, above the header.
        lines = [line for _, line in islice(read_lines(path), 3) if "\t" in line]
        return any({"start", "end"} <= find_columns(line.split("\t"), {}).keys() for line in lines)
    return False


def _select_tiers(file: RecordFile, column: str) -> Records:
    """Return the records whose `column` matches --tier. Praat's table of a TextGrid has the rows of all tiers."""
    names = list(dict.fromkeys(record[column] for _, record in file.read()))
    patterns = list_patterns(file.options.get("tier", ()))
    selected_names = [name for name in names if any(matches_tier(name, pattern) for pattern in patterns)]
    if not selected_names and (patterns or len(names) > 1):
        raise BuzzError(f"{file} has the tiers {format_list(names)}. Name those with the transcript by --tier.")
    return ((origin, record) for origin, record in file.read() if record[column] in (selected_names or names))


def _add_recording_name(read_records: Callable[[], Records], path: Path) -> Records:
    """Yield the records with the stem of `path` as their audio. Relocation finds the recording's suffix."""
    for origin, record in read_records():
        yield origin, {**record, "audio": path.stem}
