"""Common Voice Spontaneous Speech: ss-corpus-LOCALE.tsv, and its recordings in audios/."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list, parse_locale
from buzzasr.corpus.readers.columns import normalize_column_name
from buzzasr.corpus.readers.common_voice import find_table
from buzzasr.corpus.readers.metadata import find_licence
from buzzasr.corpus.readers.record_reader import UNASSIGNED, read_record_files
from buzzasr.corpus.readers.records import Records
from buzzasr.corpus.readers.spreadsheet import create_record_file
from buzzasr.errors import BuzzError

LICENCE = "Common Voice Spontaneous Speech, CC0 1.0"

_TABLE_NAME = re.compile(r"(?i)ss-corpus-([\w-]+)\.(?:tsv|csv)")


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    matches = {path: _TABLE_NAME.fullmatch(path.name) for path in source.list_documents(".tsv", ".csv")}
    if not (locales := {path: parse_locale(match[1].lower()) for path, match in matches.items() if match}):
        return None
    paths = [path for path, locale in locales.items() if len(locales) == 1 or locale == source.language]
    if len(paths) != 1:
        raise BuzzError(f"{source.path} holds several corpora ({format_list(locales)}). Name one.")
    [path] = paths
    if not (table := find_table(path, "audiofile", "transcription")):
        raise BuzzError(f"{path} has no columns audio_file and transcription. Restore it from the archive.")
    file = create_record_file(table, source.options)
    file = replace(file, read=partial(_read_records, file.read), checks_duration=True)
    parsed = read_record_files(source, {file: None})
    parsed.licences = {source.name: find_licence(path.parent, source.root) or LICENCE}
    parsed.locale = locales[path]
    parsed.search_directories = [path.parent]
    return parsed


def _read_records(read_rows: Callable[[], Records]) -> Records:
    for origin, row in read_rows():
        record = {normalize_column_name(name): value for name, value in row.items()}
        # It is a display name, such as "Bahasa Malay". The file name has the locale.
        record.pop("language", None)
        record["audiofile"] = f"audios/{record['audiofile'].strip()}"
        if "split" in record:
            # Releases leave the split of an unvalidated recording either empty or "unassigned".
            record["split"] = record["split"].strip() or UNASSIGNED
        yield origin, record
