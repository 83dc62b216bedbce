"""The CTC topology composed with the n-gram model, as a weighted FST for sherpa-onnx's decoder.

A node is an n-gram context together with the last CTC token, and has three states. The token state repeats that token,
and the blank state follows it. Both have an epsilon arc to the LM state, which has an arc for each continuation and an
epsilon arc for backoff. A doubled token needs a blank, so only the blank state has an arc for the node's own token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from buzzasr.decoding.types import BLANK, RescoringWeights
from buzzasr.lm.ngram import (
    BOUNDARY_SYMBOL,
    FIRST_CHARACTER_SYMBOL,
    LINE_START_STATE,
    ROOT_STATE,
    NgramLM,
    encode_symbols,
)
from buzzasr.utils.arrays import Floats, Ints

# An arc's input label is its CTC token plus 1, so this token gives the label 0.
_EPSILON = -1
_BLANK_STATE, _TOKEN_STATE, _LM_STATE = range(3)
_STATES_PER_NODE = 3
# The unigram arcs are shared in blocks of this size, since each token's node needs all of them but its own.
_TOKENS_PER_BLOCK = 32


@dataclass(frozen=True)
class _Arcs:
    """Arrays that broadcast to one element for each arc."""

    sources: ArrayLike
    targets: ArrayLike
    tokens: ArrayLike
    costs: ArrayLike = 0.0


def write_ctc_fst(characters: str, lm: NgramLM, weights: RescoringWeights, path: Path) -> None:
    """Write an OpenFst file whose costs are those of `CtcBeamSearch`, except that backoff is always allowed."""
    import kaldifst

    graph = _DecodingGraph(characters, lm, weights)
    lines = []
    for arcs in graph.generate_arcs():
        columns = (column.tolist() for column in np.broadcast_arrays(*vars(arcs).values()))
        lines += [
            f"{source} {target} {token + 1} 0 {cost:.3f}" for source, target, token, cost in zip(*columns, strict=True)
        ]
    lines += [f"{state} {cost:.3f}" for state, cost in zip(*graph.list_final_states(), strict=True)]
    # The source of the first arc is the start state.
    if not kaldifst.compile("\n".join(lines) + "\n").write(str(path)):
        raise OSError(f"{path.name} cannot be written")


class _DecodingGraph:
    """Node 0 starts a line. The next nodes are the tokens, with no longer context. The rest are n-grams."""

    def __init__(self, characters: str, lm: NgramLM, weights: RescoringWeights) -> None:
        self._lm = lm
        self._lm_weight = weights.search_ngram
        # The blank stands for the line boundary.
        alphabet = "\n" + characters
        self._symbols = encode_symbols(alphabet, lm.alphabet).astype(np.int64)
        is_scored = np.array([bool(lm.prepare_text(character)) for character in alphabet])
        self._bonuses = np.zeros(len(alphabet))
        rarities = lm.compute_rarities(alphabet)
        self._bonuses[is_scored] = weights.search_bonus + self._lm_weight * weights.rarity * rarities
        self._scored_tokens = np.flatnonzero(is_scored)[1:]
        self._unscored_tokens = np.flatnonzero(~is_scored)

        token_by_symbol = np.full(len(lm.counts), BLANK)
        token_by_symbol[self._symbols] = np.arange(len(alphabet))
        token_by_symbol[:FIRST_CHARACTER_SYMBOL] = BLANK
        self._contexts, last_symbols = np.divmod(lm.keys, len(lm.counts))
        self._last_tokens = token_by_symbol[last_symbols]
        self._is_longer_ngram = (self._contexts > ROOT_STATE) & (self._last_tokens != BLANK)
        has_continuations = np.isin(np.arange(len(lm.keys)), self._contexts[self._is_longer_ngram]) | (lm.backoffs != 0)
        context_states = np.flatnonzero(self._is_longer_ngram & has_continuations)
        unigram_states = LINE_START_STATE + self._symbols
        self._lm_states = np.r_[unigram_states, context_states]
        self._node_tokens = np.r_[np.arange(len(alphabet)), self._last_tokens[context_states]]
        self._nodes = np.arange(len(self._lm_states))
        self._node_by_lm_state = np.full(len(lm.keys), -1)
        self._node_by_lm_state[self._lm_states] = self._nodes
        self._context_nodes = self._nodes[len(alphabet) :]

    def generate_arcs(self) -> Iterator[_Arcs]:
        blank_states, token_states, lm_states = self._list_states(self._nodes)
        yield _Arcs(blank_states, blank_states, BLANK)
        yield _Arcs(blank_states, lm_states, _EPSILON)
        yield _Arcs(token_states[1:], token_states[1:], self._node_tokens[1:])
        yield _Arcs(token_states[1:], blank_states[1:], BLANK)
        yield _Arcs(token_states[1:], lm_states[1:], _EPSILON)
        # A space that the model ignores keeps the context.
        for token in self._unscored_tokens:
            yield _Arcs(blank_states, blank_states, token)
            yield _Arcs(token_states[1:], blank_states[1:], token)

        nodes = self._nodes[np.isin(self._node_tokens, self._scored_tokens)]
        yield self._create_token_arcs(blank_states[nodes], self._lm_states[nodes], self._node_tokens[nodes])
        ngrams = np.flatnonzero(self._is_longer_ngram & (self._node_by_lm_state[self._contexts] >= 0))
        nodes = self._node_by_lm_state[self._contexts[ngrams]]
        tokens = self._last_tokens[ngrams]
        is_new = tokens != self._node_tokens[nodes]
        yield self._create_token_arcs(lm_states[nodes[is_new]], self._lm_states[nodes[is_new]], tokens[is_new])

        backoff_costs = -self._lm_weight * self._lm.backoffs[self._lm_states].astype(np.float64)
        nodes = self._context_nodes
        suffix_nodes = self._find_nodes(self._lm.suffixes[self._lm_states[nodes]], self._node_tokens[nodes])
        yield _Arcs(lm_states[nodes], lm_states[suffix_nodes], _EPSILON, backoff_costs[nodes])
        yield from self._generate_unigram_arcs(lm_states, backoff_costs)

    def list_final_states(self) -> tuple[list[int], list[float]]:
        """Return the states in which a line may end, and the cost of its end."""
        _, log_probs = self._lm.advance_states(self._lm_states, np.full_like(self._lm_states, BOUNDARY_SYMBOL))
        blank_states, token_states, _ = self._list_states(self._nodes)
        costs = -self._lm_weight * log_probs
        return np.r_[blank_states, token_states[1:]].tolist(), np.r_[costs, costs[1:]].tolist()

    def _generate_unigram_arcs(self, lm_states: Ints, backoff_costs: Floats) -> Iterator[_Arcs]:
        """Connect each node without a longer context to every token but its own."""
        tokens = self._scored_tokens
        blocks = tokens // _TOKENS_PER_BLOCK
        block_states = _STATES_PER_NODE * len(self._nodes) + blocks
        yield self._create_token_arcs(block_states, np.full_like(tokens, ROOT_STATE), tokens)
        for node in [BLANK, *tokens]:
            is_in_own_block = blocks == node // _TOKENS_PER_BLOCK
            yield _Arcs(lm_states[node], np.unique(block_states[~is_in_own_block]), _EPSILON, backoff_costs[node])
            neighbours = tokens[is_in_own_block & (tokens != node)]
            roots = np.full_like(neighbours, ROOT_STATE)
            yield self._create_token_arcs(lm_states[node], roots, neighbours, backoff_costs[node])

    def _create_token_arcs(self, sources: ArrayLike, lm_states: Ints, tokens: Ints, extra_cost: float = 0.0) -> _Arcs:
        next_states, log_probs = self._lm.advance_states(lm_states, self._symbols[tokens])
        _, targets, _ = self._list_states(self._find_nodes(next_states, tokens))
        return _Arcs(sources, targets, tokens, extra_cost - self._lm_weight * log_probs - self._bonuses[tokens])

    def _find_nodes(self, lm_states: Ints, tokens: Ints) -> Ints:
        """Return the node of the longest suffix of each of `lm_states`, which end in `tokens`."""
        nodes = tokens.copy()
        pending = np.arange(len(tokens))
        while len(pending):
            candidates = self._node_by_lm_state[lm_states]
            is_context = candidates >= len(self._symbols)
            nodes[pending[is_context]] = candidates[is_context]
            has_suffix = ~is_context & (lm_states != ROOT_STATE)
            pending = pending[has_suffix]
            lm_states = self._lm.suffixes[lm_states[has_suffix]]
        return nodes

    @staticmethod
    def _list_states(nodes: Ints) -> list[Ints]:
        return [_STATES_PER_NODE * nodes + offset for offset in (_BLANK_STATE, _TOKEN_STATE, _LM_STATE)]
