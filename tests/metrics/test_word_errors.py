import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.metrics.error_rates import compute_difference_interval, count_errors
from buzzasr.metrics.word_errors import Vocabulary, align_words
from buzzasr.text.normalization import TextNormalizer

NORMALIZER = TextNormalizer("eng")
SENTENCES = st.lists(st.sampled_from(["a", "B,", "cd", "你好"])).map(" ".join)


def test_each_reference_word_gets_its_substitute_or_nothing():
    results = align_words("One, two three four five", "one too three five", NORMALIZER)
    assert [tuple(result) for result in results if result.is_missed] == [("two", "too"), ("four", "")]


def test_with_spaces_ignored_only_a_character_error_misses_a_word():
    results = align_words("one two three", "on etwwo thre", TextNormalizer("eng", ignore_spaces=True))
    assert [result.hypothesis for result in results] == ["one", "twwo", "thre"]


@given(SENTENCES, SENTENCES)
def test_the_missed_words_are_the_word_errors_without_insertions(reference, hypothesis):
    results = align_words(reference, hypothesis, NORMALIZER)
    counts = count_errors(reference, hypothesis, NORMALIZER)
    aligned_count = len([result for result in results if result.hypothesis])
    insertion_count = count_errors(hypothesis, "", NORMALIZER).words - aligned_count
    assert len(results) == counts.words
    assert len([result for result in results if result.is_missed]) + insertion_count == counts.word_errors


def test_a_stored_vocabulary_is_normalised_like_the_references(tmp_path):
    Vocabulary.from_lines(["Don't stop,", "stop 你好"], ["Text"]).save(tmp_path / "words.json")
    vocabulary = Vocabulary.load(tmp_path / "words.json").normalize(NORMALIZER)
    assert vocabulary == Vocabulary({"dont", "stop", "你", "好"}, {"text"})


def test_a_damaged_vocabulary_is_reported(tmp_path):
    (tmp_path / "words.json").write_text('{"transcripts": 1}')
    with pytest.raises(BuzzError, match=r"words\.json does not contain lists of words"):
        Vocabulary.load(tmp_path / "words.json")


def test_the_interval_of_a_constant_difference_is_that_difference():
    assert compute_difference_interval([1, 8, 3], [2, 9, 4], [10, 10, 10]) == (-10, -10)
