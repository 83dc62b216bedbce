"""A character n-gram language model with backoff, as a finite-state automaton with vectorised transitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from buzzasr.utils.arrays import Floats, Ints

# Symbols: the line boundary, any character outside the alphabet, and then the alphabet.
BOUNDARY_SYMBOL = 0
UNKNOWN_SYMBOL = 1
FIRST_CHARACTER_SYMBOL = 2
# States: the empty context, and then each unigram.
ROOT_STATE = 0
LINE_START_STATE = 1 + BOUNDARY_SYMBOL

_MAX_RARITY = 4.0

type Transition = Callable[[Ints, Ints], tuple[Ints, Floats]]
"""Maps the states of a weighted automaton, and a symbol for each, to the next states and the symbols' scores."""


def to_code_points(text: str) -> Ints:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def encode_symbols(text: str, alphabet: Ints) -> Ints:
    """Return the symbol of each character of `text`. A line break becomes `BOUNDARY_SYMBOL`."""
    code_points = to_code_points(text)
    table = np.full(1 + max(code_points.max(initial=0), alphabet.max(initial=ord("\n"))), UNKNOWN_SYMBOL, np.int32)
    table[alphabet] = FIRST_CHARACTER_SYMBOL + np.arange(len(alphabet))
    table[ord("\n")] = BOUNDARY_SYMBOL
    return table[code_points]


def compute_entropy(counts: Ints) -> float:
    """Return the entropy of the unigram distribution, in nats."""
    probabilities = counts[counts > 0] / counts.sum()
    return float(-probabilities @ np.log(probabilities))


@dataclass(frozen=True)
class NgramLM:
    """Each n-gram is a state, which indexes `keys`, `log_probs`, `backoffs` and `suffixes`. Field names are stored."""

    alphabet: Ints
    """Code points. If the space is not among them, the model ignores spaces."""
    keys: Ints
    """Ascending: the state of an n-gram's context times the number of symbols, plus its last symbol."""
    log_probs: Floats
    backoffs: Floats
    """The log backoff weight of an n-gram as a context."""
    suffixes: Ints
    """The state to back off to: the n-gram without its first symbol."""
    counts: Ints
    """The unigram count of each symbol in the training text."""
    is_private: NDArray[np.bool_] | None = None
    """Whether an n-gram occurs in exactly one private line and in no other line. Model format 2 did not record it."""

    @classmethod
    def load(cls, path: Path) -> NgramLM:
        return cls(**load_file(path))

    def get_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return the arrays that `load` reads."""
        return {name: values for name, values in vars(self).items() if values is not None}

    @property
    def includes_spaces(self) -> bool:
        return ord(" ") in self.alphabet

    @property
    def entropy(self) -> float:
        return compute_entropy(self.counts)

    def find_order_offsets(self) -> Ints:
        """Return the first state of each order from 1 up, followed by the number of states."""
        offsets = [1 + ROOT_STATE]
        while offsets[-1] < len(self.keys):
            offsets.append(int(self.keys.searchsorted(offsets[-1] * len(self.counts))))
        return np.array(offsets)

    def compute_unigram_nll(self, text: str) -> Floats:
        """Return the negative unigram log probability of each character of `prepare_text(text)`."""
        counts = self.counts[encode_symbols(self.prepare_text(text), self.alphabet)]
        nll: Floats = -np.log((counts + 1) / self.counts.sum())
        return nll

    def compute_rarities(self, text: str) -> Floats:
        """Return `compute_unigram_nll(text)` minus the unigram entropy, capped at `_MAX_RARITY` nats."""
        return (self.compute_unigram_nll(text) - self.entropy).clip(max=_MAX_RARITY)

    def advance_states(self, states: Ints, symbols: Ints) -> tuple[Ints, Floats]:
        """Return the state after each of `symbols`, and the symbol's log probability."""
        ngrams, log_probs = self._find_longest_ngrams(states, symbols)
        # A context without continuations always backs off, so it is replaced by its suffix now.
        return np.where(self.backoffs[ngrams] == 0, self.suffixes[ngrams], ngrams), log_probs

    def _find_longest_ngrams(self, states: Ints, symbols: Ints) -> tuple[Ints, Floats]:
        keys = states * np.int64(len(self.counts)) + symbols
        # Without the last key, the result is always a valid index.
        ngrams = self.keys[:-1].searchsorted(keys)
        log_probs = self.log_probs[ngrams].astype(np.float32)
        [misses] = (self.keys[ngrams] != keys).nonzero()
        if len(misses):
            contexts = states[misses]
            ngrams[misses], suffix_log_probs = self._find_longest_ngrams(self.suffixes[contexts], symbols[misses])
            log_probs[misses] = suffix_log_probs + self.backoffs[contexts]
        return ngrams, log_probs

    def prepare_text(self, text: str) -> str:
        """Return the characters of `text` that the model scores."""
        return text if self.includes_spaces else text.replace(" ", "")

    def find_scored_characters(self, text: str) -> NDArray[np.bool_]:
        """Return whether `prepare_text` keeps each character of `text`."""
        is_scored: NDArray[np.bool_] = (to_code_points(text) != ord(" ")) | self.includes_spaces
        return is_scored

    def score_lines(self, lines: Sequence[str]) -> Floats:
        """Return the log probability of each line, including its end."""
        texts = [self.prepare_text(line) + "\n" for line in lines]
        return np.array([log_probs.sum() for log_probs in self.score_characters(texts, LINE_START_STATE)])

    def score_characters(self, texts: Sequence[str], initial_state: int) -> list[Floats]:
        """Return the log probability of each character of each of `texts`, which `prepare_text` has returned."""
        symbols = encode_symbols("".join(texts), self.alphabet)
        return run_automaton(self.advance_states, initial_state, symbols, [len(text) for text in texts])


def run_automaton(
    advance_states: Transition, initial_state: int, symbols: Ints, lengths: Sequence[int]
) -> list[Floats]:
    """Return the score of each symbol of each sequence. `symbols` is the concatenation of sequences of `lengths`."""
    length_array = np.array(lengths, np.int64)
    offsets = length_array.cumsum() - length_array
    states = np.full(len(lengths), initial_state)
    scores = np.zeros(len(symbols))
    for position in range(max(lengths, default=0)):
        [active] = (length_array > position).nonzero()
        indices = offsets[active] + position
        states[active], scores[indices] = advance_states(states[active], symbols[indices])
    return [scores[offset : offset + length] for offset, length in zip(offsets.tolist(), lengths, strict=True)]
