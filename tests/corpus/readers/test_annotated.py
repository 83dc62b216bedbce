"""Behaviour that all annotation formats share."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from annotation_helpers import create_spans, format_cues, format_textgrid, read_spans, write_annotations, write_file
from corpus_helpers import read_utterances
from helpers import create_tone, write_wav
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.corpus.validation import load_samples
from buzzasr.transcripts.index import IndexEntry, append_entry
from buzzasr.transcripts.types import Segment, Transcription, Word
from buzzasr.transcripts.writers import render_transcription

SPANS = [(1, 2, "ab"), (3, 4, "cd")]
FILES = {
    "a.srt": format_cues(SPANS),
    "a.vtt": format_cues(SPANS, "."),
    "a.TextGrid": format_textgrid({"tx": SPANS}, is_short=True),
    "a.txt": "1.0\t2.0\tab\n3.0\t4.0\tcd\n",
    "a.cha": "@Begin\n*A:\tab . \x151000_2000\x15\n*A:\tcd . \x153000_4000\x15\n@End",
    "a.trs": '<Trans><Turn startTime="1" endTime="4">ab<Sync time="2"/><Sync time="3"/>cd</Turn></Trans>',
    "a.eaf": "<ANNOTATION_DOCUMENT><HEADER/><TIME_ORDER>"
    + "".join(f'<TIME_SLOT TIME_SLOT_ID="{second}" TIME_VALUE="{second}000"/>' for second in range(1, 5))
    + "</TIME_ORDER><TIER>"
    + "".join(
        f'<ANNOTATION><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="{start}" TIME_SLOT_REF2="{end}">'
        f"<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>"
        for start, end, text in SPANS
    )
    + "</TIER></ANNOTATION_DOCUMENT>",
}


def test_files_of_every_format_combine(tmp_path):
    for index, (name, content) in enumerate(FILES.items()):
        write_annotations(tmp_path / f"{index}{name}", content)
    assert read_spans(tmp_path) == SPANS * len(FILES)


def test_one_transcript_in_several_formats_is_read_once(tmp_path):
    for name, content in FILES.items():
        write_annotations(tmp_path / name, content)
    assert read_spans(tmp_path) == SPANS


def test_two_transcripts_of_one_recording_are_refused(tmp_path):
    write_file(tmp_path / "a.wav")
    write_file(tmp_path / "a.ka.srt", format_cues(SPANS))
    write_file(tmp_path / "a.srt", format_cues([(1, 2, "a translation")]))
    with pytest.raises(BuzzError, match="both annotate"):
        read_utterances(tmp_path)


def test_of_subtitles_in_several_languages_those_in_the_spoken_one_are_read(tmp_path):
    write_file(tmp_path / "a.wav")
    write_file(tmp_path / "a.ka.srt", format_cues(SPANS))
    write_file(tmp_path / "a.en-GB.srt", format_cues([(1, 2, "a translation")]))
    assert read_spans(tmp_path) == SPANS


def test_subtitles_that_are_named_for_another_language_get_a_warning(tmp_path, get_log_text):
    write_file(tmp_path / "a.wav")
    write_file(tmp_path / "a.en.srt", format_cues(SPANS))
    assert read_spans(tmp_path) == SPANS
    assert "named for another language" in get_log_text()


def test_labels_without_a_recording_beside_annotation_files_are_not_rows(tmp_path, get_log_text):
    write_annotations(tmp_path / "a.srt", format_cues(SPANS))
    write_file(tmp_path / "notes.txt", "0.5\t2.0\tcheck this")
    assert len(read_utterances(tmp_path)) == len(SPANS)
    assert "notes.txt" in get_log_text()


def test_a_full_name_is_a_label_although_other_labels_look_like_colons_in_words(tmp_path):
    lines = ["Ana Paz: one", "ana@work: two", "Ana Paz: three", "my phone: four", "Luis Gil: five"]
    write_annotations(tmp_path / "a.vtt", format_cues(create_spans(lines, gap=1), "."))
    assert read_utterances(tmp_path)[0].text == "one"


def test_the_display_names_of_a_meeting_are_speakers(tmp_path):
    names = ["Ana de la Paz", "speaker one (she/her)", "laptop 2"] * 2
    spans = [(index, index + 1, f"{name}: word") for index, name in enumerate(names)]
    write_annotations(tmp_path / "a.vtt", format_cues(spans, "."))
    assert [(row.speaker, row.text) for row in read_utterances(tmp_path)] == [(name, "word") for name in names]


def test_the_directory_names_the_split_and_its_recording(tmp_path):
    for split in ("train", "test"):
        write_file(tmp_path / "audio" / split / "a.wav")
        write_file(tmp_path / "text" / split / "a.srt", FILES["a.srt"])
    assert read_utterances(tmp_path, "test")[0].audio == tmp_path / "audio" / "test" / "a.wav"


def test_a_missing_recording_is_reported_by_its_stem(tmp_path):
    write_file(tmp_path / "story.srt", FILES["a.srt"])
    assert "No audio or video file named story was found" in read_utterances(tmp_path)[0].fault[1]


def test_the_segments_tier_is_chosen_over_its_words(tmp_path):
    content = format_textgrid({"segments": [(0, 2, "ab cd")], "words": [(0, 1, "ab"), (1, 2, "cd")]})
    assert read_spans(write_annotations(tmp_path / "a.TextGrid", content)) == [(0, 2, "ab cd")]


def test_channel_selects_the_audio(tmp_path):
    write_wav(tmp_path / "a.wav", np.stack([create_tone(4), np.zeros(64_000)], axis=1))
    path = write_file(tmp_path / "a.srt", FILES["a.srt"])
    assert [load_samples(read_utterances(path, channel=channel)[0]).any() for channel in (1, 2)] == [True, False]


EDITS = st.tuples(st.integers(0, 600), st.integers(0, 3), st.text('019-e.:,"{}[]<>\t\n \x15', max_size=3))


@pytest.mark.parametrize("name", FILES)
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file_gives_valid_utterances_or_a_message(tmp_path_factory, name, edits):
    content = FILES[name]
    for position, removed_count, added_text in edits:
        index = position % len(content)
        content = content[:index] + added_text + content[index + removed_count :]
    path = write_annotations(tmp_path_factory.getbasetemp() / f"damaged-{name}" / name, content)
    with suppress(BuzzError):
        for utterance in read_utterances(path.parent):
            assert utterance.fault or utterance.offset is None or (utterance.offset >= 0 and utterance.duration > 0)


WORDS = st.sampled_from(["ერთი", "ŋa˥", "a&amp;b", "x<y", '"no"', "co-op", "5%", "你好"])


@pytest.mark.parametrize("name", ["a.srt", "a.vtt", "a.TextGrid", "a.eaf"])
@given(words=st.lists(WORDS, min_size=1, max_size=3))
def test_rendered_transcriptions_round_trip(tmp_path_factory, name, words):
    directory = tmp_path_factory.getbasetemp() / f"rendered-{name}"
    audio = write_file(directory / "a.wav")
    text = " ".join(words)
    segment = Segment.from_words(text, [Word(1 + index, 2 + index, word, 1) for index, word in enumerate(words)])
    content = render_transcription(
        Transcription(str(audio), text, [replace(segment, is_checked=True)]), name[2:].lower(), directory
    )
    assert read_spans(write_file(directory / name, content)) == [(1, 1 + len(words), text)]


@pytest.mark.parametrize(("name", "content"), [*FILES.items(), ("plain.txt", "ab")], ids=[*FILES, "plain.txt"])
def test_the_index_of_transcribe_links_a_recording_elsewhere(tmp_path, name, content):
    audio = write_file(tmp_path / "tapes" / "interview.mp3")
    path = write_file(tmp_path / "out" / name, content)
    append_entry(path.parent, IndexEntry(name, "../tapes/interview.mp3", "../tapes/interview.mp3"))
    assert {(utterance.audio, utterance.fault) for utterance in read_utterances(path.parent)} == {(audio, None)}
