"""Hugging Face data sets, on the hub or downloaded, whose card assigns files to configurations and splits."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from buzzasr.audio import is_media
from buzzasr.corpus.download import DatasetConfig, HubDataset
from buzzasr.corpus.paths import relocate_files
from buzzasr.corpus.readers import manifest, parquet, spreadsheet, tables
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list, parse_locale, parse_split_name
from buzzasr.corpus.readers.metadata import CARD_NAME, read_front_matter
from buzzasr.corpus.readers.record_reader import read_record_files
from buzzasr.corpus.readers.records import RecordFile
from buzzasr.errors import BuzzError
from buzzasr.text.languages import find_known_language
from buzzasr.text.normalization import fold_name
from buzzasr.utils.io import list_visible_files, prefix_errors
from buzzasr.utils.logging import log

type SplitFiles = dict[str | None, list[str]]
"""From the card's name of a split to its files. None holds those of a configuration without `data_files`."""

_SUFFIXES = (".parquet", *manifest.SUFFIXES, *tables.SUFFIXES)
_AUDIO_FOLDER_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# Metadata that `datasets` itself ignores.
_IGNORED_NAMES = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", manifest.INFO_FILE)


def read_corpus(source: CorpusSource, config_name: str | None = None) -> ParsedCorpus | None:
    card_path = source.path / CARD_NAME
    if not (configs := read_front_matter(card_path).get("configs")):
        if config_name:
            raise BuzzError(f"{card_path} lists no configurations. Give the directory without :{config_name}.")
        return None
    table_paths = source.list_documents(*_SUFFIXES)
    metadata_paths = [path for path in table_paths if path.name in _AUDIO_FOLDER_TABLES]
    # The patterns of an audiofolder match its audio files, and need not match the tables that describe them.
    audio_paths = map(Path, filter(is_media, list_visible_files(source.path))) if metadata_paths else ()
    names = [path.relative_to(source.path).as_posix() for path in (*table_paths, *audio_paths)]
    with prefix_errors(str(card_path)):
        files = _match_configs(configs, names)
    if not any(paths for split_files in files.values() for paths in split_files.values()):
        log.warning("%s lists no table that is in the directory, so its configurations are not used.", card_path)
        return None
    config_name = _select_config(source, str(source.path), files, config_name, _find_default(configs))
    split_files = files[config_name]
    if None not in split_files and all(any(map(is_media, names)) for names in split_files.values()):
        return _read_audio_folder(source, split_files, metadata_paths)
    split_tables = {split: [name for name in names if not is_media(name)] for split, names in split_files.items()}
    return _read_config(source, config_name, split_tables, lambda name: source.path / name)


def _read_audio_folder(source: CorpusSource, split_files: SplitFiles, metadata_paths: list[Path]) -> ParsedCorpus:
    """Give each row the split of its audio file, and omit the rows of other splits and configurations."""
    splits = _assign_splits(source, {split: list(filter(is_media, names)) for split, names in split_files.items()})
    audio_splits = {os.path.abspath(source.path / name): split for name, split in splits.items()}
    audio_directories = set(map(os.path.dirname, audio_splits))
    directories = {parent for directory in audio_directories for parent in (Path(directory), *Path(directory).parents)}
    paths = [path for path in metadata_paths if Path(os.path.abspath(path.parent)) in directories]
    parsed = read_record_files(source, {file: None for path in paths for file in _open_files(source, path)})
    rows = [(utterance, split) for split, utterances in parsed.splits.items() for utterance in utterances]
    new_paths = relocate_files([utterance.audio for utterance, _ in rows], [source.path])
    parsed.splits = {split: [] for split in parsed.splits}
    for utterance, row_split in rows:
        audio = new_paths.get(utterance.audio, utterance.audio)
        # A row whose audio is missing stays, to be reported.
        split = audio_splits.get(os.path.abspath(audio)) if audio.is_file() else row_split
        if split:
            parsed.splits[split].append(utterance)
    return parsed


def read_from_hub(source: CorpusSource, dataset: HubDataset, config_name: str | None) -> ParsedCorpus:
    source = replace(source, path=dataset.directory)
    configs = dataset.configs
    if configs is None and CARD_NAME in dataset.file_sizes:
        configs = read_front_matter(dataset.download_file(CARD_NAME)).get("configs")
    names = sorted(name for name in dataset.file_sizes if name.lower().endswith(".parquet"))
    if not names:
        raise BuzzError(f"{dataset.repo_id} on the hub has no parquet files. Download it, and name its directory.")
    with prefix_errors(f"The card of {dataset.repo_id}"):
        files = _match_configs(configs, names) if configs else _group_by_directory(names)
    config_name = _select_config(source, dataset.repo_id, files, config_name, _find_default(configs or []))
    parsed = _read_config(source, config_name, files[config_name], dataset.download_file)
    parsed.licences = {source.name: dataset.licence}
    parsed.fetch_audio = partial(_fetch_audio, dataset, parsed.fetch_audio)
    parsed.search_directories = [dataset.directory]
    return parsed


def _group_by_directory(names: list[str]) -> dict[str, SplitFiles]:
    files: dict[str, SplitFiles] = {}
    for name in names:
        files.setdefault(parquet.get_config_directory(Path(name)).name, {None: []})[None].append(name)
    return files


def _match_configs(configs: Sequence[DatasetConfig], names: list[str]) -> dict[str, SplitFiles]:
    names = [name for name in names if posixpath.basename(name) not in _IGNORED_NAMES]
    try:
        return {_get_config_name(config): _match_splits(config, names) for config in configs}
    except (AttributeError, KeyError, TypeError) as error:
        raise BuzzError(
            "`configs` is not a list of `config_name` and `data_files`, each with `split` and `path`. Correct it."
        ) from error


def _get_config_name(config: DatasetConfig) -> str:
    name = config.get("config_name", "default")
    # YAML reads Norwegian's code as a boolean.
    return "no" if name is False else str(name)


def _match_splits(config: DatasetConfig, names: list[str]) -> SplitFiles:
    data_files = config.get("data_files")
    patterns: dict[str | None, Any]
    if not data_files:
        patterns = {None: "**"}
    elif isinstance(data_files, dict):
        patterns = {str(split): path for split, path in data_files.items()}
    elif isinstance(data_files, list) and isinstance(data_files[0], dict):
        patterns = {str(entry["split"]): entry["path"] for entry in data_files}
    else:
        patterns = {"train": data_files}
    directory = config.get("data_dir") or ""
    return {
        split: _match_patterns(directory, [path] if isinstance(path, str) else path, names)
        for split, path in patterns.items()
    }


def _match_patterns(directory: str, patterns: Iterable[str], names: list[str]) -> list[str]:
    full_patterns = [posixpath.normpath(posixpath.join(directory, pattern)) for pattern in patterns]
    expressions = [re.compile(glob.translate(pattern, recursive=True, seps="/")) for pattern in full_patterns]
    return list(dict.fromkeys(name for expression in expressions for name in filter(expression.match, names)))


def _find_default(configs: Sequence[DatasetConfig]) -> str | None:
    defaults = (config for config in configs if config.get("default") or _get_config_name(config) == "default")
    return next(map(_get_config_name, defaults), None)


def _parse_language_name(name: str) -> str | None:
    # "all" is also the ISO code of Allar.
    if name == "all":
        return None
    language = find_known_language(name)
    return language.code if language else parse_locale(name)


def _select_config(
    source: CorpusSource, dataset_name: str, names: Collection[str], requested: str | None, default: str | None
) -> str:
    if requested:
        candidates = [name for name in names if name == requested]
    elif len(names) == 1:
        candidates = list(names)
    else:
        codes = {name: code for name in names if (code := _parse_language_name(name))}
        candidates = [name for name, code in codes.items() if code == source.language]
        # The default of a multilingual data set is one other language, or all of them.
        if not candidates and default and len(codes) < 2 and default not in codes:
            candidates = [default]
    if len(candidates) != 1:
        remedy = f"Name one, as {dataset_name}:NAME."
        raise BuzzError(f"{dataset_name} has the configurations {format_list(names)}. {remedy}")
    return candidates[0]


def _select_splits(source: CorpusSource, split_names: list[str]) -> dict[str, str]:
    """Map the card's split names to train, dev and test."""
    splits = {name: split for name in split_names if (split := parse_split_name(name))}
    other_names = [name for name in split_names if name not in splits]
    if not splits:
        # Some data sets have a split for each language.
        is_single = len(other_names) == 1
        candidates = [name for name in other_names if is_single or _parse_language_name(name) == source.language]
        if len(candidates) != 1:
            raise BuzzError(
                f"The card of {source.name} has the splits {format_list(other_names)}, and none is train, dev or test. "
                "Give the files to use."
            )
        splits[candidates[0]] = "train"
    if unused_names := [name for name in other_names if name not in splits]:
        log.warning("The card's splits %s are not train, dev or test, so they are not read.", format_list(unused_names))
    return splits


def _assign_splits(source: CorpusSource, split_files: SplitFiles) -> dict[str, str | None]:
    """Return the split of each file to read."""
    if None in split_files:
        paths = parquet.assign_splits(source, [source.path / name for name in split_files[None]])
        return {path.relative_to(source.path).as_posix(): split for path, split in paths.items()}
    splits: dict[str, str | None] = {}
    for split_name, split in _select_splits(source, [name for name in split_files if name]).items():
        if not split_files[split_name]:
            log.warning("The card's split %s matches no table.", split_name)
        for name in split_files[split_name]:
            if splits.setdefault(name, split) != split:
                raise BuzzError(f"The card of {source.name} puts {name} in {splits[name]} and in {split}.")
    return splits


def _read_config(
    source: CorpusSource, config_name: str, split_files: SplitFiles, get_path: Callable[[str], Path]
) -> ParsedCorpus:
    splits = _assign_splits(source, split_files)
    files = {file: split for name, split in splits.items() for file in _open_files(source, get_path(name))}
    if not files:
        raise BuzzError(f"The configuration {config_name} of {source.name} has no table here. Download its files.")
    parsed = read_record_files(source, files)
    parsed.locale = parsed.locale or (parse_locale(config_name) if "_" in config_name else None)
    return parsed


def _open_files(source: CorpusSource, path: Path) -> list[RecordFile]:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return [parquet.open_file(source, path)]
    if name.endswith(manifest.SUFFIXES):
        return [manifest.open_file(source, path)]
    if not (files := spreadsheet.open_files(source, path)):
        raise BuzzError(f"{path} has no columns of audio and text. Give --audio-column and --text-column.")
    return files


def _fetch_audio(dataset: HubDataset, unpack: Callable[[set[Path]], None] | None, paths: set[Path]) -> None:
    """Unpack embedded audio, and download the files that rows only name. Relocation matches those to their rows."""
    if unpack:
        unpack(paths)
    file_names = {fold_name(path.name) for path in paths if not path.is_file()}
    for name in dataset.file_sizes if file_names else ():
        if fold_name(posixpath.basename(name)) in file_names:
            dataset.download_file(name)
