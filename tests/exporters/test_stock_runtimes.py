"""A model with a replaced tokenizer runs in unmodified runtimes with their default settings."""

import numpy as np
import pytest
from faster_whisper import WhisperModel
from helpers import compute_cer, read_demo_clips, read_demo_rows
from pywhispercpp.model import Model
from transformers import pipeline

from buzzasr import export
from buzzasr.inference.driver import DecodingDriver
from buzzasr.training.augmentation import generate_non_speech

CLIPS = read_demo_clips("test", 16)
REFERENCES = [row["text"] for row in read_demo_rows("test", 16)]


@pytest.fixture(scope="module")
def asr_pipeline(trained_run_directory):
    return pipeline("automatic-speech-recognition", model=str(trained_run_directory / "model"), device="cpu")


def transcribe_clips(run_directory, decoding, clips):
    transcripts = DecodingDriver.load(run_directory, decoding).transcribe_clips(clips, ["ka"] * len(clips))
    return [transcript.text for transcript in transcripts]


def test_the_pipeline_matches_greedy_decoding(trained_run_directory, asr_pipeline):
    expected = transcribe_clips(trained_run_directory, "greedy", CLIPS[:8])
    assert compute_cer(expected, [result["text"] for result in asr_pipeline(CLIPS[:8])]) < 15


def test_the_pipeline_gives_timestamps_past_one_window(asr_pipeline):
    silence = np.zeros(3200, np.float32)
    recording = np.concatenate([part for clip in CLIPS for part in (clip, silence)])
    chunks = asr_pipeline(recording, return_timestamps=True)["chunks"]
    starts = [chunk["timestamp"][0] for chunk in chunks]
    assert starts == sorted(starts)
    assert len(chunks) >= 10
    assert starts[-1] > 30


def test_faster_whisper_detects_the_language_and_transcribes(trained_run_directory, tmp_path):
    model = WhisperModel(
        export(trained_run_directory, to="ctranslate2", out=tmp_path / "ct2", quantisation="int8").path, "cpu"
    )
    results = [model.transcribe(clip) for clip in CLIPS[:4]]
    assert {info.language for _, info in results} == {"ka"}
    assert compute_cer(REFERENCES[:4], [" ".join(segment.text for segment in segments) for segments, _ in results]) < 40


def test_whisper_cpp_transcribes_with_its_default_language_of_english(trained_run_directory, tmp_path):
    result = export(trained_run_directory, to="ggml", out=tmp_path / "model.bin")
    assert result.scores.export.utterances == result.scores.source.utterances == 8
    model = Model(result.path)
    hypotheses = [" ".join(segment.text for segment in model.transcribe(clip)) for clip in CLIPS[:4]]
    assert compute_cer(REFERENCES[:4], hypotheses) < 40
    assert model.auto_detect_language(CLIPS[0])[0][0] == "ka"


@pytest.mark.parametrize("decoding", ["auto", "greedy"])
def test_non_speech_gives_no_text(trained_run_directory, decoding):
    sounds = [generate_non_speech(40_000, seed) for seed in range(8)]
    assert transcribe_clips(trained_run_directory, decoding, sounds) == [""] * 8
