"""The Realtime API on a fake backend, through OpenAI's client."""

import base64
import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote

import av
import numpy as np
import openai
import pytest
from fake_backend import create_fake_driver, make_speech
from fake_model import patch_vad, write_fake_model
from server_helpers import (
    COMPLETED_EVENT,
    DELTA_EVENT,
    MAX_STREAMS,
    append_audio,
    connect_realtime,
    encode_realtime_audio,
    receive_events,
    request_transcription,
    run_server_thread,
    wait_for_metric,
)
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from buzzasr import BuzzError

TEXT = "hello world"
SILENCE = np.zeros(16_000, np.float32)
UTTERANCE = np.concatenate([SILENCE, make_speech(TEXT), SILENCE])
API_KEY = "sécret (1)"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_vad(monkeypatch)
        yield write_fake_model(tmp_path_factory.mktemp("models") / "georgian", {"kat": "ka"})


@pytest.fixture(scope="module")
def url(model_directory):
    with run_server_thread(model_directory, create_fake_driver()) as url:
        yield url


@pytest.fixture(scope="module")
def protected_url(model_directory):
    with run_server_thread(model_directory, create_fake_driver(), API_KEY) as url:
        yield url


@pytest.fixture
def connection(url):
    wait_for_metric(url, "buzzasr_streams_open", 0)
    with connect_realtime(url) as connection:
        yield connection


def update_input(connection, **settings):
    connection.session.update(session={"type": "transcription", "audio": {"input": settings}})
    return connection.recv()


def receive_transcript(connection):
    return receive_events(connection, COMPLETED_EVENT)[-1].transcript


@contextmanager
def connect_websocket(url, **options):
    with connect(url.replace("http", "ws") + "/v1/realtime", proxy=None, **options) as websocket:
        assert json.loads(websocket.recv())["type"] == "session.created"
        yield websocket


def get_rejection_status(url, **options):
    with pytest.raises(InvalidStatus) as error_info, connect_websocket(url, **options):
        pass
    return error_info.value.response.status_code


def test_each_utterance_is_an_item_with_the_documented_events(connection):
    append_audio(connection, np.tile(UTTERANCE, 2))
    first_events = receive_events(connection, COMPLETED_EVENT)
    second_events = receive_events(connection, COMPLETED_EVENT)
    events = {event.type: event for event in second_events if event.type != DELTA_EVENT}
    assert list(events) == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        COMPLETED_EVENT,
    ]
    assert events[COMPLETED_EVENT].transcript == TEXT
    assert events["input_audio_buffer.committed"].previous_item_id == first_events[-1].item_id
    assert events["input_audio_buffer.speech_started"].audio_start_ms == pytest.approx(3880 - 500, abs=70)
    assert events["input_audio_buffer.speech_stopped"].audio_end_ms == pytest.approx(4760 + 200, abs=100)
    assert "".join(event.delta for event in second_events if event.type == DELTA_EVENT) == TEXT


def test_deltas_arrive_before_the_speech_ends(connection):
    text = "the quick brown fox jumps over the lazy dog"
    speech = make_speech(text)
    append_audio(connection, speech[:32_000], 10**6)
    receive_events(connection, "input_audio_buffer.speech_started")
    append_audio(connection, speech[32_000:], 10**6)
    delta = receive_events(connection, DELTA_EVENT)[-1].delta
    assert delta.startswith("the quick brown")
    assert text.startswith(delta)


def test_without_turn_detection_a_commit_gives_one_item(connection):
    assert update_input(connection, turn_detection=None).session.audio.input.turn_detection is None
    append_audio(connection, np.concatenate([UTTERANCE, make_speech("again")]))
    connection.input_audio_buffer.commit()
    events = receive_events(connection, COMPLETED_EVENT)
    assert events[-1].transcript == f"{TEXT} again"
    assert "".join(event.delta for event in events if event.type == DELTA_EVENT) == f"{TEXT} again"
    assert not any("speech" in event.type for event in events)


def test_a_model_name_without_vad_disables_turn_detection(connection):
    session = update_input(connection, transcription={"model": "gpt-live-transcribe", "languages": ["ka"]}).session
    assert session.audio.input.turn_detection is None


def test_a_commit_ends_the_speech_early(connection):
    append_audio(connection, make_speech(TEXT))
    connection.input_audio_buffer.commit()
    assert receive_transcript(connection) == TEXT


def test_a_commit_of_silence_has_an_empty_transcript_and_an_empty_commit_is_an_error(connection):
    append_audio(connection, SILENCE)
    connection.input_audio_buffer.commit()
    assert receive_transcript(connection) == ""
    connection.input_audio_buffer.commit(event_id="mine")
    error = connection.recv().error
    assert (error.code, error.event_id) == ("input_audio_buffer_commit_empty", "mine")


def test_cleared_audio_is_not_transcribed(connection):
    append_audio(connection, make_speech("discarded"))
    connection.input_audio_buffer.clear()
    receive_events(connection, "input_audio_buffer.cleared")
    append_audio(connection, UTTERANCE)
    assert receive_transcript(connection) == TEXT


def test_an_update_during_speech_loses_no_audio(connection):
    append_audio(connection, make_speech(TEXT))
    connection.session.update(session={"type": "transcription", "include": ["item.input_audio_transcription.logprobs"]})
    append_audio(connection, np.concatenate([SILENCE, UTTERANCE]))
    assert receive_transcript(connection) == TEXT
    assert [logprob.token for logprob in receive_events(connection, COMPLETED_EVENT)[-1].logprobs] == TEXT.split()


def test_silence_duration_sets_the_endpoint(connection):
    update_input(connection, turn_detection={"type": "server_vad", "silence_duration_ms": 1500})
    append_audio(connection, np.concatenate([make_speech("one "), UTTERANCE, SILENCE]))
    assert receive_transcript(connection) == f"one {TEXT}"


@pytest.mark.parametrize("message_bytes", [777, 10**6])
def test_messages_of_any_size_give_the_transcript(connection, message_bytes):
    append_audio(connection, UTTERANCE, message_bytes)
    assert receive_transcript(connection) == TEXT


@pytest.mark.parametrize(("format", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_g711_is_decoded(connection, format, codec):
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate = 8000
    encoder.layout = "mono"
    encoder.format = "s16"
    frame = av.AudioFrame.from_ndarray((make_speech(TEXT)[None, ::2] * 32767).astype(np.int16), "s16", "mono")
    frame.sample_rate = 8000
    update_input(connection, format={"type": format})
    connection.input_audio_buffer.append(audio=base64.b64encode(b"".join(map(bytes, encoder.encode(frame)))).decode())
    connection.input_audio_buffer.commit()
    assert receive_transcript(connection) == TEXT


@pytest.mark.parametrize(
    ("event", "param"),
    [
        ("not JSON", None),
        ([], None),
        ({"type": "response.create"}, "type"),
        ({"type": "input_audio_buffer.append"}, "audio"),
        ({"type": "input_audio_buffer.append", "audio": "é*"}, "audio"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "session.type"),
        ({"format": {"rate": 1}}, "session.audio.input.format.rate"),
        ({"transcription": {"model": "../other"}}, "model"),
        ({"transcription": {"language": "cs"}}, "language"),
        ({"transcription": {"prompt": "a" * 10_001}}, "prompt"),
    ],
)
def test_an_invalid_event_gets_an_error_and_the_session_continues(connection, event, param):
    if isinstance(event, dict) and "type" not in event:
        event = {"type": "session.update", "session": {"audio": {"input": event}}}
    connection.send_raw(event if isinstance(event, str) else json.dumps(event))
    assert connection.recv().error.param == param
    append_audio(connection, UTTERANCE)
    assert receive_transcript(connection) == TEXT


def test_an_unknown_model_in_the_url_gets_404(url):
    with pytest.raises((InvalidStatus, openai.APIError), match="404"), connect_realtime(url, model="other"):
        pass


def test_without_a_key_only_same_origin_connections_are_accepted(url):
    assert get_rejection_status(url, origin="http://other.invalid") == 403
    with connect_websocket(url, origin=url):
        pass


@pytest.mark.parametrize(
    "options",
    [{}, {"additional_headers": {"Authorization": "Bearer wrong"}}, {"subprotocols": ["openai-insecure-api-key.x"]}],
)
def test_a_connection_without_the_key_gets_401(protected_url, options):
    assert get_rejection_status(protected_url, **options) == 401


def test_a_browser_sends_the_key_as_a_subprotocol(protected_url):
    subprotocols = ["realtime", f"openai-insecure-api-key.{quote(API_KEY)}"]
    with connect_websocket(protected_url, subprotocols=subprotocols) as websocket:
        assert websocket.subprotocol == "realtime"


def test_a_session_over_the_limit_gets_429_and_uploads_still_work(url):
    wait_for_metric(url, "buzzasr_streams_open", 0)
    with ExitStack() as connections:
        for _ in range(MAX_STREAMS):
            connections.enter_context(connect_websocket(url))
        assert get_rejection_status(url) == 429
        assert request_transcription(url, UTTERANCE).text == TEXT


def test_a_message_over_the_limit_closes_the_connection(url):
    with connect_websocket(url) as websocket:
        with suppress(ConnectionClosed):
            websocket.send("x" * (16 * 2**20 + 1))
        with pytest.raises(ConnectionClosed):
            websocket.recv()
    wait_for_metric(url, "buzzasr_streams_open", 0)


def test_an_idle_session_is_closed(url, monkeypatch):
    monkeypatch.setattr("buzzasr.server.realtime_connection.IDLE_TIMEOUT_SECONDS", 0.05)
    with connect_websocket(url) as websocket:
        assert json.loads(websocket.recv())["error"]["code"] == "session_expired"
        with pytest.raises(ConnectionClosed, match="1008"):
            websocket.recv()


def test_a_client_that_vanishes_during_speech_releases_its_slot(url, connection):
    with connect_websocket(url) as websocket:
        audio = base64.b64encode(encode_realtime_audio(make_speech(TEXT))).decode()
        websocket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        websocket.socket.shutdown(socket.SHUT_RDWR)
        wait_for_metric(url, "buzzasr_streams_open", 1)
    append_audio(connection, UTTERANCE)
    assert receive_transcript(connection) == TEXT


def test_a_client_that_does_not_read_is_dropped_and_delays_no_other(url, connection, monkeypatch):
    monkeypatch.setattr("buzzasr.server.realtime_connection.SEND_TIMEOUT_SECONDS", 1)
    # The server echoes the prompt, which fills the socket's buffers.
    session = {"audio": {"input": {"transcription": {"prompt": "ა" * 9000}}}}
    with connect_websocket(url, max_queue=1, close_timeout=0) as websocket:
        websocket.send(json.dumps({"type": "session.update", "session": session}))
        for _ in range(1000):
            websocket.send('{"type": "session.update"}')
        append_audio(connection, UTTERANCE)
        assert receive_transcript(connection) == TEXT
        wait_for_metric(url, "buzzasr_streams_open", 1)


def test_a_model_error_is_reported_without_its_details(model_directory):
    def raise_error(_):
        raise BuzzError("/private/path cannot be loaded.")

    with run_server_thread(model_directory, create_fake_driver(recognize=raise_error)) as url:
        with connect_realtime(url) as connection:
            append_audio(connection, UTTERANCE, 10**6)
            error = receive_events(connection, "error")[-1].error
        assert error.type == "server_error"
        assert "private" not in error.message
