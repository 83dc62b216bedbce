import json
import re
from itertools import pairwise
from pathlib import Path

import pympi
import pysubs2
import pytest
from annotation_helpers import format_cues, format_textgrid, write_file
from helpers import create_tone, write_wav
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.cli.main import main
from buzzasr.corpus.loading import load_corpus
from buzzasr.data import convert
from buzzasr.transcripts.types import Segment, Transcription, Word
from buzzasr.transcripts.word_times import estimate_word_times
from buzzasr.transcripts.writers import SUFFIXES, render_transcription

TIMED_FORMATS = ["jsonl", "tsv", "srt", "vtt", "textgrid", "eaf"]
WORDS = [Word(1, 1.5, "one", 0.9), Word(1.5, 2, "too", 0.2), Word(2.5, 3, "three", 0.8)]
SEGMENTS = [
    Segment(1, 3, "one too three", 0.6, WORDS, "Ana"),
    Segment(4, 5, "untouched", 0.5, [Word(4, 5, "untouched", 0.5)], "Ben"),
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_corrected(format):
    """Write machine text in which `too` was corrected. SubRip is written through `convert`, to get its index."""
    write_wav("talk.wav", create_tone(6))
    path = write_file(Path("machine.jsonl"), render_transcription(Transcription("talk.wav", "", SEGMENTS), "jsonl"))
    path = Path(convert(path, format=format, out="in")[0].outputs[0])
    return write_file(path, path.read_text("utf-8").replace("one too", "one two"))


def read_rows(corpus):
    return [(row.offset, row.duration, row.speaker, row.text) for row in load_corpus(corpus, "eng").splits["train"]]


@pytest.mark.parametrize("format", TIMED_FORMATS)
def test_every_format_converts_to_every_other_with_its_speakers_and_statuses(format):
    [result] = convert(write_corrected(format), format=list(SUFFIXES), out="out")
    paths = dict(zip(SUFFIXES, map(Path, result.outputs), strict=True))
    assert paths.pop("txt").read_text("utf-8") == "[Ana] one two three\n[Ben] untouched\n"
    for path in paths.values():
        assert read_rows(path) == [(1, 2, "Ana", "one two three")]
        assert [row.audio.name for row in load_corpus(path, "eng").unlabeled] == ["talk.wav"]


@pytest.mark.parametrize("format", ["jsonl", "textgrid", "eaf"])
def test_unchanged_words_keep_their_times(format):
    [result] = convert(write_corrected(format), out="out")
    edited, untouched = json.loads(Path(result.outputs[0]).read_text("utf-8"))["segments"]
    assert [(word["start"], word["end"], word["text"]) for word in edited["words"]] == [
        (1, 1.5, "one"),
        (1.5, 2.5, "two"),
        (2.5, 3, "three"),
    ]
    assert edited["words"][1]["confidence"] is None
    assert untouched["confidence"] == (None if format == "textgrid" else 0.5)


def test_confirm_makes_all_text_a_transcript():
    convert(write_corrected("eaf"), format="srt", out="out", confirm=True)
    assert len(read_rows("out")) == 2


def test_a_long_annotation_becomes_readable_cues_on_the_timeline_of_its_recording(capsys):
    document = pympi.Elan.Eaf()
    document.add_linked_file(write_file(Path("a.wav").absolute()).as_uri(), mimetype="audio/x-wav", time_origin="2000")
    text = " ".join(["a rather long sentence."] * 12)
    document.add_annotation("default", 1000, 31_000, text)
    document.to_file("a.eaf")
    with pytest.raises(SystemExit):
        main(["data", "convert", "a.eaf", "--format", "srt"])
    cues = pysubs2.SSAFile.from_string(capsys.readouterr().out)
    assert (cues[0].start, cues[-1].end) == (3000, 33_000)
    assert max(cue.duration for cue in cues) <= 7000
    assert " ".join(cue.plaintext for cue in cues).split() == text.split()


def test_overlapping_cues_without_a_recording_get_separate_tiers():
    path = write_file(Path("a.srt"), format_cues([(0, 3, "first"), (2, 4, "second"), (5, 6, "third")]))
    [result] = convert(path, format="eaf", out="out")
    document = pympi.Elan.Eaf(result.outputs[0])
    assert document.get_annotation_data_for_tier("buzzasr-segments-2") == [(2000, 4000, "second")]


def test_a_table_of_several_recordings_gives_a_file_for_each():
    path = write_file(Path("all.csv"), "file,start,end,text\na.wav,0,1,first\nb.wav,0,1,second\n")
    assert [result.outputs for result in convert(path, format="srt", out=".")] == [["a.srt"], ["b.srt"]]


def test_a_directory_converts_into_itself_and_nothing_is_replaced_unasked():
    write_corrected("eaf")
    convert("in", format="srt", out="in")
    with pytest.raises(BuzzError, match="exists already"):
        convert("in", format="srt", out="in")
    assert len(convert("in", format="srt", out="in", overwrite=True)) == 1
    with pytest.raises(BuzzError, match="could replace the input"):
        convert("in/machine.eaf", format="eaf", out="in", overwrite=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "plain text", "use `buzzasr data align`"),
        ("a.jsonl", '{"audio_filepath": "a.wav", "text": "x"}', "line 1: it is not a timed segment"),
        ("a.TextGrid", format_textgrid({"tx": [(0, 1, "a")], "ft": [(0, 1, "b")]}), "by --tier"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused(name, content, message):
    with pytest.raises(BuzzError, match=re.escape(message)):
        convert(write_file(Path(name), content))


@given(st.lists(st.sampled_from(["one", "too", "Three,", "new", "-", "你好"]), min_size=1, max_size=12))
def test_estimated_words_are_in_order_and_cover_the_text(texts):
    words = estimate_word_times(Segment(1, 3, " ".join(texts)), WORDS)
    assert "".join(word.text for word in words).replace(" ", "") == "".join(texts)
    assert all(1 <= word.start < word.end <= 3 for word in words)
    assert all(word.end <= following.start for word, following in pairwise(words))
