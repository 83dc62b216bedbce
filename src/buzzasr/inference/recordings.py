"""Transcribe recordings to segments, in order, while later audio is already being read and batched."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO

import numpy as np

from buzzasr.audio import SAMPLE_RATE, Samples, open_audio
from buzzasr.audio.channels import SpeakerChannel
from buzzasr.audio.segmentation import AudioChunk, get_max_chunk_samples, segment_audio, split_into_blocks
from buzzasr.errors import BuzzError
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.chunk_results import ChunkResult, merge_chunk_results
from buzzasr.inference.ctc_search import Hotwords
from buzzasr.inference.driver import DecodingDriver
from buzzasr.transcripts.subtitles import split_segment
from buzzasr.transcripts.types import Segment
from buzzasr.utils.concurrency import prefetch

_MAX_RECORDING_HOURS = 100
# A segment is split until it is within both limits.
_MAX_SEGMENT_SECONDS = 15.0
_MAX_SEGMENT_PAUSE_SECONDS = 1.5


@dataclass
class Recording:
    """A file, a span of a file, or an array. The fields from `duration` on are set while it is transcribed."""

    source: Path | IO[bytes] | Samples
    name: str
    """The name in error and warning messages."""
    offset: float = 0.0
    span_seconds: float | None = None
    """None reads to the end."""
    max_hours: float = _MAX_RECORDING_HOURS
    hotwords: Hotwords = ()
    channel: SpeakerChannel | None = None
    """None reads the downmix."""
    duration: float = 0.0
    """The seconds that have been read so far."""
    expected_duration: float = 0.0
    """From `span_seconds` or the file's header."""
    language_token: str | None = None
    error: BuzzError | None = None
    has_sound: bool = False
    has_speech: bool = False
    """Whether the VAD detected speech."""
    gap_warning: str | None = None

    def generate_chunks(self, max_chunk_samples: int) -> Generator[AudioChunk]:
        """Yield chunks of speech, timed from `offset`. If reading fails, set `error` and stop."""
        if self.error:
            return
        try:
            with closing(self._read_blocks()) as blocks:
                for chunk in segment_audio(self._measure_blocks(blocks), max_chunk_samples):
                    self.has_speech = True
                    yield chunk
        except BuzzError as error:
            self.error = error

    def list_warnings(self, has_text: bool) -> list[str]:
        """Return the warnings about damaged audio and, unless `has_text`, about the empty transcript."""
        warnings = [self.gap_warning] if self.gap_warning else []
        if has_text:
            return warnings
        if self.has_speech:
            cause = "has sound like speech, but the model recognised no words in it"
        elif self.has_sound:
            cause = "has sound, but no speech was found in it"
        else:
            cause = "is silent"
        return [*warnings, f"{self.name} {cause}. Its transcript is empty."]

    def _read_blocks(self) -> Generator[Samples]:
        if isinstance(self.source, np.ndarray):
            self.expected_duration = len(self.source) / SAMPLE_RATE
            yield from split_into_blocks(self.source)
            return
        with open_audio(self.source, self.name) as track:
            self.expected_duration = self.span_seconds or track.stated_seconds
            read_blocks = partial(self.channel.read_blocks, track) if self.channel else track.read_blocks
            yield from read_blocks(self.offset, self.span_seconds)
            self.gap_warning = track.describe_gaps()

    def _measure_blocks(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        for block in blocks:
            self.duration += len(block) / SAMPLE_RATE
            self.has_sound = self.has_sound or bool(block.any())
            if max(self.duration, self.expected_duration) > 3600 * self.max_hours:
                raise BuzzError(f"{self.name} is longer than {self.max_hours:g} hours. Split it.")
            yield block


@dataclass(frozen=True)
class _PendingChunk:
    recording_index: int
    recording: Recording
    future: Future[list[ChunkResult]] | None
    """None marks the end of the recording."""
    sample_count: int = 0

    def is_ready(self) -> bool:
        return self.future is None or self.future.done()


def transcribe_recordings(
    batcher: DynamicBatcher, recordings: Iterable[Recording], language_tokens: Sequence[str], word_timestamps: bool
) -> Generator[tuple[Recording, Iterator[Segment]]]:
    """Yield each recording with its segments. Exhaust those before reading its `error` or advancing to the next.

    Each recording's language is detected from its first chunk, among `language_tokens` or, if that is empty, among all.
    Closing the generator cancels the chunks that are still queued.
    """
    buffer: deque[_PendingChunk] = deque()
    try:
        pending_chunks = prefetch(
            _submit_chunks(batcher, recordings, language_tokens, word_timestamps),
            max_weight=batcher.prefetch_samples,
            get_weight=lambda pending: pending.sample_count,
            is_ready=_PendingChunk.is_ready,
            buffer=buffer,
        )
        for (_, recording), group in groupby(pending_chunks, lambda item: (item.recording_index, item.recording)):
            yield recording, split_long_segments(merge_chunk_results(_collect_results(recording, group)))
    finally:
        for pending in buffer:
            if pending.future:
                pending.future.cancel()


def detect_language_token(driver: DecodingDriver, samples: Samples, candidates: Sequence[str]) -> str:
    """Return the most probable of `candidates`."""
    return max(candidates, key=driver.compute_language_probabilities([samples]).__getitem__)


def split_long_segments(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Split each segment that lasts too long, or contains a long pause."""
    for segment in segments:
        yield from split_segment(segment, _is_within_limits)


def _submit_chunks(
    batcher: DynamicBatcher, recordings: Iterable[Recording], language_tokens: Sequence[str], word_timestamps: bool
) -> Iterator[_PendingChunk]:
    max_chunk_samples = get_max_chunk_samples(batcher.driver.info.short_context)
    for index, recording in enumerate(recordings):
        token = language_tokens[0] if len(set(language_tokens)) == 1 else None
        future = None
        for chunk in batcher.track_reading(recording.generate_chunks(max_chunk_samples)):
            if language_tokens and not token:
                token = batcher.submit_task(detect_language_token, chunk.samples, language_tokens).result()
            if future and not token:
                # The driver has detected the language of the previous chunk.
                token = next((result.language for result in future.result()), None)
            future = batcher.submit_chunk(chunk, token, word_timestamps, recording.hotwords)
            yield _PendingChunk(index, recording, future, len(chunk.samples))
        yield _PendingChunk(index, recording, None)


def _collect_results(recording: Recording, pending_chunks: Iterable[_PendingChunk]) -> Iterator[ChunkResult]:
    for pending in pending_chunks:
        for result in pending.future.result() if pending.future else []:
            recording.language_token = recording.language_token or result.language
            yield result


def _is_within_limits(segment: Segment) -> bool:
    pauses = (following.start - previous.end for previous, following in pairwise(segment.words))
    return segment.end - segment.start <= _MAX_SEGMENT_SECONDS and max(pauses) < _MAX_SEGMENT_PAUSE_SECONDS
