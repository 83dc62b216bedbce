"""Clients for the server's tests, and an in-process server on `FakeBackend`."""

import base64
import http.client
import io
import socket
import threading
import time
import wave
from contextlib import closing, contextmanager

import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.worker_pool import WorkerPool
from buzzasr.server.app import create_server
from buzzasr.server.guard import RequestGuard
from buzzasr.server.model_pool import ModelPool
from buzzasr.server.registry import ModelRegistry
from buzzasr.server.service import TranscriptionService

AUTH_HEADERS = {"Authorization": "Bearer secret"}
TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
MAX_UPLOAD_BYTES = 4 * 2**20
MAX_STREAMS = 3
DELTA_EVENT = "conversation.item.input_audio_transcription.delta"
COMPLETED_EVENT = "conversation.item.input_audio_transcription.completed"


@contextmanager
def run_server_thread(models, driver, api_key=None):
    """Serve `models` on a free loopback port, decoding with `driver` for all of them, and yield the URL."""
    with WorkerPool() as worker_pool, socket.create_server(("127.0.0.1", 0)) as listener:
        model_pool = ModelPool(lambda _: DynamicBatcher(driver, worker_pool), 2**30)
        guard = RequestGuard(api_key, max_requests=8, max_streams=MAX_STREAMS, max_upload_bytes=MAX_UPLOAD_BYTES)
        server = create_server(TranscriptionService(ModelRegistry(models), model_pool, guard, detector=models))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def encode_upload(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return "clip.wav", file.getvalue()


def create_client(url, api_key="secret"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0)


def request_transcription(url, samples, **fields):
    defaults = {"model": "whisper-1", "file": encode_upload(samples)}
    return create_client(url).audio.transcriptions.create(**defaults | fields)


def request_model_name(url, samples, **fields):
    """Return the name of the model that the request is routed to."""
    defaults = {"model": "whisper-1", "file": encode_upload(samples)}
    return create_client(url).audio.transcriptions.with_raw_response.create(**defaults | fields).headers["x-model"]


@contextmanager
def connect_realtime(url, **options):
    with create_client(url).realtime.connect(extra_query={"intent": "transcription"}, **options) as connection:
        receive_events(connection, "session.created")
        yield connection


def encode_realtime_audio(samples):
    """Return 16 kHz `samples` as 24 kHz PCM."""
    resampled = np.interp(np.arange(0, len(samples), 2 / 3), np.arange(len(samples)), samples)
    return (resampled * 32767).astype("<i2").tobytes()


def append_audio(connection, samples, message_bytes=4800):
    data = encode_realtime_audio(samples)
    for offset in range(0, len(data), message_bytes):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[offset : offset + message_bytes]).decode())


def receive_events(connection, last_type):
    """Return the events up to the next one of `last_type`, validated against the client's schema."""
    events = []
    for event in connection:
        events.append(type(event).model_validate(event.to_dict()))
        if event.type == last_type:
            return events
        assert event.type != "error", event
    raise AssertionError(f"The connection was closed before {last_type}.")


def open_connection(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60))


def send_request(url, path, headers=AUTH_HEADERS, method="GET", body=None):
    """Return the status and the body of the response."""
    with open_connection(url) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def read_metric(url, name):
    families = text_string_to_metric_families(send_request(url, "/metrics")[1])
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def wait_for_active_requests(url, expected_count):
    wait_for_metric(url, "buzzasr_requests_under_way", expected_count)


def wait_for_metric(url, name, expected_value, timeout=20):
    deadline = time.monotonic() + timeout
    while read_metric(url, name) != expected_value:
        assert time.monotonic() < deadline
        time.sleep(0.02)
