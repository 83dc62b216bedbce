"""The threads that run inference."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class WorkerPool:
    """`worker_count` threads. Those that have a task divide `core_count` cores among them.

    `set_thread_count` and `get_thread_count` access the calling thread's intra-op thread count in the model's runtime.
    """

    def __init__(
        self,
        worker_count: int = 1,
        core_count: int = 1,
        set_thread_count: Callable[[int], None] = lambda _: None,
        get_thread_count: Callable[[], int] = lambda: 0,
    ) -> None:
        self.worker_count = worker_count
        self._core_count = core_count
        self._set_thread_count = set_thread_count
        self._get_thread_count = get_thread_count
        self._executor = ThreadPoolExecutor(worker_count, "inference")
        self._extra_executor = ThreadPoolExecutor(worker_count, "live-inference")
        self._lock = threading.Lock()
        self._pending_count = 0

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self._extra_executor.shutdown()
        # Even if this thread has that count: in torch, a new thread inherits the most recent setting of any thread.
        self._set_thread_count(self._core_count)

    def submit[Result](
        self, function: Callable[..., Result], *arguments: Any, bypass_queue: bool = False
    ) -> Future[Result]:
        """Schedule `function(*arguments)`. With `bypass_queue`, it runs on a second set of `worker_count` threads."""
        with self._lock:
            self._pending_count += 1
        executor = self._extra_executor if bypass_queue else self._executor
        future = executor.submit(self._run_task, function, *arguments)
        future.add_done_callback(self._finish_task)
        return future

    def _run_task[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        thread_count = self._core_count // min(self.worker_count, self._pending_count)
        if self._get_thread_count() != thread_count:
            self._set_thread_count(thread_count)
        return function(*arguments)

    def _finish_task(self, _: Future[Any]) -> None:
        with self._lock:
            self._pending_count -= 1
