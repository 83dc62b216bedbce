"""The comparison with the base, from which the summary's scores and `improved` follow."""

from itertools import count
from types import SimpleNamespace

import pytest
from helpers import read_demo_rows, read_rows, write_rows
from training.run_helpers import read_tensor_files

import buzzasr
from buzzasr.training.comparison import MIN_COMPARED_UTTERANCES, BaseComparison
from buzzasr.training.summary import describe_outcome, describe_sample
from buzzasr.utils.io import read_json


@pytest.fixture
def slow_clock(monkeypatch):
    """Each clock reading advances time by 0.25 s, and scoring the base takes a minute."""
    monkeypatch.setattr("buzzasr.training.time_budget.time", SimpleNamespace(monotonic=count(step=0.25).__next__))
    monkeypatch.setattr("buzzasr.training.comparison.time", SimpleNamespace(monotonic=count(step=30).__next__))


@pytest.mark.slow
@pytest.mark.usefixtures("slow_clock")
def test_a_short_time_limit_compares_the_minimum_of_held_out_utterances(train_random_model, tmp_path):
    write_rows(tmp_path / "corpus" / "train.jsonl", read_demo_rows("train", 8))
    write_rows(tmp_path / "corpus" / "dev.jsonl", read_demo_rows("dev") + read_demo_rows("test"))
    summary = train_random_model({"dev_utterances": 300}, corpus=tmp_path / "corpus", minutes=2)
    assert summary.scores["before"]["utterances"] == summary.scores["after"]["utterances"] == MIN_COMPARED_UTTERANCES
    assert summary.comparison["tuning_utterances"] == 0
    assert "30 dev utterances, none of which" in describe_sample(summary)
    assert len(read_rows(tmp_path / "run" / "dev-sample.jsonl")) == MIN_COMPARED_UTTERANCES


@pytest.mark.slow
def test_a_gain_on_two_utterances_is_not_significant(train_random_model, monkeypatch):
    def score_without_errors(self, bundle, decoding, base_scores, _known_hypotheses):
        references = {utterance: utterance.text for utterance, _ in self.dev_sample}
        return score_model(self, bundle, decoding, base_scores, references)

    score_model = BaseComparison.score_model
    monkeypatch.setattr(BaseComparison, "score_model", score_without_errors)
    summary = train_random_model({"dev_utterances": 2}, recipe="auto")
    assert summary.scores["after"]["cer"] == 0
    assert not summary.improved
    assert "could be chance" in describe_outcome(summary)


@pytest.mark.usefixtures("keep_trained_model")
def test_the_decoder_is_compared_with_the_bases_decoder(trained_run_directory, corpus, tmp_path, get_log_text):
    zero_rates = dict.fromkeys(("encoder_rate", "decoder_rate", "embedding_rate", "head_rate"), 0)
    settings = zero_rates | {"max_steps": 1, "tokenizer": "stock"}
    summary = buzzasr.train(corpus, language="ka", out=tmp_path, base=trained_run_directory, settings=settings)
    assert summary.scores["base_decoder_alone"] == summary.scores["decoder_alone"]
    assert "more dev errors than the base's decoder" not in get_log_text()


@pytest.mark.parametrize(("recipe", "keeps_base"), [("auto", True), ("simple", False)])
def test_only_auto_falls_back_to_a_better_base(
    trained_run_directory, corpus, tmp_path, get_log_text, recipe, keeps_base
):
    settings = {"max_steps": 3, "encoder_rate": 0.05, "decoder_rate": 0.05, "warmup_steps": 0}
    summary = buzzasr.train(
        corpus, language="ka", out=tmp_path, base=trained_run_directory, recipe=recipe, settings=settings
    )
    assert read_json(tmp_path / "summary.json")["improved"] is False
    assert "did not beat the base" in get_log_text()
    assert (read_tensor_files(tmp_path) == read_tensor_files(trained_run_directory)) == keeps_base
    assert (summary.scores["after"] == summary.scores["before"]) == keeps_base
    assert (tmp_path / "rejected-model" / "model.safetensors").is_file() == keeps_base
