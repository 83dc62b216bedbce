"""FLEURS as tables without a header, whose audio is in a directory or an archive for each split."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from buzzasr.audio import SAMPLE_RATE
from buzzasr.corpus.download import HubDataset, extract_archive, get_extraction_directory
from buzzasr.corpus.readers import dataset_card, parquet
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, join_path, parse_locale
from buzzasr.corpus.readers.metadata import find_licence
from buzzasr.corpus.readers.tables import Table, find_tables
from buzzasr.corpus.types import SPLITS
from buzzasr.errors import BuzzError
from buzzasr.text.languages import find_language
from buzzasr.utils.io import read_lines

REPO_ID = "google/fleurs"

_TABLE_NAMES = [f"{split}{suffix}" for split in SPLITS for suffix in (".tsv", ".csv")]


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    if not (tables := _find_split_tables(source)):
        return None
    directory = next(iter(tables.values())).path.parent
    archives = {split: path for split in tables for path in directory.glob(f"**/{split}.tar*") if path.is_file()}
    clip_directories = {split: directory / "audio" / split for split in tables}
    for split, archive in archives.items():
        if not clip_directories[split].is_dir():
            clip_directories[split] = get_extraction_directory(archive)
    parsed = _read_tables(source, tables, clip_directories, archives.get)
    parsed.search_directories = [directory]
    parsed.licences = {source.name: find_licence(directory, source.root) or parquet.FLEURS_LICENCE}
    return parsed


def read_from_hub(source: CorpusSource) -> ParsedCorpus:
    """Download the tables of `source.language`. A split's archive is downloaded when its audio is first needed."""
    language = find_language(source.language)
    if not (config_name := language.fleurs):
        raise BuzzError(f"FLEURS has no {language.name}. Name a corpus of your own, or one from Common Voice.")
    dataset = HubDataset(REPO_ID)
    prefix = f"data/{config_name}"
    if f"{prefix}/train.tsv" not in dataset.file_sizes:
        return dataset_card.read_from_hub(source, dataset, config_name)
    for split in SPLITS:
        dataset.download_file(f"{prefix}/{split}.tsv")
    directory = dataset.directory / prefix
    return _read_tables(
        source,
        _find_split_tables(replace(source, path=directory)),
        {split: directory / "audio" / split for split in SPLITS},
        lambda split: dataset.download_file(f"{prefix}/audio/{split}.tar.gz"),
    )


def _is_fleurs_row(cells: list[str]) -> bool:
    return len(cells) >= 6 and cells[0].strip().isdecimal() and cells[1].strip().lower().endswith(".wav")


def _find_split_tables(source: CorpusSource) -> dict[str, Table]:
    paths = [path for path in source.documents if path.name.lower() in _TABLE_NAMES]
    candidates = {path: table for path in paths for table in find_tables(path, _is_fleurs_row, literal_quotes=True)}
    # The rows of another corpus may start with an id and a file name too, but under a header.
    tables = {
        path: table
        for path, table in candidates.items()
        if table.header[5].strip().isdecimal() and not table.has_preceding_rows
    }
    if not tables:
        return {}
    directory = source.select_language_directory(path.parent for path in tables)
    for path in paths:
        if path.parent == directory and path not in tables and any(line.strip() for _, line in read_lines(path)):
            raise BuzzError(f"{path} does not have the seven columns of FLEURS. Download it again.")
    return {path.stem.lower(): table for path, table in tables.items() if path.parent == directory}


def _read_tables(
    source: CorpusSource,
    tables: dict[str, Table],
    clip_directories: dict[str, Path],
    get_archive: Callable[[str], Path | None],
) -> ParsedCorpus:
    def fetch_audio(paths: set[Path]) -> None:
        for split, directory in clip_directories.items():
            paths_by_name = {path.name: path for path in paths if path.parent == directory}
            if paths_by_name and (archive := get_archive(split)):
                extract_archive(archive, directory, partial(_get_destination, paths_by_name))

    parsed = ParsedCorpus(licences={source.name: parquet.FLEURS_LICENCE}, fetch_audio=fetch_audio)
    for split, table in tables.items():
        parsed.locale = parse_locale(table.path.resolve().parent.name)
        for line_number, (_, name, text, _, _, sample_count, *_) in table.iterate_rows(with_header=True):
            audio = clip_directories[split] / join_path(Path(), name).name
            duration = int(sample_count) / SAMPLE_RATE if sample_count.strip().isdecimal() else None
            origin = f"{table}, line {line_number}"
            parsed.splits[split].append(source.create_utterance(audio, text, origin, duration=duration))
    return parsed


def _get_destination(paths_by_name: dict[str, Path], member: Path) -> Path | None:
    return paths_by_name.get(member.name)
