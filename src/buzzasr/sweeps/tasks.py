"""The tasks that a sweep's workers run. Each is idempotent: it keeps an existing result, and resumes partial work."""

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, cast

from filelock import FileLock

from buzzasr.corpus.readers.manifest import INFO_FILE, ManifestRow
from buzzasr.corpus.types import SPLITS
from buzzasr.data.preparing import prepare_corpus
from buzzasr.errors import BuzzError, UnsupportedLanguageError
from buzzasr.inference.evaluate import evaluate
from buzzasr.inference.latency import latency
from buzzasr.models.host import configure_allocator
from buzzasr.storage.migrations import migrate_corpus_info
from buzzasr.storage.model_info import has_ctc_head, has_stock_ctc_head, read_model_type
from buzzasr.sweeps.jobs import BASELINE_MODELS, ZERO_SHOT, Job, LanguageData
from buzzasr.sweeps.plan import Plan
from buzzasr.sweeps.sweep_directory import (
    RESULT_FILE,
    BaselineResult,
    EvaluationRecord,
    LatencyRecord,
    ModelScores,
    RunResult,
    SweepDirectory,
)
from buzzasr.text.scripts import get_script_group
from buzzasr.tokenizer.metrics import measure_tokenizer
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.summary import create_scores_record
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import read_json, read_json_lines, remove_partial_files, remove_path, write_json, write_json_lines
from buzzasr.utils.logging import log

_MAX_TEST_TRANSCRIPTS = 2000


@dataclass(frozen=True)
class SweepContext:
    """The arguments that all tasks of a sweep share."""

    directory: SweepDirectory
    plan: Plan
    base: str
    device: str
    data: dict[str, LanguageData]
    """By language code."""


@dataclass(frozen=True)
class Task:
    kind: Literal["prepare", "score_baseline", "run"]
    name: str
    """`data`, or the name of the baseline or the run."""
    languages: list[str]
    job: Job | None = None


@dataclass(frozen=True)
class TaskOutcome:
    error: str | None
    seconds: float = 0.0


def execute_task(context: SweepContext, task: Task) -> TaskOutcome:
    """Run `task` in a worker process. An exception is returned as the outcome's `error`, so it stops no other task."""
    start_time = time.monotonic()
    configure_allocator()
    message = None
    try:
        if not context.directory.record_path.is_file():
            raise BuzzError(f"A worker cannot access {context.directory.path}. Give an --out that every node shares.")
        if task.job:
            _train_and_score(context, task.job)
        elif task.kind == "prepare":
            _prepare_data(context, task.languages[0])
        else:
            _score_baseline(context, task.languages[0], task.name)
    except BuzzError as error:
        message = str(error)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    return TaskOutcome(message, time.monotonic() - start_time)


def _prepare_data(context: SweepContext, language: str) -> None:
    data = context.data[language]
    data_directory = context.directory.get_data_directory(language)
    record_path = context.directory.get_data_record_path(language)
    with _lock_task_directory(record_path.parent):
        if record_path.exists():
            return
        remove_path(data_directory)
        corpus, row_counts = prepare_corpus(data.corpora, language, data_directory, data.read_options)
        # `sweep` has no --max-lost option, so the message of `check_rejected_rows` does not apply.
        if row_counts.exceeds(context.plan.max_lost):
            raise BuzzError(
                f"{row_counts.rejected} of {row_counts.total} rows would be lost. Correct those that "
                f"{data_directory / 'left-out.jsonl'} lists, or raise max_lost ({context.plan.max_lost:g}) in the plan."
            )
        script = get_script_group(_read_test_transcripts(data_directory))
        record = {"path": corpus.path, "splits": corpus.splits, "left_out": corpus.left_out, "script": script}
        write_json(record_path, record)


def _score_baseline(context: SweepContext, language: str, name: str) -> None:
    directory = context.directory.get_baseline_directory(language, name)
    with _lock_task_directory(directory):
        if (directory / RESULT_FILE).exists():
            return
        result = BaselineResult(system=name, scores={})
        with suppress(UnsupportedLanguageError):
            model = context.base if name == ZERO_SHOT else BASELINE_MODELS.get(name, name)
            base_directory = resolve_model_directory(context.base, weights=False)
            if name == ZERO_SHOT and (_is_whisper(base_directory) or has_ctc_head(base_directory)):
                result["scores"][language] = _measure_model(context, model, language, directory)
            elif name != ZERO_SHOT or has_stock_ctc_head(base_directory):
                test_scores = _evaluate_split(context, model, language, "test", directory, is_whisper=False)
                result["scores"][language] = ModelScores(test=test_scores)
        write_json(directory / RESULT_FILE, result)


def _train_and_score(context: SweepContext, job: Job) -> None:
    # Imported here, so that the driver does not load torch.
    from buzzasr.training.train import train

    directory = context.directory.get_run_directory(job.language, job.name)
    with _lock_task_directory(directory):
        if (directory / RESULT_FILE).exists():
            return
        corpora = []
        for language in job.languages:
            corpus = context.directory.get_data_directory(language)
            if job.first_corpus_only:
                corpus = _write_first_corpus(corpus, directory / f"data-{language}")
            corpora.append(corpus)
        summary = train(
            corpora,
            language=job.language,
            out=directory,
            text=context.data[job.language].text,
            base=context.base,
            recipe=job.recipe,
            faithful=context.plan.faithful,
            minutes=context.plan.minutes,
            settings=job.settings,
            device=context.device,
            max_lost=context.plan.max_lost,
            cache=context.directory.languages_directory / job.language / "cache",
        )
        scores = {}
        for language in job.languages:
            scores[language] = _measure_model(context, str(directory), language, directory)
            scores[language]["dev"] = _evaluate_split(context, str(directory), language, "dev", directory)
        result: RunResult = {**job.to_record(), "seconds": summary.seconds["total"], "scores": scores}
        write_json(directory / RESULT_FILE, result)


def _measure_model(context: SweepContext, model: str, language: str, output_directory: Path) -> ModelScores:
    """Return the test scores of `model`, any tokenizer's metrics and, if the plan requests it, its latency."""
    data_directory = context.directory.get_data_directory(language)
    scores = ModelScores(test=_evaluate_split(context, model, language, "test", output_directory))
    model_directory = resolve_model_directory(model)
    if _is_whisper(model_directory):
        tokenizer = WhisperTokenizer.load(model_directory)
        scores["tokenizer"] = asdict(measure_tokenizer(tokenizer, _read_test_transcripts(data_directory)))
    if utterance_count := context.plan.latency_utterances:
        result = latency(model, data_directory, language=language, utterances=utterance_count, device=context.device)
        scores["latency"] = cast(LatencyRecord, asdict(result.timings[0]) | {"device": result.device})
    return scores


def _is_whisper(model_directory: Path) -> bool:
    return read_model_type(model_directory) == "whisper"


def _evaluate_split(
    context: SweepContext, model: str, language: str, split: str, output_directory: Path, is_whisper: bool = True
) -> EvaluationRecord:
    settings = context.data[language].settings
    result = evaluate(
        model,
        context.directory.get_data_directory(language),
        split=split,
        language=language,
        decoding="paper" if context.plan.faithful and is_whisper else "auto",
        ignore_spaces=settings.get("ignore_spaces", False),
        keep=settings.get("keep", ""),
        out=output_directory / "evaluations" / f"{language}-{split}.jsonl",
        overwrite=True,
        device=context.device,
    )
    sources = {name: create_scores_record(scores) for name, scores in result.sources.items()}
    return {**create_scores_record(result), "sources": sources, "left_out": result.left_out}


def _read_manifest(data_directory: Path, split: str) -> list[ManifestRow]:
    return cast(list[ManifestRow], read_json_lines(data_directory / f"{split}.jsonl"))


def _read_test_transcripts(data_directory: Path) -> list[str]:
    return [row["text"] for row in _read_manifest(data_directory, "test")[:_MAX_TEST_TRANSCRIPTS]]


def _write_first_corpus(data_directory: Path, output_directory: Path) -> Path:
    """Write manifests with only the first source's train and dev rows. Test stays whole, to filter the text corpus."""
    info_path = data_directory / INFO_FILE
    info = migrate_corpus_info(read_json(info_path), info_path)
    first_source = next(iter(info["licences"]))
    for split in SPLITS:
        rows = [
            {**row, "audio_filepath": data_directory / row["audio_filepath"]}
            for row in _read_manifest(data_directory, split)
            if split == "test" or row["source"] == first_source
        ]
        write_json_lines(output_directory / f"{split}.jsonl", rows)
    write_json(output_directory / INFO_FILE, info)
    return output_directory


@contextmanager
def _lock_task_directory(directory: Path) -> Generator[None]:
    """Lock `directory`, waiting for any worker of a killed driver to exit, and log to its `log.txt`."""
    directory.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(directory / "log.txt", encoding="utf-8", errors="replace", delay=True)
    log.addHandler(handler)
    try:
        with FileLock(directory / ".task.lock"):
            remove_partial_files(directory)
            yield
    finally:
        log.removeHandler(handler)
        handler.close()
