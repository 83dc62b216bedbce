"""A `Backend` with no weights and no torch. It recognises the audio of `make_speech`, where a character is a tone."""

import math
from itertools import groupby

import numpy as np

from buzzasr.audio import SAMPLE_RATE
from buzzasr.decoding.ctc_beam_search import TOP_K_CHARACTERS, CtcFrames
from buzzasr.decoding.types import BLANK, IMPOSSIBLE_SCORE, Hypothesis, RescoringWeights, get_decoding_options
from buzzasr.decoding.word_timestamps import AlignmentInput
from buzzasr.inference.backend import BackendInfo
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.worker_pool import WorkerPool

ALPHABET = "abcdefghijklmnopqrstuvwxyz "
FRAME_SAMPLES = 320

_AMPLITUDE = 0.3
# The FFT bin of each character's tone, in a frame.
_TONE_BINS = 10 + 2 * np.arange(len(ALPHABET))
_PEAK_LOGIT = 12


def make_speech(text, seconds_per_character=0.08):
    """Return a tone for each character of `text`, each followed by one silent frame."""
    sample_indices = np.arange(round(seconds_per_character * SAMPLE_RATE))
    bins = _TONE_BINS[[ALPHABET.index(character) for character in text]]
    tones = _AMPLITUDE * np.sin(2 * np.pi * np.outer(bins, sample_indices) / FRAME_SAMPLES)
    tones[:, -FRAME_SAMPLES:] = 0
    return tones.ravel().astype(np.float32)


def create_fake_driver(decoding="auto", **backend_options):
    return DecodingDriver(FakeBackend(**backend_options), get_decoding_options(decoding))


def compute_log_softmax(logits):
    return (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)).astype(np.float32)


def create_ctc_frames(log_probs):
    """Prune `log_probs`, which is frames x (blank and characters)."""
    columns = BLANK + 1 + np.argsort(-log_probs[:, BLANK + 1 :], axis=1, stable=True)[:, :TOP_K_CHARACTERS]
    return CtcFrames.from_top_k(log_probs[:, BLANK], columns, np.take_along_axis(log_probs, columns, axis=1))


class FakeBackend:
    """A clip's states are its CTC log probabilities.

    `recognize(samples) -> text` replaces the tone detection, for any audio; its text is spread evenly over the clip.
    The decoder truncates its text after `max_characters`, and detects `detected_token`, by default the main language's.
    Other keywords are fields of `BackendInfo`.
    """

    def __init__(
        self,
        *,
        has_ctc=True,
        lm=None,
        weights=None,
        characters=ALPHABET,
        recognize=None,
        max_characters=None,
        detected_token=None,
        max_batch_size=8,
        **info_fields,
    ):
        defaults = {
            "device_type": "cpu",
            "device_name": "fake",
            "language_tokens": {"kat": "ka"},
            "short_context": True,
        }
        self.info = BackendInfo(**defaults | info_fields)
        self.ctc = FakeCtc(characters, lm, weights or RescoringWeights.create_default(lm)) if has_ctc else None
        self.characters = characters
        self.recognize = recognize
        self.max_characters = max_characters
        self.detected_token = detected_token or next(iter(self.info.language_tokens.values()), "en")
        self.max_batch_size = max_batch_size
        self.encoded_batches = []
        """The sample counts of each call to `encode`."""
        self.generated_tokens = []
        """The language token of each clip that the decoder generated a text for."""

    def get_language_token(self, language):
        return self.info.language_tokens.get(language)

    def get_max_batch_sizes(self, sample_counts, beam_size):
        return [self.max_batch_size] * len(sample_counts)

    def encode(self, clips):
        self.encoded_batches.append([len(clip) for clip in clips])
        one_hot = np.eye(1 + len(self.characters))
        return [compute_log_softmax(_PEAK_LOGIT * one_hot[self._label_frames(clip)]) for clip in clips]

    def offload_states(self, states):
        return states

    def create_decoder(self, states):
        return FakeDecoder(self, states)

    def create_worker_pool(self):
        return WorkerPool()

    def _label_frames(self, clip):
        frame_count = math.ceil(len(clip) / FRAME_SAMPLES)
        if self.recognize:
            text = self.recognize(clip)
            labels = np.full(frame_count, BLANK)
            labels[np.linspace(0, frame_count, len(text), endpoint=False, dtype=int)] = _encode_text(
                text, self.characters
            )
            return labels
        frames = np.pad(clip, (0, -len(clip) % FRAME_SAMPLES)).reshape(frame_count, FRAME_SAMPLES)
        amplitudes = np.abs(np.fft.rfft(frames))[:, _TONE_BINS] * 2 / FRAME_SAMPLES
        return np.where(amplitudes.max(axis=1) > 0.6 * _AMPLITUDE, BLANK + 1 + amplitudes.argmax(axis=1), BLANK)


class AmbiguousBackend(FakeBackend):
    """Each s could also be a z, so hotwords can change the text."""

    def encode(self, clips):
        states = super().encode(clips)
        [s_column, z_column] = _encode_text("sz", self.characters)
        for log_probs in states:
            # Only one frame of each s is kept, or its frames could spell both letters.
            is_s = log_probs.argmax(axis=1) == s_column
            log_probs[1:][is_s[1:] & is_s[:-1], BLANK] = _PEAK_LOGIT
            log_probs[is_s, z_column] = log_probs[is_s, s_column] - 0.3
        return states


class FakeCtc:
    def __init__(self, characters, lm, weights):
        self.characters = characters
        self.lm = lm
        self.weights = weights

    def compute_frames(self, states):
        return [create_ctc_frames(log_probs) for log_probs in states]

    def score_texts(self, states, texts):
        return _score_texts(states, texts, self.characters)

    def compute_alignment_inputs(self, states, texts, frame_counts):
        return _create_alignment_inputs(states, texts, self.characters)


class FakeDecoder:
    def __init__(self, backend, states):
        self._backend = backend
        self._states = states

    def compute_language_probabilities(self):
        probabilities = dict.fromkeys(self._backend.info.language_tokens.values(), 0.0)
        return [probabilities | {self._backend.detected_token: 1.0} for _ in self._states]

    def generate_hypotheses(self, language_tokens, options):
        self._backend.generated_tokens += language_tokens
        limit = options.max_tokens or self._backend.max_characters
        hypotheses = []
        for log_probs in self._states:
            labels = [label for label, _ in groupby(log_probs.argmax(axis=1)) if label != BLANK]
            text = " ".join("".join(self._backend.characters[label - 1] for label in labels).split())
            hypotheses.append(Hypothesis(text[:limit], text[:limit] == text, step_count=len(text[:limit]) + 1))
        return hypotheses

    def score_texts(self, language_tokens, texts):
        return _score_texts(self._states, texts, self._backend.characters)

    def compute_alignment_inputs(self, language_tokens, texts, frame_counts):
        return _create_alignment_inputs(self._states, texts, self._backend.characters)


def _encode_text(text, characters):
    """A character outside `characters` gets the last column."""
    return [BLANK + 1 + characters.find(character) % len(characters) for character in text]


def _create_alignment_inputs(states, texts, characters):
    return [
        AlignmentInput(text, states[index], _encode_text(text, characters), np.arange(len(text)))
        for index, text in texts.items()
    ]


def _score_texts(states, texts, characters):
    return {
        index: np.array([_run_ctc_forward(states[index], _encode_text(text, characters)) for text in clip_texts])
        for index, clip_texts in texts.items()
    }


def _run_ctc_forward(log_probs, labels):
    columns = np.full(2 * len(labels) + 1, BLANK)
    columns[1::2] = labels
    skip_scores = np.where(columns[2:] != columns[:-2], 0, -np.inf)
    scores = np.full(len(columns), -np.inf)
    scores[0] = 0
    for emissions in log_probs[:, columns]:
        previous = scores.copy()
        scores[1:] = np.logaddexp(scores[1:], previous[:-1])
        scores[2:] = np.logaddexp(scores[2:], previous[:-2] + skip_scores)
        scores += emissions
    return max(IMPOSSIBLE_SCORE, np.logaddexp.reduce(scores[-2:]))
