"""The paper's recipes as data, and their adaptation to the base model, the dataset and the time limit."""

import importlib.util
import math
from dataclasses import dataclass

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.errors import BuzzError
from buzzasr.storage.schemas import Settings
from buzzasr.tokenizer.layout import MIN_VOCABULARY_SIZE
from buzzasr.tokenizer.whisper import TEXT_TOKEN_COUNT
from buzzasr.training.config import DEFAULT_EPOCHS, MAX_TEXT_LINES, Config, SetupConfig

RECIPES = ("auto", "simple", "full")

_LEARNING_RATE_NAMES = ("decoder_rate", "encoder_rate", "embedding_rate")
_LARGE_HIDDEN_SIZE = 1280
_TINY_HIDDEN_SIZE = 384
# Multipliers of those rates for whisper-tiny, tuned on dev. With much larger ones, the decoder ignores the audio.
_TINY_LR_FACTORS = {"new tokens": (5, 33, 10), "unfamiliar script": (23, 50, 30), "familiar script": (10, 15, 10)}
# Under this, the base tokenizes a language mostly into single letters or bytes.
_FAMILIAR_CHARACTERS_PER_TOKEN = 1.2


def _create_simple_settings(rate: float, accumulation_steps: int, weight_decay: float) -> Settings:
    return {
        "tokenizer": "stock",
        "alpha": 1.0,
        "closing_stage_share": 0.0,
        "decoder_rate": rate,
        "encoder_rate": 0.3 * rate,
        "embedding_rate": rate,
        "batch_utterances": 2 * accumulation_steps,
        "text_batch_lines": 2 * accumulation_steps,
        "schedule": "cosine",
        "warmup_steps": 150,
        "weight_decay": weight_decay,
        "patience": 3,
    }


def _create_full_settings(decoder_rate: float, embedding_rate: float) -> Settings:
    return {
        "tokenizer": "warm",
        "alpha": 0.5,
        "closing_stage_share": 0.2,
        "decoder_rate": decoder_rate,
        "encoder_rate": 3e-6,
        "embedding_rate": embedding_rate,
        "batch_utterances": 32,
        "text_batch_lines": 32,
        "schedule": "cosine-delay",
        "warmup_steps": 200,
        "weight_decay": 0.01,
        "patience": 5,
    }


# Table 3 of the paper, by recipe and configuration.
_PAPER_SETTINGS = {
    "simple": {
        "A": _create_simple_settings(6.48e-6, 16, 4.35e-5),
        "B": _create_simple_settings(2e-5, 32, 4e-5),
        "C": _create_simple_settings(3.24e-6, 16, 4.35e-5),
    },
    "full": {
        "A": _create_full_settings(3e-5, 3e-5),
        "B": _create_full_settings(1e-5, 3e-5),
        "C": _create_full_settings(2e-5, 2e-5),
    },
}

_FAITHFUL_SETTINGS: Settings = {
    "pre_tokenizer": "whisper",
    "merges_from_transcripts": False,
    "live_rows": False,
    "plain_targets": True,
    "max_warmup_share": 1.0,
    "micro_batch_seconds": 2 * WINDOW_SECONDS,
    "short_context": False,
    "packed_share": 0.0,
    "timestamp_share": 0.0,
    "non_speech_share": 0.0,
    "text_vectors": 1500,
    "share_text_vectors": False,
    "select_by": "wer",
    "dev_utterances": None,
    "decoding": "paper",
}


@dataclass(frozen=True)
class DatasetStatistics:
    """The properties of the training data, the base model and the device from which recipes derive settings."""

    hidden_size: int
    device_type: str
    utterance_count: int
    train_seconds: float
    sentence_count: int
    """The number of distinct training transcripts."""
    character_count: int
    """The total length of the distinct training transcripts."""
    alphabet_size: int
    characters_per_token: float
    """With the base's tokenizer."""
    dev_seconds: float = 0.0
    """The duration of the dev sample that validation uses."""


def select_recipe(recipe: str | None, faithful: bool, overrides: Settings) -> str:
    """Validate `recipe`, or return the default: `auto`, unless an option of the paper's recipes is given."""
    has_paper_option = faithful or "configuration" in overrides
    if not recipe:
        return "full" if has_paper_option else "auto"
    if recipe not in RECIPES:
        raise BuzzError(f"There is no recipe {recipe!r}. Use one of: {', '.join(RECIPES)}.")
    if recipe == "auto" and has_paper_option:
        raise BuzzError("--faithful and `configuration` belong to the paper's recipes. Give --recipe simple or full.")
    return recipe


def resolve_setup_config(
    recipe: str, faithful: bool, minutes: float | None, device_type: str, overrides: Settings
) -> SetupConfig:
    """Return the settings that are needed before anything is measured."""
    defaults: Settings = {"text_lines": compute_text_line_limit(recipe, minutes, device_type)}
    settings = (_FAITHFUL_SETTINGS if faithful else defaults) | overrides
    return SetupConfig(**{name: value for name, value in settings.items() if name in SetupConfig.model_fields})


def resolve_paper_recipe(
    recipe: str,
    faithful: bool,
    minutes: float | None,
    statistics: DatasetStatistics,
    base_settings: Settings,
    overrides: Settings,
) -> Config:
    """Return the config of the recipe `simple` or `full`.

    Each of these overrides the previous one: the paper's settings; `base_settings`, which the model family and the
    device's memory require; the settings of `faithful`, or else those adapted to `statistics`; and `overrides`.
    """
    paper_settings = _get_paper_settings(recipe, overrides)
    settings = paper_settings | base_settings
    if faithful:
        return Config(**settings | _FAITHFUL_SETTINGS | overrides)
    batch_seconds = paper_settings["batch_utterances"] * statistics.train_seconds / statistics.utterance_count
    settings |= {
        "batch_utterances": None,
        "batch_seconds": round(batch_seconds, 1),
        "vocabulary_size": compute_vocabulary_size(statistics),
        "compile": select_compile_mode(statistics.device_type),
        "text_lines": compute_text_line_limit(recipe, minutes, statistics.device_type),
    }
    if _needs_adaptation(minutes, statistics.hidden_size):
        settings |= _adapt_settings(recipe, settings, minutes, statistics)
    if "decoder_rate" in overrides and recipe == "simple":
        # This recipe has one learning rate, to which the other two are proportional.
        ratio = overrides["decoder_rate"] / settings["decoder_rate"]
        settings |= {name: settings[name] * ratio for name in _LEARNING_RATE_NAMES}
    return Config(**settings | overrides)


def is_text_used(recipe: str, overrides: Settings) -> bool:
    """Return whether a run uses text, for its tokenizer, text-only steps or n-gram model. `auto` always measures it."""
    if recipe == "auto":
        return True
    config = Config(**_get_paper_settings(recipe, overrides) | overrides)
    return config.tokenizer != "stock" or config.has_text_steps or config.ctc_weight > 0


def plan_epochs(recipe: str, faithful: bool, minutes: float | None, hours: float, hidden_size: int) -> int:
    """Return the default of the setting `epochs`, for `hours` of training speech and a base of `hidden_size`."""
    if recipe == "auto":
        # A small corpus needs many epochs, and augmentation makes each differ.
        return 100 if minutes else round(min(30, max(6, 30 / math.sqrt(max(hours, 1e-9)))))
    if faithful or not _needs_adaptation(minutes, hidden_size):
        return DEFAULT_EPOCHS
    return 30 if minutes else 12


def compute_text_line_limit(recipe: str, minutes: float | None, device_type: str) -> int:
    """Return the default of the setting `text_lines`: as many as can be processed within the time limit."""
    if not minutes:
        return MAX_TEXT_LINES
    paper_lines_per_minute = 2000 if device_type == "cpu" else 20_000
    lines_per_minute = 10_000 if recipe == "auto" else paper_lines_per_minute
    return round(min(MAX_TEXT_LINES, max(5000, minutes * lines_per_minute)))


def compute_vocabulary_size(statistics: DatasetStatistics) -> int:
    """Return a size at which each token occurs in several distinct transcripts."""
    return min(TEXT_TOKEN_COUNT, MIN_VOCABULARY_SIZE + statistics.alphabet_size + statistics.character_count // 200)


def select_compile_mode(device_type: str) -> bool | str:
    """Return the default of the setting `compile`. With "auto", the trainer decides from the measured speed."""
    return "auto" if device_type == "cuda" and importlib.util.find_spec("triton") else False


def compute_width_factor(hidden_size: int) -> float:
    """Interpolate logarithmically from 0 at the hidden size of the large models to 1 at that of whisper-tiny."""
    return min(1.0, math.log(_LARGE_HIDDEN_SIZE / hidden_size, _LARGE_HIDDEN_SIZE / _TINY_HIDDEN_SIZE))


def _get_paper_settings(recipe: str, overrides: Settings) -> Settings:
    return _PAPER_SETTINGS[recipe][overrides.get("configuration", "A")]


def _needs_adaptation(minutes: float | None, hidden_size: int) -> bool:
    """The paper's settings are for large-v3 and hours of GPU time."""
    return bool(minutes) or hidden_size < _LARGE_HIDDEN_SIZE


def _adapt_settings(recipe: str, settings: Settings, minutes: float | None, statistics: DatasetStatistics) -> Settings:
    """Return higher learning rates, smaller batches and more epochs, for a smaller base or a time limit."""
    if recipe == "full":
        lr_factors = _TINY_LR_FACTORS["new tokens"]
    elif statistics.characters_per_token >= _FAMILIAR_CHARACTERS_PER_TOKEN:
        lr_factors = _TINY_LR_FACTORS["familiar script"]
    else:
        lr_factors = _TINY_LR_FACTORS["unfamiliar script"]
    width_factor = compute_width_factor(statistics.hidden_size)
    learning_rates = {
        name: settings[name] * factor**width_factor
        for name, factor in zip(_LEARNING_RATE_NAMES, lr_factors, strict=True)
    }
    train_seconds = statistics.train_seconds
    max_batch_seconds = 16 if statistics.device_type == "cpu" else max(60, train_seconds / 100)
    batch_seconds = min(settings["batch_seconds"], max_batch_seconds)
    steps_per_epoch = train_seconds / batch_seconds
    return learning_rates | {
        "batch_seconds": round(batch_seconds, 1),
        "text_batch_lines": max(4, round(batch_seconds * statistics.utterance_count / train_seconds)),
        "schedule": "hold",
        "closing_stage_share": 0.2,
        "adam_beta2": 0.98,
        "epochs": plan_epochs(recipe, False, minutes, train_seconds / 3600, statistics.hidden_size),
        # The paper's early stopping waits about one epoch per unit of `patience`, which is more steps here.
        "patience": math.ceil(settings["patience"] * max(1, steps_per_epoch / 100 / settings["alpha"])),
    }
