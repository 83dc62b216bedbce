from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.errors import BuzzError
from buzzasr.server.reviewing import edits
from buzzasr.server.reviewing.views import describe_letters
from buzzasr.transcripts.types import Segment, Word

WORD_LISTS = st.lists(st.text("abሀሁسلé", min_size=1, max_size=5), min_size=2, max_size=12)


def create_segment(texts, start=0.0, confidence=0.5):
    words = [Word(start + index, start + index + 0.8, text, confidence) for index, text in enumerate(texts)]
    return Segment.from_words(" ".join(texts), words)


@given(WORD_LISTS, st.data())
def test_a_split_is_in_the_pause_and_a_merge_reverses_it(texts, data):
    segment = create_segment(texts)
    index = data.draw(st.integers(1, len(texts) - 1))
    first, second = edits.split_segment_text(segment, " ".join(texts[:index]), " ".join(texts[index:]))
    assert first.end == second.start == pytest.approx(index - 0.1)
    merged = edits.merge_segments(first, second)
    assert (merged.start, merged.end, merged.text) == (segment.start, segment.end, segment.text)
    assert [word.start for word in merged.words] == [word.start for word in segment.words]


@given(WORD_LISTS, st.lists(st.integers(0, 60), unique=True, max_size=8))
def test_new_machine_text_never_overlaps_a_kept_segment(texts, ticks):
    times = sorted(tick / 4 for tick in ticks)
    kept = [Segment(start, end, "kept") for start, end in list(pairwise(times))[::2]]
    segment = create_segment(texts)
    parts = edits.exclude_spans([segment], kept)
    assert all(part.end <= other.start or other.end <= part.start for part in parts for other in kept)
    midpoints = [(word.start + word.end) / 2 for word in segment.words]
    free_words = [
        word
        for word, midpoint in zip(segment.words, midpoints, strict=True)
        if not any(other.start <= midpoint < other.end for other in kept)
    ]
    assert [word for part in parts for word in part.words] == free_words


def test_a_script_without_spaces_is_split_and_merged_without_them():
    words = [Word(index, index + 1, text, 0.5) for index, text in enumerate("你好世界")]
    first, second = edits.split_segment_text(Segment.from_words("你好世界", words), "你好", "世界")
    assert first.end == 2
    assert edits.merge_segments(first, second).text == "你好世界"


def test_a_less_confident_segment_has_a_higher_priority():
    doubtful, confident = (create_segment(["a", "b"], confidence=confidence) for confidence in (0.3, 0.9))
    assert edits.compute_priority(doubtful) > edits.compute_priority(confident)


@pytest.mark.parametrize(
    ("text", "expected"), [(" a\n b ", "a b"), ("", "[noise]"), ("a [all ok]", "a"), ("a [all o[ok]k]", "a")]
)
def test_confirmed_text_is_cleaned(text, expected):
    assert edits.confirm_segment(create_segment(["a", "c"]), text).text == expected


def test_impossible_splits_and_merges_are_refused():
    segment = create_segment(["a", "b"])
    with pytest.raises(BuzzError, match="Both parts"):
        edits.split_segment_text(segment, "a b", " ")
    with pytest.raises(BuzzError, match="The limit is 30"):
        edits.merge_segments(segment, create_segment(["c"], start=40))


def test_letters_are_the_requested_ones_and_those_outside_ascii():
    letters = describe_letters("ab ɛ\u0301", "ŋ kp")
    assert [letter["label"] for letter in letters] == ["ŋ", "kp", "ɛ", "◌\u0301"]
