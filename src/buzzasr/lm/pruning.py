"""Remove the n-grams from which a single line of the training text could be reconstructed."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from buzzasr.lm.ngram import ROOT_STATE, NgramLM
from buzzasr.utils.arrays import Floats, Ints

# `NgramLM.advance_states` treats a log backoff weight of exactly 0 as a context without continuations.
_SMALLEST_LOG_WEIGHT = 1e-4


def prune_private_ngrams(lm: NgramLM) -> NgramLM:
    """Return `lm` without the n-grams that `is_private` flags, with backoff weights that normalise it again.

    An n-gram that occurs in several lines has a context and a suffix that do too, so the result is a valid model.
    """
    assert lm.is_private is not None
    symbol_count = len(lm.counts)
    contexts, symbols = np.divmod(lm.keys, symbol_count)
    kept_states = np.flatnonzero(~lm.is_private)
    keys = np.searchsorted(kept_states, contexts[kept_states]) * symbol_count + symbols[kept_states]
    keys[ROOT_STATE] = lm.keys[ROOT_STATE]
    return replace(
        lm,
        keys=keys,
        log_probs=lm.log_probs[kept_states],
        backoffs=_compute_backoffs(lm, contexts, lm.is_private)[kept_states].astype(np.float16),
        suffixes=np.searchsorted(kept_states, lm.suffixes[kept_states]).astype(np.int32),
        is_private=np.zeros(len(keys), bool),
    )


def _compute_backoffs(lm: NgramLM, contexts: Ints, is_pruned: NDArray[np.bool_]) -> Floats:
    """Return the log backoff weights after each context gives the mass of its pruned n-grams to its suffix."""

    def sum_by_context(values: Floats, mask: NDArray[np.bool_]) -> Floats:
        return np.bincount(contexts[mask], values[mask], len(contexts)).astype(np.float64)

    is_kept = ~is_pruned & (contexts >= 0)
    probabilities = np.exp(lm.log_probs.astype(np.float64))
    suffix_probabilities = probabilities[lm.suffixes]
    weights = np.exp(lm.backoffs.astype(np.float64))
    pruned_suffix_mass = sum_by_context(suffix_probabilities, is_pruned)
    released_mass = (sum_by_context(probabilities, is_pruned) - weights * pruned_suffix_mass).clip(min=0)
    # Probabilities are stored in half precision, so the subtraction alone could reach 0.
    backoff_mass = np.maximum(1 - sum_by_context(suffix_probabilities, is_kept), pruned_suffix_mass).clip(min=1e-12)
    log_weights = np.log(weights + released_mass / backoff_mass)
    log_weights[np.abs(log_weights) < _SMALLEST_LOG_WEIGHT] = _SMALLEST_LOG_WEIGHT
    backoffs: Floats = np.where(sum_by_context(probabilities, is_kept) > 0, log_weights, 0)
    return backoffs
