"""Recognise audio that a model was trained on, under another name, cut at other times, or in another encoding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.corpus.types import Utterance
from buzzasr.storage.model_info import FINGERPRINTS_FILE

TRAINING_AUDIO = "training audio"

_SCALAR_FIELDS = ("file_id", "channel", "offset", "duration")
_FRAME_SAMPLES = 256
_TIME_BINS = 32
# FFT bins from 310 to 3,400 Hz, the band that every codec keeps.
_BAND_EDGES = [5, 11, 20, 33, 55]
_SIGNATURE_SIZE = _TIME_BINS * (len(_BAND_EDGES) - 1)
# Energy further below the peak than this is mostly the codec's own noise.
_ENERGY_FLOOR = 1e-4
# The standard deviation of log energy below which a sound is stationary, and gets no signature.
_MIN_DEVIATION = 0.2
# Copies in MP3 or mu-law score over 0.998, and the same voice saying other sentences under 0.96.
_MIN_CORRELATION = 0.99
# An encoder may add this many frames of 16 ms before the start, and after the end.
_MAX_LEADING_FRAMES = 4
_MAX_TRAILING_FRAMES = 8
# Neighbouring utterances of one recording may share their margins.
_MAX_OVERLAP_SHARE = 0.25


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the audio of one utterance. Neither its sound nor its words can be recovered from it."""

    file_id: int
    """The first 60 bits of the SHA-256 of its file."""
    channel: int
    """0 for the downmix."""
    offset: float
    duration: float
    signature: NDArray[np.int8]


def compute_fingerprint(utterance: Utterance, samples: Samples, file_digest: str) -> Fingerprint:
    """Return the fingerprint of `samples`, the audio of `utterance`. `file_digest` is its file's SHA-256 in hex."""
    return Fingerprint(
        file_id=int(file_digest[:15], 16),
        channel=utterance.channel or 0,
        offset=utterance.offset or 0.0,
        duration=len(samples) / SAMPLE_RATE,
        signature=_compute_signature(_compute_log_energy(samples)),
    )


def load_fingerprints(model_directory: Path) -> FingerprintIndex:
    """Return the fingerprints of a model's training audio. Models of formats 1 and 2 have none."""
    path = model_directory / FINGERPRINTS_FILE
    return FingerprintIndex.load(path) if path.is_file() else FingerprintIndex()


def _compute_log_energy(samples: Samples) -> NDArray[np.float32]:
    """Return frames x 4 bands."""
    frame_count = len(samples) // _FRAME_SAMPLES
    frames = samples[: frame_count * _FRAME_SAMPLES].reshape(frame_count, _FRAME_SAMPLES)
    spectrum = np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES).astype(np.float32))[:, : _BAND_EDGES[-1]]
    band_energy = np.add.reduceat(np.abs(spectrum) ** 2, _BAND_EDGES[:-1], axis=1)
    log_energy: NDArray[np.float32] = np.log(band_energy + _ENERGY_FLOOR * band_energy.max(initial=0) + 1e-20)
    return log_energy


def _compute_signature(log_energy: NDArray[np.float32]) -> NDArray[np.int8]:
    """Return 32 time bins x 4 bands without each band's mean, so that gain and filters cancel, or else zeros."""
    if len(log_energy) < _TIME_BINS:
        return np.zeros(_SIGNATURE_SIZE, np.int8)
    # Overlapping triangular bins change little when the audio shifts by a frame.
    positions = np.linspace(0, _TIME_BINS - 1, len(log_energy), dtype=np.float32)
    bin_weights = np.maximum(0, 1 - np.abs(positions - np.arange(_TIME_BINS, dtype=np.float32)[:, None]))
    binned = bin_weights @ log_energy / bin_weights.sum(axis=1, keepdims=True)
    pattern = (binned - binned.mean(axis=0)).ravel()
    if pattern.std() < _MIN_DEVIATION:
        return np.zeros(_SIGNATURE_SIZE, np.int8)
    signature: NDArray[np.int8] = np.rint(127 * pattern / np.abs(pattern).max()).astype(np.int8)
    return signature


class FingerprintIndex:
    """A searchable set of fingerprints, stored as a safetensors file."""

    def __init__(self, fingerprints: Sequence[Fingerprint] = ()) -> None:
        self.fingerprints = sorted(fingerprints, key=lambda fingerprint: fingerprint.duration)

    @classmethod
    def load(cls, path: Path) -> FingerprintIndex:
        arrays = load_file(path)
        columns = (arrays[name].tolist() for name in _SCALAR_FIELDS)
        return cls(list(map(Fingerprint, *columns, arrays["signature"], strict=True)))

    def save(self, path: Path) -> None:
        arrays = {
            name: np.array([getattr(fingerprint, name) for fingerprint in self.fingerprints])
            for name in (*_SCALAR_FIELDS, "signature")
        }
        path.write_bytes(save(arrays))

    def contains(self, utterance: Utterance, samples: Samples, file_digest: str) -> bool:
        """Return whether the clip overlaps a stored span of the same file, or matches a stored signature."""
        if self._overlaps_span(compute_fingerprint(utterance, samples, file_digest)):
            return True
        log_energy = _compute_log_energy(samples)
        trims = product(range(_MAX_LEADING_FRAMES + 1), range(_MAX_TRAILING_FRAMES + 1))
        return any(self._matches_signature(log_energy[start : len(log_energy) - end]) for start, end in trims)

    def _overlaps_span(self, query: Fingerprint) -> bool:
        overlap_seconds = 0.0
        for stored in self._by_file.get(query.file_id, ()):
            if stored.channel == query.channel or not (stored.channel and query.channel):
                end = min(stored.offset + stored.duration, query.offset + query.duration)
                overlap_seconds += max(0.0, end - max(stored.offset, query.offset))
        return overlap_seconds > _MAX_OVERLAP_SHARE * query.duration

    def _matches_signature(self, log_energy: NDArray[np.float32]) -> bool:
        bounds = (len(log_energy) + np.array([-0.5, 1.5])) * _FRAME_SAMPLES / SAMPLE_RATE
        start, stop = np.searchsorted(self._durations, bounds)
        if start == stop:
            return False
        correlations = self._unit_signatures[start:stop] @ _normalize_rows(_compute_signature(log_energy))[0]
        return bool((correlations > _MIN_CORRELATION).any())

    @cached_property
    def _by_file(self) -> dict[int, list[Fingerprint]]:
        by_file = defaultdict(list)
        for fingerprint in self.fingerprints:
            by_file[fingerprint.file_id].append(fingerprint)
        return by_file

    @cached_property
    def _durations(self) -> NDArray[np.float64]:
        return np.array([fingerprint.duration for fingerprint in self.fingerprints])

    @cached_property
    def _unit_signatures(self) -> NDArray[np.float32]:
        return _normalize_rows(np.array([fingerprint.signature for fingerprint in self.fingerprints]))


def _normalize_rows(signatures: NDArray[np.int8]) -> NDArray[np.float32]:
    rows = signatures.reshape(-1, _SIGNATURE_SIZE).astype(np.float32)
    unit_rows: NDArray[np.float32] = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1)
    return unit_rows
