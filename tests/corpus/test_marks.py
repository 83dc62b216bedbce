from pathlib import Path

import pytest
from annotation_helpers import create_spans, format_textgrid, read_faults, read_texts, write_annotations
from corpus_helpers import read_utterances
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.corpus.marks import remove_marks
from buzzasr.corpus.types import Utterance
from buzzasr.text.normalization import normalize_whitespace


def clean_texts(texts, **options):
    utterances = [
        Utterance(Path("a.wav"), normalize_whitespace(text), "kat", "corpus", "line", is_marked=True) for text in texts
    ]
    return remove_marks({"train": utterances}, options)["train"]


def write_tier(directory, texts, gap=0):
    return write_annotations(directory / "a.TextGrid", format_textgrid({"tx": create_spans(texts, gap)}))


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_marks"),
    [
        ("the <river was> high", "the river was high", ["< >"]),
        ("<<we crossed at dawn>>", "we crossed at dawn", ["<< >>"]),
        ("tʰi˩ <ə…> mi˥", "tʰi˩ ə… mi˥", ["< >"]),
        ("ni<ta>kwenda", "nitakwenda", ["< >"]),
        ("the <music was loud> then", "the music was loud then", ["< >"]),
        ("a <b <c> [laughs] d> e", "a b c d e", ["< >", "[laughs]", "< >"]),
        ("<we crossed", "we crossed", ["<"]),
        ("at dawn>.", "at dawn.", [">"]),
        ("say <foreign>bonjour</foreign> now", "say bonjour now", ["<foreign>", "</foreign>"]),
        ("one <noise> two <SPOKEN_NOISE> three <risas>", "one two three", ["<noise>", "<SPOKEN_NOISE>", "<risas>"]),
        ("<s> one <p:> two <clears throat> </s>", "one two", ["<s>", "<p:>", "<clears throat>", "</s>"]),
        ("one [a cart goes by] two {breath} ((door))", "one two", ["[a cart goes by]", "{breath}", "((door))"]),
        ("one (LAUGHS) two (.) three (0.5) *sighs*", "one two three", ["(LAUGHS)", "(.)", "(0.5)", "*sighs*"]),
        ("[Ana]: one [laughs].", "one.", ["[Ana]", "[laughs]"]),
        ("one, [cough], two", "one, two", ["[cough]"]),
        ("one[laughs]two wa[l]k", "one two wak", ["[laughs]", "[l]"]),
        ("你好[笑]再见（掌声）", "你好再见", ["[笑]", "（掌声）"]),
        ("♪ one two ♪", "one two", ["♪", "♪"]),
        ("<hes> one @@@ two <PERIOD>", "one two", ["<hes>", "<PERIOD>", "@@@"]),
        ("!SIL one %ignore%", "one", ["!SIL", "%ignore%"]),
    ],
)
def test_words_are_kept_and_markup_is_dropped_and_recorded(text, expected_text, expected_marks):
    [utterance] = clean_texts([text])
    assert (utterance.text, list(utterance.dropped_marks), utterance.fault) == (expected_text, expected_marks, None)


@pytest.mark.parametrize(
    "text", ["the river (it was high) fell", "Santos (SP)", "5% or 10%", "a < b", "bunu sil", "sil", "- Ano: ale..."]
)
def test_ordinary_text_is_unchanged(text):
    [utterance] = clean_texts([text])
    assert (utterance.text, utterance.dropped_marks, utterance.fault) == (text, (), None)


@pytest.mark.parametrize(
    "mark", ["xxx", "???", "<unk>", "[inaudible 00:01:02]", "(unintelligible)", "(( ))", "<foreign>", "***", "[ __ ]"]
)
def test_untranscribed_words_exclude_the_utterance(mark):
    assert clean_texts([f"one {mark} two"])[0].fault[0] == "unclear speech"


def test_a_word_in_angle_brackets_that_recurs_only_there_is_ambiguous():
    assert clean_texts(["one <tawa>", "two <tawa>", "three <tawa>"])[0].fault[0] == "ambiguous mark"


@pytest.mark.parametrize("evidence", ["tawa four", "<four five> six", "<four> <five> <six> seven"])
def test_other_transcripts_show_that_angle_brackets_hold_speech(evidence):
    assert clean_texts(["one <tawa>", "two <tawa>", "three <tawa>", evidence])[0].text == "one tawa"


def test_a_word_of_a_third_script_in_angle_brackets_is_speech():
    assert clean_texts(["mi˥ <电视>", "no˧ le˧"])[0].text == "mi˥ 电视"


def test_a_usual_label_in_double_angle_brackets_is_ambiguous_where_they_hold_words():
    assert clean_texts(["one <<música>>", "two <<la escuela>>"])[0].fault[0] == "ambiguous mark"


def test_a_recurrent_mark_in_another_script_is_a_label():
    assert clean_texts(["ერთი <rooster>", "ორი <rooster>", "სამი <rooster>"])[0].text == "ერთი"


def test_a_usual_label_is_ambiguous_where_it_is_a_word_and_angle_brackets_hold_words():
    assert clean_texts(["onu <sil>", "bunu sil", "<bunu> al"])[0].fault[0] == "ambiguous mark"


@pytest.mark.parametrize("text", ["we ((crossed at)) dawn", "[we crossed]"])
def test_ordinary_words_that_could_be_a_comment_are_ambiguous(text):
    assert clean_texts([text, "we crossed at noon"])[0].fault[0] == "ambiguous mark"


def test_ordinary_words_in_square_brackets_are_dropped_with_a_warning(get_log_text):
    assert clean_texts(["we [crossed] at dawn", "we crossed"])[0].text == "we at dawn"
    assert "[crossed] (1). If they were spoken, give --spoken-mark" in get_log_text()


def test_phonetic_transcripts_in_square_brackets_are_speech():
    assert [utterance.text for utterance in clean_texts(["[wʌn]", "[tuː]", "[θɹiː]"])] == ["wʌn", "tuː", "θɹiː"]


def test_pause_codes_are_dropped_where_most_transcripts_start_and_end_with_one():
    assert clean_texts(["sil one sp two sil", "sil three sil"])[0].text == "one two"


@pytest.mark.parametrize(
    ("options", "text", "expected_text"),
    [
        ({"spoken_mark": "[*]"}, "one [two] [laughs]", "one two"),
        ({"spoken_mark": ["<music>"]}, "the <music>", "the music"),
        ({"spoken_mark": "xxx"}, "one xxx", "one xxx"),
        ({"drop_mark": "<*>", "spoken_mark": "<two>"}, "<one> <two>", "two"),
        ({"drop_mark": ["(*)", "eh"]}, "one (nauraa) eh two", "one two"),
        ({"keep_marks": True}, "one [laughs] xxx", "one [laughs] xxx"),
    ],
)
def test_options_override_the_rules(options, text, expected_text):
    [utterance] = clean_texts([text], **options)
    assert (utterance.text, utterance.fault) == (expected_text, None)


@pytest.mark.parametrize("label", ["sil", "SP", "%ignore%", "<p:>", "<p>", "#", "_", "silent", "[cough]"])
def test_an_interval_with_a_pause_label_has_no_speech(tmp_path, label):
    utterance = read_utterances(write_tier(tmp_path, ["one two", label, "three"]))[1]
    assert (utterance.fault[0], utterance.dropped_marks) == ("no speech", (label,))


def test_a_pause_label_that_is_a_word_of_the_corpus_is_kept(tmp_path):
    assert read_texts(write_tier(tmp_path, ["bunu sil", "sil"])) == ["bunu sil", "sil"]


def test_a_frequent_pause_label_is_dropped_although_it_is_also_a_word(tmp_path):
    assert read_texts(write_tier(tmp_path, ["sil", "bunu sil", "sil", "onu al", "sil"])) == ["bunu sil", "onu al"]


def test_a_pause_label_between_two_pauses_is_ambiguous(tmp_path):
    assert read_faults(write_tier(tmp_path, ["al", "sil", "gel"], gap=1)) == [None, "ambiguous mark", None]


@pytest.mark.parametrize(("label", "expected_fault"), [("pausa", "no speech"), ("jeda", "ambiguous mark")])
def test_an_unlisted_label_that_alternates_with_speech_is_not_text(tmp_path, label, expected_fault):
    path = write_tier(tmp_path, [label, "a b", label, "c d", label, "e f"])
    assert read_faults(path) == [expected_fault, None] * 3


def test_a_rare_pause_word_in_a_word_tier_is_a_word(tmp_path):
    words = [*"abcdefghijklmnopqrstuvw", "silence"]
    assert read_texts(write_tier(tmp_path, words)) == words


WORDS = st.sampled_from(["mi˥", "ŋaa", "ერთი", "ሰላም", "река", "كتاب", "ka'a", "sil", "sp"])
PHRASES = st.lists(WORDS, min_size=2, max_size=3).map(" ".join)
LABELS = st.sampled_from(["[laughs]", "<noise>", "(LAUGHS)", "{cough}", "%ignore%", "(.)", "[Musik]"])
BRACKETS = st.sampled_from(["{}", "<{}>", "<<{}>>", "< {} >"])


@given(st.lists(st.tuples(BRACKETS, WORDS.filter(lambda word: len(word) > 3), PHRASES, LABELS), min_size=1, max_size=4))
def test_every_word_stays_in_order_and_every_label_is_recorded(parts):
    text = " ".join(f"{brackets.format(f'{word} {phrase}')} {label}" for brackets, word, phrase, label in parts)
    [utterance] = clean_texts([text])
    assert utterance.text == " ".join(f"{word} {phrase}" for _, word, phrase, _ in parts)
    assert sorted(mark for mark in utterance.dropped_marks if " " not in mark) == sorted(part[3] for part in parts)


@given(st.lists(st.text("ab <>[](){}%*!.,:/♪", max_size=25), min_size=1, max_size=4))
def test_no_letter_is_removed_without_a_record(texts):
    for text, utterance in zip(texts, clean_texts(texts), strict=True):
        if not utterance.fault:
            recorded_text = utterance.text + "".join(utterance.dropped_marks)
            assert sorted(filter(str.isalpha, recorded_text)) == sorted(filter(str.isalpha, text))
