"""The HTTP API on a fake backend, through OpenAI's client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import openai
import pysubs2
import pytest
from fake_backend import create_fake_driver, make_speech
from fake_model import patch_vad, write_fake_model
from helpers import join_clips, write_wav
from opentelemetry import trace
from server_helpers import (
    FORM_HEADERS,
    MAX_UPLOAD_BYTES,
    TRANSCRIPTIONS_PATH,
    read_metric,
    request_transcription,
    run_server_thread,
    send_request,
)

TEXT = "hello world"
SPEECH = make_speech(TEXT)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = write_fake_model(tmp_path_factory.mktemp("models") / "georgian", {"kat": "ka"})
    with pytest.MonkeyPatch.context() as monkeypatch, run_server_thread(directory, create_fake_driver()) as url:
        patch_vad(monkeypatch)
        yield url


def test_the_text_format_has_the_transcript(url):
    assert request_transcription(url, SPEECH, response_format="text").strip() == TEXT


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitle_formats_have_the_transcript(url, format):
    cues = pysubs2.SSAFile.from_string(request_transcription(url, SPEECH, response_format=format), format)
    assert [cue.plaintext for cue in cues] == [TEXT]


@pytest.mark.parametrize("format", ["diarized_json", "verbose_json"])
def test_segment_formats_validate_against_the_clients_schema(url, format):
    response = request_transcription(url, SPEECH, response_format=format)
    assert [segment.text for segment in type(response).model_validate(response.to_dict()).segments] == [TEXT]


def test_logprobs_list_each_word(url):
    response = request_transcription(url, SPEECH, include=["logprobs"])
    assert [logprob.token for logprob in response.logprobs] == TEXT.split()


@pytest.mark.parametrize("model", get_args(openai.types.AudioModel))
def test_every_model_name_of_the_client_is_accepted(url, model):
    assert request_transcription(url, SPEECH, model=model).text == TEXT


def test_the_response_lists_the_decoded_language(url):
    fields = {"model": "gpt-transcribe", "languages": ["ka"], "keywords": ["word"], "chunking_strategy": "auto"}
    assert [language.code for language in request_transcription(url, SPEECH, **fields).languages] == ["ka"]


def test_the_last_event_lists_the_decoded_language(url):
    *_, done_event = request_transcription(url, SPEECH, model="gpt-transcribe", stream=True)
    assert [language.code for language in done_event.languages] == ["ka"]


def test_the_deltas_of_a_stream_concatenate_to_the_text(url):
    recording, _ = join_clips([make_speech(text) for text in ("one", "two", "three")], 3)
    *delta_events, done_event = request_transcription(url, recording, stream=True)
    assert [event.delta for event in delta_events] == ["one", " two", " three"]
    assert done_event.text == request_transcription(url, recording).text == "one two three"


def test_the_audio_of_concurrent_requests_is_counted(url):
    initial_seconds = read_metric(url, "buzzasr_audio_seconds_total")
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(request_transcription, [url] * 4, [SPEECH] * 4))
    assert read_metric(url, "buzzasr_audio_seconds_total") - initial_seconds == pytest.approx(4 * len(SPEECH) / 16_000)


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"file": ("a.wav", b"not audio")}, 400, "file"),
        ({"file": ("a.wav", b""), "stream": True}, 400, "file"),
        ({"response_format": "docx"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "timestamp_granularities"),
        ({"language": "am"}, 400, "language"),
        ({"languages": ["am"]}, 400, "languages"),
        ({"languages": ["ka", "am"]}, 400, "languages"),
        ({"language": "12"}, 400, "language"),
        ({"model": "openai/whisper-tiny"}, 404, "model"),
        ({"model": "."}, 404, "model"),
    ],
)
def test_an_invalid_field_gets_an_error_that_names_it(url, fields, status, param):
    with pytest.raises(openai.APIStatusError) as error:
        request_transcription(url, SPEECH, **fields)
    assert error.value.status_code == status
    assert error.value.param == param


@pytest.mark.parametrize(("headers", "body"), [(FORM_HEADERS, b"no form"), ({}, b"{}")])
def test_a_body_that_is_not_a_form_is_rejected(url, headers, body):
    assert send_request(url, TRANSCRIPTIONS_PATH, headers, "POST", body)[0] == 400


def test_an_oversized_content_length_is_rejected(url):
    status, body = send_request(url, TRANSCRIPTIONS_PATH, FORM_HEADERS | {"Content-Length": str(10**9)}, "POST")
    assert status == 413
    assert json.loads(body)["error"]["code"] == "file_too_large"


def test_an_oversized_chunked_upload_is_rejected(url):
    body = iter([b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', bytes(MAX_UPLOAD_BYTES)])
    assert send_request(url, TRANSCRIPTIONS_PATH, FORM_HEADERS, "POST", body)[0] == 413


def test_an_uploaded_playlist_opens_no_other_file_or_address(url, tmp_path):
    path = write_wav(tmp_path / "other.wav", SPEECH)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (path, f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{target}\n#EXT-X-ENDLIST\n"
            for name, content in (("a.m3u8", playlist), ("a.ffconcat", f"ffconcat version 1.0\nfile '{target}'\n")):
                with pytest.raises(openai.BadRequestError):
                    request_transcription(url, SPEECH, file=(name, content.encode()))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_without_an_api_key_a_same_origin_request_is_accepted(url):
    assert send_request(url, "/v1/models", {"Origin": url})[0] == 200


@pytest.mark.parametrize("headers", [{"Origin": "https://site.example"}, {"Host": "site.example"}])
def test_without_an_api_key_another_origin_or_host_is_forbidden(url, headers):
    assert send_request(url, "/v1/models", headers)[0] == 403


def test_requests_are_not_reported_to_opentelemetry(url, monkeypatch):
    tracer_names = []

    class RecordingProvider(trace.TracerProvider):
        def get_tracer(self, name, *_, **__):
            tracer_names.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", RecordingProvider())
    assert send_request(url, "/health")[0] == 200
    assert tracer_names == []
