"""A process that calls functions for its parent, and its main program.

`concurrent.futures.ProcessPoolExecutor` does not suffice: it fails every task when one worker dies, and its workers
import the caller's script, which may have no `__main__` guard. Requests and responses are pickled over a worker's
standard input and output. A worker exits when that input closes, so none outlives a killed driver.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import SimpleQueue
from typing import IO

import psutil

from buzzasr.errors import BuzzError


class WorkerDiedError(BuzzError):
    """A worker process exited during a task."""


class WorkerProcess:
    """One slot of a pool. Its process starts on demand, and is replaced if it has died."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._is_disabled = False
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr_file: IO[bytes]

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of `function` in the process, or raise its exception, or raise `WorkerDiedError`."""
        request = pickle.dumps(function)
        process = self._ensure_process()
        assert process.stdin
        assert process.stdout
        result: Result
        try:
            # Pickled twice, so that the worker's main thread, not its reader thread, imports the function's module.
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            result, exception = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise WorkerDiedError(self.stop_process()) from error
        if "CUDA_VISIBLE_DEVICES" in self._environment:
            # A new process frees all GPU memory, and recovers from a CUDA error, which persists in its context.
            self.stop_process()
        if exception:
            raise exception
        return result

    def disable(self) -> subprocess.Popen[bytes] | None:
        """Prevent further processes from starting, and return the current one."""
        with self._lock:
            self._is_disabled = True
            return self._process

    def stop_process(self) -> str:
        """Close the process's pipes, wait for it to exit, and return a description of its exit status."""
        process = self._process
        if not process:
            return ""
        process.communicate()
        self._process = None
        with self._stderr_file as stderr_file:
            if process.returncode < 0:
                return f"signal {-process.returncode}"
            stderr_file.seek(0)
            last_lines = stderr_file.read().decode(errors="replace").splitlines()[-1:]
        return ": ".join([f"exit status {process.returncode}", *last_lines])

    def _ensure_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_disabled:
                raise CancelledError
            if not self._process:
                self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._stderr_file,
                    env={**os.environ, **self._environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    # Only the driver receives the terminal's Ctrl-C. A second signal would abort a checkpoint.
                    start_new_session=True,
                )
            return self._process


def serve_requests() -> None:
    """Run a worker: call each function that arrives on standard input, and respond with its result or exception."""
    request_pipe = os.fdopen(os.dup(0), "rb")
    # It stays open until the process exits. Otherwise the driver could end it before it reports its exit status.
    response_pipe = os.fdopen(os.dup(1), "wb", closefd=False)
    # A task that uses the standard streams must not corrupt the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests = SimpleQueue[bytes]()
    threading.Thread(target=_read_requests, args=(request_pipe, requests), daemon=True).start()
    while True:
        request = requests.get()
        try:
            response = pickle.dumps((pickle.loads(request)(), None))
        except Exception as error:
            response = pickle.dumps((None, error))
        response_pipe.write(response)
        response_pipe.flush()


def _read_requests(pipe: IO[bytes], requests: SimpleQueue[bytes]) -> None:
    """Queue the requests. Once the driver has closed `pipe` or died, exit with all child processes, even in a task."""
    try:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(pipe))
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    finally:
        os._exit(0)
