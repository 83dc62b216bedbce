"""The `data prepare` command: convert corpora to one validated, self-contained corpus in the native form."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from buzzasr.audio import SAMPLE_RATE, write_flac
from buzzasr.corpus.leakage import DUPLICATE, SHARED_AUDIO, SHARED_SENTENCE
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.readers.manifest import INFO_FILE
from buzzasr.corpus.splitting import create_held_out_split
from buzzasr.corpus.types import SPLITS, Problem, Utterance
from buzzasr.corpus.validation import CorpusValidator, RowCounts, report_problems
from buzzasr.corpus.writing import WrittenCorpus, write_corpus
from buzzasr.errors import BuzzError
from buzzasr.text.languages import resolve_language
from buzzasr.utils.io import StrPath, to_paths
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import check_output_directory, stage_directory

_CLIPS_PER_DIRECTORY = 10_000
_CLIP_PATTERN = f"audio/{'[0-9]' * 3}/{'[0-9]' * 7}.flac"


def prepare(
    corpus: StrPath | Iterable[StrPath],
    *,
    language: str,
    out: StrPath,
    model: StrPath | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **options: Unpack[ReadOptions],
) -> WrittenCorpus:
    """Write the usable rows of `corpus` to the new directory `out`, in splits that share no audio and no sentence.

    The audio is copied as FLAC. A missing dev or test split is held out from train. If `model` is given, it splits
    the rows over 30 s on `device`; otherwise they stay whole. `overwrite` replaces an earlier output in `out`.
    Returns the size of each split, and the number of rejected rows by kind.
    """
    written, _ = prepare_corpus(corpus, language, out, options, model=model, device=device, overwrite=overwrite)
    return written


def prepare_corpus(
    corpora: StrPath | Iterable[StrPath],
    language: str,
    out: StrPath,
    options: ReadOptions,
    *,
    model: StrPath | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> tuple[WrittenCorpus, RowCounts]:
    """Run `prepare`, and also return the row counts of all splits, for `check_rejected_rows`."""
    corpus_paths = to_paths(corpora)
    out = Path(out)
    with stage_directory(out, INFO_FILE, overwrite, corpus_paths, _CLIP_PATTERN) as staging_directory:
        corpus = load_corpus(corpus_paths, resolve_language(language).code, options)
        audio_paths = (utterance.audio for split in corpus.splits.values() for utterance in split)
        check_output_directory(out, INFO_FILE, overwrite, audio_paths)
        splitter = None
        if model:
            from buzzasr.data.segmentation import load_clip_splitter

            splitter = load_clip_splitter(model, device)
        validator = CorpusValidator(corpus, splitter, rejected_kinds=(DUPLICATE, SHARED_AUDIO, SHARED_SENTENCE))
        splits = _write_clips(validator, staging_directory / "audio")
        problems = validator.problems + _add_missing_splits(splits)
        report_problems(problems)
        if not any(splits.values()):
            raise BuzzError("No row is usable, so nothing was written. Correct the problems above.")
        written = write_corpus(staging_directory, out, splits, corpus.licences, problems, corpus.splits.values())
    return written, validator.count_rows(SPLITS)


def _write_clips(validator: CorpusValidator, audio_directory: Path) -> dict[str, list[Utterance]]:
    """Write each usable clip to its own file, and return the utterances that refer to those files."""
    splits: dict[str, list[Utterance]] = {split: [] for split in SPLITS}
    clips = ((split, clip) for split in SPLITS for clip in validator.iterate_clips(split))
    for index, (split, (utterance, samples)) in enumerate(clips):
        path = audio_directory / f"{index // _CLIPS_PER_DIRECTORY:03}" / f"{index:07}.flac"
        write_flac(path, samples)
        duration = round(len(samples) / SAMPLE_RATE, 3)
        splits[split].append(replace(utterance, audio=path, offset=None, duration=duration, channel=None))
    return splits


def _add_missing_splits(splits: dict[str, list[Utterance]]) -> list[Problem]:
    """Hold out each empty split from train, in place. Delete the clips that this drops, and return their problems."""
    problems = []
    for name in ("test", "dev"):
        if not splits[name] and len(splits["train"]) > 1:
            partition = create_held_out_split(splits["train"], name)
            splits["train"] = partition.train
            splits[name] = partition.held_out
            problems += partition.problems
            log.info("%s", partition.description)
            for utterance in partition.dropped:
                utterance.audio.unlink()
    return problems
