"""Write a model as ONNX graphs: that of an export, or those that replace torch on a CPU."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.errors import BuzzError
from buzzasr.inference.onnx_cache import DECODER_FILE, ENCODER_FILE
from buzzasr.models.adapter import AdaptedEncoder
from buzzasr.models.base import ModelBundle, SpeechEncoder
from buzzasr.models.onnx_graphs import wav2vec2, whisper
from buzzasr.models.onnx_graphs.builder import GraphBuilder, Value, create_model, save_model
from buzzasr.models.serialization import load_bundle
from buzzasr.models.wav2vec2.conformer import Wav2Vec2BertEncoder
from buzzasr.models.wav2vec2.encoders import OmnilingualEncoder, Wav2Vec2Encoder
from buzzasr.models.whisper.model import WhisperDecoder, WhisperEncoder

# Audio that exceeds one window is encoded in strides of at most this length, with context on both sides.
_MAX_STRIDE_SAMPLES = 14 * SAMPLE_RATE
_CONTEXT_SAMPLES = 2 * SAMPLE_RATE


@torch.no_grad()
def write_ctc_graph(bundle: ModelBundle, path: Path, use_int8: bool, input_gain: float = 1.0) -> None:
    """Write a graph that maps `audio` (clips x any number of samples) to `log_probs` (clips x frames x symbols)."""
    model = create_model()
    graph = GraphBuilder(model.graph, use_int8)
    encoder = bundle.model.encoder
    symbol_count = bundle.model.require_ctc_head().linear.out_features
    audio = graph.add_input("audio", np.float32, ["clips", "samples"])
    windows = _Windows(audio * input_gain, encoder.samples_per_frame)
    # One window at a time, so that memory is bounded, and no int8 scale depends on another clip.
    body, window_log_probs = graph.add_scan(windows.audio)
    states = _encode_audio(body.add_input("window", np.float32, [1, "window_samples"]), encoder, bundle.short_context)
    body.add_output("window_log_probs", _apply_ctc_head(states, bundle), [1, "window_frames", symbol_count])
    graph.add_output("log_probs", windows.join(window_log_probs, symbol_count), ["clips", "frames", symbol_count])
    save_model(model, path, _count_weight_bytes(encoder, use_int8))


@torch.no_grad()
def write_cached_graphs(model_directory: Path, directory: Path) -> int:
    """Write a model in int8: its encoder and CTC head for one window, and any decoder. Implements `GraphWriter`."""
    bundle = load_bundle(model_directory, keep_stored_dtype=True)
    encoder = bundle.model.encoder
    decoder = bundle.model.decoder
    model = create_model()
    graph = GraphBuilder(model.graph, use_int8=True)
    audio = graph.add_input("audio", np.float32, [1, "samples"])
    sample_count = audio.get_size(1)
    frame_count = sample_count.divide_up(encoder.samples_per_frame).apply("Max", 1)
    padded = audio.pad_samples(0, frame_count * encoder.samples_per_frame - sample_count)
    states = _encode_audio(padded, encoder, bundle.short_context)
    symbol_count = bundle.model.require_ctc_head().linear.out_features
    graph.add_output("log_probs", _apply_ctc_head(states, bundle), [1, "frames", symbol_count])
    if decoder:
        graph.add_output("states", states, [1, "frames", encoder.width])
    save_model(model, directory / ENCODER_FILE, _count_weight_bytes(encoder, use_int8=True))
    if decoder:
        assert isinstance(decoder, WhisperDecoder)
        model = create_model()
        whisper.build_decoder_graph(GraphBuilder(model.graph, use_int8=True), decoder)
        save_model(model, directory / DECODER_FILE, _count_weight_bytes(decoder, use_int8=True))
    return encoder.samples_per_frame


class _Windows:
    """Splits clips x samples into `audio`: windows x 1 x samples. A clip of at most 30 s is one window."""

    def __init__(self, clips: Value, samples_per_frame: int) -> None:
        self._clip_count = clips.get_size(0)
        sample_count = clips.get_size(1)
        self._frame_count = sample_count.divide_up(samples_per_frame).apply("Max", 1)
        self._is_long = sample_count.apply("Greater", WINDOW_SAMPLES)
        stride_count = self._frame_count.divide_up(_MAX_STRIDE_SAMPLES // samples_per_frame)
        self._window_count = self._is_long.apply("Where", stride_count, 1)
        self._stride = self._frame_count.divide_up(self._window_count)
        context = self._is_long.apply("Where", _CONTEXT_SAMPLES // samples_per_frame, 0)
        window_frames = self._stride + context * 2
        starts = self._window_count.create_range() * self._stride - context
        self._starts = starts.apply("Min", self._frame_count - window_frames).apply("Max", 0)

        padded = clips.pad_samples(0, self._frame_count * samples_per_frame - sample_count)
        frames = padded.reshape(self._clip_count, -1, samples_per_frame)
        frame_indices = self._starts.reshape(-1, 1) + window_frames.create_range()
        self.audio = frames.apply("Gather", frame_indices, axis=1).reshape(-1, 1, window_frames * samples_per_frame)

    def join(self, values: Value, width: int) -> Value:
        """Map windows x 1 x frames x `width` to clips x frames x `width`. A single window keeps any padding frames."""
        padded_frames = values.get_size(2)
        frame_indices = self._is_long.apply("Where", self._frame_count, padded_frames).create_range()
        window_indices = (frame_indices / self._stride).apply("Min", self._window_count - 1)
        offsets = frame_indices - self._starts.apply("Gather", window_indices)
        rows = values.reshape(self._clip_count, -1, width)
        return rows.apply("Gather", window_indices * padded_frames + offsets, axis=1)


def _encode_audio(audio: Value, encoder: SpeechEncoder, short_context: bool) -> Value:
    match encoder:
        case AdaptedEncoder():
            return wav2vec2.apply_adapter(_encode_audio(audio, encoder.backbone, short_context), encoder.adapter)
        case WhisperEncoder():
            return whisper.encode_audio(audio, encoder, short_context)
        case Wav2Vec2BertEncoder():
            return wav2vec2.encode_with_conformer(audio, encoder)
        case Wav2Vec2Encoder():
            return wav2vec2.encode_with_wav2vec2(audio, encoder)
        case OmnilingualEncoder():
            return wav2vec2.encode_with_omnilingual(audio, encoder)
    raise BuzzError(f"The model type {encoder.model_type} has no ONNX graph. Use --to transformers.")


def _apply_ctc_head(states: Value, bundle: ModelBundle) -> Value:
    """The head is always in float32."""
    linear = bundle.model.require_ctc_head().linear
    return (states @ linear.weight.T + linear.bias).apply("LogSoftmax", axis=-1)


def _count_weight_bytes(module: nn.Module, use_int8: bool) -> int:
    total = sum(4 * parameter.numel() for parameter in module.parameters())
    matrix_size = sum(linear.weight.numel() for linear in module.modules() if isinstance(linear, nn.Linear))
    return total - 3 * matrix_size if use_int8 else total
