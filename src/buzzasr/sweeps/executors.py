"""The interface through which a sweep runs its tasks, and its implementation for a Ray cluster."""

import logging
import os
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import psutil

from buzzasr.errors import BuzzError
from buzzasr.sweeps.process_pool import MAX_RETRIES, ProcessPool
from buzzasr.utils.extras import require_extra
from buzzasr.utils.hub import summarize_error
from buzzasr.utils.worker_process import WorkerDiedError

_UV_HOOK_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


class Executor(Protocol):
    """Runs functions in worker processes, and retries one up to `MAX_RETRIES` times if its worker dies."""

    def submit[Result](self, function: Callable[[], Result], use_gpu: bool = True) -> Future[Result]:
        """Schedule the picklable `function`. Without `use_gpu`, no GPU needs to be reserved for it."""
        ...

    def wait_for_completion(self) -> Future[Any]:
        """Return the next future that completes. It has a `WorkerDiedError` if no retry was left."""
        ...

    def close(self) -> None:
        """Cancel the tasks that have not completed."""
        ...


@contextmanager
def open_executor(address: str | None, device: str, cpus_per_run: int | None) -> Generator[Executor]:
    """Yield an executor for the Ray cluster at `address`, or one that this process has joined, or else this machine.

    No Ray node is ever started.
    """
    has_joined_cluster = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    # Given "local", as the address or in RAY_ADDRESS, `ray.init` would start a node.
    if address == "local" or not (address or has_joined_cluster):
        with closing(ProcessPool.from_hardware(device, cpus_per_run)) as pool:
            yield pool
    else:
        connection = _connect_to_ray(address) if address else nullcontext()
        with connection, closing(RayExecutor(device, cpus_per_run)) as executor:
            yield executor


def prevent_uv_upload() -> None:
    """Disable the hook by which `ray.init` uploads the working directory under `uv run`, or raise `BuzzError`.

    No argument of `ray.init` skips the hook, and Ray reads its environment variable once, when it is imported.
    A user who sets that variable to 1 keeps the hook.
    """
    if "ray" not in sys.modules:
        os.environ.setdefault(_UV_HOOK_VARIABLE, "0")
        return
    value = os.environ.get(_UV_HOOK_VARIABLE, "")
    # The variable may have been set after the import, and Ray has no public accessor for the value that it read.
    is_enabled = getattr(sys.modules.get("ray._private.ray_constants"), _UV_HOOK_VARIABLE, not value)
    if is_enabled and value.lower() not in ("1", "true") and _is_under_uv_run():
        raise BuzzError(
            f"Under `uv run`, Ray would upload {os.getcwd()}, with any corpora in it, to the cluster. "
            f"Restart Python, and set {_UV_HOOK_VARIABLE}=0 before `import ray`, or to 1 to allow the upload."
        )


def _is_under_uv_run() -> bool:
    """Return whether an ancestor process is `uv run`, by the same condition as Ray's hook."""
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            command = process.cmdline()
            if command[1:2] == ["run"] and os.path.basename(command[0]) == "uv":
                return True
    return False


@contextmanager
def _connect_to_ray(address: str) -> Generator[None]:
    require_extra("sweep", "ray")
    prevent_uv_upload()
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # A connection timeout is a plain `Exception`.
        raise BuzzError(
            f"Cannot connect to Ray at {address} ({summarize_error(error)}). Check --address, and retry."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


class RayExecutor:
    """The `Executor` for a connected Ray cluster. A task gets one GPU and its share of the cores, or a whole node."""

    def __init__(self, device: str, cpus_per_run: int | None) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpu_nodes = [node for node in nodes if node.get("GPU") and device != "cpu"]
        core_shares = [node["CPU"] // node["GPU"] for node in gpu_nodes] or [node["CPU"] for node in nodes]
        if not nodes or (cpus_per_run or 0) > max(node["CPU"] for node in gpu_nodes or nodes):
            raise BuzzError("No Ray node has enough cores for a run. Start the nodes first, or lower cpus_per_run.")
        core_count = cpus_per_run or max(1, min(core_shares))
        decorator = ray.remote(num_cpus=core_count, num_gpus=1 if gpu_nodes else 0, max_retries=MAX_RETRIES)
        self._remote_call: Any = decorator(_call_function)
        self._futures: dict[ray.ObjectRef[Any], Future[Any]] = {}

    def submit[Result](self, function: Callable[[], Result], use_gpu: bool = True) -> Future[Result]:
        remote_call = self._remote_call if use_gpu else self._remote_call.options(num_gpus=0)
        future = Future[Result]()
        self._futures[remote_call.remote(function)] = future
        return future

    def wait_for_completion(self) -> Future[Any]:
        import ray

        ready_references: list[Any] = []
        # Without a timeout, `ray.wait` still returns empty after 10**6 s.
        while not ready_references:
            ready_references, _ = ray.wait(list(self._futures))
        [reference] = ready_references
        future = self._futures.pop(reference)
        try:
            future.set_result(ray.get(reference))
        except ray.exceptions.RayTaskError as error:
            future.set_exception(error.cause)
        except ray.exceptions.RayError as error:
            future.set_exception(WorkerDiedError(summarize_error(error)))
        return future

    def close(self) -> None:
        import ray

        for reference in self._futures:
            ray.cancel(reference)


def _call_function[Result](function: Callable[[], Result]) -> Result:
    return function()
