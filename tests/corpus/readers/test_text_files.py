"""Audacity labels and plain transcripts, which share the suffix .txt."""

import pytest
from annotation_helpers import read_faults, read_spans, read_texts, write_annotations, write_file
from corpus_helpers import read_utterances
from helpers import write_archive

from buzzasr import BuzzError

LABELS = "0.500000\t3.000000\tone two\n4.000000\t7.250000\tthree\n"
SPANS = [(0.5, 3, "one two"), (4, 7.25, "three")]


@pytest.mark.parametrize(
    "content",
    [
        LABELS,
        "\ufeff\r\n" + LABELS.replace("\n", "\r\n"),
        LABELS.replace(".", ","),
        LABELS.replace("\n", "\n\\\t100.000000\t2000.000000\n"),
        "0.000000\t0.400000\t\n" + LABELS + "8.000000\t9.000000\n",
    ],
)
def test_audacity_labels_are_read(tmp_path, content):
    write_annotations(tmp_path / "story.txt", content)
    assert read_spans(tmp_path) == SPANS


@pytest.mark.parametrize("name", ["story.txt", "story_labels.txt", "labels/story.txt"])
def test_a_label_file_finds_its_recording(tmp_path, name):
    audio = write_file(tmp_path / "story.flac")
    assert read_utterances(write_file(tmp_path / name, LABELS))[0].audio == audio


def test_a_point_label_has_no_times(tmp_path):
    write_annotations(tmp_path / "story.txt", "1.000000\t1.000000\tone\n")
    assert read_faults(tmp_path) == ["no times"]


@pytest.mark.parametrize("line", ["four", "8.0\t9.0\tAna\tfour"])
def test_an_invalid_label_raises_an_error_with_its_line_number(tmp_path, line):
    write_annotations(tmp_path / "story.txt", LABELS + line)
    with pytest.raises(BuzzError, match=r"line 3: .* is not an Audacity label"):
        read_utterances(tmp_path)


def test_labels_and_plain_transcripts_combine(tmp_path):
    write_annotations(tmp_path / "story.txt", LABELS)
    write_annotations(tmp_path / "clip.txt", "four")
    assert read_texts(tmp_path) == ["one two", "three", "four"]


@pytest.mark.parametrize("is_archive", [False, True])
def test_each_recording_gets_the_text_file_of_its_name(tmp_path, is_archive):
    directory = tmp_path / "corpus"
    for name, text in {"a.1": "one\r\ntwo", "test/a.1": "three", "b": None}.items():
        write_file(directory / f"{name}.WAV")
        if text:
            write_file(directory / f"{name}.txt", text, "utf-8-sig")
    write_file(directory / "README.txt", "About")
    corpus = write_archive(tmp_path / "corpus.tgz", directory) if is_archive else directory
    assert [read_texts(corpus, split) for split in ("train", "test")] == [["one two", ""], ["three"]]


@pytest.mark.parametrize(
    "content",
    [
        "0 2500000 sil\n2500000 9000000 one",
        "0 46797 One two.",
        "0.5 3.0 one",
        "A title\n0.5\t3.0\tone",
        '"0.5"\t"3.0"\t"one"',
        "0\t2\tone",
        "tx\t500\t2500\tone",
        "1\n00:00:01,000 --> 00:00:02,000\none",
        "[00:00:01] one\n[00:00:05] two",
    ],
)
def test_times_in_a_plain_transcript_never_become_text(tmp_path, content):
    write_annotations(tmp_path / "a.lab", content)
    assert read_faults(tmp_path) == ["times in the text"]


@pytest.mark.parametrize("text", ["1990 2000 were good years", "10:30 is late", "3 4 5"])
def test_a_transcript_may_start_with_numbers(tmp_path, text):
    write_annotations(tmp_path / "a.txt", text)
    assert read_texts(tmp_path) == [text]
