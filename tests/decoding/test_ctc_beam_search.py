from collections import defaultdict
from itertools import groupby, islice, product
from unittest.mock import patch

import numpy as np
import pytest
from fake_backend import compute_log_softmax, create_ctc_frames
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.decoding import fusion
from buzzasr.decoding.ctc_beam_search import CtcBeamSearch
from buzzasr.decoding.types import RescoringWeights
from buzzasr.lm.kneser_ney import estimate_ngram_lm

CHARACTERS = "a "
BLANK_FRAME = [0, -30, -30]
LETTER_FRAME = [-30, 0, -30]


def create_random_log_probs(seed, frame_count):
    return compute_log_softmax(np.random.default_rng(seed).normal(size=(frame_count, 1 + len(CHARACTERS))))


def sum_path_probabilities(log_probs):
    """Return the probability of each text, by enumerating all paths."""
    probabilities = defaultdict(float)
    for path in product(range(log_probs.shape[1]), repeat=len(log_probs)):
        text = "".join(CHARACTERS[column - 1] for column, _ in groupby(path) if column)
        probabilities[text] += np.exp(float(log_probs[range(len(path)), path].sum()))
    return probabilities


def decode_nbest(search, clips, size):
    return [list(islice(texts, size)) for texts in search.decode_clips(clips)]


def decode_without_lm(frames, size):
    clip = create_ctc_frames(np.array(frames, np.float32))
    return decode_nbest(CtcBeamSearch(CHARACTERS, None, RescoringWeights()), [clip], size)[0]


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([0, 0.7]), st.booleans())
def test_nbest_scores_equal_those_of_exhaustive_search(seed, frame_count, lm_weight, includes_spaces):
    log_probs = create_random_log_probs(seed, frame_count)
    lm = estimate_ngram_lm(["a a", "aa a", "a"], includes_spaces)
    weights = RescoringWeights(search_ngram=lm_weight, search_bonus=0.5)
    scores = {}
    for text, probability in sum_path_probabilities(log_probs).items():
        lm_score = lm.score_lines([text])[0] + weights.rarity * lm.compute_rarities(text).sum()
        scores[text] = np.log(probability) + lm_weight * lm_score + weights.search_bonus * len(lm.prepare_text(text))
    # The second clip is longer, so the first one is padded.
    clips = [create_ctc_frames(log_probs), create_ctc_frames(create_random_log_probs(0, 9))]
    # Recombination is an approximation for a text that is longer than the history.
    with patch.multiple(fusion, _HISTORY_LENGTH_WITH_LM=4, _HISTORY_LENGTH_WITHOUT_LM=4):
        texts, _ = decode_nbest(CtcBeamSearch(CHARACTERS, lm, weights), clips, 2)
    assert [scores[text] for text in texts] == pytest.approx(sorted(scores.values(), reverse=True)[:2], abs=2e-3)


def test_repeated_letter_is_kept_when_blank_frames_are_merged():
    assert decode_without_lm([LETTER_FRAME, LETTER_FRAME, *[BLANK_FRAME] * 9, LETTER_FRAME], 1) == ["aa"]


def test_blank_frames_give_an_empty_text():
    assert decode_without_lm([BLANK_FRAME] * 5, 1) == [""]


def test_recombined_path_is_in_the_nbest_list():
    ambiguous_frame = np.log([1e-9, 0.7, 0.3])
    assert decode_without_lm([ambiguous_frame, *[BLANK_FRAME, LETTER_FRAME] * 6], 8) == ["aaaaaaa", " aaaaaa"]


@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([0, 0.7]))
def test_nbest_lists_are_batch_invariant_with_tied_scores(seed, clip_count, lm_weight):
    generator = np.random.default_rng(seed)
    logits = [generator.integers(0, 2, (generator.integers(1, 8), 6)) for _ in range(clip_count)]
    clips = [create_ctc_frames(compute_log_softmax(values.astype(float))) for values in logits]
    search = CtcBeamSearch("abcd ", estimate_ngram_lm(["ab ba", "cd dc"]), RescoringWeights(search_ngram=lm_weight))
    assert decode_nbest(search, clips, 10) == [decode_nbest(search, [clip], 10)[0] for clip in clips]
