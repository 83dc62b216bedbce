"""Train on a frozen encoder: compute its states once for each clip, and put a new adapter on top of it."""

import math
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence

import torch

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.errors import BuzzError
from buzzasr.models.adapter import AdaptedEncoder, ConvAdapter, get_backbone
from buzzasr.models.base import AsrModel, SpeechEncoder, copy_modules
from buzzasr.models.device import GB
from buzzasr.models.state_cache import BYTES_PER_VALUE, StateCache
from buzzasr.models.torch_backend import create_worker_pool
from buzzasr.training.augmentation import render_window
from buzzasr.training.comparison import MIN_COMPARED_UTTERANCES
from buzzasr.training.config import Config
from buzzasr.training.context import RunContext
from buzzasr.training.dataset import TrainingData, create_ctc_clips
from buzzasr.training.samplers import list_cached_examples
from buzzasr.training.validation import shuffle_dev
from buzzasr.utils.concurrency import prefetch
from buzzasr.utils.logging import log, track_progress

# Fractions of the remaining time. Training the adapter takes the rest.
ENCODING_FRACTION = 0.7
# A base with a head has yet to be scored, which runs its own encoder.
_SCORED_BASE_FRACTION = 0.45
_DEV_FRACTION = 0.1
_MIN_DEV_UTTERANCES = MIN_COMPARED_UTTERANCES
_MIN_TRAINING_CLIPS = 10
# Each copy of the training speech after the first is augmented.
_TIMED_COPY_COUNT = 4
_UNTIMED_COPY_COUNT = 2
_STANDARDIZATION_CLIPS = 100
_RESERVED_DISK_BYTES = 3 * GB


def select_layers(encoder: SpeechEncoder, layer_count: int | None) -> SpeechEncoder:
    """Return a copy of `encoder` with only its first `layer_count` layers, or with all for None."""
    available_count = len(encoder.get_layers())
    if layer_count and layer_count > available_count:
        raise BuzzError(f"encoder_layers is {layer_count}, and the base has {available_count}. Give at most that.")
    selected = copy_modules(encoder)
    del selected.get_layers()[layer_count or available_count :]
    return selected


def cache_encoder_states(context: RunContext, base_model: AsrModel, data: TrainingData, config: Config) -> Config:
    """Encode dev and the training clips, and return `config` with the numbers of them that time and disk allowed."""
    backbone = get_backbone(select_layers(base_model.encoder, config.encoder_layers))
    cache = StateCache(backbone, context.hardware, context.state_cache_directory)
    cache.directory.mkdir(parents=True, exist_ok=True)
    clips = create_ctc_clips(data)
    is_timed = context.budget.limit_seconds is not None
    max_count = config.cached_clips or len(clips) * (_TIMED_COPY_COUNT if is_timed else _UNTIMED_COPY_COUNT)
    examples = list_cached_examples(clips, config, max_count)
    bytes_per_second = BYTES_PER_VALUE * backbone.width * SAMPLE_RATE / backbone.samples_per_frame
    if not is_timed:
        _require_disk_space(cache, bytes_per_second * sum(example.length for example in examples) / SAMPLE_RATE)

    def get_deadline(fraction: float, setting: str) -> float:
        is_fixed = setting in context.arguments.overrides
        return math.inf if is_fixed else time.monotonic() + fraction * context.budget.get_remaining_seconds()

    deadline = get_deadline(_SCORED_BASE_FRACTION if base_model.ctc_head else ENCODING_FRACTION, "cached_clips")
    dev = shuffle_dev(data.dev)[: config.dev_utterances]
    if is_timed:
        required_clips = [audio for _, audio in dev[:_MIN_DEV_UTTERANCES]]
        required_clips += [example.segments[0].clip.audio for example in examples[:_MIN_TRAINING_CLIPS]]
        _require_encoding_time(context, cache, required_clips)
    dev_windows = (context.store.read(audio) for _, audio in dev)
    dev_deadline = get_deadline(_DEV_FRACTION, "dev_utterances")
    dev_count = _encode_windows(context, cache, dev_windows, len(dev), _MIN_DEV_UTTERANCES, dev_deadline, "dev")
    windows = (render_window(example, context.store.read, config) for example in examples)
    clip_count = _encode_windows(context, cache, windows, len(examples), _MIN_TRAINING_CLIPS, deadline, "train")
    if clip_count < len(clips):
        log.warning("Only %d of the %d training clips are encoded. Raise --minutes to use all.", clip_count, len(clips))
    return config.model_copy(update={"dev_utterances": dev_count, "cached_clips": clip_count})


def build_frozen_model(context: RunContext, base_model: AsrModel, data: TrainingData, config: Config) -> AsrModel:
    """Return a model that reads its backbone's states from the cache. It keeps an adapter that has been trained."""
    encoder = base_model.encoder
    backbone = get_backbone(encoder).requires_grad_(False)
    cache = StateCache(backbone, context.hardware, context.state_cache_directory)
    if isinstance(encoder, AdaptedEncoder):
        return AsrModel(AdaptedEncoder(backbone, encoder.adapter, cache), base_model.ctc_head, None)
    torch.manual_seed(config.seed)
    adapter = ConvAdapter(backbone.width)
    examples = list_cached_examples(
        create_ctc_clips(data), config, min(config.cached_clips or 1, _STANDARDIZATION_CLIPS)
    )
    adapter.fit_standardization(
        [cache.get_states(render_window(example, context.store.read, config)) for example in examples]
    )
    return AsrModel(AdaptedEncoder(backbone, adapter.to(context.hardware.device), cache), None, None)


def _encode_windows(
    context: RunContext,
    cache: StateCache,
    windows: Iterable[Samples],
    total: int,
    min_count: int,
    deadline: float,
    split: str,
) -> int:
    """Store the states of `windows` and return their number. After `min_count`, stop at `deadline` or a full disk."""
    sample_counts: list[int] = []

    def select_windows() -> Iterator[Samples]:
        for window in windows:
            has_disk_space = shutil.disk_usage(cache.directory).free > _RESERVED_DISK_BYTES
            if len(sample_counts) >= min_count and not (has_disk_space and time.monotonic() < deadline):
                return
            sample_counts.append(len(window))
            yield window

    start_time = time.monotonic()
    with create_worker_pool(context.hardware) as pool:
        futures = (pool.submit(cache.store_states, window) for window in select_windows())
        for future in track_progress(prefetch(futures, pool.worker_count), f"Encoding {split}", total):
            future.result()
    audio_seconds = sum(sample_counts) / SAMPLE_RATE
    elapsed_seconds = time.monotonic() - start_time
    log.info(
        "Encoded %d %s clips, %.1f minutes, in %.0f s.", len(sample_counts), split, audio_seconds / 60, elapsed_seconds
    )
    return len(sample_counts)


def _require_encoding_time(context: RunContext, cache: StateCache, clips: Sequence[StoredAudio]) -> None:
    """Time the second of `clips`, which are the fewest that a run needs, and raise `BuzzError` if they cannot fit."""
    cache.store_states(context.store.read(clips[0]))
    start_time = time.monotonic()
    cache.store_states(context.store.read(clips[1]))
    required_seconds = (time.monotonic() - start_time) * sum(clip.length for clip in clips[2:]) / clips[1].length
    missing_seconds = required_seconds / ENCODING_FRACTION - context.budget.get_remaining_seconds()
    if missing_seconds > 0:
        raise BuzzError(
            f"Encoding just {len(clips)} clips takes about {required_seconds:.0f} s on this machine. "
            f"Raise --minutes by at least {math.ceil(missing_seconds / 60)}, or give a smaller --base."
        )


def _require_disk_space(cache: StateCache, state_bytes: float) -> None:
    cached_bytes = sum(path.stat().st_size for path in cache.directory.glob("*.npy"))
    required_bytes = state_bytes - cached_bytes + _RESERVED_DISK_BYTES
    free_bytes = shutil.disk_usage(cache.directory).free
    if required_bytes > free_bytes:
        raise BuzzError(
            f"The encoder's states and the model need {required_bytes / GB:.1f} GB, and the disk of {cache.directory} "
            f"has {free_bytes / GB:.1f} GB free. Free disk space, or give a --cache on another disk."
        )
