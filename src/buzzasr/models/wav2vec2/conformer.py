"""w2v-BERT 2.0: transformers' modules and weights, with a faster forward pass through each Conformer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from buzzasr.audio import SAMPLE_RATE
from buzzasr.errors import BuzzError
from buzzasr.models.adapter import convolve_depthwise
from buzzasr.models.base import SpecAugmentMasks
from buzzasr.models.invariance import use_invariant_attention
from buzzasr.models.masks import create_key_padding_mask, create_padding_mask, mask_states
from buzzasr.models.wav2vec2.encoders import TransformersEncoder, standardize

# Kaldi's filter bank features, as SeamlessM4TFeatureExtractor computes them.
_WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
FFT_SAMPLES = 512
_PREEMPHASIS = 0.97
_MIN_FREQUENCY = 20
_PCM_SCALE = 2**15
_POINTWISE_CONVOLUTIONS = ("pointwise_conv1", "pointwise_conv2")


class Wav2Vec2BertEncoder(TransformersEncoder):
    model_type = "wav2vec2-bert"
    samples_per_frame = 2 * HOP_SAMPLES
    # The relative position bias of a 30 s window is over half of this.
    saved_activations = 120

    def __init__(self, model: Any, preprocessor_config: Mapping[str, Any]) -> None:
        super().__init__(model, preprocessor_config)
        if (embedding_type := self.config.position_embeddings_type) != "relative_key":
            raise BuzzError(f"position_embeddings_type is {embedding_type}. Use a w2v-BERT with relative_key.")
        self.feature_bin_count = self.config.feature_projection_input_dim // self.features_per_frame
        self.filter_bank = _FilterBank(self.feature_bin_count)
        # As linear layers, these need no transposes, and get int8 kernels and LoRA adapters.
        for layer in model.encoder.layers:
            for name in _POINTWISE_CONVOLUTIONS:
                convolution = getattr(layer.conv_module, name)
                linear = nn.Linear(convolution.in_channels, convolution.out_channels, bias=False, device="meta")
                linear.weight = nn.Parameter(convolution.weight.detach()[..., 0])
                setattr(layer.conv_module, name, linear)

    def get_layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.model.encoder.layers
        return layers

    def freeze_front_end(self) -> None:
        self.model.feature_projection.requires_grad_(False)

    def get_transformers_weights(self) -> dict[str, Tensor]:
        weights = super().get_transformers_weights()
        return {name: tensor[..., None] if ".pointwise_conv" in name else tensor for name, tensor in weights.items()}

    def embed_audio(
        self, audio: Tensor, lengths: Tensor | None = None, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> Tensor:
        features = self.filter_bank(audio)
        feature_counts = None if lengths is None else lengths // HOP_SAMPLES
        is_padding = create_padding_mask(feature_counts, features.shape[1], features.device)
        features = standardize(features, None if is_padding is None else is_padding[..., None], correction=1)
        features = mask_states(features, spec_augment_masks)
        stacked = features.reshape(len(audio), -1, self.features_per_frame * self.feature_bin_count)
        states: Tensor = self.model.feature_projection(stacked)[0]
        return states

    def run_layers(self, states: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        # The residual stream is float32 even under autocast.
        states = states.float()
        key_padding_mask = create_key_padding_mask(frame_counts, states)
        for layer in self.get_layers():
            states = self.layer_options.run_layer(layer, states, key_padding_mask, forward=_run_conformer_layer)
        return states


class _FilterBank(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, bin_count: int) -> None:
        from transformers.audio_utils import mel_filter_bank, window_function

        super().__init__()
        filters = mel_filter_bank(
            num_frequency_bins=FFT_SAMPLES // 2 + 1,
            num_mel_filters=bin_count,
            min_frequency=_MIN_FREQUENCY,
            max_frequency=SAMPLE_RATE // 2,
            sampling_rate=SAMPLE_RATE,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        window = _PCM_SCALE * window_function(_WINDOW_SAMPLES, "povey", periodic=False)
        self.register_buffer("window", torch.from_numpy(window).float(), persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        """Map clips x samples to log energies, clips x feature frames x bins. A frame ends every 10 ms."""
        # The power spectrum exceeds the range of half precision.
        with torch.autocast("cuda" if audio.is_cuda else "cpu", enabled=False):
            frames = F.pad(audio, (_WINDOW_SAMPLES - HOP_SAMPLES, 0)).unfold(1, _WINDOW_SAMPLES, HOP_SAMPLES)
            spectrum = torch.fft.rfft(self.apply_window(frames), FFT_SAMPLES)
            energies: Tensor = (spectrum.real.square() + spectrum.imag.square()) @ self.filters
            return energies.clamp(min=torch.finfo(torch.float32).eps).log()

    def apply_window(self, frames: Tensor) -> Tensor:
        """Remove the mean of each of `frames` (... x samples), and apply the pre-emphasis and the window."""
        frames = frames - frames.mean(dim=-1, keepdim=True)
        frames = frames - _PREEMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
        return frames * self.window


def _run_conformer_layer(layer: Any, states: Tensor, key_padding_mask: Tensor | None, dropout: float) -> Tensor:
    """Transform `states` (clips x frames x width) as `Wav2Vec2BertEncoderLayer.forward` does."""
    states = states.add(F.dropout(layer.ffn1(layer.ffn1_layer_norm(states)), dropout), alpha=0.5)
    attended = _run_attention(layer.self_attn, layer.self_attn_layer_norm(states), key_padding_mask)
    states = states + F.dropout(attended, dropout)
    states = states + F.dropout(_run_convolution_module(layer.conv_module, states), dropout)
    states = states.add(F.dropout(layer.ffn2(layer.ffn2_layer_norm(states)), dropout), alpha=0.5)
    normed: Tensor = layer.final_layer_norm(states)
    return normed


def _run_attention(attention: Any, states: Tensor, key_padding_mask: Tensor | None) -> Tensor:
    queries, keys, values = (
        project(states).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for project in (attention.linear_q, attention.linear_k, attention.linear_v)
    )
    bias = _compute_position_bias(attention, queries)
    if key_padding_mask is not None:
        bias = bias + key_padding_mask
    with use_invariant_attention(queries):
        context = F.scaled_dot_product_attention(queries, keys, values, bias)
    output: Tensor = attention.linear_out(context.transpose(1, 2).flatten(2))
    return output


def _compute_position_bias(attention: Any, queries: Tensor) -> Tensor:
    """Return clips x heads x frames x frames: each query's score for the embedding of its clamped distance to each key.

    transformers looks up an embedding for each pair of frames. This scores each distinct distance once, repeats the
    two extremes, and shifts each row by one more column than the previous one.
    """
    frame_count = queries.shape[2]
    scores = F.linear(queries, attention.scaling * attention.distance_embedding.weight)
    margin_shape = (-1, -1, -1, frame_count)
    rows = torch.cat([scores[..., :1].expand(margin_shape), scores, scores[..., -1:].expand(margin_shape)], dim=3)
    start = frame_count + attention.left_max_position_embeddings
    return rows.flatten(2)[..., start:].unfold(2, frame_count, rows.shape[3] - 1)


def _run_convolution_module(module: Any, states: Tensor) -> Tensor:
    """The convolution is causal, so padding at the end needs no mask."""
    states = F.glu(module.pointwise_conv1(module.layer_norm(states)))
    states = F.pad(states, (0, 0, module.depthwise_conv.kernel_size[0] - 1, 0))
    states = module.depthwise_layer_norm(convolve_depthwise(module.depthwise_conv, states))
    output: Tensor = module.pointwise_conv2(module.activation(states))
    return output
