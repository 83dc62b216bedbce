import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.decoding.fusion import ContextBias, compute_bias_scores
from buzzasr.decoding.hotwords import HotwordAutomaton, build_hotword_automaton
from buzzasr.decoding.types import RescoringWeights
from buzzasr.lm.kneser_ney import estimate_ngram_lm

CHARACTERS = "abcdefghijklmnopqrstuvwxyz ,北京市在"
LINES = ["the cat sat", "the cat ran", "a cat and the dog", "在北"]
WEIGHTS = RescoringWeights(search_ngram=0.8)


def compute_rewards(hotwords, texts, includes_spaces=True):
    lm = estimate_ngram_lm(LINES, includes_spaces)
    bias = ContextBias(build_hotword_automaton(hotwords, CHARACTERS, lm, WEIGHTS.search_ngram))
    return compute_bias_scores(texts, lm, WEIGHTS, bias).round(3).tolist()


@given(st.sets(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=6), st.text("abcd", max_size=30))
def test_reward_is_that_of_the_leftmost_longest_matches(hotwords, text):
    automaton = HotwordAutomaton({hotword: np.arange(1, len(hotword) + 1) ** 2 for hotword in hotwords})
    matches = re.findall("|".join(sorted(hotwords, key=len, reverse=True)), text)
    [reward] = compute_bias_scores([text], None, WEIGHTS, ContextBias(automaton))
    assert reward == pytest.approx(sum(len(match) ** 2 for match in matches))


@pytest.mark.parametrize("includes_spaces", [True, False])
def test_whole_word_gets_more_than_a_word_with_affixes_and_a_partial_match_gets_nothing(includes_spaces):
    texts = ["zofia", "a zofia, the", "zofias", "azofias", "zofi", "zo fia"]
    alone, in_sentence, with_suffix, with_affixes, partial, split = compute_rewards(["zofia"], texts, includes_spaces)
    assert alone == in_sentence > with_suffix > with_affixes > 0
    assert partial == split == 0


def test_adjacent_hotwords_share_a_boundary():
    first, second, both = compute_rewards(["zofia", "quux"], ["zofia", "quux", "zofia quux"])
    assert both == pytest.approx(first + second, abs=0.01)


def test_script_without_spaces_needs_no_boundary():
    alone, in_sentence = compute_rewards(["北京"], ["北京", "在北京市"])
    assert alone == in_sentence > 0


def test_word_that_the_lm_expects_gets_a_smaller_reward():
    common, unseen = compute_rewards(["cat", "qzx"], ["cat", "qzx"])
    assert 0 < common < unseen / 2


def test_longer_list_lowers_the_reward():
    others = [f"x{first}{second}" for first in "abcdef" for second in "abcdef"]
    assert compute_rewards(["zofia", *others], ["zofia"]) < compute_rewards(["zofia"], ["zofia"])
