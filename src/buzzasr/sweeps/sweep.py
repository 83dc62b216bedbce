"""The `sweep` command as a function."""

import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypedDict

from buzzasr.errors import BuzzError
from buzzasr.storage.identity import list_changes, require_no_changes
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import SWEEP_FORMAT, ErrorRateName, SweepRecord
from buzzasr.sweeps.driver import Failure, run_sweep
from buzzasr.sweeps.estimates import CostEstimator
from buzzasr.sweeps.executors import open_executor
from buzzasr.sweeps.jobs import ZERO_SHOT, Job, JobRecord, LanguageData, expand_plan, resolve_path
from buzzasr.sweeps.plan import Plan, read_plan
from buzzasr.sweeps.sweep_directory import RESULT_FILE, EvaluationRecord, SweepDirectory
from buzzasr.sweeps.tasks import SweepContext
from buzzasr.utils.io import StrPath, lock_directory, remove_partial_files, to_list, write_json

# One changed setting can differ in every run.
_MAX_LISTED_CHANGES = 3


class Winner(TypedDict):
    """The name and the scores of a language's best run."""

    run: str
    dev: EvaluationRecord
    test: EvaluationRecord


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`. The field names are the keys of its --json output."""

    path: str
    jobs: Sequence[JobRecord]
    """In a dry run, each is a `JobEstimate`."""
    estimate: dict[str, float] = field(default_factory=dict)
    """In a dry run, the total compute and disk space."""
    winners: dict[str, Winner] = field(default_factory=dict)
    """By language code."""
    failures: list[Failure] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """The `total` wall time of this call, and the workers' time by kind of task."""


def sweep(
    plan: StrPath,
    *,
    out: StrPath | None = None,
    address: str | None = None,
    dry_run: bool = False,
    languages: str | Iterable[str] | None = None,
    corpus: StrPath | Iterable[StrPath] | None = None,
    text: StrPath | Iterable[StrPath] | None = None,
    base: StrPath | None = None,
    minutes: float | None = None,
    faithful: bool | None = None,
    seeds: Iterable[int] | None = None,
    baselines: str | Iterable[str] | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
) -> Sweep:
    """Train and score the runs of `plan`, a TOML file or a built-in name. Repeating the call resumes the sweep.

    The files go to the directory `out`. Tasks run on the Ray cluster at `address`, or on one that this process has
    joined, or else in a pool of local processes. `dry_run` only estimates the cost. The keywords from `languages` to
    `settings` override the plan. A failed task stops no other, and is listed in the result's `failures`.
    """
    start_time = time.monotonic()
    overrides = {
        "languages": None if languages is None else to_list(languages),
        "baselines": _resolve_patterns(baselines),
        "corpora": _resolve_patterns(corpus),
        "text": _resolve_patterns(text),
        "base": base and resolve_path(os.fspath(base), Path.cwd()),
        "minutes": minutes,
        "faithful": faithful,
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    parsed_plan, plan_directory = read_plan(plan, overrides, list(seeds or ()), dict(settings or {}))
    parsed_plan = _resolve_models(parsed_plan, plan_directory)
    data, jobs = expand_plan(parsed_plan, plan_directory)
    directory = SweepDirectory(Path(out or f"sweep-{Path(plan).stem}").absolute())
    if dry_run:
        estimator = CostEstimator(parsed_plan, parsed_plan.base or _choose_default_base(parsed_plan, device), data)
        estimates = [estimator.estimate_job(job) for job in jobs]
        return Sweep(str(directory.path), estimates, estimator.estimate_totals(estimates))

    with _lock_sweep_directory(directory):
        record = _build_record(directory, parsed_plan, data, jobs)
        with open_executor(address, device, parsed_plan.cpus_per_run) as executor:
            if not record["asked"]["base"]:
                # The default depends on the workers' hardware.
                executor.submit(partial(_choose_default_base, parsed_plan, device))
                record["asked"]["base"] = executor.wait_for_completion().result()
            write_json(directory.record_path, record)
            context = SweepContext(directory, parsed_plan, record["asked"]["base"], device, data)
            failures, seconds = run_sweep(executor, context, jobs)
        seconds["total"] = time.monotonic() - start_time
        record["failures"] = [
            {"language": failure.language, "task": failure.task, "cause": failure.cause} for failure in failures
        ]
        write_json(directory.record_path, record)
    winners = _read_winners(directory, data, parsed_plan.select_by)
    job_records = [job.to_record() for job in jobs]
    return Sweep(str(directory.path), job_records, winners=winners, failures=failures, seconds=seconds)


def _resolve_patterns(patterns: StrPath | Iterable[StrPath] | None) -> list[str] | None:
    """Make paths and path patterns absolute, since they are relative to the working directory, not to the plan."""
    if patterns is None:
        return None
    names = [os.fspath(pattern) for pattern in to_list(patterns)]
    return [str(Path.cwd() / name) if os.path.exists(name) or "{" in name or "*" in name else name for name in names]


def _resolve_models(plan: Plan, plan_directory: Path) -> Plan:
    """Return `plan` with absolute paths for local models, and with the base as its first baseline."""
    base = plan.base and resolve_path(plan.base, plan_directory)
    baselines = [resolve_path(name, plan_directory) for name in plan.baselines if name not in (ZERO_SHOT, "none")]
    return plan.model_copy(update={"base": base, "baselines": [ZERO_SHOT, *baselines]})


def _choose_default_base(plan: Plan, device: str) -> str:
    from buzzasr.models.device import Hardware

    allow_lora = all(system.recipe == "auto" for system in plan.systems)
    return Hardware.detect(device).choose_default_base(allow_lora)


@contextmanager
def _lock_sweep_directory(directory: SweepDirectory) -> Generator[None]:
    for path in (directory.models_directory, directory.languages_directory):
        if path.exists() and not directory.record_path.exists():
            raise BuzzError(f"{directory.path} contains {path.name}, but is not a buzzasr sweep. Give another --out.")
    with lock_directory(directory.path, "Another sweep is running"):
        remove_partial_files(directory.models_directory)
        yield


def _build_record(directory: SweepDirectory, plan: Plan, data: dict[str, LanguageData], jobs: list[Job]) -> SweepRecord:
    """Merge `plan` into the stored record. Raises `BuzzError` if it changes an argument that stored results used."""
    stored_record = SweepRecord(format=SWEEP_FORMAT, asked={}, systems=[], failures=[])
    if directory.record_path.exists():
        stored_record = directory.read_record()
    stored = stored_record["asked"]
    requested: dict[str, object] = {
        "minutes": plan.minutes,
        "faithful": plan.faithful,
        "select_by": plan.select_by,
        "base": plan.base or stored.get("base"),
    }
    has_results = any(directory.languages_directory.glob(f"*/*/*/{RESULT_FILE}"))
    used_keys = list(requested) if has_results else []
    for code, language_data in data.items():
        key = f"the data of {code}"
        requested[key] = language_data.to_record()
        if directory.get_data_record_path(code).exists():
            used_keys.append(key)
    for job in jobs:
        key = f"the run {job.language}/{job.name}"
        requested[key] = job.to_record()
        if RunDirectory(directory.get_run_directory(job.language, job.name)).record_path.exists():
            used_keys.append(key)
    used_arguments = {key: stored[key] for key in used_keys if key in stored}
    changes = list_changes(used_arguments, {key: requested[key] for key in used_arguments})
    require_no_changes(changes[:_MAX_LISTED_CHANGES], directory.path, "a sweep")
    systems = dict.fromkeys([*stored_record["systems"], *(system.name for system in plan.systems)])
    return SweepRecord(format=SWEEP_FORMAT, asked=stored | requested, systems=list(systems), failures=[])


def _read_winners(directory: SweepDirectory, languages: Iterable[str], select_by: ErrorRateName) -> dict[str, Winner]:
    winners = {}
    for language in languages:
        if run := directory.select_winner(language, select_by):
            scores = directory.read_run_results(language)[run]["scores"][language]
            winners[language] = Winner(run=run.name, dev=scores["dev"], test=scores["test"])
    return winners
