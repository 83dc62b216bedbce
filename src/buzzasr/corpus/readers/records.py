"""Files of records, which are the rows of a table or the objects of a JSON or JSON Lines manifest."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

from buzzasr.corpus.options import ReadOptions
from buzzasr.errors import BuzzError
from buzzasr.utils.io import read_lines

type Record = Mapping[str, Any]
"""From a column name to a value. None and an empty string both mean an empty cell."""
type Records = Iterator[tuple[str, Record]]
"""Each with its origin."""

EXAMPLE_RECORD = '{"audio_filepath": "clips/1.wav", "text": "..."}'
MAX_ARRAY_BYTES = 2**28
UNCHECKED_FIELD = " "
"""A reader's key for `Utterance.is_unchecked`. It is blank, so that it is never taken for one of the file's columns."""

_SAMPLED_RECORD_COUNT = 20
_LENIENT_LINE_COUNT = 5
_REMEDY = f"Write one object a line, like {EXAMPLE_RECORD}."
_ARRAY_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_WHITESPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class EmbeddedAudio:
    directory: Path
    """The cache directory that the records' audio paths point into."""
    unpack: Callable[[set[Path]], None]


@dataclass(frozen=True, eq=False)
class RecordFile:
    path: Path
    read: Callable[[], Records]
    options: ReadOptions
    """Only the `*_column` options are used. They are empty if a reader names the columns itself."""
    sheet: str = ""
    decimal_comma: bool = True
    """If false, a comma in a number can also group thousands."""
    is_marked: bool = True
    """Whether the text can hold annotators' marks."""
    checks_duration: bool = False
    """Whether a duration without a start is known to be the file's length in seconds. In a table it has any unit."""
    can_overlap: bool = False
    """Whether the format allows simultaneous speech, with one record for each speaker."""
    licence: str | None = None
    embedded_audio: EmbeddedAudio | None = None

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)

    @cached_property
    def first_records(self) -> list[Record]:
        return [record for _, record in islice(self.read(), _SAMPLED_RECORD_COUNT)]


def is_empty(value: object) -> bool:
    """Return whether `value` is None, a blank string or NaN, which pandas writes for a missing value."""
    return not value.strip() if isinstance(value, str) else value is None or value != value


def parse_json_cell(value: Any) -> Any:
    """Return the list or object that a table's cell holds as JSON, or else `value`."""
    if isinstance(value, str) and value.startswith(('["', "[{", '{"')):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def format_cell(value: object) -> str:
    return "" if is_empty(value) else str(value).strip()


def read_json_records(path: Path, lenient: bool = False) -> Records:
    """Yield each object with its origin. `lenient` reads only the first lines, and skips invalid ones."""
    if is_json_array(path):
        for number, item in enumerate(_parse_array(path), 1):
            yield _normalize_keys(item, f"{path}, item {number}")
        return
    lines = ((number, line.lstrip("\ufeff")) for number, line in read_lines(path) if line.strip())
    for number, line in islice(lines, _LENIENT_LINE_COUNT if lenient else None):
        try:
            yield _normalize_keys(_parse_line(line, path, number), f"{path}, line {number}")
        except BuzzError:
            if not lenient:
                raise


def is_json_array(path: Path) -> bool:
    return ".jsonl" not in path.name.lower() and bool(_ARRAY_START.match(_read_bytes(path, 1024)))


def _read_bytes(path: Path, byte_count: int) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return file.read(byte_count)
    except (OSError, EOFError, zlib.error) as error:
        raise BuzzError(f"{path} cannot be read ({error}). Check the path, and that the file is complete.") from error


def _parse_array(path: Path) -> Iterator[object]:
    """Parse one item at a time. An array is often a single line, longer than `read_lines` allows."""
    content = _read_bytes(path, MAX_ARRAY_BYTES + 1)
    if len(content) > MAX_ARRAY_BYTES:
        raise BuzzError(f"{path} is a JSON array of over {MAX_ARRAY_BYTES >> 20} MB. Save it as JSON Lines.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError as error:
        raise BuzzError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from error
    del content
    decoder = json.JSONDecoder()
    position = _skip_whitespace(text, text.index("[") + 1)
    try:
        for index in count():
            if text.startswith("]", position):
                break
            if index and not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, position)
            item, position = decoder.raw_decode(text, _skip_whitespace(text, position + 1) if index else position)
            position = _skip_whitespace(text, position)
            yield item
        if text[position + 1 :].strip():
            raise json.JSONDecodeError("Extra data", text, position + 1)
    except (ValueError, RecursionError) as error:
        raise _create_syntax_error(path, getattr(error, "lineno", 1), error) from error


def _skip_whitespace(text: str, position: int) -> int:
    match = _WHITESPACE.match(text, position)
    assert match
    return match.end()


def _parse_line(line: str, path: Path, number: int) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        if line.strip() == "{":
            raise BuzzError(
                f"{path}, line {number}: a JSON object spans several lines. "
                f"Write an array of objects, or one object a line, like {EXAMPLE_RECORD}."
            ) from error
        raise _create_syntax_error(path, number, error) from error


def _create_syntax_error(path: Path, line_number: int, error: Exception) -> BuzzError:
    cause = getattr(error, "msg", "too large")
    return BuzzError(f"{path}, line {line_number}: not valid JSON ({cause}). {_REMEDY}")


def _normalize_keys(item: object, origin: str) -> tuple[str, Record]:
    if not isinstance(item, dict):
        raise BuzzError(f"{origin}: not a JSON object. {_REMEDY}")
    return origin, {key.strip().lower(): value for key, value in item.items()}
