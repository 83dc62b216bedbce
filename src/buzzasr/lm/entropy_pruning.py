"""Shrink an n-gram model by removing the n-grams that backoff predicts best (Seymore and Rosenfeld, 1996)."""

from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np

from buzzasr.lm.ngram import NgramLM
from buzzasr.lm.pruning import prune_private_ngrams


def list_order_ranges(lm: NgramLM) -> list[slice]:
    """Return the states of the unigrams, of the bigrams, and so on."""
    return list(starmap(slice, pairwise(lm.find_order_offsets().tolist())))


def prune_to_size(lm: NgramLM, max_ngrams: int) -> NgramLM:
    """Return `lm` with at most `max_ngrams` n-grams, or with only its unigrams if they are more."""
    if len(lm.keys) <= max_ngrams:
        return lm
    contexts = lm.keys // len(lm.counts)
    unigrams, *higher_orders = list_order_ranges(lm)
    log_probs = lm.log_probs.astype(np.float32)
    joint_probabilities = np.ones(len(contexts))
    # Kneser-Ney unigrams have continuation probabilities, and not frequencies.
    joint_probabilities[unigrams] = lm.counts / lm.counts.sum()
    for states in higher_orders:
        joint_probabilities[states] = joint_probabilities[contexts[states]] * np.exp(log_probs[states])
    gains = joint_probabilities * (log_probs - lm.backoffs[contexts] - log_probs[lm.suffixes])
    # The context and the suffix of a kept n-gram must be kept too.
    for states in reversed(higher_orders):
        np.maximum.at(gains, contexts[states], gains[states].copy())
        np.maximum.at(gains, lm.suffixes[states], gains[states].copy())
    is_pruned = gains <= np.sort(np.r_[np.full(unigrams.stop, np.inf), gains[unigrams.stop :]])[-max_ngrams - 1]
    is_pruned[: unigrams.stop] = False
    pruned = prune_private_ngrams(replace(lm, is_private=is_pruned))
    return replace(pruned, is_private=None if lm.is_private is None else lm.is_private[~is_pruned])
