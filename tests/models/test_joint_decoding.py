"""Rescoring and weight tuning with a trained model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import read_demo_clips, read_demo_rows
from rapidfuzz.distance import Levenshtein
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from buzzasr.decoding.rescoring import build_nbest_lists
from buzzasr.decoding.types import Hypothesis, RescoringWeights, get_decoding_options
from buzzasr.inference.driver import DecodingDriver
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.models.whisper.beam_search import build_prefixes

CLIPS = read_demo_clips("test", 12)
REFERENCES = [row["text"] for row in read_demo_rows("test", 12)]
LANGUAGE_TOKENS = ["ka"] * 12


@pytest.fixture
def backend(trained_run_directory):
    return TorchBackend.load(trained_run_directory, "cpu", "full")


def count_errors(index, text):
    return Levenshtein.distance(REFERENCES[index], text)


def sum_errors(texts):
    return sum(count_errors(index, text) for index, text in enumerate(texts))


def create_driver(backend, **bundle_changes):
    bundle = replace(backend.bundle, **bundle_changes)
    return DecodingDriver(TorchBackend(bundle, backend.hardware), get_decoding_options("auto"))


def score_first_clip(backend, ctc_texts, *decoder_hypotheses):
    states = backend.encode(CLIPS[:1])
    [nbest] = build_nbest_lists(
        [ctc_texts],
        decoder_hypotheses,
        lambda texts: backend.ctc.score_texts(states, texts),
        lambda texts: backend.create_decoder(states).score_texts(["ka"], texts),
        backend.ctc.lm,
        backend.ctc.weights.rarity,
    )
    return nbest


def test_each_component_scores_the_reference_highest(backend):
    nbest = score_first_clip(backend, [REFERENCES[0][::-1], REFERENCES[0], ""])
    assert nbest.ctc_scores.argmax() == 1
    assert nbest.decoder_scores.argmax() == 1
    assert nbest.lm_scores[1] > nbest.lm_scores[0]


@torch.no_grad()
def test_decoder_score_matches_transformers(trained_run_directory, backend):
    tokenizer = backend.bundle.tokenizer
    [prefix] = build_prefixes(backend.bundle, ["ka"]).tolist()
    [text_ids] = tokenizer.encode([REFERENCES[1]])
    text_ids = text_ids[1:] if text_ids[0] == tokenizer.space_id else text_ids
    token_ids = torch.tensor([[*prefix, *text_ids, tokenizer.end_id]])
    features = WhisperFeatureExtractor()(CLIPS[0], sampling_rate=16_000, return_tensors="pt").input_features
    reference_model = WhisperForConditionalGeneration.from_pretrained(trained_run_directory / "model")
    log_probs = reference_model(features, decoder_input_ids=token_ids[:, :-1]).logits.log_softmax(dim=-1)
    expected = log_probs.gather(2, token_ids[:, 1:, None])[0, len(prefix) - 1 :].sum().item()

    full_window_backend = create_driver(backend, short_context=False).backend
    nbest = score_first_clip(full_window_backend, [REFERENCES[1], REFERENCES[1] * 2])
    assert nbest.decoder_scores[0] == pytest.approx(expected, abs=0.05)


def test_prefix_tree_scores_approximate_separate_scores(backend):
    reference = REFERENCES[0]
    texts = [reference, reference[:-2], "ა" + reference, reference[:5] + "ე" + reference[6:], REFERENCES[1]]
    expected = [score_first_clip(backend, [text, ""]).decoder_scores[0] for text in texts]
    scores = score_first_clip(backend, texts).decoder_scores
    # The first two reuse no suffix scores.
    np.testing.assert_allclose(scores[:2], expected[:2], atol=0.01)
    np.testing.assert_allclose(scores, expected, rtol=0.25, atol=1)


def test_decoder_hypothesis_may_have_characters_that_the_ctc_head_lacks(backend):
    hypothesis = Hypothesis(REFERENCES[0] + " 42")
    nbest = score_first_clip(backend, [REFERENCES[1]], hypothesis)
    assert nbest.select_best(RescoringWeights()).text == hypothesis.text


def test_list_with_a_text_over_the_token_limit_is_still_ranked(backend):
    nbest = score_first_clip(backend, ["ა " * 500, REFERENCES[0]])
    assert nbest.select_best(RescoringWeights()).text == REFERENCES[0]


def test_tuned_weights_reproduce_the_texts_of_tuning(backend):
    result = create_driver(backend).tune_weights(CLIPS, LANGUAGE_TOKENS, count_errors)
    transcripts = create_driver(backend, decoding_weights=result.weights).transcribe_clips(CLIPS, LANGUAGE_TOKENS)
    assert [transcript.text for transcript in transcripts] == result.joint_texts
    assert sum_errors(result.joint_texts) <= sum_errors(result.decoder_texts)


@torch.no_grad()
def test_tuning_disables_an_uninformative_ctc_head(backend):
    driver = create_driver(backend)
    decoder_texts = driver.tune_weights(CLIPS, LANGUAGE_TOKENS, count_errors).decoder_texts
    backend.bundle.model.ctc_head.linear.weight.zero_()

    def count_differences(index, text):
        return Levenshtein.distance(decoder_texts[index], text)

    assert not driver.tune_weights(CLIPS, LANGUAGE_TOKENS, count_differences).weights.head_proposes


@torch.no_grad()
def test_tuning_disables_an_uninformative_decoder(backend):
    backend.bundle.model.decoder.layer_norm.weight.zero_()
    driver = create_driver(backend, lm=estimate_ngram_lm(["other letters"]))
    weights = driver.tune_weights(CLIPS[:4], LANGUAGE_TOKENS[:4], count_errors).weights
    assert weights.head_proposes
    assert not weights.decoder_proposes
