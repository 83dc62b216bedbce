"""Tune the shallow fusion and rescoring weights on dev, and disable the components that do not reduce errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from buzzasr.decoding.ctc_beam_search import CtcBeamSearch, CtcFrames
from buzzasr.decoding.rescoring import NbestList, generate_ctc_nbest
from buzzasr.decoding.types import DEFAULT_EXTRA_BONUS, DEFAULT_LM_WEIGHT, RescoringWeights
from buzzasr.lm.ngram import NgramLM

type ErrorCounter = Callable[[int, str], int]
"""Maps a clip index and a hypothesis to its error count."""

# A component costs run time, so it must remove at least this fraction of the errors.
_MIN_RELATIVE_GAIN = 0.01
# Changes of the LM weight and the extra bonus of `RescoringWeights.create_default`.
_SEARCH_STEPS = ((0.2, 0.0), (-0.2, 0.0), (0.0, 0.7), (0.0, -0.7))
_MAX_SEARCH_COUNT = 8
_DECODER_WEIGHTS = (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4.5)
_LM_WEIGHTS = (0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.1, 1.5)
_BONUSES = np.arange(-1.5, 8, 0.3).round(1).tolist()
# The weights are normalised to this sum before the softmax over an n-best list.
_POSTERIOR_SCALE = 4


@dataclass(frozen=True)
class TuningResult:
    weights: RescoringWeights
    joint_texts: list[str]
    """The hypothesis under `weights` of each clip that was rescored."""
    decoder_texts: list[str]
    """The attention decoder's hypotheses for the same clips; empty for a CTC-only model."""


def tune_search_weights(
    characters: str, lm: NgramLM | None, clips: Sequence[CtcFrames], count_errors: ErrorCounter
) -> tuple[RescoringWeights, list[list[str]]]:
    """Run coordinate descent from the default weights. Return the best weights, and their n-best lists for `clips`."""

    @cache
    def run_search(weights: RescoringWeights) -> list[list[str]]:
        return generate_ctc_nbest(CtcBeamSearch(characters, lm, weights), clips)

    @cache
    def count_search_errors(lm_weight: float, extra_bonus: float) -> int:
        nbest_lists = run_search(RescoringWeights.create_default(lm, lm_weight, extra_bonus))
        return _sum_errors([texts[0] for texts in nbest_lists], count_errors)

    lm_weight = DEFAULT_LM_WEIGHT
    extra_bonus = DEFAULT_EXTRA_BONUS
    for weight_step, bonus_step in _SEARCH_STEPS:
        while run_search.cache_info().currsize < _MAX_SEARCH_COUNT:
            next_weight = round(lm_weight + weight_step, 1)
            next_bonus = round(extra_bonus + bonus_step, 1)
            if next_weight <= 0:
                break
            if count_search_errors(next_weight, next_bonus) >= count_search_errors(lm_weight, extra_bonus):
                break
            lm_weight = next_weight
            extra_bonus = next_bonus
    if not _is_improvement(count_search_errors(lm_weight, extra_bonus), count_search_errors(0.0, extra_bonus)):
        lm_weight = 0.0
    weights = RescoringWeights.create_default(lm, lm_weight, extra_bonus)
    return weights, run_search(weights)


def tune_rescoring_weights(
    search_weights: RescoringWeights,
    nbest_lists: Sequence[NbestList],
    decoder_texts: list[str],
    count_errors: ErrorCounter,
) -> TuningResult:
    """Complete `search_weights` by grid search. If rescoring is no better than `decoder_texts`, disable it."""
    weights = search_weights.model_copy(update=_minimize_expected_errors(nbest_lists, count_errors))
    joint_texts = [nbest.select_best(weights).text for nbest in nbest_lists]
    joint_errors = _sum_errors(joint_texts, count_errors)
    if not decoder_texts or _is_improvement(joint_errors, _sum_errors(decoder_texts, count_errors)):
        return TuningResult(weights, joint_texts, decoder_texts)
    weights = weights.model_copy(update={"head_proposes": False, "decoder_proposes": True})
    return TuningResult(weights, decoder_texts, decoder_texts)


def _minimize_expected_errors(nbest_lists: Sequence[NbestList], count_errors: ErrorCounter) -> dict[str, float]:
    """Return the rescoring fields of minimum Bayes risk, which overfits a small dev set less than the 1-best errors."""
    grid = np.array([(1, *point) for point in product(_DECODER_WEIGHTS, _LM_WEIGHTS, _BONUSES)])
    scales = _POSTERIOR_SCALE / grid[:, :3].sum(axis=1)
    # Row 0 is without the attention decoder's hypothesis, and row 1 with it.
    risks = np.zeros((2, len(grid)))
    for index, nbest in enumerate(nbest_lists):
        error_counts = np.array([count_errors(index, text) for text in nbest.texts])
        logits = nbest.build_score_matrix() @ grid.T * scales
        for risk, size in zip(risks, (nbest.ctc_text_count, len(nbest.texts)), strict=True):
            posteriors = np.exp(logits[:size] - logits[:size].max(axis=0))
            risk += error_counts[:size] @ posteriors / posteriors.sum(axis=0)

    uses_decoder_hypothesis = np.broadcast_to([[False], [True]], risks.shape)
    uses_decoder_score = grid[:, 1] > 0
    uses_lm_score = grid[:, 2] > 0
    is_allowed = np.ones(risks.shape, bool)
    for uses_component in (uses_decoder_hypothesis, uses_decoder_score, uses_lm_score):
        if not _is_improvement(risks[is_allowed].min(), risks[is_allowed & ~uses_component].min()):
            is_allowed &= ~uses_component
    row, grid_index = np.unravel_index(np.where(is_allowed, risks, np.inf).argmin(), risks.shape)
    _, decoder_weight, lm_weight, bonus = grid[grid_index].tolist()
    return {"decoder": decoder_weight, "ngram": lm_weight, "bonus": bonus, "decoder_proposes": bool(row)}


def _is_improvement(error_count: float, baseline_error_count: float) -> bool:
    return error_count < (1 - _MIN_RELATIVE_GAIN) * baseline_error_count


def _sum_errors(texts: Sequence[str], count_errors: ErrorCounter) -> int:
    return sum(count_errors(index, text) for index, text in enumerate(texts))
