"""Word times for text that was typed or corrected, without the audio."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

from rapidfuzz.distance import Indel

from buzzasr.text.normalization import find_word_offsets, strip_punctuation
from buzzasr.transcripts.types import Segment, Word

UNKNOWN_CONFIDENCE = math.nan

_MIN_WORD_SECONDS = 0.02


def split_text(text: str) -> list[str]:
    """Return the words of `text` as recognition divides it, each with the whitespace that follows it."""
    return [text[start:stop] for start, stop in pairwise([*find_word_offsets(text), None])]


def estimate_word_times(segment: Segment, known_words: Sequence[Word] = ()) -> list[Word]:
    """Return the words of `segment.text`. Those that are still among `known_words` keep their times."""
    texts = [text.strip() for text in split_text(segment.text)]
    known_words = [word for word in known_words if segment.start <= (word.start + word.end) / 2 <= segment.end]
    keys = [strip_punctuation(text).casefold() for text in texts]
    known_keys = [strip_punctuation(word.text).casefold() for word in known_words]
    words: list[Word | None] = [None] * len(texts)
    for block in Indel.opcodes(known_keys, keys):
        if block.tag == "equal":
            words[block.dest_start : block.dest_end] = known_words[block.src_start : block.src_end]
    return fill_word_times(texts, words, segment.start, segment.end)


def fill_word_times(
    texts: Sequence[str], words: Sequence[Word | None], start: float, end: float, min_seconds: float = _MIN_WORD_SECONDS
) -> list[Word]:
    """Return a word for each of `texts`, between `start` and `end`.

    Those that are None in `words` share the time between their neighbours, in proportion to their lengths.
    """
    results: list[Word] = []
    for is_known, group in groupby(range(len(texts)), lambda index: words[index] is not None):
        indices = list(group)
        if is_known:
            for index in indices:
                word = words[index]
                assert word
                word_start = min(end, max(word.start, results[-1].end if results else start))
                results.append(Word(word_start, max(word_start, min(word.end, end)), texts[index], word.confidence))
        else:
            next_word = words[indices[-1] + 1] if indices[-1] + 1 < len(words) else None
            gap_start = results[-1].end if results else start
            gap_end = max(gap_start, min(end, next_word.start if next_word else end))
            results += _spread_words([texts[index] for index in indices], gap_start, gap_end)
    return _lengthen_words(results, start, end, min_seconds)


def _spread_words(texts: Sequence[str], start: float, end: float) -> list[Word]:
    offsets = list(accumulate((len(text) + 1 for text in texts), initial=0))
    times = [round(start + (end - start) * offset / offsets[-1], 3) for offset in offsets]
    return [Word(*span, text, UNKNOWN_CONFIDENCE) for span, text in zip(pairwise(times), texts, strict=True)]


def _lengthen_words(words: list[Word], start: float, end: float, min_seconds: float) -> list[Word]:
    """Move the neighbours of words that got no time, such as one inserted between two that touch."""
    min_seconds = min(min_seconds, (end - start) / max(1, len(words)))
    earliest = start
    for index, word in enumerate(words):
        word_start = max(word.start, earliest)
        earliest = max(word.end, word_start + min_seconds)
        words[index] = replace(word, start=word_start, end=earliest)
    latest = end
    for index, word in reversed(list(enumerate(words))):
        word_end = min(word.end, latest)
        latest = min(word.start, word_end - min_seconds)
        words[index] = replace(word, start=round(latest, 3), end=round(word_end, 3))
    return words
