"""The `train` command as a function: the stages of a run, in order.

With several processes, every rank loads the same data, builds the same model and trains. Rank 0 alone writes files
and makes the decisions that depend on measurements, which it broadcasts.
"""

import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from buzzasr.corpus.audio_store import AudioStore
from buzzasr.corpus.loading import is_local, load_corpus
from buzzasr.corpus.options import MAX_LOST_PERCENT, ReadOptions
from buzzasr.corpus.text import FISH_FOOD, resolve_text_sources
from buzzasr.data.pseudo_labels import list_recordings, select_unlabeled_audio
from buzzasr.models.device import Hardware
from buzzasr.storage.migrations import get_data_rules
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import Summary
from buzzasr.text.languages import resolve_language
from buzzasr.training.base_selection import choose_base, find_stored_base
from buzzasr.training.config import Config, SetupConfig, parse_overrides
from buzzasr.training.context import RunContext, TrainArguments
from buzzasr.training.dataset import load_data
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.finalization import finalize
from buzzasr.training.lifecycle import RunPlan, lock_run, plan_run
from buzzasr.training.measurement import load_resolved_config, measure, resolve_config
from buzzasr.training.model_setup import load_base
from buzzasr.training.recipes import resolve_setup_config, select_recipe
from buzzasr.training.self_training import run_self_training
from buzzasr.training.time_budget import PhaseTimer, TimeBudget
from buzzasr.training.trainer import Trainer
from buzzasr.training.trainer_setup import TrainingSetup, build
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath, to_list
from buzzasr.utils.logging import log


def train(
    corpus: StrPath | Iterable[StrPath] = (),
    *,
    language: str,
    out: StrPath,
    text: StrPath | Iterable[StrPath] = (),
    unlabeled: StrPath | Iterable[StrPath] = (),
    teacher: StrPath | Iterable[StrPath] = (),
    base: StrPath | None = None,
    recipe: str | None = None,
    faithful: bool = False,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
    licences: Iterable[str] = (),
    device: str = "auto",
    overwrite: bool = False,
    max_lost: float = MAX_LOST_PERCENT,
    cache: StrPath | None = None,
    on_score: Callable[[dict[str, float]], None] | None = None,
    started: float | None = None,
    **read_options: Unpack[ReadOptions],
) -> Summary:
    """Train a recogniser. Repeating the call resumes an interrupted run, or returns the summary of a finished one.

    Args:
        corpus: One or more speech corpora. The default is FLEURS, with fish-food as the default `text`.
        language: The name or code of the main language.
        out: The run directory.
        text: Text files for the tokenizer, the text-only steps and the n-gram model.
        unlabeled: Untranscribed recordings, or directories of them, for self-training.
        teacher: Models that transcribe `unlabeled`. The default is the model of the previous round.
        base: The model to fine-tune. The default depends on the device, the data and `minutes`.
        recipe: `auto`, `simple` or `full`. The default is `auto`, or `full` with `faithful` or a `configuration`.
        faithful: Follow the paper exactly, without the speed optimisations.
        minutes: A limit on the wall time of the whole run.
        settings: Values that override the recipe's, by the name of their setting.
        licences: Licences of the data, for the model card.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        overwrite: Replace a different run in `out`.
        max_lost: The percentage of corpus rows that may be rejected.
        cache: A directory in which runs on the same data share set-up results.
        on_score: Called with the dev scores after each validation.
        started: The `time.monotonic()` value from which `minutes` counts. The default is the time of this call.
        read_options: Options for reading the corpus.

    Returns:
        The run's summary, as stored in `summary.json`.
    """
    timer = PhaseTimer(started)
    distributed = DistributedContext.from_environment()
    overrides = parse_overrides(settings or {})
    main_language = resolve_language(language)
    hardware = distributed.select_hardware(device)
    recipe = select_recipe(recipe, faithful, overrides)
    corpora = to_list(corpus)
    if not corpora:
        corpora = ["fleurs"]
        text = to_list(text) or ([FISH_FOOD] if main_language.fish_food else [])
    run = RunDirectory(Path(out))
    with distributed.join_process_group(hardware), nullcontext() if distributed.is_main else _suppress_logging():
        # Downloads do not count towards the time limit.
        with nullcontext() if is_local(corpora) else timer.exclude_time():
            loaded_corpus = load_corpus(corpora, main_language.code, read_options)
        recordings = list_recordings(unlabeled)
        teachers = to_list(teacher)
        unlabeled_files, unlabeled_spans = (
            select_unlabeled_audio(loaded_corpus, recordings) if recordings or teachers else ([], {})
        )
        arguments = TrainArguments(
            corpus=loaded_corpus,
            language=main_language,
            text_sources=resolve_text_sources(text, main_language),
            base=base or "",
            recipe=recipe,
            faithful=faithful,
            minutes=minutes,
            overrides=overrides,
            licences=[licences] if isinstance(licences, str) else list(licences),
            max_lost=max_lost,
            overwrite=overwrite,
            cache_directory=Path(cache) if cache and distributed.is_main else None,
            on_score=on_score,
            unlabeled_files=unlabeled_files,
            unlabeled_spans=unlabeled_spans,
            teachers=teachers,
        )
        if not base:
            # The choice may download a model.
            with timer.exclude_time():
                base = distributed.run_on_main_rank(lambda: _select_default_base(arguments, run, hardware))
            arguments = replace(arguments, base=base)
        arguments = _restore_manifest_marks(arguments, run, corpora, read_options)
        return _complete_run(hardware, distributed, arguments, run, timer)


def _select_default_base(arguments: TrainArguments, run: RunDirectory, hardware: Hardware) -> str:
    """The choice depends on the machine's load, so a repeated command keeps the base of its run."""
    if stored_base := find_stored_base(run, arguments.overwrite):
        return stored_base
    choice = choose_base(arguments, hardware)
    log.info("%s", choice)
    return choice.name


def _complete_run(
    hardware: Hardware, distributed: DistributedContext, arguments: TrainArguments, run: RunDirectory, timer: PhaseTimer
) -> Summary:
    """Start or resume `run`, which may be one round of another, and return its summary on every rank."""
    with lock_run(run, arguments) if distributed.is_main else nullcontext():
        plan = distributed.run_on_main_rank(lambda: plan_run(run, arguments))
        if not plan:
            if not arguments.round_arguments:
                log.info("%s is finished already. Give --overwrite to train it again.", run.path)
            summary = run.read_summary() if distributed.is_main else None
        elif arguments.unlabeled_files and not arguments.round_arguments:
            complete_round = partial(_complete_run, hardware, distributed)
            summary = run_self_training(arguments, plan, hardware, distributed, timer, complete_round)
        else:
            with _open_run_context(arguments, plan, hardware, distributed, timer) as context:
                summary = run_training(context)
    summary = distributed.broadcast_object(summary)
    assert summary
    return summary


def run_training(context: RunContext) -> Summary | None:
    """Set up, train, and stage the results. Return the summary on rank 0, and None on other ranks."""
    setup, trainer = _run_setup_stages(context)
    trainer.train(setup.validator.compute_scores, context.run.metrics_path, context.arguments.on_score)
    state = trainer.state
    tuning_seconds = trainer.budget.get_remaining_seconds()
    # Scoring the base model needs the optimizer's memory.
    del trainer
    return finalize(context, setup, state, tuning_seconds) if context.distributed.is_main else None


def _run_setup_stages(context: RunContext) -> tuple[TrainingSetup, Trainer]:
    """A separate function, so that the parts of `base` that training replaces are freed on return."""
    base = load_base(context)
    data = load_data(context, base)
    if context.resumed_record:
        resolved = load_resolved_config(context.run, context.resumed_record, base)
    else:
        resolved = context.distributed.run_on_main_rank(
            lambda: resolve_config(context, base, data, measure(context, base, data))
        )
    return build(context, base, data, resolved)


@contextmanager
def _open_run_context(
    arguments: TrainArguments, plan: RunPlan, hardware: Hardware, distributed: DistributedContext, timer: PhaseTimer
) -> Generator[RunContext]:
    setup_config: SetupConfig
    if plan.resumed_record:
        setup_config = Config(**plan.resumed_record["config"])
    else:
        setup_config = resolve_setup_config(
            arguments.recipe, arguments.faithful, arguments.minutes, hardware.device.type, arguments.overrides
        )
    hardware = replace(hardware, bfloat16_on_cpu=setup_config.bfloat16_on_cpu)
    process_note = f" with {distributed.world_size} processes" if distributed.world_size > 1 else ""
    log.info("Training on %s%s from %s.", hardware.describe_device(), process_note, arguments.base)
    with timer.exclude_time():
        base_directory = resolve_model_directory(arguments.base)
    # The system's temporary directory may be too small for the decoded audio.
    with tempfile.TemporaryFile(dir=plan.run.path) as audio_file, hardware.translate_oom_errors():
        yield RunContext(
            arguments=arguments,
            run=plan.run,
            resumed_record=plan.resumed_record,
            setup_config=setup_config,
            base_directory=base_directory,
            hardware=hardware,
            distributed=distributed,
            budget=TimeBudget.from_minutes(arguments.minutes, timer),
            store=AudioStore(audio_file),
        )


def _restore_manifest_marks(
    arguments: TrainArguments, run: RunDirectory, corpora: Iterable[StrPath], read_options: ReadOptions
) -> TrainArguments:
    """Reload the corpus with its annotation marks if `run` is of a format that kept them, and they explain a change."""
    record = None if arguments.overwrite else run.read_record()
    if not record or get_data_rules(record["format"]).removes_manifest_marks:
        return arguments
    stored_digest = record["request"]["corpus"]
    if arguments.identity["corpus"] == stored_digest:
        return arguments
    marked_corpus = load_corpus(corpora, arguments.language.code, read_options | {"keep_marks": True})
    marked_arguments = replace(arguments, corpus=marked_corpus)
    return marked_arguments if marked_arguments.identity["corpus"] == stored_digest else arguments


@contextmanager
def _suppress_logging() -> Generator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
