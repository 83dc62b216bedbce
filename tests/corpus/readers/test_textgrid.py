import pytest
from annotation_helpers import create_spans, format_textgrid, read_faults, read_spans, read_texts, write_annotations
from corpus_helpers import read_utterances
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid

from buzzasr import BuzzError
from buzzasr.corpus.readers.textgrid import read_textgrid

SPANS = [(0.5, 1.5, "ერთი ორი"), (2, 3.25, "007")]


def write_grid(directory, spans):
    return write_annotations(directory / "a.TextGrid", format_textgrid({"tx": spans}))


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-16-le"])
def test_both_text_forms_are_read_in_each_encoding(tmp_path, form, encoding):
    path = tmp_path / "a.TextGrid"
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.PointTier("tones", [(1, "H")], 0, 4))
    grid.addTier(textgrid.IntervalTier("words", SPANS, 0, 4))
    grid.save(str(path), form, includeBlankSpaces=True)
    write_annotations(path, "\ufeff" + path.read_text("utf-8").replace("\n", "\r\n"), encoding)
    assert read_spans(path) == SPANS


def test_the_chronological_form_is_read(tmp_path):
    content = (
        '"Praat chronological TextGrid text file"\n0 4   ! Time domain.\n2   ! Number of tiers.\n'
        '"TextTier" "bell" 0 4\n"IntervalTier" "tx" 0 4\n\n'
        '! tx:\n2 0 1.5\n    "one"\n1 1\n    "ding"\n2 1.5 4\n    "two"'
    )
    assert read_spans(write_annotations(tmp_path / "a.TextGrid", content)) == [(0, 1.5, "one"), (1.5, 4, "two")]


@pytest.mark.parametrize(
    ("label", "expected_text"),
    [
        ('sch\\o"ne', "schöne"),
        ("ba\\nga m\\efl\\ct", "baŋa mɛlɔ"),
        ("t\\^ha\\~^\\:f", "tʰãː"),
        ("50\\%  more", "50% more"),
        ("a\\bsng \\qq", "a\\ng \\qq"),
    ],
)
def test_trigraphs_become_their_symbols(tmp_path, label, expected_text):
    assert read_texts(write_grid(tmp_path, [(0, 1, label)])) == [expected_text]


def test_times_with_an_exponent_are_read(tmp_path):
    assert read_spans(write_grid(tmp_path, [("5e-05", "1.5E+1", "one")])) == [(0.00005, 15, "one")]


def test_an_interval_that_starts_just_before_the_recording_starts_with_it(tmp_path):
    assert read_spans(write_grid(tmp_path, [(-0.25, 2, "one")])) == [(0, 2, "one")]


def test_speech_before_the_recording_is_excluded(tmp_path):
    faults = read_faults(write_grid(tmp_path, [(-5, -2, "one"), (-2, 1, "two"), (1, 2, "three")]))
    assert faults == ["outside the recording", "outside the recording", None]


def test_a_speaker_tier_names_the_speakers_and_is_not_a_transcript(tmp_path):
    tiers = {"Speaker": create_spans(["Ana", "Ben"]), "tx": create_spans(["one", "two"])}
    utterances = read_utterances(write_annotations(tmp_path / "a.TextGrid", format_textgrid(tiers)))
    assert [(utterance.speaker, utterance.text) for utterance in utterances] == [("Ana", "one"), ("Ben", "two")]


def test_a_duplicate_tier_name_gets_a_suffix(tmp_path):
    content = format_textgrid({"tx": [(0, 1, "one")], "other": [(1, 2, "two")]}).replace("other", "tx")
    assert read_texts(write_annotations(tmp_path / "a.TextGrid", content), tier="tx_2") == ["two"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size = 2", "size = 1", "line 18: more intervals"),
        ("size = 2", "size = 3", "the file ends where a time is expected"),
        ("xmax = 1.5", "xmax = 1,5", "line 17: an end time is '1,5'"),
        ('"007"', '"a "b" c"', "line 22: a double quote inside a text must be doubled"),
        ('"TextGrid"', '"Pitch"', "not a TextGrid"),
        ('File type = "ooTextFile"', "ooBinaryFile", "binary TextGrid"),
    ],
)
def test_a_malformed_file_raises_an_error_with_its_cause(tmp_path, old, new, message):
    path = write_annotations(tmp_path / "a.TextGrid", format_textgrid({"tx": SPANS}).replace(old, new))
    with pytest.raises(BuzzError, match=message):
        read_utterances(path)


def test_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    path = write_annotations(tmp_path / "a.TextGrid", format_textgrid({"tx": [(0, 1, "été")]}), "latin-1")
    with pytest.raises(BuzzError, match="line 18: not UTF-8 or UTF-16"):
        read_utterances(path)


TIMES = st.floats(-1e6, 1e6)
LABELS = st.lists(st.sampled_from(['"', "!", "\n", " ", "item [2]:", "xmin = 3", "<exists>", "ŋ", "5"])).map("".join)


@given(spans=st.lists(st.tuples(TIMES, TIMES, LABELS), max_size=4), name=LABELS, is_short=st.booleans())
def test_any_time_and_label_is_read_exactly(tmp_path_factory, spans, name, is_short):
    path = write_annotations(
        tmp_path_factory.getbasetemp() / "grid" / "a.TextGrid", format_textgrid({name: spans}, is_short)
    )
    assert [(interval.start, interval.end, interval.text) for interval in read_textgrid(path).tiers[name]] == spans
