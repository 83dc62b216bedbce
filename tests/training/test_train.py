import shutil
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from helpers import read_rows
from safetensors.torch import load_file
from transformers import WhisperForConditionalGeneration

from buzzasr import BuzzError
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.validation import Validator
from buzzasr.utils.io import read_json


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "settings", "keeps_tokenizer", "has_text_steps"),
    [
        ({"recipe": "simple"}, {"configuration": "B"}, True, False),
        ({"recipe": "simple", "faithful": True}, {"max_steps": 1, "select_by": "loss"}, True, False),
        ({"faithful": True}, {"alpha": 0.1}, False, True),
        ({}, {"tokenizer": "random", "text_stage_share": 0.5}, False, True),
        ({}, {"tokenizer": "extended", "alpha": 1}, False, False),
        ({}, {"tokenizer": "stock", "alpha": 0.1}, True, True),
    ],
)
def test_each_recipe_variant_gives_a_model_that_transformers_loads(
    train_random_model, whisper_tokenizer, tmp_path, options, settings, keeps_tokenizer, has_text_steps
):
    summary = train_random_model(settings, **options)
    model_directory = tmp_path / "run" / "model"
    _, loading_info = WhisperForConditionalGeneration.from_pretrained(model_directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert (WhisperTokenizer.load(model_directory).text_ids == whisper_tokenizer.text_ids) == keeps_tokenizer
    assert summary.steps["speech"] > 0
    assert (summary.steps["text"] > 0) == has_text_steps
    assert read_json(tmp_path / "run" / "run.json")["config"].items() >= settings.items()


def test_text_only_training_updates_only_the_decoder(train_random_model, random_model_directory, tmp_path):
    summary = train_random_model({"alpha": 0, "closing_stage_share": 0})
    base_weights = load_file(random_model_directory / "model.safetensors")
    weights = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert {name.split(".")[1] for name in base_weights if not weights[name].equal(base_weights[name])} == {"decoder"}
    assert summary.steps["speech"] == 0


def test_large_v3_mel_bins_and_token_ids_are_kept(train_random_model, random_v3_model_directory, tmp_path, device):
    assert train_random_model(base=random_v3_model_directory, language="yue", device=device).language_token == "yue"
    model_directory = tmp_path / "run" / "model"
    assert read_json(model_directory / "preprocessor_config.json")["feature_size"] == 128
    assert read_json(model_directory / "generation_config.json")["no_timestamps_token_id"] == 50364


@pytest.mark.parametrize(("closing_share", "expected_step_count"), [(0, 6), (0.25, 8)])
def test_early_stopping_keeps_the_best_weights(
    train_random_model, tmp_path, monkeypatch, closing_share, expected_step_count
):
    embeddings = []

    def compute_worsening_scores(self):
        embeddings.append(self.bundle.model.decoder.get_full_embedding())
        return {"cer": len(embeddings), "wer": 100}

    monkeypatch.setattr(Validator, "compute_scores", compute_worsening_scores)
    summary = train_random_model(
        {"max_steps": 100, "eval_every": 2, "patience": 2, "closing_stage_share": closing_share}
    )
    assert summary.stopped_early
    assert summary.steps["total"] == expected_step_count
    assert summary.steps["best"] == 2
    saved_embedding = load_file(tmp_path / "run" / "model" / "model.safetensors")["model.decoder.embed_tokens.weight"]
    assert torch.equal(saved_embedding, embeddings[0])
    assert not torch.equal(saved_embedding, embeddings[-1])


@pytest.mark.slow
def test_a_time_limit_ends_the_run_with_a_decayed_learning_rate(train_random_model, tmp_path, monkeypatch):
    monkeypatch.setattr("buzzasr.training.time_budget.time", SimpleNamespace(monotonic=count(step=1 / 8).__next__))
    summary = train_random_model({"max_steps": 10_000}, minutes=1)
    rates = [row["rate"] for row in read_rows(tmp_path / "run" / "metrics.jsonl") if "rate" in row]
    assert 50 < summary.seconds["total"] <= 60
    assert summary.seconds["scoring"] < 9
    assert rates[-1] < 0.05 * max(rates)


def test_a_persistently_non_finite_loss_stops_the_run(train_random_model, tmp_path):
    with pytest.raises(BuzzError, match="not been finite"):
        train_random_model({"max_steps": 40, "decoder_rate": 1e30})
    assert not (tmp_path / "run" / "model").exists()


def test_insufficient_disk_space_is_reported_before_training(train_random_model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(BuzzError, match="Free disk space"):
        train_random_model()
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_real_run_improves_on_its_base(trained_run_directory):
    summary = read_json(trained_run_directory / "summary.json")
    assert summary["scores"]["before"]["cer"] > 80
    assert summary["scores"]["after"]["cer"] < 25
    assert summary["improved"]


def test_the_summary_reports_the_throughput_of_speech_steps(trained_run_directory):
    summary = read_json(trained_run_directory / "summary.json")
    expected = summary["audio_seconds"] / summary["seconds"]["speech_steps"]
    assert summary["audio_seconds_per_second"] == pytest.approx(expected, rel=0.01)


def test_a_finished_run_has_no_checkpoints(trained_run_directory):
    assert not (trained_run_directory / "checkpoints").exists()
