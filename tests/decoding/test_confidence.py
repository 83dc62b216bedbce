import numpy as np
import pytest
from fake_backend import compute_log_softmax

from buzzasr.decoding.confidence import compute_calibrated_confidences, fit_confidence_weights, mark_correct_words
from buzzasr.decoding.types import ConfidenceWeights, RescoringWeights
from buzzasr.decoding.word_timestamps import AlignmentInput, align_inputs
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.text.normalization import TextNormalizer

WEIGHTS = ConfidenceWeights(intercept=1, peak_probability=2, log_length=-0.5, log_path_cost=-1, lm_log_prob=0.5)


def compute_confidences(text, frames, lm=None):
    """In `frames`, _ is the blank."""
    log_probs = compute_log_softmax(10 * np.eye(5)[["_abc ".index(label) for label in frames]])
    inputs = [AlignmentInput(text, log_probs, ["_abc ".index(label) for label in text], np.arange(len(text)))]
    return compute_calibrated_confidences(WEIGHTS, lm, inputs, align_inputs(inputs))[0].tolist()


@pytest.mark.parametrize(
    ("reference", "words", "ignore_spaces", "expected"),
    [
        ("the cat sat", ["The", "cut", "sat."], False, [True, False, True]),
        ("the cat", ["the", "big", "cat"], False, [True, False, True]),
        ("the big cat", ["the", "cat"], False, [True, True]),
        ("the cat sat", ["thecat", "st"], True, [True, False]),
        ("北京市", ["北", "亰", "市。"], False, [True, False, True]),
        ("a", ["..."], True, [True]),
    ],
)
def test_words_are_marked_as_the_error_rates_align_them(reference, words, ignore_spaces, expected):
    assert mark_correct_words(reference, words, TextNormalizer("eng", ignore_spaces)) == expected


def test_fit_recovers_the_weights_that_generated_the_labels():
    generator = np.random.default_rng(0)
    features = np.c_[np.ones(20_000), generator.normal(size=(20_000, 4))]
    logits = features @ list(WEIGHTS.model_dump().values())
    is_correct = generator.logistic(size=len(logits)) < logits
    assert fit_confidence_weights(features, is_correct).model_dump() == pytest.approx(WEIGHTS.model_dump(), abs=0.07)


def test_too_few_words_give_no_calibration():
    assert fit_confidence_weights(np.ones((99, 5)), [True] * 99) is None


def test_substituted_and_missing_characters_lower_the_confidence_of_their_word_only():
    clean = compute_confidences("ab ba", "a_b_ _b_a")
    for frames in ("a_b_ _b_c", "a_b_ _bca"):
        first, second = compute_confidences("ab ba", frames)
        assert first == pytest.approx(clean[0], abs=0.01)
        assert second < clean[1] - 0.2


@pytest.mark.parametrize("includes_spaces", [True, False])
def test_word_that_the_lm_does_not_expect_has_a_lower_confidence(includes_spaces):
    first, second = compute_confidences("ab ca", "a_b_ _c_a", estimate_ngram_lm(["ab ab"] * 3, includes_spaces))
    assert first > second + 0.05


def test_text_that_cannot_be_aligned_has_confidence_zero():
    assert compute_confidences("ab ba", "ab") == [0, 0]


def test_weights_are_stored_only_if_calibrated():
    assert "confidence" not in RescoringWeights().model_dump()
    assert RescoringWeights(**RescoringWeights(confidence=WEIGHTS).model_dump()).confidence == WEIGHTS
