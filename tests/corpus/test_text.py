import pytest
from helpers import read_demo_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.corpus.spelling import LOOK_ALIKE_GROUPS, Replacement
from buzzasr.corpus.text import MAX_LINE_BYTES, adapt_text, clean_text, read_training_text
from buzzasr.text.normalization import TextStyle, normalize_whitespace

LATIN = frozenset({"Latn"})


def clean_files(directory, *files, style=None, **options):
    paths = [directory / f"{index}.txt" for index in range(len(files))]
    for path, lines in zip(paths, files, strict=True):
        path.write_text("\n".join(lines), "utf-8")
    return clean_text(paths, "ces", LATIN, style or TextStyle(), **options)


def test_text_is_composed_filtered_by_script_and_deduplicated(tmp_path):
    lines = ["C\u030cas je.", "", "čas je", "это не то ok", "12345 a", "skoro vše je latinkou да"]
    plain_style = TextStyle(cased=False, punctuated=False)
    assert clean_files(tmp_path, lines, style=plain_style) == ["čas je", "skoro vše je latinkou да"]


def test_held_out_sentences_are_removed_however_they_are_written(tmp_path):
    lines = ["TAJNÁ věta o zelené rybě!", "Řekl: tajná věta o zelené rybě, a šel", "Ano.", "Ano i ne."]
    assert clean_files(tmp_path, lines, held_out=["Tajná věta o ze lené rybě", "ano"]) == ["Ano i ne."]


def test_max_lines_takes_lines_from_every_file_and_stops_reading(tmp_path):
    assert clean_files(tmp_path, ["a", "b", "c", "\0"], ["x", "y"], max_lines=3) == ["a", "x", "b"]


@given(st.lists(st.text("abž", min_size=1, max_size=300), min_size=1, max_size=12))
def test_long_lines_are_wrapped_without_losing_words(tmp_path_factory, words):
    line = " ".join(words)
    wrapped_lines = clean_files(tmp_path_factory.mktemp("text"), [line])
    assert all(len(wrapped_line.encode()) <= MAX_LINE_BYTES and wrapped_line in line for wrapped_line in wrapped_lines)
    assert all(any(word in wrapped_line for wrapped_line in wrapped_lines) for word in words if len(word) < 200)


def test_text_in_the_wrong_script_is_an_error(tmp_path):
    with pytest.raises(BuzzError, match="1 not in the script Latn"):
        clean_files(tmp_path, ["только кириллица"])


def write_text_file(directory, lines):
    path = directory / "text.txt"
    path.write_text("\n".join(lines), "utf-8")
    return [path]


@pytest.mark.parametrize(
    ("transcript", "line", "expected"),
    [
        ("ng'ombe", "Ngʼombe, ng’ambo, ng`oa", "ng'ombe ng'ambo ng'oa"),
        ("ngʼombe", "ng'ombe 'wa' ng’ambo", "ngʼombe wa ngʼambo"),
        ("Ng’ombe, wa.", "Ng'ambo, naʼ.", "Ng’ambo, na’."),
        ("ʻai hawaiʻi", "‘ōlelo o'ahu", "ʻōlelo oʻahu"),
        ("ta꞉ ka꞉n ˗ba", "ma: na:t -do", "ma꞉ na꞉t ˗do"),
        ("Și țara.", "Şase paşi, aţa.", "Șase pași, ața."),
        ("ɛyɛ ɔdɔ", "Εyε kͻ", "ɛyɛ kɔ"),
        ("він і вона", "свiт i мiсто завжди тут iphone", "світ і місто завжди тут iphone"),
        ("æз дæн", "мӕ хӕдзар", "мæ хæдзар"),
        ("یک کتاب", "كمي", "کمی"),
        ("അവൻ", "ഞാന്\u200d", "ഞാൻ"),
        ("അവന്\u200d", "ഞാൻ", "ഞാന്\u200d"),
    ],
)
def test_look_alikes_follow_the_transcripts(tmp_path, transcript, line, expected):
    lines, _ = adapt_text(write_text_file(tmp_path, [line]), "x-test", [transcript])
    assert lines == [expected]


@pytest.mark.parametrize(
    ("transcript", "line"),
    [
        pytest.param("oʻzbek maʼno", "toʻrt sanʼat", id="the transcripts distinguish both"),
        pytest.param("Ta꞉ ka.", "Ma꞉ na꞉ do: ba.", id="the text distinguishes the letter from punctuation"),
        pytest.param("ǃKung, ǃa.", "Ba! Ta!", id="the transcripts have no such letter at a word's end"),
        pytest.param("Сорок раз.", "Программа называется Opera или cop.", id="a word in another script"),
        pytest.param("ba ta", "şa baʼa", id="the transcripts have no variant"),
    ],
)
def test_distinct_characters_are_not_merged(tmp_path, transcript, line):
    lines, comparison = adapt_text(write_text_file(tmp_path, [line]), "x-test", [transcript])
    assert lines == [line]
    assert comparison.replacements == []


def test_a_stray_variant_in_the_transcripts_does_not_prevent_the_mapping(tmp_path):
    _, comparison = adapt_text(write_text_file(tmp_path, ["naʼa taʼa"]), "x-test", ["ba'a"] * 30 + ["kaʼa"])
    assert comparison.replacements == [Replacement("ʼ", "'", 2)]


@given(st.lists(st.text("bd " + "".join(map("".join, LOOK_ALIKE_GROUPS[:22])), max_size=30), max_size=8))
def test_text_that_equals_the_transcripts_has_no_replacements(tmp_path_factory, sentences):
    transcripts = ["bd " * 30, *map(normalize_whitespace, sentences)]
    _, comparison = adapt_text(write_text_file(tmp_path_factory.mktemp("text"), transcripts), "x-test", transcripts)
    assert comparison.replacements == []


def test_no_character_is_in_two_groups():
    variants = [variant for group in LOOK_ALIKE_GROUPS for variant in group]
    assert len(variants) == len(set(variants))


@pytest.mark.parametrize("held_out", ["ng'ombe wa", "ngʼombe wa"])
@pytest.mark.parametrize("line", ["ng'ombe wa", "ngʼombe wa"])
def test_a_held_out_sentence_is_removed_in_either_spelling(tmp_path, held_out, line):
    lines, _ = adapt_text(write_text_file(tmp_path, [line, "sawa"]), "swh", ["ng'ambo"], [held_out])
    assert lines == ["sawa"]


def test_the_mapping_can_be_skipped(tmp_path):
    paths = write_text_file(tmp_path, ["ngʼombe"])
    assert read_training_text(paths, "swh", ["ng'ambo"], [], 10, map_look_alikes=False) == ["ngʼombe"]


def test_replacements_and_frequency_mismatches_are_logged(tmp_path, get_log_text):
    transcripts = ["b'a" + "k" * 95 + "q" * 5]
    read_training_text(write_text_file(tmp_path, ["bʼa" + "k" * 5 + "q" * 95]), "x-test", transcripts, [], 10)
    assert "ʼ U+02BC was replaced by ' U+0027: 1" in get_log_text()
    assert "q U+0071 is 19 times as frequent in the text" in get_log_text()
    assert "k U+006B is 19 times as frequent in the transcripts" in get_log_text()


def test_other_sentences_in_the_same_spelling_are_not_a_mismatch(tmp_path):
    transcripts = [row["text"] for row in read_demo_rows("train")]
    paths = write_text_file(tmp_path, [row["text"] for row in read_demo_rows("test")])
    _, comparison = adapt_text(paths, "kat", transcripts)
    assert comparison.mismatches == []


@pytest.mark.slow
def test_train_reports_the_spelling_of_its_text(train_random_model, tmp_path, get_log_text):
    rows = [row | {"text": row["text"].replace(" ", "'", 1)} for row in read_demo_rows("train", 24)]
    lines = [row["text"].replace(" ", "ʼ", 1).replace("ა", "ჱ") for row in read_demo_rows("train", 100)]
    train_random_model(
        {"max_steps": 1}, corpus=write_rows(tmp_path / "a.jsonl", rows), text=write_text_file(tmp_path, lines)
    )
    assert get_log_text().count("ʼ U+02BC was replaced by ' U+0027") == 1
    assert get_log_text().count("ჱ U+10F1 is only in the text") == 1
