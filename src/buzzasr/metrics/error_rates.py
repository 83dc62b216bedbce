"""Count character and word errors, and sum them to corpus-level rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from buzzasr.errors import BuzzError
from buzzasr.text.normalization import TextNormalizer, split_words

_RESAMPLE_COUNT = 1000
_PERMUTATION_COUNT = 5000


class ErrorCounts(NamedTuple):
    """Edit distances of one utterance. `characters` and `words` are the lengths of the reference."""

    character_errors: int
    characters: int
    word_errors: int
    words: int


@dataclass(frozen=True)
class Scores:
    """Rates in percent, with 95% bootstrap intervals over utterances. A single utterance gives no interval."""

    cer: float
    wer: float
    cer_interval: tuple[float, float] | None
    wer_interval: tuple[float, float] | None
    character_errors: int
    characters: int
    word_errors: int
    words: int
    utterances: int


def count_errors(reference: str, hypothesis: str, normalizer: TextNormalizer) -> ErrorCounts:
    """Return the edit distances between `reference` and `hypothesis`, after applying `normalizer` to both."""
    reference = normalizer(reference)
    hypothesis = normalizer(hypothesis)
    characters = normalizer.get_cer_characters(reference)
    words = split_words(reference)
    return ErrorCounts(
        Levenshtein.distance(characters, normalizer.get_cer_characters(hypothesis)),
        len(characters),
        Levenshtein.distance(words, split_words(hypothesis)),
        len(words),
    )


def compute_scores(counts: Sequence[ErrorCounts]) -> Scores:
    """Return corpus-level error rates from the `counts` of each utterance."""
    table = np.array(counts, dtype=np.int64).reshape(-1, len(ErrorCounts._fields))
    total = ErrorCounts(*table.sum(axis=0).tolist())
    if not total.characters:
        raise BuzzError("The references contain no text, so there is no error rate. Give non-empty references.")
    return Scores(
        100 * total.character_errors / total.characters,
        100 * total.word_errors / total.words,
        _compute_interval(table[:, :2]),
        _compute_interval(table[:, 2:]),
        *total,
        utterances=len(counts),
    )


def run_paired_bootstrap(errors: Sequence[int], other_errors: Sequence[int]) -> float:
    """Return the two-sided p-value of no difference between two systems' errors on the same utterances."""
    totals = _resample_column_sums(np.subtract(errors, other_errors)[:, None])
    tail_count = min(np.count_nonzero(totals <= 0), np.count_nonzero(totals >= 0))
    return float(min(1, 2 * (1 + tail_count) / (1 + _RESAMPLE_COUNT)))


def run_permutation_test(errors: Sequence[int], other_errors: Sequence[int]) -> float:
    """Return the two-sided p-value of a paired sign-flip test. Unlike the bootstrap, it holds for few utterances."""
    differences = np.subtract(errors, other_errors)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_PERMUTATION_COUNT, len(differences)))
    extreme_count = np.count_nonzero(np.abs(signs @ differences) >= abs(differences.sum()))
    return float((1 + extreme_count) / (1 + _PERMUTATION_COUNT))


def compute_difference_interval(
    errors: Sequence[int], other_errors: Sequence[int], lengths: Sequence[int]
) -> tuple[float, float] | None:
    """Return the 95% paired bootstrap interval of the first system's error rate minus the other's, in points."""
    return _compute_interval(np.column_stack([np.subtract(errors, other_errors), lengths]))


def format_interval(interval: Sequence[float] | None, separator: str = " to ") -> str:
    return separator.join(f"{bound:.1f}" for bound in interval) if interval else "–"


def _compute_interval(errors_and_lengths: np.ndarray) -> tuple[float, float] | None:
    if len(errors_and_lengths) < 2:
        return None
    errors, lengths = _resample_column_sums(errors_and_lengths).T
    low, high = np.percentile(100 * errors / np.maximum(lengths, 1), [2.5, 97.5])
    return float(low), float(high)


def _resample_column_sums(table: np.ndarray) -> np.ndarray:
    # Drawing how often each distinct row occurs is the same as drawing utterances, and much faster.
    rows, occurrences = np.unique(table, axis=0, return_counts=True)
    draw_counts = np.random.default_rng(0).multinomial(len(table), occurrences / len(table), _RESAMPLE_COUNT)
    sums: np.ndarray = draw_counts @ rows
    return sums
