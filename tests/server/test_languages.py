"""Routing by language between a stock Whisper and a trained model, on a fake backend."""

import shutil

import openai
import pytest
from fake_backend import create_fake_driver, make_speech
from fake_model import patch_vad, write_fake_model
from server_helpers import request_model_name, request_transcription, run_server_thread

SPEECH = make_speech("hello world")


@pytest.fixture(scope="module")
def url(whisper_tiny_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    shutil.copytree(whisper_tiny_directory, directory / "stock", ignore=shutil.ignore_patterns("*.safetensors"))
    write_fake_model(directory / "arabic", {"ara": "ar"})
    driver = create_fake_driver(language_tokens={"cym": "cy", "mlt": "mt"}, detected_token="en")
    with pytest.MonkeyPatch.context() as monkeypatch, run_server_thread(directory, driver) as url:
        patch_vad(monkeypatch)
        yield url


@pytest.mark.parametrize("fields", [{"language": "zu"}, {"languages": ["en", "qu"]}])
def test_a_language_that_stock_whisper_lacks_is_rejected(url, fields):
    with pytest.raises(openai.BadRequestError) as error:
        request_transcription(url, SPEECH, **fields)
    assert error.value.code == "unsupported_language"


def test_a_variety_is_routed_to_the_model_of_its_macrolanguage(url):
    assert request_model_name(url, SPEECH, language="arz") == "arabic"


def test_a_variety_is_reported_as_the_models_macrolanguage(url):
    assert request_transcription(url, SPEECH, language="arz", response_format="verbose_json").language == "arabic"


def test_detection_is_limited_to_the_listed_languages(url):
    response = request_transcription(url, SPEECH, languages=["cy", "mt"], response_format="verbose_json")
    assert response.language in ("welsh", "maltese")
