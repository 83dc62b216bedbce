"""Store decoded audio in a temporary file, so that each clip is decoded once and memory use is constant."""

import os
import threading
from dataclasses import dataclass
from typing import IO

import numpy as np

from buzzasr.audio import SAMPLE_RATE, Samples

_FULL_SCALE = 32767


@dataclass(frozen=True)
class StoredAudio:
    """A handle to one clip in an `AudioStore`."""

    position: int
    """The byte offset in the file."""
    length: int
    """In samples."""
    gain: float

    @property
    def seconds(self) -> float:
        return self.length / SAMPLE_RATE


class AudioStore:
    """Stores clips in `file` as int16, each peak-normalised so that quiet clips keep their precision."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # Prefetch threads share the file position.
        self._lock = threading.Lock()

    def add(self, samples: Samples) -> StoredAudio:
        """Append `samples`, and return the handle that `read` takes."""
        gain = (float(np.abs(samples).max()) or 1.0) / _FULL_SCALE
        with self._lock:
            position = self._file.seek(0, os.SEEK_END)
            self._file.write(np.rint(samples / gain).astype(np.int16).tobytes())
        return StoredAudio(position, len(samples), gain)

    def read(self, audio: StoredAudio) -> Samples:
        """Return the float32 samples of `audio`, at their original level."""
        with self._lock:
            self._file.seek(audio.position)
            data = self._file.read(2 * audio.length)
        samples: Samples = np.frombuffer(data, np.int16) * np.float32(audio.gain)
        return samples
