"""`prompt` and `keywords` bias the search of their own request only."""

import openai
import pytest
from fake_backend import AmbiguousBackend, make_speech
from fake_model import patch_vad, write_fake_model
from server_helpers import (
    COMPLETED_EVENT,
    append_audio,
    connect_realtime,
    receive_events,
    request_transcription,
    run_server_thread,
)

import buzzasr
from buzzasr.decoding.types import get_decoding_options
from buzzasr.inference.driver import DecodingDriver

SPEECH = make_speech("meet sofia")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = write_fake_model(tmp_path_factory.mktemp("models") / "english", {"eng": "en"})
    driver = DecodingDriver(AmbiguousBackend(language_tokens={"eng": "en"}), get_decoding_options("auto"))
    with pytest.MonkeyPatch.context() as monkeypatch, run_server_thread(directory, driver) as url:
        patch_vad(monkeypatch)
        yield url


@pytest.mark.parametrize("fields", [{"prompt": "A talk with Zofia."}, {"keywords": ["Zofia", *500 * ["other"]]}])
def test_an_upload_is_biased(url, fields):
    assert request_transcription(url, SPEECH, **fields).text == "meet zofia"
    assert request_transcription(url, SPEECH).text == "meet sofia"


def test_a_prompt_over_the_limit_gets_400(url):
    with pytest.raises(openai.BadRequestError, match="10,000"):
        request_transcription(url, SPEECH, prompt="a" * 10_001)


def test_a_realtime_prompt_can_change_during_speech(url):
    with connect_realtime(url) as connection:
        for prompt, expected in [("Zofia", "meet zofia"), ("", "meet sofia")]:
            append_audio(connection, SPEECH[:9600])
            transcription = {"prompt": prompt}
            connection.session.update(session={"audio": {"input": {"transcription": transcription}}})
            append_audio(connection, SPEECH[9600:])
            connection.input_audio_buffer.commit()
            assert receive_events(connection, COMPLETED_EVENT)[-1].transcript == expected


def test_hotwords_for_several_served_models_are_refused(tmp_path):
    models = [write_fake_model(tmp_path / name, {"eng": "en"}) for name in "ab"]
    with pytest.raises(buzzasr.BuzzError, match="single MODEL"):
        buzzasr.serve(models, port=0, hotwords=["Zofia"])
