"""The `measure` and `resolve_config` stages. A resumed run replaces both with `load_resolved_config`."""

from dataclasses import dataclass
from statistics import fmean

from buzzasr.decoding.types import DecodingOptions
from buzzasr.errors import BuzzError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import select_language_token
from buzzasr.models.adapter import AdaptedEncoder
from buzzasr.models.base import ModelBundle
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import RunRecord, Settings
from buzzasr.tokenizer.metrics import measure_tokenizer
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.auto_recipe import Choice, resolve_auto_recipe
from buzzasr.training.config import DEV_UTTERANCES, Config
from buzzasr.training.context import RunContext
from buzzasr.training.ctc_recipe import resolve_ctc_recipe
from buzzasr.training.dataset import TrainingData
from buzzasr.training.frozen_encoder import cache_encoder_states
from buzzasr.training.memory import plan_memory
from buzzasr.training.model_setup import train_tokenizer
from buzzasr.training.recipes import DatasetStatistics, resolve_paper_recipe
from buzzasr.training.samplers import create_rng
from buzzasr.training.validation import estimate_base_cer


@dataclass(frozen=True)
class Measurements:
    statistics: DatasetStatistics
    language_tokens: dict[str, str]
    """The base's token for each language, the main language first."""
    memory_settings: Settings
    """The settings with which training fits in the device's memory."""
    base_cer: float | None
    """An estimate on dev, in percent. Only the `auto` recipe needs it."""


@dataclass(frozen=True)
class ResolvedConfig:
    """The decisions that are made when a run starts, and stored in its directory."""

    config: Config
    choices: list[str]
    """The settings that the `auto` recipe chose, with their reasons."""
    language_tokens: dict[str, str]
    tokenizer: WhisperTokenizer | None
    """None for a model without a decoder."""


def measure(context: RunContext, base: ModelBundle, data: TrainingData) -> Measurements:
    """Measure the data, the base model and the device's memory."""
    config = context.setup_config
    is_auto = context.arguments.recipe == "auto"
    language_tokens = _select_language_tokens(context, base, data)
    memory_settings: Settings = {}
    if not _should_freeze_encoder(context, base):
        lora_rank = config.lora_rank if "lora_rank" in config.model_fields_set else None
        memory_settings = plan_memory(base.model, context.hardware, lora_rank, is_auto, context.distributed.world_size)
    base_cer = estimate_base_cer(base, context.hardware, data.dev, context.store, language_tokens) if is_auto else None
    return Measurements(_compute_statistics(context, base, data), language_tokens, memory_settings, base_cer)


def resolve_config(
    context: RunContext, base: ModelBundle, data: TrainingData, measurements: Measurements
) -> ResolvedConfig:
    """Apply the recipe and the user's overrides to `measurements`, and train the tokenizer that they specify."""
    arguments = context.arguments
    statistics = measurements.statistics
    base_settings = {**base.model.family.training_defaults, **measurements.memory_settings}
    if data.pseudo_labeled:
        # A student learns more than its teacher knows only from audio that is harder than what the teacher heard.
        base_settings["augmentation_warmup_epochs"] = 0
    overrides = arguments.overrides
    choices: list[Choice] = []
    if measurements.base_cer is None:
        config = resolve_paper_recipe(
            arguments.recipe, arguments.faithful, arguments.minutes, statistics, base_settings, overrides
        )
    elif not base.model.decoder:
        encoder = base.model.encoder
        # A trained adapter expects the layers that it was trained on.
        layer_count = 0 if isinstance(encoder, AdaptedEncoder) else len(encoder.get_layers())
        is_frozen = _should_freeze_encoder(context, base)
        config, choices = resolve_ctc_recipe(
            statistics, measurements.base_cer, layer_count, is_frozen, arguments.minutes, base_settings, overrides
        )
        if is_frozen:
            config = cache_encoder_states(context, base.model, data, config)
    else:
        text_character_count = sum(map(len, data.text_lines))
        config, choices = resolve_auto_recipe(
            statistics, measurements.base_cer, text_character_count, arguments.minutes, base_settings, overrides
        )
    tokenizer = train_tokenizer(context, base.tokenizer, data, config)
    return ResolvedConfig(config, list(map(str, choices)), measurements.language_tokens, tokenizer)


def load_resolved_config(run: RunDirectory, record: RunRecord, base: ModelBundle) -> ResolvedConfig:
    """Return the decisions of the unfinished `run`, whose `run.json` is `record`."""
    tokenizer = WhisperTokenizer.load(run.tokenizer_directory) if base.tokenizer else None
    return ResolvedConfig(Config(**record["config"]), record["choices"], record["language_tokens"], tokenizer)


def _should_freeze_encoder(context: RunContext, base: ModelBundle) -> bool:
    """By default, a CTC encoder is fine-tuned only with CUDA or with `lora_rank`."""
    config = context.setup_config
    if "freeze_encoder" in config.model_fields_set:
        return config.freeze_encoder
    return not (base.model.decoder or context.hardware.is_cuda or config.lora_rank)


def _compute_statistics(context: RunContext, base: ModelBundle, data: TrainingData) -> DatasetStatistics:
    sentences = set(data.transcripts)
    tokenizer_metrics = measure_tokenizer(base.tokenizer, list(sentences)) if base.tokenizer else None
    return DatasetStatistics(
        hidden_size=base.model.encoder.width,
        device_type=context.hardware.device.type,
        utterance_count=len(data.train) + len(data.pseudo_labeled),
        train_seconds=data.train_seconds + sum(audio.seconds for _, audio in data.pseudo_labeled),
        sentence_count=len(sentences),
        character_count=sum(map(len, sentences)),
        alphabet_size=len(set().union(*sentences)),
        characters_per_token=tokenizer_metrics.characters_per_token if tokenizer_metrics else 1,
        dev_seconds=min(len(data.dev), DEV_UTTERANCES) * fmean(audio.seconds for _, audio in data.dev),
    )


def _select_language_tokens(context: RunContext, base: ModelBundle, data: TrainingData) -> dict[str, str]:
    main_language = context.arguments.language.code
    requested_token = context.setup_config.language_token
    known_tokens = base.tokenizer.language_ids if base.tokenizer else {}
    if requested_token and requested_token not in known_tokens:
        raise BuzzError(
            f"{context.arguments.base} has no language token {requested_token!r}. "
            f"Use one of: {', '.join(sorted(known_tokens))}."
        )
    utterances = data.train + data.dev
    create_rng(0, "detection").shuffle(utterances)
    languages = [utterance.language for utterance, _ in utterances]
    if main_language not in languages:
        raise BuzzError(f"No utterance is in the language {main_language}. Give --language a language of the corpus.")
    driver = DecodingDriver(TorchBackend(base, context.hardware), DecodingOptions())
    tokens = {main_language: requested_token} if requested_token else {}
    for language in [main_language, *languages]:
        if language not in tokens:
            clips = (context.store.read(audio) for utterance, audio in utterances if utterance.language == language)
            tokens[language] = select_language_token(driver, language, clips)
    return tokens
