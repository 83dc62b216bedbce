"""Whisper's encoder, and its decoder for teacher forcing, as ONNX graphs."""

import math
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from torch import nn

from buzzasr.models.onnx_graphs.builder import (
    GraphBuilder,
    Value,
    apply_activation,
    apply_convolution,
    apply_layer_norm,
    apply_linear,
    apply_linears,
    apply_matrix,
    compute_attention,
    compute_power_spectrum,
)
from buzzasr.models.torch_backend import INFERENCE_FRAME_MULTIPLE
from buzzasr.models.whisper.features import DYNAMIC_RANGE, HOP_SAMPLES, SAMPLES_PER_FRAME, WINDOW_FRAMES, LogMel
from buzzasr.models.whisper.layers import Attention, DecoderLayer, EncoderLayer
from buzzasr.models.whisper.model import WhisperDecoder, WhisperEncoder


def encode_audio(audio: Value, encoder: WhisperEncoder, short_context: bool) -> Value:
    """Map 1 x samples, of at most 30 s, to the states of its whole window: 1 x frames x width."""
    window_lengths = [
        encoder.get_window_length(frame_count * SAMPLES_PER_FRAME, short_context, INFERENCE_FRAME_MULTIPLE)
        for frame_count in range(WINDOW_FRAMES + 1)
    ]
    sample_count = audio.get_size(1)
    window_length = audio.graph.to_value(window_lengths).apply("Gather", sample_count.divide_up(SAMPLES_PER_FRAME))
    features = _compute_log_mel(audio.pad_samples(0, window_length - sample_count), encoder.log_mel)
    features = apply_convolution(features.transpose(0, 2, 1), encoder.conv1).transpose(0, 2, 1)
    states = apply_activation(_apply_strided_convolution(apply_activation(features, "gelu"), encoder.conv2), "gelu")
    states += audio.graph.to_value(encoder.embed_positions.weight).slice_axis(0, 0, states.get_size(1))
    for layer in cast(Iterable[EncoderLayer], encoder.layers):
        states += _attend_to_self(apply_layer_norm(states, layer.self_attn_layer_norm), layer.self_attn)
        states += _apply_feed_forward(states, layer)
    return apply_layer_norm(states, encoder.layer_norm)


def build_decoder_graph(graph: GraphBuilder, decoder: WhisperDecoder) -> None:
    """Map one clip's states and a prefix tree of embedding rows to each node's log probabilities of the next token."""
    encoder_states = graph.add_input("states", np.float32, [1, "frames", decoder.width])
    token_indices = graph.add_input("token_indices", np.int64, [1, "nodes"])
    positions = graph.add_input("positions", np.int64, ["nodes"])
    attention_bias = graph.add_input("attention_bias", np.float32, ["nodes", "nodes"])
    states = graph.to_value(decoder.embedding).apply("Gather", token_indices)
    states += graph.to_value(decoder.embed_positions.weight).apply("Gather", positions)
    for layer in cast(Iterable[DecoderLayer], decoder.layers):
        states += _attend_to_self(apply_layer_norm(states, layer.self_attn_layer_norm), layer.self_attn, attention_bias)
        attention = layer.encoder_attn
        queries = apply_linear(apply_layer_norm(states, layer.encoder_attn_layer_norm), attention.q_proj)
        keys_values = apply_linears(encoder_states, [attention.k_proj, attention.v_proj])
        context = compute_attention([queries, *keys_values], attention.head_count, attention.head_dim)
        states += apply_linear(context, attention.out_proj)
        states += _apply_feed_forward(states, layer)
    logits = apply_matrix(apply_layer_norm(states, decoder.layer_norm), decoder.embedding, None, scale_rows=True)
    graph.add_output("log_probs", logits.apply("LogSoftmax", axis=-1), [1, "nodes", len(decoder.embedding)])


def _compute_log_mel(audio: Value, log_mel: LogMel) -> Value:
    """Map 1 x samples to 1 x mel frames x bins, as `log_mel` does."""
    fft_size = len(log_mel.window)
    padded = audio.pad_samples(fft_size // 2, fft_size // 2 - HOP_SAMPLES, "reflect")
    power = compute_power_spectrum(padded, torch.diag(log_mel.window), fft_size, HOP_SAMPLES)
    features = (power @ log_mel.filters.T).apply("Max", 1e-10).apply("Log") / math.log(10)
    floor = features.apply("ReduceMax") - float(DYNAMIC_RANGE)
    return (features.apply("Max", floor) + 4.0) / 4.0


def _apply_strided_convolution(features: Value, convolution: nn.Conv1d) -> Value:
    """Apply kernel size 3 and stride 2 to 1 x frames x channels as a matrix product, which has an int8 kernel."""
    channel_count = convolution.in_channels
    pairs = features.reshape(1, -1, 2 * channel_count)
    previous = pairs.slice_axis(2, channel_count).slice_axis(1, 0, -1).apply("Pad", [0, 1, 0, 0, 0, 0])
    weight = convolution.weight.transpose(1, 2).flatten(1)
    return apply_matrix(previous.apply("Concat", pairs, axis=2), weight, convolution.bias, scale_rows=True)


def _attend_to_self(states: Value, attention: Attention, bias: Value | None = None) -> Value:
    projections = apply_linears(states, [attention.q_proj, attention.k_proj, attention.v_proj])
    context = compute_attention(projections, attention.head_count, attention.head_dim, bias)
    return apply_linear(context, attention.out_proj)


def _apply_feed_forward(states: Value, layer: EncoderLayer | DecoderLayer) -> Value:
    hidden = apply_activation(apply_linear(apply_layer_norm(states, layer.final_layer_norm), layer.fc1), "gelu")
    # A few positions have far larger activations than the others.
    return apply_linear(hidden, layer.fc2, scale_rows=True)
