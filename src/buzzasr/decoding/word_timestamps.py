"""Word timestamps and confidences, by forced alignment to CTC posteriors or to cross-attention weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.ctc_alignment import force_align
from buzzasr.text.normalization import SPOKEN_CHARACTER, find_word_offsets
from buzzasr.transcripts.types import Word
from buzzasr.utils.arrays import Floats, Ints

# Both kinds of scores peak inside a sound, so each word is padded beyond its aligned frames.
_START_PADDING_SECONDS = 0.04
_END_PADDING_SECONDS = 0.12


@dataclass(frozen=True)
class AlignmentInput:
    """A model's scores for one text. Its labels are either characters or tokens."""

    text: str
    frame_scores: Floats
    """Frames x columns; column 0 is the blank."""
    label_columns: list[int]
    character_to_label: Ints
    label_log_probs: Floats | None = None
    """None if `frame_scores` are log probabilities, from which the confidences are then taken."""


type WordScorer = Callable[[Sequence[AlignmentInput], Sequence[Ints | None]], list[Floats]]
"""Maps texts and the results of `align_inputs` to the confidence of each word."""


def align_inputs(inputs: Sequence[AlignmentInput]) -> list[Ints | None]:
    """Return the labels x 2 start and stop frames of each of `inputs`, or None if it has more labels than frames."""
    return force_align([item.frame_scores for item in inputs], [item.label_columns for item in inputs])


def compute_label_confidences(inputs: Sequence[AlignmentInput], alignments: Sequence[Ints | None]) -> list[Floats]:
    """The uncalibrated `WordScorer`: the geometric mean of the probabilities of a word's labels."""
    confidences: list[Floats] = []
    for item, spans in zip(inputs, alignments, strict=True):
        log_probs = _compute_character_log_probs(item, spans)
        confidences.append(np.exp([log_probs[indices].mean() for indices in find_spoken_characters(item.text)]))
    return confidences


def compute_word_timestamps(
    inputs: Sequence[AlignmentInput],
    chunks: Sequence[AudioChunk],
    frame_seconds: float,
    score_words: WordScorer = compute_label_confidences,
) -> list[list[Word]]:
    """Return the words of each of `inputs`, with times in the recording that its chunk is from."""
    alignments = align_inputs(inputs)
    confidences = score_words(inputs, alignments)
    return [
        _build_words(item.text, chunk, _compute_character_times(item, spans, frame_seconds), word_confidences)
        for item, chunk, spans, word_confidences in zip(inputs, chunks, alignments, confidences, strict=True)
    ]


def split_word_texts(text: str) -> list[str]:
    """Return the text of each word that `compute_word_timestamps` finds in `text`."""
    return [text[start:stop].strip() for start, stop in _find_word_ranges(text)]


def find_spoken_characters(text: str) -> list[list[int]]:
    """Return the indices of each word's letters and digits. Punctuation aligns to any frame of a pause."""
    return [
        [index for index in range(start, stop) if SPOKEN_CHARACTER.match(text[index])] or [start]
        for start, stop in _find_word_ranges(text)
    ]


def _find_word_ranges(text: str) -> list[tuple[int, int]]:
    return list(pairwise([*find_word_offsets(text), len(text)]))


def _compute_character_times(item: AlignmentInput, spans: Ints | None, frame_seconds: float) -> Floats:
    """From the labels' frame `spans`, return the characters x 2 spans in seconds."""
    if spans is None:
        # The text has more labels than frames, and is distributed evenly.
        boundaries = np.linspace(0, len(item.frame_scores) * frame_seconds, len(item.character_to_label) + 1)
        return np.stack([boundaries[:-1], boundaries[1:]], axis=1)
    return spans[item.character_to_label] * frame_seconds


def _compute_character_log_probs(item: AlignmentInput, spans: Ints | None) -> Floats:
    if spans is None:
        return np.full(len(item.character_to_label), -np.inf)
    log_probs = item.label_log_probs
    if log_probs is None:
        labels = zip(spans.tolist(), item.label_columns, strict=True)
        log_probs = np.array([item.frame_scores[start:stop, column].max() for (start, stop), column in labels])
    return log_probs[item.character_to_label]


def _build_words(text: str, chunk: AudioChunk, spans: Floats, confidences: Floats) -> list[Word]:
    spoken_indices = find_spoken_characters(text)
    starts = np.array([spans[indices[0], 0] for indices in spoken_indices])
    ends = np.array([spans[indices[-1], 1] for indices in spoken_indices])
    word_spans = _pad_spans(starts, ends, len(chunk.samples) / SAMPLE_RATE) + chunk.start / SAMPLE_RATE
    words = zip(_round_spans(word_spans), split_word_texts(text), confidences.tolist(), strict=True)
    return [Word(start, end, word_text, round(confidence, 3)) for (start, end), word_text, confidence in words]


def _pad_spans(starts: Floats, ends: Floats, duration: float) -> Floats:
    """Return words x 2 padded spans. A gap that is too short for both paddings is divided in their ratio."""
    gaps = starts[1:] - ends[:-1]
    boundaries = starts[1:] - gaps * _START_PADDING_SECONDS / (_START_PADDING_SECONDS + _END_PADDING_SECONDS)
    padded_starts = np.maximum(starts - _START_PADDING_SECONDS, [0, *boundaries])
    padded_ends = np.minimum(ends + _END_PADDING_SECONDS, [*boundaries, duration])
    return np.stack([padded_starts, padded_ends], axis=1)


def _round_spans(spans: Floats) -> list[list[float]]:
    """Round to ascending milliseconds, with at least 1 ms a word: annotation tools reject empty intervals."""
    milliseconds = np.round(1000 * spans).ravel()
    min_offsets = np.arange(1, milliseconds.size + 1) // 2
    milliseconds = np.maximum.accumulate(milliseconds - min_offsets) + min_offsets
    rounded_spans: list[list[float]] = (milliseconds / 1000).reshape(-1, 2).tolist()
    return rounded_spans
