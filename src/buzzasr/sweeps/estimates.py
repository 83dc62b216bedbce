"""Estimate the compute time and disk space of a plan, without downloading data or weights."""

from pathlib import Path

from buzzasr.corpus.download import is_archive
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.splitting import PAPER_CAPS, estimate_durations
from buzzasr.errors import BuzzError
from buzzasr.sweeps.jobs import Job, JobRecord, LanguageData
from buzzasr.sweeps.plan import Plan
from buzzasr.training.recipes import plan_epochs
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import read_json
from buzzasr.utils.logging import log

# Width, encoder layers and decoder layers.
_WHISPER_DIMENSIONS = {
    "tiny": (384, 4, 4),
    "base": (512, 6, 6),
    "small": (768, 12, 12),
    "medium": (1024, 24, 24),
    "large-v2": (1280, 32, 32),
    "large-v3": (1280, 32, 32),
    "large-v3-turbo": (1280, 32, 4),
}
_VOCABULARY_SIZE = 52_000
# The typical size of a FLEURS language, which is assumed for every hub dataset.
_HUB_DATASET_HOURS = 10
_ARCHIVE_BYTES_PER_HOUR = 21e6
_FLAC_BYTES_PER_HOUR = 70e6
_FRAMES_PER_SECOND = 50
_TOKENS_PER_SECOND = 6
# Clips of 8 s are padded to windows of 30 s.
_PADDING_FACTOR = 3.75
# Half of an A100's peak, and two CPU cores.
_GPU_FLOP_PER_HOUR = 150e12 * 3600
_CPU_FLOP_PER_HOUR = 120e9 * 3600
# The size of a run's checkpoints and model, as a multiple of the weights.
_ACTIVE_RUN_SIZE_FACTOR = 9


class JobEstimate(JobRecord):
    """A job with the cost of all its epochs, although most runs stop early."""

    corpora: list[str]
    speech_hours: float
    petaflop: float
    gpu_hours: float
    cpu_hours: float
    weights_gb: float
    epochs: float


class CostEstimator:
    def __init__(self, plan: Plan, base: str, data: dict[str, LanguageData]) -> None:
        self._plan = plan
        self._data = data
        self._speech_hours = {code: _estimate_speech_hours(language_data) for code, language_data in data.items()}
        self._width, encoder_layer_count, decoder_layer_count = _read_dimensions(base)
        self._parameters_per_frame = (12 * encoder_layer_count + 2 * decoder_layer_count) * self._width**2
        self._parameters_per_token = 14 * decoder_layer_count * self._width**2
        parameter_count = self._parameters_per_frame + self._parameters_per_token + _VOCABULARY_SIZE * self._width
        self._weights_gb = 4 * parameter_count / 2**30

    def estimate_job(self, job: Job) -> JobEstimate:
        plan = self._plan
        speech_hours = sum(self._speech_hours[code] for code in job.languages)
        epochs = job.settings.get("epochs") or plan_epochs(
            job.recipe, plan.faithful, plan.minutes, speech_hours, self._width
        )
        frame_rate = _FRAMES_PER_SECOND * (_PADDING_FACTOR if plan.faithful else 1)
        # The forward and backward passes take 6 operations per parameter and position.
        encoder_flop_rate = 6 * frame_rate * self._parameters_per_frame
        decoder_flop_rate = 6 * _TOKENS_PER_SECOND * self._parameters_per_token
        flop = (encoder_flop_rate + decoder_flop_rate) * 3600 * speech_hours * epochs
        return {
            **job.to_record(),
            "corpora": self._data[job.language].corpora,
            "speech_hours": _round_significant(speech_hours),
            "petaflop": _round_significant(flop / 1e15),
            "gpu_hours": _round_significant(plan.minutes / 60 if plan.minutes else flop / _GPU_FLOP_PER_HOUR),
            "cpu_hours": _round_significant(plan.minutes / 60 if plan.minutes else flop / _CPU_FLOP_PER_HOUR),
            "weights_gb": _round_significant(self._weights_gb),
            "epochs": _round_significant(epochs),
        }

    def estimate_totals(self, jobs: list[JobEstimate]) -> dict[str, float]:
        """Return the compute of all `jobs`, the disk space of the finished sweep, and that of each active run."""
        model_count = len(jobs) if self._plan.keep_losers else len(self._data)
        audio_gb = sum(self._speech_hours.values()) * _FLAC_BYTES_PER_HOUR / 2**30
        totals = {
            "petaflop": sum(job["petaflop"] for job in jobs),
            "gpu_hours": sum(job["gpu_hours"] for job in jobs),
            "cpu_hours": sum(job["cpu_hours"] for job in jobs),
            "disk_gb": model_count * self._weights_gb + audio_gb,
            "disk_gb_for_each_running": _ACTIVE_RUN_SIZE_FACTOR * self._weights_gb,
        }
        return {name: round(total, 2) for name, total in totals.items()}


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")


def _read_dimensions(base: str) -> tuple[int, int, int]:
    if dimensions := _WHISPER_DIMENSIONS.get(base.removeprefix("openai/whisper-")):
        return dimensions
    config = read_json(resolve_model_directory(base, weights=False) / "config.json")
    config = config.get("audio_config", config)
    if "d_model" not in config and "num_hidden_layers" in config:
        # A Conformer layer has twice the weights of a transformer layer.
        layer_factor = 2 if "conv_depthwise_kernel_size" in config else 1
        return config["hidden_size"], layer_factor * config["num_hidden_layers"], 0
    return config.get("d_model", 384), config.get("encoder_layers", 4), config.get("decoder_layers", 4)


def _estimate_speech_hours(data: LanguageData) -> float:
    max_archive_hours = (PAPER_CAPS | data.read_options)["max_common_voice_hours"]
    hours = 0.0
    for path in map(Path, data.corpora):
        if not path.exists():
            hours += _HUB_DATASET_HOURS
        elif is_archive(path):
            hours += min(max_archive_hours, path.stat().st_size / _ARCHIVE_BYTES_PER_HOUR)
        else:
            try:
                corpus = load_corpus(path, data.language, data.read_options, ())
                hours += sum(estimate_durations(corpus.splits["train"])) / 3600
            except BuzzError as error:
                log.warning("%s", error)
    return min(hours, data.read_options.get("max_hours", hours))
