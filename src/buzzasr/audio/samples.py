"""The constants and record types of decoded audio."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
WINDOW_SECONDS = 30
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE

Samples = NDArray[np.float32]


class Chunk(NamedTuple):
    """Consecutive samples at their original rate."""

    start: int
    """The index of the first sample on the timeline, counted at `sample_rate`."""
    sample_rate: int
    samples: NDArray[Any]
    """Of shape (channels, frames) and a PCM dtype, or of shape (frames,) and float32 after the downmix."""

    @property
    def stop(self) -> int:
        return self.start + int(self.samples.shape[-1])

    def crop(self, start: int, stop: int) -> Chunk:
        """Return the part between two indices of the timeline, which may be empty."""
        start = max(start, self.start)
        return Chunk(start, self.sample_rate, self.samples[..., start - self.start : max(0, stop - self.start)])


class Gap(NamedTuple):
    """A span of the timeline, in seconds, whose audio is missing or cannot be decoded."""

    start: float
    end: float


class Source(Protocol):
    stated_seconds: float
    is_float_pcm: bool
    """Whether samples may exceed full scale by any amount."""

    def read_chunks(self, start_second: int) -> Iterator[Chunk | Gap]:
        """Yield the timeline in order, from `start_second` or earlier."""
        ...
