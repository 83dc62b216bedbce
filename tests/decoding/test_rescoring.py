import numpy as np
import pytest
from fake_backend import compute_log_softmax, create_ctc_frames

from buzzasr.decoding.ctc_beam_search import CtcBeamSearch
from buzzasr.decoding.rescoring import build_nbest_lists, generate_ctc_nbest
from buzzasr.decoding.types import Hypothesis, RescoringWeights
from buzzasr.lm.kneser_ney import estimate_ngram_lm

CTC_SCORES = {"cat": -1.0, "cut": -2.0, "cot": -3.0}
DECODER_SCORES = {"cat": -9.0, "cut": -4.0, "cot": -1.0}


def create_scorer(score_by_text):
    return lambda texts: {index: np.array([score_by_text[text] for text in texts[index]]) for index in texts}


def build_nbest(ctc_texts, *decoder_hypotheses, lm=None):
    scorers = [create_scorer(CTC_SCORES), create_scorer(DECODER_SCORES)]
    return build_nbest_lists([ctc_texts], decoder_hypotheses, *scorers, lm, rarity_weight=0)[0]


@pytest.mark.parametrize(("decoder_weight", "expected"), [(0, "cat"), (1, "cut")])
def test_decoder_weight_decides_the_ranking(decoder_weight, expected):
    assert build_nbest(["cat", "cut"]).select_best(RescoringWeights(decoder=decoder_weight)).text == expected


def test_best_hypothesis_has_its_scores():
    lm = estimate_ngram_lm(["cut", "cat"])
    best = build_nbest(["cat", "cut"], lm=lm).select_best(RescoringWeights(decoder=1))
    assert best == Hypothesis("cut", ctc_score=-2, decoder_score=-4, lm_score=lm.score_lines(["cut"])[0])


def test_single_candidate_is_not_scored():
    assert build_nbest(["cat"], Hypothesis("cat")).select_best(RescoringWeights()) == Hypothesis("cat")


@pytest.mark.parametrize(("decoder_proposes", "expected"), [(True, "cot"), (False, "cut")])
def test_decoder_hypothesis_is_selected_only_if_enabled(decoder_proposes, expected):
    nbest = build_nbest(["cat", "cut"], Hypothesis("cot"))
    assert nbest.select_best(RescoringWeights(decoder=1, decoder_proposes=decoder_proposes)).text == expected


def test_incomplete_hypothesis_is_not_a_candidate():
    assert build_nbest(["cat", "cut"], Hypothesis("cot", is_complete=False)).texts == ["cat", "cut"]


def test_nbest_list_has_at_most_two_formatting_variants():
    letter_frame = [0, 20, 0]
    blank_or_space_frame = [20, 0, 20]
    log_probs = compute_log_softmax(np.array([letter_frame, blank_or_space_frame] * 4, float))
    [texts] = generate_ctc_nbest(CtcBeamSearch("a ", None, RescoringWeights()), [create_ctc_frames(log_probs)])
    assert [text.replace(" ", "") for text in texts] == ["aaaa"] * 3
