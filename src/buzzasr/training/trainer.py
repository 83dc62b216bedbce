"""The training loop. Every recipe and every rank runs it."""

import signal
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from buzzasr.errors import DivergenceError
from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware
from buzzasr.training.accumulation import GradientAccumulator
from buzzasr.training.checkpoint import CheckpointManager
from buzzasr.training.collation import Collator
from buzzasr.training.config import Config
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.examples import Example
from buzzasr.training.loader import BatchLoader, BatchSource
from buzzasr.training.losses import LossComputer
from buzzasr.training.monitor import LossBuffer, MetricsLogger, open_metrics_logger
from buzzasr.training.optimizer import Optimizer
from buzzasr.training.samplers import create_rng
from buzzasr.training.schedule import (
    Stage,
    compute_lr_factor,
    compute_speech_step_fraction,
    get_speech_probability,
    get_stage,
)
from buzzasr.training.state import TrainState
from buzzasr.training.time_budget import TimeBudget
from buzzasr.utils.logging import log

DevScores = dict[str, float]

_PREFETCH_THREAD_COUNT = 3
_LOG_INTERVAL_STEPS = 10
_MAX_CONSECUTIVE_SKIPS = 20
_MAX_CHECKPOINT_TIME_FRACTION = 0.02
# With compile="auto": the eager steps to time, and the remaining training time that amortises compilation.
_STEPS_BEFORE_COMPILING = 50
_MIN_SECONDS_TO_COMPILE = 600


@dataclass(frozen=True)
class _StepDecision:
    """The decisions after a step that depend on the clock, which rank 0 broadcasts."""

    progress: float
    should_compile: bool
    should_validate: bool


class Trainer:
    """Trains `model` in place, starting from `state`.

    Decisions that depend on the clock, on signals or on dev scores are made by rank 0 and broadcast. Only rank 0
    writes files.
    """

    def __init__(
        self,
        model: AsrModel,
        hardware: Hardware,
        config: Config,
        state: TrainState,
        batch_source: BatchSource,
        checkpoints: CheckpointManager,
        budget: TimeBudget,
        distributed: DistributedContext,
    ) -> None:
        self.model = model
        self.hardware = hardware
        self.config = config
        self.state = state
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.budget = budget.reserve_finalization(weight_bytes, tunes_decoding=model.ctc_head is not None)
        self._timer = budget.timer
        self._batch_source = batch_source
        self._checkpoints = checkpoints
        self._distributed = distributed
        # On a CPU, prefetching would take cores from the step.
        thread_count = 0 if hardware.device.type == "cpu" else _PREFETCH_THREAD_COUNT
        collator = Collator(model, batch_source.read_audio, hardware, config)
        self.loader = BatchLoader(collator, state, distributed, thread_count)
        self.optimizer = Optimizer(model, hardware, config)
        loss_computer = LossComputer(model, hardware, config)
        self.accumulator = GradientAccumulator(loss_computer, self.loader, self.optimizer, state, distributed)
        if config.compile is True:
            self.accumulator.enable_compilation()
        self._losses = LossBuffer()
        self._lr_factor = 0.0
        self._next_checkpoint_time = 0.0
        self._logger: MetricsLogger | None = None

    def restore_checkpoint(self) -> None:
        """Restore the weights, the optimizer and the timer that were saved with `state`."""
        self._checkpoints.restore_checkpoint(self.model, self.optimizer)
        self._timer.restore_totals(self.state.phase_seconds)
        log.info("Resuming from step %d.", self.state.step)

    def train(
        self, validate: Callable[[], DevScores], metrics_path: Path, on_score: Callable[[DevScores], None] | None = None
    ) -> None:
        """Train to the end of the schedule, then load the weights with the best dev scores on rank 0.

        `validate` returns the model's dev scores, and `on_score` receives them. After SIGINT or SIGTERM, this saves a
        checkpoint and raises `KeyboardInterrupt`.
        """
        state = self.state
        is_main = self._distributed.is_main
        broadcast = self._distributed.broadcast_object
        text_batches = self._batch_source.text_sampler.iterate_batches(state.text_batch_count)
        speech_batches = self.loader.prefetch_batches(
            self._batch_source.speech_sampler.iterate_batches(state.speech_batch_count)
        )
        with (
            self.accumulator.synchronize_ranks(),
            open_metrics_logger(metrics_path, state) if is_main else nullcontext() as self._logger,
            _defer_stop_signals() as stop_event,
            closing(speech_batches),
        ):
            self._timer.record_elapsed("setup")
            self._next_checkpoint_time = self._timer.get_recorded_seconds() + self.config.checkpoint_seconds
            while state.progress < 1:
                stage = get_stage(self.config, state.progress)
                is_speech = self._draw_is_speech(stage)
                examples = next(speech_batches if is_speech else text_batches)
                completed_epochs = state.speech_batch_count / self._batch_source.speech_sampler.batches_per_epoch
                self._lr_factor = compute_lr_factor(self.config, state.step, state.progress, completed_epochs)
                loss = self.train_step(examples, self._lr_factor)
                self._record_step(examples, loss, is_speech)

                step_seconds = self._timer.record_elapsed("speech_steps" if is_speech else "text_steps")
                decision = broadcast(self._decide_after_step(step_seconds))
                state.progress = decision.progress
                if decision.should_compile:
                    self.accumulator.enable_compilation()
                if decision.should_validate:
                    self._update_early_stopping(self._run_validation(validate, on_score), stage)

                should_stop = broadcast(stop_event.is_set())
                if should_stop or broadcast(self._timer.get_recorded_seconds() >= self._next_checkpoint_time):
                    self._save_checkpoint()
                if should_stop:
                    log.info("Stopped and saved at step %d. The same command resumes from there.", state.step)
                    raise KeyboardInterrupt
        best_step = state.early_stopping.best_step
        if is_main and best_step is not None and best_step != state.step:
            self._checkpoints.restore_best_weights(self.model, best_step)

    def train_step(self, examples: Sequence[Example], lr_factor: float) -> Tensor:
        """Update the weights on one batch of speech or text `examples`, at `lr_factor` times the peak learning rates.

        Returns the mean loss per label as a scalar on the device, or NaN if a non-finite gradient prevented the update.
        """
        loss = self.accumulator.compute_gradients(examples)
        is_finite = self.optimizer.step(lr_factor)
        return torch.where(is_finite, loss, torch.nan)

    def _draw_is_speech(self, stage: Stage) -> bool:
        rng = create_rng(self.config.seed, "kind", self.state.step)
        return rng.random() < get_speech_probability(self.config, stage)

    def _record_step(self, examples: Sequence[Example], loss: Tensor, is_speech: bool) -> None:
        state = self.state
        state.step += 1
        if is_speech:
            state.speech_batch_count += 1
            state.speech_seconds += sum(example.speech_seconds for example in examples)
        else:
            state.text_batch_count += 1
        self._losses.add_loss(loss, is_speech)
        if state.step % _LOG_INTERVAL_STEPS == 0:
            self._flush_losses()

    def _decide_after_step(self, step_seconds: float) -> _StepDecision:
        state = self.state
        progress = self.budget.compute_progress(state, step_seconds)
        may_compile = self.config.compile == "auto" and state.step >= _STEPS_BEFORE_COMPILING
        is_validation_due = state.step - state.last_validation_step >= self.config.eval_every
        return _StepDecision(
            progress,
            should_compile=may_compile and self.budget.estimate_training_seconds(state) >= _MIN_SECONDS_TO_COMPILE,
            should_validate=progress >= 1 or (is_validation_due and self.budget.allows_validation(state)),
        )

    def _flush_losses(self) -> None:
        """Log the buffered losses. Raise `DivergenceError` if too many consecutive steps were skipped."""
        summary = self._losses.pop_summary()
        if summary is None:
            return
        state = self.state
        state.skipped_step_count += summary.skipped_step_count
        skip_count = self._losses.consecutive_skip_count
        if skip_count >= min(_MAX_CONSECUTIVE_SKIPS, state.planned_steps):
            raise DivergenceError(
                f"The loss has not been finite for {skip_count} steps, up to step {state.step}. "
                "Start again with --overwrite and lower learning rates, such as a tenth of those in run.json."
            )
        if self._logger:
            peak_lr = self.config.decoder_rate if self.model.decoder else self.config.head_rate
            speech_step_seconds = self._timer.seconds["speech_steps"]
            self._logger.log_metrics(
                stage=get_stage(self.config, state.progress),
                seconds=round(self._timer.get_elapsed_seconds(), 1),
                rate=peak_lr * self._lr_factor,
                speech_loss=summary.speech_loss,
                text_loss=summary.text_loss,
                audio_seconds_per_second=state.speech_seconds / speech_step_seconds if speech_step_seconds else None,
            )

    def _run_validation(
        self, validate: Callable[[], DevScores], on_score: Callable[[DevScores], None] | None
    ) -> DevScores:
        """Score dev on rank 0, and return the scores on every rank."""
        state = self.state
        self._flush_losses()
        self.model.eval()
        scores = validate() if self._distributed.is_main else {}
        state.validation_seconds = self._timer.record_elapsed("scoring")
        state.last_validation_step = state.step
        state.last_validation_time = self._timer.get_elapsed_seconds()
        if self._logger:
            self._logger.log_metrics(**{f"dev_{name}": score for name, score in scores.items()})
        if on_score and self._distributed.is_main:
            on_score(scores)
        return self._distributed.broadcast_object(scores)

    def _update_early_stopping(self, scores: DevScores, stage: Stage) -> None:
        config = self.config
        state = self.state
        # A text stage is not expected to improve dev scores if speech steps follow it.
        expects_improvement = stage != "text" or not compute_speech_step_fraction(config)
        is_best = state.early_stopping.record_scores(state.step, scores, config.select_by, expects_improvement)
        if is_best and self._distributed.is_main:
            self._checkpoints.save_best_weights(self.model, state.step)
            self._timer.record_elapsed("checkpoints")
        if state.progress < 1 and state.early_stopping.trigger_if_stale(config.patience):
            self._end_stage(stage)

    def _end_stage(self, stage: Stage) -> None:
        """End the run or, if its closing stage is still to come, start that from the best weights."""
        state = self.state
        if stage == "closing" or not self.config.closing_stage_share:
            log.info("Dev scores have stopped improving. Stopping early.")
            state.progress = 1.0
        elif (best_step := state.early_stopping.best_step) is not None:
            log.info("Dev scores have stopped improving. Starting the closing stage from step %d.", best_step)
            self._checkpoints.restore_best_weights(self.model, best_step)
            state.progress = max(state.progress, 1 - self.config.closing_stage_share)
            state.planned_steps = state.step / state.progress

    def _save_checkpoint(self) -> None:
        self._flush_losses()
        if self._logger:
            self.state.metrics_bytes = self._logger.get_file_size()
        if self._distributed.is_main:
            self.state.phase_seconds = dict(self._timer.seconds)
            self._checkpoints.save_checkpoint(self.model, self.optimizer, self.state)
        # torchrun terminates rank 0 as soon as another rank exits with an error.
        self._distributed.wait_for_main()
        duration = self._timer.record_elapsed("checkpoints")
        interval = self.config.checkpoint_seconds
        if interval:
            interval = max(interval, duration / _MAX_CHECKPOINT_TIME_FRACTION)
        self._next_checkpoint_time = self._timer.get_recorded_seconds() + interval


@contextmanager
def _defer_stop_signals() -> Generator[threading.Event]:
    """Within the context, the first SIGINT or SIGTERM sets the event. A second raises `KeyboardInterrupt`."""
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
