from dataclasses import replace

import pytest
from corpus_helpers import read_spans, read_texts, write_files
from helpers import write_rows

from buzzasr.corpus.loading import load_corpus
from buzzasr.transcripts.types import Segment, Transcription
from buzzasr.transcripts.writers import render_transcription


@pytest.mark.parametrize("suffix", ["tsv", "jsonl"])
def test_a_directory_of_transcriptions_is_one_corpus(tmp_path, suffix):
    segments = {
        "field-test": [Segment(0.5, 2, '=one "two"', 0.9), Segment(3, 4, "three", 0.8)],
        "silence": [],
        "train": [Segment(1, 2, "four", 0.9), Segment(2, 3, "")],
    }
    for stem, unchecked_items in segments.items():
        items = [replace(item, is_checked=True) for item in unchecked_items]
        write_files(tmp_path, {f"{stem}.wav": ""})
        result = Transcription(str(tmp_path / f"{stem}.wav"), " ".join(item.text for item in items), items)
        write_files(tmp_path, {f"out/{stem}.{suffix}": render_transcription(result, suffix)})
    assert read_spans(tmp_path / "out") == [
        ("field-test.wav", 0.5, 1.5, '=one "two"'),
        ("field-test.wav", 3, 1, "three"),
        ("train.wav", 1, 1, "four"),
    ]


def test_transcriptions_inside_another_corpus_are_reported_and_not_read(tmp_path, get_log_text):
    result = Transcription("b.wav", "guessed", [Segment(0, 1, "guessed", 0.5)])
    write_files(tmp_path, {"data.csv": "file,text\na.wav,typed\n", "out/b.tsv": render_transcription(result, "tsv")})
    assert read_texts(tmp_path) == {"train": ["typed"]}
    assert "`transcribe` wrote them" in get_log_text()


def test_a_corrected_whole_text_beside_segments_is_reported(tmp_path, get_log_text):
    record = {"file": "a.wav", "text": "corrected", "segments": [{"start": 0, "end": 1, "text": "wrong"}]}
    load_corpus(write_rows(tmp_path / "a.jsonl", [record]), "eng")
    assert '"text" differs from the text of the segments' in get_log_text()
