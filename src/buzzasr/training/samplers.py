"""Choose the examples of each step. A batch is a function of the seed and its index, so a run resumes exactly."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, count, cycle, islice

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.training.config import Config
from buzzasr.training.examples import (
    MAX_LABEL_TOKENS,
    Clip,
    Distortion,
    Example,
    ExampleBuilder,
    WindowSegment,
    build_ctc_example,
)
from buzzasr.training.schedule import compute_speech_step_fraction
from buzzasr.utils.batching import batch_by_length

# Lengths are perturbed by this fraction before sorting, so that batches differ between epochs.
_LENGTH_JITTER = 0.03
_TEXT_BATCHES_PER_BUCKET = 50
_MAX_GAP_SECONDS = 0.4
# Only buzzasr's decoding uses short windows, and it seldom requests timestamps.
_SHORT_WINDOW_TIMESTAMP_FACTOR = 0.2
_TRUNCATION_PROBABILITY = 0.8
# Without short windows of several sentences, the decoder learns to stop after the first.
_SHORT_PACKED_PROBABILITY = 0.3
_BABBLE_TALKER_RANGE = (3, 6)
# Encoding a copy is expensive, so few of the augmented copies should be nearly clean.
_CACHED_DISTORTION_STRENGTH = 1.5


def create_rng(seed: int, *purpose: object) -> random.Random:
    """Return an independent generator for each `purpose`. Changing a purpose string changes seeded runs."""
    return random.Random("/".join(map(str, (seed, *purpose))))


class SpeechSampler:
    def __init__(self, clips: Sequence[Clip], tokenizer: WhisperTokenizer | None, config: Config) -> None:
        """Without a `tokenizer`, the examples are single clips for a model that has no decoder."""
        self._config = config
        self._tokenizer = tokenizer
        self._cached_examples = list_cached_examples(clips, config, config.cached_clips) if config.cached_clips else []
        self.clips = [example.segments[0].clip for example in self._cached_examples[: len(clips)]] or clips
        """The clips that are trained on."""
        self.batches_per_epoch = len(self.sample_epoch(0))

    @cached_property
    def _builder(self) -> ExampleBuilder:
        assert self._tokenizer, "Token labels need a tokenizer."
        return ExampleBuilder(self._tokenizer)

    def iterate_batches(self, start_index: int = 0) -> Iterator[list[Example]]:
        """Yield the batches of all epochs without end, from batch number `start_index`."""
        return _chain_epochs(self.sample_epoch, start_index)

    def sample_epoch(self, epoch: int) -> list[list[Example]]:
        """Return batches that contain each clip once, alone or packed with others, and some non-speech examples."""
        config = self._config
        rng = create_rng(config.seed, "speech", epoch)
        augmentation_rng = create_rng(config.seed, "augmentation", epoch)
        # Early epochs gain more from clean audio, so distortion and SpecAugment ramp up.
        strength = min(1.0, epoch / config.augmentation_warmup_epochs) if config.augmentation_warmup_epochs else 1.0
        examples = []
        for example in self._choose_cached_copies(rng) or self._build_examples(rng, augmentation_rng):
            seed = augmentation_rng.getrandbits(32)
            distortion = example.distortion
            if not self._cached_examples:
                distortion = _draw_distortion(example, self.clips, config, seed, strength)
            examples.append(replace(example, seed=seed, augmentation_strength=strength, distortion=distortion))
        if self._tokenizer:
            examples += [
                self._draw_non_speech(example, rng) for example in examples if rng.random() < config.non_speech_share
            ]
        return self._group_examples(examples, rng)

    def _choose_cached_copies(self, rng: random.Random) -> list[Example]:
        """Return one of the encoded copies of each clip, or nothing if the encoder is not frozen."""
        copies = self._cached_examples
        clip_count = len(self.clips)
        return [rng.choice(copies[index::clip_count]) for index in range(clip_count)] if copies else []

    def _build_examples(self, rng: random.Random, augmentation_rng: random.Random) -> list[Example]:
        clips_to_pack: dict[int, list[Clip]] = {}
        examples = []
        for original in rng.sample(self.clips, len(self.clips)):
            clip = _draw_speed(original, self._config, augmentation_rng)
            if not self._tokenizer:
                examples.append(build_ctc_example(clip))
            elif clip.tokens and rng.random() < self._config.packed_share:
                clips_to_pack.setdefault(clip.language_id, []).append(clip)
            else:
                timestamps = bool(clip.tokens) and self._draw_short_window_timestamps(rng)
                examples.append(self._builder.build_speech_example([WindowSegment(clip)], clip.length, timestamps))
        for clips in clips_to_pack.values():
            examples += self._pack_windows(clips, rng)
        return examples

    def _draw_short_window_timestamps(self, rng: random.Random) -> bool:
        return rng.random() < self._config.timestamp_share * _SHORT_WINDOW_TIMESTAMP_FACTOR

    def _pack_windows(self, clips: list[Clip], rng: random.Random) -> Iterator[Example]:
        """Concatenate `clips` into windows that resemble those of a long recording."""
        config = self._config
        remaining_clips = list(clips)
        previous_tokens: list[int] = []
        while remaining_clips:
            is_padded = rng.random() < config.padded_share
            timestamps = rng.random() < config.timestamp_share
            if config.short_context and rng.random() < _SHORT_PACKED_PROBABILITY:
                segments, _ = _pop_segments(remaining_clips, WINDOW_SAMPLES // 2, rng)
                timestamps = self._draw_short_window_timestamps(rng)
                yield self._builder.build_speech_example(segments, segments[-1].end, timestamps)
                continue
            max_length = rng.randrange(WINDOW_SAMPLES) if is_padded else WINDOW_SAMPLES
            segments, next_start = _pop_segments(remaining_clips, max_length, rng)
            prompt = previous_tokens if rng.random() < config.prompt_share else []
            previous_tokens = self._builder.encode_segments(segments, timestamps)
            # A window of a long recording usually ends inside a sentence.
            truncated = WindowSegment(remaining_clips[-1] if remaining_clips else rng.choice(clips), next_start)
            can_truncate = next_start < WINDOW_SAMPLES < truncated.end and len(previous_tokens) <= MAX_LABEL_TOKENS
            if timestamps and not is_padded and can_truncate and rng.random() < _TRUNCATION_PROBABILITY:
                segments.append(truncated)
            yield self._builder.build_speech_example(segments, WINDOW_SAMPLES, timestamps, prompt)

    def _draw_non_speech(self, template: Example, rng: random.Random) -> Example:
        language_id = template.segments[0].clip.language_id
        timestamps = rng.random() < 0.5
        return self._builder.build_non_speech_example(template.length, language_id, timestamps, rng.getrandbits(32))

    def _group_examples(self, examples: list[Example], rng: random.Random) -> list[list[Example]]:
        """Return random batches of `batch_utterances`, or else batches of similar lengths and about `batch_seconds`."""
        if self._config.batch_utterances:
            rng.shuffle(examples)
            return [list(batch) for batch in batched(examples, self._config.batch_utterances, strict=False)]

        def jitter_length(example: Example) -> float:
            return example.length * rng.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER)

        def can_add(batch: list[Example], example: Example) -> bool:
            batch_length = sum(member.length for member in batch)
            return batch_length + example.length / 2 <= self._config.batch_seconds * SAMPLE_RATE

        batches = batch_by_length(examples, jitter_length, can_add)
        rng.shuffle(batches)
        return batches


class TextSampler:
    def __init__(self, lines: Sequence[tuple[str, int]], tokenizer: WhisperTokenizer | None, config: Config) -> None:
        """`lines` are pairs of a text and the id of its language token."""
        self._lines = lines
        self._tokenizer = tokenizer
        self._config = config
        self.batches_per_epoch = math.ceil(len(lines) / config.text_batch_lines)

    def iterate_batches(self, start_index: int = 0) -> Iterator[list[Example]]:
        """Yield the batches of all epochs without end, from batch number `start_index`."""
        assert self._tokenizer, "Text steps need a tokenizer."
        builder = ExampleBuilder(self._tokenizer)
        for lines in _chain_epochs(self._sample_epoch, start_index):
            texts, language_ids = zip(*lines, strict=True)
            yield list(map(builder.build_text_example, self._tokenizer.encode(texts), language_ids, strict=True))

    def _sample_epoch(self, epoch: int) -> list[list[tuple[str, int]]]:
        rng = create_rng(self._config.seed, "text", epoch)
        batch_size = self._config.text_batch_lines
        shuffled_lines = rng.sample(self._lines, len(self._lines))
        batches = []
        for bucket in batched(shuffled_lines, batch_size * _TEXT_BATCHES_PER_BUCKET, strict=False):
            batches += batch_by_length(bucket, lambda line: len(line[0]), lambda batch, _: len(batch) < batch_size)
        rng.shuffle(batches)
        return batches


def list_cached_examples(clips: Sequence[Clip], config: Config, example_count: int) -> list[Example]:
    """Return the first examples in the order that a frozen encoder encodes them: all clips clean, then augmented.

    Clips with pseudo-labels follow the others, so that they are the ones that a time limit leaves out.
    """
    rng = create_rng(config.seed, "cached copies")
    ordered_clips = sorted(rng.sample(clips, len(clips)), key=lambda clip: clip.is_pseudo_labeled)
    examples = list(map(build_ctc_example, ordered_clips[:example_count]))
    for clip in islice(cycle(ordered_clips), example_count - len(examples)):
        example = build_ctc_example(_draw_speed(clip, config, rng))
        distortion = _draw_distortion(example, clips, config, rng.getrandbits(32), _CACHED_DISTORTION_STRENGTH)
        examples.append(replace(example, distortion=distortion))
    return examples


def _draw_speed(clip: Clip, config: Config, rng: random.Random) -> Clip:
    speed = 1 + rng.uniform(-config.speed_change, config.speed_change)
    return replace(clip, speed=max(speed, clip.length / WINDOW_SAMPLES))


def _draw_distortion(example: Example, clips: Sequence[Clip], config: Config, seed: int, strength: float) -> Distortion:
    """The babble is made of other `clips`."""
    rng = random.Random(seed)
    if rng.random() >= config.babble_share * strength:
        return Distortion(seed, strength)
    own_audio = {segment.clip.audio for segment in example.segments}
    talkers = rng.choices(clips, k=rng.randint(*_BABBLE_TALKER_RANGE))
    return Distortion(seed, strength, tuple(clip.audio for clip in talkers if clip.audio not in own_audio))


def compute_planned_steps(config: Config, speech_sampler: SpeechSampler, text_sampler: TextSampler) -> int:
    """Return `max_steps`, or else the steps for `epochs` epochs of the speech (of the text, in a text-only run)."""
    fraction = compute_speech_step_fraction(config)
    steps_per_epoch = speech_sampler.batches_per_epoch / fraction if fraction else text_sampler.batches_per_epoch
    return config.max_steps or math.ceil(config.epochs * steps_per_epoch)


def _chain_epochs[Item](sample_epoch: Callable[[int], Sequence[Item]], start_index: int) -> Iterator[Item]:
    for epoch in count():
        items = sample_epoch(epoch)
        yield from items[start_index:]
        start_index = max(0, start_index - len(items))


def _pop_segments(clips: list[Clip], max_length: int, rng: random.Random) -> tuple[list[WindowSegment], int]:
    """Pop the `clips` that fit `max_length` samples with random gaps (at least one). Also return the next offset."""
    segments: list[WindowSegment] = []
    offset = 0
    token_count = 0
    while clips:
        clip = clips[-1]
        token_count += len(clip.tokens) + 2
        if segments and (offset + clip.length > max_length or token_count > MAX_LABEL_TOKENS):
            break
        segments.append(WindowSegment(clips.pop(), offset))
        offset += clip.length + round(rng.uniform(0, _MAX_GAP_SECONDS) * SAMPLE_RATE)
    return segments, offset
