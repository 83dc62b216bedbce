"""The results files of `evaluate`, and the choice among those of a run."""

import re
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.corpus.types import SPLITS
from buzzasr.errors import BuzzError
from buzzasr.reports.samples import embed_audio
from buzzasr.storage.migrations import migrate_result_row
from buzzasr.storage.model_info import get_model_id
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.text.normalization import TextNormalizer
from buzzasr.utils.io import read_json_lines


class ResultRow(TypedDict):
    """A line of a results file of `evaluate`. Files of earlier releases lack the optional keys."""

    audio_filepath: str
    audio_channel: NotRequired[int | None]
    offset: float | None
    duration: float | None
    seconds: NotRequired[float]
    source: str
    language: str
    speaker: str | None
    reference: str
    hypothesis: str
    character_errors: int
    characters: int
    word_errors: int
    words: int
    split: NotRequired[str]
    decoding: NotRequired[str]
    model_id: NotRequired[str | None]
    ignore_spaces: NotRequired[bool]
    keep: NotRequired[str]
    includes_training_audio: NotRequired[bool]


def list_results(run: RunDirectory) -> list[Path]:
    """Return the results files of the run's model, the most informative first."""
    # A run may have been copied without its model, or a sweep may have deleted it.
    has_model = run.model_directory.is_dir()
    model_id = get_model_id(run.model_directory)
    priorities = {}
    for path in [*run.path.glob("evaluations/*.jsonl"), run.dev_results_path]:
        rows = read_results(path) if path.is_file() and not path.name.startswith("demo-before") else []
        if rows and (not has_model or rows[0].get("model_id") == model_id):
            priorities[path] = _compute_priority(path, rows)
    return sorted(priorities, key=priorities.__getitem__, reverse=True)


def evaluate_dev_sample(run: RunDirectory, device: str) -> Path:
    """Return a new results file, for a run that has none."""
    record = run.read_record() if run.dev_sample_path.is_file() else None
    if not record:
        raise BuzzError(f"{run.path} has no scored utterances. Run `buzzasr evaluate` on it first.")
    from buzzasr.inference.evaluate import evaluate

    evaluation = evaluate(
        run.path,
        run.dev_sample_path,
        split="dev",
        ignore_spaces=record["config"]["ignore_spaces"],
        keep=record["config"]["keep"],
        include_training_audio=True,
        device=device,
    )
    return Path(evaluation.results)


def read_results(path: Path) -> list[ResultRow]:
    return cast(list[ResultRow], read_json_lines(path))


def _compute_priority(path: Path, rows: list[ResultRow]) -> tuple[bool, int, bool, int, int, str]:
    """Prefer held-out audio, then test to dev, then the default decoding, more utterances, and the later file."""
    row = migrate_result_row(rows[0], path)
    is_held_out = not row.get("includes_training_audio")
    number_match = re.search(r"-(\d+)$", path.stem)
    file_number = int(number_match[1]) if number_match else 1
    return is_held_out, SPLITS.index(row["split"]), row["decoding"] == "auto", len(rows), file_number, path.name


def create_normalizer(row: ResultRow) -> TextNormalizer:
    return TextNormalizer(row["language"], row.get("ignore_spaces", False), row.get("keep", ""))


def embed_row_audio(row: ResultRow) -> str | None:
    """Return the `embed_audio` of the utterance."""
    seconds = row["duration"] if row["offset"] is not None and row["duration"] else 2 * WINDOW_SECONDS
    return embed_audio(Path(row["audio_filepath"]), row["offset"] or 0, seconds, row.get("audio_channel"))
