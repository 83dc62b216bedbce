"""The encoders of wav2vec 2.0, Omnilingual and w2v-BERT, and the adapter on top of them, as ONNX graphs."""

from functools import partial
from typing import Any

import torch
from onnx import TensorProto
from torch import nn

from buzzasr.models.adapter import ConvAdapter
from buzzasr.models.onnx_graphs import builder
from buzzasr.models.onnx_graphs.builder import (
    Value,
    apply_activation,
    apply_convolution,
    apply_layer_norm,
    compute_attention,
    compute_power_spectrum,
    split_heads,
)
from buzzasr.models.wav2vec2.conformer import FFT_SAMPLES, HOP_SAMPLES, Wav2Vec2BertEncoder
from buzzasr.models.wav2vec2.encoders import VARIANCE_EPSILON, OmnilingualEncoder, Wav2Vec2Encoder

# These encoders are deep, and some frames have outliers.
_apply_linear = partial(builder.apply_linear, scale_rows=True)
_apply_linears = partial(builder.apply_linears, scale_rows=True)


def encode_with_wav2vec2(audio: Value, encoder: Wav2Vec2Encoder) -> Value:
    """Map 1 x samples, a whole number of frames, to 1 x frames x width. The other `encode_with_*` do the same."""
    model = encoder.model
    config = encoder.config
    features = _extract_features(audio, encoder, model.feature_extractor.conv_layers, config.feat_extract_activation)
    states = _project_features(features, model.feature_projection)
    states += _embed_positions(states, model.encoder.pos_conv_embed.conv, config.feat_extract_activation)
    if config.do_stable_layer_norm:
        return apply_layer_norm(_run_pre_norm_layers(states, encoder), model.encoder.layer_norm)
    states = apply_layer_norm(states, model.encoder.layer_norm)
    layer: Any
    for layer in encoder.get_layers():
        states = apply_layer_norm(states + _attend(states, layer.attention), layer.layer_norm)
        states += _apply_feed_forward(states, layer.feed_forward, config.hidden_act)
        states = apply_layer_norm(states, layer.final_layer_norm)
    return states


def encode_with_omnilingual(audio: Value, encoder: OmnilingualEncoder) -> Value:
    tower = encoder.model.audio_tower
    activation = encoder.config.hidden_act
    features = _extract_features(audio, encoder, tower.subsampling.conv_layers, activation)
    states = _project_features(features, tower.subsampling)
    states += _embed_positions(states, tower.encode_positions.conv, activation)
    return apply_layer_norm(_run_pre_norm_layers(states, encoder), tower.layer_norm)


def encode_with_conformer(audio: Value, encoder: Wav2Vec2BertEncoder) -> Value:
    filter_bank = encoder.filter_bank
    frame_samples = len(filter_bank.window)
    frame_transform = filter_bank.apply_window(torch.eye(frame_samples, dtype=torch.float64))
    padded = audio.pad_samples(frame_samples - HOP_SAMPLES, 0)
    energies = compute_power_spectrum(padded, frame_transform, FFT_SAMPLES, HOP_SAMPLES) @ filter_bank.filters
    features = _standardize(energies.apply("Max", torch.finfo(torch.float32).eps).apply("Log"), correction=1)
    stacked = features.reshape(1, -1, encoder.features_per_frame * encoder.feature_bin_count)
    states = _project_features(stacked, encoder.model.feature_projection)
    config = encoder.config
    distance_indices = _compute_distance_indices(states.get_size(1), config)
    layer: Any
    for layer in encoder.get_layers():
        normed = apply_layer_norm(states, layer.ffn1_layer_norm)
        states += _apply_feed_forward(normed, layer.ffn1, config.hidden_act) * 0.5
        normed = apply_layer_norm(states, layer.self_attn_layer_norm)
        states += _attend_with_distances(normed, layer.self_attn, distance_indices)
        states += _apply_convolution_module(states, layer.conv_module, config.hidden_act)
        normed = apply_layer_norm(states, layer.ffn2_layer_norm)
        states += _apply_feed_forward(normed, layer.ffn2, config.hidden_act) * 0.5
        states = apply_layer_norm(states, layer.final_layer_norm)
    return states


def apply_adapter(states: Value, adapter: ConvAdapter) -> Value:
    states = _apply_linear((states - adapter.mean) * adapter.scale, adapter.projection)
    block: Any
    for block in adapter.blocks:
        margin = block.depthwise_conv.kernel_size[0] // 2
        normed = apply_layer_norm(_convolve_frames(states, block.depthwise_conv, (margin, margin)), block.layer_norm)
        states += _apply_linear(apply_activation(_apply_linear(normed, block.fc1), "gelu"), block.fc2)
    return apply_layer_norm(states, adapter.layer_norm)


def _standardize(values: Value, correction: int) -> Value:
    """Give `values` zero mean and unit variance along axis 1."""
    centered = values - values.apply("ReduceMean", axes=[1])
    divisor = (values.get_size(1) - correction).apply("Cast", to=TensorProto.FLOAT)
    variance = centered.apply("ReduceSumSquare", axes=[1]) / divisor
    return centered / (variance + VARIANCE_EPSILON).apply("Sqrt")


def _extract_features(
    audio: Value, encoder: Wav2Vec2Encoder | OmnilingualEncoder, layers: Any, activation: str
) -> Value:
    if encoder.preprocessor_config.get("do_normalize", True):
        audio = _standardize(audio, correction=0)
    features = audio.pad_samples(*encoder.audio_padding).apply("Unsqueeze", [1])
    for layer in layers:
        features = apply_convolution(features, layer.conv)
        norm = getattr(layer, "layer_norm", None)
        if isinstance(norm, nn.GroupNorm):
            # It has a group for each channel.
            features = features.apply("InstanceNormalization", norm.weight, norm.bias, epsilon=norm.eps)
        elif norm:
            features = apply_layer_norm(features.transpose(0, 2, 1), norm).transpose(0, 2, 1)
        features = apply_activation(features, activation)
    return features.transpose(0, 2, 1)


def _project_features(features: Value, module: Any) -> Value:
    return _apply_linear(apply_layer_norm(features, module.layer_norm), module.projection)


def _convolve_frames(states: Value, convolution: nn.Conv1d, padding: tuple[int, int]) -> Value:
    return apply_convolution(states.transpose(0, 2, 1), convolution, padding).transpose(0, 2, 1)


def _embed_positions(states: Value, convolution: nn.Conv1d, activation: str) -> Value:
    [kernel_size] = convolution.kernel_size
    padding = (kernel_size // 2, (kernel_size - 1) // 2)
    return apply_activation(_convolve_frames(states, convolution, padding), activation)


def _run_pre_norm_layers(states: Value, encoder: Wav2Vec2Encoder | OmnilingualEncoder) -> Value:
    layer: Any
    for layer in encoder.get_layers():
        states += _attend(apply_layer_norm(states, layer.layer_norm), layer.attention)
        normed = apply_layer_norm(states, layer.final_layer_norm)
        states += _apply_feed_forward(normed, layer.feed_forward, encoder.config.hidden_act)
        # MMS has an adapter for each language.
        if adapter := getattr(layer, "adapter_layer", None):
            hidden = _apply_linear(apply_layer_norm(states, adapter.norm), adapter.linear_1)
            states += _apply_linear(apply_activation(hidden, "relu"), adapter.linear_2)
    return states


def _attend(states: Value, attention: Any) -> Value:
    projections = _apply_linears(states, [attention.q_proj, attention.k_proj, attention.v_proj])
    return _apply_linear(compute_attention(projections, attention.num_heads, attention.head_dim), attention.out_proj)


def _apply_feed_forward(states: Value, module: Any, activation: str) -> Value:
    hidden = apply_activation(_apply_linear(states, module.intermediate_dense), activation)
    return _apply_linear(hidden, module.output_dense)


def _compute_distance_indices(frame_count: Value, config: Any) -> Value:
    """Return 1 x heads x queries x keys: the row of the distance embedding for each pair of frames."""
    positions = frame_count.create_range()
    left_limit: int = config.left_max_position_embeddings
    distances = positions - positions.reshape(-1, 1)
    indices = distances.apply("Clip", -left_limit, config.right_max_position_embeddings) + left_limit
    return indices.apply("Expand", [1, config.num_attention_heads, 1, 1])


def _attend_with_distances(states: Value, attention: Any, distance_indices: Value) -> Value:
    projections = _apply_linears(states, [attention.linear_q, attention.linear_k, attention.linear_v])
    embeddings = attention.scaling * attention.distance_embedding.weight
    distance_scores = split_heads(projections[0], attention.num_heads) @ embeddings.T
    bias = distance_scores.apply("GatherElements", distance_indices, axis=3)
    context = compute_attention(projections, attention.num_heads, embeddings.shape[1], bias)
    return _apply_linear(context, attention.linear_out)


def _apply_convolution_module(states: Value, module: Any, activation: str) -> Value:
    normed = apply_layer_norm(states, module.layer_norm)
    values, gates = _apply_linear(normed, module.pointwise_conv1).split_last_axis(2)
    causal_padding = (module.depthwise_conv.kernel_size[0] - 1, 0)
    states = _convolve_frames(values * gates.apply("Sigmoid"), module.depthwise_conv, causal_padding)
    states = apply_activation(apply_layer_norm(states, module.depthwise_layer_norm), activation)
    return _apply_linear(states, module.pointwise_conv2)
