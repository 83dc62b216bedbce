from concurrent.futures import Future

import pytest

from buzzasr.sweeps.driver import run_sweep
from buzzasr.sweeps.jobs import expand_plan
from buzzasr.sweeps.plan import Plan, System
from buzzasr.sweeps.sweep_directory import SweepDirectory
from buzzasr.sweeps.tasks import SweepContext, TaskOutcome
from buzzasr.utils.worker_process import WorkerDiedError


class FakeExecutor:
    """Completes the latest task first, without running it. `exceptions` is by task label."""

    def __init__(self, exceptions):
        self.exceptions = exceptions
        self.pending = []
        self.completed_labels = []

    def submit(self, function, use_gpu=True):
        _, task = function.args
        future = Future()
        self.pending.append((f"{task.languages[0]}/{task.name}", future))
        return future

    def wait_for_completion(self):
        label, future = self.pending.pop()
        self.completed_labels.append(label)
        if label in self.exceptions:
            future.set_exception(self.exceptions[label])
        else:
            future.set_result(TaskOutcome(None, 1))
        return future


@pytest.fixture
def run_fake_sweep(tmp_path):
    def run_fake_sweep(exceptions):
        plan = Plan(languages=["ka", "hy"], systems=[System(name="mono"), System(name="pair", pairs=[("hy", "ka")])])
        data, jobs = expand_plan(plan, tmp_path)
        executor = FakeExecutor(exceptions)
        failures, _ = run_sweep(executor, SweepContext(SweepDirectory(tmp_path), plan, "base", "cpu", data), jobs)
        return executor.completed_labels, failures

    return run_fake_sweep


def test_a_run_waits_for_the_data_of_all_its_languages(run_fake_sweep):
    labels, _ = run_fake_sweep({})
    assert labels == ["hye/data", "hye/mono-42", "kat/data", "hye/pair-kat-42", "kat/mono-42"]


def test_a_data_error_skips_only_the_runs_that_need_that_data(run_fake_sweep):
    labels, _ = run_fake_sweep({"kat/data": OSError()})
    assert labels == ["hye/data", "hye/mono-42", "kat/data"]


def test_a_data_error_is_one_failure_for_each_affected_language(run_fake_sweep):
    _, failures = run_fake_sweep({"kat/data": OSError()})
    assert [(failure.language, failure.task) for failure in failures] == [("kat", "data"), ("hye", "pair-kat-42")]


def test_a_worker_that_dies_in_every_attempt_is_a_failure(run_fake_sweep):
    _, [failure] = run_fake_sweep({"hye/mono-42": WorkerDiedError("signal 9")})
    assert "died in all 4 attempts (signal 9)" in failure.cause
