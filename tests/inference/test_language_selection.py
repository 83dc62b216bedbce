import json
import shutil

import pytest
from fake_model import write_fake_model

from buzzasr.errors import UnsupportedLanguageError
from buzzasr.inference.language_selection import ModelLanguages, SelectedLanguage
from buzzasr.text.languages import list_accepted_codes


@pytest.fixture
def quechua_languages(tmp_path):
    return ModelLanguages(write_fake_model(tmp_path / "quechua", {"que": "es", "swc": "sw"}), "quechua")


@pytest.mark.parametrize(
    ("requested", "code"), [("quy", "que"), ("que", "quy"), ("qu", "quz"), ("sw", "swc"), ("arz", "ara"), ("zh", "yue")]
)
def test_a_macrolanguage_and_its_variety_accept_each_other(requested, code):
    assert code in list_accepted_codes(requested)


@pytest.mark.parametrize(("requested", "code"), [("quy", "quz"), ("yue", "cmn"), ("swh", "swc"), ("am", "tir")])
def test_sibling_varieties_and_other_languages_do_not_accept_each_other(requested, code):
    assert code not in list_accepted_codes(requested)


def test_a_variety_selects_the_models_macrolanguage(quechua_languages):
    assert quechua_languages.select_language("quy") == SelectedLanguage("que", "es")


@pytest.mark.parametrize("requested", ["es", "am", "x-unlisted"])
def test_a_trained_model_rejects_other_languages_even_its_proxy(quechua_languages, requested):
    with pytest.raises(UnsupportedLanguageError, match=r"trained on Quechua \(que\)"):
        quechua_languages.select_language(requested)


@pytest.mark.parametrize(
    ("requested", "code", "token"), [("Amharic", "amh", "am"), ("arz", "ara", "ar"), ("yue", "cmn", "zh")]
)
def test_a_stock_whisper_selects_its_own_token(random_model_directory, requested, code, token):
    assert ModelLanguages(random_model_directory, "stock").select_language(requested) == SelectedLanguage(code, token)


@pytest.mark.parametrize("requested", ["zul", "que", "x-unlisted"])
def test_a_stock_whisper_rejects_a_language_without_a_token(random_model_directory, requested):
    with pytest.raises(UnsupportedLanguageError, match="stock does not support"):
        ModelLanguages(random_model_directory, "stock").select_language(requested)


def test_the_language_in_another_trainers_generation_config_can_be_overridden(random_model_directory, tmp_path):
    path = shutil.copytree(random_model_directory, tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"language": "<|en|>"}))
    assert ModelLanguages(path.parent, "model").select_language("am").token == "am"
