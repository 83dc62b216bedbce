from hypothesis import given
from hypothesis import strategies as st

from buzzasr.server.deltas import DeltaTracker


def compute_deltas(partial_texts, final_text):
    tracker = DeltaTracker()
    return [*map(tracker.compute_delta, partial_texts), tracker.compute_delta(final_text, is_final=True)]


@given(st.text("ab ", max_size=60), st.lists(st.integers(0, 60)))
def test_the_deltas_of_growing_prefixes_concatenate_to_the_final_text(text, lengths):
    assert "".join(compute_deltas([text[:length] for length in sorted(lengths)], text)) == text


def test_text_is_sent_once_two_hypotheses_agree():
    assert compute_deltas(["the cad", "the cat sad", "the cat sat"], "the cat sat") == ["", "the ca", "t sa", "t"]


def test_a_revision_of_sent_text_neither_repeats_nor_skips_words():
    deltas = compute_deltas(["wreck a nice", "wreck a nice", "recognice speech"], "recognice speech now")
    assert "".join(deltas) == "wreck a nice speech now"
