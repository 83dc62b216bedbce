"""Spoken language identification: choose the served model for a recording."""

import asyncio
from contextlib import closing
from dataclasses import replace
from itertools import islice

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.recordings import Recording
from buzzasr.server.model_pool import ModelPool
from buzzasr.server.registry import Candidates, ServedModel
from buzzasr.storage.model_info import has_ctc_head
from buzzasr.utils.io import StrPath

_MAX_SCORED_MODELS = 8
# Scores are in nats per character: about 1 for a model's own language, and about 0 for others.
_EARLY_EXIT_SCORE = 1.2
# For a model without a CTC head or an n-gram LM.
_DEFAULT_SCORE = 0.4
_MAX_EXCERPT_SAMPLES = 12 * SAMPLE_RATE
SUFFICIENT_EXCERPT_SAMPLES = 5 * SAMPLE_RATE
_MAX_SEARCHED_CHUNKS = 5


class LanguageIdentifier:
    """Each candidate model decodes an excerpt, and the one whose hypothesis scores highest is selected.

    Fine-tuning on one language degrades Whisper's language detection, so a stock Whisper, `detector`, ranks them first.
    """

    def __init__(self, model_pool: ModelPool, detector: StrPath, models: list[ServedModel]) -> None:
        self._model_pool = model_pool
        models_without_head = [model for model in models if not has_ctc_head(model.directory)]
        needs_ranking = len(models) > _MAX_SCORED_MODELS or len(models_without_head) > 1
        self._detector = ServedModel.from_path(detector) if needs_ranking else None
        if self._detector:
            model_pool.check_memory_budget(self._detector)

    async def select_model(self, candidates: Candidates, recording: Recording) -> ServedModel:
        """Return the first candidate if it is the only one, or if `recording` has no speech."""
        models = list(candidates)
        excerpt = await asyncio.to_thread(_read_excerpt, recording) if len(models) > 1 else None
        if excerpt is None:
            return models[0]
        if detector := self._detector or next((model for model in models if not model.language_codes), None):
            async with self._model_pool.acquire_model(detector) as batcher:
                detection = batcher.submit_task(DecodingDriver.compute_language_probabilities, [excerpt])
                probabilities = await asyncio.wrap_future(detection)
            models.sort(key=lambda model: -sum(probabilities.get(language.token, 0) for language in candidates[model]))
        scores = dict.fromkeys(models[:_MAX_SCORED_MODELS], _DEFAULT_SCORE)
        for model in scores:
            if not has_ctc_head(model.directory):
                continue
            async with self._model_pool.acquire_model(model) as batcher:
                scores[model] = await asyncio.wrap_future(batcher.submit_task(_compute_language_score, excerpt))
            if scores[model] >= _EARLY_EXIT_SCORE:
                break
        return max(scores, key=scores.__getitem__)


def _compute_language_score(driver: DecodingDriver, samples: Samples) -> float:
    """Return the log-likelihood ratio per character of the best CTC hypothesis: CTC plus n-gram LM against unigram."""
    ctc = driver.backend.ctc
    if not ctc or not ctc.lm:
        return _DEFAULT_SCORE
    hypothesis = driver.compute_ctc_hypothesis(samples)
    line = hypothesis.text + "\n"
    log_likelihood = (hypothesis.ctc_score or 0.0) + ctc.lm.score_lines([hypothesis.text])[0]
    return float(log_likelihood + ctc.lm.compute_unigram_nll(line).sum()) / len(line)


def _read_excerpt(recording: Recording) -> Samples | None:
    """Return the longest of the first few chunks of speech. A copy is read, so `recording` is unchanged."""
    excerpts = []
    with closing(replace(recording).generate_chunks(_MAX_EXCERPT_SAMPLES)) as chunks:
        for chunk in islice(chunks, _MAX_SEARCHED_CHUNKS):
            excerpts.append(chunk.samples)
            if len(chunk.samples) >= SUFFICIENT_EXCERPT_SAMPLES:
                break
    return max(excerpts, key=len, default=None)
