"""A trained model runs in ONNX Runtime from cached graphs, and gives the scores of the torch backend."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import read_demo_clips, read_demo_rows, write_wav
from onnx_helpers import write_joint_model

from buzzasr import BuzzError
from buzzasr.inference import onnx_cache
from buzzasr.inference.backend import load_backend
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.onnx_backend import OnnxBackend

CLIPS = read_demo_clips("test", 2)
TEXTS = [row["text"] for row in read_demo_rows("test", 2)]


@pytest.fixture(scope="module")
def model_directory(random_model_directory, tmp_path_factory):
    return write_joint_model(random_model_directory, tmp_path_factory.mktemp("joint"))


def load_default_backend(directory, decoding="auto", precision="auto"):
    return DecodingDriver.load(directory, decoding, "cpu", precision).backend


def test_scores_are_those_of_the_torch_backend(model_directory):
    def compute_results(backend):
        states = backend.encode(CLIPS)
        texts = {1: [*TEXTS, TEXTS[0][:-2], TEXTS[0] + "ж", ""]}
        decoder = backend.create_decoder(states)
        [alignment] = backend.ctc.compute_alignment_inputs(states, {0: TEXTS[0]}, [50, 50])
        return [
            backend.ctc.score_texts(states, texts)[1],
            decoder.score_texts(["ka", "ka"], texts)[1],
            np.log(list(decoder.compute_language_probabilities()[0].values())),
            backend.ctc.compute_frames(states)[0].log_probs[:, :3].mean(axis=0),
            alignment.frame_scores.mean(axis=0),
        ]

    backend = load_default_backend(model_directory)
    assert isinstance(backend, OnnxBackend)
    expected_results = compute_results(load_backend(model_directory, "cpu", "full"))
    for result, expected in zip(compute_results(backend), expected_results, strict=True):
        np.testing.assert_allclose(result, expected, rtol=0.005, atol=0.05)


@pytest.mark.parametrize(("decoding", "precision"), [("greedy", "auto"), ("beam", "auto"), ("auto", "full")])
def test_other_options_use_torch(model_directory, decoding, precision):
    assert not isinstance(load_default_backend(model_directory, decoding, precision), OnnxBackend)


def test_a_model_whose_decoder_proposes_uses_torch_except_for_ctc_decoding(random_model_directory, tmp_path):
    write_joint_model(random_model_directory, tmp_path, decoder_proposes=True)
    assert not isinstance(load_default_backend(tmp_path), OnnxBackend)
    assert isinstance(load_default_backend(tmp_path, "ctc"), OnnxBackend)


@pytest.mark.slow
def test_a_cached_model_is_transcribed_without_importing_torch(model_directory, tmp_path):
    load_default_backend(model_directory)
    program = (
        "import sys, buzzasr; from buzzasr.cli.startup import configure_process; configure_process('transcribe');"
        "assert buzzasr.transcribe(*sys.argv[1:], device='cpu')[0].segments; assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program, model_directory, write_wav(tmp_path / "a.wav", CLIPS[0])], check=True
    )


def test_a_damaged_cache_entry_is_rebuilt(model_directory, data_cache):
    load_default_backend(model_directory)
    [path] = data_cache.rglob("encoder.onnx")
    content = path.read_bytes()
    path.write_bytes(content[:-9000] + bytes(100) + content[-8900:])
    assert isinstance(load_default_backend(model_directory), OnnxBackend)
    assert path.read_bytes() == content


def test_a_damaged_model_is_refused_even_if_it_is_cached(model_directory, tmp_path):
    load_default_backend(model_directory)
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    with (copy / "model.safetensors").open("ab") as file:
        file.write(b"0")
    with pytest.raises(BuzzError, match="is damaged"):
        load_default_backend(copy)


def test_an_unwritable_cache_leaves_torch(model_directory, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BUZZASR_CACHE", str(tmp_path / "file"))
    assert not isinstance(load_default_backend(model_directory), OnnxBackend)


def test_the_least_recently_used_entry_is_evicted(model_directory, data_cache, monkeypatch):
    monkeypatch.setattr(onnx_cache, "_MAX_CACHE_BYTES", 1000)
    old_entry = data_cache / "onnx" / "old"
    old_entry.mkdir(parents=True)
    load_default_backend(model_directory)
    [entry] = (data_cache / "onnx").iterdir()
    assert entry != old_entry
