import pytest
from fake_backend import make_speech
from fake_model import load_fake_backend
from helpers import write_rows, write_wav

from buzzasr import latency


def test_the_median_step_count_is_reported_for_the_sampled_utterances(fake_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("buzzasr.inference.latency.load_backend", load_fake_backend)
    texts = ["abc", "def", "ghi"]
    rows = [
        {"audio_filepath": str(write_wav(tmp_path / f"{text}.wav", make_speech(text))), "text": text} for text in texts
    ]
    [timing] = latency(fake_model_directory, write_rows(tmp_path / "test.jsonl", rows), utterances=2).timings
    assert timing.utterances == 2
    assert timing.tokens == 4


def test_a_trained_and_a_stock_model_are_timed_on_the_same_corpus(
    trained_run_directory, whisper_tiny_directory, corpus
):
    trained, stock = latency([trained_run_directory, whisper_tiny_directory], corpus, utterances=1).timings
    assert trained.utterances == 1
    assert trained.script == "Other"
    assert trained.language == "kat"
    assert trained.tokens_per_second == pytest.approx(1000 * trained.tokens / trained.milliseconds)
    assert 1 < trained.tokens < 30
    assert 1 < stock.tokens <= 256
