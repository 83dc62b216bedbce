"""Contextual biasing: an Aho-Corasick automaton that rewards hotwords, and takes back the reward of a partial match."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import regex

from buzzasr.lm.ngram import FIRST_CHARACTER_SYMBOL, ROOT_STATE, NgramLM, encode_symbols, to_code_points
from buzzasr.text.scripts import UNSPACED
from buzzasr.utils.arrays import Floats, Ints

# Costs and rewards are in nats.
_LIST_COST = 3.0
_LIST_SIZE_WEIGHT = 0.5
_UNIGRAM_WEIGHT = 0.2
_UNIGRAM_WEIGHT_WITHOUT_LM = 0.7
# Even a short hotword gets back this share of its cost.
_MIN_REWARD_SHARE = 0.2
_MAX_REWARD = 30.0
# A partial match may fail, so it must not push the other texts out of the beam.
_MAX_PARTIAL_REWARD = 7.0
# The share of a reward that depends on each of the two word boundaries.
_BOUNDARY_SHARE = 0.3
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED}]")
_PUNCTUATION = regex.compile(r"\p{P}")


class HotwordAutomaton:
    """Matches hotwords from left to right, the longest first and without overlaps.

    `prefix_rewards` has, for each hotword, the reward of each of its prefixes. The last is that of the hotword.
    """

    def __init__(self, prefix_rewards: Mapping[str, Sequence[float]]) -> None:
        self._characters = set("".join(prefix_rewards))
        self._alphabet = to_code_points("".join(sorted(self._characters)))
        self._symbol_count = FIRST_CHARACTER_SYMBOL + len(self._alphabet)
        rewards = {"": 0.0}
        for hotword, hotword_rewards in prefix_rewards.items():
            for length, reward in enumerate(hotword_rewards, 1):
                rewards[hotword[:length]] = max(reward, rewards.get(hotword[:length], reward))
        # In this order, the keys ascend, and each state follows its parent and its failure state.
        prefixes = sorted(sorted(rewards), key=len)
        states = {prefix: state for state, prefix in enumerate(prefixes)}
        parents = np.array([states[prefix[:-1]] for prefix in prefixes])
        last_symbols = self.encode_symbols("".join(prefix[-1] for prefix in prefixes[1:]))
        self._keys = np.r_[-1, parents[1:] * self._symbol_count + last_symbols]
        self._rewards = np.array([rewards[prefix] for prefix in prefixes], np.float32)
        # Where a match continues after a mismatch, and the rewards of the hotwords that are complete before that.
        self._failure_states = np.full(len(prefixes), ROOT_STATE)
        self._kept_rewards = np.zeros(len(prefixes), np.float32)
        is_hotword = np.array([prefix in prefix_rewards for prefix in prefixes])
        self._kept_rewards[is_hotword] = self._rewards[is_hotword]
        self.initial_state = states.get(" ", ROOT_STATE)
        # The space that ends a hotword can also begin the next one.
        self._failure_states[is_hotword & [prefix.endswith(" ") for prefix in prefixes]] = self.initial_state
        lengths = np.array([len(prefix) for prefix in prefixes])
        for length in range(2, lengths[-1] + 1):
            [level] = ((lengths == length) & ~is_hotword).nonzero()
            failure_states, kept_rewards = self._follow_arcs(
                self._failure_states[parents[level]], last_symbols[level - 1]
            )
            self._failure_states[level] = failure_states
            self._kept_rewards[level] = self._kept_rewards[parents[level]] + kept_rewards
        self.state_count = len(prefixes)

    def encode_symbols(self, text: str) -> Ints:
        """Return the symbol of each character. Punctuation that no hotword has is a word boundary, like a space."""
        text = _PUNCTUATION.sub(lambda mark: mark[0] if mark[0] in self._characters else " ", text)
        return encode_symbols(text, self._alphabet)

    def advance_states(self, states: Ints, symbols: Ints) -> tuple[Ints, Floats]:
        """Return the state after each of `symbols`, and the change of the reward. A line break ends all matches."""
        next_states, kept_rewards = self._follow_arcs(states, symbols)
        return next_states, kept_rewards + self._rewards[next_states] - self._rewards[states]

    def _follow_arcs(self, states: Ints, symbols: Ints) -> tuple[Ints, Floats]:
        """Return the next states, and the rewards of the hotwords that the failure transitions have completed."""
        keys = states * self._symbol_count + symbols
        next_states = self._keys[:-1].searchsorted(keys)
        is_miss = self._keys[next_states] != keys
        next_states[is_miss] = ROOT_STATE
        kept_rewards = np.zeros(len(states), np.float32)
        [failures] = (is_miss & (states != ROOT_STATE)).nonzero()
        if len(failures):
            failed_states = states[failures]
            next_states[failures], rewards = self._follow_arcs(self._failure_states[failed_states], symbols[failures])
            kept_rewards[failures] = self._kept_rewards[failed_states] + rewards
        return next_states, kept_rewards


def build_hotword_automaton(
    hotwords: Sequence[str], characters: str, lm: NgramLM | None, lm_weight: float
) -> HotwordAutomaton:
    """Reward `hotwords`, which are spelled in `characters`, for a search that applies `lm` with `lm_weight`.

    As in a class-based LM, a hotword gets back what the LM charges for it, and pays for being one of the list. So an
    unlikely name gets a large reward and a common word a small one, however many characters a script needs for them.
    """
    list_cost = _LIST_COST + _LIST_SIZE_WEIGHT * math.log(len(hotwords))
    prefix_rewards: dict[str, list[float]] = {}
    for hotword, costs in zip(hotwords, _compute_character_costs(hotwords, characters, lm, lm_weight), strict=True):
        prefix_costs = costs.cumsum()
        rewards = np.maximum(prefix_costs - list_cost, _MIN_REWARD_SHARE * prefix_costs).clip(max=_MAX_REWARD)
        prefix_rewards |= _add_word_boundaries(hotword, rewards)
    return HotwordAutomaton(prefix_rewards)


def _compute_character_costs(
    hotwords: Sequence[str], characters: str, lm: NgramLM | None, lm_weight: float
) -> list[Floats]:
    """Return the weighted cost of each character in the LM and in the CTC head's prior, taken to be the unigrams."""
    unigram_weight = _UNIGRAM_WEIGHT if lm and lm_weight else _UNIGRAM_WEIGHT_WITHOUT_LM
    if not lm:
        return [np.full(len(hotword), unigram_weight * math.log(len(characters))) for hotword in hotwords]
    texts = list(map(lm.prepare_text, hotwords))
    log_probs = np.concatenate(lm.score_characters(texts, ROOT_STATE))
    is_scored = lm.find_scored_characters("".join(hotwords))
    costs = np.zeros(len(is_scored))
    costs[is_scored] = unigram_weight * lm.compute_unigram_nll("".join(texts)) - lm_weight * log_probs
    return np.split(costs, np.cumsum([len(hotword) for hotword in hotwords[:-1]], dtype=int))


def _add_word_boundaries(hotword: str, rewards: Floats) -> dict[str, list[float]]:
    """Return the prefix rewards of `hotword` with and without each boundary, so that it can have affixes too."""
    if _UNSPACED_CHARACTER.search(hotword):
        return {hotword: _limit_partial_rewards(rewards)}
    prefix_rewards = {}
    for start, share in (("", 1 - 2 * _BOUNDARY_SHARE), (" ", 1 - _BOUNDARY_SHARE)):
        start_rewards = [0.0] * len(start) + _limit_partial_rewards(share * rewards)
        prefix_rewards[start + hotword] = start_rewards
        for end in " \n":
            prefix_rewards[start + hotword + end] = [*start_rewards, (share + _BOUNDARY_SHARE) * rewards.item(-1)]
    return prefix_rewards


def _limit_partial_rewards(rewards: Floats) -> list[float]:
    return [*rewards[:-1].clip(max=_MAX_PARTIAL_REWARD).tolist(), rewards.item(-1)]
