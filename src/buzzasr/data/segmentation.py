"""Split a long recording and its transcript, which has no timestamps, into clips."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from buzzasr.audio import QUIET_SAMPLES, SAMPLE_RATE, Samples, find_quietest_point
from buzzasr.corpus.types import Clip, Problem, TimedProblem, Utterance
from buzzasr.corpus.validation import DOUBTFUL_SEGMENT, ClipSplitter
from buzzasr.data.word_alignment import align_reference, recognize_words, romanize_letters
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import select_language_token
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.types import Segment, Word
from buzzasr.transcripts.word_times import fill_word_times, split_text
from buzzasr.utils.io import StrPath

_MAX_CLIP_SECONDS = 20
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\P{L}*$|\n")
# The shortest pause that ends a clip: at the end of a line or sentence, and after any other word.
_SENTENCE_PAUSE_SECONDS = 0.04
_LONG_PAUSE_SECONDS = 2.0
_MAX_PADDING_SECONDS = 2.0
_TIMESTAMP_TOLERANCE_SECONDS = 0.1
# A clip is rejected if its letter error rate exceeds this multiple of the median, clamped to the range.
_ERROR_RATE_FACTOR = 2.5
_MIN_ERROR_RATE_THRESHOLD = 0.3
_MAX_ERROR_RATE_THRESHOLD = 0.7
_MAX_UNTRANSCRIBED_SECONDS = 1.0
# A long passage that was never spoken must not displace the words around it.
_MIN_WORD_SECONDS = 0.002


class _Span(NamedTuple):
    start: float
    end: float
    text: str = ""
    word_indices: range = range(0)
    """Those of `text` in the whole transcript."""


@dataclass(frozen=True)
class TextAlignment:
    clips: list[Clip]
    problems: list[Problem]
    segments: list[Segment]
    """The whole text, timed from the start of the samples. Those that have no clip are unchecked."""


def load_clip_splitter(model: StrPath, device: str) -> ClipSplitter:
    """Return `segment_utterance` bound to `model`."""
    return partial(segment_utterance, DecodingDriver.load(model, device=device))


def segment_utterance(
    driver: DecodingDriver, utterance: Utterance, samples: Samples
) -> tuple[list[Clip], list[Problem]]:
    """Return the clips and the problems of `align_text`."""
    alignment = align_text(driver, utterance, samples)
    return alignment.clips, alignment.problems


def align_text(
    driver: DecodingDriver, utterance: Utterance, samples: Samples, keep_doubtful: bool = False
) -> TextAlignment:
    """Return clips of about one sentence, and a problem for each span in which the text and the audio disagree.

    A line break in `utterance.text` counts as the end of a sentence. With `keep_doubtful`, every sentence that was
    found in the audio gets a clip.
    """
    driver = driver.with_ctc_decoding()
    language_token = select_language_token(driver, utterance.language, [samples])
    reference = split_text(utterance.text)
    hypothesis = recognize_words(driver, samples, language_token)
    aligned_words = align_reference(driver, samples, language_token, reference, hypothesis)
    duration = len(samples) / SAMPLE_RATE
    word_texts = list(map(normalize_whitespace, reference))
    words = fill_word_times(word_texts, aligned_words, 0.0, round(duration, 3), _MIN_WORD_SECONDS)
    sentences, missing_spans = _group_sentences(reference, aligned_words, words)
    problems = [
        _create_problem(utterance, span, f"this text was not found in the audio: {span.text}") for span in missing_spans
    ]
    rejected_spans = set(missing_spans)

    word_ranges = _find_word_ranges(sentences, hypothesis)
    hypothesis_texts = [" ".join(hypothesis[index].text for index in word_range) for word_range in word_ranges]
    sentence_texts = [sentence.text for sentence in sentences]
    error_rates = list(map(_compute_error_rate, sentence_texts, hypothesis_texts, strict=True))
    threshold = _ERROR_RATE_FACTOR * median(error_rates or [0])
    threshold = min(_MAX_ERROR_RATE_THRESHOLD, max(_MIN_ERROR_RATE_THRESHOLD, threshold))
    clips = []
    for index, (sentence, word_range) in enumerate(zip(sentences, word_ranges, strict=True)):
        if error_rates[index] > threshold:
            reason = f"the transcript is {sentence.text!r}, but the model recognised {hypothesis_texts[index]!r}."
            problems.append(_create_problem(utterance, sentence, reason, left_out=not keep_doubtful))
            if not keep_doubtful:
                rejected_spans.add(sentence)
                continue
        previous_ends = [previous.end for previous in sentences[max(0, index - 1) : index]]
        previous_ends += [word.end for word in hypothesis[max(0, word_range.start - 1) : word_range.start]]
        next_starts = [following.start for following in sentences[index + 1 : index + 2]]
        next_starts += [word.start for word in hypothesis[word_range.stop : word_range.stop + 1]]
        min_start = max([0.0, *previous_ends])
        max_end = min([duration, *next_starts])
        clips.append(_extract_clip(utterance, samples, _pad_sentence(samples, sentence, min_start, max_end)))

    for span in _find_untranscribed_spans(hypothesis, word_ranges):
        problems.append(_create_problem(utterance, span, "it has speech that is not in the transcript."))
    spans = sorted([*sentences, *missing_spans], key=lambda span: span.word_indices.start)
    segments = [_create_segment(span, words, is_checked=span not in rejected_spans) for span in spans]
    return TextAlignment(clips, problems, segments)


def _create_problem(utterance: Utterance, span: _Span, reason: str, left_out: bool = True) -> Problem:
    start = round((utterance.offset or 0) + span.start, 3)
    end = round((utterance.offset or 0) + span.end, 3)
    origin = f"{utterance.origin}, {start:.1f} to {end:.1f} s"
    return TimedProblem(origin, DOUBTFUL_SEGMENT, reason, left_out, start, end, span.text)


def _create_segment(span: _Span, words: Sequence[Word], is_checked: bool) -> Segment:
    segment = Segment.from_words(span.text, [words[index] for index in span.word_indices])
    # The times of text that was not found are estimates, and have no confidence.
    confidence = None if math.isnan(segment.confidence or 0) else segment.confidence
    return replace(segment, confidence=confidence, is_checked=is_checked)


def _group_sentences(
    reference: Sequence[str], aligned_words: Sequence[Word | None], estimated_words: Sequence[Word]
) -> tuple[list[_Span], list[_Span]]:
    """Return the sentences that are aligned, and those that are not, which get the times of `estimated_words`."""
    sentences: list[_Span] = []
    missing_spans: list[_Span] = []
    for is_aligned, group in groupby(range(len(reference)), lambda index: aligned_words[index] is not None):
        indices = list(group)
        passage = [reference[index] for index in indices]
        words = [aligned_words[index] or estimated_words[index] for index in indices]
        for first, stop in _split_sentences(words, passage, _SENTENCE_PAUSE_SECONDS if is_aligned else 0):
            text = normalize_whitespace("".join(passage[first:stop]))
            span = _Span(words[first].start, words[stop - 1].end, text, range(indices[first], indices[0] + stop))
            (sentences if is_aligned else missing_spans).append(span)
    return sentences, missing_spans


def _split_sentences(
    words: Sequence[Word], reference: Sequence[str], sentence_pause: float
) -> Iterator[tuple[int, int]]:
    """Yield the first and stop word index of each clip. A sentence over `_MAX_CLIP_SECONDS` is split at a pause."""
    pauses = [0.0, *(following.start - previous.end for previous, following in pairwise(words))]
    min_pauses = [sentence_pause if _SENTENCE_END.search(text) else _LONG_PAUSE_SECONDS for text in reference]
    boundaries = [index for index in range(1, len(words)) if pauses[index] >= min_pauses[index - 1]]
    stack = list(pairwise([0, *boundaries, len(words)]))[::-1]
    while stack:
        first, stop = stack.pop()
        start = words[first].start
        end = words[stop - 1].end
        if end - start <= _MAX_CLIP_SECONDS or stop - first == 1:
            yield first, stop
        else:
            # Prefer the longest pause, but penalise parts under 2 s.
            scores = {
                index: (pauses[index] + 0.01) * min(2, words[index].start - start, end - words[index].start)
                for index in range(first + 1, stop)
            }
            split_index = max(scores, key=scores.__getitem__)
            stack += [(split_index, stop), (first, split_index)]


def _find_word_ranges(sentences: Sequence[_Span], hypothesis: Sequence[Word]) -> list[range]:
    """Return the indices of the hypothesis words whose midpoints lie in each sentence."""
    midpoints = [(word.start + word.end) / 2 for word in hypothesis]
    return [
        range(
            bisect_left(midpoints, sentence.start - _TIMESTAMP_TOLERANCE_SECONDS),
            bisect_left(midpoints, sentence.end + _TIMESTAMP_TOLERANCE_SECONDS),
        )
        for sentence in sentences
    ]


def _compute_error_rate(reference: str, hypothesis: str) -> float:
    reference_letters = romanize_letters(reference)
    # The smoothing term keeps one error from rejecting a very short clip.
    return Levenshtein.distance(reference_letters, romanize_letters(hypothesis)) / (len(reference_letters) + 3)


def _find_untranscribed_spans(hypothesis: Sequence[Word], word_ranges: Sequence[range]) -> Iterator[_Span]:
    for previous, following in pairwise([range(0), *word_ranges, range(len(hypothesis), len(hypothesis))]):
        words = hypothesis[previous.stop : following.start]
        if words and words[-1].end - words[0].start > _MAX_UNTRANSCRIBED_SECONDS:
            yield _Span(words[0].start, words[-1].end)


def _pad_sentence(samples: Samples, sentence: _Span, min_start: float, max_end: float) -> _Span:
    """Extend `sentence` to the quietest point of the pause on each side."""
    search_start = min(sentence.start, max(min_start, sentence.start - _MAX_PADDING_SECONDS))
    search_end = max(sentence.end, min(max_end, sentence.end + _MAX_PADDING_SECONDS))
    start = _find_quietest_time(samples, search_start, sentence.start)
    end = _find_quietest_time(samples, sentence.end, search_end)
    return _Span(start, end, sentence.text)


def _find_quietest_time(samples: Samples, start: float, end: float) -> float:
    """Return the time between `start` and `end` at which a boundary is least likely to split a breath or a click."""
    pause = samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
    if len(pause) <= 2 * QUIET_SAMPLES:
        return (start + end) / 2
    return start + find_quietest_point(pause) / SAMPLE_RATE


def _extract_clip(utterance: Utterance, samples: Samples, span: _Span) -> Clip:
    offset = (utterance.offset or 0) + span.start
    clip_utterance = replace(
        utterance,
        text=span.text,
        origin=f"{utterance.origin}, from {offset:.1f} s",
        offset=round(offset, 3),
        duration=round(span.end - span.start, 3),
    )
    return clip_utterance, samples[round(span.start * SAMPLE_RATE) : round(span.end * SAMPLE_RATE)]
