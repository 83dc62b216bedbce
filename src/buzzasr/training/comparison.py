"""Compare the trained model with its base on the same dev utterances."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.corpus.types import Utterance
from buzzasr.inference.evaluate import UtteranceResult
from buzzasr.metrics.error_rates import ErrorCounts, compute_scores
from buzzasr.models.base import ModelBundle
from buzzasr.storage.schemas import BaseScoresRecord
from buzzasr.training.config import Config
from buzzasr.training.context import RunContext
from buzzasr.training.validation import UTTERANCES_PER_BATCH, StoredUtterances, Validator, get_error_counts
from buzzasr.utils.logging import log

MIN_COMPARED_UTTERANCES = 30

_MIN_VALIDATION_UTTERANCES = 12
_MAX_SHORT_CONTEXT_SPEEDUP = 3
# Seconds of audio per second, on a slow core.
_CTC_SEARCH_SPEED = 100


@dataclass(frozen=True)
class BaseScores:
    """The base model's error counts for each compared utterance."""

    counts: list[ErrorCounts]
    decoder_counts: list[ErrorCounts]
    """Those of greedy decoding if `counts` are from joint decoding with a CTC head, and otherwise empty."""
    seconds: float
    """The duration of scoring."""
    has_short_context: bool

    @classmethod
    def from_record(cls, record: BaseScoresRecord) -> BaseScores:
        return cls(
            counts=[ErrorCounts(*row) for row in record["counts"]],
            decoder_counts=[ErrorCounts(*row) for row in record["decoder_counts"] or []],
            seconds=record["seconds"],
            has_short_context=record["has_short_context"],
        )

    def to_record(self) -> BaseScoresRecord:
        return BaseScoresRecord(
            counts=[list(row) for row in self.counts],
            decoder_counts=[list(row) for row in self.decoder_counts] or None,
            seconds=self.seconds,
            has_short_context=self.has_short_context,
        )


@dataclass(frozen=True)
class BaseComparison:
    """Scores the last utterances of `dev_sample`. Checkpoint selection and weight tuning use the first ones."""

    context: RunContext
    config: Config
    language_tokens: Mapping[str, str]
    dev_sample: StoredUtterances

    def score_base(self, load_base: Callable[[], ModelBundle]) -> BaseScores:
        """Score the base on `dev_sample`. `load_base` is not called if the scores are cached.

        With a time limit, it scores as many utterances as fit, but at least `MIN_COMPARED_UTTERANCES`.
        """
        names = ("dev_utterances", "decoding", "ignore_spaces", "keep", "plain_targets", "bfloat16_on_cpu")
        settings = [getattr(self.config, name) for name in names]
        # The rounds of self-training share the base's scores, and so are compared on the same utterances.
        round_arguments = self.context.arguments.round_arguments
        time_limit = [round_arguments.total_minutes] if round_arguments else self.context.budget.limit_seconds
        record = self.context.compute_cached(
            "base-scores",
            [time_limit, self.language_tokens, *settings],
            lambda: self._compute_base_scores(load_base()).to_record(),
        )
        base_scores = BaseScores.from_record(record)
        scores = compute_scores(base_scores.counts)
        log.info("The base has a dev CER of %.1f on %d utterances.", scores.cer, scores.utterances)
        return base_scores

    def score_model(
        self, bundle: ModelBundle, decoding: str, base_scores: BaseScores, known_hypotheses: Mapping[Utterance, str]
    ) -> list[UtteranceResult]:
        """Score `bundle` on the base's utterances. Those in `known_hypotheses` are not decoded again."""
        utterances = self.dev_sample[::-1][: len(base_scores.counts)]
        return self._create_validator(bundle, utterances).score_utterances(decoding, known_hypotheses)

    def estimate_decoding_seconds(self, base_scores: BaseScores, utterance_count: int) -> float:
        """Estimate how long the trained model's decoder takes for `utterance_count` utterances."""
        if self.config.freeze_encoder:
            return utterance_count * fmean(audio.seconds for _, audio in self.dev_sample) / _CTC_SEARCH_SPEED
        base_seconds_per_utterance = base_scores.seconds / (len(base_scores.counts) + len(base_scores.decoder_counts))
        speedup = 1
        if self.config.short_context and not base_scores.has_short_context:
            clips_per_window = int(WINDOW_SECONDS / fmean(audio.seconds for _, audio in self.dev_sample))
            speedup = min(_MAX_SHORT_CONTEXT_SPEEDUP, clips_per_window)
        return utterance_count * base_seconds_per_utterance / speedup

    def estimate_comparison_seconds(self, base_scores: BaseScores) -> float:
        """Estimate how long scoring the trained model takes. One with a CTC head is scored with and without it."""
        decoding_count = 2 if self.config.ctc_weight else 1
        return self.estimate_decoding_seconds(base_scores, decoding_count * len(base_scores.counts))

    def select_validation_sample(self, base_scores: BaseScores, max_seconds: float) -> StoredUtterances:
        """Return about as many utterances as can be scored in `max_seconds`.

        They are disjoint from the compared utterances, unless `dev_sample` is too small to divide.
        """
        seconds_per_utterance = max(self.estimate_decoding_seconds(base_scores, 1), 1e-9)
        count = max(int(max_seconds / seconds_per_utterance), _MIN_VALIDATION_UTTERANCES)
        uncompared_count = len(self.dev_sample) - len(base_scores.counts)
        if uncompared_count >= MIN_COMPARED_UTTERANCES:
            count = min(count, uncompared_count)
        return self.dev_sample[:count]

    def _compute_base_scores(self, base: ModelBundle) -> BaseScores:
        if not base.can_transcribe:
            return self._score_empty_hypotheses(base)
        start_time = time.monotonic()
        max_seconds = self.context.budget.max_base_scoring_seconds
        # A run may select checkpoints by CTC decoding, which is faster, but the base gets its best decoding.
        decoding = "auto" if self.config.decoding == "ctc" else self.config.decoding
        is_joint = decoding == "auto" and base.model.ctc_head and base.model.decoder
        counts: list[ErrorCounts] = []
        decoder_counts: list[ErrorCounts] = []
        target_count = MIN_COMPARED_UTTERANCES if max_seconds else len(self.dev_sample)
        while utterances := self.dev_sample[::-1][len(counts) : target_count]:
            validator = self._create_validator(base, utterances)
            counts += get_error_counts(validator.score_utterances(decoding, {}))
            if is_joint:
                decoder_counts += get_error_counts(validator.score_utterances("greedy", {}))
            if max_seconds:
                elapsed_seconds = max(time.monotonic() - start_time, 1e-9)
                max_count = int(len(counts) * max_seconds / elapsed_seconds)
                target_count = min(max_count, len(counts) + UTTERANCES_PER_BATCH)
        return BaseScores(counts, decoder_counts, time.monotonic() - start_time, base.short_context)

    def _score_empty_hypotheses(self, base: ModelBundle) -> BaseScores:
        """A base without a head deletes every character. Its nominal duration serves to plan the scoring time."""
        utterances = self.dev_sample[::-1]
        if self.context.budget.limit_seconds:
            utterances = utterances[: max(MIN_COMPARED_UTTERANCES, len(utterances) // 2)]
        hypotheses = {utterance: "" for utterance, _ in utterances}
        counts = get_error_counts(self._create_validator(base, utterances).score_utterances("ctc", hypotheses))
        return BaseScores(counts, [], sum(audio.seconds for _, audio in utterances) / _CTC_SEARCH_SPEED, True)

    def _create_validator(self, bundle: ModelBundle, sample: StoredUtterances) -> Validator:
        return Validator(bundle, self.context.hardware, sample, self.context.store, self.language_tokens, self.config)
