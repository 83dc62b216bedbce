"""A speaker for each channel or tier, and the file names in the text of a directory."""

import numpy as np
import pympi
import pytest
from fake_backend import create_fake_driver, make_speech
from helpers import join_clips, write_wav
from server_helpers import create_client, run_server_thread

from buzzasr import transcribe
from buzzasr.cli.main import main

pytestmark = pytest.mark.usefixtures("fake_vad")

EXPECTED_TURNS = [("channel 1", "a bad cab"), ("channel 2", "wuzzy"), ("channel 1", "faded")]


@pytest.fixture
def call_path(tmp_path):
    """The second speaker starts before the first has finished."""
    samples = np.zeros((6 * 16_000, 2), np.float32)
    for (speaker, text), start in zip(EXPECTED_TURNS, (8000, 16_000, 64_000), strict=True):
        speech = make_speech(text, 0.16)
        samples[start : start + len(speech), int(speaker[-1]) - 1] = speech
    return write_wav(tmp_path / "call.wav", samples)


def test_each_channel_is_a_speaker_and_a_mono_file_has_none(fake_model_directory, call_path, tmp_path):
    inputs = [call_path, write_wav(tmp_path / "a.wav", make_speech("mono")), "missing.wav", call_path.read_bytes()]
    results = transcribe(fake_model_directory, inputs, split_channels=True)
    turns = [[(segment.speaker, segment.text) for segment in result.segments] for result in results]
    assert turns == [EXPECTED_TURNS, [(None, "mono")], [], EXPECTED_TURNS]
    assert results[0].duration == 6
    assert "cannot be read" in results[2].error


def test_diarized_json_names_the_channels(fake_model_directory, call_path):
    with run_server_thread(fake_model_directory, create_fake_driver()) as url:
        transcriptions = create_client(url).audio.transcriptions
        response = transcriptions.create(model="whisper-1", file=call_path, response_format="diarized_json")
    assert [(segment.speaker, segment.text) for segment in response.segments] == EXPECTED_TURNS


def test_a_new_tier_keeps_the_participant(fake_model_directory, tmp_path):
    recording, [(start, end)] = join_clips([make_speech("a story")], 1)
    document = pympi.Elan.Eaf()
    document.add_linked_file(write_wav(tmp_path / "a.wav", recording).as_uri(), mimetype="audio/x-wav")
    document.add_tier("tx", part="Ana")
    document.add_annotation("tx", round(1000 * start), round(1000 * end), "")
    document.to_file(tmp_path / "a.eaf")
    transcribe(fake_model_directory, tmp_path / "a.eaf", tier="tx", format="eaf", out=tmp_path / "out")
    assert pympi.Elan.Eaf(tmp_path / "out" / "a.eaf").get_parameters_for_tier("buzzasr")["PARTICIPANT"] == "Ana"


def test_the_text_of_a_directory_names_its_files(fake_model_directory, tmp_path, capsys):
    paths = [write_wav(tmp_path / f"{text}.wav", make_speech(text)) for text in ("first", "second")]
    with pytest.raises(SystemExit):
        main(["transcribe", str(fake_model_directory), str(tmp_path)])
    assert capsys.readouterr().out.splitlines() == [f"{path}\t{path.stem}" for path in paths]
