"""Find the channels of a recording that each have their own speaker, and mute the crosstalk between them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio.downmix import replace_invalid_samples
from buzzasr.audio.samples import SAMPLE_RATE, Chunk, Samples
from buzzasr.audio.track import Track

_WINDOWS_PER_SECOND = 10
# Sound travels 7 m in this time.
_MAX_DELAY_SECONDS = 0.02
# Ratios of energy. A window is active within 30 dB of the loud ones, and a channel dominates it by 6 dB.
_ACTIVE_RATIO = 1e-3
_DOMINANT_RATIO = 4.0
_MIN_OWN_WINDOWS = 3
_MIN_CROSSTALK_CORRELATION = 0.4
_SMOOTHING_WINDOWS = 9
# A stereo mix has more sound than this that is equally loud in two channels.
_MAX_CENTRED_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class SpeakerChannel:
    number: int
    """Counted from 1."""
    is_crosstalk: NDArray[np.bool_]
    """For each window of the recording, whether the channel has only a quieter copy of another."""

    def read_blocks(self, track: Track, offset: float = 0.0, seconds: float | None = None) -> Iterator[Samples]:
        """Yield the blocks of `Track.read_blocks` for this channel, with its crosstalk faded out."""
        gains = np.where(self.is_crosstalk, 0.0, 1.0)
        centres = (np.arange(len(gains)) + 0.5) * SAMPLE_RATE / _WINDOWS_PER_SECOND
        start = round(offset * SAMPLE_RATE)
        for block in track.read_blocks(offset, seconds, self.number):
            yield block * np.interp(start + np.arange(len(block)), centres, gains).astype(np.float32)
            start += len(block)


def find_speaker_channels(track: Track, max_seconds: float) -> list[SpeakerChannel]:
    """Return the channels with their own sound, or none if the first `max_seconds` are mono or a stereo mix."""
    measurements = {}
    for index, sample_rate, window in _split_windows(track.read_channels()):
        if len(window) < 2 or index > max_seconds * _WINDOWS_PER_SECOND:
            return []
        measurements[index] = _measure_window(window, sample_rate)
    if len(shapes := {measurement.shape for measurement in measurements.values()}) != 1:
        return []
    table = np.zeros((max(measurements) + 1, *shapes.pop()))
    table[list(measurements)] = list(measurements.values())
    # Each is (channels, windows).
    energies, correlations = table.transpose(1, 2, 0)
    second_loudest, loudest = np.sort(energies, axis=0)[-2:]
    is_loudest = np.arange(len(energies))[:, None] == energies.argmax(axis=0)
    is_audible = energies > _ACTIVE_RATIO * np.quantile(loudest, 0.95)
    is_active = is_audible.any(axis=0)
    is_dominated = loudest > _DOMINANT_RATIO * second_loudest
    weights = np.where(is_loudest, 0, loudest)
    is_correlated = _sum_neighbours(weights * correlations) > _MIN_CROSSTALK_CORRELATION * _sum_neighbours(weights)
    is_crosstalk = is_correlated & ~is_loudest
    is_centred = is_active & ~is_dominated & is_crosstalk.any(axis=0)
    own_counts = (is_audible & ~is_crosstalk & ~is_centred).sum(axis=1)
    indices = np.flatnonzero(own_counts >= _MIN_OWN_WINDOWS).tolist()
    if len(indices) < 2 or is_centred.sum() > _MAX_CENTRED_SHARE * is_active.sum():
        return []
    return [SpeakerChannel(index + 1, is_crosstalk[index]) for index in indices]


def _split_windows(chunks: Iterable[Chunk]) -> Iterator[tuple[int, int, NDArray[np.float64]]]:
    """Yield the index on the timeline, the sample rate and the samples (channels, frames) of each whole window."""
    pending: Chunk | None = None
    for chunk in chunks:
        chunk = chunk._replace(samples=replace_invalid_samples(chunk.samples)[0].astype(np.float64))
        if pending and pending.stop == chunk.start and len(pending.samples) == len(chunk.samples):
            chunk = pending._replace(samples=np.concatenate([pending.samples, chunk.samples], axis=1))
        rate = chunk.sample_rate
        index = max(0, -(-chunk.start * _WINDOWS_PER_SECOND // rate))
        while (stop := -(-(index + 1) * rate // _WINDOWS_PER_SECOND)) <= chunk.stop:
            yield index, rate, chunk.crop(index * rate // _WINDOWS_PER_SECOND, stop).samples
            index += 1
        pending = chunk.crop(min(chunk.stop, index * rate // _WINDOWS_PER_SECOND), chunk.stop)


def _measure_window(window: NDArray[np.float64], sample_rate: int) -> NDArray[np.float64]:
    """Return each channel's energy, and the peak of its normalised cross-correlation with the loudest channel."""
    centred = window - window.mean(axis=1, keepdims=True)
    energies = np.vecdot(centred, centred)
    max_lag = max(1, round(_MAX_DELAY_SECONDS * sample_rate))
    size = 1 << (window.shape[1] + max_lag).bit_length()
    spectra = np.fft.rfft(centred, size)
    products = np.fft.irfft(spectra * spectra[energies.argmax()].conj(), size)
    peaks = np.abs(np.roll(products, max_lag, axis=1)[:, : 2 * max_lag + 1]).max(axis=1)
    norms = np.sqrt(energies * energies.max())
    return np.stack([energies, np.divide(peaks, norms, out=np.zeros_like(peaks), where=norms > 0)])


def _sum_neighbours(values: NDArray[np.float64]) -> NDArray[np.float64]:
    padded = np.pad(values, ((0, 0), (_SMOOTHING_WINDOWS // 2, _SMOOTHING_WINDOWS // 2)))
    sums: NDArray[np.float64] = np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHING_WINDOWS, axis=1).sum(axis=2)
    return sums
