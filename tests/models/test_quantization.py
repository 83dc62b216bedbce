import weakref

import pytest
import torch
from helpers import read_demo_clips

from buzzasr.audio import WINDOW_SAMPLES
from buzzasr.models import quantization
from buzzasr.models.base import pad_clips
from buzzasr.models.device import Hardware
from buzzasr.models.quantization import is_int8_available, load_inference_bundle, quantize_model
from buzzasr.models.serialization import load_bundle, save_bundle

pytestmark = pytest.mark.skipif(not is_int8_available(), reason="needs an x86 processor")

CPU = Hardware(torch.device("cpu"))


@torch.no_grad()
def compute_logits(bundle, window_length=128_000):
    tokenizer = bundle.tokenizer
    prefix = [tokenizer.start_id, tokenizer.language_ids["ka"], tokenizer.transcribe_id, tokenizer.no_timestamps_id]
    tokens = torch.tensor([[*prefix, 200, 100, 50], [*prefix, 7, 8, 9]])
    audio = pad_clips(read_demo_clips("dev", 2), window_length)
    return bundle.model(audio, torch.full((2,), window_length), tokens).decoder_logits


@pytest.mark.slow
def test_int8_probabilities_are_close_to_float32(whisper_tiny_directory):
    bundle = load_bundle(whisper_tiny_directory)
    expected = compute_logits(bundle, WINDOW_SAMPLES).softmax(-1)
    quantize_model(bundle.model)
    total_variation = (compute_logits(bundle, WINDOW_SAMPLES).softmax(-1) - expected).abs().sum(-1).mean() / 2
    assert 0 < total_variation < 0.15


def test_packed_matrices_give_the_float32_logits(random_model_directory):
    logits = compute_logits(load_inference_bundle(random_model_directory, CPU, allow_int8=False))
    torch.testing.assert_close(logits, compute_logits(load_bundle(random_model_directory)))


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int8_from_the_stored_dtype_is_identical_and_releases_the_file(random_model_directory, tmp_path, stored_dtype):
    save_bundle(load_bundle(random_model_directory), tmp_path, stored_dtype)
    reference = load_bundle(tmp_path)
    quantize_model(reference.model)
    bundle = load_inference_bundle(tmp_path, CPU, allow_int8=True)
    weights_path = tmp_path / "model.safetensors"
    with weights_path.open("r+b") as file:
        file.write(bytes(weights_path.stat().st_size))
    assert torch.equal(compute_logits(bundle), compute_logits(reference))


def test_original_matrices_are_freed_during_the_conversion(random_model_directory):
    references = []

    def convert_matrix(weight):
        assert all(reference() is None for reference in references[:-1])
        references.append(weakref.ref(weight))
        return torch.nn.Identity()

    quantization._convert_matrices(load_bundle(random_model_directory).model, convert_matrix)
    assert len(references) > 1


@pytest.mark.parametrize("allow_int8", [False, True])
def test_a_converted_model_cannot_be_saved(random_model_directory, tmp_path, allow_int8):
    with pytest.raises(NotImplementedError, match="cannot be saved"):
        save_bundle(load_inference_bundle(random_model_directory, CPU, allow_int8), tmp_path)
