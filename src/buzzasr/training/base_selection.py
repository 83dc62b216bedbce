"""Choose the base model when the user names none."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from buzzasr.audio import WINDOW_SAMPLES, Samples
from buzzasr.corpus.splitting import estimate_durations
from buzzasr.corpus.types import Utterance
from buzzasr.corpus.validation import load_samples
from buzzasr.decoding.types import DecodingOptions
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import load_backend
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import score_clips, select_language_token
from buzzasr.metrics.error_rates import compute_scores
from buzzasr.models.device import GB, Hardware
from buzzasr.models.quantization import measure_inference_flops
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.text.languages import Language
from buzzasr.training.context import TrainArguments
from buzzasr.training.frozen_encoder import ENCODING_FRACTION
from buzzasr.training.samplers import create_rng
from buzzasr.training.self_training import FIRST_ROUND_SHARE

ENCODER_BASE = "facebook/w2v-bert-2.0"

_DOWNLOAD_GB = {
    ENCODER_BASE: 2.3,
    "openai/whisper-tiny": 0.15,
    "openai/whisper-base": 0.3,
    "openai/whisper-small": 1.0,
    "openai/whisper-large-v3-turbo": 1.6,
    "openai/whisper-large-v3": 3.1,
}
# The matrix operations of its first 16 layers for each second of audio, and their share of the encoder's time.
_ENCODER_FLOPS_PER_SECOND = 39e9
_MATRIX_TIME_FRACTION = 0.8
_MIN_ENCODER_MEMORY = 6 * GB
# With less training speech than this, the encoder has not been compared with Whisper.
_MIN_ENCODER_MINUTES = 10
_DEV_MINUTES = 4
# Below this CER, whisper-tiny has learned the language from far more speech than an adapter could.
_FAMILIAR_CER = 20
_PROBED_UTTERANCES = 4
# It bounds the time of a repetition loop. Whisper writes a language that it knows with fewer tokens.
_MAX_PROBE_TOKENS = 150
# Settings that apply only to a model with a decoder, or to fine-tuning.
_WHISPER_SETTINGS = frozenset(
    {"language_token", "tokenizer", "vocabulary_size", "alpha", "text_stage_share", "decoding", "ctc_weight"}
    | {"decoder_rate", "encoder_rate", "embedding_rate", "lora_rank"}
)


@dataclass(frozen=True)
class BaseChoice:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"The base is {self.name}, a download of {_DOWNLOAD_GB[self.name]} GB: {self.reason}."


def find_stored_base(run: RunDirectory, overwrite: bool) -> str | None:
    """Return the base of the run that the command would resume or has finished, if it could be a default one."""
    for directory in (run.replacement, run) if overwrite else (run,):
        record = directory.read_record() if directory.record_path.is_file() else None
        is_continued = record and (not overwrite or (record["overwrite"] and not directory.has_results))
        if record and is_continued and record["request"]["base"] in _DOWNLOAD_GB:
            return record["request"]["base"]
    return None


def choose_base(arguments: TrainArguments, hardware: Hardware) -> BaseChoice:
    """Return w2v-BERT where a CPU can use it well, and otherwise the largest Whisper that the device can train."""
    recipe = arguments.recipe
    language = arguments.language
    whisper = hardware.choose_default_base(allow_lora=recipe == "auto")
    if hardware.device.type != "cpu":
        return BaseChoice(whisper, f"it is the largest Whisper that {hardware.describe_device()} can train")
    if recipe != "auto":
        return BaseChoice(whisper, f"the recipe {recipe} trains a Whisper, and a larger one is slow on a CPU")
    if arguments.teachers:
        return BaseChoice(whisper, "the student of a teacher should be small and fast")
    if whisper_settings := sorted(_WHISPER_SETTINGS & arguments.overrides.keys()):
        return BaseChoice(whisper, f"the setting {whisper_settings[0]} is for fine-tuning a Whisper")
    utterances = arguments.corpus.splits["train"]
    speech_minutes = sum(estimate_durations(utterances)) / 60
    if speech_minutes < _MIN_ENCODER_MINUTES:
        return BaseChoice(whisper, f"there are under {_MIN_ENCODER_MINUTES} minutes of speech")
    if hardware.get_free_memory() < _MIN_ENCODER_MEMORY:
        return BaseChoice(whisper, f"the more accurate {ENCODER_BASE} needs {_MIN_ENCODER_MEMORY // GB} GB of memory")
    speed = _MATRIX_TIME_FRACTION * measure_inference_flops() / _ENCODER_FLOPS_PER_SECOND
    required_minutes = (_MIN_ENCODER_MINUTES + _DEV_MINUTES) / speed / ENCODING_FRACTION
    if arguments.unlabeled_files:
        required_minutes /= FIRST_ROUND_SHARE
    if arguments.minutes and arguments.minutes < required_minutes:
        required_option = f"--minutes {math.ceil(required_minutes)}"
        return BaseChoice(whisper, f"on this machine, the more accurate {ENCODER_BASE} needs {required_option}")
    if language.own_token and (cer := _probe_cer(whisper, utterances, language)) < _FAMILIAR_CER:
        return BaseChoice(whisper, f"it already knows {language.name}, with a CER of {cer:.0f} on a few utterances")
    return BaseChoice(
        ENCODER_BASE,
        f"it is the most accurate on a CPU. It encodes about {speed:.1f} s of audio a second here, in training and in "
        f"recognition. For a faster model, give --base {whisper}",
    )


def _probe_cer(model: str, utterances: Sequence[Utterance], language: Language) -> float:
    """Return the CER of `model` on a few of `utterances`, or 100 if none of them can be scored."""
    sample = [row for row in utterances if row.language == language.code and row.text and not row.fault]
    clips: list[tuple[Utterance, Samples]] = []
    for utterance in create_rng(0, "base").sample(sample, min(len(sample), _PROBED_UTTERANCES)):
        with suppress(BuzzError):
            samples = load_samples(utterance)
            if len(samples) <= WINDOW_SAMPLES:
                clips.append((utterance, samples))
    if not clips:
        return 100
    driver = DecodingDriver(load_backend(model, "cpu"), DecodingOptions(max_tokens=_MAX_PROBE_TOKENS))
    token = select_language_token(driver, language.code, (samples for _, samples in clips))
    return compute_scores(score_clips(driver, clips, {language.code: token}, ignore_spaces=True)).cer
