"""Find known clips inside other audio, at any offset and after lossy encoding (Haitsma and Kalker, 2002).

Each frame has a 32-bit hash of how the energy differences between bands change over time. Frames whose hashes share
half their bits vote for an offset, and the bit error rate at that offset confirms it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio import SAMPLE_RATE, Samples

type _Hashes = NDArray[np.uint32]

_FRAME_SAMPLES = 2048
_HOP_SAMPLES = 256
_LAG_FRAMES = 4
# In the band that a telephone keeps.
_BAND_EDGES = np.rint(np.geomspace(320, 3000, 34) * _FRAME_SAMPLES / SAMPLE_RATE).astype(int)
_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_FRAMES_PER_BLOCK = 2048
# A frame with less than this fraction of the clip's peak energy is mostly noise, and gets the hash 0.
_MIN_RELATIVE_ENERGY = 1e-3
_KEY_MASK = 2**16 - 1
_MAX_CANDIDATES_PER_FRAME = 256
_VERIFIED_OFFSETS = 16
# A match needs this many consecutive frames with sound (0.6 s), or all those of a shorter clip.
_MATCH_FRAMES = 40
_MIN_MATCH_FRAMES = 12
_MAX_BIT_ERROR_RATE = 0.3


class AudioSearchIndex:
    """The hashes of `clips`, in about 5 MB for each hour."""

    def __init__(self, clips: Iterable[Samples]) -> None:
        clip_hashes = [_compute_hashes(clip) for clip in clips]
        self._hashes = np.concatenate([np.zeros(0, np.uint32), *clip_hashes])
        self._boundaries = np.cumsum([0, *map(len, clip_hashes)])
        positions = np.flatnonzero(self._hashes)
        keys = self._hashes[positions] & _KEY_MASK
        order = np.argsort(keys, kind="stable")
        self._positions = positions[order]
        self._key_starts = np.searchsorted(keys[order], np.arange(_KEY_MASK + 2))

    def overlaps(self, samples: Samples) -> bool:
        """Return whether `samples` contain a clip or a part of one."""
        hashes = _compute_hashes(samples)
        frames = np.flatnonzero(hashes)
        keys = (hashes[frames] & _KEY_MASK).astype(int)
        starts = self._key_starts[keys]
        counts = np.minimum(self._key_starts[keys + 1] - starts, _MAX_CANDIDATES_PER_FRAME)
        entries = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        positions = self._positions[entries]
        offsets = positions - np.repeat(frames, counts)
        _, first_indices, votes = np.unique(offsets, return_index=True, return_counts=True)
        best_indices = first_indices[np.argsort(-votes, kind="stable")[:_VERIFIED_OFFSETS]]
        return any(self._matches_at(hashes, offsets[index], positions[index]) for index in best_indices)

    def _matches_at(self, hashes: _Hashes, offset: int, position: int) -> bool:
        """Compare `hashes`, shifted by `offset`, with the clip that contains `position`."""
        clip_index = np.searchsorted(self._boundaries, position, "right") - 1
        clip_start, clip_stop = self._boundaries[clip_index : clip_index + 2]
        start = max(clip_start, offset)
        stop = min(clip_stop, offset + len(hashes))
        stored = self._hashes[start:stop]
        queried = hashes[start - offset : stop - offset]
        bit_errors = np.bitwise_count(stored ^ queried)[(stored != 0) & (queried != 0)]
        sound_frame_count = min(int(np.count_nonzero(row)) for row in (self._hashes[clip_start:clip_stop], hashes))
        span = max(_MIN_MATCH_FRAMES, min(_MATCH_FRAMES, 3 * sound_frame_count // 4))
        if len(bit_errors) < span:
            return False
        return bool(np.convolve(bit_errors, np.ones(span), "valid").min() < _MAX_BIT_ERROR_RATE * 32 * span)


def _compute_hashes(samples: Samples) -> _Hashes:
    if len(samples) < _FRAME_SAMPLES + _LAG_FRAMES * _HOP_SAMPLES:
        return np.zeros(0, np.uint32)
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME_SAMPLES)[::_HOP_SAMPLES]
    blocks = np.split(frames, range(_FRAMES_PER_BLOCK, len(frames), _FRAMES_PER_BLOCK))
    energies = np.concatenate([_compute_band_energies(block) for block in blocks])
    slopes = np.diff(np.log(energies + 1e-20), axis=1)
    hashes: _Hashes = np.packbits(slopes[_LAG_FRAMES:] > slopes[:-_LAG_FRAMES], axis=1).view(np.uint32)[:, 0]
    totals = energies.sum(axis=1)
    hashes[np.minimum(totals[_LAG_FRAMES:], totals[:-_LAG_FRAMES]) <= _MIN_RELATIVE_ENERGY * totals.max()] = 0
    return hashes


def _compute_band_energies(frames: Samples) -> Samples:
    spectrum = np.fft.rfft(frames * _WINDOW)[:, : _BAND_EDGES[-1]]
    energies: Samples = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, _BAND_EDGES[:-1], axis=1)
    return energies
