"""Measure the wall time of a run, and divide the `--minutes` limit among training, validation and saving."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, get_args

from buzzasr.errors import BuzzError
from buzzasr.training.state import TrainState
from buzzasr.utils.logging import log

Phase = Literal["speech_steps", "text_steps", "scoring", "checkpoints", "setup"]

# Fractions of the time limit.
_BASE_SCORING_FRACTION = 0.03
_VALIDATION_FRACTION = 0.03
_MAX_COMPARISON_FRACTION = 0.35
_INTERMEDIATE_VALIDATION_FRACTION = 0.05
_MAX_SCORING_FRACTION = 0.13
_TUNING_FRACTION = 0.045
# For writing the best weights and the model to a slow disk.
_DISK_BYTES_PER_SECOND = 100e6
_SAVING_MARGIN_SECONDS = 3.0


class PhaseTimer:
    """Accumulates wall time by phase, from `start_time`, which is a reading of `clock`."""

    def __init__(self, start_time: float | None = None, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or time.monotonic
        self._interval_start = self._clock() if start_time is None else start_time
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)

    def record_elapsed(self, phase: Phase) -> float:
        """Add the time since the previous call to `phase`, and return it."""
        now = self._clock()
        elapsed_seconds = now - self._interval_start
        self._interval_start = now
        self.seconds[phase] += elapsed_seconds
        return elapsed_seconds

    @contextmanager
    def measure_phase(self, phase: Phase) -> Generator[None]:
        """Add the duration of the context to `phase`, and any unrecorded time before it to `setup`."""
        self.record_elapsed("setup")
        yield
        self.record_elapsed(phase)

    @contextmanager
    def exclude_time(self) -> Generator[None]:
        """Exclude the duration of the context, such as a download."""
        self.record_elapsed("setup")
        yield
        self._interval_start = self._clock()

    def restore_totals(self, seconds: dict[str, float]) -> None:
        """Continue from a checkpoint's totals. They include one setup, so the repeated setup is not counted."""
        self.seconds = dict(seconds)
        self._interval_start = self._clock()

    def get_recorded_seconds(self) -> float:
        """Return the total up to the last `record_elapsed`."""
        return sum(self.seconds.values())

    def get_elapsed_seconds(self) -> float:
        return self.get_recorded_seconds() + self._clock() - self._interval_start


@dataclass(frozen=True)
class TimeBudget:
    """The time limit of a run, minus what is reserved for the work after training."""

    timer: PhaseTimer
    limit_seconds: float | None = None
    adjustment_seconds: float = 0.0
    """The extension of the limit, minus the time to compare the trained model with its base."""
    tuning_seconds: float = 0.0
    saving_seconds: float = 0.0

    @classmethod
    def from_minutes(cls, minutes: float | None, timer: PhaseTimer) -> TimeBudget:
        return cls(timer, 60 * minutes if minutes else None)

    @property
    def max_base_scoring_seconds(self) -> float | None:
        return self.limit_seconds and _BASE_SCORING_FRACTION * self.limit_seconds

    @property
    def max_validation_seconds(self) -> float | None:
        return self.limit_seconds and _VALIDATION_FRACTION * self.limit_seconds

    @property
    def _total_seconds(self) -> float:
        return self.limit_seconds + self.adjustment_seconds if self.limit_seconds else math.inf

    def compute_extension(self, comparison_seconds: float, utterance_count: int) -> float:
        """Return the seconds to add to a limit that the smallest valid comparison with the base would consume."""
        extension_seconds = max(0.0, comparison_seconds - _MAX_COMPARISON_FRACTION * (self.limit_seconds or math.inf))
        if extension_seconds >= 1:
            log.warning(
                "Comparing with the base on %d utterances takes about %.0f s, so --minutes is extended by %.0f s.",
                utterance_count,
                comparison_seconds,
                extension_seconds,
            )
        return extension_seconds

    def reserve_comparison(self, comparison_seconds: float, extension_seconds: float) -> TimeBudget:
        return replace(self, adjustment_seconds=extension_seconds - comparison_seconds)

    def reserve_finalization(self, weight_bytes: int, tunes_decoding: bool) -> TimeBudget:
        """Return a budget that reserves the time to tune the decoding weights and to write the weights twice."""
        return replace(
            self,
            tuning_seconds=_TUNING_FRACTION * self._total_seconds if self.limit_seconds and tunes_decoding else 0.0,
            saving_seconds=_SAVING_MARGIN_SECONDS + 2 * weight_bytes / _DISK_BYTES_PER_SECOND,
        )

    def get_remaining_seconds(self) -> float:
        """Return the time until the model must be saved. It is infinite without a limit."""
        return self._total_seconds - self.timer.get_elapsed_seconds() - self.saving_seconds

    def get_training_seconds(self, validation_seconds: float) -> float:
        """Return the time that remains for steps, if the final validation takes about `validation_seconds`."""
        return self.get_remaining_seconds() - 1.5 * validation_seconds - self.tuning_seconds

    def require_remaining_time(self, validation_seconds: float = 0.0) -> None:
        if self.get_training_seconds(validation_seconds) <= 0:
            elapsed_seconds = self.timer.get_elapsed_seconds()
            raise BuzzError(f"Setup took {elapsed_seconds:.0f} s, which leaves no time to train. Raise --minutes.")

    def compute_progress(self, state: TrainState, step_seconds: float) -> float:
        """Return the progress after a step of `step_seconds`. The remaining schedule spans the remaining time."""
        remaining_seconds = max(step_seconds, self.get_training_seconds(state.validation_seconds), 1e-9)
        progress_by_time = state.progress + (1 - state.progress) * step_seconds / remaining_seconds
        return min(1.0, max(state.step / state.planned_steps, progress_by_time))

    def estimate_training_seconds(self, state: TrainState) -> float:
        """Estimate the duration of the remaining steps from the mean of the completed ones."""
        seconds_per_step = (self.timer.seconds["speech_steps"] + self.timer.seconds["text_steps"]) / state.step
        planned_seconds = seconds_per_step * (state.planned_steps - state.step)
        return min(planned_seconds, self.get_training_seconds(state.validation_seconds))

    def allows_validation(self, state: TrainState) -> bool:
        """Return whether an intermediate validation fits the limit now."""
        if self.limit_seconds is None:
            return True
        duration = state.validation_seconds
        # A minimum interval spreads the validations over the run.
        interval = self.timer.get_elapsed_seconds() - state.last_validation_time
        if state.last_validation_step and interval < duration / _INTERMEDIATE_VALIDATION_FRACTION:
            return False
        # This validation and the final one.
        scoring_seconds = self.timer.seconds["scoring"] + 2 * duration + self.tuning_seconds
        if scoring_seconds > _MAX_SCORING_FRACTION * self._total_seconds:
            return False
        return self.get_training_seconds(duration) > 3 * duration
