"""The layout of a sweep directory, the schemas of its result files, and the selection of each language's best run."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from buzzasr.storage.migrations import migrate_sweep_record
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import ErrorRateName, ScoresRecord, SweepRecord
from buzzasr.sweeps.jobs import JobRecord
from buzzasr.utils.io import read_json, remove_path, replace_atomically, write_json

RESULT_FILE = "result.json"

_WINNER_FILE = "sweep-run.json"


class EvaluationRecord(ScoresRecord):
    sources: dict[str, ScoresRecord]
    left_out: dict[str, int]


class LatencyRecord(TypedDict):
    model: str
    language: str
    script: str
    utterances: int
    milliseconds: float
    tokens_per_second: float
    tokens: float
    device: str


class ModelScores(TypedDict):
    """The measurements of one model in one language. A baseline has no `dev`, and a third-party one only `test`."""

    test: EvaluationRecord
    dev: NotRequired[EvaluationRecord]
    tokenizer: NotRequired[dict[str, float]]
    """The fields of `TokenizerMetrics`."""
    latency: NotRequired[LatencyRecord]


class RunResult(JobRecord):
    """`result.json` of a run. `scores` is by language code."""

    seconds: float
    scores: dict[str, ModelScores]


class BaselineResult(TypedDict):
    """`result.json` of a baseline. `scores` is empty if the model does not support the language."""

    system: str
    scores: dict[str, ModelScores]


@dataclass(frozen=True)
class SweepDirectory:
    """The paths of a sweep's files, which docs/sweeps.md describes. Each `language` is a language code."""

    path: Path

    @property
    def record_path(self) -> Path:
        return self.path / "sweep.json"

    @property
    def models_directory(self) -> Path:
        return self.path / "models"

    @property
    def languages_directory(self) -> Path:
        return self.path / "languages"

    def get_data_directory(self, language: str) -> Path:
        return self.languages_directory / language / "data"

    def get_data_record_path(self, language: str) -> Path:
        """The file is written once the language's data is prepared."""
        return self.languages_directory / language / "data.json"

    def get_run_directory(self, language: str, name: str) -> Path:
        return self.languages_directory / language / "runs" / name

    def get_baseline_directory(self, language: str, name: str) -> Path:
        return self.languages_directory / language / "baselines" / re.sub(r"[^\w.-]+", "-", name)

    def read_record(self) -> SweepRecord:
        return migrate_sweep_record(read_json(self.record_path), self.record_path)

    def read_run_results(self, language: str) -> dict[Path, RunResult]:
        """Return the result of each finished run, by its directory."""
        paths = sorted((self.languages_directory / language).glob(f"runs/*/{RESULT_FILE}"))
        return {path.parent: cast(RunResult, read_json(path)) for path in paths}

    def read_baseline_results(self, language: str) -> dict[Path, BaselineResult]:
        paths = sorted((self.languages_directory / language).glob(f"baselines/*/{RESULT_FILE}"))
        return {path.parent: cast(BaselineResult, read_json(path)) for path in paths}

    def select_winner(self, language: str, select_by: ErrorRateName) -> Path | None:
        """Return the monolingual run with the lowest dev error rate. In a tie, prefer one that still has its model."""
        sort_keys = {
            run: (result["scores"][language]["dev"][select_by], not RunDirectory(run).model_directory.is_dir())
            for run, result in self.read_run_results(language).items()
            if not result["partner"]
        }
        return min(sort_keys, key=sort_keys.__getitem__, default=None)

    def publish_winner(self, language: str, select_by: ErrorRateName, keep_losers: bool) -> None:
        """Copy the best model so far to `models/`. Unless `keep_losers`, delete the models of other finished runs."""
        winner = self.select_winner(language, select_by)
        published_directory = self.models_directory / language
        marker_path = published_directory / _WINNER_FILE
        published_name = read_json(marker_path)["run"] if marker_path.is_file() else None
        if winner and winner.name != published_name:
            with replace_atomically(published_directory) as temporary_path:
                shutil.copytree(RunDirectory(winner).model_directory, temporary_path, copy_function=_link_or_copy)
                write_json(temporary_path / _WINNER_FILE, {"run": winner.name})
                if published_directory.exists():
                    published_directory.rename(temporary_path.with_name("replaced"))
        if keep_losers:
            return
        for run in self.read_run_results(language).keys() - {winner}:
            for model_directory in RunDirectory(run).model_directories:
                remove_path(model_directory)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, destination)
