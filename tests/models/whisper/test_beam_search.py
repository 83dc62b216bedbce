"""Decoding with a model whose correct output is known exactly, by the CPU's code paths and by the GPU's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import read_demo_clips
from hypothesis import given
from hypothesis import strategies as st
from tone_whisper import WORDS, make_utterance, save_tone_whisper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.types import DecodingOptions, get_decoding_options
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models import torch_backend
from buzzasr.models.cuda_graph import GraphedStep
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.models.whisper import beam_search

pytestmark = pytest.mark.network


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same tensors and host values, and allows no synchronisation."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        self.replay_count = 0
        with self:
            step()

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        assert torch.Tag.data_dependent_output not in operation.tags, operation
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, (arguments, keywords or {}), result))
        return result

    def replay(self):
        self.replay_count += 1
        # Unlike a capture, the recording has run the step once.
        if self.replay_count == 1:
            return
        outputs = {}
        for operation, inputs, recorded in self.calls:
            arguments, keywords = tree_map_only(torch.Tensor, lambda tensor: outputs.get(id(tensor), tensor), inputs)
            results = tree_leaves(operation(*arguments, **keywords))
            outputs.update(zip(map(id, tree_leaves(recorded)), results, strict=True))


def emulate_cuda(monkeypatch):
    """Take the GPU's branches (padding, grouped scoring, graphs) with CPU kernels."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch_backend, "_CPU_CLIPS_PER_SCORING_PASS", torch_backend._GPU_CLIPS_PER_SCORING_PASS)
    monkeypatch.setattr(GraphedStep, "_capture_graph", lambda _, step: RecordedGraph(step))


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def load_backend(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no cuda device")

    def load_on_device(model_directory):
        if request.param != "emulated":
            return TorchBackend.load(model_directory, request.param)
        # int8 passes through NumPy, which cannot be recorded.
        backend = TorchBackend.load(model_directory, "cpu", "full")
        # The driver then runs the CTC searches in the background.
        backend.info = replace(backend.info, device_type="cuda")
        emulate_cuda(monkeypatch)
        return backend

    return load_on_device


@pytest.fixture(scope="module")
def tone_whisper_directory(whisper_tokenizer, tmp_path_factory):
    return save_tone_whisper(tmp_path_factory.mktemp("tone-whisper"), whisper_tokenizer)


def decode_word_spans(backend):
    """Return the decoded and the true words x 2 spans of two utterances, concatenated."""
    utterances = [make_utterance(range(2, 12)), make_utterance(range(5))]
    chunks = [AudioChunk(0, samples) for samples, _ in utterances]
    results = DecodingDriver(backend, DecodingOptions()).decode_chunks(chunks, ["ka"] * 2, [True] * 2)
    spans = np.array([(word.start, word.end) for [result] in results for word in result.segment.words])
    return spans, np.concatenate([expected for _, expected in utterances])


REPEATED_UNITS = st.lists(st.integers(0, 99), min_size=1, max_size=9, unique=True)
LEADING_TOKENS = st.lists(st.integers(100, 110), max_size=20)


@given(LEADING_TOKENS, REPEATED_UNITS)
def test_repetition_loop_is_truncated_to_one_period(leading_tokens, unit):
    assert beam_search.truncate_repetition_loop(leading_tokens + unit * 50) == leading_tokens + unit


@given(LEADING_TOKENS, REPEATED_UNITS)
def test_few_repetitions_are_not_a_loop(leading_tokens, unit):
    assert beam_search.truncate_repetition_loop(leading_tokens + unit * 5) is None


@pytest.mark.parametrize("decoding", [pytest.param("auto", marks=pytest.mark.slow), "ctc", "greedy", "beam", "paper"])
def test_clips_that_finish_at_different_steps_keep_their_own_text(tone_whisper_directory, decoding, load_backend):
    sequences = [range(start, stop) for start in range(4) for stop in (4, 4, 5, 5, 6, 6, 7, 13, 16)]
    clips = [make_utterance(sequence)[0] for sequence in sequences]
    expected = ["".join(WORDS[index] for index in sequence) for sequence in sequences]
    driver = DecodingDriver(load_backend(tone_whisper_directory), get_decoding_options(decoding))
    transcripts = driver.transcribe_clips(clips, ["ka"] * len(clips))
    # The CTC head cannot distinguish a space from a blank.
    assert [transcript.text.replace(" ", "") for transcript in transcripts] == expected


def test_beam_search_reports_the_teacher_forced_score(tone_whisper_directory):
    backend = TorchBackend.load(tone_whisper_directory, "cpu", "full")
    decoder = backend.create_decoder(backend.encode([make_utterance(range(3))[0]]))
    [hypothesis] = decoder.generate_hypotheses(["ka"], DecodingOptions(beam_size=2))
    [expected] = decoder.score_texts(["ka"], {0: [hypothesis.text]})[0]
    # The search normalises over the tokens that are not suppressed, so its score can only be higher.
    assert expected <= hypothesis.decoder_score < 0


@pytest.mark.parametrize("max_length", [12, 16])
def test_audio_is_split_at_the_token_limit(tone_whisper_directory, max_length, monkeypatch):
    monkeypatch.setattr(beam_search, "MAX_TOKENS", max_length)
    samples, _ = make_utterance(range(len(WORDS)))
    [transcript] = DecodingDriver.load(tone_whisper_directory, "greedy").transcribe_clips([samples], ["ka"])
    assert len(transcript.segments) > 1
    assert transcript.text == " ".join(WORDS)


def test_cross_attention_gives_word_starts_without_a_ctc_head(tone_whisper_directory, load_backend):
    backend = load_backend(tone_whisper_directory)
    backend.ctc = None
    spans, expected = decode_word_spans(backend)
    np.testing.assert_allclose(spans[:, 0], expected[:, 0], atol=0.15)


def test_ctc_head_gives_word_starts_and_ends(tone_whisper_directory, load_backend):
    spans, expected = decode_word_spans(load_backend(tone_whisper_directory))
    np.testing.assert_allclose(spans, expected, atol=0.15)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_kv_cache_growth_does_not_change_the_result(random_model_directory, beam_size, load_backend, monkeypatch):
    def generate_hypothesis(cache_increment):
        for name in ("_CPU_CACHE_INCREMENT", "_GPU_CACHE_INCREMENT"):
            monkeypatch.setattr(beam_search, name, cache_increment)
        driver = DecodingDriver(backend, DecodingOptions(beam_size, max_tokens=10))
        return driver.generate_hypotheses(read_demo_clips("test", 1), ["it"])[0]

    backend = load_backend(random_model_directory)
    # With tied random weights, the decoder would only repeat its input.
    backend.bundle.model.decoder.layer_norm.weight.data[::2] = -1
    expected = generate_hypothesis(16)
    assert expected.text
    assert generate_hypothesis(4) == expected


def test_padded_scoring_equals_scoring_each_clip_alone(tone_whisper_directory, monkeypatch):
    def compute_scores():
        states = backend.encode(clips)
        ctc_scores = backend.ctc.score_texts(states, texts)
        decoder_scores = backend.create_decoder(states).score_texts(["ka"] * len(clips), texts)
        return np.concatenate([*ctc_scores.values(), *decoder_scores.values()])

    backend = TorchBackend.load(tone_whisper_directory, "cpu", "full")
    clips = [make_utterance(range(word_count))[0] for word_count in (2, 5, 3, 4)]
    texts = {0: ["a b", "b", ""], 1: ["a b c d e", "a c d e", "a b z"], 3: ["a " * 500, "a b c d"]}
    expected = compute_scores()
    emulate_cuda(monkeypatch)
    np.testing.assert_allclose(compute_scores(), expected, rtol=1e-4, atol=1e-3)
