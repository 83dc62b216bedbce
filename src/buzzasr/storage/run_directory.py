"""The layout of a run directory, and access to its records."""

from dataclasses import asdict
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.storage.migrations import migrate_run_record, migrate_summary
from buzzasr.storage.model_info import read_model_info
from buzzasr.storage.schemas import RunRecord, Summary, TrainingRunRecord
from buzzasr.utils.io import read_json, remove_path, write_json


class RunDirectory:
    """The paths of a run's files. docs/runs.md describes their content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_path = path / "run.json"
        self.summary_path = path / "summary.json"
        self.metrics_path = path / "metrics.jsonl"
        self.excluded_rows_path = path / "left-out.jsonl"
        self.generated_dev_path = path / "made-dev.jsonl"
        self.dev_sample_path = path / "dev-sample.jsonl"
        self.dev_results_path = path / "dev-results.jsonl"
        self.vocabulary_path = path / "training-words.json"
        self.model_directory = path / "model"
        self.rejected_model_directory = path / "rejected-model"
        self.checkpoint_directory = path / "checkpoints"
        self.tokenizer_directory = self.checkpoint_directory / "tokenizer"
        self.rounds_directory = self.checkpoint_directory / "rounds"
        self.cache_directory = path / ".setup-cache"
        self.model_directories = [self.model_directory, self.rejected_model_directory]
        self.log_paths = [
            self.metrics_path,
            self.excluded_rows_path,
            self.generated_dev_path,
            self.dev_sample_path,
            self.dev_results_path,
            self.vocabulary_path,
        ]

    @property
    def replacement(self) -> RunDirectory:
        """The directory in which `--overwrite` trains, so the finished run is kept until the new one is complete."""
        return RunDirectory(self.path / "replacement")

    @property
    def staging(self) -> RunDirectory:
        """The directory of the model and the summary until they are published."""
        return RunDirectory(self.checkpoint_directory / "staged")

    @property
    def has_results(self) -> bool:
        return any(path.exists() for path in (self.summary_path, *self.model_directories))

    def read_record(self) -> RunRecord | None:
        """Return `run.json`, or None if no run has started. Raises `BuzzError` if other files have a run's names."""
        content = read_json(self.record_path) if self.record_path.is_file() else {}
        if "request" in content:
            return migrate_run_record(content, self.record_path)
        reserved_paths = [self.record_path, self.summary_path, self.checkpoint_directory, *self.model_directories]
        for path in (*reserved_paths, *self.log_paths):
            if path.exists():
                raise BuzzError(f"{self.path} contains {path.name}, but is not a buzzasr run. Give another --out.")
        return None

    def start_run(self, record: RunRecord) -> None:
        """Remove the files of an unfinished run, and no others, then write `run.json`."""
        assert not self.has_results
        # Checkpoints are removed first, so that an interruption leaves no resumable mixture of two runs.
        for path in (self.checkpoint_directory, *self.log_paths):
            remove_path(path)
        write_json(self.record_path, record)

    def read_summary(self) -> Summary:
        return migrate_summary(read_json(self.summary_path))

    def write_summary(self, summary: Summary) -> None:
        write_json(self.summary_path, asdict(summary))

    def remove_checkpoints(self) -> None:
        """Remove the checkpoints and the cache of a finished run. The user's own `checkpoints` directory is kept."""
        if self.tokenizer_directory.is_dir() or self.staging.path.is_dir():
            remove_path(self.checkpoint_directory)
        remove_path(self.cache_directory)


def create_training_run_record(summary: Summary) -> TrainingRunRecord:
    data = summary.data
    record = TrainingRunRecord(
        base=summary.base,
        base_licence=summary.base_licence,
        sources=data["sources"],
        licences=data["licences"],
        utterances=data["utterances"],
        hours=data["hours"],
        text_files=data["text_files"],
        text_lines=data["text_lines"],
    )
    if "pseudo_labeled_hours" in data:
        record["pseudo_labeled_hours"] = data["pseudo_labeled_hours"]
    return record


def read_training_runs(model_directory: Path) -> list[TrainingRunRecord]:
    """Return the runs that produced a model, the earliest first. An empty record stands for unknown runs."""
    info = read_model_info(model_directory)
    if info is None:
        return []
    if info.training_runs is not None:
        return list(info.training_runs)
    # Model formats 1 and 2 do not list their runs, but the summary beside the model describes the last one.
    run = RunDirectory(model_directory.parent)
    if run.model_directory != model_directory or not run.summary_path.is_file():
        return [TrainingRunRecord()]
    summary = run.read_summary()
    return [] if "rejected" in summary.scores else [create_training_run_record(summary)]
