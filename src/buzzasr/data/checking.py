"""Measure a corpus and find its problems, for `data check`. Its page is in `reports.check_report`."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from statistics import median
from typing import Unpack

from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.options import MAX_LOST_PERCENT, ReadOptions
from buzzasr.corpus.spelling import SpellingComparison
from buzzasr.corpus.text import adapt_text, resolve_text_sources
from buzzasr.corpus.types import SPLITS, Corpus, Problem, Utterance
from buzzasr.corpus.validation import CorpusValidator, MeasuredUtterance
from buzzasr.data.statistics import (
    CharacterUsage,
    RateOutlier,
    RowAudio,
    compare_durations,
    count_durations,
    find_look_alikes,
    find_rare_characters,
    find_rate_outliers,
)
from buzzasr.text.languages import Language, resolve_language
from buzzasr.text.scripts import find_main_scripts
from buzzasr.utils.io import StrPath, to_list
from buzzasr.utils.logging import log

MAX_COMPARED_LINES = 100_000


@dataclass(frozen=True)
class SplitStatistics:
    """Statistics of the rows of one split whose audio can be decoded. Durations are in seconds."""

    utterances: int
    hours: float
    speakers: int
    shortest: float
    median: float
    longest: float
    scripts: list[str]
    alphabet: dict[str, int]
    """How often each character occurs, the most frequent first."""
    over_caps: int
    duration_counts: list[int]
    """Clips of up to 1 s, of up to 2 s, and so on to 30 s, and then all longer ones."""
    speaker_hours: dict[str, float]
    """The speaker with the most speech first."""


@dataclass(frozen=True)
class SuspectTranscript(RowAudio):
    """A row whose transcript is compared with a model's hypothesis."""

    heard: str
    """The hypothesis."""
    mismatch: float
    """From 0 to 1: the share of the letters in which the two texts differ."""

    def describe(self) -> str:
        return f"{self.mismatch:.0%} different"


@dataclass(frozen=True)
class DroppedMark:
    mark: str
    count: int
    origin: str
    """Of the first row that had it."""


@dataclass(frozen=True)
class ProblemGroup:
    """The problems of one kind."""

    kind: str
    left_out: bool
    count: int
    origins_by_detail: dict[str, list[str]]
    """The most frequent detail first."""

    @property
    def effect(self) -> str:
        return "left out" if self.left_out else "kept"


@dataclass(frozen=True)
class CheckResult:
    """The result of `data check`. The field names are the keys of its --json output."""

    splits: dict[str, SplitStatistics]
    problems: list[Problem]
    left_out: dict[str, int]
    lost_percent: float
    """The percentage of the rows of train and dev that are rejected."""
    suspects: list[SuspectTranscript]
    """With a model, every usable row, the largest `mismatch` first."""
    language: str
    language_name: str
    rate_outliers: list[RateOutlier]
    rare_characters: list[CharacterUsage]
    look_alikes: list[list[CharacterUsage]]
    dropped_marks: list[DroppedMark]
    """The most frequent first."""
    spelling: SpellingComparison | None
    """Of `text`, if any was given."""
    page: str | None = None
    """The path of the HTML report, if one was written."""

    def group_problems(self) -> list[ProblemGroup]:
        """Return the problems by kind: those that leave rows out first, and then the most frequent."""
        origins: dict[tuple[str, bool], dict[str, list[str]]] = {}
        for problem in self.problems:
            origins_by_detail = origins.setdefault((problem.kind, problem.left_out), {})
            origins_by_detail.setdefault(problem.detail, []).append(problem.origin)
        groups = []
        for (kind, left_out), origins_by_detail in origins.items():
            count = sum(map(len, origins_by_detail.values()))
            sorted_origins = dict(sorted(origins_by_detail.items(), key=lambda item: -len(item[1])))
            groups.append(ProblemGroup(kind, left_out, count, sorted_origins))
        return sorted(groups, key=lambda group: (not group.left_out, -group.count))

    def describe_loss(self) -> str:
        consequence = ", so `train` would stop" if self.lost_percent > MAX_LOST_PERCENT else ""
        return f"{self.lost_percent:.1f}% of the rows of train and dev would be lost{consequence}."


def check_corpus(
    corpus: StrPath | Iterable[StrPath],
    *,
    language: str,
    text: StrPath | Iterable[StrPath] = (),
    model: StrPath | None = None,
    device: str = "auto",
    **options: Unpack[ReadOptions],
) -> CheckResult:
    """Return the statistics of each split of `corpus`, and all its problems.

    The spelling of `text` is compared with that of the transcripts. A `model`, run on `device`, ranks the transcripts
    by their difference from its hypotheses.
    """
    resolved_language = resolve_language(language)
    loaded_corpus = load_corpus(corpus, resolved_language.code, options)
    # Before the audio is decoded, so that an unreadable text file fails at once.
    spelling = _compare_spelling(loaded_corpus, to_list(text), resolved_language)
    validator = CorpusValidator(loaded_corpus)
    clips = chain.from_iterable(map(validator.iterate_clips, SPLITS))
    suspects = []
    if model:
        from buzzasr.data.ranking import rank_transcripts

        suspects = rank_transcripts(model, device, clips)
    # Validation is lazy, so the iterator must be exhausted.
    deque(clips, maxlen=0)
    readable = validator.readable_rows
    splits = {split: _measure_split(rows, loaded_corpus.over_caps.get(split, 0)) for split, rows in readable.items()}
    utterances = {split: _list_faultless_utterances(rows) for split, rows in readable.items()}
    alphabets = {split: statistics.alphabet for split, statistics in splits.items()}
    problems = [*validator.problems, *compare_durations(readable)]
    return CheckResult(
        splits=splits,
        problems=problems,
        left_out=dict(Counter(problem.kind for problem in problems if problem.left_out)),
        lost_percent=validator.count_rows().rejected_percent,
        suspects=suspects,
        language=resolved_language.code,
        language_name=resolved_language.name,
        rate_outliers=find_rate_outliers(chain.from_iterable(readable.values())),
        rare_characters=find_rare_characters(utterances, alphabets),
        look_alikes=find_look_alikes(utterances, alphabets),
        dropped_marks=_count_dropped_marks(loaded_corpus),
        spelling=spelling,
    )


def _compare_spelling(corpus: Corpus, text: list[StrPath], language: Language) -> SpellingComparison | None:
    if not text:
        return None
    utterances = corpus.splits["train"] or [*corpus.splits["dev"], *corpus.splits["test"]]
    transcripts = [
        utterance.text
        for utterance in utterances
        if utterance.language == language.code and utterance.text and not utterance.fault
    ]
    if not transcripts:
        log.warning("The corpus has no transcript in %s, so --text is not compared.", language.name)
        return None
    sources = resolve_text_sources(text, language)
    _, comparison = adapt_text(sources, language.code, transcripts, max_lines=MAX_COMPARED_LINES)
    return comparison


def _count_dropped_marks(corpus: Corpus) -> list[DroppedMark]:
    counts: Counter[str] = Counter()
    origins: dict[str, str] = {}
    for utterance in chain.from_iterable(corpus.splits.values()):
        for mark in utterance.dropped_marks:
            counts[mark] += 1
            origins.setdefault(mark, utterance.origin)
    return [DroppedMark(mark, count, origins[mark]) for mark, count in counts.most_common()]


def _list_faultless_utterances(rows: list[MeasuredUtterance]) -> list[Utterance]:
    """Return the utterances that count towards the alphabet. One with a fault, such as `[unclear]`, does not."""
    return [utterance for utterance, _ in rows if not utterance.fault]


def _measure_split(rows: list[MeasuredUtterance], over_caps: int) -> SplitStatistics:
    durations = [seconds for _, seconds in rows]
    texts = [utterance.text for utterance in _list_faultless_utterances(rows)]
    alphabet = Counter("".join(texts))
    speaker_hours = _sum_speaker_hours(rows)
    return SplitStatistics(
        utterances=len(rows),
        hours=sum(durations) / 3600,
        speakers=len(speaker_hours),
        shortest=min(durations, default=0.0),
        median=median(durations or [0.0]),
        longest=max(durations, default=0.0),
        scripts=sorted(find_main_scripts(texts)),
        alphabet=dict(alphabet.most_common()),
        over_caps=over_caps,
        duration_counts=count_durations(durations),
        speaker_hours=speaker_hours,
    )


def _sum_speaker_hours(rows: list[MeasuredUtterance]) -> dict[str, float]:
    has_several_sources = len({utterance.source for utterance, _ in rows}) > 1
    hours: dict[str, float] = {}
    for utterance, seconds in rows:
        if utterance.speaker:
            name = f"{utterance.source}/{utterance.speaker}" if has_several_sources else utterance.speaker
            hours[name] = hours.get(name, 0.0) + seconds / 3600
    return dict(sorted(hours.items(), key=lambda item: -item[1]))
