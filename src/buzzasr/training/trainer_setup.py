"""The `build` stage: create the model, the samplers, the validator and the trainer, and start or restore the run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from buzzasr.corpus.paths import shorten_paths
from buzzasr.corpus.readers.manifest import create_manifest_row
from buzzasr.corpus.validation import report_problems
from buzzasr.decoding.types import RescoringWeights
from buzzasr.models.base import ModelBundle
from buzzasr.storage.migrations import get_legacy_selection_count
from buzzasr.storage.schemas import BaseEvaluationRecord
from buzzasr.training.checkpoint import CheckpointManager
from buzzasr.training.comparison import BaseComparison, BaseScores
from buzzasr.training.context import RunContext
from buzzasr.training.dataset import TrainingData, encode_transcripts
from buzzasr.training.examples import Clip
from buzzasr.training.loader import BatchSource
from buzzasr.training.measurement import ResolvedConfig
from buzzasr.training.model_setup import build_language_model, build_trainable_bundle, count_text_tokens
from buzzasr.training.samplers import SpeechSampler, TextSampler, compute_planned_steps
from buzzasr.training.state import TrainState
from buzzasr.training.time_budget import TimeBudget
from buzzasr.training.trainer import Trainer
from buzzasr.training.validation import StoredUtterances, Validator, shuffle_dev
from buzzasr.utils.io import write_json_lines
from buzzasr.utils.logging import log


@dataclass(frozen=True)
class TrainingSetup:
    """The results of `build` that `finalize` needs."""

    bundle: ModelBundle
    """The model that the trainer updates."""
    resolved: ResolvedConfig
    data: TrainingData
    """Without the utterances whose labels are too long."""
    clips: Sequence[Clip]
    """Those that are trained on."""
    problem_counts: dict[str, int]
    """The number of excluded rows, by kind of problem."""
    validator: Validator
    comparison: BaseComparison


def build(
    context: RunContext, base: ModelBundle, loaded_data: TrainingData, resolved: ResolvedConfig
) -> tuple[TrainingSetup, Trainer]:
    """Return the setup and a trainer that is ready to train. The run directory is written only once both exist."""
    config = resolved.config
    distributed = context.distributed
    language_tokens = resolved.language_tokens
    data, clips = encode_transcripts(context, loaded_data, resolved.tokenizer, language_tokens)
    problem_counts = report_problems(data.problems)
    _log_run_description(context, data, resolved)
    batch_source = _create_batch_source(context, data, clips, resolved)
    comparison = BaseComparison(context, config, language_tokens, shuffle_dev(data.dev)[: config.dev_utterances])
    checkpoints = CheckpointManager(context.run.checkpoint_directory)
    if context.resumed_record:
        state = distributed.run_on_main_rank(checkpoints.read_state)
    else:
        state = distributed.run_on_main_rank(lambda: _create_initial_state(context, base, batch_source, comparison))
    validation_sample, budget = _plan_validation(context.budget, comparison, state.base_evaluation)

    # The CTC alphabet must match a learned tokenizer, which was trained before overlong labels were rejected.
    model_data = data if config.tokenizer == "stock" else loaded_data
    # NumPy counts n-grams on one core while torch imports its optimizer on another.
    with ThreadPoolExecutor(1) as executor:
        # Only rank 0 decodes.
        needs_lm = config.ctc_weight and distributed.is_main
        lm_future = executor.submit(build_language_model, base, model_data, language_tokens) if needs_lm else None
        bundle = build_trainable_bundle(context, base, resolved.tokenizer, model_data, config)
        if distributed.is_main:
            checkpoints.require_disk_space(bundle.model)
        trainer = Trainer(bundle.model, context.hardware, config, state, batch_source, checkpoints, budget, distributed)
    lm = lm_future.result() if lm_future else None
    bundle = replace(
        bundle, language_tokens=language_tokens, lm=lm, decoding_weights=RescoringWeights.create_default(lm)
    )
    validator = Validator(bundle, context.hardware, validation_sample, context.store, language_tokens, config)

    if context.resumed_record:
        trainer.restore_checkpoint()
    elif distributed.is_main:
        trainer.budget.require_remaining_time(state.validation_seconds)
        _start_run(context, data, resolved)
    trained_clips = batch_source.speech_sampler.clips
    return TrainingSetup(bundle, resolved, data, trained_clips, problem_counts, validator, comparison), trainer


def _create_batch_source(
    context: RunContext, data: TrainingData, clips: list[Clip], resolved: ResolvedConfig
) -> BatchSource:
    """The text-only steps use the text lines or, if there are none, the distinct transcripts."""
    tokenizer = resolved.tokenizer
    texts = [(line, context.arguments.language.code) for line in data.text_lines]
    texts = texts or list(dict.fromkeys((utterance.text, utterance.language) for utterance, _ in data.train))
    language_tokens = resolved.language_tokens
    lines = [(text, tokenizer.language_ids[language_tokens[language]]) for text, language in texts] if tokenizer else []
    speech_sampler = SpeechSampler(clips, tokenizer, resolved.config)
    return BatchSource(speech_sampler, TextSampler(lines, tokenizer, resolved.config), context.store.read)


def _create_initial_state(
    context: RunContext, base: ModelBundle, batch_source: BatchSource, comparison: BaseComparison
) -> TrainState:
    config = comparison.config
    budget = context.budget
    base_evaluation = BaseEvaluationRecord()
    validation_seconds = 0.0
    # A time limit needs an estimate of the scoring time. Without one, the base is scored after training.
    if budget.limit_seconds:
        budget.require_remaining_time()
        with budget.timer.measure_phase("scoring"):
            base_scores = comparison.score_base(lambda: base)
        comparison_seconds = base_scores.seconds + comparison.estimate_comparison_seconds(base_scores)
        base_evaluation = BaseEvaluationRecord(
            base_scores=base_scores.to_record(),
            extra_seconds=budget.compute_extension(comparison_seconds, len(base_scores.counts)),
        )
        validation_sample, _ = _plan_validation(budget, comparison, base_evaluation)
        validation_seconds = comparison.estimate_decoding_seconds(base_scores, len(validation_sample))
        if config.decoding == "ctc":
            # Without the decoder, validation takes about half as long.
            validation_seconds /= 2
    return TrainState(
        planned_steps=compute_planned_steps(config, batch_source.speech_sampler, batch_source.text_sampler),
        micro_batch_seconds=config.micro_batch_seconds,
        gradient_checkpointing=config.gradient_checkpointing,
        base_evaluation=base_evaluation,
        validation_seconds=validation_seconds,
    )


def _plan_validation(
    budget: TimeBudget, comparison: BaseComparison, base_evaluation: BaseEvaluationRecord
) -> tuple[StoredUtterances, TimeBudget]:
    """Return the dev utterances for checkpoint selection, and `budget` less the time for the final comparison."""
    if not budget.max_validation_seconds or "base_scores" not in base_evaluation:
        return comparison.dev_sample[: get_legacy_selection_count(base_evaluation)], budget
    base_scores = BaseScores.from_record(base_evaluation["base_scores"])
    sample = comparison.select_validation_sample(base_scores, budget.max_validation_seconds)
    comparison_seconds = comparison.estimate_comparison_seconds(base_scores)
    return sample, budget.reserve_comparison(comparison_seconds, base_evaluation["extra_seconds"])


def _log_run_description(context: RunContext, data: TrainingData, resolved: ResolvedConfig) -> None:
    config = resolved.config
    recipe = context.arguments.recipe
    language = context.arguments.language
    subject = language.name
    details = f"CTC over {len(data.alphabet):,} characters"
    if resolved.tokenizer:
        subject += f" as <|{resolved.language_tokens[language.code]}|>"
        details = f"{count_text_tokens(resolved.tokenizer):,} text tokens, decoder rate {config.decoder_rate:.1e}"
    log.info(
        "%s: %s utterances, %.2f hours. Recipe %s, %s.",
        subject,
        f"{len(data.train):,}",
        data.train_seconds / 3600,
        recipe if recipe == "auto" else f"{recipe} {config.configuration}",
        details,
    )
    for choice in resolved.choices:
        log.info("  %s.", choice)


def _start_run(context: RunContext, data: TrainingData, resolved: ResolvedConfig) -> None:
    arguments = context.arguments
    run = context.run
    run.start_run(arguments.create_record(resolved.config.model_dump(), resolved.choices, resolved.language_tokens))
    if problems := [problem for problem in data.problems if problem.left_out]:
        problems = shorten_paths(problems, arguments.corpus.splits.values())
        write_json_lines(run.excluded_rows_path, map(asdict, problems))
        log.warning("%s lists all %d excluded rows.", run.excluded_rows_path, len(problems))
    if data.is_dev_generated:
        write_json_lines(run.generated_dev_path, (create_manifest_row(utterance) for utterance, _ in data.dev))
    if resolved.tokenizer:
        resolved.tokenizer.save(run.tokenizer_directory)
