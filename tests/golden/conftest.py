import shutil

import pytest
from golden.archives import INPUTS, extract_archive


@pytest.fixture
def open_archive(tmp_path, monkeypatch):
    """Return a function that extracts the inputs and one commit's files into the working directory."""
    root = tmp_path / "golden"
    root.mkdir()
    monkeypatch.chdir(root)

    def extract(commit):
        extract_archive(INPUTS, root)
        extract_archive(commit, root)

    yield extract
    shutil.rmtree(root)
