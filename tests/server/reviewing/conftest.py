from functools import partial

import pytest
from fake_model import write_fake_model
from review_helpers import DoubtfulBackend, patch_model, run_review, write_recording


@pytest.fixture
def backend(monkeypatch):
    backend = DoubtfulBackend()
    patch_model(monkeypatch, backend)
    return backend


@pytest.fixture
def model_directory(tmp_path):
    return write_fake_model(tmp_path / "fake-model", {"kat": "ka"})


@pytest.fixture
def audio_directory(tmp_path):
    return write_recording(tmp_path / "audio" / "talk.wav").parent


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "corrections"


@pytest.fixture
def start_review(backend, model_directory, audio_directory, output_directory):
    return partial(run_review, model=model_directory, audio=audio_directory, out=output_directory)


@pytest.fixture
def client(start_review):
    with start_review() as client:
        client.wait_for_status()
        yield client
