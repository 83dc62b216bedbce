"""Detect the format of a corpus from its name and content, and run its reader."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from buzzasr.audio import is_media
from buzzasr.corpus.download import HubDataset, extract_archive, get_extraction_directory, is_archive
from buzzasr.corpus.marks import remove_marks
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.readers import (
    annotated,
    common_voice,
    dataset_card,
    fleurs,
    iwslt,
    kaldi,
    librispeech,
    manifest,
    parquet,
    sidecar,
    spontaneous_speech,
    spreadsheet,
)
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, Reader, format_list
from buzzasr.corpus.readers.metadata import find_licence
from buzzasr.corpus.readers.records import read_json_records
from buzzasr.errors import BuzzError
from buzzasr.utils.io import StrPath, list_visible_files, read_lines

# The first reader that recognises a corpus is used.
_READERS: tuple[Reader, ...] = (
    manifest.read_corpus,
    common_voice.read_corpus,
    spontaneous_speech.read_corpus,
    fleurs.read_corpus,
    kaldi.read_corpus,
    parquet.read_corpus,
    spreadsheet.read_corpus,
    iwslt.read_corpus,
    librispeech.read_corpus,
    annotated.read_corpus,
    spreadsheet.read_timed_tables,
    sidecar.read_corpus,
)
_HUB_NAME = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(?::(?P<config_name>[\w.-]+))?")
_EXAMPLE_MANIFEST = """\
{"audio_filepath": "clips/1.wav", "text": "the first sentence"}
{"audio_filepath": "clips/2.wav", "text": "the second sentence", "speaker": "s1"}
{"audio_filepath": "story.wav", "offset": 12.5, "duration": 4.2, "text": "a part of a long recording"}"""
_MAX_LISTED_SUFFIXES = 8


def read_corpus(location: StrPath, language: str, options: ReadOptions, used_names: Collection[str]) -> ParsedCorpus:
    """Read `location`: a path, DIRECTORY:CONFIG, fleurs or OWNER/NAME[:CONFIG].

    Its source name gets a numeric suffix if it is in `used_names`.
    """
    path = Path(location)
    location = os.fspath(location)
    directory_name, _, config_name = location.rpartition(":")
    has_config = not path.exists() and len(directory_name) > 1 and os.path.isdir(directory_name)
    if has_config:
        path = Path(directory_name)
    name = path.resolve().name if path.is_dir() or not path.exists() else path.name.split(".")[0]
    if name in used_names:
        name = f"{name}-{len(used_names) + 1}"
    source = CorpusSource(path, language, name, options)
    if has_config:
        parsed = _run_readers(source, config_name)
    elif path.exists():
        parsed = _read_archive(source) if is_archive(path) else _run_readers(source)
    elif location.lower() in ("fleurs", fleurs.REPO_ID):
        parsed = fleurs.read_from_hub(source)
    elif (match := _HUB_NAME.fullmatch(location)) and not os.path.exists(path.parts[0]):
        parsed = dataset_card.read_from_hub(source, HubDataset(match["repo_id"]), match["config_name"])
    else:
        raise BuzzError(
            f"{location} is not a directory or a file. Check the path, or give fleurs or a hub data set's OWNER/NAME."
        )
    parsed.exclude_unchecked_rows()
    parsed.splits = remove_marks(parsed.splits, options)
    parsed.licences = parsed.licences or {source.name: None}
    return parsed


def _run_readers(source: CorpusSource, config_name: str | None = None) -> ParsedCorpus:
    readers: list[Reader] = [partial(dataset_card.read_corpus, config_name=config_name), *_READERS]
    if "tier" in source.options:
        readers.insert(0, annotated.read_corpus)
    for reader in readers:
        if parsed := reader(source):
            parsed = _prefer_corrected_format(source, reader, parsed)
            parsed.search_directories = parsed.search_directories or [source.root]
            if not parsed.licences:
                parsed.licences = {source.name: find_licence(_unwrap_directory(source.root), source.root)}
            return parsed
    raise BuzzError(_describe_unknown_layout(source))


def _prefer_corrected_format(source: CorpusSource, reader: Reader, parsed: ParsedCorpus) -> ParsedCorpus:
    """If `parsed` is all machine text, return any other format of the same transcripts that has corrections."""
    rows = [row for utterances in parsed.splits.values() for row in utterances]
    if not source.path.is_dir() or not rows or not all(row.is_unchecked for row in rows):
        return parsed
    for other_reader in (spreadsheet.read_corpus, annotated.read_corpus):
        if other_reader is not reader and (other := other_reader(source)):
            other_rows = (row for utterances in other.splits.values() for row in utterances)
            if any(row.text and not row.is_unchecked for row in other_rows):
                return other
    return parsed


def _read_archive(source: CorpusSource) -> ParsedCorpus:
    """Extract a Common Voice archive's clips on demand, and any other archive in full."""
    archive = source.path
    directory = get_extraction_directory(archive)

    def extract_once(stage: str, extracts_media: bool) -> None:
        marker_path = directory / f".{stage}"
        if not marker_path.exists():
            extract_archive(archive, directory, lambda path: path if is_media(path) == extracts_media else None)
            marker_path.touch()

    def fetch_audio(paths: set[Path]) -> None:
        # Old releases list their clips without a suffix.
        extract_archive(archive, directory, lambda path: path if {path, path.with_suffix("")} & paths else None)

    extract_once("documents", extracts_media=False)
    if parsed := common_voice.read_corpus(replace(source, path=directory)):
        return replace(parsed, fetch_audio=fetch_audio, search_directories=[directory])
    extract_once("media", extracts_media=True)
    return _run_readers(replace(source, path=_unwrap_directory(directory)))


def _unwrap_directory(directory: Path) -> Path:
    """Descend through directories whose only entry is another directory, as extraction leaves them."""
    while True:
        children = [path for path in directory.iterdir() if not path.name.startswith(".")]
        if len(children) != 1 or not children[0].is_dir() or children[0].is_symlink():
            return directory
        directory = children[0]


def _describe_unknown_layout(source: CorpusSource) -> str:
    sentences = [
        f"{source.path} is not in a supported corpus format.",
        _describe_files(source),
        _describe_table(source),
        _describe_manifest(source),
        "Any corpus can be described by a file named train.jsonl, with a line for each utterance:",
    ]
    return f"{' '.join(filter(None, sentences))}\n{_EXAMPLE_MANIFEST}"


def _describe_files(source: CorpusSource) -> str:
    if not source.path.is_dir():
        return ""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for path in list_visible_files(source.path):
        suffix = os.path.splitext(path)[1].lower() or "without a suffix"
        counts[suffix] += 1
        examples.setdefault(suffix, path)
    descriptions = [
        f"{count:,} {suffix} ({os.path.relpath(examples[suffix], source.path)})"
        for suffix, count in counts.most_common(_MAX_LISTED_SUFFIXES)
    ]
    return f"Its files: {format_list(descriptions) or 'none'}."


def _describe_table(source: CorpusSource) -> str:
    if not (path := next(iter(spreadsheet.list_tables(source)), None)):
        return ""
    lines = [] if path.suffix.lower() == ".xlsx" else [line for _, line in islice(read_lines(path), 5) if line]
    start = f" It starts with {lines[0][:200]!r}." if lines else ""
    return (
        f"{path} has no row that names a column of audio files and one of transcripts.{start} Name them file and "
        "text, or give --audio-column and --text-column: by name or, with no header, by number."
    )


def _describe_manifest(source: CorpusSource) -> str:
    for path in source.list_documents(*manifest.SUFFIXES)[:1]:
        try:
            for _, record in read_json_records(path):
                return f"{path} has the fields {format_list(record)}. Give --audio-column and --text-column."
        except BuzzError as error:
            return str(error)
    return ""
