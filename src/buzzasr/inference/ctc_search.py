"""Run the CTC beam searches of a model, for clips that may each have their own hotwords."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from uuid import uuid4

import numpy as np

from buzzasr.decoding.ctc_beam_search import CtcBeamSearch, CtcFrames
from buzzasr.decoding.fusion import ContextBias, compute_bias_scores
from buzzasr.decoding.hotwords import build_hotword_automaton
from buzzasr.decoding.rescoring import generate_ctc_nbest
from buzzasr.decoding.types import RescoringWeights
from buzzasr.lm.ngram import NgramLM
from buzzasr.utils.arrays import Floats

type Hotwords = tuple[str, ...]
"""Spelled in the model's alphabet."""

_CACHED_SEARCH_COUNT = 32


@dataclass(frozen=True, eq=False)
class SearchConfig:
    """A model's alphabet, LM and weights, and the context that applies to all clips."""

    characters: str
    lm: NgramLM | None
    weights: RescoringWeights
    hotwords: Hotwords = ()
    domain_lm: NgramLM | None = None


class CtcSearcher:
    """Thread-safe. Clips with the same hotwords are searched together, and the latest searches are kept for reuse."""

    def __init__(self, config: SearchConfig) -> None:
        self.config = config
        self.id = uuid4()
        # They do not refer to `self`, since a cycle would keep the LM in memory until the next garbage collection.
        self._get_bias = lru_cache(_CACHED_SEARCH_COUNT)(partial(_build_bias, config))
        self._get_search = lru_cache(_CACHED_SEARCH_COUNT)(partial(_build_search, config, self._get_bias))

    def is_biased(self, hotwords: Hotwords) -> bool:
        """Return whether any context applies to a clip that has `hotwords`."""
        return bool(hotwords or self.config.hotwords or self.config.domain_lm)

    def generate_nbest(self, clips: Sequence[CtcFrames], hotwords: Sequence[Hotwords], size: int) -> list[list[str]]:
        """Return at most `size` texts for each of `clips`, the best first."""
        nbest_lists: dict[int, list[str]] = {}
        for group_hotwords, indices in _group_by_hotwords(range(len(clips)), hotwords).items():
            group_lists = generate_ctc_nbest(self._get_search(group_hotwords), [clips[i] for i in indices], size)
            nbest_lists.update(zip(indices, group_lists, strict=True))
        return [nbest_lists[index] for index in range(len(clips))]

    def compute_bias_scores(self, hotwords: Sequence[Hotwords], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        """Return the bias score of each text of the biased clips. The keys of `texts` index `hotwords`."""
        scores: dict[int, Floats] = {}
        biased_indices = (index for index in texts if self.is_biased(hotwords[index]))
        for group_hotwords, indices in _group_by_hotwords(biased_indices, hotwords).items():
            group_texts = [text for index in indices for text in texts[index]]
            bias = self._get_bias(group_hotwords)
            group_scores = compute_bias_scores(group_texts, self.config.lm, self.config.weights, bias)
            boundaries = np.cumsum([len(texts[index]) for index in indices[:-1]], dtype=int)
            scores.update(zip(indices, np.split(group_scores, boundaries), strict=True))
        return scores


def _build_bias(config: SearchConfig, clip_hotwords: Hotwords) -> ContextBias:
    hotwords = sorted({*config.hotwords, *clip_hotwords})
    if not hotwords:
        return ContextBias(domain_lm=config.domain_lm)
    automaton = build_hotword_automaton(hotwords, config.characters, config.lm, config.weights.search_ngram)
    return ContextBias(automaton, config.domain_lm)


def _build_search(
    config: SearchConfig, get_bias: Callable[[Hotwords], ContextBias], hotwords: Hotwords
) -> CtcBeamSearch:
    return CtcBeamSearch(config.characters, config.lm, config.weights, get_bias(hotwords))


def _group_by_hotwords(indices: Iterable[int], hotwords: Sequence[Hotwords]) -> dict[Hotwords, list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[hotwords[index]].append(index)
    return groups
