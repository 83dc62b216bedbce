"""Calibrated word confidences: a logistic regression on the CTC alignment and the LM, fitted on dev."""

from collections.abc import Callable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from buzzasr.decoding.types import BLANK, ConfidenceWeights
from buzzasr.decoding.word_timestamps import AlignmentInput, compute_label_confidences, find_spoken_characters
from buzzasr.lm.ngram import LINE_START_STATE, NgramLM
from buzzasr.text.normalization import TextNormalizer, split_words
from buzzasr.utils.arrays import Floats, Ints

type WordMarker = Callable[[int, list[str]], list[bool]]
"""Maps a clip index and the words of a hypothesis to whether each is correct."""

# With fewer, even the share of correct words would be uncertain by more than 0.05.
MIN_CALIBRATION_WORDS = 100

_L2_WEIGHT = 0.3
_NEWTON_STEP_COUNT = 25
# A character that the LM has never seen would outweigh all other features.
_MIN_LM_LOG_PROB = -12.0


def mark_correct_words(reference: str, words: Sequence[str], normalizer: TextNormalizer) -> list[bool]:
    """Return whether each of `words` is matched, as WER aligns them, or by its characters if spaces are ignored."""

    def split_units(text: str) -> list[str]:
        normalized = normalizer(text)
        return list(normalizer.get_cer_characters(normalized)) if normalizer.ignore_spaces else split_words(normalized)

    word_units = list(map(split_units, words))
    units = [unit for units_of_word in word_units for unit in units_of_word]
    word_indices = [index for index, units_of_word in enumerate(word_units) for _ in units_of_word]
    is_correct = [True] * len(words)
    for edit in Levenshtein.editops(units, split_units(reference)):
        # A missing character makes a word wrong, but a missing word does not make its neighbour wrong.
        if units and (edit.tag != "insert" or normalizer.ignore_spaces):
            is_correct[word_indices[min(edit.src_pos, len(units) - 1)]] = False
    return is_correct


def extract_word_features(
    lm: NgramLM | None, inputs: Sequence[AlignmentInput], alignments: Sequence[Ints | None]
) -> list[Floats | None]:
    """Return words x the fields of `ConfidenceWeights` for each CTC alignment, or None if it has failed."""
    peak_probabilities = compute_label_confidences(inputs, alignments)
    lm_log_probs = _score_characters(lm, [item.text for item in inputs])
    features: list[Floats | None] = []
    for index, (item, spans) in enumerate(zip(inputs, alignments, strict=True)):
        if spans is None:
            features.append(None)
            continue
        words = find_spoken_characters(item.text)
        columns = (
            np.ones(len(words)),
            peak_probabilities[index],
            np.log([len(indices) for indices in words]),
            np.log1p(_compute_path_costs(item, spans, words)),
            np.array([lm_log_probs[index][indices].mean() for indices in words]),
        )
        features.append(np.stack(columns, axis=1))
    return features


def fit_confidence_weights(features: Sequence[Floats], is_correct: Sequence[bool]) -> ConfidenceWeights | None:
    """Fit by Newton's method, with an L2 penalty. Return None for fewer than `MIN_CALIBRATION_WORDS`."""
    if len(features) < MIN_CALIBRATION_WORDS:
        return None
    matrix = np.array(features, np.float64)
    weights = np.zeros(matrix.shape[1])
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = _compute_sigmoid(matrix @ weights)
        gradient = matrix.T @ (probabilities - np.array(is_correct)) + _L2_WEIGHT * weights
        hessian = matrix.T * (probabilities * (1 - probabilities)) @ matrix + _L2_WEIGHT * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return ConfidenceWeights(**dict(zip(ConfidenceWeights.model_fields, weights.round(4).tolist(), strict=True)))


def compute_calibrated_confidences(
    weights: ConfidenceWeights, lm: NgramLM | None, inputs: Sequence[AlignmentInput], alignments: Sequence[Ints | None]
) -> list[Floats]:
    """Return the probability that each word is correct. It is 0 in a text that could not be aligned."""
    coefficients = np.array(list(weights.model_dump().values()))
    return [
        np.zeros(len(find_spoken_characters(item.text)))
        if features is None
        else _compute_sigmoid((features * coefficients).sum(axis=1))
        for item, features in zip(inputs, extract_word_features(lm, inputs, alignments), strict=True)
    ]


def _score_characters(lm: NgramLM | None, texts: Sequence[str]) -> list[Floats]:
    """Return each character's log probability, which is 0 if `lm` does not score it."""
    log_probs: list[Floats] = [np.zeros(len(text)) for text in texts]
    if lm:
        scores = lm.score_characters(list(map(lm.prepare_text, texts)), LINE_START_STATE)
        for text, text_log_probs, text_scores in zip(texts, log_probs, scores, strict=True):
            text_log_probs[lm.find_scored_characters(text)] = text_scores.clip(min=_MIN_LM_LOG_PROB)
    return log_probs


def _compute_path_costs(item: AlignmentInput, spans: Ints, words: Sequence[Sequence[int]]) -> Floats:
    """Return the negative log probability of the aligned path between the two neighbours of each word."""
    path = np.full(len(item.frame_scores), BLANK)
    for (start, stop), column in zip(spans.tolist(), item.label_columns, strict=True):
        path[start:stop] = column
    costs = np.r_[0, -item.frame_scores[np.arange(len(path)), path].cumsum(dtype=np.float64)]
    starts = [0, *(spans[indices[-1], 1] for indices in words[:-1])]
    stops = [*(spans[indices[0], 0] for indices in words[1:]), len(path)]
    path_costs: Floats = (costs[stops] - costs[starts]).clip(min=0)
    return path_costs


def _compute_sigmoid(logits: Floats) -> Floats:
    probabilities: Floats = np.exp(-np.logaddexp(0, -logits))
    return probabilities
