"""Convert in-memory samples with the downmix and the resampler that files get."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buzzasr.audio.downmix import compute_gain, detect_polarities, mix_channels, replace_invalid_samples
from buzzasr.audio.rendering import render_span
from buzzasr.audio.resampling import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Resampler, concatenate_blocks
from buzzasr.audio.samples import SAMPLE_RATE, Chunk, Samples
from buzzasr.errors import BuzzError

MAX_CHANNELS = 64


def convert_samples(samples: ArrayLike, sample_rate: int = SAMPLE_RATE) -> Samples:
    """Return a whole recording as 16 kHz mono float32.

    `samples` has shape (frames,), (frames, channels) or, if frames exceeds `MAX_CHANNELS`, (channels, frames).
    """
    sample_rate = _validate_sample_rate(sample_rate)
    channels = _validate_samples(samples)
    gain = compute_gain(channels[:, start : start + sample_rate] for start in range(0, channels.shape[1], sample_rate))
    return concatenate_blocks(list(render_span([Chunk(0, sample_rate, channels)], 0, sys.maxsize, gain)))


class SampleConverter:
    """`convert_samples` for a stream, without look-ahead: polarity and gain follow the samples received so far."""

    def __init__(self, sample_rate: int = SAMPLE_RATE) -> None:
        self._sample_rate = _validate_sample_rate(sample_rate)
        self._resampler = Resampler(self._sample_rate)
        self._last_second: NDArray[Any] = np.zeros((1, 0), np.float32)
        self._peak = 1.0

    def convert(self, samples: ArrayLike) -> Samples:
        channels, peak = replace_invalid_samples(_validate_samples(samples))
        if not channels.size:
            return np.zeros(0, np.float32)
        self._peak = max(self._peak, peak)
        history = [self._last_second] if len(self._last_second) == len(channels) > 1 else []
        recent = np.concatenate([*history, channels], axis=1)
        self._last_second = recent[:, -self._sample_rate :]
        mixed = mix_channels(channels, detect_polarities(recent), 1 / self._peak)
        return self._resampler.resample(mixed).clip(-1, 1)

    def flush(self) -> Samples:
        """Return the samples that the resampler still holds. Call it once, at the end of the stream."""
        return self._resampler.flush().clip(-1, 1)


def _validate_sample_rate(sample_rate: int) -> int:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE or sample_rate % 1:
        raise BuzzError(f"sample_rate is {sample_rate}. Give an integer from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}.")
    return int(sample_rate)


def _validate_samples(samples: ArrayLike) -> NDArray[Any]:
    """Return a view of shape (channels, frames)."""
    array = np.asarray(samples)
    if array.dtype.kind != "f" and array.dtype.name not in ("int16", "int32", "uint8"):
        raise BuzzError(f"The samples have dtype {array.dtype}. Give a float, int16, int32 or uint8 array.")
    if array.ndim == 1:
        return array[None]
    if array.ndim == 2:
        for candidate in (array.T, array):
            if 0 < len(candidate) <= MAX_CHANNELS:
                return candidate
    remedy = f"Give (frames,) or (frames, channels), with at most {MAX_CHANNELS} channels."
    raise BuzzError(f"The samples have shape {array.shape}. {remedy}")
