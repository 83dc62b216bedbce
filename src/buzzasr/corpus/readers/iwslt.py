"""IWSLT and MuST-C: SPLIT/txt/SPLIT.yaml lists the segments of SPLIT/wav, and SPLIT.LANGUAGE has a line for each.

The low-resource tracks for Irish and for languages of India list the segments in SPLIT/stamped.tsv instead.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, zip_longest
from pathlib import Path

import yaml

from buzzasr.corpus.readers.base import (
    CorpusSource,
    ParsedCorpus,
    format_list,
    join_path,
    parse_locale,
    parse_split_name,
    select_split_files,
)
from buzzasr.corpus.readers.record_reader import read_record_files
from buzzasr.corpus.readers.records import RecordFile, Records
from buzzasr.errors import BuzzError
from buzzasr.utils.io import read_lines
from buzzasr.utils.logging import log

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STAMPED_NAME = "stamped.tsv"
_STAMPED_COLUMNS = ("wav", "offset", "duration")
_LANGUAGE_PAIR = re.compile(r"([a-z]{2,3})[-_]([a-z]{2,3})(?:[-_].*)?")


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    paths = [path for path in source.list_documents(".yaml", ".yml") if _lists_segments(path)]
    paths = paths or [path for path in source.documents if path.name == _STAMPED_NAME]
    if not paths:
        return None
    corpus_directories = {_get_corpus_directory(path) for path in paths}
    if len(corpus_directories) > 1:
        raise BuzzError(f"{source.path} holds several corpora ({format_list(sorted(corpus_directories))}). Name one.")
    transcripts = {path: transcript for path in paths if (transcript := _find_transcript(source, path))}
    if not transcripts:
        suffixes = sorted({suffix for path in paths for suffix in _list_texts(path)})
        raise BuzzError(
            f"{source.path} has no transcripts in {source.language}. "
            f"Its texts end in: {format_list(suffixes) or 'none'}. "
            "If one of them is the language that is spoken, give it as --text-column."
        )
    for path in paths:
        if path not in transcripts:
            log.warning("%s has no transcripts in %s, so it is not read.", path, source.language)
    splits = {path: _get_split(source, path) for path in transcripts}
    # Several test sets are joined. A second training set, such as train_full, usually contains the first.
    candidates = {path: (split, source.root if split == "train" else path) for path, split in splits.items()}
    splits = select_split_files(candidates)
    files = {RecordFile(path, partial(_read_records, path, transcripts[path]), {}): splits[path] for path in splits}
    parsed = read_record_files(source, files)
    parsed.search_directories = [source.root, *{_get_audio_directory(path) for path in paths}]
    return parsed


def _lists_segments(path: Path) -> bool:
    with suppress(BuzzError):
        start = "\n".join(line for _, line in islice(read_lines(path), 20))
        return bool(re.search(r"(?m)^- ", start) and re.search(r"\bwav:", start) and re.search(r"\bduration:", start))
    return False


def _get_corpus_directory(path: Path) -> Path:
    return path.absolute().parent.parent.parent if path.parent.name == "txt" else path.absolute().parent.parent


def _get_audio_directory(path: Path) -> Path:
    parent = path.absolute().parent
    return (parent.parent if parent.name == "txt" else parent) / "wav"


def _get_split(source: CorpusSource, path: Path) -> str | None:
    name = path.absolute().parent.name if path.name == _STAMPED_NAME else path.stem
    # MuST-C's tst-COMMON and tst-HE.
    return "test" if name.lower().startswith("tst") else parse_split_name(name) or source.get_directory_split(path)


def _list_texts(path: Path) -> dict[str, Path]:
    """Return the text files of the segment list `path`, by what follows its stem."""
    if path.name == _STAMPED_NAME:
        return {other.name.partition(".")[2]: other for other in sorted(path.parent.glob("txt/[!.]*.*"))}
    prefix = f"{path.stem}."
    siblings = sorted(other for other in path.parent.iterdir() if other.name.startswith(prefix) and other != path)
    return {other.name.removeprefix(prefix): other for other in siblings}


def _find_transcript(source: CorpusSource, path: Path) -> Path | None:
    texts = _list_texts(path)
    if (requested := source.options.get("text_column", "").removeprefix(".")) in texts:
        return texts[requested]
    suffix = next((suffix for suffix in texts if parse_locale(suffix.lower()) == source.language), None)
    for directory in path.absolute().parents[1:4]:
        pair = _LANGUAGE_PAIR.fullmatch(directory.name)
        if pair and suffix == pair[2] and pair[1] != pair[2] and parse_locale(pair[1]):
            raise BuzzError(
                f"{texts[pair[2]]} is a translation: the speech in {directory.name} is {pair[1]}. "
                f"Give --language {pair[1]}."
            )
    return texts[suffix] if suffix else None


def _read_records(path: Path, transcript_path: Path) -> Records:
    @cache
    def locate_audio(name: str) -> Path:
        audio = join_path(_get_audio_directory(path), name)
        # Multilingual TEDx lists .wav files and ships .flac files. Relocation finds the suffix.
        return audio if audio.is_file() or audio.suffix != ".wav" else audio.with_suffix("")

    segments = _parse_stamped_table(path) if path.name == _STAMPED_NAME else _parse_segments(path)
    for segment, numbered_line in zip_longest(segments, read_lines(transcript_path)):
        if segment is None and not numbered_line[1].strip():
            continue
        if segment is None or numbered_line is None:
            comparison = "more" if segment is None else "fewer"
            raise BuzzError(
                f"{transcript_path} has {comparison} lines than {path} has segments. Give one line for each segment."
            )
        number, text = numbered_line
        times = {name: segment.get(name) for name in ("offset", "duration")}
        record = {"audio": locate_audio(segment.get("wav", "")), "text": text, "speaker": segment.get("speaker_id")}
        yield f"{transcript_path}, line {number}", record | times


def _parse_stamped_table(path: Path) -> Iterator[dict[str, str]]:
    for number, line in read_lines(path):
        if not line.strip():
            continue
        cells = line.strip().split("\t")
        if len(cells) != len(_STAMPED_COLUMNS):
            raise BuzzError(f"{path}, line {number}: give an audio file, an offset and a duration, separated by tabs.")
        segment = dict(zip(_STAMPED_COLUMNS, cells, strict=True))
        yield segment | {"wav": segment["wav"].rpartition("wav/")[2]}


def _parse_segments(path: Path) -> Iterator[dict[str, str]]:
    """Stream the parser's events: a document tree of MuST-C's 230,000 segments would take over 1 GB."""
    scalars: list[str] = []
    try:
        for event in yaml.parse("\n".join(line for _, line in read_lines(path)), _YAML_LOADER):
            if isinstance(event, yaml.ScalarEvent):
                scalars.append(event.value)
            elif isinstance(event, yaml.MappingEndEvent):
                yield dict(zip(scalars[::2], scalars[1::2], strict=True))
                scalars = []
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise BuzzError(f"{path} is not a YAML list of segments ({cause}). Restore the file.") from error
