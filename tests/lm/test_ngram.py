import numpy as np
import pytest
from helpers import read_demo_rows
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.lm.ngram import NgramLM
from buzzasr.lm.pruning import prune_private_ngrams

LINES = st.lists(st.text("ab 字", max_size=12), min_size=1, max_size=12)
SENTENCES = [row["text"] for row in read_demo_rows("train")]


def assert_normalised(model):
    states, symbols = np.indices((len(model.keys), len(model.counts))).reshape(2, -1)
    totals = np.exp(model.advance_states(states, symbols)[1]).reshape(len(model.keys), -1).sum(axis=1)
    np.testing.assert_allclose(totals, 1, atol=0.01)


@given(LINES, st.booleans(), st.integers(1, 200))
def test_every_context_is_normalised_at_any_count_cutoff(lines, spaces, max_ngrams):
    assert_normalised(estimate_ngram_lm(lines, spaces, max_ngrams))


@given(LINES, st.booleans(), st.integers(1, 200))
def test_max_ngrams_limits_the_size(lines, spaces, max_ngrams):
    model = estimate_ngram_lm(lines, spaces, max_ngrams)
    assert len(model.keys) <= 1 + len(model.counts) + max_ngrams


def test_unseen_sentences_are_likelier_than_their_letters_reversed():
    held_out_lines = [row["text"] for row in read_demo_rows("test")]
    model = estimate_ngram_lm(SENTENCES)
    assert (model.score_lines(held_out_lines) > model.score_lines([text[::-1] for text in held_out_lines]) + 20).all()


def test_a_low_continuation_count_lowers_the_probability_in_new_contexts():
    model = estimate_ngram_lm(["xy"] * 50 + [f"{first}z" for first in "abcde"] + ["q"])
    scores = model.score_lines(["qz", "qy"])
    assert scores[0] > scores[1]


def test_a_model_without_spaces_ignores_them():
    scores = estimate_ngram_lm(SENTENCES, spaces=False).score_lines([SENTENCES[0], " ".join(SENTENCES[0])])
    assert scores[0] == scores[1]


def test_unknown_characters_and_empty_lines_have_finite_scores():
    assert np.isfinite(estimate_ngram_lm(SENTENCES).score_lines(["", "Latin 42 😀"])).all()


def test_a_stored_model_gives_equal_scores(tmp_path):
    model = estimate_ngram_lm(SENTENCES)
    lines = [SENTENCES[0], "", "Latin 42 😀"]
    save_file(model.get_arrays(), tmp_path / "ngram")
    assert NgramLM.load(tmp_path / "ngram").score_lines(lines) == pytest.approx(model.score_lines(lines))


def list_ngrams(model):
    symbols = ["\n", "\ufffd", *map(chr, model.alphabet)]
    texts = [""]
    for key in model.keys[1:].tolist():
        context, symbol = divmod(key, len(model.counts))
        texts.append(texts[context] + symbols[symbol])
    return {text for text in texts if len(text) > 1}


@given(LINES, LINES)
def test_pruning_removes_exactly_the_ngrams_of_a_single_private_line(public_lines, private_lines):
    model = estimate_ngram_lm([*public_lines, *private_lines], public_line_count=len(public_lines))

    def count_lines(ngram, lines):
        return sum(ngram in f"\n{line}\n" for line in lines)

    expected = {
        ngram
        for ngram in list_ngrams(model)
        if count_lines(ngram, public_lines) or count_lines(ngram, private_lines) > 1
    }
    assert list_ngrams(prune_private_ngrams(model)) == expected


@given(LINES, st.booleans())
def test_a_pruned_model_is_normalised(lines, spaces):
    assert_normalised(prune_private_ngrams(estimate_ngram_lm(lines, spaces)))
