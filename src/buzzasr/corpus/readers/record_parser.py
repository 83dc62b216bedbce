"""Convert one record to an utterance, and resolve the language that it states."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list, get_language_code, join_path
from buzzasr.corpus.readers.columns import (
    NATIVE_AUDIO_COLUMN,
    Columns,
    check_unambiguous_columns,
    find_columns,
    get_units_per_second,
    has_text,
    normalize_column_name,
)
from buzzasr.corpus.readers.records import (
    EXAMPLE_RECORD,
    UNCHECKED_FIELD,
    Record,
    RecordFile,
    format_cell,
    is_empty,
    parse_json_cell,
)
from buzzasr.corpus.readers.tables import NonTextCell
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.corpus.types import Fault, Utterance
from buzzasr.errors import BuzzError
from buzzasr.text.languages import find_known_language, find_similar_languages, list_accepted_codes
from buzzasr.text.normalization import fold_name
from buzzasr.transcripts.index import is_elan
from buzzasr.utils.io import read_lines
from buzzasr.utils.logging import log

_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_TEXT_SUFFIXES = (".txt", ".lab")
_ANNOTATION_SUFFIXES = (".eaf", ".textgrid", ".srt", ".vtt", ".trs", ".cha", ".json")
_UNSUPPORTED_TIME_NAME = re.compile(r"(start|begin|onset).*(samples?|frames?|pal|ntsc|smpte)")

# As R, Excel, pandas and SQL write them. In lower case, "na" is Nauruan and "nan" is Min Nan.
_MISSING_VALUES = ("NA", "N/A", "#N/A", "NaN", "None", "NULL")


class RecordParser:
    """Converts the records of one file, and caches the column mapping of each header."""

    def __init__(self, source: CorpusSource, file: RecordFile, languages: LanguageResolver) -> None:
        self._source = source
        self._file = file
        self._languages = languages
        self._directory = file.path.parent
        self._columns_by_header: dict[tuple[str, ...], Columns] = {}

    @property
    def mappings(self) -> list[Columns]:
        """The column mapping of each header seen so far: the objects of a manifest can have different keys."""
        return list(self._columns_by_header.values())

    @property
    def unused_columns(self) -> list[str]:
        headers = self._columns_by_header.items()
        names = (name for header, columns in headers for name in header if name not in columns.values())
        return [name for name in dict.fromkeys(names) if name.strip()]

    def get_columns(self, record: Record) -> Columns:
        header = tuple(record)
        if header not in self._columns_by_header:
            self._columns_by_header[header] = self._map_columns(header)
        return self._columns_by_header[header]

    def _map_columns(self, header: tuple[str, ...]) -> Columns:
        options = self._file.options
        columns = find_columns(header, options)
        if "audio" not in columns or not has_text(columns):
            role = "text" if "audio" in columns else "audio"
            expected = options.get(f"{role}_column") or {"audio": NATIVE_AUDIO_COLUMN, "text": "text"}[role]
            raise BuzzError(
                f'no "{expected}" among the fields {format_list(header)}. Name its column with --{role}-column. '
                f"A row looks like {EXAMPLE_RECORD}."
            )
        check_unambiguous_columns(header, columns, options)
        unsupported_names = [name for name in header if _UNSUPPORTED_TIME_NAME.match(normalize_column_name(name))]
        if unsupported_names and "start" not in columns and not self._columns_by_header:
            log.warning("%s: the column %s is not in seconds, so it is not used.", self._file, unsupported_names[0])
        return columns

    def parse_record(self, record: Record, columns: Columns, origin: str) -> Utterance:
        cells = {role: record[name] for role, name in columns.items()}
        text, fault = self._parse_text(cells, columns)
        has_times = "start" in columns or "end" in columns or self._file.checks_duration
        offset, duration = parse_span(cells, columns, self._file.decimal_comma) if has_times else (None, None)
        is_locale = columns.get("language", "").strip().lower() == "locale"
        return self._source.create_utterance(
            self._parse_audio(cells["audio"], columns["audio"]),
            text,
            origin,
            is_marked=self._file.is_marked,
            offset=offset,
            duration=duration,
            speaker=format_cell(cells.get("speaker")),
            language=self._languages.resolve_name(format_cell(cells.get("language")), origin, is_locale),
            channel=_parse_channel(cells.get("channel")),
            fault=fault,
            is_unchecked=record.get(UNCHECKED_FIELD) is True,
        )

    def _parse_audio(self, value: object, column: str) -> Path:
        if isinstance(value, Path):
            return value
        if isinstance(value, dict):
            if is_empty(value.get("path")):
                raise BuzzError(f'"{column}" has no "path". Save the audio as files, or the corpus as parquet.')
            value = value["path"]
        raw_value = str(value) if type(value) is int else _parse_string(value, column)
        path = join_path(self._directory, raw_value)
        # ELAN's export names the document. Without its suffix, the name matches the recording.
        return path.with_suffix("") if is_elan(raw_value.strip()) else path

    def _parse_text(self, cells: Record, columns: Columns) -> tuple[str, Fault | None]:
        """Return the transcript, from the cell or from the file that the cell names, and any fault."""
        role = "text_file" if "text_file" in cells and is_empty(cells.get("text")) else "text"
        if isinstance(cells[role], NonTextCell):
            raise BuzzError(
                f"the transcript is stored as a number or a date ({cells[role]}), so its spelling may have changed. "
                "Format the column as Text, and type it again."
            )
        text = _parse_string(parse_json_cell(cells[role]), columns[role]).strip()
        suffix = text[text.rfind(".") :].lower()
        requires_file = role == "text_file" and bool(text) and normalize_column_name(columns[role]) != "txt"
        if not requires_file and suffix not in _TEXT_SUFFIXES + _ANNOTATION_SUFFIXES:
            return text, None
        path = self._find_transcript(text)
        is_sentence = " " in text and "/" not in text and "\\" not in text
        if not path and is_sentence and not requires_file:
            return text, None
        if suffix in _ANNOTATION_SUFFIXES:
            raise BuzzError(
                f'"{columns[role]}" names {text}, which is not plain text. Give the annotation files as the corpus.'
            )
        if not path:
            return "", ("missing transcript", f"{text} is not a file. Correct the path.")
        return " ".join(line for _, line in read_lines(path)), None

    def _find_transcript(self, raw_value: str) -> Path | None:
        path = join_path(self._directory, raw_value)
        if os.path.isfile(path):
            return path
        # Only a unique name is safe: train/1.txt must not replace a missing test/1.txt.
        candidates = self._documents_by_name.get(path.name.lower(), [])
        has_directory = path.parent != self._directory
        if len(candidates) == 1 and (not has_directory or candidates[0].parent.name == path.parent.name):
            return candidates[0]
        return None

    @cached_property
    def _documents_by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in replace(self._source, path=self._source.root).documents:
            paths[path.name.lower()].append(path)
        return paths


def parse_span(cells: Record, columns: Columns, decimal_comma: bool) -> tuple[float | None, float | None]:
    """Return the offset and the duration in seconds. Without an offset, the duration is that of the file."""
    start = _parse_time(cells, columns, "start", decimal_comma)
    end = _parse_time(cells, columns, "end", decimal_comma)
    if end is None:
        duration = _parse_time(cells, columns, "duration", decimal_comma)
        if start is None or duration is not None or "end" not in columns:
            return start, duration
    elif start is not None or "start" not in columns:
        start = start or 0.0
        if (duration := round(end - start, 6)) <= 0:
            raise BuzzError(f"it ends at {end:g} s, and starts at {start:g} s. Correct the times.")
        return start, duration
    raise BuzzError("it has only one of its two times. Give both, or neither for the whole file.")


def _parse_time(cells: Record, columns: Columns, role: str, decimal_comma: bool) -> float | None:
    if is_empty(cells.get(role)):
        return None
    column = columns[role]
    return parse_seconds(cells[role], column, decimal_comma) / get_units_per_second(column)


def _parse_string(value: object, column: str) -> str:
    if is_empty(value):
        return ""
    if not isinstance(value, str):
        excerpt = json.dumps(value, default=repr, ensure_ascii=False)[:100]
        raise BuzzError(f'"{column}" is {excerpt}, not a string. Store it as text; in JSON, in double quotes.')
    if _INVALID_CHARACTER.search(value):
        raise BuzzError(f'"{column}" holds an escape that is not a character. Remove it.')
    return value


def _parse_channel(value: object) -> int | None:
    if is_empty(value):
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,3})(\.0)?", format_cell(value))):
        raise BuzzError(f'"audio_channel" is {format_cell(value)[:50]}. Give a whole number, counted from 1.')
    return int(match[1])


class LanguageResolver:
    """Maps the language names of one corpus to codes. An unknown name never replaces `--language`."""

    def __init__(self, default_code: str) -> None:
        self._default_code = default_code
        self._codes: dict[str, str] = {}
        self._unknown_origins: dict[str, str] = {}
        self._has_only_locales = True

    def resolve_name(self, name: str, origin: str, is_locale: bool = False) -> str:
        """Return the code of the language `name`, or the default code if `name` is empty or unknown."""
        if not name or name in _MISSING_VALUES:
            return self._default_code
        self._has_only_locales = self._has_only_locales and is_locale
        if name not in self._codes:
            code = self._find_code(name)
            if code is None:
                self._unknown_origins[name] = origin
            self._codes[name] = code or self._default_code
        return self._codes[name]

    def _find_code(self, name: str) -> str | None:
        if language := find_known_language(name):
            return language.code
        if name.lower().startswith("x-"):
            return get_language_code(name)
        return self._default_code if get_language_code(f"x-{name}") == self._default_code else None

    def finalize_corpus(self, parsed: ParsedCorpus) -> None:
        """Report unknown names.

        A corpus keeps `--language` if it has a single `locale`, or names only its macrolanguage or a variety of it.
        """
        for name, origin in self._unknown_origins.items():
            if len({fold_name(other) for other in self._codes}) == 1:
                log.warning("%s: %r is not a known language. Using %s for its rows.", origin, name, self._default_code)
                break
            similar_names = [language.name for language in find_similar_languages(name)]
            suggestion = f" Similar names: {format_list(similar_names)}." if similar_names else ""
            raise BuzzError(
                f"{origin}: {name!r} is not a known language, and the corpus has several ({format_list(self._codes)}). "
                f"Write its ISO 639-3 code, or x-{name} if it has none.{suggestion}"
            )
        codes = set(self._codes.values())
        if len(codes) != 1 or self._default_code in codes:
            return
        code = codes.pop()
        is_same_language = code in list_accepted_codes(self._default_code)
        if self._has_only_locales:
            parsed.locale = code
        if self._has_only_locales or is_same_language:
            parsed.set_language(self._default_code)
