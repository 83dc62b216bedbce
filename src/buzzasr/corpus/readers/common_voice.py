"""Common Voice. A split may have a million rows, so it is sampled before any utterance is created."""

import os
from collections.abc import Iterator
from pathlib import Path

from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, parse_locale
from buzzasr.corpus.readers.columns import find_columns, normalize_column_name
from buzzasr.corpus.readers.metadata import find_licence
from buzzasr.corpus.readers.tables import Table, find_tables
from buzzasr.corpus.splitting import PAPER_CAPS, estimate_mean_duration, sample_indices
from buzzasr.corpus.types import SPLITS
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import compute_sentence_key
from buzzasr.utils.io import read_lines

LICENCE = "Common Voice, CC0 1.0"

_TABLE_NAMES = [f"{name}{suffix}" for name in (*SPLITS, "validated") for suffix in (".tsv", ".csv")]


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    candidates = [path for path in source.documents if path.name.lower() in _TABLE_NAMES]
    if not (directories := [path.parent for path in candidates if _is_common_voice_table(path)]):
        return None
    directory = source.select_language_directory(directories)
    paths = {path.stem.lower(): path for path in sorted(directory.iterdir()) if path.name.lower() in _TABLE_NAMES}
    tables = {name: table for name, path in paths.items() if (table := _open_clip_table(path))}
    requested_table = source.path.stem.lower() if source.path.is_file() else None
    if requested_table in SPLITS:
        tables = {requested_table: tables[requested_table]}
    licence = _find_release_licence(source, directory, list(tables.values()))
    parsed = ParsedCorpus(licences={source.name: licence}, search_directories=[directory], is_common_voice=True)
    durations = _read_durations(directory / "clip_durations.tsv")
    for split in ("test", "dev", "train"):
        table = tables.get(split)
        held_out_keys: set[str] = set()
        if split == "train" and "validated" in tables and (requested_table or not table or _is_empty(table)):
            # validated.tsv contains dev and test too.
            table = tables["validated"]
            sentences = (text for name in ("dev", "test") if name in tables for text in _read_sentences(tables[name]))
            held_out_keys = {compute_sentence_key(sentence, source.language) for sentence in sentences}
        if table:
            _read_split(source, table, split, durations, held_out_keys, parsed)
    return parsed


def _find_release_licence(source: CorpusSource, directory: Path, tables: list[Table]) -> str | None:
    # A release has one licence beside the directories of its locales.
    resolved = directory.resolve()
    release_directory = resolved.parent if parse_locale(resolved.name) else resolved
    # Other corpora copy this layout, but mostly without the client_id column.
    has_client_ids = any("clientid" in _index_columns(table) for table in tables)
    default_licence = LICENCE if has_client_ids else None
    return find_licence(directory, source.root) or find_licence(release_directory) or default_licence


def _read_split(
    source: CorpusSource,
    table: Table,
    split: str,
    durations: dict[str, float],
    held_out_keys: set[str],
    parsed: ParsedCorpus,
) -> None:
    """Add a capped sample of the rows of `table` to `parsed`, without the sentences in `held_out_keys`."""
    clip_directory = table.path.parent / "clips"
    indices = _index_columns(table)
    clip_names = {
        line_number: cells[indices["path"]].strip().replace("\\", "/").rpartition("/")[2]
        for line_number, cells in table.iterate_rows()
        if not held_out_keys or compute_sentence_key(cells[indices["sentence"]], source.language) not in held_out_keys
    }
    caps = PAPER_CAPS | source.options
    if split == "train":
        untimed_names = [name for name in clip_names.values() if name not in durations]
        probed_names = untimed_names[:: 1 + len(untimed_names) // 100]
        mean_duration = estimate_mean_duration([clip_directory / name for name in probed_names])
        sizes = [durations.get(name, mean_duration) for name in clip_names.values()]
        max_total = 3600 * caps["max_common_voice_hours"]
    else:
        sizes = [1] * len(clip_names)
        max_total = caps["max_test"]
    line_numbers = list(clip_names)
    sampled_lines = {line_numbers[index] for index in sample_indices(sizes, max_total, caps.get("data_seed", 0))}
    parsed.over_caps[split] = len(line_numbers) - len(sampled_lines)
    for line_number, cells in table.iterate_rows():
        if line_number not in sampled_lines:
            continue
        if not parsed.locale and "locale" in indices:
            parsed.locale = parse_locale(cells[indices["locale"]].strip())
        utterance = source.create_utterance(
            clip_directory / clip_names[line_number],
            cells[indices["sentence"]],
            f"{table}, line {line_number}",
            speaker=cells[indices["clientid"]].strip() if "clientid" in indices else None,
            duration=durations.get(clip_names[line_number]),
        )
        parsed.splits[split].append(utterance)


def find_table(path: Path, *column_names: str) -> Table | None:
    """Return the table in `path` if it has all the normalised `column_names`. Common Voice escapes no quotes."""

    def is_header(cells: list[str]) -> bool:
        return set(map(normalize_column_name, cells)).issuperset(column_names)

    return next(iter(find_tables(path, is_header, literal_quotes=True)), None)


def _index_columns(table: Table) -> dict[str, int]:
    return {normalize_column_name(name): index for index, name in enumerate(table.header)}


def _is_empty(table: Table) -> bool:
    return next(table.iterate_rows(), None) is None


def _is_common_voice_table(path: Path) -> bool:
    names = ("path", "sentence") if os.path.isdir(path.parent / "clips") else ("path", "sentence", "clientid")
    if not (table := find_table(path, *names)):
        return False
    columns = find_columns(table.header, {})
    # A table that only resembles the layout is read as a spreadsheet, so that its times and splits are used.
    return "start" not in columns and ("split" not in columns or "clientid" in _index_columns(table))


def _open_clip_table(path: Path) -> Table | None:
    """Return the table in `path`, or None if the file is blank."""
    table = find_table(path, "path", "sentence")
    if not table and any(line.strip() for _, line in read_lines(path)):
        raise BuzzError(f"{path} has no header with the columns path and sentence. Restore it from the archive.")
    return table


def _read_sentences(table: Table) -> Iterator[str]:
    index = _index_columns(table)["sentence"]
    return (cells[index] for _, cells in table.iterate_rows())


def _read_durations(path: Path) -> dict[str, float]:
    """Return the duration in seconds of each clip in clip_durations.tsv, which old releases lack."""
    if not path.is_file() or not (table := find_table(path, "clip", "durationms")):
        return {}
    indices = _index_columns(table)
    return {
        cells[indices["clip"]]: int(milliseconds) / 1000
        for _, cells in table.iterate_rows()
        if (milliseconds := cells[indices["durationms"]]).isdecimal()
    }
