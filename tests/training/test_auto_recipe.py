from dataclasses import replace

import pytest
import torch
from helpers import TINY, read_demo_clips, read_demo_rows, write_rows
from training.run_helpers import DATASET_STATISTICS

from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.device import GB, Hardware
from buzzasr.models.whisper.model import WhisperConfig, build_whisper_model
from buzzasr.training.auto_recipe import resolve_auto_recipe
from buzzasr.training.memory import plan_memory


def resolve_config(base_cer=100, text_character_count=0, **statistics):
    statistics = replace(DATASET_STATISTICS, **statistics)
    return resolve_auto_recipe(statistics, base_cer, text_character_count, None, {}, {})[0]


@pytest.mark.parametrize(
    ("base_cer", "characters_per_token", "expected"),
    [(2, 3, "stock"), (35, 2, "stock"), (5, 0.5, "stock"), (35, 0.5, "romanised"), (90, 3, "romanised")],
)
def test_the_tokenizer_is_kept_if_the_base_knows_the_language(base_cer, characters_per_token, expected):
    assert resolve_config(base_cer, characters_per_token=characters_per_token).tokenizer == expected


@pytest.mark.parametrize(("alphabet_size", "expected"), [(40, False), (250, False), (2500, True)])
def test_only_a_large_alphabet_shares_ctc_head_rows(alphabet_size, expected):
    assert resolve_config(alphabet_size=alphabet_size).shared_head_rows == expected


def test_learning_rates_decrease_for_a_better_or_larger_base():
    bases = [(100, 384), (35, 384), (35, 768), (3, 1280)]
    rates = [resolve_config(base_cer, hidden_size=hidden_size).encoder_rate for base_cer, hidden_size in bases]
    assert rates == sorted(set(rates), reverse=True)


@pytest.mark.parametrize(("clip_seconds", "expected"), [(4, 16), (12, 30), (25, 32)])
def test_a_cpu_batch_grows_with_the_clip_duration_up_to_a_limit(clip_seconds, expected):
    config = resolve_config(device_type="cpu", utterance_count=100, train_seconds=100 * clip_seconds)
    assert config.batch_seconds == expected


@pytest.mark.parametrize(("text_character_count", "expected"), [(0, 1), (10**6, 0.75)])
def test_text_steps_require_text(text_character_count, expected):
    assert resolve_config(text_character_count=text_character_count).alpha == expected


def test_overrides_replace_choices():
    overrides = {"alpha": 0.3, "tokenizer": "stock"}
    config, choices = resolve_auto_recipe(DATASET_STATISTICS, 100, 0, None, {}, overrides)
    assert config.model_dump(include=set(overrides)) == overrides
    assert not {"alpha", "tokenizer", "vocabulary_size"} & {name for choice in choices for name in choice.settings}


@pytest.mark.slow
def test_auto_is_the_default_recipe_and_logs_its_reasons(train_auto_model, tmp_path, get_log_text, device):
    assert train_auto_model(device=device).recipe == "auto"
    assert "tokenizer=romanised: the base has a CER of" in get_log_text()
    assert "Its decoder alone" in (tmp_path / "run" / "model" / "README.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("template", ["Ahoj, {index} světů!", "我有{index}个 iPhone。", "한국어 {index} 문장"])
def test_the_ctc_head_learns_case_punctuation_digits_and_large_alphabets(train_auto_model, tmp_path, template):
    rows = [row | {"text": template.format(index=index)} for index, row in enumerate(read_demo_rows("train", 2))]
    for split in ("train", "dev"):
        write_rows(tmp_path / "corpus" / f"{split}.jsonl", rows)
    augmentations = "speed_change gain_decibels noise_share packed_share masked_bins masked_time non_speech_share"
    settings = dict.fromkeys(augmentations.split(), 0) | {"encoder_rate": 3e-3, "head_rate": 3e-2}
    settings |= {"max_steps": 250, "eval_every": 999, "dev_utterances": 2, "train_on_held_out_audio": True}
    train_auto_model(settings, corpus=tmp_path / "corpus")
    transcripts = DecodingDriver.load(tmp_path / "run", "ctc").transcribe_clips(read_demo_clips("train", 2), ["ka"] * 2)
    assert [transcript.text for transcript in transcripts] == [row["text"] for row in rows]


@pytest.mark.network
@pytest.mark.parametrize(("gpu_gigabytes", "uses_lora"), [(14.5, True), (80, False)])
def test_large_v3_uses_lora_on_a_16_gb_gpu(monkeypatch, gpu_gigabytes, uses_lora):
    import transformers

    sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
    fields = {f"{module}_{name}": size for module in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(TINY, d_model=1280, **fields)
    with torch.device("meta"):
        weights = transformers.WhisperModel(config).state_dict()
        model = build_whisper_model(WhisperConfig.from_dict(config.to_dict()), weights)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(Hardware, "get_free_memory", lambda _: gpu_gigabytes * GB - weight_bytes)
    monkeypatch.setattr(Hardware, "compute_dtype", torch.float16)
    assert ("lora_rank" in plan_memory(model, Hardware(torch.device("cuda")), None, allow_lora=True)) == uses_lora
