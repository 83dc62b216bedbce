"""The `serve` command in its own process, with real models."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from helpers import compute_cer, create_tone, join_clips, read_demo_clips, read_demo_rows, write_wav
from server_helpers import (
    AUTH_HEADERS,
    COMPLETED_EVENT,
    FORM_HEADERS,
    TRANSCRIPTIONS_PATH,
    append_audio,
    connect_realtime,
    create_client,
    encode_upload,
    open_connection,
    read_metric,
    receive_events,
    request_model_name,
    request_transcription,
    send_request,
    wait_for_active_requests,
)

import buzzasr

CLIPS = read_demo_clips("test", 12)
REFERENCES = [row["text"] for row in read_demo_rows("test", 12)]
# A random model generates text up to its token limit, so it gets little audio.
SHORT_CLIP = CLIPS[1][:24_000]


def test_verbose_json_has_the_result_of_transcribe(single_model_url, trained_run_directory, tmp_path):
    [expected] = buzzasr.transcribe(trained_run_directory, write_wav(tmp_path / "a.wav", CLIPS[0]))
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    response = request_transcription(single_model_url, CLIPS[0], **fields)
    type(response).model_validate(response.to_dict())
    assert response.text == expected.text != ""
    assert response.language == "georgian"
    assert response.duration == expected.duration
    assert [(word.word, word.start, word.end) for word in response.words] == [
        (word.text, word.start, word.end) for word in expected.segments[0].words
    ]


def test_audio_without_speech_gets_a_warning_and_no_language(single_model_url):
    response = request_transcription(single_model_url, create_tone(2))
    assert response.languages == []
    assert "has sound, but no speech" in response.warnings[0]


def test_concurrent_requests_get_the_texts_of_sequential_requests(single_model_url):
    def request_text(clip):
        return request_transcription(single_model_url, clip).text

    expected = list(map(request_text, CLIPS))
    with ThreadPoolExecutor(len(CLIPS)) as executor:
        assert list(executor.map(request_text, CLIPS)) == expected


def test_a_stream_that_the_client_closes_releases_its_slot(single_model_url):
    with request_transcription(single_model_url, join_clips(CLIPS, 3)[0], stream=True) as stream:
        next(stream)
    wait_for_active_requests(single_model_url, 0)


def test_an_upload_over_max_upload_gets_413(single_model_url):
    headers = FORM_HEADERS | {"Content-Length": str(5 * 2**20)}
    assert send_request(single_model_url, TRANSCRIPTIONS_PATH, headers, "POST")[0] == 413


def test_a_request_over_max_requests_gets_429_until_clients_disconnect(multi_model_url):
    headers = AUTH_HEADERS | FORM_HEADERS | {"Content-Length": "1000"}
    with ExitStack() as connections:
        for _ in range(4):
            connection = connections.enter_context(open_connection(multi_model_url))
            connection.request("POST", TRANSCRIPTIONS_PATH, None, headers)
        wait_for_active_requests(multi_model_url, 4)
        with pytest.raises(openai.RateLimitError):
            request_transcription(multi_model_url, SHORT_CLIP)
    wait_for_active_requests(multi_model_url, 0)


def test_a_public_host_requires_an_api_key():
    with pytest.raises(buzzasr.BuzzError, match="BUZZASR_API_KEY"):
        buzzasr.serve("no-model", host="0.0.0.0")


def test_a_wrong_api_key_is_rejected(multi_model_url):
    client = create_client(multi_model_url, "wrong")
    with pytest.raises(openai.AuthenticationError):
        client.audio.transcriptions.create(model="georgian", file=encode_upload(CLIPS[0]))


@pytest.mark.parametrize(("path", "status"), [("/metrics", 401), ("/v1/models", 401), ("/health", 200), ("/", 200)])
def test_only_health_and_the_page_need_no_api_key(multi_model_url, path, status):
    assert send_request(multi_model_url, path, {})[0] == status


def test_models_are_listed_with_their_languages(multi_model_url):
    client = create_client(multi_model_url)
    assert [model.id for model in client.models.list()] == ["am", "cs", "georgian", "hy", "ml"]
    assert client.models.retrieve("hy").languages == [{"code": "hye", "name": "Armenian"}]


def test_concurrent_requests_are_routed_by_model_or_language_within_the_memory_budget(multi_model_url):
    requests = [{"model": "cs"}, {"language": "ka"}, {"language": "Armenian"}, {"model": "ml", "language": "ml"}]
    with ThreadPoolExecutor(4) as executor:
        model_names = executor.map(lambda fields: request_model_name(multi_model_url, SHORT_CLIP, **fields), requests)
    assert list(model_names) == ["cs", "georgian", "hy", "ml"]
    assert read_metric(multi_model_url, "buzzasr_models_loaded") < 4


def test_without_model_or_language_the_language_is_identified(multi_model_url):
    response = request_transcription(multi_model_url, CLIPS[1], response_format="verbose_json")
    assert response.language == "georgian"
    assert compute_cer([REFERENCES[1]], [response.text]) < 35


def test_a_realtime_session_identifies_the_language_and_does_not_block_the_eviction_of_its_model(multi_model_url):
    with connect_realtime(multi_model_url) as connection:
        connection.session.update(session={"audio": {"input": {"turn_detection": None}}})
        append_audio(connection, CLIPS[1], 10**6)
        connection.input_audio_buffer.commit()
        event = receive_events(connection, COMPLETED_EVENT)[-1]
        assert event.languages[0].code == "ka"
        assert compute_cer([REFERENCES[1]], [event.transcript]) < 35
        for model in ("am", "cs"):
            assert request_model_name(multi_model_url, SHORT_CLIP, model=model) == model


def test_the_language_is_identified_among_the_listed_languages(multi_model_url):
    assert request_transcription(multi_model_url, CLIPS[1], languages=["hy", "ka"]).languages[0].code == "ka"


def test_a_model_of_an_unlisted_language_is_not_selected(multi_model_url):
    fields = {"languages": ["hy", "cs"], "response_format": "verbose_json"}
    response = request_transcription(multi_model_url, SHORT_CLIP, **fields)
    assert response.language in ("armenian", "czech")
