"""Encode 16 kHz mono samples."""

import io
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from buzzasr.audio.samples import SAMPLE_RATE, Samples

# A clip with a lower peak needs more than 16 bits.
_MIN_16_BIT_PEAK = 0.05


def encode_audio(samples: NDArray[Any], sample_format: str, codec: str, bit_rate: int = 0) -> bytes:
    """Return the content of a file. `codec` also names its container, and `sample_format` is FFmpeg's."""
    frame = av.AudioFrame.from_ndarray(samples[None], sample_format, "mono")
    frame.sample_rate = SAMPLE_RATE
    # Encode in memory: PyAV prints a traceback for a write error that occurs in its I/O callback.
    encoded = io.BytesIO()
    with av.open(encoded, "w", codec) as container:
        stream = container.add_stream(codec, SAMPLE_RATE, layout="mono", format=sample_format, bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode()])
    return encoded.getvalue()


def write_flac(path: Path, samples: Samples) -> None:
    sample_format, dtype = ("s16", np.int16) if np.abs(samples).max() > _MIN_16_BIT_PEAK else ("s32", np.int32)
    scaled: NDArray[Any] = np.rint(samples.astype(np.float64) * np.iinfo(dtype).max).astype(dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_audio(scaled, sample_format, "flac"))
