import csv
import io
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import miniaudio
import pysubs2
import pytest
from fake_backend import AmbiguousBackend, make_speech
from helpers import join_clips
from live_helpers import encode_stream

import buzzasr
from buzzasr.cli.main import main

TEXTS = ["hello world", "again"]
SAMPLES, _ = join_clips(list(map(make_speech, TEXTS)), 1)
WAV = encode_stream(SAMPLES, "wav", "pcm_s16le")
RAW_PCM = encode_stream(SAMPLES, "s16le", "pcm_s16le")

pytestmark = pytest.mark.usefixtures("fake_vad")


@pytest.fixture
def run_live_command(fake_model_directory, monkeypatch, capsys):
    """Return the exit code, which is the message after an error, and the standard output."""
    monkeypatch.setattr("buzzasr.cli.recognition.configure_process", lambda *_: None)

    def run_live_command(options, standard_input=WAV):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(standard_input)))
        with pytest.raises(SystemExit) as exit_info:
            main(["transcribe", str(fake_model_directory), *options.split()])
        return exit_info.value.code, capsys.readouterr().out

    return run_live_command


@pytest.fixture
def alsa_config_path(tmp_path, monkeypatch):
    """Confine recording to ALSA, with a configuration that has no real device."""
    monkeypatch.setattr("buzzasr.audio.live_input._list_audio_backends", lambda: [miniaudio.Backend.ALSA])
    path = tmp_path / "alsa.conf"
    path.touch()
    monkeypatch.setenv("ALSA_CONFIG_PATH", str(path))
    return path


@pytest.mark.parametrize(
    ("format", "codec", "sample_rate", "layout"),
    [
        ("wav", "pcm_s16le", 44_100, "stereo"),
        ("wav", "pcm_f32le", 16_000, "mono"),
        ("flac", "flac", 16_000, "mono"),
        ("ogg", "libopus", 48_000, "stereo"),
    ],
)
def test_a_stream_is_decoded(fake_model_directory, format, codec, sample_rate, layout):
    segments = []
    stream = io.BytesIO(encode_stream(SAMPLES, format, codec, sample_rate, layout))
    seconds = buzzasr.transcribe_live(fake_model_directory, stream, on_segment=segments.append)
    assert " ".join(segment.text for segment in segments) == " ".join(TEXTS)
    assert seconds == pytest.approx(len(SAMPLES) / 16_000, abs=0.05)


def test_text_is_reported_while_the_pipe_is_open(fake_model_directory):
    partial_texts = Queue()
    segments = Queue()
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as reader, ThreadPoolExecutor(1) as executor:
        callbacks = {"on_segment": segments.put, "on_partial": partial_texts.put}
        future = executor.submit(buzzasr.transcribe_live, fake_model_directory, reader, **callbacks)
        with open(write_descriptor, "wb", buffering=0) as writer:
            writer.write(WAV[:56_000])
            assert TEXTS[0].startswith(partial_texts.get(timeout=30))
            writer.write(WAV[56_000:80_000])
            assert segments.get(timeout=30).text == TEXTS[0]
        assert future.result() == pytest.approx(2.5, abs=0.01)


def test_each_segment_is_a_line_of_text(run_live_command):
    assert run_live_command("--live -") == (0, "hello world\nagain\n")
    assert run_live_command("--live - --sample-rate 16000", RAW_PCM) == (0, "hello world\nagain\n")


def test_other_formats_are_valid(run_live_command):
    assert [json.loads(line)["text"] for line in run_live_command("--live - -f jsonl")[1].splitlines()] == TEXTS
    rows = csv.DictReader(run_live_command("--live - -f tsv")[1].splitlines(), delimiter="\t")
    assert [row["text"] for row in rows] == TEXTS
    assert [cue.text for cue in pysubs2.SSAFile.from_string(run_live_command("--live - -f srt")[1])] == TEXTS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--live -", "give --sample-rate"),
        ("--live - --sample-rate 0", "sample_rate is 0"),
        ("--live --sample-rate 16000", "Add -"),
        ("--live a.wav", "not files"),
        ("--live - --out transcripts", "no --out"),
        ("a.wav --sample-rate 16000", "--live -"),
        ("", "AUDIO is missing"),
    ],
)
def test_invalid_input_gets_a_remedy(run_live_command, options, message):
    assert message in run_live_command(options, RAW_PCM)[0]


def test_a_missing_microphone_gets_a_remedy(run_live_command, alsa_config_path):
    assert "No microphone can be opened" in run_live_command("--live")[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs ALSA")
def test_the_microphone_is_transcribed_until_an_interrupt(fake_model_directory, alsa_config_path, tmp_path):
    fifo_path = tmp_path / "microphone"
    os.mkfifo(fifo_path)
    device = f'type file, file "{os.devnull}", infile "{fifo_path}", slave.pcm {{ type null }}'
    alsa_config_path.write_text(f"pcm.default {{ {device} }}")
    segments = Queue()

    def speak_and_interrupt():
        with open(fifo_path, "r+b", buffering=0) as fifo:
            fifo.write(SAMPLES.tobytes())
            try:
                return segments.get(timeout=30).text
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as executor:
        first_text = executor.submit(speak_and_interrupt)
        buzzasr.transcribe_live(fake_model_directory, on_segment=segments.put)
    assert first_text.result() == TEXTS[0]
    assert not segments.empty()


@pytest.mark.parametrize("mode", ["-", "--live -"])
@pytest.mark.parametrize("option", ["--hotwords", "--text"])
def test_context_options_bias_files_and_streams(run_live_command, monkeypatch, tmp_path, mode, option):
    backend = AmbiguousBackend(language_tokens={"eng": "en"})
    monkeypatch.setattr("buzzasr.inference.driver.load_backend", lambda *_: backend)
    path = tmp_path / "context.txt"
    path.write_text("meet zofia\nzofia is here\n")
    audio = encode_stream(make_speech("meet sofia"), "wav", "pcm_s16le")
    assert run_live_command(mode, audio) == (0, "meet sofia\n")
    assert run_live_command(f"{mode} {option} {path}", audio) == (0, "meet zofia\n")
