import logging
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import TINY, TURBO, write_corpus, write_random_whisper
from hypothesis import settings

import buzzasr
from buzzasr.models.host import configure_allocator
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.logging import log

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# As the command does. It speeds up the tests that train.
configure_allocator()

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // workers))

SLOW_FIXTURES = {"trained_run_directory"}
NETWORK_FIXTURES = {
    "whisper_tiny_directory",
    "random_model_directory",
    "random_v3_model_directory",
    "trained_run_directory",
}


def pytest_addoption(parser):
    parser.addoption("--trained-run", type=Path, help="directory in which to cache the trained_run_directory fixture")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Derive markers from fixtures. Tests that share a slow fixture run in one process."""
    for item in items:
        for name in SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))
            item.add_marker(pytest.mark.slow)
        if NETWORK_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.network)


@pytest.fixture(scope="session")
def whisper_tiny_directory():
    return resolve_model_directory(TINY)


@pytest.fixture(scope="session")
def whisper_tokenizer(whisper_tiny_directory):
    return WhisperTokenizer.load(whisper_tiny_directory)


@pytest.fixture(scope="session")
def random_model_directory(tmp_path_factory):
    return write_random_whisper(tmp_path_factory.mktemp("mini"), TINY)


@pytest.fixture(scope="session")
def random_v3_model_directory(tmp_path_factory):
    return write_random_whisper(tmp_path_factory.mktemp("mini-v3"), TURBO)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory, pytestconfig):
    """A run in which whisper-tiny learns the demo's speech by the default recipe, with full windows and distortion."""
    directory = tmp_path_factory.mktemp("trained")
    saved_run = pytestconfig.getoption("trained_run")
    if saved_run and saved_run.exists():
        return shutil.copytree(saved_run, directory / "run")
    corpus = write_corpus(directory / "corpus", train=400, dev=8)
    settings = {"max_steps": 220, "packed_share": 0.3, "eval_every": 1000, "non_speech_share": 0.05}
    settings |= {"babble_share": 0.2, "reverb_share": 0.2, "telephone_share": 0.1, "codec_share": 0.05}
    buzzasr.train(corpus, language="ka", out=directory / "run", base=TINY, settings=settings, licences=["CC0 <b>"])
    if saved_run:
        shutil.copytree(directory / "run", saved_run)
    return directory / "run"


@pytest.fixture
def train_random_model(random_model_directory, corpus, tmp_path):
    """Train a small random Whisper for a few steps. Keywords go to `train`, and `settings` to the `full` recipe."""

    def train(settings=None, **options):
        defaults = {
            "corpus": corpus,
            "language": "ka",
            "out": tmp_path / "run",
            "base": random_model_directory,
            "device": "cpu",
            "recipe": "full",
        }
        return buzzasr.train(**defaults | options, settings={"max_steps": 6, "dev_utterances": 1} | (settings or {}))

    return train


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "mps"))])
def device(request):
    import torch

    if not {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}[request.param]:
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.fixture
def get_log_text(caplog):
    """Return a function that returns the log text so far."""
    log.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.INFO)
    yield lambda: caplog.text
    log.removeHandler(caplog.handler)


@pytest.fixture(autouse=True)
def data_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BUZZASR_CACHE", str(directory))
    return directory
