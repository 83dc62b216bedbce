import pytest
from corpus_helpers import read_texts, write_files

from buzzasr.corpus.loading import load_corpus


@pytest.fixture
def librispeech_directory(tmp_path):
    for speaker, subset in enumerate(["train-clean-100", "train-other-500", "dev-clean", "test-other"]):
        contents = {f"{speaker}-8.trans.txt": f"{speaker}-8-0000 FROM {subset}\n", f"{speaker}-8-0000.flac": ""}
        write_files(tmp_path / "LibriSpeech" / subset / str(speaker) / "8", contents)
    return write_files(tmp_path / "LibriSpeech", {"SPEAKERS.TXT": "; notes"})


def test_librispeech_subsets_are_splits(librispeech_directory):
    assert read_texts(librispeech_directory) == {
        "train": ["FROM train-clean-100", "FROM train-other-500"],
        "dev": ["FROM dev-clean"],
        "test": ["FROM test-other"],
    }


def test_a_librispeech_subset_keeps_its_split_and_speakers(librispeech_directory):
    [row] = load_corpus(librispeech_directory / "test-other", "eng").splits["test"]
    assert (row.audio.name, row.speaker) == ("3-8-0000.flac", "3")


def test_librispeech_has_no_marks(tmp_path):
    write_files(tmp_path, {"1/2/1-2.trans.txt": "1-2-0 CHAPTER XXX", "1/2/1-2-0.flac": ""})
    assert [row.fault for row in load_corpus(tmp_path, "eng").splits["train"]] == [None]
