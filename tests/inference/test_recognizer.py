"""`buzzasr.load` and its `Recognizer`."""

import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fake_backend import make_speech
from helpers import read_demo_clips, write_wav

import buzzasr
from buzzasr import BuzzError

TEXT = "hello world"
SPEECH = make_speech(TEXT)


@pytest.fixture
def recognizer(fake_model_directory, fake_vad):
    with buzzasr.load(fake_model_directory) as recognizer:
        yield recognizer


@pytest.mark.parametrize(
    "convert_path",
    [
        pytest.param(lambda path: path, id="path"),
        pytest.param(str, id="string"),
        pytest.param(lambda path: path.read_bytes(), id="bytes"),
        pytest.param(lambda path: io.BytesIO(path.read_bytes()), id="file"),
        pytest.param(lambda path: SimpleNamespace(read=io.BytesIO(path.read_bytes()).read), id="pipe"),
        pytest.param(lambda path: np.frombuffer(path.read_bytes()[44:], np.int16), id="int16"),
        pytest.param(lambda _: SPEECH, id="float32"),
    ],
)
def test_each_kind_of_input_is_transcribed(recognizer, tmp_path, convert_path):
    assert recognizer.transcribe(convert_path(write_wav(tmp_path / "a.wav", SPEECH))).text == TEXT


def test_an_array_is_read_at_sample_rate(recognizer):
    assert recognizer.transcribe(SPEECH.repeat(3), sample_rate=48_000).text == TEXT


def test_the_result_has_word_timestamps(recognizer):
    [segment] = recognizer.transcribe(SPEECH).segments
    assert {word.text: word.start for word in segment.words} == pytest.approx({"hello": 0, "world": 0.48}, abs=0.1)


def test_silence_gives_a_warning_and_no_text(recognizer):
    result = recognizer.transcribe(np.zeros(16_000, np.float32))
    assert result.text == ""
    assert "is silent" in result.warnings[0]


def test_concurrent_calls_get_their_own_results(recognizer):
    texts = [f"clip {letter} of many" for letter in "abcdefghijklmnop"]
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(recognizer.transcribe, map(make_speech, texts))
    assert [result.text for result in results] == texts


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ("missing.wav", r"missing\.wav cannot be read"),
        (b"not audio", "cannot be decoded"),
        (None, "NoneType is not audio"),
        ([SPEECH], "not one recording"),
        (".", "is a directory"),
    ],
)
def test_invalid_input_raises_and_leaves_the_recognizer_usable(recognizer, audio, message):
    with pytest.raises(BuzzError, match=message):
        recognizer.transcribe(audio)
    assert recognizer.transcribe(SPEECH).text == TEXT


def test_a_closed_recognizer_raises(recognizer):
    recognizer.close()
    with pytest.raises(BuzzError, match="is closed"):
        recognizer.transcribe(SPEECH)


def test_the_worker_threads_end_with_an_unreferenced_recognizer(fake_model_directory, fake_vad):
    initial_threads = set(threading.enumerate())
    recognizer = buzzasr.load(fake_model_directory)
    recognizer.transcribe(SPEECH)
    [worker_thread] = set(threading.enumerate()) - initial_threads
    del recognizer
    gc.collect()
    worker_thread.join(timeout=10)
    assert not worker_thread.is_alive()


def test_a_language_that_the_model_lacks_is_rejected(fake_model_directory):
    with pytest.raises(BuzzError, match=r"trained on Georgian \(kat\), not on Quechua"):
        buzzasr.load(fake_model_directory, language="que")


def test_concurrent_calls_on_a_trained_model_give_the_results_of_transcribe(trained_run_directory):
    clips = read_demo_clips("test", 6)
    with buzzasr.load(trained_run_directory) as recognizer, ThreadPoolExecutor(6) as executor:
        results = list(executor.map(recognizer.transcribe, clips))
    assert all(result.text for result in results)
    assert results == buzzasr.transcribe(trained_run_directory, clips)
