"""Log messages and progress bars on standard error. The `buzzasr` logger's level controls both."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from operator import length_hint
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 60

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    last_emit_time = float("-inf")

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _console.print(prefix + record.getMessage(), soft_wrap=True)
        self.last_emit_time = time.monotonic()


class _LoggingProgress(Progress):
    """Without a terminal, logs the progress whenever nothing else was logged for a minute."""

    def __init__(self, *columns: Any, **options: Any) -> None:
        super().__init__(*columns, **options)
        self._start_time = time.monotonic()

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        self._log_progress(task_id)

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        self._log_progress(task_id)

    def _log_progress(self, task_id: TaskID) -> None:
        now = time.monotonic()
        if not self.disable or now - max(self._start_time, _handler.last_emit_time) < _LOG_INTERVAL_SECONDS:
            return
        task = next(task for task in self.tasks if task.id == task_id)
        if task.total and 0 < task.completed < task.total:
            remaining = timedelta(seconds=round((now - self._start_time) * (task.total / task.completed - 1)))
            log.info("%s: %d%%, %s left.", task.description, task.percentage, remaining)


_handler = _ConsoleHandler()
log = logging.getLogger("buzzasr")
log.addHandler(_handler)
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def is_progress_enabled() -> bool:
    return _console.is_terminal and log.isEnabledFor(logging.INFO)


def create_progress_bar() -> Progress:
    """Return a transient progress bar. Without a terminal, it logs a line a minute instead."""
    return _LoggingProgress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        # Results that are printed to the same terminal go above the bar.
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,
        disable=not is_progress_enabled(),
    )


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` while displaying a progress bar, or else logging each minute. `total` defaults to their length."""
    if is_progress_enabled():
        with create_progress_bar() as bar:
            yield from bar.track(items, total=total, description=description)
        return
    expected_count = total or length_hint(items)
    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
    for count, item in enumerate(items):
        if time.monotonic() >= next_log_time:
            log.info("%s: %d%s.", description, count, f" of {expected_count}" if expected_count > count else "")
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        yield item
