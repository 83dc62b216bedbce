"""A clip's numbers and text depend on neither its batch nor the thread count."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from helpers import read_demo_clips

from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.types import DecodingOptions, RescoringWeights, get_decoding_options
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.invariance import disable_gemv
from buzzasr.models.kv_cache import KvCache
from buzzasr.models.quantization import is_int8_available
from buzzasr.models.torch_backend import TorchBackend, use_inference_mode
from buzzasr.models.whisper.beam_search import build_prefixes

DEMO_CLIPS = read_demo_clips("test", 4)
# Two of one length, which share an encoder pass, and one that is not a whole number of frames.
CLIPS = [DEMO_CLIPS[0][:7001], DEMO_CLIPS[1][:20_000], DEMO_CLIPS[2][:20_000], DEMO_CLIPS[3]]
# The indices of the clips, and the thread count.
BATCHES = [([0, 1, 2, 3], 2), ([3, 2, 1, 0, 1], 1), ([1], 3)]

pytestmark = pytest.mark.skipif(not is_int8_available(), reason="needs oneDNN's x86 kernels")


@contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_batch_invariant(compute_results):
    """`compute_results` maps clips to one comparable value each."""
    with use_threads(1):
        expected = [compute_results([clip])[0] for clip in CLIPS]
    for indices, thread_count in BATCHES:
        with use_threads(thread_count):
            assert compute_results([CLIPS[index] for index in indices]) == [expected[index] for index in indices]


def hash_tensors(tensors):
    return [hash(tensor.float().cpu().numpy().tobytes()) for tensor in tensors]


@pytest.fixture(params=["auto", "full"])
def precision(request):
    return request.param


@pytest.fixture
def stock_backend(request, precision, device):
    if device == "mps":
        pytest.skip("MPS kernels are not batch-invariant")
    backend = TorchBackend.load(request.getfixturevalue("whisper_tiny_directory"), device, precision)
    return TorchBackend(replace(backend.bundle, short_context=True), backend.hardware)


def decode_with_timestamps(driver, clips, language_token):
    chunks = [AudioChunk(0, clip) for clip in clips]
    return driver.decode_chunks(chunks, [language_token] * len(clips), [True] * len(clips))


@pytest.mark.network
def test_encoder_output_is_bit_equal(stock_backend):
    assert_batch_invariant(lambda clips: hash_tensors(stock_backend.encode(clips)))


@pytest.mark.network
def test_decoder_logits_are_bit_equal(stock_backend):
    decoder = stock_backend.bundle.model.decoder

    def compute_logits(clips):
        cross_attention = decoder.compute_cross_attention_cache(stock_backend.encode(clips))
        kv_cache = KvCache(cross_attention, len(clips), 32)
        prefixes = build_prefixes(stock_backend.bundle, ["it"] * len(clips))
        steps = [decoder(tokens, cross_attention, kv_cache) for tokens in (prefixes, prefixes[:, :1])]
        return hash_tensors(torch.cat([decoder.compute_logits(states) for states in steps], dim=1))

    with use_inference_mode(stock_backend.hardware):
        assert_batch_invariant(compute_logits)


def test_rescoring_is_bit_equal(trained_run_directory, precision):
    backend = TorchBackend.load(trained_run_directory, "cpu", precision)

    def compute_scores(clips):
        texts = {index: ["სამი " * (len(clip) // 7000), "ორი", "ორი ხე"] for index, clip in enumerate(clips)}
        states = backend.encode(clips)
        ctc_scores = backend.ctc.score_texts(states, texts)
        decoder_scores = backend.create_decoder(states).score_texts(["ka"] * len(clips), texts)
        return [[*ctc_scores[index], *decoder_scores[index]] for index in texts]

    assert_batch_invariant(compute_scores)


@pytest.mark.parametrize("decoding", ["auto", "ctc", "greedy", "beam", "paper"])
def test_text_timestamps_and_confidences_are_equal(trained_run_directory, decoding, precision):
    backend = TorchBackend.load(trained_run_directory, "cpu", precision)
    # The tuned weights may disable components.
    bundle = replace(backend.bundle, decoding_weights=RescoringWeights.create_default(backend.bundle.lm))
    driver = DecodingDriver(TorchBackend(bundle, backend.hardware), get_decoding_options(decoding))
    assert_batch_invariant(lambda clips: decode_with_timestamps(driver, clips, "ka"))


@pytest.mark.network
@pytest.mark.slow
def test_detected_language_and_attention_timestamps_are_equal(stock_backend):
    driver = DecodingDriver(stock_backend, DecodingOptions(max_tokens=5))
    assert_batch_invariant(lambda clips: decode_with_timestamps(driver, clips, None))


@torch.no_grad()
def test_single_row_gets_the_result_that_it_has_in_a_pair():
    torch.manual_seed(0)
    linear = torch.nn.Linear(1536, 384)
    row = torch.randn(1, 1, 1536)
    expected = linear(row.repeat(2, 1, 1))[:1]
    disable_gemv(linear)
    assert torch.equal(linear(row), expected)
