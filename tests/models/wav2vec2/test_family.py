"""The CTC encoders against transformers' own forward pass, as miniatures and with wav2vec 2.0's real weights."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ctc_miniatures import NAMES, write_miniature
from helpers import read_demo_clips
from safetensors.torch import load_file, save_file

import buzzasr
from buzzasr.models.adapter import AdaptedEncoder, ConvAdapter
from buzzasr.models.base import AsrModel, CtcHead, pad_clips
from buzzasr.models.lora import add_lora_adapters, merge_lora_adapters
from buzzasr.models.serialization import load_bundle, save_bundle
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.training.frozen_encoder import select_layers
from buzzasr.utils.hub import resolve_model_directory

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ctc-encoders")]

WAV2VEC2 = "facebook/wav2vec2-base-960h"
# Noise keeps the filter bank energies of the synthetic silence above rounding errors.
SPEECH = np.concatenate(read_demo_clips("test", 2))[:32_000] + np.random.default_rng(0).normal(0, 1e-3, 32_000)
SPEECH = SPEECH.astype(np.float32)


@pytest.fixture(scope="module", params=NAMES)
def miniature(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    model, extractor = write_miniature(request.param, directory)
    return SimpleNamespace(name=request.param, directory=directory, model=model, extractor=extractor)


@torch.no_grad()
def encode_clips(encoder, clips):
    lengths = [encoder.get_window_length(len(clip), True, 1) for clip in clips]
    states, frame_counts = encoder(pad_clips(clips, max(lengths)), torch.tensor(lengths))
    return [row[:count] for row, count in zip(states, frame_counts, strict=True)]


def prepare_inputs(miniature, clip):
    """Return transformers' input, padded as buzzasr pads it to get a frame for each 320 samples."""
    if miniature.name == "w2v-bert":
        return miniature.extractor(np.pad(clip, (240, 0)), sampling_rate=16_000, return_tensors="pt").input_features
    values = miniature.extractor(clip, sampling_rate=16_000, return_tensors="pt").input_values
    return torch.nn.functional.pad(values, (40, 40))


def save_adapted_model(source_directory, directory):
    bundle = load_bundle(source_directory)
    torch.manual_seed(0)
    encoder = AdaptedEncoder(select_layers(bundle.model.encoder, 2), ConvAdapter(32))
    model = AsrModel(encoder, CtcHead("ab ", encoder.width), None).eval()
    save_bundle(replace(bundle, model=model, language_tokens={"kat": "ka"}), directory)
    return model


@pytest.mark.parametrize("sample_count", [640, 9600, 32_000])
def test_states_equal_those_of_transformers(miniature, sample_count):
    clip = SPEECH[-sample_count:]
    expected = miniature.model.base_model(prepare_inputs(miniature, clip)).last_hidden_state[0]
    [states] = encode_clips(load_bundle(miniature.directory).model.encoder, [clip])
    torch.testing.assert_close(states, expected, atol=2e-3, rtol=0)


def test_a_pretrained_head_keeps_the_blank_and_the_characters(miniature):
    model = load_bundle(miniature.directory).model
    if miniature.name in ("w2v-bert", "xls-r"):
        assert model.ctc_head is None
        return
    expected = miniature.model(prepare_inputs(miniature, SPEECH)).logits[0, :, [0, 4, 5, 6, 7]].log_softmax(dim=1)
    assert model.ctc_head.characters == " abc"
    torch.testing.assert_close(model.ctc_head(encode_clips(model.encoder, [SPEECH])[0]), expected, atol=2e-3, rtol=0)


def test_padding_does_not_change_the_states(miniature, tmp_path):
    encoder = save_adapted_model(miniature.directory, tmp_path).encoder
    clips = [SPEECH[:5001], SPEECH, SPEECH[:20_000]]
    for clip, states in zip(clips, encode_clips(encoder, clips), strict=True):
        torch.testing.assert_close(states, encode_clips(encoder, [clip])[0], atol=1e-3, rtol=0)


def test_a_saved_model_loads_with_equal_states(miniature, tmp_path):
    expected = encode_clips(save_adapted_model(miniature.directory, tmp_path).encoder, [SPEECH])[0]
    torch.testing.assert_close(encode_clips(load_bundle(tmp_path).model.encoder, [SPEECH])[0], expected)


def test_transformers_loads_the_saved_layers(miniature, tmp_path):
    from transformers import AutoModel

    backbone = save_adapted_model(miniature.directory, tmp_path).encoder.backbone
    states = AutoModel.from_pretrained(tmp_path)(prepare_inputs(miniature, SPEECH)).last_hidden_state[0]
    torch.testing.assert_close(states, encode_clips(backbone, [SPEECH])[0], atol=2e-3, rtol=0)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "layers.2.final_layer_norm" in name]


def test_a_clip_gets_the_same_states_in_any_batch(miniature, tmp_path, device):
    save_adapted_model(miniature.directory, tmp_path)
    backend = TorchBackend.load(tmp_path, device)
    clips = [SPEECH[:16_000], SPEECH[16_000:], SPEECH[:15_000]]
    for clip, states in zip(clips, backend.encode(clips), strict=True):
        torch.testing.assert_close(states, backend.encode([clip])[0], atol=0 if device == "cpu" else 0.1, rtol=0)


@pytest.mark.parametrize("sample_count", [1, 320, 321])
def test_a_very_short_clip_has_finite_states(miniature, sample_count):
    [states] = encode_clips(load_bundle(miniature.directory).model.encoder, [SPEECH[:sample_count]])
    assert states.isfinite().all()


def test_merging_lora_adapters_keeps_the_states(miniature):
    model = add_lora_adapters(load_bundle(miniature.directory).model, rank=2, seed=0).eval()
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.1)
    [expected] = encode_clips(model.encoder, [SPEECH])
    [states] = encode_clips(merge_lora_adapters(model).encoder, [SPEECH])
    torch.testing.assert_close(states, expected, atol=1e-3, rtol=0)


def test_a_missing_weight_is_an_error(tmp_path):
    write_miniature("w2v-bert", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["encoder.layers.1.ffn1.output_dense.weight"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(buzzasr.BuzzError, match=r"lack 'encoder\.layers\.1\.ffn1"):
        load_bundle(tmp_path)


def test_another_sample_rate_is_refused(tmp_path):
    write_miniature("w2v-bert", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"sampling_rate": 8000}))
    with pytest.raises(buzzasr.BuzzError, match="expects audio at 8000 Hz"):
        load_bundle(tmp_path)


def test_an_encoder_without_a_head_must_be_trained_first(tmp_path):
    write_miniature("w2v-bert", tmp_path)
    with pytest.raises(buzzasr.BuzzError, match="`buzzasr train` as --base"):
        buzzasr.load(tmp_path)


@pytest.mark.network
def test_real_wav2vec2_has_the_posteriors_that_it_has_in_transformers():
    from transformers import AutoFeatureExtractor, AutoModelForCTC

    real_model = SimpleNamespace(name="wav2vec2", extractor=AutoFeatureExtractor.from_pretrained(WAV2VEC2))
    logits = AutoModelForCTC.from_pretrained(WAV2VEC2)(prepare_inputs(real_model, SPEECH)).logits[0]
    model = load_bundle(resolve_model_directory(WAV2VEC2)).model
    log_probs = model.ctc_head(encode_clips(model.encoder, [SPEECH])[0])
    assert model.ctc_head.characters.startswith(" ETAON")
    # Ids 1 to 3 are special tokens.
    torch.testing.assert_close(log_probs.exp(), logits[:, [0, *range(4, 32)]].softmax(dim=1), atol=1e-3, rtol=0)
