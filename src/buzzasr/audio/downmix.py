"""Reduce channels to one, without cancellation or clipping."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio.samples import Samples

# Below this correlation, the sum of two channels has under a third of the energy of their difference.
_INVERTED_CORRELATION = -0.5
# A correlation of fewer frames is mostly chance.
MIN_CORRELATION_FRAMES = 2000
# Lossy codecs overshoot full scale by up to 3 dB on loud recordings. The limiter ignores that.
_LIMITER_THRESHOLD = 2**0.5
_LIMITER_BLOCKS_PER_SECOND = 20
# A second whose peak is this multiple of the 90th percentile is left to the limiter, and does not set the gain.
_OUTLIER_PEAK_RATIO = 30
# No scale in use is larger, so a larger sample is corrupt.
_MAX_FLOAT_SAMPLE = 2.0**31


def detect_polarities(samples: NDArray[Any]) -> list[int]:
    """Return 1 or -1 for each channel of `samples` (channels, frames): -1 if it would cancel an earlier channel."""
    polarities = [1]
    if len(samples) == 1:
        return polarities
    # An odd stride does not alias a round frequency to 0 Hz.
    stride = samples.shape[1] // MIN_CORRELATION_FRAMES | 1
    subsampled = samples[:, ::stride].astype(np.float32, order="C")
    subsampled -= subsampled.sum(axis=1, keepdims=True) / subsampled.shape[1]
    covariance = np.vecdot(subsampled[:, None], subsampled).tolist()
    for channel, row in enumerate(covariance[1:], 1):
        # Normalised by the mean energy, so that faint crosstalk does not count.
        correlations = [2 * row[other] / (row[channel] + covariance[other][other] or 1) for other in range(channel)]
        aligned = [correlation * polarity for correlation, polarity in zip(correlations, polarities, strict=True)]
        polarities.append(-1 if max(aligned, key=abs) < _INVERTED_CORRELATION else 1)
    return polarities


def mix_channels(samples: NDArray[Any], polarities: Sequence[int], gain: float) -> Samples:
    """Return the mean of the channels times `gain`, with the full scale of an integer dtype mapped to 1."""
    channels = samples.astype(np.float32)
    mixed: Samples = channels[0]
    for channel, polarity in zip(channels[1:], polarities[1:], strict=True):
        mixed = mixed + channel if polarity > 0 else mixed - channel
    if samples.dtype.kind == "u":
        mixed -= 2 ** (8 * samples.itemsize - 1) * sum(polarities)
    full_scale = 1 if samples.dtype.kind == "f" else 2 ** (8 * samples.itemsize - 1)
    mixed *= gain / (full_scale * len(samples))
    return mixed


def replace_invalid_samples(samples: NDArray[Any]) -> tuple[NDArray[Any], float]:
    """Return `samples` with zeros for NaN and infinite values, and their peak. Integer samples count as peak 1."""
    if samples.dtype.kind != "f":
        return samples, 1.0
    magnitudes = np.abs(samples)
    if (peak := float(magnitudes.max(initial=0))) <= _MAX_FLOAT_SAMPLE:
        return samples, peak
    return replace_invalid_samples(np.where(magnitudes <= np.float32(_MAX_FLOAT_SAMPLE), samples, 0))


def compute_gain(blocks: Iterable[NDArray[Any]]) -> float:
    """Return the gain, at most 1, that brings a whole recording within full scale."""
    peaks = sorted(max(1.0, replace_invalid_samples(block)[1]) for block in blocks) or [1.0]
    max_peak = _OUTLIER_PEAK_RATIO * peaks[int(0.9 * (len(peaks) - 1))]
    return 1 / max(peak for peak in peaks if peak <= max_peak)


def limit_peaks(samples: Samples, sample_rate: int) -> Samples:
    """Lower the gain smoothly around the peaks that are far above full scale."""
    magnitudes = np.abs(samples)
    if magnitudes.max(initial=0) <= _LIMITER_THRESHOLD:
        return samples
    block_starts = np.arange(0, len(samples), sample_rate // _LIMITER_BLOCKS_PER_SECOND)
    gains = np.pad(1 / np.maximum(1, np.maximum.reduceat(magnitudes, block_starts)), 1, "edge")
    boundary_gains = np.minimum(gains[:-1], gains[1:])
    envelope = np.interp(np.arange(len(samples)), [*block_starts, len(samples)], boundary_gains)
    return samples * envelope.astype(np.float32)
