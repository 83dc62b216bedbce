import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from buzzasr import BuzzError
from buzzasr.sweeps.process_pool import ProcessPool, _find_gpu_ids, allocate_resources
from buzzasr.utils.worker_process import WorkerDiedError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

TIMEOUT_SECONDS = 60
# The task starts a child process, prints both process IDs to a file, and never ends.
DRIVER_SCRIPT = """
from functools import partial
from buzzasr.sweeps.process_pool import ProcessPool

task = '''
import os, pathlib, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path("ids.partial").write_text(f"{os.getpid()} {child.pid}")
os.rename("ids.partial", "ids")
child.wait()
'''
pool = ProcessPool([{}])
pool.submit(partial(exec, task, {}))
pool.wait_for_completion()
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def submit_code(pool, source):
    return pool.submit(partial(exec, f"import os, pathlib, signal, sys, time\n{source}", {}))


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(ProcessPool([{"WORKER_NAME": "first"}])) as pool:
        yield pool


def test_a_completed_future_has_the_result(pool):
    future = pool.submit(partial(pow, 2, 5))
    assert pool.wait_for_completion() is future
    assert future.result() == 32


def test_an_exception_of_the_task_is_raised(pool):
    with pytest.raises(ValueError, match="invalid literal"):
        pool.submit(partial(int, "x")).result()


def test_a_worker_has_its_environment(pool):
    assert pool.submit(partial(os.getenv, "WORKER_NAME")).result() == "first"


def test_a_task_that_uses_the_standard_streams_does_not_corrupt_the_messages(pool):
    assert submit_code(pool, "print('text', flush=True); sys.stdin.read()").result(TIMEOUT_SECONDS) is None


@pytest.mark.parametrize(("environment", "expected_count"), [({}, 1), ({"CUDA_VISIBLE_DEVICES": "0"}, 2)])
def test_only_a_gpu_worker_gets_a_new_process_for_each_task(environment, expected_count):
    with closing(ProcessPool([environment])) as pool:
        process_ids = {pool.submit(os.getpid).result() for _ in range(2)}
    assert len(process_ids) == expected_count


def test_workers_run_concurrently(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(ProcessPool([{}, {}])) as pool:
        waiting_future = submit_code(pool, "while not os.path.exists('done'): time.sleep(0.01)")
        submit_code(pool, "os.mkdir('done')")
        assert waiting_future.result(TIMEOUT_SECONDS) is None


def test_a_task_is_retried_when_its_worker_dies(pool):
    future = submit_code(pool, "if not os.path.exists('attempted'): os.mkdir('attempted'); os._exit(1)")
    assert future.result() is None


def test_a_task_fails_after_three_retries(pool, tmp_path):
    with pytest.raises(WorkerDiedError, match="exit status 1: the cause"):
        submit_code(pool, "os.mkdir(str(os.getpid())); sys.exit('the cause')").result()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_failed_task_does_not_stop_the_next(pool):
    pool.submit(partial(os._exit, 1))
    assert pool.submit(int).result() == 0


@posix_only
def test_closing_lets_the_running_task_handle_sigterm_and_starts_no_other(pool, tmp_path):
    handler = "lambda *_: (time.sleep(0.2), os.mkdir('saved'), sys.exit())"
    submit_code(pool, f"signal.signal(signal.SIGTERM, {handler}); os.mkdir('started'); time.sleep(600)")
    submit_code(pool, "os.mkdir('queued')")
    wait_until((tmp_path / "started").exists)
    pool.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "started"]


@posix_only
def test_closing_kills_a_worker_that_ignores_sigterm(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("buzzasr.sweeps.process_pool._TERMINATION_TIMEOUT_SECONDS", 0.1)
    process_id = pool.submit(os.getpid).result()
    submit_code(pool, "signal.signal(signal.SIGTERM, signal.SIG_IGN); os.mkdir('started'); time.sleep(600)")
    wait_until((tmp_path / "started").exists)
    pool.close()
    assert not is_running(process_id)


def test_no_process_survives_a_killed_driver(tmp_path):
    with subprocess.Popen([sys.executable, "-c", DRIVER_SCRIPT], cwd=tmp_path) as driver:
        try:
            wait_until((tmp_path / "ids").exists)
        finally:
            driver.kill()
    process_ids = list(map(int, (tmp_path / "ids").read_text().split()))
    wait_until(lambda: not any(map(is_running, process_ids)))


@pytest.mark.parametrize(
    ("core_count", "gpu_ids", "cpus_per_run", "expected"),
    [
        (8, [], None, [("8", None)]),
        (8, [], 3, [("3", None), ("3", None)]),
        (8, ["2", "5"], None, [("4", "2"), ("4", "5")]),
        (8, ["2", "5"], 1, [("1", "2"), ("1", "5")]),
        (8, ["2", "5"], 8, [("8", "2")]),
        (1, ["2", "5"], None, [("1", "2")]),
    ],
)
def test_each_worker_gets_a_gpu_and_its_share_of_the_cores(core_count, gpu_ids, cpus_per_run, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    environments = allocate_resources(core_count, gpu_ids, cpus_per_run)
    resources = [(variables["OMP_NUM_THREADS"], variables.get("CUDA_VISIBLE_DEVICES")) for variables in environments]
    assert resources == expected


def test_more_cores_than_the_machine_has_are_rejected():
    with pytest.raises(BuzzError, match="cpus_per_run is 3, but this machine has 2"):
        allocate_resources(2, [], 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible_ids", "device", "expected"),
    [("", "auto", ["0", "1"]), ("3,GPU-a", "cuda", ["3", "GPU-a"]), ("3,5", "cuda:1", ["3,5"])],
)
def test_gpu_ids_follow_the_visible_devices(visible_ids, device, expected, monkeypatch):
    import torch

    from buzzasr.models.device import Hardware

    monkeypatch.setattr(Hardware, "detect", lambda _: Hardware(torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_ids)
    assert _find_gpu_ids(device) == expected


@pytest.mark.slow
def test_an_unknown_device_is_rejected_before_any_task():
    with pytest.raises(BuzzError, match="no device 'tpu'"):
        ProcessPool.from_hardware("tpu", None)
