"""Write a corpus in the native form."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

from buzzasr.corpus.paths import shorten_paths
from buzzasr.corpus.readers.manifest import INFO_FILE, ManifestRow, create_manifest_row
from buzzasr.corpus.types import Problem, Utterance
from buzzasr.storage.schemas import CORPUS_FORMAT, CorpusInfo
from buzzasr.utils.io import write_json, write_json_lines

LEFT_OUT_FILE = "left-out.jsonl"


class SplitSize(TypedDict):
    utterances: int
    hours: float


@dataclass(frozen=True)
class WrittenCorpus:
    """The result of `data prepare`."""

    path: str
    splits: dict[str, SplitSize]
    left_out: dict[str, int]
    """The number of rejected rows by problem kind."""


def write_corpus(
    staging_directory: Path,
    out: Path,
    splits: Mapping[str, Sequence[Utterance]],
    licences: Mapping[str, str | None],
    problems: Sequence[Problem],
    source_splits: Iterable[Sequence[Utterance]] | None = None,
) -> WrittenCorpus:
    """Write the manifests, the `licences` and the rejected rows to `staging_directory`, which will be renamed `out`.

    Audio inside it gets relative paths. `problems` refer to `source_splits`, by default `splits`.
    """
    for split, utterances in splits.items():
        rows = [_create_row(utterance, staging_directory) for utterance in utterances]
        write_json_lines(staging_directory / f"{split}.jsonl", rows)
    left_out = shorten_paths([problem for problem in problems if problem.left_out], source_splits or splits.values())
    write_json_lines(staging_directory / LEFT_OUT_FILE, map(asdict, left_out))
    write_json(staging_directory / INFO_FILE, CorpusInfo(format=CORPUS_FORMAT, licences=dict(licences)))
    sizes = {
        split: SplitSize(utterances=len(utterances), hours=sum(row.duration or 0 for row in utterances) / 3600)
        for split, utterances in splits.items()
    }
    return WrittenCorpus(str(out), sizes, dict(Counter(problem.kind for problem in left_out)))


def _create_row(utterance: Utterance, directory: Path) -> ManifestRow:
    row = create_manifest_row(utterance)
    row["source"] = utterance.source
    if utterance.audio.is_relative_to(directory):
        row["audio_filepath"] = utterance.audio.relative_to(directory).as_posix()
    return row
