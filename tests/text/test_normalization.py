import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.metrics.error_rates import ErrorCounts, count_errors
from buzzasr.text.normalization import (
    TextNormalizer,
    TextStyle,
    compute_sentence_key,
    find_word_offsets,
    join_texts,
    normalize_whitespace,
    split_words,
)
from buzzasr.text.scripts import ScriptShare, find_main_scripts


@pytest.mark.parametrize(
    ("language", "text"), [("hin", "किताब पढ़ो"), ("tha", "น้ำที่นี่"), ("mal", "മലയാളം"), ("yor", "ọ̀rọ̀"), ("kwk", "kʷa")]
)
def test_combining_marks_are_kept(language, text):
    assert TextNormalizer(language)(text + "!") == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("tur", "ILIK İÇ", "ılık iç"),
        ("azj", "İki", "i\u0307ki"),
        ("eng", "It", "it"),
        ("hye", "և", "եւ"),
        ("hye", "Երևան", "ԵՐԵՎԱՆ"),
        ("hye", "ինչո՞ւ", "ինչու"),
        ("mal", "അവന്\u200d", "അവൻ"),
        ("fas", "مي\u200cروم", "میروم"),
        ("ron", "şi", "Și"),
        ("ell", "ΟΔΟΣ", "οδος"),
        ("uzb", "oʻzbek", "o'zbek"),
        ("amh", "ሰላም፡ነው።", "ሰላም ነው"),
        ("jpn", "ＡＢ１", "ab1"),
        ("jpn", "ｶﾞｰ", "ガー"),
        ("eng", "30˚ ^up^ + 5€", "30 up 5"),
        ("ces", "c\u030cas", "Čas."),
    ],
)
def test_equivalent_spellings_are_equal(language, first, second):
    assert TextNormalizer(language)(first) == TextNormalizer(language)(second)


@pytest.mark.parametrize(
    ("language", "first", "second"), [("tur", "I", "İ"), ("deu", "Maße", "Masse"), ("haw", "ʻai", "ai")]
)
def test_distinct_words_have_distinct_normal_forms(language, first, second):
    assert TextNormalizer(language)(first) != TextNormalizer(language)(second)


def test_kept_characters_are_letters_however_they_are_typed():
    assert TextNormalizer("som")("Ba’a, x-y") == "baa x y"
    assert TextNormalizer("som", keep="'-")("Ba’a, x-y baʼa") == "ba'a x-y ba'a"


def test_cer_ignores_spaces_only_in_unspaced_scripts():
    assert TextNormalizer("cmn").get_cer_characters("我 爱 new york 市") == "我爱new york市"
    assert TextNormalizer("kor").get_cer_characters("나 는") == "나 는"


def test_each_character_of_an_unspaced_script_is_a_word():
    assert split_words("我爱 new york") == ["我", "爱", "new", "york"]


def test_texts_in_an_unspaced_script_are_joined_without_a_space():
    assert join_texts(["我。", "你", "ok", "yes"]) == "我。你 ok yes"


@given(st.text(st.characters(max_codepoint=0x1FFF, exclude_categories=["Cs"])), st.sampled_from(["eng", "tur", "fas"]))
def test_normal_form_ignores_composition_and_spacing(text, language):
    normalize = TextNormalizer(language)
    assert normalize(f"  {unicodedata.normalize('NFD', text)}\t") == normalize(unicodedata.normalize("NFC", text))
    assert "  " not in normalize(text)


def test_training_targets_keep_zero_width_joiners():
    sinhala = "ශ්\u200dරී"
    assert normalize_whitespace(f" {sinhala} ") == sinhala
    assert TextStyle(cased=False, punctuated=False).convert_text(sinhala + ".", "sin") == sinhala


@pytest.mark.parametrize(
    ("transcripts", "language", "text", "expected"),
    [
        (["ng'ombe wawili", "habari"], "swh", "Ng'ombe, Sawa.", "ng'ombe sawa"),
        (["Ano, jistě."], "ces", "Ne, Díky.", "Ne, Díky."),
    ],
)
def test_text_is_converted_to_the_style_of_the_transcripts(transcripts, language, text, expected):
    assert TextStyle.from_transcripts(transcripts).convert_text(text, language) == expected


def test_main_scripts_ignore_a_few_foreign_letters():
    assert find_main_scripts(["ово је реченица на ћирилици ok"]) == {"Cyrl"}


def test_kana_implies_all_japanese_scripts():
    assert find_main_scripts(["これは本です"]) == {"Hani", "Hira", "Kana"}


@pytest.mark.parametrize("letter", "˥˦˧˨˩꞉꞊˗˖˞˔˭꜀꜒˙ⁿⵯ")
def test_modifier_letters_and_symbols_are_kept_as_letters(letter):
    text = f"{letter}mi{letter}a ta{letter}"
    assert TextNormalizer("x-tonal")(text + "²!") == text + "2"
    assert TextStyle.from_transcripts([text]).convert_text(text + "!", "x-tonal") == text


def test_every_wrong_tone_is_an_error():
    assert count_errors("mi˥ ta˧˩", "mi˩ ta˥˥", TextNormalizer("x-tonal")) == ErrorCounts(3, 8, 2, 2)


def test_sentences_that_differ_in_tone_have_different_keys():
    assert compute_sentence_key("mi˥", "x-tonal") != compute_sentence_key("mi˩", "x-tonal")


def test_a_tone_letter_belongs_to_the_preceding_character_in_an_unspaced_script():
    assert split_words("妈˥马˨˩") == ["妈˥", "马˨˩"]


def test_a_separate_modifier_symbol_is_a_word_and_punctuation_is_not():
    assert find_word_offsets("a ꞊ b !") == [0, 2, 4]


def test_tone_numbers_and_length_marks_are_not_a_foreign_script():
    assert ScriptShare(frozenset({"Latn"}))("miː⁵⁵ ta²¹ a˥˩") == 1
