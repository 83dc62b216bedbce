import json

import pytest
from helpers import read_demo_clips, write_wav

from buzzasr import BuzzError, export, transcribe
from buzzasr.exporters import export as export_module
from buzzasr.exporters import ggml


@pytest.fixture(autouse=True)
def _skip_scoring(monkeypatch):
    """Scoring on dev takes longer than the export. test_card.py covers it."""
    monkeypatch.setattr(export_module, "score_export", lambda *_: None)


@pytest.fixture
def audio_path(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("clip") / "clip.wav", read_demo_clips("test", 1)[0])


@pytest.mark.parametrize(
    ("to", "quantisation"),
    [("transformers", "float16"), ("ctranslate2", None), ("ggml", "q8_0"), ("ggml", "q5_0"), ("ggml", "q4_0")],
)
def test_the_runtime_generates_the_tokens_of_the_source_model(
    trained_run_directory, tmp_path, audio_path, to, quantisation
):
    parity = export(
        trained_run_directory, to=to, out=tmp_path / "out", quantisation=quantisation, check=audio_path
    ).parity
    assert parity.same_tokens >= 0.8 * parity.tokens > 4
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("to", ["transformers", "ctranslate2", "ggml"])
def test_stock_whisper_is_exported(whisper_tiny_directory, tmp_path, audio_path, to):
    assert export(whisper_tiny_directory, to=to, out=tmp_path / "out", check=audio_path).parity.shortfall < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("to", ["ctranslate2", "ggml"])
def test_the_token_ids_and_mel_bins_of_large_v3_are_exported(random_v3_model_directory, tmp_path, audio_path, to):
    parity = export(random_v3_model_directory, to=to, out=tmp_path / "out", check=audio_path).parity
    assert parity.same_tokens > parity.tokens / 2


def test_a_transformers_export_transcribes_as_its_source_does(trained_run_directory, tmp_path, audio_path):
    export(trained_run_directory, to="transformers", out=tmp_path / "out", check=audio_path)
    assert transcribe(tmp_path / "out", audio_path) == transcribe(trained_run_directory, audio_path)
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text("utf-8"))["language"] == "<|ka|>"


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("_RENAMES", ggml._RENAMES | {"query": "swap", "value": "query", "swap": "value"}, "decode the export"),
        ("_MAGIC", 1, "failed to load"),
        ("token_to_bytes", lambda token: b"x", "it decodes the tokens"),
    ],
)
def test_a_mismatch_fails_the_export_and_leaves_nothing(
    trained_run_directory, tmp_path, audio_path, monkeypatch, name, fault, message
):
    monkeypatch.setattr(ggml, name, fault)
    with pytest.raises(BuzzError, match=message):
        export(trained_run_directory, to="ggml", out=tmp_path / "out", check=audio_path)
    assert not list(tmp_path.iterdir())


def test_an_export_without_its_runtime_is_reported_as_unchecked(
    random_model_directory, tmp_path, monkeypatch, get_log_text
):
    monkeypatch.setattr(export_module, "find_spec", lambda _: None)
    assert export(random_model_directory, to="ggml", out=tmp_path / "out").parity is None
    assert "pip install '.[export]'" in get_log_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "tflite"}, "no format"),
        ({"to": "onnx"}, "no CTC head"),
        ({"quantisation": "int8"}, "q8_0"),
        ({"out": "notes"}, "exists already"),
        ({"check": "missing.wav"}, "cannot be read"),
    ],
)
def test_invalid_arguments_are_rejected_without_writing(
    random_model_directory, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("user data")
    with pytest.raises(BuzzError, match=message):
        export(random_model_directory, **{"to": "ggml", "out": "out"} | options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
