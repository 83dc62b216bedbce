import pysubs2
import pytest
from annotation_helpers import (
    create_spans,
    format_cues,
    read_faults,
    read_spans,
    read_texts,
    write_annotations,
    write_file,
)
from corpus_helpers import read_utterances
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError


def write_cues(directory, spans, suffix=".srt"):
    return write_annotations(directory / f"a{suffix}", format_cues(spans, "," if suffix == ".srt" else "."))


@pytest.mark.parametrize("name", ["talk.ka.srt", "talk.vtt"])
def test_styled_subtitles_of_another_writer_are_read(tmp_path, name):
    write_file(tmp_path / "talk.wav")
    spans = [(0.5, 1.5, "ერთი ორი"), (2, 3.25, "007")]
    subtitles = pysubs2.SSAFile()
    for start, end, text in spans:
        subtitles.append(pysubs2.SSAEvent(int(1000 * start), int(1000 * end), r"{\i1}" + text.replace(" ", r"\N")))
    subtitles.save(str(tmp_path / name))
    assert read_spans(tmp_path) == spans


def test_webvtt_notes_identifiers_and_voices_are_not_text(tmp_path):
    content = "WEBVTT\n\nNOTE x\n\nid\n00:01.000 --> 00:02.000 align:start\n<v Ana>a &amp; b\n\nNOTE y\nz\n"
    [utterance] = read_utterances(write_annotations(tmp_path / "a.vtt", content))
    assert (utterance.text, utterance.speaker, utterance.offset) == ("a & b", "Ana", 1)


def test_a_line_of_one_space_does_not_end_a_webvtt_cue(tmp_path):
    assert read_texts(write_cues(tmp_path, create_spans([" \none", "two\n \nthree"]), ".vtt")) == ["one", "two three"]


def test_cues_without_a_blank_line_between_them_are_read(tmp_path):
    content = format_cues(create_spans(["one", "2", "three"])).replace("\n\n", "\n")
    assert read_texts(write_annotations(tmp_path / "a.srt", content)) == ["one", "2", "three"]


@pytest.mark.parametrize(("timing", "line_number"), [("00:00:03,000 -> 00:00:04,000", 6), ("stray", 6)])
def test_an_invalid_time_line_raises_an_error_with_its_line_number(tmp_path, timing, line_number):
    path = write_annotations(tmp_path / "a.srt", f"1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n{timing}\nb")
    with pytest.raises(BuzzError, match=f"line {line_number}: a cue has to start with its times"):
        read_utterances(path)


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_marks", "expected_speaker"),
    [
        ("[NARRATOR]: one", "one", ["[NARRATOR]:"], "NARRATOR"),
        ("MAN 2 (on radio):\none", "one", ["MAN 2 (on radio):"], "MAN 2"),
        ("ИВАН: один", "один", ["ИВАН:"], "ИВАН"),
        (">> Ana: one", "one", [">>", "Ana:"], "Ana"),
        ("Speaker 1: one", "one", ["Speaker 1:"], "Speaker 1"),
        ("- ANA: one\n-two", "one two", ["-", "ANA:", "-"], None),
        (">> one (LAUGHS) >> two", "one two", [">>", "(LAUGHS)", ">>"], None),
        ("one (CAR HONKS) two", "one two", ["(CAR HONKS)"], None),
        ("(nauraa) Yksi. (yskii)", "Yksi.", ["(nauraa)", "(yskii)"], None),
        ('<font color="red"><i>one</i></font><br>{\\an8}two', "one two", [], None),
        ("<i think so> <v tom> <u nás>", "i think so v tom u nás", ["< >"] * 3, None),
        ("Text: one (or two) at 10:30", "Text: one (or two) at 10:30", [], None),
        ("-5 degrees", "-5 degrees", [], None),
    ],
)
def test_only_the_spoken_words_of_a_cue_are_kept(tmp_path, text, expected_text, expected_marks, expected_speaker):
    utterance = read_utterances(write_cues(tmp_path, create_spans([text, "plain text"])))[0]
    assert (utterance.text, list(utterance.dropped_marks)) == (expected_text, expected_marks)
    assert utterance.speaker == expected_speaker


@pytest.mark.parametrize(("first", "second"), [("Ana Silva: ", "Ben: "), ("张三：", "李四："), ("ანა: ", "ბენი: ")])
def test_names_that_open_most_cues_are_speaker_labels(tmp_path, first, second):
    path = write_cues(tmp_path, create_spans([f"{first}one", f"{second}two", f"{first}three"]))
    assert read_texts(path) == ["one", "two", "three"]


def test_a_colon_of_the_orthography_is_not_a_speaker_label(tmp_path):
    texts = ["Ka: na to:ro", "Ma: ke: su", "Ka: ri:ma"]
    assert read_texts(write_cues(tmp_path, create_spans(texts))) == texts


def test_a_word_that_opens_one_cue_before_a_colon_is_ambiguous_until_an_option_decides(tmp_path):
    path = write_cues(tmp_path, create_spans(["Řekl: ano", "ne"]))
    assert read_faults(path)[0] == "ambiguous mark"
    assert read_texts(path, spoken_mark="Řekl:")[0] == "Řekl: ano"


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
@given(lines=st.lists(st.sampled_from(["no", "one two", "three"]), min_size=1, max_size=6))
def test_youtube_captions_give_each_line_once_even_if_it_was_repeated(tmp_path_factory, suffix, lines):
    spans = create_spans(lines, gap=0.5)
    cues = []
    for previous_line, (start, end, line) in zip([" ", *lines], spans, strict=False):
        cues += [(start, end, f"{previous_line}\n{line}"), (end, end + 0.01, f"{line}\n ")]
    assert read_spans(write_cues(tmp_path_factory.getbasetemp() / "youtube", cues, suffix)) == spans


@pytest.mark.parametrize("row_count", [2, 3, 4])
def test_roll_up_captions_give_each_line_once(tmp_path, row_count):
    lines = ["one", "two", "three", "four", "five"]
    texts = ["\n".join(lines[max(0, stop - row_count) : stop]) for stop in range(1, 6)]
    assert read_spans(write_cues(tmp_path, create_spans(texts))) == create_spans(lines)


@pytest.mark.parametrize(
    "texts", [["one", "one two", "one two three"], ["<u>one</u> two three", "one <u>two</u> three", "one two three"]]
)
def test_growing_and_karaoke_captions_become_one_utterance(tmp_path, texts):
    [utterance] = read_utterances(write_cues(tmp_path, create_spans(texts)))
    assert (utterance.offset, utterance.duration, utterance.text) == (0, 6, "one two three")
    assert len(utterance.dropped_marks) == 2


def test_spoken_repetitions_are_kept(tmp_path):
    texts = ["no", "no", "no\nnever", "one\ntwo", "three\nfour"]
    assert read_texts(write_cues(tmp_path, create_spans(texts))) == [text.replace("\n", " ") for text in texts]


def test_captions_that_stay_on_the_screen_end_where_the_next_starts(tmp_path):
    path = write_cues(tmp_path, [(0, 4, "one"), (2, 6, "two"), (4, 7, "three")])
    assert read_spans(path) == [(0, 2, "one"), (2, 4, "two"), (4, 7, "three")]
