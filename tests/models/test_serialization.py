import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import read_demo_clips
from transformers import WhisperForConditionalGeneration

from buzzasr import BuzzError
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.models.base import CtcHead, pad_clips
from buzzasr.models.serialization import load_bundle, save_bundle
from buzzasr.utils.io import read_json, remove_path, write_json

TRAINING_RUN = {"base": "openai/whisper-tiny", "base_licence": None, "unknown_key": 1}


@pytest.fixture(scope="module")
def saved_directory(random_model_directory, tmp_path_factory):
    base = load_bundle(random_model_directory)
    model = base.model.replace_ctc_head(CtcHead("abcdefghijklmnopqrstuvwxyz ", base.model.encoder.width))
    lm = estimate_ngram_lm(["the quick brown fox jumps over the lazy dog"])
    directory = tmp_path_factory.mktemp("saved")
    save_bundle(replace(base, model=model, lm=lm, training_runs=[TRAINING_RUN]), directory)
    return directory


@pytest.fixture
def model_directory(saved_directory, tmp_path):
    return shutil.copytree(saved_directory, tmp_path / "model")


@torch.no_grad()
def compute_logits(bundle):
    tokenizer = bundle.tokenizer
    prefix = [tokenizer.start_id, tokenizer.language_ids["ka"], tokenizer.transcribe_id, tokenizer.no_timestamps_id]
    tokens = torch.tensor([[*prefix, 200, 100, 50], [*prefix, 7, 8, 9]])
    return bundle.model(pad_clips(read_demo_clips("dev", 2), 64_000), torch.full((2,), 64_000), tokens).decoder_logits


def test_training_runs_are_stored_unchanged(saved_directory):
    assert load_bundle(saved_directory).training_runs == [TRAINING_RUN]


def test_loading_whisper_draws_no_random_numbers(random_model_directory):
    expected = torch.get_rng_state()
    load_bundle(random_model_directory)
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.slow
def test_loading_does_not_import_sympy(saved_directory):
    script = """
import pathlib, sys
from buzzasr.models.serialization import load_bundle
load_bundle(pathlib.Path(sys.argv[1]))
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, saved_directory], check=True)


def test_sharded_weights_load_as_one_model(random_model_directory, tmp_path):
    shutil.copytree(
        random_model_directory, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    reference = WhisperForConditionalGeneration.from_pretrained(random_model_directory)
    reference.save_pretrained(tmp_path, max_shard_size="1MB")
    assert torch.equal(compute_logits(load_bundle(tmp_path)), compute_logits(load_bundle(random_model_directory)))


@pytest.fixture(scope="module")
def pruned_bundle(whisper_tiny_directory):
    """Only the first 300 text tokens are active."""
    base = load_bundle(whisper_tiny_directory)
    active_ids = [*range(300), *range(base.tokenizer.end_id, base.tokenizer.size)]
    decoder = base.model.decoder.replace_embedding(base.model.decoder.embedding, active_ids)
    return replace(base, model=base.model.replace_decoder(decoder))


def test_a_saved_model_keeps_its_logits(pruned_bundle, tmp_path):
    save_bundle(pruned_bundle, tmp_path)
    assert torch.equal(compute_logits(load_bundle(tmp_path)), compute_logits(pruned_bundle))


def test_inactive_tokens_take_no_probability_in_other_runtimes(pruned_bundle, tmp_path):
    save_bundle(pruned_bundle, tmp_path)
    (tmp_path / "buzzasr.json").unlink()
    logits = compute_logits(load_bundle(tmp_path))
    active_logits = logits[..., pruned_bundle.model.decoder.active_token_ids]
    torch.testing.assert_close(active_logits, compute_logits(pruned_bundle), atol=1e-4, rtol=1e-4)
    assert logits.softmax(-1)[..., 300 : pruned_bundle.tokenizer.end_id].sum(-1).max() < 1e-3


@pytest.mark.parametrize("name", ["model.safetensors", "buzzasr/ctc-head.safetensors", "buzzasr/ngram.safetensors"])
def test_a_corrupted_tensor_file_is_rejected_by_name(model_directory, name):
    content = bytearray((model_directory / name).read_bytes())
    middle = len(content) // 2
    content[middle : middle + 1000] = bytes(1000)
    (model_directory / name).write_bytes(content)
    with pytest.raises(BuzzError, match=f"{name} is damaged"):
        load_bundle(model_directory)


@pytest.mark.parametrize("name", ["buzzasr.json", "buzzasr", "generation_config.json", "tokenizer.json"])
def test_a_missing_file_is_rejected_by_name(model_directory, name):
    remove_path(model_directory / name)
    with pytest.raises(BuzzError, match=f"{name}.* is missing"):
        load_bundle(model_directory)


def test_a_model_with_only_its_card_left_is_rejected(model_directory):
    remove_path(model_directory / "buzzasr.json")
    remove_path(model_directory / "buzzasr")
    (model_directory / "README.md").write_text("---\ntags:\n- whisper\n- buzzasr\n---\n")
    with pytest.raises(BuzzError, match=r"buzzasr\.json is missing"):
        load_bundle(model_directory)


def test_another_models_tokenizer_is_rejected_by_name(model_directory, whisper_tiny_directory):
    shutil.copy(whisper_tiny_directory / "tokenizer.json", model_directory)
    with pytest.raises(BuzzError, match=r"tokenizer\.json is damaged"):
        load_bundle(model_directory)


def test_truncated_weights_are_rejected(random_model_directory, tmp_path):
    shutil.copytree(random_model_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes((random_model_directory / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(BuzzError, match="cannot be loaded"):
        load_bundle(tmp_path)


def test_an_untied_output_matrix_is_rejected(random_model_directory, tmp_path):
    shutil.copytree(random_model_directory, tmp_path, dirs_exist_ok=True)
    model = WhisperForConditionalGeneration.from_pretrained(random_model_directory, tie_word_embeddings=False)
    model.proj_out.weight = torch.nn.Parameter(torch.randn_like(model.proj_out.weight))
    model.save_pretrained(tmp_path)
    with pytest.raises(BuzzError, match="ties the two"):
        load_bundle(tmp_path)


def test_an_unknown_model_type_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(BuzzError, match="is not a model of a supported family"):
        load_bundle(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 99}, "Upgrade buzzasr"),
        ({"live_ids": "all"}, 'an invalid field "live_ids"'),
        ({"ctc": {"ngram": False, "weights": {}}}, 'no field "ctc.characters"'),
    ],
)
def test_invalid_model_info_is_rejected(model_directory, changes, message):
    write_json(model_directory / "buzzasr.json", read_json(model_directory / "buzzasr.json") | changes)
    with pytest.raises(BuzzError, match=message):
        load_bundle(model_directory)
