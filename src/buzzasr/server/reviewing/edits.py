"""The queue order, and the segments that result from each kind of edit. Only a confirmation gives checked text."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import join_texts, normalize_whitespace
from buzzasr.transcripts.status import remove_confirmation
from buzzasr.transcripts.types import Segment, Word
from buzzasr.transcripts.word_times import estimate_word_times, split_text

NON_SPEECH_TEXT = "[noise]"

_DEFAULT_CONFIDENCE = 0.5


def compute_priority(segment: Segment) -> float:
    """Return the expected share of wrong words. The queue starts with the highest.

    Wrong words per second put fewer of the character errors first.
    """
    return 1 - (_DEFAULT_CONFIDENCE if segment.confidence is None else segment.confidence)


def replace_text(segment: Segment, text: str) -> Segment:
    """Return an unchecked copy of `segment` with `text`. Unchanged words keep their times and confidences."""
    edited = replace(segment, text=_clean_text(text), is_checked=False)
    return replace(edited, words=estimate_word_times(edited, segment.words) if edited.text else [])


def confirm_segment(segment: Segment, text: str) -> Segment:
    """Return `segment` with the checked `text`. An empty one marks it as non-speech."""
    return replace(replace_text(segment, _clean_text(text) or NON_SPEECH_TEXT), confidence=None, is_checked=True)


def split_segment_text(segment: Segment, first_text: str, second_text: str) -> list[Segment]:
    """Divide `segment` in the middle of the pause between the two texts."""
    first_text = _clean_text(first_text)
    second_text = _clean_text(second_text)
    if not first_text or not second_text:
        raise BuzzError("Both parts of a split need text. Put the text cursor between two words.")
    words = replace_text(segment, f"{first_text} {second_text}").words
    index = min(len(split_text(first_text)), len(words) - 1)
    time = round((words[index - 1].end + words[index].start) / 2, 3)
    if not index or not segment.start < time < segment.end:
        raise BuzzError("One part would have no audio. Put the text cursor between two other words.")
    return [
        replace_text(replace(segment, end=time, words=words[:index]), first_text),
        replace_text(replace(segment, start=time, words=words[index:]), second_text),
    ]


def merge_segments(first: Segment, second: Segment) -> Segment:
    """Return one segment from the start of `first` to the end of `second`."""
    end = max(first.end, second.end)
    if end - first.start > WINDOW_SECONDS:
        raise BuzzError(f"The merged segment would last {end - first.start:.1f} s. The limit is {WINDOW_SECONDS} s.")
    if first.speaker != second.speaker:
        raise BuzzError("Segments of different speakers cannot be merged.")
    texts = [segment.text for segment in (first, second) if segment.text not in ("", NON_SPEECH_TEXT)]
    merged = replace(first, end=end, words=[*first.words, *second.words])
    return replace_text(merged, join_texts(texts) or NON_SPEECH_TEXT)


def exclude_spans(segments: Sequence[Segment], kept: Sequence[Segment]) -> list[Segment]:
    """Return the parts of the machine `segments` that lie outside all of `kept`, which is sorted by start."""
    starts = [segment.start for segment in kept]
    max_ends = list(accumulate((segment.end for segment in kept), max))

    def find_gap(word: Word) -> tuple[float, float] | None:
        """Return the free span around the midpoint of `word`, or None if that is inside a kept segment."""
        midpoint = (word.start + word.end) / 2
        index = bisect_right(starts, midpoint)
        gap_start = max_ends[index - 1] if index else 0.0
        return (gap_start, starts[index] if index < len(starts) else math.inf) if gap_start <= midpoint else None

    parts = []
    for segment in segments:
        preceding_count = bisect_left(starts, segment.end)
        if not preceding_count or max_ends[preceding_count - 1] <= segment.start:
            parts.append(segment)
            continue
        for gap, group in groupby(enumerate(segment.words), lambda item: find_gap(item[1])):
            indices = [index for index, _ in group]
            if gap:
                part = segment.slice_words(indices[0], indices[-1] + 1)
                parts.append(replace(part, start=max(part.start, gap[0]), end=min(part.end, gap[1])))
    return [part for part in parts if part.start < part.end]


def _clean_text(text: str) -> str:
    # A typed `[all ok]` would confirm the whole recording when the corpus is read.
    text = normalize_whitespace(text)
    while (cleaned := normalize_whitespace(remove_confirmation(text))) != text:
        text = cleaned
    return text
