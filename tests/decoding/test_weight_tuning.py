import numpy as np
import pytest
from fake_backend import compute_log_softmax, create_ctc_frames

from buzzasr.decoding.rescoring import NbestList
from buzzasr.decoding.types import RescoringWeights
from buzzasr.decoding.weight_tuning import tune_rescoring_weights, tune_search_weights
from buzzasr.lm.kneser_ney import estimate_ngram_lm


def count_errors(_, text):
    return 0 if text == "aba" else 1


def tune_rescoring(ctc_scores, decoder_scores, decoder_text):
    """The scores are those of the correct text and of an incorrect one."""
    nbest = NbestList(["aba", "aca"], 2, [3, 3], np.array(ctc_scores), np.array(decoder_scores), None)
    return tune_rescoring_weights(RescoringWeights(), [nbest], [decoder_text], count_errors)


@pytest.mark.parametrize(("correct_logit", "uses_lm"), [(19.5, True), (40, False)])
def test_shallow_fusion_is_enabled_only_if_it_removes_errors(correct_logit, uses_lm):
    logits = np.array([[0, 20, 0, 0], [0, 0, correct_logit, 20], [0, 20, 0, 0]], float)
    lm = estimate_ngram_lm(["aba"] * 5 + ["cc", "bcb"])
    weights, [texts] = tune_search_weights("abc", lm, [create_ctc_frames(compute_log_softmax(logits))], count_errors)
    assert texts[0] == "aba"
    assert (weights.search_ngram > 0) == uses_lm


def test_decoder_score_is_weighted_if_it_corrects_the_ctc_ranking():
    assert tune_rescoring([-2, -1], [-1, -5], decoder_text="aca").joint_texts == ["aba"]


def test_decoder_score_is_disabled_if_it_adds_errors():
    assert tune_rescoring([-1, -2], [-5, -1], decoder_text="aca").weights.decoder == 0


def test_rescoring_is_disabled_if_the_decoder_alone_is_as_accurate():
    assert not tune_rescoring([-1, -2], [-1, -5], decoder_text="aba").weights.head_proposes
