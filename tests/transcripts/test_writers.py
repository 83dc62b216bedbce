import csv
import html
import io
import json
import unicodedata
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import pympi
import pysubs2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid
from rich.cells import cell_len

from buzzasr import BuzzError
from buzzasr.corpus.readers.textgrid import decode_trigraphs
from buzzasr.text.normalization import split_words
from buzzasr.transcripts.elan import ElanDocument
from buzzasr.transcripts.status import format_status
from buzzasr.transcripts.subtitles import build_cues
from buzzasr.transcripts.types import Segment, Transcription, Word
from buzzasr.transcripts.writers import render_named_text, render_transcription

TEXT_WITH_MARKUP = '=1+1 <i>a</i> {\\an8} & "b" --> ሰላም'


def create_segment(text, start=0.0, word_seconds=0.25):
    words = [
        Word(start + word_seconds * index, start + word_seconds * (index + 1), word, 0.9)
        for index, word in enumerate(split_words(text))
    ]
    return Segment.from_words(text, words)


def create_transcription(*segments, file="talk.wav"):
    return Transcription(file, " ".join(segment.text for segment in segments), list(segments), duration=4000)


@given(
    st.lists(st.sampled_from(["a", "word,", "longerword", "end.", "我爱你", "ሰላም"]), min_size=1, max_size=90),
    st.integers(1, 8),
)
def test_cues_are_readable_and_keep_every_word(words, eighths_per_word):
    cues = build_cues([create_segment(" ".join(words), word_seconds=eighths_per_word / 8)])
    assert "".join(line for cue in cues for line in cue.lines).replace(" ", "") == "".join(words)
    assert all(len(cue.lines) <= 2 and 0 < cue.end - cue.start <= 7 for cue in cues)
    assert all(cell_len(line) <= 42 for cue in cues for line in cue.lines)
    assert all(first.end <= second.start for first, second in pairwise(cues))


def test_cues_break_at_a_sentence_boundary():
    sentence = "This is the first sentence, which is fairly short."
    cues = build_cues([create_segment(f"{sentence} And here comes the second one of them to fill it up")])
    assert " ".join(cues[0].lines) == sentence


@pytest.mark.parametrize("prefix_length", range(4))
def test_lines_never_break_inside_a_thai_syllable(prefix_length):
    segment = create_segment("มี" * prefix_length + "เขาไปโรงเรียนแล้ว" * 8, word_seconds=0.05)
    lines = [line for cue in build_cues([segment]) for line in cue.lines]
    assert len(lines) > 2
    assert not any(line.endswith(tuple("เแโใไ")) or line.startswith("า") or " " in line for line in lines)


def render_and_parse_cue(output_format):
    transcription = create_transcription(create_segment(TEXT_WITH_MARKUP, 3661.5))
    [cue] = pysubs2.SSAFile.from_string(render_transcription(transcription, output_format), output_format)
    return cue


def test_subrip_escapes_markup():
    text = render_and_parse_cue("srt").plaintext
    assert unicodedata.normalize("NFKC", text.replace("\u2060", "")) == TEXT_WITH_MARKUP


def test_webvtt_escapes_markup():
    assert html.unescape(render_and_parse_cue("vtt").text) == TEXT_WITH_MARKUP


@pytest.mark.parametrize("output_format", ["srt", "vtt"])
def test_a_cue_has_the_times_of_its_segment(output_format):
    cue = render_and_parse_cue(output_format)
    assert (cue.start, cue.end) == (3_661_500, 3_663_250)


def test_tsv_escapes_formulas():
    transcription = create_transcription(create_segment(TEXT_WITH_MARKUP), file="@a\tb.wav")
    [row] = csv.DictReader(io.StringIO(render_transcription(transcription, "tsv")), delimiter="\t")
    assert row == {
        "file": "'@a\tb.wav",
        "start": "0.000",
        "end": "1.750",
        "confidence": "0.9",
        "text": "'" + TEXT_WITH_MARKUP,
        "speaker": "",
        "status": format_status(transcription.segments[0]),
    }


def test_json_lines_contain_the_words():
    transcription = create_transcription(create_segment(TEXT_WITH_MARKUP))
    word = json.loads(render_transcription(transcription, "jsonl"))["segments"][0]["words"][0]
    assert word == {"start": 0, "end": 0.25, "text": "=1+1", "confidence": 0.9}


SEGMENT_LISTS = [[], [create_segment(TEXT_WITH_MARKUP, 1), create_segment("two words", 9)]]


def write_transcription(path, transcription):
    path.write_text(render_transcription(transcription, path.suffix[1:]), "utf-8")
    return path


def list_expected_tiers(segments):
    return [("segments", segments), ("words", [word for segment in segments for word in segment.words])]


@pytest.mark.parametrize("segments", SEGMENT_LISTS)
def test_praatio_reads_the_segments_and_words(tmp_path, segments):
    path = write_transcription(tmp_path / "a.textgrid", create_transcription(*segments))
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=False)
    assert grid.maxTimestamp == 4000
    for tier, items in list_expected_tiers(segments):
        entries = [(start, end, decode_trigraphs(text)) for start, end, text in grid.getTier(tier).entries]
        assert entries == [(item.start, item.end, item.text) for item in items]


@pytest.mark.parametrize("segments", SEGMENT_LISTS)
def test_pympi_reads_the_segments_and_words(tmp_path, segments):
    document = pympi.Elan.Eaf(write_transcription(tmp_path / "a.eaf", create_transcription(*segments)))
    for tier, items in list_expected_tiers(segments):
        expected = [(1000 * item.start, 1000 * item.end, item.text) for item in items]
        assert document.get_annotation_data_for_tier(tier) == expected


@pytest.fixture
def elan_copy(tmp_path):
    """The root of a document with an unknown element, after a tier was added to it twice."""
    content = render_transcription(create_transcription(create_segment("one")), "eaf")
    path = tmp_path / "a.eaf"
    end_tag = "</ANNOTATION_DOCUMENT>"
    path.write_text(content.replace(end_tag, f'<REF_LINK_SET x="1"/>{end_tag}'), "utf-8-sig")
    for text in ("two", "three"):
        write_transcription(path, create_transcription(create_segment(text), file=str(path)))
    return ElementTree.parse(path).getroot()


def test_an_elan_copy_reuses_no_id(elan_copy):
    attributes = [attribute for element in elan_copy.iter() for attribute in element.items()]
    ids = [value for key, value in attributes if key.endswith("_ID") and key != "TIER_ID"]
    assert len(ids) == len(set(ids))


def test_an_elan_copy_gives_a_used_tier_name_a_suffix(elan_copy):
    names = [tier.get("TIER_ID") for tier in elan_copy.iter("TIER")]
    assert names[::4] == ["segments", "buzzasr", "buzzasr-2"]
    assert names[1::4] == ["words", "words-buzzasr", "words-2"]


def test_an_elan_copy_keeps_unknown_elements_in_schema_order(elan_copy):
    expected = ["TIER"] * 12 + ["LINGUISTIC_TYPE"] * 12 + ["CONSTRAINT"] * 2 + ["REF_LINK_SET"]
    assert [child.tag for child in elan_copy][2:] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<a>\n<b></a>", "line 2"),
        ("<html/>", "not an ELAN document"),
        (render_transcription(create_transcription(), "eaf"), "talk.wav"),
    ],
)
def test_an_invalid_elan_document_raises_an_error_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.eaf").write_text(content, "utf-8")
    with pytest.raises(BuzzError, match=cause):
        ElanDocument.read(tmp_path / "a.eaf").find_media()


def test_a_short_cue_is_not_lengthened_past_the_end_of_its_recording():
    transcription = Transcription("a.wav", "yes", [Segment(0.1, 0.3, "yes")], duration=0.4)
    assert "00:00:00,100 --> 00:00:00,400" in render_transcription(transcription, "srt")


def test_words_and_confidence_are_child_tiers_with_the_participant(tmp_path):
    segment = replace(create_segment("two words", 9), speaker="Ana")
    document = pympi.Elan.Eaf(write_transcription(tmp_path / "a.eaf", create_transcription(segment)))
    stereotypes = {}
    for name in document.get_child_tiers_for("segments"):
        parameters = document.get_parameters_for_tier(name)
        assert parameters["PARTICIPANT"] == "Ana"
        stereotypes[name] = document.get_parameters_for_linguistic_type(parameters["LINGUISTIC_TYPE_REF"])[
            "CONSTRAINTS"
        ]
    assert stereotypes == {
        "words": "Included_In",
        "confidence": "Symbolic_Association",
        "status": "Symbolic_Association",
    }
    assert set(stereotypes.values()) <= document.constraints.keys()
    assert document.get_annotation_data_for_tier("confidence") == [(9000, 9500, "0.9", "two words")]


DIALOGUE = [
    replace(create_segment("good morning to all of you who have come so far today"), speaker="Ana <1>"),
    replace(create_segment("and to you", 2), speaker="Ben"),
]


def test_plain_text_has_a_labelled_line_for_each_turn():
    assert render_named_text(create_transcription(*DIALOGUE, file="a\tb.wav")).splitlines() == [
        f"a\\tb.wav\t[Ana <1>] {DIALOGUE[0].text}",
        "a\\tb.wav\t[Ben] and to you",
    ]


def test_a_speaker_label_does_not_lengthen_a_subrip_line():
    lines = render_transcription(create_transcription(*DIALOGUE), "srt").splitlines()
    assert "[Ben]: and to you" in lines
    assert max(map(cell_len, lines)) <= 42
