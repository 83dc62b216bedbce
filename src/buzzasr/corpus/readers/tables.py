"""Parse CSV, TSV and xlsx files, detecting the separator and the header row."""

import csv
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile, tee
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.errors import BuzzError
from buzzasr.utils.io import MAX_LINE_CHARACTERS, read_lines

SUFFIXES = (".csv", ".tsv", ".xlsx", ".tab")
MAX_XLSX_BYTES = 2**30

type Row = tuple[int, list[str]]
"""A line number and its cells."""

_SEPARATORS = "\t,;|"
_MAX_HEADER_ROW = 30
_MAX_CELL_LINES = 200
_OPEN_QUOTE = re.compile(r'"(?:[^"]|"")*+')
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


class NonTextCell(str):
    """A cell that Excel stores as a number, a date or a boolean, so that its original spelling is unknown."""


class _QuotingError(BuzzError):
    pass


@dataclass(frozen=True, eq=False)
class Table:
    """A delimited text file, or one sheet of a workbook."""

    path: Path
    sheet: str
    separator: str
    read_raw_rows: Callable[[], Iterator[Row]]
    header_line: int
    header: list[str]

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)

    @property
    def has_preceding_rows(self) -> bool:
        """Whether a row above `header_line` has several cells, and so is an unrecognised header and not a title."""
        preceding_rows = takewhile(lambda row: row[0] < self.header_line, self.read_raw_rows())
        return any(len(list(filter(str.strip, cells))) > 1 for _, cells in preceding_rows)

    def iterate_rows(self, with_header: bool = False) -> Iterator[Row]:
        """Yield the rows, padded to the length of the header, without blank rows and repetitions of the header."""
        width = len(self.header)
        for line_number, cells in self.read_raw_rows():
            is_skipped_header = cells == self.header and not with_header
            if line_number < self.header_line or is_skipped_header or not any(map(str.strip, cells)):
                continue
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise BuzzError(
                        f"{self}, line {line_number}: {len(cells)} cells, where line {self.header_line} has {width}. "
                        "Put quotes around text that holds the separator, or give the column a name."
                    )
                cells = (cells + [""] * width)[:width]
            yield line_number, cells


def find_tables(path: Path, is_header: Callable[[list[str]], bool], literal_quotes: bool = False) -> list[Table]:
    """Return the file, or each of its sheets, if one of its first 30 rows satisfies `is_header`.

    `literal_quotes` is for formats that never escape a double quote.
    """
    if path.suffix.lower() == ".xlsx":
        candidates = [(sheet, "", partial(iter, rows)) for sheet, rows in _read_sheets(path).items()]
    else:
        candidates = [
            ("", separator, partial(_parse_rows, path, separator, literal_quotes)) for separator in _SEPARATORS
        ]
    tables: dict[str, Table] = {}
    for sheet, separator, read_rows in candidates:
        if sheet in tables:
            continue
        # A wrong separator causes quoting errors.
        with suppress(_QuotingError):
            for line_number, cells in islice(read_rows(), _MAX_HEADER_ROW):
                if is_header(cells):
                    width = max(index for index, cell in enumerate(cells) if cell.strip()) + 1
                    header = cells[:width] if sheet else cells
                    tables[sheet] = Table(path, sheet, separator, read_rows, line_number, header)
                    break
    return list(tables.values())


def _parse_rows(path: Path, separator: str, literal_quotes: bool) -> Iterator[Row]:
    if separator in "\t|":
        yield from split_lines(path, separator, literal_quotes)
        return
    # A cell of Label Studio's export can exceed the default of 128 KB.
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader((line + "\n" for _, line in read_lines(path)), delimiter=separator, strict=True)
    line_number = 1
    remedy = 'Close the quote, and write a quote inside a cell as "".'
    try:
        for cells in reader:
            if reader.line_num > line_number and _contains_other_rows(cells):
                raise _QuotingError(f"{path}, line {line_number}: a quote continues into the next row. {remedy}")
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise _QuotingError(f"{path}, line {line_number}: a quote is misplaced ({error}). {remedy}") from error


def _contains_other_rows(cells: list[str]) -> bool:
    """Return whether a multi-line cell has the name of a media file as one of its fields."""
    return any(is_media(field) for cell in cells if "\n" in cell for field in re.split("[\n,;]", cell))


def split_lines(path: Path, separator: str, literal_quotes: bool) -> Iterator[Row]:
    """Yield the rows of a TSV-like file, whose writer may quote cells as CSV does or leave quotes unmatched."""
    [lines] = tee(read_lines(path), 1)
    previous_width = 0
    for line_number, line in lines:
        cells = line.split(separator)
        if '"' in line:
            while _OPEN_QUOTE.fullmatch(cells[-1]) and (continuation := _find_cell_end(cells[-1], lines, separator)):
                deque(islice(lines, len(continuation)), maxlen=0)
                cells[-1:] = "\n".join([cells[-1], *continuation]).split(separator)
            if len(cells) > previous_width > 1 and not literal_quotes:
                cells = _join_quoted_cells(cells, separator)
            # If every cell is quoted, those quotes are not part of the text.
            has_literal_quotes = literal_quotes and not line.startswith('"')
            cells = [_unquote_cell(cell, has_literal_quotes and "\n" not in cell) for cell in cells]
        previous_width = len(cells) if len(cells) > 1 else previous_width
        yield line_number, cells


def _find_cell_end(cell: str, lines: Iterator[tuple[int, str]], separator: str) -> list[str]:
    """Return the next lines, without consuming them, if they close the quote of `cell` before any separator."""
    [lookahead] = tee(lines, 1)
    continuation = []
    for _, line in islice(lookahead, _MAX_CELL_LINES):
        continuation.append(line)
        if _QUOTED.fullmatch("\n".join([cell, *continuation]).partition(separator)[0]):
            return continuation
        if separator in line:
            break
    return []


def _join_quoted_cells(cells: list[str], separator: str) -> list[str]:
    """Join the parts of a quoted cell that contains the separator."""
    escaped = re.escape(separator)
    cell_pattern = rf"{escaped}({_QUOTED.pattern}(?={escaped}|\Z)|[^{escaped}]*)"
    return re.findall(cell_pattern, separator + separator.join(cells))


def _unquote_cell(cell: str, literal_quotes: bool) -> str:
    """Remove CSV quoting. With `literal_quotes`, a cell counts as quoted only if it contains an escaped quote."""
    is_quoted = _QUOTED.fullmatch(cell) and (not literal_quotes or '""' in cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_XLSX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_XLSX_BYTES >> 30} GB")
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            sheets = {}
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                # Some writers state the wrong size.
                sheet.reset_dimensions()
                rows = (list(map(_convert_cell, values)) for values in sheet.values)
                sheets[sheet.title] = list(enumerate(rows, 1))
            return sheets
    except Exception as error:  # openpyxl propagates any exception of its zip and XML parsers.
        raise BuzzError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from error


def _convert_cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else NonTextCell(value)
