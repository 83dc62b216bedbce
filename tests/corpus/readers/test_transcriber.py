import pytest
from annotation_helpers import read_faults, write_file
from corpus_helpers import read_utterances

from buzzasr import BuzzError


def write_turn(directory, content, speakers="spk1"):
    write_file(directory / "tape.01.wav")
    document = (
        '<?xml version="1.0" encoding="ISO-8859-1"?>\n<!DOCTYPE Trans SYSTEM "trans-14.dtd">\n'
        '<Trans audio_filename="tape.01"><Speakers><Speaker id="spk1" name="Zoé"/><Speaker id="spk2" name="Ben"/>'
        '</Speakers><Episode><Section type="report" startTime="0" endTime="9">'
        f'<Turn speaker="{speakers}" startTime="1" endTime="9">\n<Sync time="1"/>\n{content}\n</Turn>'
        "</Section></Episode></Trans>"
    )
    return write_file(directory / "a.trs", document, "latin-1")


def test_each_segment_runs_to_the_next_sync_or_the_end_of_its_turn(tmp_path):
    path = write_turn(tmp_path, 'un été\n<Sync time="3.5"/>\n\n<Sync time="4"/>\ndeux')
    rows = [
        (utterance.audio.name, utterance.offset, utterance.duration, utterance.speaker, utterance.text)
        for utterance in read_utterances(path)
    ]
    assert rows == [("tape.01.wav", 1, 2.5, "Zoé", "un été"), ("tape.01.wav", 4, 5, "Zoé", "deux")]


def test_events_and_comments_are_dropped_and_the_words_around_them_kept(tmp_path):
    content = (
        'un <Event desc="rire" type="noise"/> deux <Background time="2" type="music"/> <Comment desc="à revoir"/>'
        '<Event desc="en" type="language" extent="begin"/> three <Event desc="en" type="language" extent="end"/>'
    )
    [utterance] = read_utterances(write_turn(tmp_path, content))
    assert (utterance.text, utterance.dropped_marks) == ("un deux three", ("[rire]", "[à revoir]", "[en]", "[en]"))


@pytest.mark.parametrize(
    ("content", "expected_fault"),
    [
        ('un <Event desc="pi" type="pronounce"/>', "unclear speech"),
        ('un <Event desc="en" type="language" extent="instantaneous"/>', "unclear speech"),
        ('<Event desc="b"/>', "no speech"),
    ],
)
def test_an_unusable_segment_has_its_cause(tmp_path, content, expected_fault):
    assert read_faults(write_turn(tmp_path, content)) == [expected_fault]


def test_speakers_who_talk_at_once_are_excluded(tmp_path):
    content = '<Who nb="1"/>un<Who nb="2"/>deux<Sync time="5"/><Who nb="1"/><Who nb="2"/>trois'
    utterances = read_utterances(write_turn(tmp_path, content, "spk1 spk2"))
    rows = [(utterance.speaker, utterance.fault and utterance.fault[0]) for utterance in utterances]
    assert rows == [("Zoé", "overlapping speech"), ("Ben", "overlapping speech"), ("Ben", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<Sync time="x"/>', "turn 1: \"time\" is 'x'"),
        ('<Who nb="2"/>', "not one of its 1 speakers"),
        ("<", "not valid XML"),
    ],
)
def test_a_malformed_file_raises_an_error_with_its_cause(tmp_path, content, message):
    with pytest.raises(BuzzError, match=message):
        read_utterances(write_turn(tmp_path, content))
