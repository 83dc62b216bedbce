import math

import numpy as np
import pytest
from helpers import read_demo_rows

from buzzasr.lm.arpa import write_arpa
from buzzasr.lm.entropy_pruning import prune_to_size
from buzzasr.lm.kneser_ney import estimate_ngram_lm

LINES = [row["text"] for row in read_demo_rows("train")]
TEST_LINES = [row["text"] for row in read_demo_rows("test", 10)] + ["", "ა?z"]


@pytest.fixture(scope="module")
def lm():
    return estimate_ngram_lm(LINES, public_line_count=0)


def read_arpa(path):
    header, *sections, footer = path.read_text("utf-8").split("\n\n")
    rows_by_order = [[line.split("\t") for line in section.splitlines()[1:]] for section in sections]
    assert header.splitlines()[1:] == [f"ngram {order}={len(rows)}" for order, rows in enumerate(rows_by_order, 1)]
    assert footer == "\\end\\\n"
    return {tuple(row[1].split()): [*map(float, row[::2]), 0] for rows in rows_by_order for row in rows}


def score_ngram(entries, ngram):
    if ngram in entries:
        return entries[ngram][0]
    return entries.get(ngram[:-1], [0, 0])[1] + score_ngram(entries, ngram[1:])


@pytest.mark.parametrize("max_ngrams", [10**6, 2000])
def test_an_arpa_file_gives_the_scores_of_the_model(lm, tmp_path, max_ngrams):
    lm = prune_to_size(lm, max_ngrams)
    write_arpa(lm, tmp_path / "lm.arpa")
    entries = read_arpa(tmp_path / "lm.arpa")
    for line, expected in zip(TEST_LINES, lm.score_lines(TEST_LINES), strict=True):
        tokens = ["<space>" if character == " " else character for character in line]
        tokens = ("<s>", *(token if (token,) in entries else "<unk>" for token in tokens), "</s>")
        score = sum(score_ngram(entries, tokens[:stop]) for stop in range(2, len(tokens) + 1))
        assert score * math.log(10) == pytest.approx(expected, abs=0.02)


def test_a_pruned_model_is_normalised_and_keeps_its_privacy_flags(lm):
    pruned = prune_to_size(lm, 2000)
    assert 1900 < len(pruned.keys) <= 2000 < len(lm.keys)
    assert prune_to_size(lm, len(lm.keys) - 100).is_private.any()
    symbols = np.arange(len(lm.counts))
    for state in range(0, len(pruned.keys), 37):
        _, log_probs = pruned.advance_states(np.full_like(symbols, state), symbols)
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=0.01)


def test_a_larger_budget_predicts_the_text_better(lm):
    scores = [prune_to_size(lm, size).score_lines(LINES).sum() for size in (1, 500, 2000, 10**6)]
    assert scores == sorted(set(scores))
