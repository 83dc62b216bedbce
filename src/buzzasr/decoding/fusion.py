"""Shallow fusion: the scores that the LM, a domain LM and hotwords add to a CTC path, as one weighted automaton."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from buzzasr.decoding.hotwords import HotwordAutomaton
from buzzasr.decoding.types import DEFAULT_LM_WEIGHT, RescoringWeights
from buzzasr.lm.ngram import LINE_START_STATE, NgramLM, Transition, encode_symbols, run_automaton
from buzzasr.utils.arrays import Floats, Ints

HASH_MULTIPLIER = np.int64(0x1E3779B97F4A7C15)

# The domain LM's share of a character's probability, if it knows less, as much or more of the context than the model's
# LM. With a constant share, a small text would dilute a model that was estimated from a large one.
_DOMAIN_SHARES = np.array([0.01, 0.15, 0.5])
# The alignments of a text are summed only until its token is recombined, so a state also has the last labels. With an
# LM, which may ignore spaces, it has whether each is a space. Without one, it has 7 bits of each.
_HISTORY_LENGTH_WITH_LM = 2
_HISTORY_LENGTH_WITHOUT_LM = 3
_HISTORY_CLASSES_WITHOUT_LM = 2**7
_CACHE_BITS = 16


@dataclass(frozen=True, eq=False)
class ContextBias:
    """What is known about the speech at recognition time."""

    hotwords: HotwordAutomaton | None = None
    domain_lm: NgramLM | None = None
    """It ignores spaces if the model's LM does."""


NO_BIAS = ContextBias()


class FusionScorer:
    """Scores labels: label n is character n - 1 of `characters`, and `end_label` ends the text."""

    def __init__(self, characters: str, lm: NgramLM | None, weights: RescoringWeights, bias: ContextBias) -> None:
        # The blank is never scored, so any character can represent it.
        label_text = f"\n{characters}\n"
        self.end_label = len(label_text) - 1
        self._lm_weight = weights.search_ngram if lm else 0
        self._lm = _LabelLM(lm, label_text) if lm and self._lm_weight else None
        self._domain_lm = _LabelLM(bias.domain_lm, label_text) if bias.domain_lm else None
        self._hotwords = bias.hotwords
        self._hotword_symbols = bias.hotwords.encode_symbols(label_text) if bias.hotwords else np.zeros(0, np.int64)
        is_space = np.array([character == " " for character in label_text])

        is_scored = lm.find_scored_characters(label_text) if lm else np.ones(len(label_text), bool)
        self._bonuses = np.float32(weights.search_bonus) * is_scored
        if lm:
            self._bonuses[is_scored] += self._lm_weight * weights.rarity * lm.compute_rarities(label_text)
        self._bonuses[self.end_label] = 0

        self._history_class_count = 2 if self._lm else _HISTORY_CLASSES_WITHOUT_LM
        self._history_classes = is_space if self._lm else np.arange(len(label_text))
        history_length = _HISTORY_LENGTH_WITH_LM if self._lm else _HISTORY_LENGTH_WITHOUT_LM
        # A state is the flat index of its components: the history, the LM, the domain LM and the hotwords.
        self._state_shape = (
            self._history_class_count**history_length,
            self._lm.state_count if self._lm else 1,
            self._domain_lm.state_count if self._domain_lm else 1,
            self._hotwords.state_count if self._hotwords else 1,
        )
        initial_components = (
            0,
            LINE_START_STATE if self._lm else 0,
            LINE_START_STATE if self._domain_lm else 0,
            self._hotwords.initial_state if self._hotwords else 0,
        )
        self.initial_state = int(np.ravel_multi_index(initial_components, self._state_shape))

    def advance_states(self, states: Ints, labels: Ints) -> tuple[Ints, Floats]:
        """Return the state after each of `labels`, and the label's score. `end_label` leads to state 0."""
        history: Ints
        lm_states: Ints
        domain_states: Ints
        hotword_states: Ints
        history, lm_states, domain_states, hotword_states = np.unravel_index(states, self._state_shape)
        history = (history * self._history_class_count + self._history_classes[labels]) % self._state_shape[0]
        scores = self._bonuses[labels]
        if self._domain_lm:
            lm_lengths = self._lm.get_context_lengths(lm_states) if self._lm else 0
            shares = _DOMAIN_SHARES[1 + np.sign(self._domain_lm.get_context_lengths(domain_states) - lm_lengths)]
        if self._lm:
            lm_states, lm_log_probs = self._lm.advance_states(lm_states, labels)
            scores += self._lm_weight * lm_log_probs
        if self._domain_lm:
            domain_states, domain_log_probs = self._domain_lm.advance_states(domain_states, labels)
            # Without the model's LM, the CTC head's prior is taken to be the unigram distribution.
            log_ratios = domain_log_probs - (lm_log_probs if self._lm else self._domain_lm.unigram_log_probs[labels])
            scores += (self._lm_weight or DEFAULT_LM_WEIGHT) * np.log(1 - shares + shares * np.exp(log_ratios))
        if self._hotwords:
            hotword_states, rewards = self._hotwords.advance_states(hotword_states, self._hotword_symbols[labels])
            scores += rewards
        states = np.ravel_multi_index((history, lm_states, domain_states, hotword_states), self._state_shape)
        states[labels == self.end_label] = 0
        return states, scores


class _LabelLM:
    """An LM over labels, where label n is character n of `label_text`. A space that it ignores has probability 1."""

    def __init__(self, lm: NgramLM, label_text: str) -> None:
        self._lm = lm
        self._symbols = encode_symbols(label_text, lm.alphabet)
        self._is_scored = lm.find_scored_characters(label_text)
        self._order_offsets = lm.find_order_offsets()
        self.state_count = len(lm.keys)
        self.unigram_log_probs = np.zeros(len(label_text), np.float32)
        self.unigram_log_probs[self._is_scored] = -lm.compute_unigram_nll(label_text)

    def get_context_lengths(self, states: Ints) -> Ints:
        return self._order_offsets.searchsorted(states, "right")

    def advance_states(self, states: Ints, labels: Ints) -> tuple[Ints, Floats]:
        [scored] = self._is_scored[labels].nonzero()
        states = states.copy()
        log_probs = np.zeros(len(states), np.float32)
        states[scored], log_probs[scored] = self._lm.advance_states(states[scored], self._symbols[labels[scored]])
        return states, log_probs


class TransitionCache(threading.local):
    """A direct-mapped cache of `transition` for each thread. A character spans several frames, so most lookups hit."""

    def __init__(self, transition: Transition) -> None:
        self._transition = transition
        self._keys = np.zeros(2**_CACHE_BITS, np.int64)
        self._states = np.zeros(2**_CACHE_BITS, np.int64)
        self._scores = np.zeros(2**_CACHE_BITS, np.float32)

    def advance_states(self, states: Ints, labels: Ints) -> tuple[Ints, Floats]:
        """Return `transition(states, labels)`. No label is 0."""
        keys = (states * HASH_MULTIPLIER + labels) * HASH_MULTIPLIER
        # These are signed, and a negative index counts from the end.
        slots = keys >> 64 - _CACHE_BITS
        next_states = self._states[slots]
        scores = self._scores[slots]
        [misses] = (self._keys[slots] != keys).nonzero()
        if len(misses):
            new_states, new_scores = self._transition(states[misses], labels[misses])
            next_states[misses] = new_states
            scores[misses] = new_scores
            slots = slots[misses]
            self._keys[slots] = keys[misses]
            self._states[slots] = new_states
            self._scores[slots] = new_scores
        return next_states, scores


def compute_bias_scores(
    texts: Sequence[str], lm: NgramLM | None, weights: RescoringWeights, bias: ContextBias
) -> Floats:
    """Return what `bias` adds to the score of each of `texts` in the search. They may have any characters."""
    characters = "".join(sorted(set().union(*texts)))
    label_by_character = {character: label for label, character in enumerate(f"{characters}\n", 1)}
    labels = np.array([label_by_character[character] for text in texts for character in f"{text}\n"])
    lengths = [len(text) + 1 for text in texts]

    def score_texts(scorer: FusionScorer) -> Floats:
        label_scores = run_automaton(scorer.advance_states, scorer.initial_state, labels, lengths)
        return np.array([scores.sum() for scores in label_scores])

    biased_scores = score_texts(FusionScorer(characters, lm, weights, bias))
    return biased_scores - score_texts(FusionScorer(characters, lm, weights, NO_BIAS))
