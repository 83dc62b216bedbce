"""The `auto` recipe: each setting is derived from a measurement, and reported with its reason."""

from dataclasses import dataclass

from buzzasr.storage.schemas import Settings
from buzzasr.training.config import Config
from buzzasr.training.recipes import (
    DatasetStatistics,
    compute_text_line_limit,
    compute_vocabulary_size,
    compute_width_factor,
    plan_epochs,
    select_compile_mode,
)

# Peak learning rates for a language that is new to the base: that for whisper-tiny, tuned on dev; that for the large
# models, near the paper's; and the exponent of `lr_scale`, which lowers it for a language that the base partly knows.
_LEARNING_RATES = {
    "decoder_rate": (1.5e-4, 3e-5, 1.0),
    "encoder_rate": (1.4e-4, 2e-5, 1.5),
    "embedding_rate": (3e-4, 3e-5, 1.5),
}
# The base CER from which its tokenizer is replaced, and from which it is replaced if it splits characters into bytes.
_REPLACE_TOKENIZER_CER = 60
_REPLACE_BYTE_LEVEL_TOKENIZER_CER = 15
# Seconds of training speech per second of validation speech, which is slightly slower to process.
_TRAIN_TO_VALIDATION_RATIO = 15
# Syllabaries such as Ethiopic are under this size, and do better without shared rows.
_LARGE_ALPHABET_SIZE = 600

_FIXED_SETTINGS: Settings = {
    "whole_characters": True,
    "train_convolutions": False,
    "patience": 8,
    "closing_stage_share": 0.15,
    "schedule": "hold",
    "warmup_steps": 50,
    "weight_decay": 0.01,
    "adam_beta2": 0.98,
    "speed_change": 0.1,
    "gain_decibels": 15,
    "noise_share": 0.3,
    "masked_bins": 0.1,
    "masked_time": 0.05,
}


@dataclass(frozen=True)
class Choice:
    settings: Settings
    reason: str

    def __str__(self) -> str:
        assignments = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.settings.items()
        )
        return f"{' '.join(assignments)}: {self.reason}"


def resolve_auto_recipe(
    statistics: DatasetStatistics,
    base_cer: float,
    text_character_count: int,
    minutes: float | None,
    base_settings: Settings,
    overrides: Settings,
) -> tuple[Config, list[Choice]]:
    """Return the config, and the choices that `overrides` did not replace.

    `base_cer` is in percent. `base_settings` are those that the model family and the device's memory require.
    """
    tokenizer_choice = _choose_tokenizer(statistics, base_cer)
    has_new_tokens = (tokenizer_choice.settings | overrides)["tokenizer"] != "stock"
    choices = [tokenizer_choice]
    if has_new_tokens:
        choices.append(_choose_vocabulary_size(statistics))
    choices += [
        _choose_text_share(statistics, text_character_count, has_new_tokens),
        choose_shared_head_rows(statistics),
        _choose_learning_rates(statistics, 100 if has_new_tokens else base_cer),
        choose_batch_size(statistics, minutes),
    ]
    settings = _FIXED_SETTINGS | base_settings
    settings["compile"] = select_compile_mode(statistics.device_type)
    settings["text_lines"] = compute_text_line_limit("auto", minutes, statistics.device_type)
    settings["decoding"] = "ctc" if minutes else "auto"
    return apply_choices(settings, choices, overrides)


def apply_choices(settings: Settings, choices: list[Choice], overrides: Settings) -> tuple[Config, list[Choice]]:
    """Return the config of `settings`, `choices` and `overrides`, and the choices that `overrides` did not replace."""
    if "lora_rank" in settings:
        choices = [*choices, Choice({"lora_rank": settings["lora_rank"]}, "full fine-tuning would not fit in memory")]
    applied_choices = []
    for choice in choices:
        settings = settings | choice.settings
        if applied_settings := {name: value for name, value in choice.settings.items() if name not in overrides}:
            applied_choices.append(Choice(applied_settings, choice.reason))
    return Config(**settings | overrides), applied_choices


def _choose_tokenizer(statistics: DatasetStatistics, base_cer: float) -> Choice:
    characters_per_token = statistics.characters_per_token
    evidence = (
        f"the base has a CER of {base_cer:.0f} on a dev sample, at {characters_per_token:.1f} characters per token"
    )
    if base_cer >= _REPLACE_TOKENIZER_CER:
        return Choice({"tokenizer": "romanised"}, f"{evidence}, so its token embeddings are of little use")
    if characters_per_token < 1 and base_cer >= _REPLACE_BYTE_LEVEL_TOKENIZER_CER:
        return Choice({"tokenizer": "romanised"}, f"{evidence}, so its tokenizer splits characters into bytes")
    return Choice({"tokenizer": "stock"}, f"{evidence}, so its token embeddings are worth keeping")


def _choose_vocabulary_size(statistics: DatasetStatistics) -> Choice:
    return Choice(
        {"vocabulary_size": compute_vocabulary_size(statistics)},
        f"a token must occur in several transcripts, and the {statistics.sentence_count:,} distinct ones have "
        f"{statistics.character_count:,} characters",
    )


def _choose_text_share(statistics: DatasetStatistics, text_character_count: int, has_new_tokens: bool) -> Choice:
    ratio = text_character_count / statistics.character_count
    if ratio < 1:
        return Choice({"alpha": 1.0}, "there is little text beyond the transcripts, and text steps would memorise it")
    token_kind = "new" if has_new_tokens else "pretrained"
    reason = f"there is {ratio:,.0f} times as much text as the transcripts have, for {token_kind} tokens"
    return Choice({"alpha": 0.75 if has_new_tokens else 0.85}, reason)


def choose_shared_head_rows(statistics: DatasetStatistics) -> Choice:
    is_large = statistics.alphabet_size > _LARGE_ALPHABET_SIZE
    coverage = "many are rare in the transcripts" if is_large else "each is frequent enough for its own row"
    return Choice({"shared_head_rows": is_large}, f"of {statistics.alphabet_size:,} characters, {coverage}")


def _choose_learning_rates(statistics: DatasetStatistics, base_cer: float) -> Choice:
    """Return peak learning rates and ctc_weight, scaled by base_cer / 90 clamped to [0.25, 1]."""
    lr_scale = min(1.0, max(0.25, base_cer / 90))
    width_factor = compute_width_factor(statistics.hidden_size)
    rates = {
        name: lr_scale**exponent * large_rate * (tiny_rate / large_rate) ** width_factor
        for name, (tiny_rate, large_rate, exponent) in _LEARNING_RATES.items()
    }
    task = "learns the language from scratch" if lr_scale == 1 else "partly knows the language, so needs lower rates"
    reason = f"the base has a hidden size of {statistics.hidden_size}, and {task}"
    return Choice(rates | {"ctc_weight": round(lr_scale, 2)}, reason)


def choose_batch_size(statistics: DatasetStatistics, minutes: float | None) -> Choice:
    train_seconds = statistics.train_seconds
    is_cpu = statistics.device_type == "cpu"
    if is_cpu:
        # 32 s is faster than 16 s and as good for joint decoding, but the decoder alone learns less per minute.
        batch_seconds = min(32.0, max(16.0, 2.5 * train_seconds / statistics.utterance_count))
    else:
        batch_seconds = min(400.0, max(60.0, train_seconds / 100))
    batch_seconds = round(batch_seconds, 1)
    validation_interval = min(1000, max(100, train_seconds / batch_seconds))
    if not minutes:
        validation_interval = max(
            validation_interval, _TRAIN_TO_VALIDATION_RATIO * statistics.dev_seconds / batch_seconds
        )
    settings = {
        "batch_seconds": batch_seconds,
        "text_batch_lines": max(8, round(2 * batch_seconds * statistics.utterance_count / train_seconds)),
        "epochs": plan_epochs("auto", False, minutes, train_seconds / 3600, statistics.hidden_size),
        "eval_every": round(validation_interval),
    }
    return Choice(settings, f"{train_seconds / 3600:.2f} hours of speech, on the {'CPU' if is_cpu else 'GPU'}")
