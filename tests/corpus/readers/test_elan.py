from xml.etree import ElementTree

import pympi
import pytest
from annotation_helpers import read_faults, read_spans, read_texts, write_file
from corpus_helpers import read_utterances
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.transcripts.elan import ElanDocument


def write_document(path, links=(), tiers=None):
    """`links` are the attributes of media descriptors. `tiers` maps each name to its participant and annotations."""
    document = pympi.Eaf()
    for link in links:
        document.media_descriptors.append({"MIME_TYPE": "audio/x-wav"} | link)
    for name, (participant, annotations) in (tiers or {"tx": (None, [(1000, 2000, "one")])}).items():
        document.add_tier(name, part=participant)
        for annotation in annotations:
            document.add_annotation(name, *annotation)
    document.to_file(write_file(path))
    return path


def write_raw_document(directory, slots, tiers):
    """`tiers` maps each name to the attributes of its annotations, whose IDs are also their texts."""
    root = ElementTree.fromstring("<ANNOTATION_DOCUMENT><HEADER/><TIME_ORDER/></ANNOTATION_DOCUMENT>")
    for slot, time in slots.items():
        ElementTree.SubElement(root[1], "TIME_SLOT", {"TIME_VALUE": time} if time else {}, TIME_SLOT_ID=slot)
    for name, annotations in tiers.items():
        tier = ElementTree.SubElement(root, "TIER", TIER_ID=name)
        for attributes in annotations:
            tag = "REF_ANNOTATION" if "ANNOTATION_REF" in attributes else "ALIGNABLE_ANNOTATION"
            element = ElementTree.SubElement(ElementTree.SubElement(tier, "ANNOTATION"), tag, attributes)
            ElementTree.SubElement(element, "ANNOTATION_VALUE").text = attributes["ANNOTATION_ID"]
    write_file(directory / "a.wav")
    return write_file(directory / "a.eaf", ElementTree.tostring(root, "unicode"))


def create_aligned(name, start_slot, end_slot):
    return {"ANNOTATION_ID": name, "TIME_SLOT_REF1": start_slot, "TIME_SLOT_REF2": end_slot}


def create_children(parent, names):
    return [
        {"ANNOTATION_ID": name, "ANNOTATION_REF": parent} | ({"PREVIOUS_ANNOTATION": previous} if previous else {})
        for previous, name in zip([None, *names], names, strict=False)
    ]


@pytest.fixture
def conversation(tmp_path):
    write_file(tmp_path / "talk.wav")
    document = pympi.Eaf()
    document.add_linguistic_type("child", "Symbolic_Association", timealignable=False)
    tiers = {
        "A": [(0, 1100, "one [laughs]"), (3000, 5000, "three"), (7000, 8500, "[cough]")],
        "B": [(1000, 2000, "two"), (4000, 6000, "four"), (8000, 9000, "a xxx")],
    }
    for speaker, annotations in tiers.items():
        document.add_tier(f"ref@{speaker}", part=speaker)
        document.add_tier(f"tx@{speaker}", "child", f"ref@{speaker}")
        for start, end, text in annotations:
            document.add_annotation(f"ref@{speaker}", start, end, f"id{start}")
            document.add_ref_annotation(f"tx@{speaker}", f"ref@{speaker}", start + 1, text)
    document.to_file(tmp_path / "talk.eaf")
    return tmp_path


def test_several_tiers_raise_an_error_that_lists_them(conversation):
    with pytest.raises(BuzzError, match=r"(?s)several tiers.*ref@A: 3 annotations.*tx@B"):
        read_utterances(conversation)


def test_a_pattern_that_matches_no_tier_is_refused(conversation):
    with pytest.raises(BuzzError, match="no tier like 'ft'"):
        read_utterances(conversation, tier=["tx@*", "ft"])


def test_a_dependent_tier_has_the_times_and_participant_of_its_parent(conversation):
    utterances = read_utterances(conversation, tier="TX@*")[:2]
    rows = [(utterance.text, utterance.speaker, utterance.offset, utterance.duration) for utterance in utterances]
    assert rows == [("one", "A", 0, 1.1), ("two", "B", 1, 1)]


def test_overlapping_speech_is_excluded(conversation):
    expected = [None, None, "overlapping speech", "overlapping speech", "no speech", "unclear speech"]
    assert read_faults(conversation, tier="tx@*") == expected


def test_keep_marks_leaves_the_text_unchanged(conversation):
    assert read_texts(conversation, tier="tx@A", keep_marks=True) == ["one [laughs]", "three", "[cough]"]


@given(
    words=st.permutations(create_children("sentence", ["w1", "w2", "w3"])),
    morphemes=st.permutations(
        [*create_children("w1", ["a", "b"]), *create_children("w2", ["c"]), *create_children("w3", ["d", "e", "f"])]
    ),
)
def test_subdivisions_follow_previous_annotation_in_any_xml_order(tmp_path_factory, words, morphemes):
    tiers = {"mb": morphemes, "wd": words, "ref": [create_aligned("sentence", "t1", "t2")]}
    path = write_raw_document(tmp_path_factory.getbasetemp() / "order", {"t1": "1000", "t2": "3000"}, tiers)
    assert read_spans(path, tier="mb") == [(1, 3, "a b c d e f")]


def test_words_between_unaligned_slots_are_joined(tmp_path):
    words = [create_aligned("two", "t2", "t3"), create_aligned("one", "t1", "t2"), create_aligned("three", "t3", "t4")]
    path = write_raw_document(tmp_path, {"t1": "1000", "t2": None, "t3": "3000", "t4": "4000"}, {"wd": words})
    assert read_spans(path) == [(1, 3, "one two"), (3, 4, "three")]


def test_an_annotation_without_times_is_excluded(tmp_path):
    path = write_raw_document(tmp_path, {"t1": None, "t2": "3000"}, {"tx": [create_aligned("one", "t1", "t2")]})
    assert read_faults(path) == ["no times"]


@pytest.mark.parametrize(
    ("url", "audio_name"),
    [
        ("file:///D:/fieldwork/ZOOM0007.wav", "eaf/ZOOM0007.wav"),
        ("file:///D:/fieldwork/ZOOM0007.wav", "wav/ZOOM0007.wav"),
        ("file:///D:/fieldwork/ZOOM0007.wav", "eaf/originals/zoom0007.WAV"),
        ("file:///D:/fieldwork/ZOOM0007.wav", "ZOOM0007.flac"),
        ("file:///home/a/my%20caf%C3%A9.wav", "audio/2019/my cafe\u0301.wav"),
        ("file:///home/a/take #2 100%25.wav", "eaf/take #2 100%25.wav"),
        ("file://server/share/ZOOM0007.wav", "wav/ZOOM0007.wav"),
        ("file:////server/share/ZOOM0007.wav", "wav/ZOOM0007.wav"),
        ("file://[server/ZOOM0007.wav", "wav/ZOOM0007.wav"),
        ("C:\\data\\ZOOM0007.wav", "wav/ZOOM0007.wav"),
        ("file:///D:/fieldwork/ZOOM0007.wav", "eaf/story.wav"),
    ],
)
def test_transcribe_and_the_corpus_reader_resolve_a_stale_link_alike(tmp_path, url, audio_name):
    audio = write_file(tmp_path / audio_name)
    path = write_document(tmp_path / "eaf" / "story.eaf", [{"MEDIA_URL": url}])
    assert ElanDocument.read(path).find_media() == (audio, 0)
    assert [read_utterances(corpus)[0].audio for corpus in (tmp_path, path)] == [audio, audio]


def test_the_linked_file_is_preferred_to_one_named_like_the_document(tmp_path):
    write_file(tmp_path / "eaf" / "story.wav")
    audio = write_file(tmp_path / "wav" / "ZOOM0007.wav")
    write_document(tmp_path / "eaf" / "story.eaf", [{"MEDIA_URL": "file:///D:/ZOOM0007.wav"}])
    assert read_utterances(tmp_path)[0].audio == audio


def test_a_missing_recording_is_named_as_it_was_linked(tmp_path):
    write_document(tmp_path / "story.eaf", [{"MEDIA_URL": "file://server/share/ZOOM0007.wav"}])
    [utterance] = read_utterances(tmp_path)
    assert (utterance.audio.name, utterance.fault[0]) == ("ZOOM0007.wav", "missing audio")
    assert "file://server/share/ZOOM0007.wav" in utterance.fault[1]


def test_the_recording_of_another_document_does_not_replace_a_missing_one(tmp_path):
    write_file(tmp_path / "monday" / "ZOOM0001.wav")
    for day in ("monday", "tuesday"):
        write_document(tmp_path / day / "story.eaf", [{"MEDIA_URL": "file:///E:/ZOOM0001.wav"}])
    assert read_faults(tmp_path) == [None, "missing audio"]


def test_the_directories_of_a_link_choose_between_files_of_one_name(tmp_path):
    write_file(tmp_path / "wav" / "monday" / "ZOOM0001.wav")
    audio = write_file(tmp_path / "wav" / "tuesday" / "ZOOM0001.wav")
    path = write_document(tmp_path / "eaf" / "story.eaf", [{"MEDIA_URL": "file:///E:/tuesday/ZOOM0001.wav"}])
    assert ElanDocument.read(path).find_media() == (audio, 0)


def test_an_ambiguous_recording_raises_an_error_that_lists_the_candidates(tmp_path):
    for day in ("monday", "tuesday"):
        write_file(tmp_path / "wav" / day / "ZOOM0001.wav")
    path = write_document(tmp_path / "eaf" / "story.eaf", [{"MEDIA_URL": "file:///E:/ZOOM0001.wav"}])
    with pytest.raises(BuzzError, match=r"monday.*tuesday.*could both be"):
        ElanDocument.read(path).find_media()


VIDEO_LINK = {"MEDIA_URL": "file:///E:/camera.mp4", "MIME_TYPE": "video/mp4", "TIME_ORIGIN": "5000"}
AUDIO_LINK = {"MEDIA_URL": "file:///E:/microphone.wav", "TIME_ORIGIN": "500"}


@pytest.mark.parametrize(("file_name", "expected_start"), [("microphone.wav", 1.5), ("camera.mp4", 6)])
def test_each_file_has_its_own_time_origin(tmp_path, file_name, expected_start):
    write_file(tmp_path / file_name)
    write_document(tmp_path / "story.eaf", [VIDEO_LINK, AUDIO_LINK])
    assert read_spans(tmp_path) == [(expected_start, expected_start + 1, "one")]


@pytest.mark.parametrize("file_name", ["story.wav", "camera.wav"])
def test_the_time_origin_of_a_missing_video_shifts_no_other_file(tmp_path, file_name):
    write_file(tmp_path / file_name)
    write_document(tmp_path / "story.eaf", [VIDEO_LINK])
    assert "TIME_ORIGIN of 5 s holds only for camera.mp4" in read_utterances(tmp_path)[0].fault[1]


def test_a_video_with_the_stem_of_the_missing_audio_keeps_its_own_time_origin(tmp_path):
    write_file(tmp_path / "camera.mp4")
    write_document(tmp_path / "story.eaf", [VIDEO_LINK, {"MEDIA_URL": "file:///E:/camera.wav"}])
    assert read_spans(tmp_path) == [(6, 7, "one")]


def write_dialogue(directory, file_names, speakers):
    """`speakers` maps each tier name to its participant. All speak at once."""
    links = [{"MEDIA_URL": write_file(directory / name).as_uri()} for name in file_names]
    tiers = {name: (participant, [(0, 2000, f"from {name}")]) for name, participant in speakers.items()}
    return write_document(directory / "talk.eaf", links, tiers)


@pytest.mark.parametrize(
    ("file_names", "speakers"),
    [
        (["talk_ana.wav", "talk_ben.wav"], {"tx1": "Ben", "tx2": "Ana"}),
        (["speakerA.wav", "speakerB.wav"], {"tx@B": None, "tx@A": None}),
        (["Ana.wav", "Ben.wav"], {"Ben": None, "Ana": None}),
    ],
)
def test_each_speaker_gets_the_recording_with_their_name(tmp_path, file_names, speakers):
    utterances = read_utterances(write_dialogue(tmp_path, file_names, speakers), tier="*")
    assert [(utterance.audio.name, utterance.fault) for utterance in utterances] == [
        (name, None) for name in file_names[::-1]
    ]


def test_a_speaker_whose_recording_is_missing_gets_no_other(tmp_path):
    path = write_dialogue(tmp_path, ["ana.wav", "ben.wav"], {"tx1": "Ana", "tx2": "Ben"})
    (tmp_path / "ben.wav").rename(tmp_path / "talk.wav")
    assert read_faults(path, tier="*") == [None, "missing audio"]


@pytest.mark.parametrize("speakers", [{"tx1": "Ana", "tx2": "Ben"}, {"tx1": None, "tx2": None}])
def test_recordings_that_cannot_be_assigned_to_speakers_are_refused(tmp_path, speakers):
    path = write_dialogue(tmp_path, ["Tr1.wav", "Tr2.wav"], speakers)
    with pytest.raises(BuzzError, match=r"several recordings \(Tr1.wav, Tr2.wav\)"):
        read_utterances(path, tier="*")


def test_one_speaker_with_two_microphones_gets_the_master_recording(tmp_path):
    path = write_dialogue(tmp_path, ["Tr2.wav", "Tr1.wav"], {"tx": "Ana"})
    assert read_utterances(path)[0].audio.name == "Tr2.wav"
