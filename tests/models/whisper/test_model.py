import pytest
import torch
from helpers import read_demo_clips
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from buzzasr.audio import WINDOW_SAMPLES
from buzzasr.models.base import LayerOptions, pad_clips
from buzzasr.models.kv_cache import KvCache
from buzzasr.models.masks import create_key_padding_mask
from buzzasr.models.serialization import load_bundle

CLIPS = read_demo_clips("dev", 2)
# <|startoftranscript|>, then text tokens.
TOKENS = torch.tensor([[50258, 11, 12, 13, 200, 100, 50], [50258, 21, 22, 23, 7, 8, 9]])
WINDOW_LENGTHS = torch.tensor([32_000, 12_800])


@pytest.fixture(scope="module")
def model(whisper_tiny_directory):
    return load_bundle(whisper_tiny_directory).model.requires_grad_(False)


@pytest.fixture
def audio():
    """The second clip is louder beyond its window, which no result may depend on."""
    batch = pad_clips([clip[:32_000] for clip in CLIPS], 32_000)
    batch[1, 12_800:] *= 100
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("directory_fixture", ["whisper_tiny_directory", "random_v3_model_directory"])
@torch.no_grad()
def test_logits_equal_those_of_transformers_on_a_full_window(request, directory_fixture):
    directory = request.getfixturevalue(directory_fixture)
    reference = WhisperForConditionalGeneration.from_pretrained(directory)
    extractor = WhisperFeatureExtractor(feature_size=reference.config.num_mel_bins)
    features = extractor(CLIPS, sampling_rate=16_000, return_tensors="pt").input_features
    expected = reference(features, decoder_input_ids=TOKENS).logits
    output = load_bundle(directory).model(pad_clips(CLIPS, WINDOW_SAMPLES), torch.full((2,), WINDOW_SAMPLES), TOKENS)
    torch.testing.assert_close(output.decoder_logits, expected, atol=2e-3, rtol=1e-4)


def test_steps_with_a_kv_cache_equal_one_pass(model, audio):
    cross_attention = model.decoder.project_encoder_states(*model.encoder(audio, WINDOW_LENGTHS))
    kv_cache = KvCache(cross_attention, len(TOKENS), 16)
    steps = [model.decoder(tokens, cross_attention, kv_cache) for tokens in TOKENS.split([4, 1, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), model.decoder(TOKENS, cross_attention), atol=1e-3, rtol=1e-4)


def test_encoder_states_in_a_padded_batch_equal_those_of_the_clip_alone(model, audio):
    states, frame_counts = model.encoder(audio, WINDOW_LENGTHS)
    expected, _ = model.encoder(audio[1:, :12_800], WINDOW_LENGTHS[1:])
    assert frame_counts.tolist() == [100, 40]
    torch.testing.assert_close(states[1:, :40], expected, atol=1e-3, rtol=1e-4)


def test_decoder_logits_in_a_padded_batch_equal_those_of_the_clip_alone(model, audio):
    logits = model(audio, WINDOW_LENGTHS, TOKENS).decoder_logits
    expected = model(audio[1:, :12_800], WINDOW_LENGTHS[1:], TOKENS[1:]).decoder_logits
    torch.testing.assert_close(logits[1:], expected, atol=1e-3, rtol=1e-4)


def test_spec_augment_in_a_padded_batch_uses_the_mean_of_the_clips_window(model, audio):
    bin_mask = (torch.arange(80) < 20).expand(2, -1)[:, :, None]
    time_mask = (torch.arange(200) % 10 == 0).expand(2, -1)[:, None]
    states = model.encoder.embed_audio(audio, WINDOW_LENGTHS, (bin_mask, time_mask))
    expected = model.encoder.embed_audio(audio[1:, :12_800], None, (bin_mask[1:], time_mask[1:, :, :80]))
    torch.testing.assert_close(states[1:, :40], expected, atol=1e-4, rtol=1e-4)


def test_bfloat16_attention_masks_padding(model, audio):
    with torch.autocast("cpu", torch.bfloat16):
        states = model.encoder.embed_audio(audio, WINDOW_LENGTHS)
        other_states = states.clone()
        other_states[1, 40:] = 5
        outputs = [model.encoder.run_layers(inputs, torch.tensor([100, 40])) for inputs in (states, other_states)]
    assert torch.equal(outputs[0][1, :40], outputs[1][1, :40])


def test_equal_lengths_need_no_mask():
    assert create_key_padding_mask(torch.tensor([5, 5]), torch.zeros(2, 5, 8)) is None


@pytest.mark.parametrize(
    ("sample_count", "short_context", "expected"),
    [(16_000, True, 24_000), (16_000, False, WINDOW_SAMPLES), (29 * 16_000, True, WINDOW_SAMPLES)],
)
def test_window_length_depends_only_on_the_clip(model, sample_count, short_context, expected):
    assert model.encoder.get_window_length(sample_count, short_context, frame_multiple=25) == expected


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_gradients_of_a_padded_batch_equal_the_sum_over_its_clips(
    random_model_directory, audio, device, gradient_checkpointing
):
    model = load_bundle(random_model_directory).model.to(device).train()
    model.set_layer_options(LayerOptions(gradient_checkpointing=gradient_checkpointing))

    def compute_gradient(rows):
        lengths = WINDOW_LENGTHS[rows]
        output = model(audio[rows, : lengths.max()].to(device), lengths, TOKENS[rows].to(device))
        return torch.autograd.grad(output.decoder_logits[..., 0].sum(), model.encoder.conv1.weight)[0]

    expected = compute_gradient([0]) + compute_gradient([1])
    assert (compute_gradient([0, 1]) - expected).norm() < 5e-3 * expected.norm()
