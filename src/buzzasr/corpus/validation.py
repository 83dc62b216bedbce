"""Decode the audio of a corpus, reject unusable rows, and limit the share of rejected rows."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, islice

import numpy as np

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES, WINDOW_SECONDS, Samples, Track, open_audio
from buzzasr.corpus.leakage import (
    DUPLICATE,
    SHARED_SENTENCE,
    compare_splits,
    find_duplicate_audio,
    find_shared_sentences,
)
from buzzasr.corpus.marks import NO_SPEECH
from buzzasr.corpus.types import Clip, Corpus, Fault, Problem, Utterance
from buzzasr.errors import BuzzError
from buzzasr.utils.batching import split_batches
from buzzasr.utils.concurrency import map_prefetched
from buzzasr.utils.logging import log, track_progress

MAX_UTTERANCE_SECONDS = 600
DAMAGED_AUDIO = "damaged audio"
DOUBTFUL_SEGMENT = "doubtful stretch"

type ClipSplitter = Callable[[Utterance, Samples], tuple[list[Clip], list[Problem]]]
"""Splits a clip over 30 s by forced alignment. It returns no clips if the alignment fails."""
type MeasuredUtterance = tuple[Utterance, float]
"""An utterance with the duration of its decoded audio, in seconds."""

_BROKEN_AUDIO = "broken audio"
_TOO_LONG = "too long"
# Training on an utterance with more missing audio causes hallucinations.
_MAX_GAP_SHARE = 0.5
_BATCH_SECONDS = 120
# 8-bit telephone audio, and speech at 16 kbit/s.
_MIN_WAV_BYTES_PER_SECOND = 8000
_MIN_BYTES_PER_SECOND = 2000
_MIN_SECONDS = 0.1
# Three steps of a 16-bit sample.
_SILENT_RANGE = 1e-4
# Manifests round their durations, and codecs add padding.
_DURATION_TOLERANCE_SECONDS = 1.0
# Twice the fastest speaking rate in any alphabet.
_MAX_CHARACTERS_PER_SECOND = 45
_MAX_CLIPPED_SHARE = 0.01
_MAX_THREAD_COUNT = 8
_LOGGED_PROBLEMS_PER_KIND = 3


@dataclass(frozen=True)
class RowCounts:
    """The number of rows that were validated, and the number of those that were rejected."""

    total: int
    rejected: int

    @property
    def rejected_percent(self) -> float:
        return 100 * self.rejected / max(1, self.total)

    def exceeds(self, max_lost: float) -> bool:
        """Return whether more than `max_lost` percent of the rows were rejected."""
        return self.rejected_percent > max_lost


def check_rejected_rows(counts: RowCounts, max_lost: float, problems: Sequence[Problem] = ()) -> None:
    """Log `problems` and raise `BuzzError` if more than `max_lost` percent of the rows were rejected."""
    if counts.exceeds(max_lost):
        report_problems(problems)
        raise BuzzError(
            f"{counts.rejected} of {counts.total} rows ({counts.rejected_percent:.1f}%) would be lost, and max_lost is "
            f"{max_lost:g}%. Correct them (`buzzasr data check` lists all), or use the other rows with "
            f"--max-lost {math.ceil(counts.rejected_percent)}."
        )


def report_problems(problems: Sequence[Problem]) -> dict[str, int]:
    """Log the count and the first few `problems` of each kind. Return the counts of the kinds that reject a row."""
    counts = Counter((problem.kind, problem.left_out) for problem in problems)
    for (kind, left_out), count in counts.items():
        matching = (problem for problem in problems if problem.kind == kind and problem.left_out == left_out)
        lines = [f"\n  {problem.origin}: {problem.detail}" for problem in islice(matching, _LOGGED_PROBLEMS_PER_KIND)]
        log.warning("%d %s (%s)%s", count, "left out" if left_out else "kept", kind, "".join(lines))
    return {kind: count for (kind, left_out), count in counts.items() if left_out}


class CorpusValidator:
    """Runs the checks that `data check`, `data prepare` and `train` share, and collects the problems.

    Without `split_long_clip`, a row over 30 s gets a warning and stays whole. `kept_kinds` and `rejected_kinds` are
    problem kinds of `leakage` whose rows are kept, or rejected, whatever the default for that kind.
    """

    def __init__(
        self,
        corpus: Corpus,
        split_long_clip: ClipSplitter | None = None,
        *,
        kept_kinds: Collection[str] = (),
        rejected_kinds: Collection[str] = (),
    ) -> None:
        self._corpus = corpus
        self._split_long_clip = split_long_clip
        self._leaks = [find_duplicate_audio(corpus.splits), find_shared_sentences(corpus.splits)]
        self._left_out_by_kind = dict.fromkeys(kept_kinds, False) | dict.fromkeys(rejected_kinds, True)
        self._row_counts: Counter[str] = Counter()
        self._rejected_row_counts: Counter[str] = Counter()
        self.problems = [*corpus.excluded, *compare_splits(corpus.splits)]
        self.readable_rows: dict[str, list[MeasuredUtterance]] = {}
        """For each split that was iterated, the rows whose audio could be decoded."""

    def iterate_clips(self, split: str) -> Iterator[Clip]:
        """Yield the usable clips of `split` in order, and update `problems`, `readable_rows` and the row counts."""
        readable_rows = self.readable_rows.setdefault(split, [])
        for decoded in _decode_utterances(self._corpus.splits[split], f"Checking {split}"):
            if decoded.samples is not None:
                readable_rows.append((decoded.utterance, len(decoded.samples) / SAMPLE_RATE))
            clips, problems = self._validate_row(decoded)
            if clips:
                self._row_counts[split] += 1
                self.problems += problems
                yield from clips
            else:
                self._reject_row(split, next(problem for problem in problems if problem.left_out))

    def count_rows(self, splits: Sequence[str] = ("train", "dev")) -> RowCounts:
        """Return the counts to which `max_lost` applies, over the rows of `splits` that were iterated."""
        total = sum(self._row_counts[split] for split in splits)
        return RowCounts(total, rejected=sum(self._rejected_row_counts[split] for split in splits))

    def _reject_row(self, split: str, cause: Problem) -> None:
        self.problems.append(cause)
        if cause.kind == NO_SPEECH:
            return
        self._row_counts[split] += 1
        # Deduplication loses no data.
        if cause.kind not in (DUPLICATE, SHARED_SENTENCE):
            self._rejected_row_counts[split] += 1

    def _validate_row(self, decoded: _DecodedRow) -> tuple[list[Clip], list[Problem]]:
        if decoded.error:
            return [], [decoded.error]
        utterance = decoded.utterance
        samples = decoded.samples
        assert samples is not None
        problems = [
            replace(leak, left_out=self._left_out_by_kind.get(leak.kind, leak.left_out))
            for leaks in self._leaks
            if (leak := leaks.get(utterance))
        ]
        if decoded.warning:
            problems.append(decoded.warning)
        problems += _check_rate_and_clipping(utterance, samples)
        if any(problem.left_out for problem in problems):
            return [], problems
        if len(samples) <= WINDOW_SAMPLES:
            return [(utterance, samples)], problems
        clips, length_problems = self._split_row(utterance, samples)
        return clips, problems + length_problems

    def _split_row(self, utterance: Utterance, samples: Samples) -> tuple[list[Clip], list[Problem]]:
        length = f"it lasts {len(samples) / SAMPLE_RATE:.1f} s, over {WINDOW_SECONDS}"
        if not self._split_long_clip:
            detail = f"{length}. `train`, and `data prepare` with --model, split it if they can align its text."
            return [(utterance, samples)], [Problem(utterance.origin, _TOO_LONG, detail, left_out=False)]
        clips, problems = self._split_long_clip(utterance, samples)
        if clips:
            return clips, problems
        remedy = "Split it, or use `data prepare --model` with a trained model."
        return [], [Problem(utterance.origin, _TOO_LONG, f"{length}, and the model could not align its text. {remedy}")]


def iterate_usable_clips(utterances: Sequence[Utterance], problems: list[Problem], description: str) -> Iterator[Clip]:
    """Yield the clips of `utterances` that have usable audio and a transcript, in order, and append to `problems`.

    Unlike `CorpusValidator`, this does not check for leakage or limit the length to 30 s. `description` labels the
    progress bar.
    """
    for decoded in _decode_utterances(utterances, description):
        if problem := decoded.error or decoded.warning:
            problems.append(problem)
        if not decoded.error and decoded.samples is not None:
            yield decoded.utterance, decoded.samples


def load_samples(utterance: Utterance) -> Samples:
    """Return the audio of `utterance`, as mono samples at 16 kHz."""
    with open_audio(utterance.audio) as track:
        return _read_samples(track, utterance)


@dataclass(frozen=True, slots=True)
class _DecodedRow:
    utterance: Utterance
    samples: Samples | None
    """None if the audio cannot be decoded."""
    error: Problem | None
    """The problem that rejects the row."""
    warning: Problem | None = None


def _decode_utterances(utterances: Sequence[Utterance], description: str) -> Iterator[_DecodedRow]:
    thread_count = min(_MAX_THREAD_COUNT, os.process_cpu_count() or 1)
    batches = map_prefetched(_decode_batch, _batch_utterances(utterances), thread_count, 2 * thread_count)
    return track_progress(chain.from_iterable(batches), description, len(utterances))


def _batch_utterances(utterances: Sequence[Utterance]) -> Iterator[list[Utterance]]:
    """Group consecutive utterances, to amortise thread switches and file opens in bounded memory."""
    start_times = accumulate(map(_estimate_max_seconds, utterances), initial=0.0)
    timed_utterances = zip(start_times, utterances, strict=False)
    for batch in split_batches(timed_utterances, lambda batch, item: item[0] - batch[0][0] < _BATCH_SECONDS):
        yield [utterance for _, utterance in batch]


def _estimate_max_seconds(utterance: Utterance) -> float:
    if utterance.duration:
        return max(_MIN_SECONDS, utterance.duration)
    try:
        byte_count = os.path.getsize(utterance.audio)
    except OSError, ValueError:
        return _MIN_SECONDS
    is_wav = utterance.audio.suffix.lower() == ".wav"
    return max(_MIN_SECONDS, byte_count / (_MIN_WAV_BYTES_PER_SECOND if is_wav else _MIN_BYTES_PER_SECOND))


def _decode_batch(utterances: Iterable[Utterance]) -> list[_DecodedRow]:
    rows = []
    for path, grouper in groupby(utterances, lambda utterance: utterance.audio):
        group = list(grouper)
        if not os.path.isfile(path):
            fault = "missing audio", f"{path} is not a file. Correct the path."
            rows += [_create_unreadable_row(utterance, fault) for utterance in group]
            continue
        try:
            with open_audio(path) as track:
                rows += [_decode_utterance(track, utterance) for utterance in group]
        except BuzzError as error:
            rows += [_create_unreadable_row(utterance, (_BROKEN_AUDIO, str(error))) for utterance in group]
    return rows


def _create_unreadable_row(utterance: Utterance, fault: Fault) -> _DecodedRow:
    return _DecodedRow(utterance, None, Problem(utterance.origin, *(utterance.fault or fault)))


def _read_samples(track: Track, utterance: Utterance) -> Samples:
    seconds = utterance.duration if utterance.offset is not None and utterance.duration else math.inf
    return track.read_samples(utterance.offset or 0.0, min(seconds, MAX_UTTERANCE_SECONDS + 1), utterance.channel)


def _decode_utterance(track: Track, utterance: Utterance) -> _DecodedRow:
    try:
        samples = _read_samples(track, utterance)
    except BuzzError as error:
        return _create_unreadable_row(utterance, (_BROKEN_AUDIO, str(error)))
    damage = _check_gaps(track, utterance, len(samples) / SAMPLE_RATE)
    if damage and damage.left_out and not utterance.fault:
        return _DecodedRow(utterance, samples, damage)
    fault = utterance.fault or _find_fault(utterance, samples)
    problem = Problem(utterance.origin, *fault) if fault else None
    return _DecodedRow(utterance, samples if len(samples) else None, problem, damage)


def _check_gaps(track: Track, utterance: Utterance, seconds: float) -> Problem | None:
    if not (detail := track.describe_gaps()):
        return None
    # A header can overstate the length of an intact file, so only the gaps within the samples count.
    end = (utterance.offset or 0.0) + seconds
    gap_seconds = sum(max(0.0, min(gap.end, end) - gap.start) for gap in track.gaps)
    is_mostly_gap = seconds > 0 and gap_seconds > _MAX_GAP_SHARE * seconds
    return Problem(utterance.origin, DAMAGED_AUDIO, detail, left_out=is_mostly_gap)


def _find_fault(utterance: Utterance, samples: Samples) -> Fault | None:
    path = utterance.audio
    seconds = len(samples) / SAMPLE_RATE
    if not utterance.text:
        return "no transcript", "it has no text. Add the transcript or remove the row."
    if seconds > MAX_UTTERANCE_SECONDS:
        return _TOO_LONG, f"{path} is over {MAX_UTTERANCE_SECONDS} s long. Segment it with `buzzasr data align`."
    if utterance.duration and abs(seconds - utterance.duration) > _DURATION_TOLERANCE_SECONDS:
        if utterance.offset is None:
            remedy = 'Correct "duration", or give "offset" too to select a segment of the file.'
        else:
            remedy = "Correct the times, which exceed the end of the file."
        return "wrong duration", f"{path} gives {seconds:.1f} s of audio, not {utterance.duration:g} s. {remedy}"
    if seconds < _MIN_SECONDS:
        return "empty audio", f"{path} gives under {_MIN_SECONDS} s of audio. Replace it or remove the row."
    if samples.max() - samples.min() < _SILENT_RANGE:
        return "silent audio", f"{path} is silent. Replace it or remove the row."
    return None


def _check_rate_and_clipping(utterance: Utterance, samples: Samples) -> Iterator[Problem]:
    seconds = len(samples) / SAMPLE_RATE
    if len(utterance.text) > _MAX_CHARACTERS_PER_SECOND * (seconds + 0.25):
        detail = f"{len(utterance.text)} characters cannot be spoken in {seconds:.1f} s. Match the text to the audio."
        yield Problem(utterance.origin, "text too long", detail)
    amplitudes = np.abs(samples)
    clipped_share = np.count_nonzero(amplitudes > 0.98 * amplitudes.max()) / len(amplitudes)
    if clipped_share > _MAX_CLIPPED_SHARE:
        detail = f"{clipped_share:.0%} of {utterance.audio} is at its peak level. Record at a lower gain."
        yield Problem(utterance.origin, "clipped audio", detail, left_out=False)
