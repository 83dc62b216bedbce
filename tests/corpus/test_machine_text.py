"""What `transcribe` wrote is a transcript only where a person has edited or confirmed it."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pympi
import pysubs2
import pytest
from annotation_helpers import write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid

from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.text import interleave_lines
from buzzasr.corpus.types import UNCHECKED_TEXT, Span
from buzzasr.inference.output_files import plan_outputs
from buzzasr.inference.sources import find_sources
from buzzasr.transcripts.index import INDEX_NAME
from buzzasr.transcripts.status import compute_checksum, find_unchecked
from buzzasr.transcripts.types import Segment, Transcript, Transcription
from buzzasr.transcripts.word_times import estimate_word_times
from buzzasr.transcripts.writers import SUFFIXES

TEXTS = ["the first guess", "a second ŋuess", "the last one"]
TIMED_FORMATS = ["jsonl", "tsv", "srt", "vtt", "textgrid", "eaf"]


def create_segments(texts):
    segments = [Segment(1 + 10 * index, 4 + 10 * index, text, 0.5) for index, text in enumerate(texts)]
    return [replace(segment, words=estimate_word_times(segment)) for segment in segments]


def write_output(directory, format, segments=None, source="talk.wav", overwrite=False):
    """Write the file of `transcribe --out directory/out`."""
    write_file(directory / "talk.wav")
    segments = segments or create_segments(TEXTS)
    [plan] = plan_outputs(find_sources(directory / source), directory / "out", [format], overwrite)
    plan.write_result(Transcription(str(directory / source), Transcript.from_segments(segments).text, segments))
    return plan.paths[format]


def edit_file(path, pattern, replacement):
    path.write_text(re.sub(pattern, replacement, path.read_text("utf-8")), "utf-8")


def read_texts(corpus, **options):
    return [row.text for rows in load_corpus(corpus, "eng", options).splits.values() for row in rows]


def test_the_checksum_is_stable():
    assert compute_checksum(" a second\nŋuess") == "14-e82ad11b"


@pytest.mark.parametrize("format", TIMED_FORMATS)
def test_only_edited_and_confirmed_segments_are_transcripts(tmp_path, format):
    path = write_output(tmp_path, format)
    edit_file(path, "first guess", "first Guess")
    edit_file(path, "last one", "last one [OK]")
    corpus = load_corpus(path.parent, "eng", {"keep_marks": True})
    assert [row.text for row in corpus.splits["train"]] == ["the first Guess", "the last one"]
    assert [problem.kind for problem in corpus.excluded] == [UNCHECKED_TEXT]
    assert [row.text for row in corpus.unlabeled] == [""]
    assert corpus.list_unlabeled_spans() == {tmp_path / "talk.wav": [Span(11, 14)]}


@pytest.mark.parametrize("format", SUFFIXES)
def test_one_mark_confirms_a_whole_file(tmp_path, format):
    path = write_output(tmp_path, format)
    assert read_texts(path.parent) == []
    edit_file(path, "last one", "last one [all ok]")
    assert " ".join(read_texts(path.parent)) == " ".join(TEXTS)


@pytest.mark.parametrize("format", ["jsonl", "tsv", "textgrid", "eaf"])
@pytest.mark.parametrize(("status", "expected"), [("ok", TEXTS[:1]), ("all ok", TEXTS), ("not ok", []), ("", [])])
def test_a_status_confirms_only_if_it_is_ok(tmp_path, format, status, expected):
    path = write_output(tmp_path, format)
    edit_file(path, f"unchecked {compute_checksum(TEXTS[0])}", status)
    assert read_texts(path.parent) == expected


@pytest.mark.parametrize("format", ["jsonl", "tsv", "vtt", "textgrid", "eaf"])
def test_a_file_that_travels_without_its_index_keeps_its_statuses(tmp_path, format):
    path = Path(shutil.move(write_output(tmp_path, format), tmp_path))
    edit_file(path, "first guess", "first word")
    assert read_texts(path) == ["the first word"]


@pytest.mark.parametrize("format", SUFFIXES)
def test_a_file_without_statuses_is_read_whole(tmp_path, format):
    """As buzzasr 0.5.0 wrote it."""
    path = write_output(tmp_path, format)
    edit_file(path, r"unchecked( \d+-\w+)+", "")
    edit_file(path.parent / INDEX_NAME, r', "unchecked": "[^"]*"', "")
    if format == "eaf":
        edit_file(path, r">0\.5<", "><")
    assert " ".join(read_texts(path.parent)) == " ".join(TEXTS)


@pytest.mark.parametrize(
    "header",
    ["File\tStart\tEnd\tConfidence\tText\tSpeaker\t Status ", "file\tstart\tend\tscore\tTranscript\tspeaker\tstatus"],
)
def test_a_table_with_another_header_keeps_its_statuses(tmp_path, header):
    path = Path(shutil.move(write_output(tmp_path, "tsv"), tmp_path / "sheet.tsv"))
    edit_file(path, "^.*", header)
    edit_file(path, "first guess", "first word")
    assert read_texts(path) == ["the first word"]


def test_machine_text_of_dev_and_test_is_not_even_unlabeled_audio(tmp_path):
    write_output(tmp_path / "test", "eaf")
    corpus = load_corpus(tmp_path, "eng")
    assert not any(corpus.splits.values())
    assert not corpus.unlabeled
    assert len(corpus.excluded) == 3


def test_plain_text_is_unchecked_while_any_segment_is(tmp_path):
    path = write_output(tmp_path, "txt")
    edit_file(path, "first guess", "first word")
    assert read_texts(path.parent) == []
    assert list(interleave_lines([path])) == []
    edit_file(path, "second ŋuess the last", "second word the final")
    assert read_texts(path.parent) == list(interleave_lines([path])) == [path.read_text("utf-8").strip()]


def test_subtitles_that_an_editor_has_shifted_joined_and_renamed_are_unchecked(tmp_path):
    path = write_output(tmp_path, "srt")
    subtitles = pysubs2.load(path)
    subtitles.shift(s=20)
    subtitles[0].text += r"\N" + subtitles.pop(1).text
    subtitles[1].text = "the final one"
    subtitles.save(path.with_stem("talk-corrected"))
    assert read_texts(path.with_stem("talk-corrected")) == ["the final one"]


def test_a_textgrid_that_was_split_renamed_and_saved_as_utf16(tmp_path):
    path = write_output(tmp_path, "textgrid")
    (path.parent / INDEX_NAME).unlink()
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=False)
    entries = [(0.9, 2, "the"), (2, 4.2, "first guess"), (11, 14, "a second guess"), (21, 24, TEXTS[2])]
    grid.replaceTier("segments", grid.getTier("segments").new("Ana", entries))
    grid.save(str(path), "short_textgrid", includeBlankSpaces=True)
    path.write_text(path.read_text("utf-8"), "utf-16")
    assert read_texts(path) == ["a second guess"]


def test_a_document_without_its_child_tiers_is_checked_against_the_index(tmp_path):
    path = write_output(tmp_path, "eaf")
    document = pympi.Elan.Eaf(path)
    document.remove_tiers(["words", "confidence", "status"])
    document.add_annotation("segments", 30_000, 31_000, "typed")
    document.to_file(path)
    assert read_texts(path) == ["typed"]


def test_a_tier_of_the_user_is_truth_except_for_copied_machine_text(tmp_path):
    document = pympi.Elan.Eaf()
    document.add_linked_file((tmp_path / "talk.wav").as_uri(), mimetype="audio/x-wav")
    document.add_annotation("default", 1000, 4000, TEXTS[0])
    document.to_file(tmp_path / "talk.eaf")
    path = write_output(tmp_path, "eaf", source="talk.eaf")
    copy = pympi.Elan.Eaf(path)
    copy.add_annotation("default", 11_000, 14_000, TEXTS[1])
    copy.add_annotation("default", 21_000, 24_000, "the final one")
    copy.to_file(path)
    assert read_texts(path, tier="default") == [TEXTS[0], "the final one"]


@pytest.mark.parametrize("format", ["jsonl", "tsv", "textgrid", "eaf"])
def test_a_correction_may_equal_another_unchecked_segment(tmp_path, format):
    path = write_output(tmp_path, format, create_segments(["yeah", "yes"]))
    edit_file(path, "yeah", "yes")
    assert [row.offset for row in load_corpus(path, "eng").splits["train"]] == [1]


@pytest.mark.parametrize("corrected_format", TIMED_FORMATS)
def test_of_several_formats_the_corrected_one_is_read(tmp_path, corrected_format):
    paths = {format: write_output(tmp_path, format) for format in SUFFIXES}
    edit_file(paths[corrected_format], "first guess", "first word")
    assert read_texts(tmp_path / "out") == ["the first word"]


def test_overwriting_replaces_the_checksums(tmp_path):
    write_output(tmp_path, "srt")
    checked_segments = [replace(segment, is_checked=True) for segment in create_segments(TEXTS)]
    assert read_texts(write_output(tmp_path, "srt", checked_segments, overwrite=True)) == TEXTS


@pytest.mark.parametrize("format", TIMED_FORMATS)
def test_speakers_and_channels_are_read_back(tmp_path, format):
    speakers = ["channel 1", "channel 2", "Ana", "Ben"]
    spans = [(1, 3), (2, 4), (5, 6), (7, 8)]
    segments = [
        Segment(*span, f"text {index}", speaker=speaker, is_checked=True)
        for index, (span, speaker) in enumerate(zip(spans, speakers, strict=True))
    ]
    rows = load_corpus(write_output(tmp_path, format, segments), "eng").splits["train"]
    assert [(row.channel, row.speaker) for row in rows] == [(1, None), (2, None), (None, "Ana"), (None, "Ben")]
    assert [(row.text, row.fault) for row in rows] == [(segment.text, None) for segment in segments]


WORDS = [
    "ერთი",
    "ŋa˥",
    "a&amp;b",
    "<i>",
    '"no"',
    "-",
    "=1",
    "Ana:",
    "[music]:",
    "{x}",
    "\\ng",
    "你好",
    "。",
    "ไป",
    "a" * 30,
]
SENTENCES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)


@pytest.mark.parametrize("format", SUFFIXES)
@settings(max_examples=20)
@given(texts=st.lists(SENTENCES, min_size=1, max_size=4))
def test_no_untouched_text_is_a_transcript(tmp_path_factory, format, texts):
    path = write_output(tmp_path_factory.mktemp("any"), format, create_segments(texts))
    assert read_texts(path.parent) == []


@given(st.lists(st.sampled_from(["a", "bc", "def", "你"]), min_size=2, max_size=20), st.data())
def test_moving_boundaries_is_not_an_edit(words, data):
    def regroup_words():
        cuts = sorted(data.draw(st.sets(st.integers(1, len(words) - 1))))
        return [" ".join(words[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]

    checksums = list(map(compute_checksum, regroup_words()))
    texts = regroup_words()
    assert all(find_unchecked(texts, [()] * len(texts), checksums))


def test_confirming_one_part_of_a_split_segment_leaves_the_other_unchecked():
    """ELAN copies the status to both parts."""
    checksum = compute_checksum("one two")
    assert find_unchecked(["one", "two"], [["ok"], [f"unchecked {checksum}"]], [checksum]) == [False, True]
