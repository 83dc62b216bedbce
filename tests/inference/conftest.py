import pytest
from fake_model import load_fake_backend, patch_vad, write_fake_model


@pytest.fixture
def fake_vad(monkeypatch):
    patch_vad(monkeypatch)


@pytest.fixture
def fake_model_directory(tmp_path_factory, monkeypatch):
    """A Georgian model that loads as a `FakeBackend`."""
    monkeypatch.setattr("buzzasr.inference.driver.load_backend", load_fake_backend)
    return write_fake_model(tmp_path_factory.mktemp("models") / "fake", {"kat": "ka"})
