from pathlib import Path

import pytest
from corpus_helpers import write_files

from buzzasr.corpus.paths import relocate_files


@pytest.fixture
def audio_directory(tmp_path):
    names = ("train/1.wav", "test/1.wav", "test/2.wav", "old/3.wav", "a/4.wav", "b/4.wav")
    return write_files(tmp_path, dict.fromkeys(names, ""))


def test_only_unambiguous_paths_are_relocated(audio_directory):
    unambiguous_names = ["train/1.wav", "test/1.wav", "test/2.wav"]
    paths = [Path("/other", name) for name in (*unambiguous_names, "train/2.wav", "4.wav")]
    expected = {Path("/other", name): audio_directory / name for name in unambiguous_names}
    assert relocate_files(paths, [audio_directory]) == expected


def test_a_file_is_not_relocated_if_its_directory_has_other_files_of_the_corpus(audio_directory):
    assert not relocate_files([audio_directory / "train/1.wav", audio_directory / "train/3.wav"], [audio_directory])
