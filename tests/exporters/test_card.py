"""An export's card has that runtime's score, and its example runs as printed."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows, write_wav

import buzzasr

# Together they last over 30 s.
CLIP_COUNT = 14


@pytest.fixture(scope="module")
def ctranslate2_export(trained_run_directory, tmp_path_factory):
    return buzzasr.export(trained_run_directory, to="ctranslate2", out=tmp_path_factory.mktemp("export") / "model")


def run_example(model_directory, tmp_path, monkeypatch, capsys):
    recording, spans = join_clips(read_demo_clips("test", CLIP_COUNT), 0.3)
    assert spans[-1][1] > 30
    write_wav(tmp_path / "speech.wav", recording)
    card = Path(model_directory, "README.md").read_text("utf-8")
    placeholder_path = tmp_path / re.search(r"path/to/this/\w+", card)[0]
    placeholder_path.parent.mkdir(parents=True)
    placeholder_path.symlink_to(model_directory)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    return capsys.readouterr().out


def test_a_ctranslate2_card_has_the_cer_of_faster_whisper(ctranslate2_export):
    card = Path(ctranslate2_export.path, "README.md").read_text("utf-8")
    assert f"| This export, in faster-whisper | {ctranslate2_export.scores.export.cer:.1f} (" in card


def test_a_ctranslate2_card_describes_only_its_runtime(ctranslate2_export):
    card = Path(ctranslate2_export.path, "README.md").read_text("utf-8")
    assert "| Decoding | The decoder alone |" in card
    assert "transformers" not in card


def test_the_faster_whisper_example_transcribes_long_audio(ctranslate2_export, tmp_path, monkeypatch, capsys):
    text = run_example(ctranslate2_export.path, tmp_path, monkeypatch, capsys)
    assert compute_cer([" ".join(row["text"] for row in read_demo_rows("test", CLIP_COUNT))], [text]) < 70


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the pipeline reads files with ffmpeg")
def test_the_transformers_example_transcribes_long_audio(trained_run_directory, tmp_path, monkeypatch, capsys):
    text = run_example(trained_run_directory / "model", tmp_path, monkeypatch, capsys)
    assert compute_cer([" ".join(row["text"] for row in read_demo_rows("test", CLIP_COUNT))], [text]) < 70
