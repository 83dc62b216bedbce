"""LibriSpeech: SUBSET/SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt, with a line for each audio file beside it."""

from functools import partial
from pathlib import Path

from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, get_subset_split, select_split_files
from buzzasr.corpus.readers.metadata import find_licence
from buzzasr.corpus.readers.record_reader import read_record_files
from buzzasr.corpus.readers.records import RecordFile, Records
from buzzasr.utils.io import read_lines


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    if not (paths := source.list_documents(".trans.txt")):
        return None
    splits = select_split_files({path: (_get_split(source, path), path) for path in paths})
    # The books were read aloud, so XXX is a chapter's number.
    files = {RecordFile(path, partial(_read_records, path), {}, is_marked=False): splits[path] for path in splits}
    parsed = read_record_files(source, files)
    # The licence is beside the subsets.
    licences = map(find_licence, (source.root, *paths[0].absolute().parents[3:4]))
    parsed.licences = {source.name: next(filter(None, licences), None)}
    return parsed


def _get_split(source: CorpusSource, path: Path) -> str | None:
    """Return the split of the subset directory of `path`, which may be `source.path` or above it."""
    nearest_directories = path.absolute().parents[:3]
    subset_splits = (get_subset_split(directory.name) for directory in nearest_directories)
    return next(filter(None, subset_splits), None) or source.get_directory_split(path)


def _read_records(path: Path) -> Records:
    for number, line in read_lines(path):
        if fields := line.split(maxsplit=1):
            name = fields[0]
            # Without a suffix, relocation finds a copy in another audio format.
            audio = f"{name}.flac" if (path.parent / f"{name}.flac").is_file() else name
            speaker = name.partition("-")[0] if "-" in name else None
            yield f"{path}, line {number}", {"audio": audio, "text": "".join(fields[1:]), "speaker": speaker}
