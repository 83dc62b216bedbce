import pytest
from corpus_helpers import read_texts, read_utterances, write_files
from helpers import create_tone, write_wav

from buzzasr import BuzzError
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import load_samples


def write_kaldi(directory, names):
    contents = {"wav.scp": "".join(f"{name} {name}.wav\n" for name in names)}
    return write_files(directory, contents | {"text": "".join(f"{name} {name}\n" for name in names)})


@pytest.mark.parametrize("train_names", [["train"], ["train_nodev"], ["train", "train_nodev"]])
def test_kaldi_train_dev_is_dev_and_is_not_trained_on(tmp_path, train_names):
    write_kaldi(tmp_path / "train_dev", "a")
    for name in train_names:
        write_kaldi(tmp_path / name, "abc" if name == "train" else "bc")
    assert read_texts(tmp_path) == {"train": ["b", "c"], "dev": ["a"]}


def test_a_kaldi_directory_can_be_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_kaldi(tmp_path / "train", "a"))
    assert read_texts(".") == {"train": ["a"]}


def test_kaldi_segments_count_channels_from_zero(tmp_path):
    directory = write_kaldi(tmp_path / "train", "ab")
    write_files(directory, {"segments": "a a 0 1 0\nb a 0 -1.000 1\n", "utt2lang": "b ka\n"})
    rows = load_corpus(tmp_path, "eng").splits["train"]
    assert [(row.channel, row.duration, row.language) for row in rows] == [(1, 1, "eng"), (2, None, "kat")]


@pytest.fixture
def data_directory(tmp_path):
    """Train and test directories whose wav.scp has the paths of another machine."""
    (tmp_path / "wav").mkdir()
    for split in ("train", "test"):
        write_wav(tmp_path / "wav" / f"{split}.wav", create_tone(4))
        contents = {
            "wav.scp": f"\ufeffr /home/other/wav/{split}.wav\r\n",
            "text": "a 007 [noise]\n\nb two words\nc <unk> three\nd no segment",
            "segments": "a r 0.5 1,5\nb r 2 -1\nc r 0 1\n",
            "utt2spk": "a s1\nb s2\n",
        }
        write_files(tmp_path / "data" / split, contents)
    return tmp_path / "data"


def test_segments_have_their_text_speaker_and_audio(data_directory):
    rows = read_utterances(data_directory)[:2]
    assert [(row.text, row.speaker, len(load_samples(row))) for row in rows] == [
        ("007", "s1", 16_000),
        ("two words", "s2", 32_000),
    ]


def test_an_unknown_word_and_a_missing_segment_are_faults(data_directory):
    assert [row.fault[0] for row in read_utterances(data_directory)[2:]] == ["unclear speech", "missing audio"]


def test_audio_is_relocated_two_directories_above(data_directory, tmp_path):
    assert read_utterances(data_directory / "test", "test")[0].audio == tmp_path / "wav" / "test.wav"


def test_a_command_in_wav_scp_is_refused(data_directory, tmp_path):
    (data_directory / "test" / "wav.scp").write_text(f"r touch {tmp_path}/ran |")
    with pytest.raises(BuzzError, match=r"wav\.scp, line 1: this is a command"):
        read_utterances(data_directory / "test")
