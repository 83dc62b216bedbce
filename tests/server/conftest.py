import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def run_server_process(*arguments):
    """Run `buzzasr serve` on a free port, and yield its URL."""
    command = [sys.executable, "-m", "buzzasr", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="session")
def single_model_url(trained_run_directory):
    """A server of the Georgian model, without an API key."""
    with run_server_process(trained_run_directory, "--max-upload", "4") as url:
        yield url


@pytest.fixture(scope="session")
def multi_model_url(trained_run_directory, random_model_directory, whisper_tiny_directory, tmp_path_factory):
    """A server of the Georgian model and of random models of other languages. Its budget fits one whisper-tiny."""
    directory = tmp_path_factory.mktemp("models")
    shutil.copytree(trained_run_directory, directory / "georgian")
    for language in ("am", "cs", "hy", "ml"):
        path = shutil.copytree(random_model_directory, directory / language) / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"language": f"<|{language}|>"}))
    options = ["--api-key", "secret", "--memory", "0.26", "--max-requests", "4", "--identifier", whisper_tiny_directory]
    with run_server_process(directory, *options) as url:
        yield url
