"""A pool of worker processes on this machine, for the tasks of a sweep."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from buzzasr.errors import BuzzError
from buzzasr.models.host import get_cpu_quota
from buzzasr.utils.logging import log
from buzzasr.utils.worker_process import WorkerDiedError, WorkerProcess

MAX_RETRIES = 3

# Long enough to save the checkpoint of a large model.
_TERMINATION_TIMEOUT_SECONDS = 120


class ProcessPool:
    """The `Executor` for one machine. It has a worker for each of `environments`, with those environment variables."""

    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self._workers = [WorkerProcess(environment) for environment in environments]
        self._idle_workers = SimpleQueue[WorkerProcess]()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers), "sweep-worker")
        self._completed_futures = SimpleQueue[Future[Any]]()

    @classmethod
    def from_hardware(cls, device: str, cpus_per_run: int | None) -> ProcessPool:
        """Return a pool that divides this machine's cores, and the GPUs that `device` selects, among its workers."""
        gpu_ids = []
        if device != "cpu":
            # In a temporary process, so that the driver holds neither torch nor a CUDA context.
            with closing(cls([{}])) as pool:
                pool.submit(partial(_find_gpu_ids, device))
                gpu_ids = pool.wait_for_completion().result()
        core_count = max(1, int(min(os.process_cpu_count() or 1, get_cpu_quota())))
        return cls(allocate_resources(core_count, gpu_ids, cpus_per_run))

    def submit[Result](self, function: Callable[[], Result], use_gpu: bool = True) -> Future[Result]:
        future = self._threads.submit(self._call_with_retries, function)
        future.add_done_callback(self._completed_futures.put)
        return future

    def wait_for_completion(self) -> Future[Any]:
        while True:
            # On Windows, Ctrl-C does not interrupt a wait without a timeout.
            with suppress(Empty):
                return self._completed_futures.get(timeout=1)

    def close(self) -> None:
        """Send SIGTERM, on which a training run saves a checkpoint. Kill the workers after a timeout or Ctrl-C."""
        try:
            self._threads.shutdown(wait=False, cancel_futures=True)
            if self._idle_workers.qsize() < len(self._workers):
                log.info("Stopping the workers, which save their checkpoints. Press Ctrl-C to kill them.")
            processes = [process for worker in self._workers if (process := worker.disable())]
            for process in processes:
                process.terminate()
            deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
        finally:
            for worker in self._workers:
                if running_process := worker.disable():
                    running_process.kill()
            self._threads.shutdown()
            for worker in self._workers:
                worker.stop_process()

    def _call_with_retries[Result](self, function: Callable[[], Result]) -> Result:
        worker = self._idle_workers.get()
        try:
            for _ in range(MAX_RETRIES):
                with suppress(WorkerDiedError):
                    return worker.call(function)
            return worker.call(function)
        finally:
            self._idle_workers.put(worker)


def allocate_resources(core_count: int, gpu_ids: Sequence[str], cpus_per_run: int | None) -> list[dict[str, str]]:
    """Return each worker's environment variables: one GPU and an equal share of the cores, or without GPUs all cores.

    `cpus_per_run` overrides the share. A thread count that the user has set in the environment is kept.
    """
    if cpus_per_run and cpus_per_run > core_count:
        raise BuzzError(f"cpus_per_run is {cpus_per_run}, but this machine has {core_count} cores. Lower it.")
    thread_count = cpus_per_run or max(1, core_count // max(1, len(gpu_ids)))
    worker_count = core_count // thread_count
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(thread_count))}
    if not gpu_ids:
        return [environment] * worker_count
    return [environment | {"CUDA_VISIBLE_DEVICES": gpu_id} for gpu_id in gpu_ids[:worker_count]]


def _find_gpu_ids(device: str) -> list[str]:
    """Return a value of CUDA_VISIBLE_DEVICES for each run that `device` allows at one time."""
    import torch

    from buzzasr.models.device import Hardware

    if not Hardware.detect(device).is_cuda:
        return []
    gpu_count = torch.cuda.device_count()
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))
    # For cuda:N, a single worker sees every GPU, so that the index N keeps its meaning.
    return [visible_ids] if ":" in device else visible_ids.split(",")[:gpu_count]
