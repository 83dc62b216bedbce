from dataclasses import replace

import pytest

from buzzasr import BuzzError
from buzzasr.training.auto_recipe import resolve_auto_recipe
from buzzasr.training.config import SetupConfig
from buzzasr.training.recipes import (
    DatasetStatistics,
    is_text_used,
    resolve_paper_recipe,
    resolve_setup_config,
    select_recipe,
)
from buzzasr.training.schedule import compute_lr_factor, get_stage

LARGE_ON_GPU = DatasetStatistics(
    hidden_size=1280,
    device_type="cuda",
    utterance_count=3000,
    train_seconds=36_000,
    sentence_count=1500,
    character_count=200_000,
    alphabet_size=60,
    characters_per_token=2,
)
TINY_ON_CPU = replace(LARGE_ON_GPU, hidden_size=384, device_type="cpu")


def resolve_recipe(recipe="full", faithful=False, minutes=None, statistics=LARGE_ON_GPU, **overrides):
    if recipe == "auto":
        return resolve_auto_recipe(statistics, 100, 0, minutes, {}, overrides)[0]
    return resolve_paper_recipe(recipe, faithful, minutes, statistics, {}, overrides)


@pytest.mark.parametrize(
    ("faithful", "overrides", "expected"),
    [(False, {}, "auto"), (True, {}, "full"), (False, {"configuration": "B"}, "full")],
)
def test_the_default_recipe_depends_on_the_papers_options(faithful, overrides, expected):
    assert select_recipe(None, faithful, overrides) == expected


@pytest.mark.parametrize(("recipe", "message"), [("auto", "--recipe simple or full"), ("fast", "no recipe 'fast'")])
def test_an_invalid_recipe_is_refused(recipe, message):
    with pytest.raises(BuzzError, match=message):
        select_recipe(recipe, True, {})


@pytest.mark.parametrize(
    ("recipe", "configuration", "rates", "batch_utterances", "warmup_steps", "weight_decay"),
    [
        ("simple", "A", (6.48e-6, 1.944e-6, 6.48e-6), 32, 150, 4.35e-5),
        ("simple", "B", (2e-5, 6e-6, 2e-5), 64, 150, 4e-5),
        ("simple", "C", (3.24e-6, 9.72e-7, 3.24e-6), 32, 150, 4.35e-5),
        ("full", "A", (3e-5, 3e-6, 3e-5), 32, 200, 0.01),
        ("full", "B", (1e-5, 3e-6, 3e-5), 32, 200, 0.01),
        ("full", "C", (2e-5, 3e-6, 2e-5), 32, 200, 0.01),
    ],
)
def test_faithful_equals_table_3_on_any_base(
    recipe, configuration, rates, batch_utterances, warmup_steps, weight_decay
):
    config = resolve_recipe(recipe, faithful=True, statistics=TINY_ON_CPU, configuration=configuration)
    assert (config.decoder_rate, config.encoder_rate, config.embedding_rate) == pytest.approx(rates)
    assert config.batch_utterances == batch_utterances
    assert config.warmup_steps == warmup_steps
    assert config.weight_decay == weight_decay


@pytest.mark.parametrize("recipe", ["simple", "full"])
def test_faithful_disables_the_speed_optimisations(recipe):
    expected = {"short_context": False, "text_vectors": 1500, "select_by": "wer", "decoding": "paper"}
    assert resolve_recipe(recipe, faithful=True).model_dump(include=set(expected)) == expected


def test_a_large_base_without_a_time_limit_keeps_the_papers_settings():
    expected = {"decoder_rate": 3e-5, "batch_seconds": 384, "schedule": "cosine-delay"}
    assert resolve_recipe().model_dump(include=set(expected)) == expected


def test_a_small_base_gets_higher_learning_rates():
    assert resolve_recipe(statistics=TINY_ON_CPU).decoder_rate > 3 * resolve_recipe().decoder_rate


def test_a_small_base_or_a_time_limit_gets_smaller_batches():
    small_base_seconds = resolve_recipe(statistics=TINY_ON_CPU).batch_seconds
    assert small_base_seconds < resolve_recipe(minutes=10).batch_seconds < resolve_recipe().batch_seconds


def test_a_time_limit_decays_the_learning_rate_to_zero():
    assert compute_lr_factor(resolve_recipe(minutes=10), 500, 0.999, 1) < 0.01


@pytest.mark.parametrize("minutes", [None, 10])
@pytest.mark.parametrize("statistics", [LARGE_ON_GPU, TINY_ON_CPU])
@pytest.mark.parametrize(("recipe", "faithful"), [("auto", False), ("simple", False), ("full", False), ("full", True)])
def test_the_setup_config_agrees_with_the_resolved_config(recipe, faithful, statistics, minutes):
    setup_config = resolve_setup_config(recipe, faithful, minutes, statistics.device_type, {"keep": "'", "seed": 1})
    config = resolve_recipe(recipe, faithful, minutes, statistics, keep="'", seed=1)
    assert setup_config.model_dump() == config.model_dump(include=set(SetupConfig.model_fields))


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [("simple", {}, False), ("simple", {"ctc_weight": 1}, True), ("simple", {"alpha": 0.5}, True), ("full", {}, True)],
)
def test_text_is_used_by_a_tokenizer_text_steps_or_a_language_model(recipe, overrides, expected):
    assert is_text_used(recipe, overrides) == expected


def test_the_papers_schedule_warms_up_holds_and_decays():
    config = resolve_recipe(faithful=True)
    factors = [compute_lr_factor(config, step, 0.5, 0) for step in (99, 600, 5000, 9000)]
    assert factors == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("schedule", "final_factor"), [("cosine", 0), ("linear", 0), ("hold", 0), ("exponential", 0.95**6)]
)
def test_schedules_peak_after_the_warmup_and_then_decay(schedule, final_factor):
    config = resolve_recipe("simple", faithful=True, schedule=schedule)
    factors = [compute_lr_factor(config, step, step / 3000, step / 500) for step in range(3000)]
    assert factors[149] == pytest.approx(1, abs=0.02)
    assert factors[149:] == sorted(factors[149:], reverse=True)
    assert factors[-1] == pytest.approx(final_factor, abs=0.01)


def test_stages_are_in_order():
    config = resolve_recipe(text_stage_share=0.1)
    assert [get_stage(config, progress) for progress in (0, 0.5, 0.9)] == ["text", "multitask", "closing"]
