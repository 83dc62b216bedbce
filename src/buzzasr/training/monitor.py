"""Collect the losses of a run, write its metrics file and display its progress."""

import math
import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import BinaryIO

import torch
from rich.progress import Progress
from torch import Tensor

from buzzasr.training.state import TrainState
from buzzasr.utils.io import format_json_line
from buzzasr.utils.logging import create_progress_bar, log

_LOG_INTERVAL_SECONDS = 30
_STATUS_FORMATS = {
    "speech_loss": "loss {:.2f}",
    "text_loss": "text loss {:.2f}",
    "dev_cer": "dev CER {:.1f}",
    "audio_seconds_per_second": "{:.1f} s of audio per second",
}


@dataclass(frozen=True)
class LossSummary:
    """The means of the finite losses (None if there is none), and the number of other losses."""

    speech_loss: float | None
    text_loss: float | None
    skipped_step_count: int


class LossBuffer:
    """Keeps the losses of several steps on the device, because reading one synchronises with it."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._is_speech: list[bool] = []
        self.consecutive_skip_count = 0

    def add_loss(self, loss: Tensor, is_speech: bool) -> None:
        self._losses.append(loss)
        self._is_speech.append(is_speech)

    def pop_summary(self) -> LossSummary | None:
        """Summarise and remove the buffered losses. Return None if there are none."""
        if not self._losses:
            return None
        speech_losses: list[float] = []
        text_losses: list[float] = []
        for loss, is_speech in zip(torch.stack(self._losses).tolist(), self._is_speech, strict=True):
            if math.isfinite(loss):
                (speech_losses if is_speech else text_losses).append(loss)
                self.consecutive_skip_count = 0
            else:
                self.consecutive_skip_count += 1
        skipped_step_count = len(self._losses) - len(speech_losses) - len(text_losses)
        self._losses.clear()
        self._is_speech.clear()
        return LossSummary(
            fmean(speech_losses) if speech_losses else None,
            fmean(text_losses) if text_losses else None,
            skipped_step_count,
        )


class MetricsLogger:
    """Appends JSON lines to `file`, and shows the latest values in a progress bar or in the log."""

    def __init__(self, file: BinaryIO, progress_bar: Progress, state: TrainState) -> None:
        self._file = file
        self._state = state
        self._progress_bar = progress_bar
        self._task = progress_bar.add_task("Training", total=1)
        self._initial_progress = state.progress
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._latest_metrics: dict[str, object] = {}

    def get_file_size(self) -> int:
        return self._file.tell()

    def log_metrics(self, **metrics: object) -> None:
        step = self._state.step
        progress = self._state.progress
        self._file.write(format_json_line({"step": step} | metrics).encode())
        self._file.flush()
        self._latest_metrics |= {name: value for name, value in metrics.items() if value is not None}
        status = f"step {step}"
        for name, template in _STATUS_FORMATS.items():
            if name in self._latest_metrics:
                status += ", " + template.format(self._latest_metrics[name])
        self._progress_bar.update(self._task, completed=progress, description=status)
        now = time.monotonic()
        if "dev_cer" in metrics or (self._progress_bar.disable and now - self._last_log_time >= _LOG_INTERVAL_SECONDS):
            remaining_seconds = (now - self._start_time) * (1 - progress) / max(progress - self._initial_progress, 1e-6)
            log.info("%s, %s left", status, timedelta(seconds=round(remaining_seconds)))
            self._last_log_time = now


@contextmanager
def open_metrics_logger(path: Path, state: TrainState) -> Generator[MetricsLogger]:
    with path.open("ab") as file, create_progress_bar() as progress_bar:
        # Drop the rows after the last checkpoint, whose steps are about to be repeated.
        file.seek(file.truncate(min(state.metrics_bytes, path.stat().st_size)))
        yield MetricsLogger(file, progress_bar, state)
