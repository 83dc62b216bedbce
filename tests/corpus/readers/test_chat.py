import pytest
from annotation_helpers import read_faults, read_spans, read_texts, write_file
from corpus_helpers import read_utterances

from buzzasr import BuzzError

HEADER = "@UTF8\n@Begin\n@Languages:\teng\n@Participants:\tCHI Target_Child,\n\tMOT Mother\n@Media:\tsession 1, audio\n"


def write_transcript(directory, body):
    """In `body`, | stands for the delimiter of a time bullet."""
    write_file(directory / "media" / "session 1.mp3")
    return write_file(directory / "a.cha", HEADER + body.replace("|", "\x15") + "\n@End\n")


def test_utterances_have_their_times_speakers_and_recording(tmp_path):
    body = "*CHI:\tone\n\ttwo . |500_3000|\n%mor:\tnum\n\tnum .\n*MOT:\tthree |4000_5000| four ? |5000_7000|"
    rows = [
        (utterance.audio.name, utterance.offset, utterance.duration, utterance.speaker, utterance.text)
        for utterance in read_utterances(write_transcript(tmp_path, body))
    ]
    assert rows == [("session 1.mp3", 0.5, 2.5, "CHI", "one two"), ("session 1.mp3", 4, 3, "MOT", "three four")]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("<I want> [/] I want it [=! cries] . [+ imit]", "I want I want it"),
        ("he goed [: went] [* m] home [?] !", "he goed home"),
        ("&-um &+fr frog &=laughs &~gaga &uh .", "um fr frog gaga uh"),
        ("(be)cause he 0is runnin(g) (.) fast (1.5) +...", "cause he runnin fast"),
        ("+< [- spa] un Keks@s:deu$n , b@l gumma@c +//?", "un Keks, b gumma"),
        ("ice+cream for Santa_Claus .", "ice cream for Santa Claus"),
        ("no [x 3] <go on> [x 2] .", "no no no go on go on"),
        ("⌈ ba:na^na ⌉ °↑soft° ↫b-b↫boy &{l=singing la &}l=singing ⇗", "banana soft b-b boy la"),
        ("we &*MOT:mhm went .", "we mhm went"),
        ("<sil> [>] <music> [<] .", "sil music"),
    ],
)
def test_chat_codes_are_removed_from_the_text(tmp_path, line, expected_text):
    assert read_texts(write_transcript(tmp_path, f"*CHI:\t{line} |0_1000|")) == [expected_text]


def test_removed_codes_are_recorded(tmp_path):
    [utterance] = read_utterances(write_transcript(tmp_path, "*CHI:\tone [/] one &=laughs . |0_1000|"))
    assert utterance.dropped_marks == ("[/]", "&=laughs", ".")


@pytest.mark.parametrize(
    ("line", "expected_fault"),
    [
        ("one xxx . |0_1000|", "unclear speech"),
        ("yyy [=! one] . |0_1000|", "unclear speech"),
        ("www . |0_1000|", "unclear speech"),
        ("0 [=! cries] . |0_1000|", "no speech"),
        ("&=laughs .", "no speech"),
        ("one .", "no times"),
        ("one |0_1000| two .", "no times"),
    ],
)
def test_an_unusable_utterance_has_its_cause(tmp_path, line, expected_fault):
    assert read_faults(write_transcript(tmp_path, f"*CHI:\t{line}")) == [expected_fault]


def test_tier_selects_speakers(tmp_path):
    assert read_texts(write_transcript(tmp_path, "*CHI:\tone . |0_900|\n*MOT:\ttwo . |900_2000|"), tier="mot") == [
        "two"
    ]


def test_old_bullets_are_read(tmp_path):
    assert read_spans(write_transcript(tmp_path, '*CHI:\tone . |%snd:"session 1"_500_900|')) == [(0.5, 0.9, "one")]


@pytest.mark.parametrize(
    ("body", "message"),
    [("CHI: one .", "line 7: 'CHI: one .' is not CHAT"), ("@Media:\tother, audio", "several recordings")],
)
def test_a_malformed_file_raises_an_error_with_its_cause(tmp_path, body, message):
    with pytest.raises(BuzzError, match=message):
        read_utterances(write_transcript(tmp_path, body))
