"""The steps of decoding that follow the encoder: the attention decoder, rescoring and word alignment."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.confidence import (
    WordMarker,
    compute_calibrated_confidences,
    extract_word_features,
    fit_confidence_weights,
)
from buzzasr.decoding.rescoring import NbestList, TextScorer, build_nbest_lists
from buzzasr.decoding.types import ConfidenceWeights, DecodingOptions, Hypothesis
from buzzasr.decoding.word_timestamps import (
    WordScorer,
    align_inputs,
    compute_label_confidences,
    compute_word_timestamps,
    split_word_texts,
)
from buzzasr.inference.backend import Backend
from buzzasr.transcripts.types import Word
from buzzasr.utils.arrays import Floats

_CLIPS_PER_ALIGNMENT = 32


class EncodedBatch:
    """The encoder output of a batch, with its attention decoder and each clip's given or detected language token."""

    def __init__(self, backend: Backend[Any], states: Sequence[Any], language_tokens: Sequence[str | None]) -> None:
        self._backend = backend
        self._states = states
        self._decoder = backend.create_decoder(states) if backend.info.has_decoder else None
        defaults = [next(iter(backend.info.language_tokens.values()), "")] * len(states)
        if self._decoder and not all(language_tokens):
            defaults = list(map(get_top_token, self._decoder.compute_language_probabilities()))
        self.language_tokens = [token or default for token, default in zip(language_tokens, defaults, strict=True)]

    def generate_hypotheses(self, options: DecodingOptions) -> list[Hypothesis]:
        """Return the attention decoder's hypotheses, or an empty list for a CTC-only model."""
        return self._decoder.generate_hypotheses(self.language_tokens, options) if self._decoder else []

    def score_candidates(
        self,
        ctc_texts: Sequence[list[str]],
        hypotheses: Sequence[Hypothesis],
        use_decoder: bool,
        bias_scorer: TextScorer | None = None,
        start: int = 0,
    ) -> list[NbestList]:
        """Return the n-best lists of the clips from the index `start` on, to which both sequences belong."""
        ctc = self._backend.ctc
        assert ctc
        ctc_scorer = _shift_indices(partial(ctc.score_texts, self._states), start)
        decoder_scorer = None
        if self._decoder and use_decoder:
            decoder_scorer = _shift_indices(partial(self._decoder.score_texts, self.language_tokens), start)
        bias_scorer = _shift_indices(bias_scorer, start) if bias_scorer else None
        return build_nbest_lists(
            ctc_texts, hypotheses, ctc_scorer, decoder_scorer, ctc.lm, ctc.weights.rarity, bias_scorer
        )

    def align_words(
        self, chunks: Sequence[AudioChunk], texts: Mapping[int, str], is_recognized: bool = False
    ) -> dict[int, list[Word]]:
        """Align `texts`, keyed by their index in `chunks`, with the CTC head if there is one.

        Confidences are calibrated on the model's own output, so only if `is_recognized`.
        """
        if not texts:
            return {}
        frame_counts = _count_frames(self._backend, [chunk.samples for chunk in chunks])
        score_words: WordScorer = compute_label_confidences
        if ctc := self._backend.ctc:
            inputs = ctc.compute_alignment_inputs(self._states, texts, frame_counts)
            if is_recognized and ctc.weights.confidence:
                score_words = partial(compute_calibrated_confidences, ctc.weights.confidence, ctc.lm)
        else:
            assert self._decoder
            inputs = self._decoder.compute_alignment_inputs(self.language_tokens, texts, frame_counts)
        frame_seconds = self._backend.info.samples_per_frame / SAMPLE_RATE
        words = compute_word_timestamps(inputs, get_items(chunks, texts), frame_seconds, score_words)
        return dict(zip(texts, words, strict=True))


def calibrate_confidences(
    backend: Backend[Any], clips: Sequence[Samples], states: Sequence[Any], texts: Sequence[str], mark_words: WordMarker
) -> ConfidenceWeights | None:
    """Fit the word confidences of `texts`, which the model has recognised from the `states` of `clips`."""
    ctc = backend.ctc
    assert ctc
    frame_counts = _count_frames(backend, clips)
    features = []
    is_correct = []
    for indices in batched((index for index, text in enumerate(texts) if text), _CLIPS_PER_ALIGNMENT, strict=False):
        inputs = ctc.compute_alignment_inputs(states, {index: texts[index] for index in indices}, frame_counts)
        for index, word_features in zip(
            indices, extract_word_features(ctc.lm, inputs, align_inputs(inputs)), strict=True
        ):
            if word_features is not None:
                features += list(word_features)
                is_correct += mark_words(index, split_word_texts(texts[index]))
    return fit_confidence_weights(features, is_correct)


def _count_frames(backend: Backend[Any], clips: Sequence[Samples]) -> list[int]:
    return [math.ceil(len(clip) / backend.info.samples_per_frame) for clip in clips]


def _shift_indices(score_texts: TextScorer, offset: int) -> TextScorer:
    """Return a scorer whose clip 0 is the clip `offset` of `score_texts`."""

    def score_shifted_texts(texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        scores = score_texts({index + offset: clip_texts for index, clip_texts in texts.items()})
        return {index - offset: clip_scores for index, clip_scores in scores.items()}

    return score_shifted_texts


def get_top_token(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def get_items[Item](items: Sequence[Item], indices: Iterable[int]) -> list[Item]:
    return [items[index] for index in indices]
