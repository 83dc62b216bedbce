"""Find pauses by their energy."""

import numpy as np

from buzzasr.audio.samples import SAMPLE_RATE, Samples

QUIET_SAMPLES = SAMPLE_RATE // 5


def find_quietest_cut(samples: Samples) -> int:
    """Return the index in the middle half of `samples` at which a cut is least likely to split a word."""
    start = len(samples) // 4
    return start + find_quietest_point(samples[start : start + len(samples) // 2])


def find_quietest_point(samples: Samples) -> int:
    """Return the centre of the lowest-energy window of `QUIET_SAMPLES`. Of tied windows, the middle one is chosen."""
    hop_length = SAMPLE_RATE // 100
    energy = np.square(samples[: len(samples) // hop_length * hop_length]).reshape(-1, hop_length).sum(axis=1)
    window_energy = np.convolve(energy, np.ones(QUIET_SAMPLES // hop_length), "valid")
    minimum_indices = np.flatnonzero(window_energy == window_energy.min())
    return int(minimum_indices[len(minimum_indices) // 2]) * hop_length + QUIET_SAMPLES // 2
