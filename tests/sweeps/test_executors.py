"""`ray` is a fake module here: a real node queries cloud metadata addresses, and has no setting to prevent it."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import psutil
import pytest

from buzzasr import BuzzError
from buzzasr.sweeps.executors import RayExecutor, open_executor
from buzzasr.sweeps.process_pool import ProcessPool
from buzzasr.utils.worker_process import WorkerDiedError

ADDRESS = "127.0.0.1:6379"
UV_HOOK_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
PROCESS_ENVIRONMENT = os.environ
# Imports the real Ray, and never calls `ray.init`.
UV_SCRIPT = """
import os, psutil, types
from buzzasr.sweeps.executors import prevent_uv_upload

psutil.Process.parents = lambda _: [types.SimpleNamespace(cmdline=lambda: ["uv", "run", "script.py"])]
{statements}
from ray._private.worker import _maybe_modify_runtime_env
print(_maybe_modify_runtime_env(None, False))
"""


class RayError(Exception):
    pass


class RayTaskError(RayError):
    def __init__(self, cause):
        self.cause = cause


class FakeRemoteFunction:
    """Each call is its own object reference."""

    def __init__(self, ray, function, options):
        self.ray = ray
        self.function = function
        self.default_options = options

    def options(self, **options):
        return FakeRemoteFunction(self.ray, self.function, self.default_options | options)

    def remote(self, *arguments):
        self.ray.task_options.append(self.default_options)
        return lambda: self.function(*arguments)


class FakeRay:
    """The part of Ray's public API that the executor uses. A task runs in this process, during `get`."""

    __spec__ = ModuleSpec("ray", None)
    exceptions = SimpleNamespace(RayError=RayError, RayTaskError=RayTaskError)

    def __init__(self):
        self.address = None
        self.node_resources = [{"CPU": 4}]
        self.task_options = []
        self.cancelled_references = []

    def init(self, address, **_options):
        if address != ADDRESS:
            raise ConnectionError("no cluster")
        self.address = address

    def shutdown(self):
        self.address = None

    def is_initialized(self):
        return self.address is not None

    def nodes(self):
        return [{"Alive": True, "Resources": resources} for resources in self.node_resources]

    def remote(self, **options):
        return lambda function: FakeRemoteFunction(self, function, options)

    def wait(self, references):
        return references[:1], references[1:]

    def get(self, reference):
        try:
            return reference()
        except SystemExit as error:
            raise RayError("The worker died unexpectedly") from error
        except Exception as error:
            raise RayTaskError(error) from error

    def cancel(self, reference):
        self.cancelled_references.append(reference)


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    ray = FakeRay()
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(os, "environ", {})
    set_parent_command(monkeypatch, "/bin/sh")
    return ray


def set_parent_command(monkeypatch, command):
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [SimpleNamespace(cmdline=command.split)])


def set_uv_hook(monkeypatch, is_enabled, variable_value):
    """Simulate the flag that Ray read when it was imported, and the current value of its environment variable."""
    monkeypatch.setitem(sys.modules, "ray._private.ray_constants", SimpleNamespace(**{UV_HOOK_VARIABLE: is_enabled}))
    if variable_value:
        os.environ[UV_HOOK_VARIABLE] = variable_value


def run_uv_script(statements, directory):
    environment = {name: value for name, value in PROCESS_ENVIRONMENT.items() if name != UV_HOOK_VARIABLE}
    command = [sys.executable, "-c", UV_SCRIPT.format(statements=statements)]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)


def run_task(function, device="auto", cpus_per_run=None, use_gpu=True):
    with open_executor(ADDRESS, device, cpus_per_run) as executor:
        future = executor.submit(function, use_gpu)
        assert executor.wait_for_completion() is future
    return future.result()


@pytest.mark.parametrize("address", [None, "local"])
def test_without_a_cluster_the_executor_is_a_process_pool(ray, address):
    with open_executor(address, "cpu", None) as executor:
        assert isinstance(executor, ProcessPool)
        assert not ray.is_initialized()


def test_an_address_is_connected_to_until_the_executor_closes(ray):
    with open_executor(ADDRESS, "cpu", None):
        assert ray.address == ADDRESS
    assert not ray.is_initialized()


def test_a_joined_cluster_is_used_and_stays_connected(ray):
    ray.init(ADDRESS)
    with open_executor(None, "cpu", None) as executor:
        assert isinstance(executor, RayExecutor)
    assert ray.is_initialized()


def test_a_connection_failure_names_the_address():
    with pytest.raises(BuzzError, match=r"at auto \(no cluster\)"), open_executor("auto", "cpu", None):
        pass


def test_auto_starts_no_node_if_ray_address_is_local():
    os.environ["RAY_ADDRESS"] = "local"
    with open_executor("auto", "cpu", None) as executor:
        assert isinstance(executor, ProcessPool)


@pytest.mark.parametrize("variable_value", [None, "0"], ids=["unset", "set-after-import"])
def test_an_upload_under_uv_run_is_refused_before_connecting(ray, monkeypatch, variable_value):
    set_parent_command(monkeypatch, "/usr/bin/uv run script.py")
    set_uv_hook(monkeypatch, True, variable_value)
    ray.init = lambda *_, **_options: pytest.fail("ray.init was called")
    with pytest.raises(BuzzError, match=f"{UV_HOOK_VARIABLE}=0 before `import ray`"):
        run_task(int)


@pytest.mark.parametrize(
    ("parent_command", "is_enabled", "variable_value"),
    [
        ("uv run script.py", False, "0"),
        ("uv run script.py", True, "1"),
        ("uv tool run x", True, None),
        ("", True, None),
    ],
)
def test_an_imported_ray_is_accepted_if_no_unrequested_upload_follows(
    monkeypatch, parent_command, is_enabled, variable_value
):
    set_parent_command(monkeypatch, parent_command)
    set_uv_hook(monkeypatch, is_enabled, variable_value)
    assert run_task(int) == 0


def test_the_real_uv_hook_adds_no_working_dir_if_ray_is_imported_later(tmp_path):
    process = run_uv_script("prevent_uv_upload(); import ray; prevent_uv_upload()", tmp_path)
    assert process.stdout == "None\n", process.stderr


def test_the_real_ray_is_refused_if_imported_before_the_variable_is_set(tmp_path):
    process = run_uv_script(f"import ray; os.environ['{UV_HOOK_VARIABLE}'] = '0'; prevent_uv_upload()", tmp_path)
    assert "Ray would upload" in process.stderr


def test_an_empty_result_of_wait_is_retried(ray):
    ready_counts = iter([0, 1])
    ray.wait = lambda references: (references[: next(ready_counts)], [])
    assert run_task(lambda: 7) == 7


def test_a_result_is_returned():
    assert run_task(lambda: 7) == 7


def test_an_exception_of_the_task_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_task(lambda: 1 / 0)


def test_a_dead_worker_raises_the_same_error_as_in_the_process_pool():
    with pytest.raises(WorkerDiedError, match="died unexpectedly"):
        run_task(sys.exit)


def test_closing_cancels_incomplete_tasks(ray):
    with open_executor(ADDRESS, "cpu", None) as executor:
        executor.submit(int)
    assert len(ray.cancelled_references) == 1


@pytest.mark.parametrize(
    ("options", "expected_cpus", "expected_gpus"),
    [({}, 8, 1), ({"use_gpu": False}, 8, 0), ({"cpus_per_run": 2}, 2, 1), ({"device": "cpu"}, 4, 0)],
)
def test_a_task_requests_its_resources_and_retries(ray, options, expected_cpus, expected_gpus):
    ray.node_resources = [{"CPU": 4}, {"CPU": 32, "GPU": 4}, {}]
    run_task(int, **options)
    assert ray.task_options == [{"num_cpus": expected_cpus, "num_gpus": expected_gpus, "max_retries": 3}]


def test_more_cores_than_any_node_has_are_rejected():
    with pytest.raises(BuzzError, match="lower cpus_per_run"):
        run_task(int, cpus_per_run=5)
