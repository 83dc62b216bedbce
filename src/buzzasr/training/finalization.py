"""The `finalize` stage: tune decoding, compare the model with its base, and stage the model and the summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from buzzasr.corpus.fingerprints import FingerprintIndex, compute_fingerprint
from buzzasr.corpus.readers.manifest import create_manifest_row
from buzzasr.corpus.text import FISH_FOOD_LICENCE
from buzzasr.inference.evaluate import EvaluationSettings, UtteranceResult, format_results
from buzzasr.metrics.error_rates import ErrorCounts, compute_scores, run_permutation_test
from buzzasr.metrics.word_errors import Vocabulary
from buzzasr.models.adapter import AdaptedEncoder
from buzzasr.models.base import ModelBundle
from buzzasr.models.device import Hardware
from buzzasr.models.quantization import load_inference_bundle
from buzzasr.models.serialization import load_bundle, save_bundle
from buzzasr.storage.model_info import CARD_FILE, get_model_id
from buzzasr.storage.run_directory import RunDirectory, create_training_run_record, read_training_runs
from buzzasr.storage.schemas import (
    RUN_FORMAT,
    ScoresRecord,
    Summary,
    SummaryComparison,
    SummaryData,
    SummaryScores,
    SummarySteps,
)
from buzzasr.training.comparison import BaseScores
from buzzasr.training.config import get_error_rate_name
from buzzasr.training.context import RunContext
from buzzasr.training.model_card import read_licence, render_model_card
from buzzasr.training.model_setup import build_inference_model, count_text_tokens
from buzzasr.training.state import TrainState
from buzzasr.training.summary import create_scores_record, describe_decoding, describe_outcome, should_keep_base
from buzzasr.training.trainer_setup import TrainingSetup
from buzzasr.training.validation import get_edit_distance, get_error_counts
from buzzasr.utils.hub import get_model_name
from buzzasr.utils.io import hash_file, remove_path, replace_atomically, write_json_lines, write_text
from buzzasr.utils.logging import log

_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class _ScoredModel:
    bundle: ModelBundle
    """With its tuned decoding weights."""
    results: list[UtteranceResult]
    decoder_results: list[UtteranceResult]
    """Those of greedy decoding if the model has both a CTC head and a decoder, and otherwise empty."""


def finalize(context: RunContext, setup: TrainingSetup, state: TrainState, tuning_seconds: float) -> Summary:
    """Write the trained model and the summary to the staging directory, and return the summary.

    `state` is the trainer's final state, and `tuning_seconds` the time available for tuning the decoding weights.
    """
    bundle = replace(setup.bundle, model=build_inference_model(setup.bundle.model))
    timer = context.budget.timer
    with timer.measure_phase("scoring"):
        base_scores = _get_base_scores(context, setup, state)
        scored_model = _tune_and_score(setup, bundle, base_scores, tuning_seconds)
    scores = _summarize_scores(base_scores, scored_model)
    comparison = _compare_with_base(setup, base_scores, scored_model.results)
    timer.record_elapsed("setup")
    summary = _build_summary(context, setup, state, scored_model.bundle, scores, comparison)
    _log_outcome(summary)
    return _stage_results(context, setup, scored_model, summary)


def _get_base_scores(context: RunContext, setup: TrainingSetup, state: TrainState) -> BaseScores:
    if "base_scores" in state.base_evaluation:
        return BaseScores.from_record(state.base_evaluation["base_scores"])
    # Training has altered the base that `load_base` returned.
    hardware = Hardware(context.hardware.device)
    return setup.comparison.score_base(
        lambda: load_inference_bundle(context.base_directory, hardware, allow_int8=False)
    )


def _tune_and_score(
    setup: TrainingSetup, bundle: ModelBundle, base_scores: BaseScores, tuning_seconds: float
) -> _ScoredModel:
    comparison = setup.comparison
    if not bundle.model.ctc_head:
        decoding = "greedy" if comparison.config.decoding == "ctc" else comparison.config.decoding
        return _ScoredModel(bundle, comparison.score_model(bundle, decoding, base_scores, {}), [])
    tuning = replace(setup.validator, bundle=bundle).tune_decoding(tuning_seconds)
    bundle = replace(bundle, decoding_weights=tuning.weights)
    log.info("Weight tuning on dev selected %s.", describe_decoding(bundle))
    utterances = [utterance for utterance, _ in setup.validator.sample]
    # Tuning may have run out of time before the last utterances.
    joint_hypotheses = dict(zip(utterances, tuning.joint_texts, strict=False))
    decoder_hypotheses = dict(zip(utterances, tuning.decoder_texts, strict=False))
    return _ScoredModel(
        bundle,
        comparison.score_model(bundle, "auto", base_scores, joint_hypotheses),
        comparison.score_model(bundle, "greedy", base_scores, decoder_hypotheses) if bundle.model.decoder else [],
    )


def _summarize_scores(base_scores: BaseScores, scored_model: _ScoredModel) -> SummaryScores:
    def summarize_counts(counts: Sequence[ErrorCounts]) -> ScoresRecord:
        return create_scores_record(compute_scores(counts))

    scores = SummaryScores(
        split="dev",
        before=summarize_counts(base_scores.counts),
        after=summarize_counts(get_error_counts(scored_model.results)),
    )
    if scored_model.decoder_results:
        scores["decoder_alone"] = summarize_counts(get_error_counts(scored_model.decoder_results))
    if base_scores.decoder_counts:
        scores["base_decoder_alone"] = summarize_counts(base_scores.decoder_counts)
    return scores


def _compare_with_base(
    setup: TrainingSetup, base_scores: BaseScores, results: list[UtteranceResult]
) -> SummaryComparison:
    select_by = setup.resolved.config.select_by
    base_errors = [get_edit_distance(counts, select_by) for counts in base_scores.counts]
    model_errors = [get_edit_distance(result.counts, select_by) for result in results]
    validation_utterances = {utterance for utterance, _ in setup.validator.sample}
    return SummaryComparison(
        measure=get_error_rate_name(select_by),
        p_value=run_permutation_test(base_errors, model_errors),
        utterances=len(results),
        tuning_utterances=len([result for result in results if result.utterance in validation_utterances]),
    )


def _build_summary(
    context: RunContext,
    setup: TrainingSetup,
    state: TrainState,
    bundle: ModelBundle,
    scores: SummaryScores,
    comparison: SummaryComparison,
) -> Summary:
    arguments = context.arguments
    phase_seconds = context.budget.timer.seconds
    phase_seconds = phase_seconds | {"total": sum(phase_seconds.values())}
    has_fewer_errors = scores["after"][comparison["measure"]] < scores["before"][comparison["measure"]]
    return Summary(
        format=RUN_FORMAT,
        language=arguments.language.code,
        language_name=arguments.language.name,
        language_token=bundle.language_tokens[arguments.language.code],
        base=get_model_name(arguments.base),
        base_licence=read_licence(context.base_directory),
        recipe=arguments.recipe,
        faithful=arguments.faithful,
        device=context.hardware.describe_device(),
        data=_summarize_data(context, setup),
        vocabulary_size=count_text_tokens(bundle.tokenizer),
        steps=SummarySteps(
            total=state.step,
            speech=state.speech_batch_count,
            text=state.text_batch_count,
            skipped=state.skipped_step_count,
            best=state.early_stopping.best_step or 0,
        ),
        stopped_early=state.early_stopping.has_triggered,
        audio_seconds=state.speech_seconds,
        audio_seconds_per_second=state.speech_seconds / (phase_seconds["speech_steps"] or 1),
        seconds={phase: round(seconds, 2) for phase, seconds in phase_seconds.items()},
        scores=scores,
        improved=has_fewer_errors and comparison["p_value"] < _SIGNIFICANCE_LEVEL,
        decoding=describe_decoding(bundle),
        comparison=comparison,
    )


def _summarize_data(context: RunContext, setup: TrainingSetup) -> SummaryData:
    arguments = context.arguments
    data = setup.data
    labeled_clips = [clip for clip in setup.clips if not clip.is_pseudo_labeled]
    text_sources = arguments.text_sources if data.text_lines else []
    text_licences = [FISH_FOOD_LICENCE for source in text_sources if not isinstance(source, Path)]
    summary_data = SummaryData(
        sources=arguments.corpus.licences,
        licences=[*arguments.licences, *text_licences],
        utterances=len(labeled_clips),
        hours=sum(clip.audio.seconds for clip in labeled_clips) / 3600,
        left_out=setup.problem_counts,
        text_files=[source.name for source in text_sources],
        text_lines=len(data.text_lines),
    )
    if pseudo_seconds := sum(clip.audio.seconds for clip in setup.clips if clip.is_pseudo_labeled):
        summary_data["pseudo_labeled_hours"] = pseudo_seconds / 3600
    return summary_data


def _log_outcome(summary: Summary) -> None:
    scores = summary.scores
    if not summary.improved:
        log.warning("%s", describe_outcome(summary))
    if "decoder_alone" in scores and not should_keep_base(summary):
        base_scores = scores.get("base_decoder_alone", scores["before"])
        if scores["decoder_alone"][summary.measure] > base_scores[summary.measure]:
            log.warning("The decoder alone, which other runtimes use, has more dev errors than the base's decoder.")


def _stage_results(context: RunContext, setup: TrainingSetup, scored_model: _ScoredModel, summary: Summary) -> Summary:
    """Return the summary as stored, which describes the base if that is kept in place of the trained model."""
    run = context.run
    staging = run.staging
    remove_path(staging.path)
    write_json_lines(run.dev_sample_path, (create_manifest_row(result.utterance) for result in scored_model.results))
    base_vocabulary = Vocabulary.load(RunDirectory(context.base_directory.parent).vocabulary_path)
    vocabulary = Vocabulary.from_lines(setup.data.transcripts, setup.data.text_lines)
    vocabulary.merge(base_vocabulary).save(run.vocabulary_path)
    base_runs = read_training_runs(context.base_directory)
    bundle = replace(scored_model.bundle, training_runs=[*base_runs, create_training_run_record(summary)])
    fingerprints = _compute_training_fingerprints(context, setup)
    base = load_bundle(context.base_directory) if should_keep_base(summary) else None
    if base and base.can_transcribe:
        _save_model(context, bundle, staging.rejected_model_directory, summary, fingerprints)
        base = replace(base, language_tokens=bundle.language_tokens, training_runs=base_runs)
        summary = _summarize_kept_base(summary, base)
        _save_model(context, base, staging.model_directory, summary, context.base_fingerprints)
    else:
        _save_model(context, bundle, staging.model_directory, summary, fingerprints)
        config = setup.resolved.config
        model_id = get_model_id(staging.model_directory)
        settings = EvaluationSettings("dev", "auto", model_id, config.ignore_spaces, config.keep)
        write_text(run.dev_results_path, format_results(scored_model.results, settings))
    # The summary is written last: it marks the staged results as complete.
    staging.write_summary(summary)
    return summary


def _summarize_kept_base(summary: Summary, base: ModelBundle) -> Summary:
    """Return `summary` for a run whose model is `base`, with the trained model's scores under `rejected`."""
    scores = SummaryScores(split="dev", before=summary.scores["before"], after=summary.scores["before"])
    if "base_decoder_alone" in summary.scores:
        scores["decoder_alone"] = summary.scores["base_decoder_alone"]
    scores["rejected"] = summary.scores["after"]
    vocabulary_size = count_text_tokens(base.tokenizer)
    return replace(summary, scores=scores, vocabulary_size=vocabulary_size, decoding=describe_decoding(base))


def _compute_training_fingerprints(context: RunContext, setup: TrainingSetup) -> FingerprintIndex:
    pseudo_labeled_paths = {utterance.audio for utterance, _ in setup.data.pseudo_labeled}
    digests = context.arguments.audio_digests | {path: hash_file(path) for path in pseudo_labeled_paths}
    fingerprints = [
        compute_fingerprint(utterance, context.store.read(audio), digests[utterance.audio])
        for utterance, audio in (*setup.data.train, *setup.data.pseudo_labeled)
    ]
    return FingerprintIndex([*context.base_fingerprints.fingerprints, *fingerprints])


def _save_model(
    context: RunContext, bundle: ModelBundle, directory: Path, summary: Summary, fingerprints: FingerprintIndex
) -> None:
    with replace_atomically(directory) as temporary_directory:
        # The precision of a frozen encoder's weights is far above that of the int8 kernels that run them.
        dtype = torch.float16 if isinstance(bundle.model.encoder, AdaptedEncoder) else torch.float32
        save_bundle(bundle, temporary_directory, dtype, fingerprints)
        is_base_on_hub = not Path(context.arguments.base).exists()
        write_text(temporary_directory / CARD_FILE, render_model_card(summary, bundle, is_base_on_hub))
