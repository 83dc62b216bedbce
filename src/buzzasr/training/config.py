"""Every setting of a run. `--set KEY=VALUE` overrides any of them."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from buzzasr.errors import BuzzError
from buzzasr.storage.schemas import ErrorRateName, Settings
from buzzasr.tokenizer.bpe import PreTokenizer
from buzzasr.tokenizer.layout import MIN_VOCABULARY_SIZE
from buzzasr.tokenizer.whisper import TEXT_TOKEN_COUNT

DEV_UTTERANCES = 300
DEFAULT_EPOCHS = 6
MAX_TEXT_LINES = 500_000

Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]


class SetupConfig(BaseModel):
    """The settings that `load_data` and `measure` need. Only `lora_rank` and `freeze_encoder` depend on the base."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    language_token: str | None = None
    train_on_held_out_audio: bool = False
    plain_targets: bool = False
    keep: str = ""
    text_lines: PositiveInt = MAX_TEXT_LINES
    lora_rank: NonNegativeInt = 0
    bfloat16_on_cpu: bool = True
    freeze_encoder: bool = False


class Config(SetupConfig):
    """All settings. Recipes supply those without a default. docs/settings.md explains each field.

    The field names are public, and are stored in `run.json`.
    """

    configuration: Literal["A", "B", "C"] = "A"
    seed: NonNegativeInt = 42

    tokenizer: Literal["stock", "warm", "romanised", "random", "extended"]
    vocabulary_size: Annotated[int, Field(ge=MIN_VOCABULARY_SIZE, le=TEXT_TOKEN_COUNT)] = TEXT_TOKEN_COUNT
    pre_tokenizer: PreTokenizer = "marks"
    merges_from_transcripts: bool = True
    whole_characters: bool = False
    live_rows: bool = True

    alpha: Fraction
    text_stage_share: Fraction = 0.0
    closing_stage_share: Fraction
    epochs: PositiveFloat = DEFAULT_EPOCHS
    max_steps: PositiveInt | None = None

    decoder_rate: NonNegativeFloat
    encoder_rate: NonNegativeFloat
    embedding_rate: NonNegativeFloat
    head_rate: NonNegativeFloat = 2e-3
    train_convolutions: bool = True
    schedule: Literal["cosine", "cosine-delay", "linear", "exponential", "hold"]
    decay: Fraction = 0.95
    warmup_steps: NonNegativeInt
    max_warmup_share: Fraction = 0.1
    weight_decay: NonNegativeFloat
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    max_gradient_norm: PositiveFloat = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    label_smoothing: Fraction = 0.0
    ctc_weight: NonNegativeFloat = 0.0
    shared_head_rows: bool = True
    encoder_layers: PositiveInt | None = None
    cached_clips: PositiveInt | None = None

    speed_change: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    gain_decibels: Annotated[float, Field(ge=0, le=60)] = 0.0
    noise_share: Fraction = 0.0
    babble_share: Fraction = 0.0
    reverb_share: Fraction = 0.0
    telephone_share: Fraction = 0.0
    codec_share: Fraction = 0.0
    augmentation_warmup_epochs: NonNegativeInt = 10
    masked_bins: Fraction = 0.0
    masked_time: Fraction = 0.0

    batch_seconds: PositiveFloat = 300
    batch_utterances: PositiveInt | None = None
    text_batch_lines: PositiveInt = 32
    micro_batch_seconds: PositiveFloat = 60
    gradient_checkpointing: bool = False
    compile: bool | Literal["auto"] = False

    short_context: bool = True
    packed_share: Fraction = 0.12
    padded_share: Fraction = 0.15
    timestamp_share: Fraction = 0.8
    prompt_share: Fraction = 0.3
    non_speech_share: Fraction = 0.02
    text_vectors: Annotated[int, Field(ge=1, le=1500)] = 4
    share_text_vectors: bool = True

    eval_every: PositiveInt = 100
    patience: PositiveInt
    select_by: Literal["cer", "wer", "loss"] = "cer"
    dev_utterances: PositiveInt | None = DEV_UTTERANCES
    decoding: Literal["auto", "greedy", "beam", "ctc", "paper"] = "greedy"
    ignore_spaces: bool = False
    checkpoint_seconds: NonNegativeFloat = 60

    @property
    def has_text_steps(self) -> bool:
        return self.alpha < 1 or self.text_stage_share > 0


def get_error_rate_name(select_by: str) -> ErrorRateName:
    """Return the error rate by which to compare models. Losses under different tokenizers are not comparable."""
    return "wer" if select_by == "wer" else "cer"


def parse_overrides(overrides: Mapping[str, Any]) -> Settings:
    """Validate the names of `overrides`, and convert their values, which may be strings, to their fields' types."""
    settings = {}
    for name, value in overrides.items():
        if name not in Config.model_fields:
            suggestions = difflib.get_close_matches(name, Config.model_fields, n=3, cutoff=0.5) or Config.model_fields
            raise BuzzError(f"There is no setting {name!r}. Did you mean one of: {', '.join(suggestions)}?")
        adapter: TypeAdapter[Any] = TypeAdapter(Config.model_fields[name].rebuild_annotation())
        try:
            settings[name] = adapter.validate_python(None if value in ("none", "None", "null") else value)
        except ValidationError as error:
            raise BuzzError(f"--set {name}={value}: {error.errors()[0]['msg']}.") from error
    return settings
