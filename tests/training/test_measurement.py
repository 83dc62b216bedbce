import pytest
from helpers import read_demo_rows, write_corpus, write_rows

from buzzasr import BuzzError
from buzzasr.models.device import Hardware
from buzzasr.utils.io import read_json


@pytest.mark.parametrize(("language", "token"), [("yue", "zh"), ("Kyrgyz", "kk")])
def test_a_language_without_a_token_uses_that_of_a_related_language(train_random_model, tmp_path, language, token):
    assert train_random_model(language=language).language_token == token
    assert read_json(tmp_path / "run" / "model" / "generation_config.json")["language"] == f"<|{token}|>"


def test_a_language_without_a_code_uses_the_detected_token(train_random_model, whisper_tokenizer, get_log_text):
    summary = train_random_model(language="Valley Speech")
    assert summary.language == "x-valley-speech"
    assert summary.language_token in whisper_tokenizer.language_ids
    assert f"<|{summary.language_token}|>" in get_log_text().partition("Valley Speech as")[0]


def test_a_bilingual_corpus_trains_both_language_tokens(train_random_model, tmp_path):
    write_rows(tmp_path / "other" / "train.jsonl", [row | {"language": "hy"} for row in read_demo_rows("test", 7)[2:]])
    train_random_model(corpus=[write_corpus(tmp_path / "main"), tmp_path / "other"])
    assert read_json(tmp_path / "run" / "model" / "buzzasr.json")["language_tokens"] == {"kat": "ka", "hye": "hy"}


def test_insufficient_memory_is_reported_before_training(train_random_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "get_free_memory", lambda _: 1000)
    with pytest.raises(BuzzError, match="smaller --base"):
        train_random_model()
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
