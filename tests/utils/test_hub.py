"""The real hub client, against a mock server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from buzzasr import BuzzError
from buzzasr.utils import hub

COMMIT = "a" * 40
MODEL_FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "stalled" in self.path:
            self.server.released.wait(30)
            return
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(autouse=True)
def _mock_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.released = threading.Event()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub, "_REQUEST_TIMEOUT_SECONDS", 0.2)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield
        server.released.set()
        server.shutdown()


def write_cached_model(cache_directory, name, file_names):
    """The cached listing has a README.md, which was never downloaded."""
    repository = cache_directory / f"models--me--{name}"
    snapshot = repository / "snapshots" / COMMIT
    for directory in (snapshot, repository / "refs"):
        directory.mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    entries = {file_name: TreeCacheEntry(size=2, blob_id="b" * 40) for file_name in (*MODEL_FILES, "README.md")}
    write_tree_cache(str(repository), COMMIT, entries)
    for file_name in file_names:
        (snapshot / file_name).write_text(json.dumps({"model_type": "whisper"}))
    return snapshot


def test_a_cached_model_without_its_card_opens_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    expected = write_cached_model(tmp_path, "model", MODEL_FILES)
    assert hub.resolve_model_directory("me/model") == expected


def test_a_cached_model_without_its_weights_is_refused_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write_cached_model(tmp_path, "model", MODEL_FILES[:-1])
    with pytest.raises(BuzzError, match="its download failed"):
        hub.resolve_model_directory("me/model")


def test_a_stalled_connection_falls_back_on_the_cache(tmp_path):
    expected = write_cached_model(tmp_path, "stalled", MODEL_FILES)
    assert hub.resolve_model_directory("me/stalled") == expected


def test_a_stalled_connection_times_out():
    with pytest.raises(BuzzError, match="ReadTimeout"):
        hub.resolve_model_directory("me/stalled")


def test_a_gated_repository_asks_for_a_login():
    with pytest.raises(BuzzError, match=r"accept its terms.*hf auth login"):
        hub.resolve_model_directory("me/gated")
