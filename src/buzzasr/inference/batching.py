"""Dynamic batching: decode chunks on worker threads, together with those queued by any other file or request."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.inference.chunk_results import ChunkResult
from buzzasr.inference.ctc_search import Hotwords
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.worker_pool import WorkerPool

# A larger batch has less padding once it is sorted by length, but delays its first chunk.
_MAX_BATCH_SECONDS = {"cpu": 240, "mps": 300, "cuda": 1800}
_POLL_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class _Job:
    chunk: AudioChunk
    language_token: str | None
    word_timestamps: bool
    hotwords: Hotwords
    future: Future[list[ChunkResult]] = field(default_factory=Future)


class DynamicBatcher:
    """The thread-safe queue of one model. Several batchers may share a `worker_pool`."""

    def __init__(self, driver: DecodingDriver, worker_pool: WorkerPool) -> None:
        self.driver = driver
        self._worker_pool = worker_pool
        self._max_batch_samples = _MAX_BATCH_SECONDS[driver.info.device_type] * SAMPLE_RATE
        self.prefetch_samples = 2 * worker_pool.worker_count * self._max_batch_samples
        """How much audio a caller should submit before it waits for a result, to keep the workers busy."""
        self._queue: deque[_Job] = deque()
        self._running_job_count = 0
        self._reader_count = 0
        self._lock = threading.Lock()

    def track_reading(self, chunks: Iterator[AudioChunk]) -> Generator[AudioChunk]:
        """Yield `chunks`. While one is being read, a small batch may wait for it."""
        while True:
            with self._lock:
                self._reader_count += 1
            try:
                chunk = next(chunks, None)
            finally:
                with self._lock:
                    self._reader_count -= 1
            if not chunk:
                return
            yield chunk

    def submit_chunk(
        self, chunk: AudioChunk, language_token: str | None, word_timestamps: bool, hotwords: Hotwords = ()
    ) -> Future[list[ChunkResult]]:
        """Queue `chunk` for `DecodingDriver.decode_chunks`. Cancelling the future removes it from the queue."""
        job = _Job(chunk, language_token, word_timestamps, hotwords)
        with self._lock:
            self._queue.append(job)
        self._worker_pool.submit(self._run_batch)
        return job.future

    def submit_task[Result](self, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Run `task(driver, *arguments)` on a worker, so that the worker count bounds its memory too."""
        return self._worker_pool.submit(task, self.driver, *arguments)

    def submit_live_task[Result](self, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Like `submit_task`, but on a CPU the task does not wait for the batches, which take seconds each.

        A GPU runs one task at a time.
        """
        is_cpu = self.driver.info.device_type == "cpu"
        return self._worker_pool.submit(task, self.driver, *arguments, bypass_queue=is_cpu)

    def _run_batch(self) -> None:
        self._wait_for_larger_batch()
        jobs = self._pop_jobs()
        if not jobs:
            return
        try:
            results = self.driver.decode_chunks(
                [job.chunk for job in jobs],
                [job.language_token for job in jobs],
                [job.word_timestamps for job in jobs],
                [job.hotwords for job in jobs],
            )
        except Exception as error:
            for job in jobs:
                job.future.set_exception(error)
        else:
            for job, chunk_results in zip(jobs, results, strict=True):
                job.future.set_result(chunk_results)
        finally:
            with self._lock:
                self._running_job_count -= len(jobs)

    def _wait_for_larger_batch(self) -> None:
        """While another batch runs, wait for chunks that are on their way: small batches can halve the throughput.

        Their readers use the core meanwhile, so it is idle for at most one poll interval.
        """
        previous_samples = 0
        while self._running_job_count:
            queued_samples = self._count_queued_samples()
            expects_chunks = self._reader_count > 0 or queued_samples > previous_samples
            if not (expects_chunks and 0 < queued_samples < self._max_batch_samples / 2):
                return
            previous_samples = queued_samples
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _pop_jobs(self) -> list[_Job]:
        # Divide the queue among the workers, unless that gives batches under a third of the maximum.
        worker_share = max(self._count_queued_samples() / self._worker_pool.worker_count, self._max_batch_samples / 3)
        remaining_samples = min(self._max_batch_samples, worker_share)
        jobs = []
        with self._lock:
            while self._queue and remaining_samples > 0:
                job = self._queue.popleft()
                if job.future.set_running_or_notify_cancel():
                    jobs.append(job)
                    remaining_samples -= len(job.chunk.samples)
            self._running_job_count += len(jobs)
        return jobs

    def _count_queued_samples(self) -> int:
        with self._lock:
            return sum(len(job.chunk.samples) for job in self._queue)
