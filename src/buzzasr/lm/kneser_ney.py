"""Estimate an n-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from buzzasr.lm.ngram import (
    BOUNDARY_SYMBOL,
    FIRST_CHARACTER_SYMBOL,
    ROOT_STATE,
    NgramLM,
    compute_entropy,
    encode_symbols,
    to_code_points,
)
from buzzasr.utils.arrays import Floats, Ints

# Each n-gram takes 16 bytes.
_MAX_NGRAMS = 4_000_000
# An n-gram spans about this much information: 8 Latin letters, 6 Ethiopic syllables or 4 Han characters.
_NATS_PER_NGRAM = 24
_MAX_ORDER = 10
_CHUNK_OCCURRENCES = 2_000_000
_SAMPLING_STRIDE = 1000


@dataclass(frozen=True)
class _NgramTable:
    """The n-grams of one order, sorted by context and symbol. Contexts and suffixes index the next lower order."""

    contexts: Ints
    symbols: Ints
    suffixes: Ints
    counts: Ints
    is_private: NDArray[np.bool_]


def estimate_ngram_lm(
    lines: Sequence[str],
    spaces: bool = True,
    max_ngrams: int = _MAX_NGRAMS,
    public_line_count: int = 0,
    extra_characters: str = "",
) -> NgramLM:
    """Estimate a model from `lines`, which ignores spaces unless `spaces`.

    A count cutoff keeps at most `max_ngrams` n-grams above unigrams. Lines after `public_line_count` are private.
    `extra_characters` are in the alphabet even if `lines` lack them.
    """
    text = "\n".join(["", *(lines if spaces else (line.replace(" ", "") for line in lines)), ""])
    characters = set(text + extra_characters) - {"\n", " "} | ({" "} if spaces else set())
    alphabet = to_code_points("".join(sorted(characters)))
    symbol_count = FIRST_CHARACTER_SYMBOL + len(alphabet)
    tables = _count_ngrams(encode_symbols(text, alphabet), symbol_count, public_line_count)
    min_count = _find_count_cutoff(tables, max_ngrams)

    # One array for each order, starting with order 0: the root state.
    keys: list[Ints] = [np.array([-1])]
    probabilities: list[Floats] = [np.ones(1)]
    suffix_states: list[Ints] = [np.array([ROOT_STATE])]
    private_flags = [np.zeros(1, bool)]
    backoffs: list[Floats] = []
    lower_indices = np.zeros(1, np.int64)
    lower_probabilities = np.full(1, 1 / symbol_count)
    lower_first_state = ROOT_STATE
    for table, higher_table in zip(tables, [*tables[1:], None], strict=True):
        indices = np.flatnonzero(table.counts >= (0 if table is tables[0] else min_count))
        contexts = np.searchsorted(lower_indices, table.contexts[indices])
        suffixes = np.searchsorted(lower_indices, table.suffixes[indices])
        discounted = _compute_discounted_probabilities(table, higher_table, indices)
        backoffs.append(1 - np.bincount(contexts, discounted, len(lower_indices)).astype(np.float64))
        probabilities.append(discounted + backoffs[-1][contexts] * lower_probabilities[suffixes])
        keys.append((lower_first_state + contexts) * symbol_count + table.symbols[indices])
        suffix_states.append(lower_first_state + suffixes)
        private_flags.append(table.is_private[indices])
        lower_first_state += len(lower_indices)
        lower_indices = indices
        lower_probabilities = probabilities[-1]
    backoffs.append(np.ones(len(lower_indices)))
    return NgramLM(
        alphabet=alphabet,
        keys=np.concat(keys),
        log_probs=np.log(np.concat(probabilities)).astype(np.float16),
        backoffs=np.log(np.concat(backoffs)).astype(np.float16),
        suffixes=np.concat(suffix_states).astype(np.int32),
        counts=tables[0].counts,
        is_private=np.concat(private_flags),
    )


def _count_ngrams(text: Ints, symbol_count: int, public_line_count: int) -> list[_NgramTable]:
    """Return a table for each order. The highest order depends on the unigram entropy of `text`."""
    unigram_counts = np.bincount(text[1:], minlength=symbol_count)
    zeros = np.zeros(symbol_count, np.int32)
    tables = [_NgramTable(zeros, np.arange(symbol_count), zeros, unigram_counts, zeros.astype(bool))]
    line_ends = np.flatnonzero(text == BOUNDARY_SYMBOL)[1:]
    order = min(_MAX_ORDER, round(_NATS_PER_NGRAM / max(1.0, compute_entropy(unigram_counts))))
    # For each occurrence of an n-gram that can be extended: its index in its table, and its end in `text`.
    occurrences = text[:-1]
    ends = np.arange(len(text) - 1, dtype=np.int32)
    while len(tables) < order and len(ends):
        ends += 1
        next_symbols = text[ends]
        columns, occurrences = _extend_ngrams(tables[-1], occurrences, next_symbols, symbol_count)
        contexts, symbols, suffixes, counts = columns
        # Occurrences are in the order of the text, so each line has a range of them.
        line_stops = np.searchsorted(ends, line_ends, "right")
        is_private = _flag_private_ngrams(occurrences, len(counts), line_stops, public_line_count)
        tables.append(_NgramTable(contexts, symbols, suffixes, counts, is_private))
        occurrences = occurrences[next_symbols != BOUNDARY_SYMBOL]
        ends = ends[next_symbols != BOUNDARY_SYMBOL]
    return tables


def _extend_ngrams(
    table: _NgramTable, occurrences: Ints, next_symbols: Ints, symbol_count: int
) -> tuple[list[Ints], Ints]:
    """Return the next order's contexts, symbols, suffixes and counts, and each occurrence's index in them."""
    table_keys = table.contexts.astype(np.int64) * symbol_count + table.symbols
    new_occurrences = np.empty(len(occurrences), np.int32)
    # To bound memory, contexts are processed in ranges of about `_CHUNK_OCCURRENCES` occurrences.
    quantiles = np.sort(occurrences[::_SAMPLING_STRIDE])[:: _CHUNK_OCCURRENCES // _SAMPLING_STRIDE]
    chunks = []
    ngram_count = 0
    for start, stop in pairwise(np.unique(np.r_[0, quantiles, len(table.counts)])):
        positions = np.flatnonzero((occurrences >= start) & (occurrences < stop))
        occurrence_keys = occurrences[positions].astype(np.int64) * symbol_count + next_symbols[positions]
        keys, key_indices, counts = np.unique(occurrence_keys, return_inverse=True, return_counts=True)
        contexts, symbols = np.divmod(keys, symbol_count)
        suffixes = np.searchsorted(table_keys, table.suffixes[contexts].astype(np.int64) * symbol_count + symbols)
        chunks.append([column.astype(np.int32) for column in (contexts, symbols, suffixes, counts)])
        new_occurrences[positions] = ngram_count + key_indices
        ngram_count += len(keys)
    return list(map(np.concatenate, zip(*chunks, strict=True))), new_occurrences


def _flag_private_ngrams(
    occurrences: Ints, ngram_count: int, line_stops: Ints, public_line_count: int
) -> NDArray[np.bool_]:
    """Return whether all `occurrences` of each n-gram are in the same private line."""
    line_indices = np.arange(len(line_stops), dtype=np.int32).repeat(np.diff(line_stops, prepend=0))
    sample_lines = np.empty(ngram_count, np.int32)
    sample_lines[occurrences] = line_indices
    is_private = sample_lines >= public_line_count
    for start in range(0, len(occurrences), _CHUNK_OCCURRENCES):
        chunk = slice(start, start + _CHUNK_OCCURRENCES)
        is_in_other_line = sample_lines[occurrences[chunk]] != line_indices[chunk]
        is_private[occurrences[chunk][is_in_other_line]] = False
    return is_private


def _find_count_cutoff(tables: list[_NgramTable], max_ngrams: int) -> int:
    """Return the minimum count to keep. It is the same for all orders, so every context and suffix is kept too."""
    min_count = 1
    while sum(np.count_nonzero(table.counts >= min_count) for table in tables[1:]) > max_ngrams:
        min_count += 1
    return min_count


def _compute_discounted_probabilities(table: _NgramTable, higher_table: _NgramTable | None, indices: Ints) -> Floats:
    """Return the probabilities of the n-grams at `indices`, before interpolation with the lower order."""
    counts = table.counts
    if higher_table:
        # Lower orders use continuation counts. An n-gram that starts a line has none, and keeps its raw count.
        continuation_counts = np.bincount(higher_table.suffixes, minlength=len(counts)).astype(np.int32)
        counts = np.where(continuation_counts > 0, continuation_counts, counts)
    # The discounts D1, D2 and D3+, estimated from the counts of counts.
    count_of_counts = 1.0 + np.array([np.count_nonzero(counts == count) for count in range(5)])
    base_discount = count_of_counts[1] / (count_of_counts[1] + 2 * count_of_counts[2])
    low_counts = np.arange(1, 4)
    estimates = low_counts - (low_counts + 1) * base_discount * count_of_counts[2:5] / count_of_counts[1:4]
    discounts = np.r_[0, estimates.clip(0.1 * low_counts, 0.95 * low_counts)]
    # The n-grams of a context are contiguous.
    cumulative_counts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=cumulative_counts[1:])
    contexts = table.contexts[indices]
    context_totals = cumulative_counts[np.searchsorted(table.contexts, contexts, "right")]
    context_totals -= cumulative_counts[np.searchsorted(table.contexts, contexts)]
    probabilities: Floats = (counts[indices] - discounts[counts[indices].clip(max=3)]) / context_totals
    return probabilities
