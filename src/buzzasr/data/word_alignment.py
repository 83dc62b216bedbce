"""Word timestamps for a long transcript, by anchor-based forced alignment.

The recording is first decoded without the transcript. Anchors, where the reference and that hypothesis agree, then
divide both into windows. These are force-aligned separately, so a passage that one side lacks affects only one.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise
from typing import NamedTuple

from anyascii import anyascii

from buzzasr.audio import SAMPLE_RATE, WINDOW_SECONDS, Samples
from buzzasr.audio.segmentation import AudioChunk, get_max_chunk_samples, segment_audio, split_into_blocks
from buzzasr.inference.chunk_results import ChunkResult, merge_chunk_results
from buzzasr.inference.driver import DecodingDriver
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.types import Word
from buzzasr.utils.logging import create_progress_bar, track_progress

_BATCH_SIZE = 32
# A word boundary is matched by this many letters on each side of it.
_CONTEXT_LETTER_COUNT = 3
# A more frequent context is uninformative, and would make the search slow.
_MAX_CONTEXT_OCCURRENCES = 100
_MIN_WINDOW_SECONDS = 4
_MAX_WINDOW_SECONDS = 15
# How much of the pause at an anchor each adjacent window includes.
_PADDING_SECONDS = 0.4
# The padding before the first word and after the last.
_OUTER_PADDING_SECONDS = 2.0


class _Match(NamedTuple):
    """A node in a linked list of matching word boundaries."""

    reference_index: int
    hypothesis_index: int
    previous: _Match | None


@dataclass(frozen=True)
class _Anchor:
    """The boundary before a reference word, with its times in seconds."""

    word_index: int
    previous_window_end: float
    next_window_start: float
    pause_seconds: float = 0.0


def recognize_words(driver: DecodingDriver, samples: Samples, language_token: str) -> list[Word]:
    """Return the hypothesis for a recording of any length, as words with timestamps."""
    chunks = segment_audio(split_into_blocks(samples), get_max_chunk_samples(driver.info.short_context))
    results: list[ChunkResult] = []
    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Recognising", total=len(samples))
        for batch in batched(chunks, _BATCH_SIZE, strict=False):
            for chunk_results in driver.decode_chunks(batch, [language_token] * len(batch), [True] * len(batch)):
                results += chunk_results
            progress_bar.update(task, completed=batch[-1].start)
    return [word for segment in merge_chunk_results(results) for word in segment.words]


def align_reference(
    driver: DecodingDriver, samples: Samples, language_token: str, reference: Sequence[str], hypothesis: Sequence[Word]
) -> list[Word | None]:
    """Return each word of `reference` with its timestamps, or None if no anchor is near it.

    The words of `reference` include their trailing spaces. `hypothesis` is the result of `recognize_words`.
    """
    aligned_words: list[Word | None] = [None] * len(reference)
    if not hypothesis:
        return aligned_words
    windows = _select_windows(_build_anchors(reference, hypothesis, len(samples) / SAMPLE_RATE))
    for batch in track_progress(list(batched(windows, _BATCH_SIZE, strict=False)), "Aligning"):
        chunks = [_extract_chunk(samples, first, last) for first, last in batch]
        texts = [normalize_whitespace("".join(reference[first.word_index : last.word_index])) for first, last in batch]
        for (first, last), words in zip(batch, driver.align_words(chunks, texts, language_token), strict=True):
            if len(words) == last.word_index - first.word_index:
                aligned_words[first.word_index : last.word_index] = words
    return aligned_words


def romanize_letters(text: str) -> str:
    """Return lower-case ASCII letters and digits, so that similar syllables and other scripts match in part."""
    return re.sub("[^a-z0-9]+", "", anyascii(text).lower())


def find_anchors(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (reference, hypothesis) word indices of the longest common subsequence of word boundary contexts."""
    indices_by_context = defaultdict(list)
    for index, context in _list_boundary_contexts(reference):
        indices_by_context[context].append(index)
    # For each length, the subsequence that ends earliest in the reference (Hunt and Szymanski, 1977).
    end_indices: list[int] = []
    last_matches: list[_Match] = []
    for hypothesis_index, context in _list_boundary_contexts(hypothesis):
        if len(indices_by_context[context]) > _MAX_CONTEXT_OCCURRENCES:
            continue
        for reference_index in reversed(indices_by_context[context]):
            length = bisect_left(end_indices, reference_index)
            if end_indices[length : length + 1] != [reference_index]:
                previous = last_matches[length - 1] if length else None
                end_indices[length : length + 1] = [reference_index]
                last_matches[length : length + 1] = [_Match(reference_index, hypothesis_index, previous)]
    anchors = []
    match = last_matches[-1] if last_matches else None
    while match:
        anchors.append((match.reference_index, match.hypothesis_index))
        match = match.previous
    return anchors[::-1]


def _list_boundary_contexts(words: Sequence[str]) -> list[tuple[int, str]]:
    """Return the index of each word with the letters around its start."""
    romanized_words = [romanize_letters(word) for word in words]
    letters = "".join(romanized_words)
    return [
        (index, letters[offset - _CONTEXT_LETTER_COUNT : offset + _CONTEXT_LETTER_COUNT])
        for index, offset in enumerate(accumulate(map(len, romanized_words), initial=0))
        if _CONTEXT_LETTER_COUNT <= offset <= len(letters) - _CONTEXT_LETTER_COUNT
    ]


def _build_anchors(reference: Sequence[str], hypothesis: Sequence[Word], duration: float) -> list[_Anchor]:
    anchors = [_Anchor(0, 0, max(0, hypothesis[0].start - _OUTER_PADDING_SECONDS))]
    for reference_index, hypothesis_index in find_anchors(reference, [word.text for word in hypothesis]):
        pause_start = hypothesis[hypothesis_index - 1].end
        pause_end = hypothesis[hypothesis_index].start
        padding = min(_PADDING_SECONDS, (pause_end - pause_start) / 2)
        anchors.append(_Anchor(reference_index, pause_start + padding, pause_end - padding, pause_end - pause_start))
    speech_end = min(duration, hypothesis[-1].end + _OUTER_PADDING_SECONDS)
    return [*anchors, _Anchor(len(reference), speech_end, duration, duration)]


def _select_windows(anchors: list[_Anchor]) -> Iterator[tuple[_Anchor, _Anchor]]:
    """Yield the first and last anchor of each window. Of the anchors in range, the longest pause ends a window."""

    def get_duration(first_index: int, last_index: int) -> float:
        return anchors[last_index].previous_window_end - anchors[first_index].next_window_start

    boundaries = [0]
    while (start := boundaries[-1]) < len(anchors) - 1:
        stop = start + 2
        while stop < len(anchors) and get_duration(start, stop) <= _MAX_WINDOW_SECONDS:
            stop += 1
        candidates = [index for index in range(start + 1, stop) if get_duration(start, index) >= _MIN_WINDOW_SECONDS]
        boundaries.append(max(candidates, key=lambda index: anchors[index].pause_seconds, default=stop - 1))
    for start, end in pairwise(boundaries):
        has_words = anchors[end].word_index > anchors[start].word_index
        if has_words and 0 < get_duration(start, end) < WINDOW_SECONDS - 0.01:
            yield anchors[start], anchors[end]


def _extract_chunk(samples: Samples, first: _Anchor, last: _Anchor) -> AudioChunk:
    start = round(first.next_window_start * SAMPLE_RATE)
    return AudioChunk(start, samples[start : round(last.previous_window_end * SAMPLE_RATE)])
