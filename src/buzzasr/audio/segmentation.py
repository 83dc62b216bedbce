"""Split a stream of audio at its pauses into chunks of speech, buffering only about a minute of it.

Where speech has to be split without a pause, the two chunks overlap. Each word near the boundary is then complete in
one of them, and word timestamps decide which chunk keeps it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from buzzasr.audio.pauses import find_quietest_cut
from buzzasr.audio.samples import SAMPLE_RATE, WINDOW_SAMPLES, Samples
from buzzasr.audio.vad import FRAME_SAMPLES, VoiceActivityDetector, get_speech_spans
from buzzasr.utils.arrays import Floats, Ints

_OVERLAP_SAMPLES = 3 * SAMPLE_RATE // 2
_SHORT_CONTEXT_CHUNK_SAMPLES = 15 * SAMPLE_RATE
# Kept around speech, because the VAD detects soft onsets late.
_PADDING_SAMPLES = SAMPLE_RATE // 2
# A pause of this length always ends a chunk.
_LONG_PAUSE_SAMPLES = 2 * SAMPLE_RATE
# Models are mostly trained on single sentences, so short-context chunks end at each likely sentence boundary.
SENTENCE_PAUSE_SAMPLES = 2 * SAMPLE_RATE // 5
# A shorter pause may be inside a word.
_MIN_PAUSE_SAMPLES = SAMPLE_RATE // 6
_VAD_BLOCK_SAMPLES = 512 * FRAME_SAMPLES
_ARRAY_BLOCK_SAMPLES = 10 * SAMPLE_RATE


@dataclass(frozen=True)
class AudioChunk:
    """A span of a recording. It contributes the words whose midpoints lie between `keep_after` and `keep_until`."""

    start: int
    """The index of its first sample in the recording."""
    samples: Samples
    keep_after: float = -math.inf
    """In seconds of the recording. An earlier word may be truncated in this chunk."""
    keep_until: float = math.inf
    """In seconds of the recording. A later word belongs to the next chunk."""

    @property
    def has_overlap(self) -> bool:
        return math.isfinite(self.keep_after) or math.isfinite(self.keep_until)

    def split_at(self, index: int, overlap: int = _OVERLAP_SAMPLES) -> tuple[AudioChunk, AudioChunk]:
        """Return two chunks that each extend `overlap` samples beyond `samples[index]`."""
        boundary_seconds = (self.start + index) / SAMPLE_RATE
        keep_after = max(self.keep_after, boundary_seconds - overlap / 2 / SAMPLE_RATE)
        return (
            replace(self, samples=self.samples[: index + overlap], keep_until=min(self.keep_until, boundary_seconds)),
            AudioChunk(self.start + index - overlap, self.samples[index - overlap :], keep_after, self.keep_until),
        )

    def drop_before(self, seconds: float, context_seconds: float) -> AudioChunk:
        """Return the chunk of the words after `seconds` of the recording, with `context_seconds` of audio before it."""
        index = round((seconds - context_seconds) * SAMPLE_RATE) - self.start
        if index <= 0:
            return self
        return AudioChunk(self.start + index, self.samples[index:], max(self.keep_after, seconds), self.keep_until)

    def split_in_half(self) -> tuple[AudioChunk, AudioChunk]:
        """Split at the quietest point of the middle half."""
        return self.split_at(find_quietest_cut(self.samples), min(_OVERLAP_SAMPLES, len(self.samples) // 8))

    def split_into_windows(self) -> list[AudioChunk]:
        """Return overlapping chunks of at most `WINDOW_SAMPLES`."""
        if len(self.samples) <= WINDOW_SAMPLES:
            return [self]
        return [window for half in self.split_in_half() for window in half.split_into_windows()]


def get_max_chunk_samples(short_context: bool) -> int:
    """Return the chunk length for a model. Without `short_context`, every chunk is padded to a full window anyway."""
    return _SHORT_CONTEXT_CHUNK_SAMPLES if short_context else WINDOW_SAMPLES


def split_into_blocks(samples: Samples) -> list[Samples]:
    """Return views of a recording that is in memory, as the `blocks` of `segment_audio`."""
    return np.split(samples, range(_ARRAY_BLOCK_SAMPLES, len(samples), _ARRAY_BLOCK_SAMPLES))


def segment_audio(
    blocks: Iterable[Samples],
    max_chunk_samples: int = WINDOW_SAMPLES,
    detect_speech: Callable[[Samples], Floats] | None = None,
) -> Iterator[AudioChunk]:
    """Yield the speech in consecutive `blocks` of a recording, in chunks of at most `max_chunk_samples`.

    `detect_speech` returns a probability for each frame of a block. It defaults to a `VoiceActivityDetector`.
    """
    segmenter = Segmenter(max_chunk_samples)
    detect_speech = detect_speech or VoiceActivityDetector()
    for block in _regroup_blocks(blocks):
        segmenter.append_block(block, detect_speech(block))
        yield from segmenter.pop_chunks(is_final=False)
    yield from segmenter.pop_chunks(is_final=True)


def _regroup_blocks(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Yield the same audio in blocks of `_VAD_BLOCK_SAMPLES`. Only the last may be shorter."""
    buffer = np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        while len(buffer) >= _VAD_BLOCK_SAMPLES:
            yield buffer[:_VAD_BLOCK_SAMPLES]
            buffer = buffer[_VAD_BLOCK_SAMPLES:]
    if len(buffer):
        yield buffer


class Segmenter:
    """Buffers the audio that is in no chunk yet, with the speech probability of each of its frames.

    `endpoint_samples` is for live audio: a chunk ends as soon as a pause is that long, so it may have less padding.
    """

    def __init__(self, max_chunk_samples: int, endpoint_samples: int | None = None) -> None:
        self._max_chunk_samples = max_chunk_samples
        self._is_live = endpoint_samples is not None
        is_full_window = max_chunk_samples == WINDOW_SAMPLES
        default_pause_samples = _LONG_PAUSE_SAMPLES if is_full_window else SENTENCE_PAUSE_SAMPLES
        self._boundary_pause_samples = endpoint_samples or default_pause_samples
        self._buffer = AudioChunk(0, np.zeros(0, np.float32))
        self._probabilities: Floats = np.zeros(0, np.float32)

    def append_block(self, block: Samples, probabilities: Floats) -> None:
        """`probabilities` end with the frames of `block`. Any before those replace the values of earlier frames."""
        self._buffer = replace(self._buffer, samples=np.concatenate([self._buffer.samples, block]))
        frame_count = math.ceil(len(self._buffer.samples) / FRAME_SAMPLES)
        unchanged_count = max(0, frame_count - len(probabilities))
        self._probabilities = np.concatenate([self._probabilities[:unchanged_count], probabilities[-frame_count:]])

    def get_open_chunk(self) -> AudioChunk | None:
        """Return the speech that `pop_chunks` has left in the buffer, or None if there is none."""
        spans = get_speech_spans(self._probabilities)
        if not len(spans):
            return None
        return replace(self._buffer, samples=self._buffer.samples[: spans[-1, 1] + _MIN_PAUSE_SAMPLES])

    def pop_chunks(self, is_final: bool) -> Iterator[AudioChunk]:
        """Yield the chunks that later audio cannot change, or with `is_final` all that remain."""
        while True:
            spans = get_speech_spans(self._probabilities)
            buffered_samples = len(self._buffer.samples)
            if not len(spans):
                self._discard_samples(buffered_samples - _LONG_PAUSE_SAMPLES)
                return
            if spans[0, 0] >= _PADDING_SAMPLES + FRAME_SAMPLES:
                self._discard_samples(spans[0, 0] - _PADDING_SAMPLES)
                continue
            # With look-ahead, the last span is either followed by a long pause or ends beyond this chunk.
            last_pause = buffered_samples - spans[-1, 1] if self._is_live and not is_final else _LONG_PAUSE_SAMPLES
            pauses = np.r_[spans[1:, 0] - spans[:-1, 1], last_pause]
            if not is_final and not self._can_end_chunk(pauses):
                return
            stop = self._find_chunk_stop(spans, pauses)
            yield self._pop_overlapping_chunk() if stop is None else self._pop_chunk(stop)

    def _can_end_chunk(self, pauses: Ints) -> bool:
        buffered_samples = len(self._buffer.samples)
        if self._is_live:
            return buffered_samples >= self._max_chunk_samples or bool(pauses.max() >= self._boundary_pause_samples)
        return buffered_samples >= self._max_chunk_samples + _LONG_PAUSE_SAMPLES

    def _find_chunk_stop(self, spans: Ints, pauses: Ints) -> int | None:
        """Return the sample index in a pause at which the next chunk ends, or None if no pause is early enough."""
        padded_stops = _round_down_to_frame(spans[:, 1] + np.minimum(pauses // 2, _PADDING_SAMPLES))
        stops = np.minimum(padded_stops, len(self._buffer.samples))
        is_usable = (stops <= self._max_chunk_samples) & (pauses >= _MIN_PAUSE_SAMPLES)
        if not is_usable.any():
            return None
        is_boundary = is_usable & (pauses >= self._boundary_pause_samples)
        if is_boundary.any():
            return int(stops[is_boundary][0])
        # Prefer the longest pause, but penalise chunks under a third of the maximum length.
        scores = pauses * np.minimum(1, 3 * stops / self._max_chunk_samples)
        return int(stops[np.argmax(np.where(is_usable, scores, 0))])

    def _pop_chunk(self, stop: int) -> AudioChunk:
        chunk = replace(self._buffer, samples=self._buffer.samples[:stop].copy())
        self._discard_samples(stop + -stop % FRAME_SAMPLES)
        return chunk

    def _pop_overlapping_chunk(self) -> AudioChunk:
        overlap = _round_down_to_frame(_OVERLAP_SAMPLES)
        search_start = self._max_chunk_samples // 3
        search_samples = self._buffer.samples[search_start : self._max_chunk_samples]
        split_index = _round_down_to_frame(search_start + find_quietest_cut(search_samples))
        chunk, self._buffer = self._buffer.split_at(split_index, overlap)
        self._probabilities = self._probabilities[(split_index - overlap) // FRAME_SAMPLES :].copy()
        # The speech span continues, even if all of its confirmed frames were in `chunk`.
        self._probabilities[: 2 * overlap // FRAME_SAMPLES] = 1
        return replace(chunk, samples=chunk.samples.copy())

    def _discard_samples(self, sample_count: int) -> None:
        sample_count = int(_round_down_to_frame(sample_count))
        if sample_count > 0:
            self._buffer = AudioChunk(self._buffer.start + sample_count, self._buffer.samples[sample_count:])
            self._probabilities = self._probabilities[sample_count // FRAME_SAMPLES :]


def _round_down_to_frame[Length: (int, Ints)](sample_count: Length) -> Length:
    return sample_count // FRAME_SAMPLES * FRAME_SAMPLES
