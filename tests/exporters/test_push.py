"""The real hub client, against a fake hub server on the loopback interface."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from buzzasr import BuzzError, export
from buzzasr.exporters import export as export_module


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = "/".join(self.path.split("?")[0].split("/")[3:5])
        self.send_json(200, {"id": name, "private": self.server.private[name]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer hf_test":
            self.send_json(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            status = 409 if name in self.server.private else 200
            self.server.private.setdefault(
                name, request.get("visibility") == "private" or request.get("private", False)
            )
            self.send_json(status, {"url": f"{constants.ENDPOINT}/{name}"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_json(200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.send_json(
                200, {"commitUrl": f"{constants.ENDPOINT}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40}
            )
        else:
            self.send_json(200, {})

    def send_json(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(random_model_directory, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.private = {"me/public": False}
        server.files = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(export_module, "_check_parity", lambda *_: None)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_push_is_private_and_has_every_file(hub, random_model_directory, tmp_path):
    result = export(random_model_directory, to="transformers", out=tmp_path / "out", push="me/model")
    assert result.url.endswith("/me/model")
    assert hub.private["me/model"]
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_a_public_push_of_a_file_omits_its_siblings(hub, random_model_directory, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    export(random_model_directory, to="ggml", out=tmp_path / "model.bin", push="me/model", public=True)
    assert list(hub.files) == ["model.bin", "README.md"]
    assert not hub.private["me/model"]


def test_a_private_push_to_a_public_repository_is_rejected(hub, random_model_directory, tmp_path):
    with pytest.raises(BuzzError, match="is public"):
        export(random_model_directory, to="ggml", out=tmp_path / "model.bin", push="me/public")
    assert not hub.files


def test_an_authentication_error_names_the_login_command(hub, random_model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    with pytest.raises(BuzzError, match="hf auth login"):
        export(random_model_directory, to="ggml", out=tmp_path / "model.bin", push="me/model")


def test_a_failed_push_keeps_the_export(hub, random_model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    with pytest.raises(BuzzError, match="is kept in"):
        export(random_model_directory, to="transformers", out=tmp_path / "out", push="me/model")
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_the_users_files_in_an_overwritten_export_are_not_pushed(hub, random_model_directory, tmp_path):
    export(random_model_directory, to="transformers", out=tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("private")
    export(random_model_directory, to="transformers", out=tmp_path / "out", overwrite=True, push="me/model")
    assert "notes.txt" not in hub.files
    assert (tmp_path / "out" / "notes.txt").read_text() == "private"
