"""The formats that keep the CTC head or the n-gram model: onnx, sherpa-onnx and arpa."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ctc_miniatures import write_miniature
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows, write_wav
from onnx_helpers import write_joint_model

import buzzasr
from buzzasr import BuzzError
from buzzasr.exporters import ctc_formats
from buzzasr.exporters import export as export_module
from buzzasr.inference.backend import load_backend
from buzzasr.lm.pruning import prune_private_ngrams
from buzzasr.models.serialization import load_bundle

CLIPS = read_demo_clips("test", 14)
REFERENCES = [row["text"] for row in read_demo_rows("test", 14)]


@pytest.fixture(scope="module")
def joint_model_directory(random_model_directory, tmp_path_factory):
    return write_joint_model(random_model_directory, tmp_path_factory.mktemp("joint"))


@pytest.fixture(scope="module")
def onnx_directory(joint_model_directory, tmp_path_factory):
    return Path(buzzasr.export(joint_model_directory, to="onnx", out=tmp_path_factory.mktemp("onnx") / "out").path)


def test_an_onnx_export_of_whisper_tiny_is_small_scored_and_accurate(trained_run_directory, tmp_path):
    result = buzzasr.export(trained_run_directory, to="onnx", out=tmp_path / "out")
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 25e6
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert f"| This export, in buzzasr with ONNX Runtime | {result.scores.export.cer:.1f} (" in card
    assert f"| The model before export, in buzzasr | {result.scores.source.cer:.1f} (" in card
    expected = [item.text for item in buzzasr.transcribe(trained_run_directory, CLIPS[:4], decoding="ctc")]
    assert compute_cer(expected, [item.text for item in buzzasr.transcribe(result.path, CLIPS[:4])]) < 3


def test_the_sherpa_example_prints_a_line_for_each_file(trained_run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "score_export", lambda *_: None)
    model_directory = shutil.copytree(trained_run_directory / "model", tmp_path / "model")
    info = json.loads((model_directory / "buzzasr.json").read_text("utf-8"))
    info["ctc"]["weights"] |= {"search_ngram": 0.3, "search_bonus": 1.2}
    (model_directory / "buzzasr.json").write_text(json.dumps(info))
    buzzasr.export(model_directory, to="sherpa-onnx", out=tmp_path / "out")
    assert (tmp_path / "out" / "lm.fst").is_file()
    long_recording, spans = join_clips(CLIPS, 0.3)
    assert spans[-1][1] > 30
    paths = [
        write_wav(tmp_path / "stereo.wav", np.column_stack([CLIPS[0].repeat(3)] * 2), 48_000),
        write_wav(tmp_path / "silent.wav", np.zeros(8000)),
        write_wav(tmp_path / "long.wav", long_recording),
    ]
    output = subprocess.check_output([sys.executable, tmp_path / "out" / "example.py", *paths], encoding="utf-8")
    short_text, silent_text, long_text = output.splitlines()
    assert not silent_text
    assert compute_cer([REFERENCES[0], " ".join(REFERENCES)], [short_text, long_text]) < 40


@pytest.mark.slow
@pytest.mark.parametrize("to", ["onnx", "sherpa-onnx"])
def test_a_ctc_encoder_is_exported(tmp_path, to):
    write_miniature("wav2vec2", tmp_path / "base")
    parity = buzzasr.export(tmp_path / "base", to=to, out=tmp_path / "out", quantisation="float32").parity
    assert parity.same_tokens >= 0.98 * parity.tokens > 20


@pytest.mark.slow
def test_a_wrong_token_table_fails_the_export(joint_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(ctc_formats, "write_text", lambda path, text: path.write_text(shift_letters(text), "utf-8"))
    with pytest.raises(BuzzError, match="less likely than the best"):
        buzzasr.export(joint_model_directory, to="sherpa-onnx", out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def shift_letters(text):
    return "".join(chr(ord(character) + 1) if "ა" <= character <= "ჰ" else character for character in text)


def test_an_onnx_export_has_the_ngram_model_and_is_evaluated(onnx_directory, joint_model_directory, corpus, tmp_path):
    expected = prune_private_ngrams(load_bundle(joint_model_directory).lm).score_lines(REFERENCES)
    scores = load_backend(onnx_directory).ctc.lm.score_lines(REFERENCES)
    assert scores == pytest.approx(expected)
    assert buzzasr.evaluate(onnx_directory, corpus, out=tmp_path / "results.jsonl").utterances == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", "text", "model.onnx is damaged"),
        ("ngram.npz", None, "ngram.npz is missing"),
        ("buzzasr.json", None, "buzzasr.json is missing"),
        ("config.json", '{"model_type": "buzzasr-onnx", "format": 2}', "Upgrade buzzasr"),
        ("config.json", '{"model_type": "buzzasr-onnx", "format": 1}', "no valid field"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(onnx_directory, tmp_path, name, content, message):
    directory = shutil.copytree(onnx_directory, tmp_path / "copy")
    (directory / name).unlink()
    if content:
        (directory / name).write_text(content)
    with pytest.raises(BuzzError, match=message):
        buzzasr.load(directory)


def test_an_onnx_export_is_not_exported_again(onnx_directory, tmp_path):
    with pytest.raises(BuzzError, match="Give the run"):
        buzzasr.export(onnx_directory, to="ggml", out=tmp_path / "out")


def test_an_arpa_export_omits_private_ngrams(joint_model_directory, tmp_path):
    public = buzzasr.export(joint_model_directory, to="arpa", out=tmp_path / "public.arpa")
    private = buzzasr.export(joint_model_directory, to="arpa", out=tmp_path / "all.arpa", include_private_text=True)
    assert 0 < Path(public.path).stat().st_size < Path(private.path).stat().st_size
    assert public.contents.startswith("The n-gram model contains")
    assert "single line" in private.contents
