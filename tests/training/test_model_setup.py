import pytest
import torch
from helpers import read_demo_rows, write_corpus, write_rows
from safetensors.torch import load_file

import buzzasr
from buzzasr.models.serialization import load_bundle
from buzzasr.training.model_setup import is_spacing_consistent

TRAIN_TRANSCRIPTS = [row["text"] for row in read_demo_rows("train")]
TEST_TRANSCRIPTS = [row["text"] for row in read_demo_rows("test")]


def test_spacing_is_consistent_for_transcripts_like_the_text():
    assert is_spacing_consistent(TEST_TRANSCRIPTS, TRAIN_TRANSCRIPTS)


def test_spacing_is_inconsistent_for_transcripts_with_split_words():
    transcripts = [" ".join(f"{word[:3]} {word[3:]}" for word in text.split()) for text in TEST_TRANSCRIPTS]
    assert not is_spacing_consistent(transcripts, TRAIN_TRANSCRIPTS)


@pytest.mark.slow
def test_lora_adapters_are_merged_into_a_stock_model(train_auto_model, random_model_directory, tmp_path, device):
    train_auto_model({"lora_rank": 2}, device=device)
    base_weights = load_file(random_model_directory / "model.safetensors")
    weights = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert weights.keys() == base_weights.keys()
    updates = {name: weights[name] - base_weights[name] for name in weights}
    assert torch.linalg.matrix_rank(updates["model.encoder.layers.0.fc1.weight"], rtol=1e-3) == 2
    assert torch.linalg.matrix_rank(updates["model.decoder.embed_tokens.weight"][:256], rtol=1e-3) > 2


@pytest.mark.usefixtures("keep_trained_model")
def test_a_trained_base_passes_on_its_tokenizer_ctc_head_and_ngram_model(trained_run_directory, tmp_path, get_log_text):
    rows = read_demo_rows("dev", 4)
    rows[0]["text"] += " ß"
    corpus = write_corpus(tmp_path / "corpus")
    write_rows(corpus / "train.jsonl", rows)
    settings = {"max_steps": 2, "train_on_held_out_audio": True}
    summary = buzzasr.train(corpus, language="ka", out=tmp_path / "run", base=trained_run_directory, settings=settings)
    base = load_bundle(trained_run_directory / "model")
    bundle = load_bundle(tmp_path / "run" / "model")
    assert bundle.tokenizer.text_ids == base.tokenizer.text_ids
    assert bundle.model.ctc_head.characters == base.model.ctc_head.characters + "ß"
    assert "Keeping the base's n-gram model" in get_log_text()
    assert summary.scores["after"]["cer"] < 25
    assert buzzasr.evaluate(tmp_path / "run", corpus, decoding="ctc").cer < 25
