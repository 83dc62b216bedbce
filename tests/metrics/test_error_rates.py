import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError, score
from buzzasr.metrics.error_rates import ErrorCounts, compute_scores, count_errors, run_permutation_test
from buzzasr.text.normalization import TextNormalizer

SENTENCES = st.lists(st.text("abč", min_size=1, max_size=4), min_size=1, max_size=6).map(" ".join)


@pytest.fixture
def score_texts(tmp_path):
    def write_and_score(references, hypotheses, language="en", **options):
        (tmp_path / "ref.txt").write_bytes(references.encode())
        (tmp_path / "hyp.txt").write_bytes(hypotheses.encode())
        return score(tmp_path / "ref.txt", tmp_path / "hyp.txt", language=language, **options)

    return write_and_score


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=8))
def test_rates_agree_with_jiwer(pairs):
    scores = compute_scores([count_errors(*pair, TextNormalizer("ces")) for pair in pairs])
    references, hypotheses = map(list, zip(*pairs, strict=True))
    assert scores.cer == pytest.approx(100 * jiwer.cer(references, hypotheses))
    assert scores.wer == pytest.approx(100 * jiwer.wer(references, hypotheses))


def test_the_bootstrap_interval_matches_the_binomial_interval():
    scores = compute_scores([ErrorCounts(1, 1, 1, 1)] * 200 + [ErrorCounts(0, 1, 0, 1)] * 800)
    assert scores.cer_interval == pytest.approx((17.5, 22.5), abs=0.4)


def test_an_empty_line_is_an_empty_transcript(score_texts):
    scores = score_texts("\ufeffab\r\ncd\r\n\r\nef\r\n\r\n", "\ncd\nx\nef")
    assert (scores.character_errors, scores.characters, scores.utterances) == (3, 6, 4)


def test_spaces_can_be_ignored(score_texts):
    assert score_texts("a b", "ab").cer > 0
    assert score_texts("a b", "ab", ignore_spaces=True).cer == 0


def test_spaces_and_punctuation_do_not_count_in_chinese(score_texts):
    assert score_texts("我 爱 你", "我爱你。", language="zh").cer == 0


def test_files_of_different_lengths_are_refused(score_texts):
    with pytest.raises(BuzzError, match=r"has 3 lines and .* has 2"):
        score_texts("Title\na\nb\n", "a\nb\n")


def test_references_without_words_are_refused(score_texts):
    with pytest.raises(BuzzError, match="no text"):
        score_texts("...\n", "a\n")


def test_one_utterance_gives_no_interval(score_texts):
    assert score_texts("ab cd", "ab ce").cer_interval is None


@pytest.mark.parametrize(("utterance_count", "expected"), [(2, 1 / 2), (4, 1 / 8), (8, 1 / 128)])
def test_the_permutation_test_gives_the_exact_p_value_of_a_gain_on_every_utterance(utterance_count, expected):
    assert run_permutation_test([9] * utterance_count, [1] * utterance_count) == pytest.approx(expected, rel=0.25)
