import pytest

from buzzasr import BuzzError
from buzzasr.text.languages import find_known_language, find_language, list_paper_languages, resolve_language


def test_every_code_and_name_of_a_fleurs_language_resolves():
    assert len(list_paper_languages()) == 102
    for language in list_paper_languages():
        for query in filter(None, (language.code, language.name, language.fleurs, language.common_voice)):
            assert find_language(query) == find_language(query.upper()) == language


def test_each_fleurs_language_has_a_token_in_whisper_tiny(whisper_tokenizer):
    assert all(
        set(language.token_candidates) & whisper_tokenizer.language_ids.keys() for language in list_paper_languages()
    )


@pytest.mark.parametrize(
    ("query", "code", "token"),
    [
        ("am", "amh", "am"),
        ("zh-CN", "cmn", "zh"),
        ("zh_TW", "cmn", "zh"),
        ("zh-HK", "yue", "yue"),
        ("zh_Hant_MO", "yue", "yue"),
        ("zh-yue", "yue", "yue"),
        ("cmn-Hant-HK", "cmn", "zh"),
        ("en-HK", "eng", "en"),
        ("Chinese", "cmn", "zh"),
        ("swa", "swh", "sw"),
        ("jv", "jav", "jw"),
        ("Tagalog", "fil", "tl"),
        ("no", "nob", "no"),
        ("ky", "kir", "kk"),
        ("geo", "kat", "ka"),
        ("Basque", "eus", "eu"),
        ("haw", "haw", "haw"),
        ("tw", "twi", "tw"),
    ],
)
def test_other_codes_and_languages_are_found(query, code, token):
    language = find_language(query)
    assert (language.code, language.token_candidates[0]) == (code, token)


@pytest.mark.parametrize("name", ["Valley Speech", "x-valley-speech"])
def test_a_language_with_no_iso_code_keeps_its_own_code(name):
    language = find_language(name)
    assert (language.code, language.token_candidates) == ("x-valley-speech", ())


@pytest.mark.parametrize(("query", "hint"), [("Amahric", "Did you mean Amharic"), ("zz", "639-1"), ("", "Give a code")])
def test_misspelled_languages_are_rejected(query, hint):
    with pytest.raises(BuzzError, match=hint):
        find_language(query)


@pytest.mark.parametrize("query", ["quechau", "Amahric", "zz", "", "12", "x-valley", "N/A"])
def test_find_known_language_returns_none_for_an_unknown_name(query):
    assert find_known_language(query) is None


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("quechau", "no ISO code: x-quechau. Similar names: Quechua (que)"),
        ("Mixtec", "Mixtec ("),
        ("Valley Speech", "no ISO code: x-valley-speech.\n"),
        ("ahm", "Language: Mobumrin Aizi (ahm)."),
        ("x-quechau", "Language: quechau (x-quechau)."),
    ],
)
def test_resolve_language_logs_the_language_once(query, expected, get_log_text):
    assert resolve_language(query) == find_language(query)
    assert expected in get_log_text()
    assert len(get_log_text().splitlines()) == 1
