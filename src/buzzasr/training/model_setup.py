"""Build the parts of the model to train from the base: its tokenizer, its modules and its n-gram language model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from buzzasr.errors import BuzzError
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.lm.ngram import NgramLM
from buzzasr.models.base import AsrModel, ModelBundle
from buzzasr.models.embeddings import replace_tokenizer
from buzzasr.models.lora import add_lora_adapters, merge_lora_adapters
from buzzasr.models.serialization import load_bundle
from buzzasr.storage.schemas import Settings
from buzzasr.tokenizer.bpe import learn_character_merges, learn_merges
from buzzasr.tokenizer.layout import extend_vocabulary, find_used_token_ids, replace_vocabulary, select_active_token_ids
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.config import Config
from buzzasr.training.context import RunContext
from buzzasr.training.ctc_head_setup import create_ctc_head, merge_shared_rows
from buzzasr.training.dataset import TrainingData
from buzzasr.training.frozen_encoder import build_frozen_model, select_layers
from buzzasr.utils.logging import log

_EMBEDDING_INITIALIZATIONS: dict[str, Literal["stock", "mean", "romanised", "random"]] = {
    "stock": "stock",
    "warm": "mean",
    "extended": "mean",
    "romanised": "romanised",
    "random": "random",
}
# More text than this barely affects which merges are the most frequent.
_LINES_PER_TOKEN = 20
_SPACING_SAMPLE_CHARACTERS = 400_000
_SPACING_SAMPLE_TRANSCRIPTS = 300
# Spaces that agree with the text's add almost nothing to a sentence's negative log likelihood.
_MAX_NATS_PER_SPACE = 1.0


def load_base(context: RunContext) -> ModelBundle:
    """Load the base model onto the training device."""
    base = load_bundle(context.base_directory)
    if base.tokenizer:
        base.tokenizer.require_stock_layout(str(context.arguments.base))
    _require_applicable_settings(base, context.arguments.recipe, context.arguments.overrides)
    base.model.to(context.hardware.device)
    return base


def _require_applicable_settings(base: ModelBundle, recipe: str, overrides: Settings) -> None:
    if not base.model.decoder and recipe != "auto":
        raise BuzzError(f"The recipe {recipe} trains a decoder, and the base has none. Give --recipe auto.")
    for name in ("freeze_encoder", "encoder_layers", "cached_clips"):
        if base.model.decoder and overrides.get(name):
            raise BuzzError(f"{name} is for a CTC encoder, and the base has a decoder. Remove it from --set.")
    if overrides.get("freeze_encoder") and overrides.get("lora_rank"):
        raise BuzzError("lora_rank fine-tunes the encoder, and freeze_encoder forbids that. Remove one from --set.")


def train_tokenizer(
    context: RunContext, base_tokenizer: WhisperTokenizer | None, data: TrainingData, config: Config
) -> WhisperTokenizer | None:
    """Return the tokenizer that `config.tokenizer` specifies: `base_tokenizer`, or one with BPE merges from `data`."""
    if base_tokenizer is None or config.tokenizer == "stock":
        return base_tokenizer
    cache_key = [
        config.tokenizer == "extended",
        len(data.text_lines),
        config.vocabulary_size,
        config.pre_tokenizer,
        config.merges_from_transcripts,
        config.whole_characters,
        config.plain_targets,
    ]
    return WhisperTokenizer(
        context.compute_cached("tokenizer", cache_key, lambda: _learn_tokenizer(base_tokenizer, data, config).spec)
    )


def _learn_tokenizer(base_tokenizer: WhisperTokenizer, data: TrainingData, config: Config) -> WhisperTokenizer:
    text_lines = data.text_lines
    size = config.vocabulary_size
    transcripts = data.transcripts if config.merges_from_transcripts or not text_lines else []
    if config.whole_characters:
        stride = 1 + len(text_lines) // (_LINES_PER_TOKEN * size)
        merges = learn_character_merges([*text_lines[::stride], *transcripts], size, data.alphabet)
    else:
        merges = learn_merges([*text_lines, *transcripts], size, config.pre_tokenizer)
    if config.tokenizer == "extended":
        return extend_vocabulary(base_tokenizer, merges, [*text_lines, *data.transcripts])
    return replace_vocabulary(base_tokenizer, merges, size)


def count_text_tokens(tokenizer: WhisperTokenizer | None) -> int:
    return len(tokenizer.encodable_tokens) if tokenizer else 0


def build_trainable_bundle(
    context: RunContext, base: ModelBundle, tokenizer: WhisperTokenizer | None, data: TrainingData, config: Config
) -> ModelBundle:
    """Return `base` with `tokenizer` and the modules to train. They share tensor storage, so training alters `base`."""
    bundle = _replace_tokenizer(base, tokenizer, data, config) if tokenizer else base
    alphabet = data.alphabet if config.ctc_weight else ""
    model = bundle.model
    if not model.decoder:
        model = AsrModel(select_layers(model.encoder, config.encoder_layers), model.ctc_head, None)
    if config.freeze_encoder:
        model = build_frozen_model(context, model, data, config)
    model = build_trainable_model(model, alphabet, data.transcripts, config)
    return replace(bundle, model=model, short_context=config.short_context)


def _replace_tokenizer(
    base: ModelBundle, tokenizer: WhisperTokenizer, data: TrainingData, config: Config
) -> ModelBundle:
    if config.live_rows and config.tokenizer in ("stock", "extended"):
        other_texts = [utterance.text for utterance, _ in (*data.dev, *data.pseudo_labeled)]
        active_token_ids = select_active_token_ids(tokenizer, [*data.transcripts, *data.text_lines, *other_texts])
    else:
        active_token_ids = tokenizer.get_ids_without_fillers()
    return replace_tokenizer(
        base,
        tokenizer,
        initialization=_EMBEDDING_INITIALIZATIONS[config.tokenizer],
        active_token_ids=active_token_ids,
        required_token_ids=find_used_token_ids(tokenizer, data.transcripts),
        seed=config.seed,
    )


def build_trainable_model(base_model: AsrModel, alphabet: str, transcripts: Sequence[str], config: Config) -> AsrModel:
    """Return `base_model` with the CTC head, frozen parameters and LoRA adapters that `config` specifies."""
    # Without a CTC loss, the base's head would no longer match the encoder.
    head = create_ctc_head(base_model, alphabet, transcripts, config.shared_head_rows) if config.ctc_weight else None
    model = base_model.replace_ctc_head(head)
    if not config.train_convolutions:
        model.encoder.freeze_front_end()
    return add_lora_adapters(model, config.lora_rank, config.seed) if config.lora_rank else model


def build_inference_model(trained_model: AsrModel) -> AsrModel:
    """Return `trained_model` in evaluation mode, with its LoRA adapters and shared CTC rows merged into its weights."""
    model = merge_lora_adapters(trained_model)
    if model.ctc_head:
        model = model.replace_ctc_head(merge_shared_rows(model.ctc_head))
    return model.eval()


def build_language_model(base: ModelBundle, data: TrainingData, language_tokens: Mapping[str, str]) -> NgramLM:
    """Estimate a character n-gram model from `data`, unless the base has one from much more text of the language."""
    transcripts = list(dict.fromkeys(data.transcripts))
    base_lm = base.lm if next(iter(language_tokens)) in base.language_tokens else None
    if base_lm and not data.text_lines and base_lm.counts.sum() > 2 * sum(map(len, transcripts)):
        log.info("Keeping the base's n-gram model, which was estimated from more text than these transcripts.")
        return base_lm
    includes_spaces = not data.text_lines or is_spacing_consistent(transcripts, data.text_lines)
    if not includes_spaces:
        log.info("The transcripts and the text have different word spacing, so the n-gram model ignores spaces.")
    lines = list(dict.fromkeys([*transcripts, *data.text_lines]))
    return estimate_ngram_lm(lines, includes_spaces, public_line_count=len(transcripts))


def is_spacing_consistent(transcripts: Sequence[str], text_lines: Sequence[str]) -> bool:
    """Return whether an n-gram model of `text_lines` predicts the spaces of `transcripts`."""
    text_sample = text_lines[:: 1 + sum(map(len, text_lines)) // _SPACING_SAMPLE_CHARACTERS]
    transcript_sample = transcripts[:: 1 + len(transcripts) // _SPACING_SAMPLE_TRANSCRIPTS]
    score_with_spaces = estimate_ngram_lm(text_sample, True).score_lines(transcript_sample).sum()
    score_without_spaces = estimate_ngram_lm(text_sample, False).score_lines(transcript_sample).sum()
    space_count = max(len(transcript_sample), "".join(transcript_sample).count(" "))
    return bool(score_without_spaces - score_with_spaces <= _MAX_NATS_PER_SPACE * space_count)
