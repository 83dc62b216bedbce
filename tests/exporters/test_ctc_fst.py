"""A path of a frame sequence through the FST costs what the CTC search charges for its text."""

from functools import cache
from itertools import groupby

import kaldifst
import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.decoding.types import RescoringWeights
from buzzasr.exporters import ctc_fst
from buzzasr.lm.entropy_pruning import prune_to_size
from buzzasr.lm.kneser_ney import estimate_ngram_lm

# The text lacks z, and the CTC head lacks q.
CHARACTERS = "ab cz"
LINES = ["ab ba", "abba cab", "a cab q", "bb cc", "abc ab"] * 2
WEIGHTS = RescoringWeights(search_ngram=0.8, search_bonus=2.5)


@pytest.fixture(scope="module", params=[(True, 1000), (False, 1000), (True, 20)])
def lm(request):
    spaces, max_ngrams = request.param
    return prune_to_size(estimate_ngram_lm(LINES, spaces), max_ngrams)


@pytest.fixture(scope="module")
def fst(lm, tmp_path_factory):
    path = tmp_path_factory.mktemp("fst") / "lm.fst"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctc_fst, "_TOKENS_PER_BLOCK", 2)
        ctc_fst.write_ctc_fst(CHARACTERS, lm, WEIGHTS, path)
    return kaldifst.StdVectorFst.read(str(path))


def list_path_costs(fst, tokens):
    @cache
    def list_costs(state, frame):
        costs = {fst.final(state).value} if frame == len(tokens) else set()
        for arc in kaldifst.ArcIterator(fst, state):
            if arc.ilabel == 0 or tokens[frame : frame + 1] == [arc.ilabel - 1]:
                next_frame = frame + 1 if arc.ilabel else frame
                costs |= {round(arc.weight.value + cost, 3) for cost in list_costs(arc.nextstate, next_frame)}
        return costs

    return list_costs(fst.start, 0)


@given(tokens=st.lists(st.integers(0, len(CHARACTERS)), max_size=7))
def test_a_path_has_the_cost_of_its_text(fst, lm, tokens):
    text = "".join(CHARACTERS[token - 1] for token, _ in groupby(tokens) if token)
    lm_score = lm.score_lines([text])[0] + WEIGHTS.rarity * lm.compute_rarities(text).sum()
    expected = -WEIGHTS.search_ngram * lm_score - WEIGHTS.search_bonus * len(lm.prepare_text(text))
    assert min(abs(cost - expected) for cost in list_path_costs(fst, tokens)) < 0.02


def test_a_repeated_frame_is_never_scored_as_a_second_letter(fst):
    assert list_path_costs(fst, [1, 2, 2, 2, 1]) == list_path_costs(fst, [1, 2, 1])
    assert list_path_costs(fst, [1, 2, 0, 2, 1]) != list_path_costs(fst, [1, 2, 1])
