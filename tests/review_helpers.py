"""Run `review` on `FakeBackend`. As a script, this runs the command line in a process that a test can kill."""

import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import httpx2 as httpx
import pytest
import uvicorn
from fake_backend import AmbiguousBackend, compute_log_softmax, make_speech
from fake_model import patch_vad
from helpers import join_clips, write_wav

import buzzasr
from buzzasr.cli.main import main
from buzzasr.corpus.loading import load_corpus

TEXTS = ["hello world", "good sss morning", "thank you"]
DOUBTFUL_TEXT = TEXTS[1]


class DoubtfulBackend(AmbiguousBackend):
    """Its posteriors are normalised, so each s lowers the confidence of its word."""

    def encode(self, clips):
        return list(map(compute_log_softmax, super().encode(clips)))


def write_recording(path, texts=TEXTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_wav(path, join_clips(list(map(make_speech, texts)), 2)[0])


def patch_model(monkeypatch, backend):
    patch_vad(monkeypatch)
    monkeypatch.setattr("buzzasr.inference.driver.load_backend", lambda *_: backend)


def read_training_texts(directory):
    return [utterance.text for utterance in load_corpus(directory, "kat").splits["train"] if not utterance.fault]


class ReviewClient(httpx.Client):
    """Sends the requests of the page."""

    def __init__(self, url, api_key=None):
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        super().__init__(base_url=f"{url}/review", headers=headers, trust_env=False, timeout=60, verify=False)
        self.page_url = url

    def get_json(self, path):
        return self.get(path).raise_for_status().json()

    def wait_for_status(self, predicate=lambda status: not status["is_transcribing"]):
        deadline = time.monotonic() + 60
        while not predicate(status := self.get_json("status")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return status

    def list_queue_texts(self):
        return [item["text"] for item in self.get_json("status")["queue"]]

    def find_segment(self, text):
        [segment_id] = [item["id"] for item in self.wait_for_status()["queue"] if item["text"] == text]
        return self.get_json(f"segments/{segment_id}")

    def send_edit(self, segment, kind, expected_status=200, **fields):
        response = self.post(f"segments/{segment['id']}/{kind}", data={"revision": segment["revision"], **fields})
        assert response.status_code == expected_status, response.text
        return response.json()


@contextmanager
def run_review(model, audio, out, **options):
    """Run `buzzasr.review` in a thread, on a free loopback port, and yield a client."""
    servers = queue.Queue()
    main_loop = uvicorn.Server.main_loop

    async def report_and_run_main_loop(server):
        servers.put(server)
        await main_loop(server)

    with patch.object(uvicorn.Server, "main_loop", report_and_run_main_loop), ThreadPoolExecutor(1) as pool:
        command = pool.submit(buzzasr.review, model, audio, out=out, **{"port": 0} | options)
        command.add_done_callback(lambda _: servers.put(None))
        server = servers.get(timeout=120) or command.result()
        try:
            port = server.servers[0].sockets[0].getsockname()[1]
            with ReviewClient(f"http://127.0.0.1:{port}", options.get("api_key")) as client:
                yield client
        finally:
            server.should_exit = True
        command.result()


if __name__ == "__main__":
    patch_model(pytest.MonkeyPatch(), DoubtfulBackend())
    try:
        main()
    finally:
        assert "torch" not in sys.modules
