"""Resample mono samples to 16 kHz."""

import math
from functools import lru_cache

import av
import numpy as np

from buzzasr.audio.samples import SAMPLE_RATE, Samples

MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000

# The defaults of libswresample: the taps of its filter at the lower rate, and its cutoff relative to Nyquist.
_FILTER_SIZE = 32
_CUTOFF = 0.97
_MAX_POOLED_RATES = 8


class _Filter:
    """FFmpeg's resampler, with the number of samples that it has received and returned."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._resampler = av.AudioResampler("fltp", "mono", SAMPLE_RATE, threads=1)
        self.input_count = 0
        self.output_count = 0

    def process_samples(self, samples: Samples) -> Samples:
        frame = av.AudioFrame("fltp", "mono", len(samples))
        np.frombuffer(frame.planes[0], np.float32, len(samples))[:] = samples
        frame.sample_rate = self._sample_rate
        frames = self._resampler.resample(frame)
        output = concatenate_blocks([np.frombuffer(part.planes[0], np.float32, part.samples) for part in frames])
        self.input_count += len(samples)
        self.output_count += len(output)
        return output


@lru_cache(_MAX_POOLED_RATES)
def _get_filter_pool(sample_rate: int) -> list[_Filter]:
    """Return the idle filters for `sample_rate`.

    A filter is slow to build, and holds about 1 MB in a reference cycle until the garbage collector runs.
    """
    return []


class Resampler:
    """A streaming resampler that gives the samples of a new FFmpeg resampler, with a pooled filter.

    A flushed filter cannot be reused, so this class mirrors the signal at both ends, as FFmpeg does.
    """

    def __init__(self, sample_rate: int) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
            raise ValueError(f"sample rate {sample_rate} is outside {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz")
        self._sample_rate = sample_rate
        self.period = sample_rate // math.gcd(sample_rate, SAMPLE_RATE)
        """The interval between the input samples that coincide with an output sample."""
        self._half_length = math.ceil(_FILTER_SIZE / min(1, _CUTOFF * SAMPLE_RATE / sample_rate) / 2)
        self._filter: _Filter | None = None
        self._first_output_index = 0
        self._tail = np.zeros(0, np.float32)

    def resample(self, samples: Samples) -> Samples:
        if self._sample_rate == SAMPLE_RATE or not len(samples):
            return samples
        self._tail = np.concatenate([self._tail, samples[-self._half_length :]])[-self._half_length :]
        if self._filter is None:
            self._filter = self._acquire_filter()
            padding = self._half_length + -(self._filter.input_count + self._half_length) % self.period
            self._first_output_index = (self._filter.input_count + padding) * SAMPLE_RATE // self._sample_rate
            samples = np.concatenate([np.resize(samples[1 : padding + 1], padding)[::-1], samples])
        return self._process_samples(self._filter, samples)

    def flush(self) -> Samples:
        """Return the remaining samples, and release the filter."""
        if self._filter is None:
            return np.zeros(0, np.float32)
        next_center = self._filter.output_count * self._sample_rate // SAMPLE_RATE
        buffered_count = self._filter.input_count - next_center + self._half_length - 1
        output = self._process_samples(self._filter, np.resize(self._tail[::-1], (buffered_count + 1) // 2))
        _get_filter_pool(self._sample_rate).append(self._filter)
        self._filter = None
        return output

    def _process_samples(self, active_filter: _Filter, samples: Samples) -> Samples:
        skipped_count = max(0, self._first_output_index - active_filter.output_count)
        return active_filter.process_samples(samples)[skipped_count:]

    def _acquire_filter(self) -> _Filter:
        try:
            return _get_filter_pool(self._sample_rate).pop()
        except IndexError:
            return _Filter(self._sample_rate)


def concatenate_blocks(blocks: list[Samples]) -> Samples:
    return np.concatenate(blocks) if blocks else np.zeros(0, np.float32)
