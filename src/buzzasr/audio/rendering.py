"""Render a span of a source's timeline as 16 kHz mono samples.

The downmix is decided for each whole second of the timeline, and the resampler starts on a sample that both rates
share. A span therefore has the same samples wherever reading began.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from buzzasr.audio.downmix import (
    MIN_CORRELATION_FRAMES,
    detect_polarities,
    limit_peaks,
    mix_channels,
    replace_invalid_samples,
)
from buzzasr.audio.resampling import Resampler
from buzzasr.audio.samples import SAMPLE_RATE, Chunk, Samples

# At 16 kHz. The resampling filter is shorter than this at every supported rate.
_MARGIN_SAMPLES = 320


def get_start_second(start: int) -> int:
    """Return the second from which `render_span` needs chunks for a span that begins at sample `start`."""
    return max(0, start - _MARGIN_SAMPLES) // SAMPLE_RATE


def render_span(chunks: Iterable[Chunk], start: int, stop: int, gain: float) -> Iterator[Samples]:
    """Yield samples `start` to `stop` in blocks of about a second, with zeros where no chunk covers the timeline."""
    mono_chunks = _downmix_chunks(_align_to_seconds(chunks), start - _MARGIN_SAMPLES, stop + _MARGIN_SAMPLES, gain)
    position = start
    for chunk in _resample_chunks(mono_chunks):
        while (silence_length := min(chunk.start, stop, position + SAMPLE_RATE) - position) > 0:
            yield np.zeros(silence_length, np.float32)
            position += silence_length
        if len(block := chunk.crop(position, stop).samples):
            # Only the overshoot of a codec or of the resampler can still exceed full scale.
            yield block.clip(-1, 1, out=block)
            position += len(block)


def _is_continuation(previous: Chunk, chunk: Chunk) -> bool:
    return (
        previous.stop == chunk.start
        and previous.sample_rate == chunk.sample_rate
        and previous.samples.shape[:-1] == chunk.samples.shape[:-1]
        and previous.samples.dtype == chunk.samples.dtype
    )


def _align_to_seconds(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Regroup chunks, so that they end only at whole seconds and at discontinuities."""
    pending: Chunk | None = None
    for chunk in chunks:
        if pending and _is_continuation(pending, chunk):
            chunk = pending._replace(samples=np.concatenate([pending.samples, chunk.samples], axis=1))
        elif pending:
            yield pending
        start = chunk.start
        while (boundary := (start // chunk.sample_rate + 1) * chunk.sample_rate) <= chunk.stop:
            yield chunk.crop(start, boundary)
            start = boundary
        pending = chunk.crop(start, chunk.stop) if start < chunk.stop else None
    if pending:
        yield pending


def _downmix_chunks(chunks: Iterable[Chunk], start: int, stop: int, gain: float) -> Iterator[Chunk]:
    """Yield the mono chunks between `start` and `stop`, which are indices at 16 kHz."""
    polarities: list[int] = []
    for chunk in chunks:
        source_start = start * chunk.sample_rate // SAMPLE_RATE
        source_stop = stop * chunk.sample_rate // SAMPLE_RATE
        if chunk.stop <= source_start:
            continue
        samples, peak = replace_invalid_samples(chunk.samples)
        if len(polarities) != len(samples) or samples.shape[1] >= MIN_CORRELATION_FRAMES:
            polarities = detect_polarities(samples)
        mixed = mix_channels(samples, polarities, gain)
        if peak * gain > 1:
            mixed = limit_peaks(mixed, chunk.sample_rate)
        yield Chunk(chunk.start, chunk.sample_rate, mixed).crop(source_start, source_stop)
        if chunk.stop >= source_stop:
            return


def _resample_chunks(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    resampler: Resampler | None = None
    previous: Chunk | None = None
    position = 0
    for chunk in chunks:
        samples = chunk.samples
        if not (resampler and previous and _is_continuation(previous, chunk)):
            if resampler:
                yield Chunk(position, SAMPLE_RATE, resampler.flush())
            resampler = Resampler(chunk.sample_rate)
            padding = chunk.start % resampler.period
            position = (chunk.start - padding) * SAMPLE_RATE // chunk.sample_rate
            if padding:
                samples = np.concatenate([np.zeros(padding, np.float32), samples])
        output = Chunk(position, SAMPLE_RATE, resampler.resample(samples))
        yield output
        position = output.stop
        previous = chunk
    if resampler:
        yield Chunk(position, SAMPLE_RATE, resampler.flush())
