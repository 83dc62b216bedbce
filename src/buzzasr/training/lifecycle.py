"""Decide whether a `train` command starts, resumes or replaces a run, and publish the staged results."""

import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.storage.identity import Identity, list_changes, require_no_changes
from buzzasr.storage.model_info import EXTRAS_DIRECTORY
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import RunIdentity, RunRecord
from buzzasr.training.checkpoint import CheckpointManager
from buzzasr.training.context import TrainArguments
from buzzasr.utils.io import lock_directory, remove_path, replace_atomically
from buzzasr.utils.outputs import find_unused_path


@dataclass(frozen=True)
class RunPlan:
    run: RunDirectory
    """The directory to train in: the output directory, or that of its replacement."""
    resumed_record: RunRecord | None


@contextmanager
def lock_run(run: RunDirectory, arguments: TrainArguments) -> Generator[None]:
    """Lock `run`. Publish staged results on entry, which completes a killed command, and on success."""
    if Path(arguments.base).resolve() in (path.resolve() for path in (run.path, *run.model_directories)):
        raise BuzzError(f"Training into {run.path} would destroy the base that it starts from. Give another --out.")
    # A missing input must be reported before the directory is created.
    _ = arguments.identity, arguments.checksums
    with lock_directory(run.path, "Another command is training"):
        _publish_results(run)
        try:
            yield
        finally:
            # It is empty if the inputs were refused.
            with suppress(OSError):
                run.replacement.path.rmdir()
        _publish_results(run)


def plan_run(run: RunDirectory, arguments: TrainArguments) -> RunPlan | None:
    """Return where and how to train, or None if `run` is a finished run of `arguments`.

    Raises `BuzzError` if `run` contains another run and `arguments.overwrite` is false.
    """
    record = run.read_record()
    if not run.has_results:
        has_progress = CheckpointManager(run.checkpoint_directory).has_checkpoint() or _has_started_round(run)
        if record and has_progress and not arguments.overwrite:
            require_no_changes(_list_run_changes(record, arguments), run.path, "an unfinished run", can_overwrite=True)
            return RunPlan(run, record)
        return RunPlan(run, _find_interrupted_overwrite(run, arguments))
    assert record
    replacement = run.replacement
    resumed_record = _find_interrupted_overwrite(replacement, arguments)
    if arguments.overwrite:
        if not replacement.record_path.exists() and any(replacement.path.glob("[!.]*")):
            raise BuzzError(f"--overwrite trains in {replacement.path}, which contains other files. Rename it.")
        replacement.path.mkdir(exist_ok=True)
        return RunPlan(replacement, resumed_record)
    changes = _list_run_changes(record, arguments)
    if resumed_record and changes:
        raise BuzzError(
            f"{run.path} contains a finished run, and this command began to replace it. Give --overwrite to resume."
        )
    require_no_changes(changes, run.path, "a finished run", can_overwrite=True)
    for path in (run.model_directory, run.summary_path):
        if not path.exists():
            raise BuzzError(
                f"{run.path} contains a finished run, but {path} is missing. "
                "Restore it, give another --out, or give --overwrite to train again."
            )
    run.remove_checkpoints()
    return None


def _find_interrupted_overwrite(run: RunDirectory, arguments: TrainArguments) -> RunRecord | None:
    """Return the record of an identical, resumable `--overwrite` command, so that repeating it does not restart."""
    record = run.read_record()
    if record and record["overwrite"] and not _list_run_changes(record, arguments):
        if _has_started_round(run):
            return record
        # With a missing or damaged checkpoint, --overwrite restarts.
        with suppress(BuzzError):
            CheckpointManager(run.checkpoint_directory).read_state()
            return record
    return None


def _has_started_round(run: RunDirectory) -> bool:
    return any(run.rounds_directory.glob("*/run.json"))


def mirror_files(source_paths: Iterable[Path], directory: Path) -> None:
    """Copy each file into `directory`. Where a source does not exist, remove the file of its name."""
    for source_path in source_paths:
        if source_path.exists():
            with replace_atomically(directory / source_path.name) as temporary_path:
                shutil.copyfile(source_path, temporary_path)
        else:
            (directory / source_path.name).unlink(missing_ok=True)


def _list_run_changes(record: RunRecord, arguments: TrainArguments) -> list[str]:
    changes = list_changes(
        _flatten_identity(record["request"]),
        _flatten_identity(arguments.identity),
        ("corpus", "text", "unlabeled audio"),
    )
    return changes or [
        f"the content of the {name} has changed"
        for name, checksum in record["checksums"].items()
        if checksum != arguments.checksums[name]
    ]


def _flatten_identity(identity: RunIdentity) -> Identity:
    names = {"unlabeled": "unlabeled audio"}
    arguments = {names.get(name, name): value for name, value in identity.items() if name != "settings"}
    return arguments | identity["settings"]


def _publish_results(run: RunDirectory) -> None:
    for source in (run, run.replacement):
        if source.record_path.is_file() and source.staging.summary_path.is_file():
            _move_staged_results(source, run)


def _move_staged_results(source: RunDirectory, run: RunDirectory) -> None:
    """Move the staged results of `source` into `run`. Each step is idempotent, so it is safe to kill and repeat."""
    staging = source.staging
    run.summary_path.unlink(missing_ok=True)
    if staging.model_directory.exists():
        remove_path(run.rejected_model_directory)
        if run.model_directory.exists():
            _move_replaced_model(run, staging)
        staging.model_directory.rename(run.model_directory)
    if staging.rejected_model_directory.exists():
        staging.rejected_model_directory.rename(run.rejected_model_directory)
    if source is not run:
        mirror_files([source.record_path, *source.log_paths], run.path)
    staging.summary_path.rename(run.summary_path)
    run.remove_checkpoints()
    if source is not run:
        remove_path(source.path)


def _move_replaced_model(run: RunDirectory, staging: RunDirectory) -> None:
    """Move the old model into `staging`, for deletion. Files that the user added to it go to the new model."""
    for path in run.model_directory.iterdir():
        if path.name != EXTRAS_DIRECTORY.name and not (staging.model_directory / path.name).exists():
            shutil.move(path, staging.model_directory)
    run.model_directory.rename(find_unused_path(staging.path, "replaced-model"))
