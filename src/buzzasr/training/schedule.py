"""The training stage and the learning rate schedule, as functions of a run's progress from 0 to 1."""

import math
from typing import Literal

from buzzasr.training.config import Config

Stage = Literal["text", "multitask", "speech", "closing"]

_COSINE_DELAY_STEPS = 1000
_COSINE_PERIOD_STEPS = 8000
_HOLD_FRACTION = 0.4


def get_stage(config: Config, progress: float) -> Stage:
    if config.closing_stage_share and progress >= 1 - config.closing_stage_share:
        return "closing"
    if progress < config.text_stage_share or config.alpha == 0:
        return "text"
    return "speech" if config.alpha == 1 else "multitask"


def get_speech_probability(config: Config, stage: Stage) -> float:
    """Return the probability that a step of `stage` is a speech step."""
    return {"text": 0.0, "multitask": config.alpha}.get(stage, 1.0)


def compute_speech_step_fraction(config: Config) -> float:
    """Return the expected fraction of speech steps in the whole run."""
    multitask_fraction = max(0.0, 1 - config.text_stage_share - config.closing_stage_share)
    return multitask_fraction * config.alpha + config.closing_stage_share


def compute_lr_factor(config: Config, step: int, progress: float, completed_epochs: float) -> float:
    """Return the multiplier of the peak learning rates after `step` completed steps."""
    warmup = (step + 1) / max(1, config.warmup_steps)
    if config.max_warmup_share < 1:
        warmup = max(warmup, progress / config.max_warmup_share if config.max_warmup_share else 1)
    if config.schedule == "cosine-delay":
        decay = _compute_cosine_decay((step - _COSINE_DELAY_STEPS) / _COSINE_PERIOD_STEPS)
    elif config.schedule == "exponential":
        decay = config.decay**completed_epochs
    elif config.schedule == "hold":
        decay = min(1.0, (1 - progress) / (1 - _HOLD_FRACTION))
    else:
        # The cosine and linear schedules decay from the end of the warmup.
        warmup_end = min(progress, progress / warmup)
        decay_progress = (progress - warmup_end) / (1 - warmup_end)
        decay = _compute_cosine_decay(decay_progress) if config.schedule == "cosine" else 1 - decay_progress
    return min(1.0, warmup) * decay


def _compute_cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * min(1.0, max(0.0, progress)))) / 2
