from hypothesis import given
from hypothesis import strategies as st

from buzzasr.data.word_alignment import find_anchors

WORD_LISTS = st.lists(st.sampled_from(["abc", "def", "ghi", "jklm", "n"]), max_size=20)


@given(WORD_LISTS, WORD_LISTS)
def test_anchors_increase_strictly_in_both_texts(reference, hypothesis):
    for indices in zip(*find_anchors(reference, hypothesis), strict=True):
        assert list(indices) == sorted(set(indices))


@given(WORD_LISTS)
def test_identical_texts_are_anchored_at_equal_indices(words):
    assert all(reference_index == hypothesis_index for reference_index, hypothesis_index in find_anchors(words, words))
