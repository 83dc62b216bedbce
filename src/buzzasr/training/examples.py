"""Training examples in Whisper's multitask format: a window of audio clips, and the decoder's inputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.tokenizer.whisper import MAX_TOKENS, WhisperTokenizer

IGNORE_INDEX = -100
# The prefix has four tokens. With timestamps, it has three, and two timestamps enclose the text.
MAX_LABEL_TOKENS = MAX_TOKENS - 5

_MAX_PROMPT_TOKENS = MAX_TOKENS // 2 - 1


@dataclass(frozen=True)
class Clip:
    audio: StoredAudio
    tokens: list[int]
    language_id: int
    text: str
    speed: float = 1.0
    is_pseudo_labeled: bool = False

    @property
    def length(self) -> int:
        """The sample count after speed perturbation."""
        return round(self.audio.length / self.speed)


@dataclass(frozen=True)
class WindowSegment:
    """A clip at the sample offset `start` of a window."""

    clip: Clip
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.clip.length


@dataclass(frozen=True)
class Distortion:
    """Decides the noise, reverberation, channel and gain of a window."""

    seed: int
    strength: float
    """The multiplier of each configured probability."""
    babble_sources: tuple[StoredAudio, ...] = ()


@dataclass(frozen=True)
class Example:
    inputs: list[int]
    labels: list[int]
    """For each input token, the next token or `IGNORE_INDEX`."""
    segments: tuple[WindowSegment, ...] = ()
    length: int = 0
    """The window length in samples. 0 for a text-only example."""
    seed: int = 0
    """Seeds SpecAugment and, for a window without segments, the generated non-speech audio."""
    augmentation_strength: float = 0.0
    """From 0 to 1. It scales the configured SpecAugment masks."""
    distortion: Distortion | None = None

    @property
    def complete_clips(self) -> list[Clip]:
        """The clips that end inside the window. A truncated clip has no labels."""
        return [segment.clip for segment in self.segments if segment.end <= self.length]

    @property
    def label_count(self) -> int:
        """The divisor of the loss: the decoder's label count or, without a decoder, the CTC character count."""
        if self.labels:
            return len(self.labels) - self.labels.count(IGNORE_INDEX)
        return max(1, sum(len(clip.text) for clip in self.complete_clips))

    @property
    def speech_seconds(self) -> float:
        return sum(clip.audio.seconds for clip in self.complete_clips)


def count_labels(examples: Sequence[Example]) -> int:
    return sum(example.label_count for example in examples)


def build_ctc_example(clip: Clip) -> Example:
    """Return an example for a model without a decoder."""
    return Example([], [], (WindowSegment(clip),), clip.length)


class ExampleBuilder:
    def __init__(self, tokenizer: WhisperTokenizer) -> None:
        self._tokenizer = tokenizer

    def build_text_example(self, tokens: list[int], language_id: int) -> Example:
        inputs, labels = self._build_sequences(language_id, tokens[:MAX_LABEL_TOKENS], timestamps=False)
        # The language token cannot be predicted without audio.
        return Example(inputs, [IGNORE_INDEX, *labels[1:]])

    def build_non_speech_example(self, length: int, language_id: int, timestamps: bool, seed: int) -> Example:
        # Runtimes force a first timestamp, and read the no-speech probability at the language token's position.
        tokens = [self._tokenizer.first_timestamp_id] if timestamps else []
        inputs, labels = self._build_sequences(language_id, tokens, timestamps)
        return Example(inputs, [self._tokenizer.no_speech_id, *labels[1:]], length=length, seed=seed)

    def build_speech_example(
        self, segments: Sequence[WindowSegment], length: int, timestamps: bool, prompt: Sequence[int] = ()
    ) -> Example:
        """Return a window of `length` samples. The end of `prompt`, as far as it fits, is the previous-text context."""
        tokens = self.encode_segments(segments, timestamps)
        inputs, labels = self._build_sequences(segments[0].clip.language_id, tokens, timestamps)
        max_prompt_length = min(_MAX_PROMPT_TOKENS, MAX_TOKENS - len(inputs) - 1)
        if prompt and max_prompt_length > 0:
            context = [self._tokenizer.previous_text_id, *prompt[-max_prompt_length:]]
            inputs = context + inputs
            labels = [IGNORE_INDEX] * len(context) + labels
        return Example(inputs, labels, tuple(segments), length)

    def encode_segments(self, segments: Sequence[WindowSegment], timestamps: bool) -> list[int]:
        """Return the tokens of the transcripts, each between two timestamp tokens if `timestamps`."""
        tokens = []
        for segment in segments:
            start_id = self._tokenizer.get_timestamp_id(segment.start / SAMPLE_RATE)
            if segment.end > WINDOW_SAMPLES:
                # A start timestamp without an end tells a runtime to begin its next window there.
                tokens.append(start_id)
            elif timestamps:
                tokens += [start_id, *segment.clip.tokens, self._tokenizer.get_timestamp_id(segment.end / SAMPLE_RATE)]
            else:
                tokens += segment.clip.tokens
        return tokens

    def _build_sequences(self, language_id: int, tokens: list[int], timestamps: bool) -> tuple[list[int], list[int]]:
        """Return the decoder's inputs and labels for `tokens`."""
        tokenizer = self._tokenizer
        tokens = tokenizer.strip_leading_space(tokens)
        task_ids = [tokenizer.transcribe_id] if timestamps else [tokenizer.transcribe_id, tokenizer.no_timestamps_id]
        inputs = [tokenizer.start_id, language_id, *task_ids, *tokens]
        labels = [language_id, *[IGNORE_INDEX] * len(task_ids), *tokens, tokenizer.end_id]
        return inputs, labels
