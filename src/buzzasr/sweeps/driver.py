"""Submit a sweep's tasks to an executor in dependency order, and collect their outcomes."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from buzzasr.sweeps.executors import Executor
from buzzasr.sweeps.jobs import Job
from buzzasr.sweeps.process_pool import MAX_RETRIES
from buzzasr.sweeps.sweep_directory import RESULT_FILE
from buzzasr.sweeps.tasks import SweepContext, Task, TaskOutcome, execute_task
from buzzasr.utils.logging import create_progress_bar, log
from buzzasr.utils.worker_process import WorkerDiedError


@dataclass(frozen=True)
class Failure:
    language: str
    task: str
    cause: str


def run_sweep(executor: Executor, context: SweepContext, jobs: list[Job]) -> tuple[list[Failure], dict[str, float]]:
    """Run the tasks that have no result yet. Return the failures, and the workers' seconds by kind of task."""
    plan = context.plan
    for language in context.data:
        context.directory.publish_winner(language, plan.select_by, plan.keep_losers)
    tasks = _list_pending_tasks(context, jobs)
    run_count = len([task for task in tasks if task.job])
    log.info("%d of %d runs remain. The base model is %s.", run_count, len(jobs), context.base)

    failures: dict[tuple[str, str], Failure] = {}
    seconds: dict[str, float] = {}
    with create_progress_bar() as progress_bar:
        progress_id = progress_bar.add_task("Sweeping", total=len(tasks))
        for number, (task, outcome) in enumerate(_schedule_tasks(executor, context, tasks), 1):
            language = task.languages[0]
            seconds[task.kind] = seconds.get(task.kind, 0) + outcome.seconds
            if not outcome.error:
                log.info("[%d/%d] %s, %s: done in %.0f s.", number, len(tasks), language, task.name, outcome.seconds)
            elif (language, outcome.error) not in failures:
                failures[language, outcome.error] = Failure(language, task.name, outcome.error)
                log.warning("%s, %s: %s", language, task.name, outcome.error)
            if task.job:
                context.directory.publish_winner(language, plan.select_by, plan.keep_losers)
            progress_bar.advance(progress_id)
    return list(failures.values()), seconds


def _list_pending_tasks(context: SweepContext, jobs: list[Job]) -> list[Task]:
    directory = context.directory
    tasks = []
    for language in context.data:
        if not directory.get_data_record_path(language).exists():
            tasks.append(Task("prepare", "data", [language]))
        for name in context.plan.baselines:
            if not (directory.get_baseline_directory(language, name) / RESULT_FILE).exists():
                tasks.append(Task("score_baseline", name, [language]))
    for job in jobs:
        if not (directory.get_run_directory(job.language, job.name) / RESULT_FILE).exists():
            tasks.append(Task("run", job.name, job.languages, job))
    return tasks


def _schedule_tasks(executor: Executor, context: SweepContext, tasks: list[Task]) -> Iterator[tuple[Task, TaskOutcome]]:
    """Yield each task as it completes. A task waits for its languages' data, and inherits an error in preparing it."""
    submitted_tasks: dict[Future[TaskOutcome], Task] = {}
    unprepared_languages = {task.languages[0] for task in tasks if task.kind == "prepare"}
    data_errors: dict[str, str] = {}

    def submit_task(task: Task) -> None:
        task_context = replace(context, data={language: context.data[language] for language in task.languages})
        future = executor.submit(partial(execute_task, task_context, task), use_gpu=task.kind != "prepare")
        submitted_tasks[future] = task

    for task in tasks:
        if task.kind == "prepare":
            submit_task(task)
    blocked_tasks = [task for task in tasks if task.kind != "prepare"]
    while True:
        ready_tasks = [task for task in blocked_tasks if unprepared_languages.isdisjoint(task.languages)]
        blocked_tasks = [task for task in blocked_tasks if unprepared_languages.intersection(task.languages)]
        for task in ready_tasks:
            if errors := [data_errors[language] for language in task.languages if language in data_errors]:
                yield task, TaskOutcome(errors[0])
            else:
                submit_task(task)
        if not submitted_tasks:
            return
        completed_future = executor.wait_for_completion()
        task = submitted_tasks.pop(completed_future)
        outcome = _get_outcome(completed_future)
        if task.kind == "prepare":
            unprepared_languages.remove(task.languages[0])
            if outcome.error:
                data_errors[task.languages[0]] = outcome.error
        yield task, outcome


def _get_outcome(future: Future[TaskOutcome]) -> TaskOutcome:
    try:
        return future.result()
    except WorkerDiedError as error:
        return TaskOutcome(f"The worker died in all {1 + MAX_RETRIES} attempts ({error}). Check the free memory.")
    except Exception as error:  # A node of a cluster may be unable to import the task.
        return TaskOutcome(f"{type(error).__name__}: {error}")
