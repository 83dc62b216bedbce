"""Learn from untranscribed audio in rounds. Each round is an ordinary run that starts again from the base."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from buzzasr.audio import Samples
from buzzasr.corpus.audio_search import AudioSearchIndex
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import load_samples
from buzzasr.data.pseudo_labels import PseudoLabel, PseudoLabeler, read_labels, select_labels
from buzzasr.errors import BuzzError
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.language_selection import ModelLanguages
from buzzasr.models.device import Hardware
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.storage.schemas import RoundRecord, RunRecord, Summary
from buzzasr.training.context import RoundArguments, TrainArguments
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.lifecycle import RunPlan, mirror_files
from buzzasr.training.samplers import create_rng
from buzzasr.training.time_budget import PhaseTimer
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath, read_json, remove_path, replace_atomically, write_json
from buzzasr.utils.logging import log


@dataclass(frozen=True)
class _Round:
    labeling_share: float
    training_share: float
    """With `labeling_share`, the round's fractions of the time limit."""
    kept_fraction: float = 0.0
    """Of the pseudo-labels. A better teacher gets a looser filter."""


FIRST_ROUND_SHARE = 0.25

_SELF_TRAINING_ROUNDS = (_Round(0, FIRST_ROUND_SHARE), _Round(0.07, 0.25, 0.6), _Round(0.08, 0.35, 0.8))
_DISTILLATION_ROUNDS = (_Round(0, 0.15), _Round(0.35, 0.5, 0.9))


def run_self_training(
    arguments: TrainArguments,
    plan: RunPlan,
    hardware: Hardware,
    distributed: DistributedContext,
    timer: PhaseTimer,
    complete_run: Callable[[TrainArguments, RunDirectory, PhaseTimer], Summary],
) -> Summary | None:
    """Complete each round with `complete_run`, and stage the best in `plan.run`. Return the summary on rank 0.

    Round 0 has only the transcribed speech. The rounds end when one does not lower the dev error rate.
    """
    run = plan.run
    with timer.exclude_time():
        distributed.run_on_main_rank(lambda: _start_run(arguments, plan))
    rounds = _DISTILLATION_ROUNDS if arguments.teachers else _SELF_TRAINING_ROUNDS
    summaries: list[Summary] = []
    best_index = 0
    overrides = arguments.overrides
    get_held_out_audio = cache(lambda: AudioSearchIndex(_read_held_out_audio(arguments, _get_round_directory(run, 0))))
    for index, round_plan in enumerate(rounds):
        pseudo_labels: list[PseudoLabel] = []
        if index:
            label_audio = partial(_label_audio, arguments, run, index, round_plan, hardware, get_held_out_audio)
            labels = distributed.run_on_main_rank(label_audio)
            pseudo_labels = select_labels(labels, round_plan.kept_fraction)
            _log_labels(index, labels, pseudo_labels)
            if not pseudo_labels:
                break
            timer = PhaseTimer()
        round_arguments = replace(
            arguments,
            minutes=arguments.minutes and arguments.minutes * round_plan.training_share,
            overrides=overrides,
            overwrite=False,
            cache_directory=arguments.cache_directory or (run.cache_directory if distributed.is_main else None),
            round_arguments=RoundArguments(arguments.minutes, pseudo_labels),
        )
        summaries.append(complete_run(round_arguments, _get_round_directory(run, index), timer))
        if index and _get_error_rate(summaries[index]) >= _get_error_rate(summaries[best_index]):
            log.info("Round %d has no fewer dev errors than round %d, whose model is kept.", index, best_index)
            break
        best_index = index
        # A frozen encoder limits dev by the time available, and every round must be scored on the same sample.
        record = distributed.run_on_main_rank(partial(_read_round_record, run, 0))
        overrides = overrides | {"dev_utterances": record["config"]["dev_utterances"]}
    return _stage_best_round(run, summaries, best_index) if distributed.is_main else None


def _start_run(arguments: TrainArguments, plan: RunPlan) -> None:
    """Check the teachers before any time is spent, and write `run.json`. Its decisions are added at the end."""
    for teacher in arguments.teachers:
        languages = ModelLanguages(resolve_model_directory(teacher), str(teacher))
        if languages.trained and not languages.find_language(arguments.language.code):
            raise BuzzError(f"{teacher} was not trained on {arguments.language.name}. Give a --teacher that was.")
    if not plan.resumed_record:
        plan.run.start_run(arguments.create_record(config={}, choices=[], language_tokens={}))


def _get_round_directory(run: RunDirectory, index: int) -> RunDirectory:
    return RunDirectory(run.rounds_directory / str(index))


def _read_round_record(run: RunDirectory, index: int) -> RunRecord:
    record = _get_round_directory(run, index).read_record()
    assert record
    return record


def _get_error_rate(summary: Summary) -> float:
    return summary.scores["after"][summary.measure]


def _label_audio(
    arguments: TrainArguments,
    run: RunDirectory,
    index: int,
    round_plan: _Round,
    hardware: Hardware,
    get_held_out_audio: Callable[[], AudioSearchIndex],
) -> list[PseudoLabel]:
    """Return the labels of round `index`. Once complete they are fixed, so that its training can resume."""
    directory = run.rounds_directory / f"labels-{index}"
    record_path = directory / "complete.json"
    if not record_path.exists():
        start_time = time.monotonic()
        max_seconds = 60 * arguments.minutes * round_plan.labeling_share if arguments.minutes else math.inf
        models: Sequence[StrPath] = arguments.teachers or [_get_round_directory(run, index - 1).path]
        teachers = [DecodingDriver.load(model, device=str(hardware.device)) for model in models]
        # Where a limit ends the labelling early, each round gets another sample of the recordings.
        files = list(enumerate(arguments.unlabeled_files))
        create_rng(0, "unlabeled", index).shuffle(files)
        labeler = PseudoLabeler(teachers, arguments.language.code, get_held_out_audio(), arguments.unlabeled_spans)
        labeler.label_recordings(files, directory, start_time + max_seconds)
        write_json(record_path, {"seconds": time.monotonic() - start_time})
    return read_labels(directory)


def _read_held_out_audio(arguments: TrainArguments, first_round: RunDirectory) -> Iterator[Samples]:
    splits = arguments.corpus.splits
    utterances = [*splits["dev"], *splits["test"]]
    if first_round.generated_dev_path.is_file():
        generated_splits = load_corpus(first_round.generated_dev_path, arguments.language.code).splits
        utterances += [utterance for split in generated_splits.values() for utterance in split]
    for utterance in utterances:
        # Audio that cannot be read cannot be scored either.
        with suppress(BuzzError):
            yield load_samples(utterance)


def _log_labels(index: int, labels: Sequence[PseudoLabel], selected_labels: Sequence[PseudoLabel]) -> None:
    log.info(
        "Round %d: keeping the pseudo-labels of %.2f of %.2f hours. Segments left out as dev or test speech: %d.",
        index,
        sum(label.duration for label in selected_labels) / 3600,
        sum(label.duration for label in labels) / 3600,
        sum(1 for label in labels if label.is_held_out),
    )


def _stage_best_round(run: RunDirectory, summaries: Sequence[Summary], best_index: int) -> Summary:
    """Copy the files of the best round into `run` and its staging directory, and return the summary of all rounds."""
    best_round = _get_round_directory(run, best_index)
    remove_path(run.staging.path)
    for source, target in zip(best_round.model_directories, run.staging.model_directories, strict=True):
        if source.exists():
            with replace_atomically(target) as temporary_path:
                shutil.copytree(source, temporary_path)
    mirror_files(best_round.log_paths, run.path)
    round_record = _read_round_record(run, best_index)
    decisions = {name: round_record[name] for name in ("config", "choices", "language_tokens")}
    write_json(run.record_path, read_json(run.record_path) | decisions)
    labeling_seconds = sum(read_json(path)["seconds"] for path in run.rounds_directory.glob("labels-*/complete.json"))
    summary = _summarize_rounds(summaries, best_index, labeling_seconds)
    # The summary is written last: it marks the staged results as complete.
    run.staging.write_summary(summary)
    return summary


def _summarize_rounds(summaries: Sequence[Summary], best_index: int, labeling_seconds: float) -> Summary:
    seconds = {"labeling": labeling_seconds, "total": labeling_seconds}
    for summary in summaries:
        seconds |= {phase: round(seconds.get(phase, 0) + value, 2) for phase, value in summary.seconds.items()}
    rounds = [
        RoundRecord(
            round=index,
            pseudo_labeled_hours=summary.data.get("pseudo_labeled_hours", 0.0),
            cer=summary.scores["after"]["cer"],
            wer=summary.scores["after"]["wer"],
            selected=index == best_index,
        )
        for index, summary in enumerate(summaries)
    ]
    best = summaries[best_index]
    comparison = best.comparison
    if comparison and len(summaries) > 1:
        # The compared utterances also chose the round.
        comparison = comparison | {"tuning_utterances": comparison["utterances"]}
    return replace(best, seconds=seconds, comparison=comparison, rounds=rounds)
