"""The ONNX graph of each model family gives the log probabilities of its torch model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from ctc_miniatures import NAMES, write_miniature
from helpers import read_demo_clips

from buzzasr.inference.onnx_backend import create_session
from buzzasr.models.adapter import AdaptedEncoder, ConvAdapter
from buzzasr.models.base import AsrModel, CtcHead
from buzzasr.models.device import Hardware
from buzzasr.models.onnx_graphs import builder
from buzzasr.models.onnx_graphs.writing import write_ctc_graph
from buzzasr.models.serialization import load_bundle
from buzzasr.models.torch_backend import TorchBackend

[CLIP] = read_demo_clips("test", 1)


def add_ctc_head(bundle, use_adapter=False):
    torch.manual_seed(0)
    encoder = bundle.model.encoder
    if use_adapter:
        encoder = AdaptedEncoder(encoder, ConvAdapter(encoder.width))
        encoder.adapter.fit_standardization([torch.randn(5, encoder.backbone.width)])
    return replace(bundle, model=AsrModel(encoder, CtcHead("abc ", encoder.width), None).eval())


@torch.no_grad()
def compute_expected(bundle, clip):
    [states] = TorchBackend(bundle, Hardware.detect("cpu")).encode([clip])
    return bundle.model.ctc_head(states).numpy()


def create_runner(bundle, directory, use_int8=False):
    write_ctc_graph(bundle, directory / "model.onnx", use_int8)
    onnx.checker.check_model(directory / "model.onnx")
    session = create_session(directory / "model.onnx", 1)
    return lambda *clips: session.run(["log_probs"], {"audio": np.stack(clips)})[0]


@pytest.fixture(scope="module")
def whisper_bundle(random_model_directory):
    return replace(add_ctc_head(load_bundle(random_model_directory)), short_context=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_ctc_encoder_matches_torch(tmp_path, name):
    write_miniature(name, tmp_path / "base")
    bundle = add_ctc_head(load_bundle(tmp_path / "base"), use_adapter=name == "w2v-bert")
    run_graph = create_runner(bundle, tmp_path)
    for clip in (CLIP, CLIP[8000:8700]):
        np.testing.assert_allclose(run_graph(clip)[0], compute_expected(bundle, clip), atol=5e-3)
    int8_log_probs = create_runner(bundle, tmp_path, use_int8=True)(CLIP)[0]
    assert 0 < np.abs(int8_log_probs - compute_expected(bundle, CLIP)).mean() < 0.03


@pytest.mark.parametrize("short_context", [True, False])
def test_whisper_matches_torch_at_any_length_of_one_window(whisper_bundle, tmp_path, short_context):
    bundle = replace(whisper_bundle, short_context=short_context)
    run_graph = create_runner(bundle, tmp_path)
    for length in (0, 1, 21 * 320, 21 * 320 + 1, len(CLIP), 30 * 16_000):
        clip = np.resize(CLIP, length)
        np.testing.assert_allclose(run_graph(clip)[0], compute_expected(bundle, clip), atol=1e-3)


def test_long_audio_is_encoded_in_overlapping_windows(whisper_bundle, tmp_path):
    clip = np.resize(CLIP, 36 * 16_000 - 7)
    [log_probs] = create_runner(whisper_bundle, tmp_path)(clip)
    # Three strides of 600 frames, in windows of 800.
    windows = [compute_expected(whisper_bundle, clip[320 * start : 320 * (start + 800)]) for start in (0, 500, 1000)]
    expected = np.concatenate([windows[0][:600], windows[1][100:700], windows[2][200:800]])
    np.testing.assert_allclose(log_probs, expected, atol=1e-3)


def test_an_int8_result_does_not_depend_on_the_batch(whisper_bundle, tmp_path):
    run_graph = create_runner(whisper_bundle, tmp_path, use_int8=True)
    np.testing.assert_array_equal(run_graph(CLIP[::-1] * 20, CLIP)[1], run_graph(CLIP)[0])


def test_weights_beyond_the_protobuf_limit_are_stored_in_a_second_file(whisper_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_MAX_INLINE_BYTES", 1000)
    [log_probs] = create_runner(whisper_bundle, tmp_path)(CLIP)
    assert (tmp_path / "model.onnx.data").stat().st_size > (tmp_path / "model.onnx").stat().st_size
    np.testing.assert_allclose(log_probs, compute_expected(whisper_bundle, CLIP), atol=1e-3)
