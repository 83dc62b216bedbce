"""Score a model on a sample of dev, to select a checkpoint and to tune the decoding weights."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched

import torch

from buzzasr.corpus.audio_store import AudioStore, StoredAudio
from buzzasr.corpus.types import Utterance
from buzzasr.decoding.confidence import mark_correct_words
from buzzasr.decoding.types import DecodingOptions, get_decoding_options
from buzzasr.decoding.weight_tuning import TuningResult
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import UtteranceResult, score_clips
from buzzasr.metrics.error_rates import ErrorCounts, compute_scores, count_errors
from buzzasr.models.base import ModelBundle
from buzzasr.models.device import Hardware
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.text.normalization import TextNormalizer
from buzzasr.training.collation import Collator
from buzzasr.training.config import Config
from buzzasr.training.examples import (
    MAX_LABEL_TOKENS,
    Clip,
    Example,
    ExampleBuilder,
    WindowSegment,
    build_ctc_example,
    count_labels,
)
from buzzasr.training.losses import LossComputer

StoredUtterances = list[tuple[Utterance, StoredAudio]]

UTTERANCES_PER_BATCH = 128

_MIN_TUNING_UTTERANCES = 12
_ESTIMATE_UTTERANCES = 12
# The estimate stops after these first utterances if their CER is so high that no setting could change.
_EARLY_EXIT_UTTERANCES = 4
_EARLY_EXIT_CER = 95
# The limit on a hypothesis's token count in the estimate, relative to the longest reference.
_MAX_LENGTH_RATIO = 1.2


def get_error_counts(results: Sequence[UtteranceResult]) -> list[ErrorCounts]:
    return [result.counts for result in results]


def get_edit_distance(counts: ErrorCounts, select_by: str) -> int:
    return counts.word_errors if select_by == "wer" else counts.character_errors


def shuffle_dev(dev: StoredUtterances) -> StoredUtterances:
    """Shuffle with a fixed seed, so that all runs are compared on the same sample."""
    return random.Random(0).sample(dev, len(dev))


def estimate_base_cer(
    bundle: ModelBundle,
    hardware: Hardware,
    dev: StoredUtterances,
    store: AudioStore,
    language_tokens: Mapping[str, str],
) -> float:
    """Return the CER on a few dev utterances, excluding the longest quarter. Each utterance's CER is capped at 100."""
    if not bundle.can_transcribe:
        return 100.0
    candidates = shuffle_dev(dev)[: 4 * _ESTIMATE_UTTERANCES // 3]
    sample = sorted(candidates, key=lambda pair: pair[1].length)[:_ESTIMATE_UTTERANCES]
    options = DecodingOptions(ctc_mode="only")
    if bundle.tokenizer:
        references = bundle.tokenizer.encode([utterance.text for utterance, _ in sample])
        options = DecodingOptions(max_tokens=math.ceil(_MAX_LENGTH_RATIO * max(map(len, references))), ctc_mode="joint")
    driver = DecodingDriver(TorchBackend(bundle, hardware), options)
    counts: list[ErrorCounts] = []
    for chunk in (sample[:_EARLY_EXIT_UTTERANCES], sample[_EARLY_EXIT_UTTERANCES:]):
        clips = [(utterance, store.read(audio)) for utterance, audio in chunk]
        counts += score_clips(driver, clips, language_tokens, ignore_spaces=True)
        error_count = sum(min(row.character_errors, row.characters) for row in counts)
        cer = 100 * error_count / max(1, sum(row.characters for row in counts))
        if cer >= _EARLY_EXIT_CER:
            break
    return cer


@dataclass(frozen=True)
class Validator:
    """Decodes `sample` with the current weights of `bundle.model`, which it puts in evaluation mode."""

    bundle: ModelBundle
    hardware: Hardware
    sample: StoredUtterances
    store: AudioStore
    language_tokens: Mapping[str, str]
    config: Config

    def compute_scores(self) -> dict[str, float]:
        """Return `cer`, `wer` and, if `select_by` names it, `loss`."""
        error_rates = compute_scores(get_error_counts(self.score_utterances(self.config.decoding, {})))
        scores = {"cer": error_rates.cer, "wer": error_rates.wer}
        if self.config.select_by == "loss":
            scores["loss"] = self._compute_loss()
        return scores

    def score_utterances(self, decoding: str, known_hypotheses: Mapping[Utterance, str]) -> list[UtteranceResult]:
        """Return a result for each utterance of `sample`. Those in `known_hypotheses` are not decoded again."""
        driver = self._create_driver(get_decoding_options(decoding))
        hypotheses = dict(known_hypotheses)
        pending = [(utterance, audio) for utterance, audio in self.sample if utterance not in hypotheses]
        for batch in batched(pending, UTTERANCES_PER_BATCH, strict=False):
            clips = [self.store.read(audio) for _, audio in batch]
            tokens = [self.language_tokens[utterance.language] for utterance, _ in batch]
            for (utterance, _), transcript in zip(batch, driver.transcribe_clips(clips, tokens), strict=True):
                hypotheses[utterance] = transcript.text
        results = []
        for utterance, audio in self.sample:
            hypothesis = hypotheses[utterance]
            counts = self._count_errors(utterance, hypothesis)
            results.append(UtteranceResult(utterance, audio.seconds, hypothesis, counts))
        return results

    def tune_decoding(self, max_seconds: float) -> TuningResult:
        """Return the best rescoring weights, and the hypotheses of the first utterances that fit `max_seconds`."""
        utterances = [utterance for utterance, _ in self.sample]

        @cache
        def count_selection_errors(index: int, hypothesis: str) -> int:
            return get_edit_distance(self._count_errors(utterances[index], hypothesis), self.config.select_by)

        def mark_words(index: int, words: list[str]) -> list[bool]:
            return mark_correct_words(utterances[index].text, words, self._create_normalizer(utterances[index]))

        clips = [self.store.read(audio) for _, audio in self.sample]
        language_tokens = [self.language_tokens[utterance.language] for utterance in utterances]
        required_count = min(len(clips), _MIN_TUNING_UTTERANCES)
        driver = self._create_driver(DecodingOptions())
        return driver.tune_weights(
            clips, language_tokens, count_selection_errors, required_count, max_seconds, mark_words=mark_words
        )

    def _count_errors(self, utterance: Utterance, hypothesis: str) -> ErrorCounts:
        return count_errors(utterance.text, hypothesis, self._create_normalizer(utterance))

    def _create_normalizer(self, utterance: Utterance) -> TextNormalizer:
        return TextNormalizer(utterance.language, self.config.ignore_spaces, self.config.keep)

    def _create_driver(self, options: DecodingOptions) -> DecodingDriver:
        self.bundle.model.eval()
        return DecodingDriver(TorchBackend(self.bundle, self.hardware), options)

    @torch.no_grad()
    def _compute_loss(self) -> float:
        """Return the mean loss per label, without augmentation."""
        examples = [self._build_example(utterance, audio) for utterance, audio in self.sample]
        collator = Collator(self.bundle.model, self.store.read, self.hardware, self.config)
        loss_computer = LossComputer(self.bundle.model, self.hardware, self.config)
        losses = []
        for group in collator.split_micro_batches(examples, self.config.micro_batch_seconds):
            terms = loss_computer.compute_loss_terms(collator.collate_examples(group, augment=False))
            losses.append(terms.compute_total(self.config.ctc_weight))
        return float(sum(losses)) / count_labels(examples)

    def _build_example(self, utterance: Utterance, audio: StoredAudio) -> Example:
        tokenizer = self.bundle.tokenizer
        if tokenizer is None:
            return build_ctc_example(Clip(audio, [], 0, utterance.text))
        [tokens] = tokenizer.encode([utterance.text])
        language_id = tokenizer.language_ids[self.language_tokens[utterance.language]]
        clip = Clip(audio, tokens[:MAX_LABEL_TOKENS], language_id, utterance.text)
        return ExampleBuilder(tokenizer).build_speech_example([WindowSegment(clip)], clip.length, timestamps=False)
