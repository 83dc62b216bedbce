"""Read corpora, combine their splits, apply the caps and locate the audio files."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from buzzasr.corpus.options import ReadOptions, validate_options
from buzzasr.corpus.paths import relocate_files
from buzzasr.corpus.readers.base import ParsedCorpus
from buzzasr.corpus.readers.detection import read_corpus
from buzzasr.corpus.readers.times import check_time_units, remove_source_times
from buzzasr.corpus.splitting import PAPER_CAPS, sample_hours, sample_indices
from buzzasr.corpus.types import SPLITS, UNCHECKED_TEXT, Corpus, Utterance
from buzzasr.errors import BuzzError
from buzzasr.utils.io import StrPath, to_list
from buzzasr.utils.logging import log


def load_corpus(
    corpora: StrPath | Iterable[StrPath],
    language: str,
    options: ReadOptions | None = None,
    audio_splits: Sequence[str] = SPLITS,
) -> Corpus:
    """Return the combined splits of `corpora`, each a path or a hub name. No audio is decoded.

    `language` is the code for rows that state none. Audio is downloaded or extracted only for `audio_splits`.
    """
    options = options or {}
    validate_options(options)
    parsed_corpora: list[ParsedCorpus] = []
    licences: dict[str, str | None] = {}
    for location in {os.path.realpath(location): location for location in to_list(corpora)}.values():
        parsed_corpora.append(read_corpus(location, language, options, used_names=licences.keys()))
        licences |= parsed_corpora[-1].licences
    if not parsed_corpora:
        raise BuzzError("No corpus was given. Name a directory or file of speech with transcripts, or fleurs.")
    _apply_locales(parsed_corpora, language)
    over_caps = _apply_caps(parsed_corpora, options)
    for parsed in parsed_corpora:
        _locate_audio(parsed, audio_splits)
        if parsed.may_have_source_times:
            for split in audio_splits if parsed.fetch_audio else SPLITS:
                check_time_units(parsed.splits[split])
                parsed.splits[split] = remove_source_times(parsed.splits[split])
    excluded = [problem for parsed in parsed_corpora for problem in parsed.excluded]
    for kind, count in Counter(problem.kind for problem in excluded).items():
        if kind == UNCHECKED_TEXT:
            log.info("Segments of machine text that nobody has edited or confirmed, so not transcripts: %d.", count)
        else:
            log.info("Rows that the corpus itself excludes (%s): %d.", kind, count)
    splits = {split: _join_split(parsed_corpora, split) for split in SPLITS}
    unlabeled = [utterance for parsed in parsed_corpora for utterance in parsed.unlabeled]
    return Corpus(splits, licences, over_caps, excluded, unlabeled)


def is_local(corpora: StrPath | Iterable[StrPath]) -> bool:
    """Return whether each of `corpora` is an existing path, and so needs no download."""
    return all(Path(location).exists() for location in to_list(corpora))


def _join_split(parsed_corpora: list[ParsedCorpus], split: str) -> list[Utterance]:
    return [utterance for parsed in parsed_corpora for utterance in parsed.splits[split]]


def _apply_caps(parsed_corpora: list[ParsedCorpus], options: ReadOptions) -> dict[str, int]:
    """Subsample the splits in place, and return the number of rows removed from each."""
    caps = PAPER_CAPS | options if any(parsed.is_common_voice for parsed in parsed_corpora) else options
    removed_counts = sum((parsed.over_caps for parsed in parsed_corpora), Counter[str]())
    for split in SPLITS:
        utterances = _join_split(parsed_corpora, split)
        kept_ids = set(map(id, _sample_split(utterances, split, caps)))
        removed_counts[split] += len(utterances) - len(kept_ids)
        for parsed in parsed_corpora:
            parsed.splits[split] = [utterance for utterance in parsed.splits[split] if id(utterance) in kept_ids]
    over_caps = {split: count for split, count in removed_counts.items() if count}
    if over_caps:
        counts = ", ".join(f"{count:,} of {split}" for split, count in over_caps.items())
        log.info("Over the caps, so not used: %s. See --max-hours, --max-common-voice-hours and --max-test.", counts)
    return over_caps


def _sample_split(utterances: list[Utterance], split: str, caps: ReadOptions) -> list[Utterance]:
    seed = caps.get("data_seed", 0)
    if split == "train":
        return sample_hours(utterances, caps.get("max_hours", math.inf), seed)
    return [utterances[index] for index in sample_indices([1] * len(utterances), caps.get("max_test", math.inf), seed)]


def _apply_locales(parsed_corpora: list[ParsedCorpus], language: str) -> None:
    """Replace `language` by each corpus's locale only if the locales differ, because a locale is less specific."""
    locales = {parsed.locale or language for parsed in parsed_corpora}
    if len(locales) == 1 and language not in locales:
        log.warning("The corpus is marked as %s. It is read as %s, as requested.", locales.pop(), language)
        return
    for parsed in parsed_corpora:
        if parsed.locale and parsed.locale != language:
            parsed.set_language(parsed.locale)


def _locate_audio(parsed: ParsedCorpus, audio_splits: Sequence[str]) -> None:
    """Fetch the missing audio of `audio_splits`, and correct the paths of files that were moved."""
    # In a local corpus, relocation needs the paths of all splits, so that it assigns no file twice.
    splits = audio_splits if parsed.fetch_audio else SPLITS
    paths = {utterance.audio for split in splits for utterance in parsed.splits[split]}
    paths |= {utterance.audio for utterance in parsed.unlabeled if "train" in splits}
    if parsed.fetch_audio and (missing_paths := {path for path in paths if not os.path.isfile(path)}):
        parsed.fetch_audio(missing_paths)
    if not (new_paths := relocate_files(paths, parsed.search_directories)):
        return
    example = min(new_paths)
    log.info("Found %d audio files under other paths, such as %s for %s.", len(new_paths), new_paths[example], example)
    for rows in [*parsed.splits.values(), parsed.unlabeled]:
        rows[:] = [replace(row, audio=new_paths[row.audio]) if row.audio in new_paths else row for row in rows]
