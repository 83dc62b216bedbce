"""Checkpoints like the paper's released ones: 51,865 learned tokens, and special tokens at non-standard ids."""

import json

import pytest
from helpers import read_demo_clips, write_wav
from transformers import GenerationConfig, WhisperForConditionalGeneration

from buzzasr import export, transcribe
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.io import remove_path

LEARNED_TOKEN_COUNT = 51_865


def write_model_with_moved_ids(source_directory, directory, is_end_first):
    tokenizer = WhisperTokenizer.load(source_directory)
    text_tokens = sorted(tokenizer.text_ids, key=tokenizer.text_ids.get)
    text_tokens += [f"[unused_extra{index}]" for index in range(LEARNED_TOKEN_COUNT - len(text_tokens))]
    added_tokens = tokenizer.spec["added_tokens"]
    end_token, *special_tokens = sorted((token["content"] for token in added_tokens), key=tokenizer.token_to_id.get)
    bpe_tokens = [end_token, *text_tokens] if is_end_first else [*text_tokens, end_token]
    new_ids = {token: index for index, token in enumerate([*bpe_tokens, *special_tokens])}

    model = WhisperForConditionalGeneration.from_pretrained(source_directory)
    embedding = model.get_input_embeddings().weight.detach()
    model.resize_token_embeddings(len(new_ids), mean_resizing=False)
    old_ids = [tokenizer.token_to_id.get(token, 50_000) for token in new_ids]
    model.get_input_embeddings().weight.data = embedding[old_ids]
    # As released: the language is a forced id, and the suppression lists still hold the stock ids.
    model.generation_config = GenerationConfig(suppress_tokens=list(range(1, 400, 3)), begin_suppress_tokens=[220])
    model.generation_config.forced_decoder_ids = [[1, new_ids["<|ka|>"]], [2, new_ids["<|transcribe|>"]]]
    model.save_pretrained(directory)

    moved_tokens = [token | {"id": new_ids[token["content"]]} for token in added_tokens]
    bpe = tokenizer.spec["model"] | {"vocab": {token: new_ids[token] for token in bpe_tokens}}
    spec = tokenizer.spec | {"model": bpe, "added_tokens": moved_tokens, "post_processor": None}
    WhisperTokenizer(spec).save(directory)
    return directory


@pytest.fixture(scope="module")
def audio_path(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("clip") / "clip.wav", read_demo_clips("test", 1)[0])


@pytest.fixture(scope="module")
def expected_text(trained_run_directory, audio_path, tmp_path_factory):
    """The source model's transcript on a full window, which a model without buzzasr.json uses."""
    stock_directory = tmp_path_factory.mktemp("stock") / "model"
    export(trained_run_directory, to="transformers", out=stock_directory, check=audio_path)
    for name in ("buzzasr.json", "buzzasr", "README.md"):
        remove_path(stock_directory / name)
    return transcribe(stock_directory, audio_path)[0].text


@pytest.fixture(scope="module", params=["end last", "end first, no tokenizer.json"])
def moved_directory(request, trained_run_directory, tmp_path_factory):
    directory = write_model_with_moved_ids(
        trained_run_directory / "model", tmp_path_factory.mktemp("moved"), "first" in request.param
    )
    if "first" in request.param:
        (directory / "tokenizer.json").unlink()
    return directory


def test_a_model_with_moved_ids_transcribes(moved_directory, audio_path, expected_text):
    assert transcribe(moved_directory, audio_path)[0].text == expected_text != ""


@pytest.mark.parametrize("to", ["transformers", "ctranslate2", "ggml"])
def test_export_restores_the_ids_and_reports_dropped_tokens(
    moved_directory, audio_path, expected_text, whisper_tokenizer, tmp_path, to, get_log_text
):
    result = export(moved_directory, to=to, out=tmp_path / "out", check=audio_path)
    assert result.dropped_tokens == LEARNED_TOKEN_COUNT - 50_256
    assert "1,609 tokens were dropped" in get_log_text()
    assert result.parity.same_tokens == result.parity.tokens
    if to == "transformers":
        assert WhisperTokenizer.load(tmp_path / "out").language_ids == whisper_tokenizer.language_ids
        assert json.loads((tmp_path / "out" / "generation_config.json").read_text("utf-8"))["language"] == "<|ka|>"
        assert transcribe(tmp_path / "out", audio_path)[0].text == expected_text
