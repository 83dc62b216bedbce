"""Read PCM WAV files directly, which is several times as fast as opening them with FFmpeg."""

import io
import re
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio.arrays import MAX_CHANNELS
from buzzasr.audio.resampling import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from buzzasr.audio.samples import Chunk

_PCM = 1
_IEEE_FLOAT = 3
_EXTENSIBLE = 0xFFFE
# By format tag and bytes per sample. 24-bit samples are widened to 32 bits.
_DTYPES = {
    (_PCM, 1): "u1",
    (_PCM, 2): "<i2",
    (_PCM, 3): "<i4",
    (_PCM, 4): "<i4",
    (_IEEE_FLOAT, 4): "<f4",
    (_IEEE_FLOAT, 8): "<f8",
}
# The last 12 bytes of the standard subformat GUIDs of WAVE_FORMAT_EXTENSIBLE.
_GUID_SUFFIX = bytes.fromhex("00001000800000aa00389b71")
_CHUNK_ID = re.compile(rb"[A-Za-z0-9_][A-Za-z0-9_ ]{3}")
_METADATA = re.compile(rb"\0?(LIST|id3 |ID3[ \x02-\x04]|APETAGEX)")
_MAX_HEADER_CHUNKS = 1000
# Fewer bytes after the data chunk are padding or an ID3v1 tag.
_MIN_UNDECLARED_BYTES = 1024


class WavHeader(NamedTuple):
    dtype: str | None
    """None if FFmpeg must decode the file."""
    channel_count: int
    sample_rate: int
    frame_bytes: int
    data_start: int
    data_stop: int
    is_understated: bool
    """Whether audio continues after the declared end of the data chunk, as when a recorder loses power."""


def read_wav_header(file: IO[bytes]) -> WavHeader | None:
    """Return None unless `file`, which must be seekable and at position 0, is a RIFF WAVE file."""
    signature = file.read(12)
    if signature[:4] != b"RIFF" or signature[8:] != b"WAVE":
        return None
    format_chunk = b""
    for _ in range(_MAX_HEADER_CHUNKS):
        if len(chunk_header := file.read(8)) < 8:
            break
        chunk_id, size = struct.unpack("<4sI", chunk_header)
        start = file.tell()
        if chunk_id == b"data" and len(format_chunk) >= 16:
            return _parse_header(file, format_chunk, start, start + size)
        if chunk_id == b"fmt ":
            format_chunk = file.read(min(size, 40))
        file.seek(start + size + size % 2)
    return None


def _parse_header(file: IO[bytes], format_chunk: bytes, data_start: int, declared_stop: int) -> WavHeader:
    format_tag, channel_count, sample_rate, _, frame_bytes, bit_depth = struct.unpack_from("<HHIIHH", format_chunk)
    if format_tag == _EXTENSIBLE and format_chunk[28:] == _GUID_SUFFIX:
        format_tag = int.from_bytes(format_chunk[24:28], "little")
    is_regular = (
        0 < channel_count <= MAX_CHANNELS
        and MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE
        and 8 * frame_bytes == channel_count * bit_depth
    )
    dtype = _DTYPES.get((format_tag, frame_bytes // channel_count)) if is_regular else None
    file_size = file.seek(0, io.SEEK_END)
    is_understated = _has_undeclared_audio(file, declared_stop, file_size)
    data_stop = file_size if is_understated else min(declared_stop, file_size)
    return WavHeader(dtype, channel_count, sample_rate, frame_bytes, data_start, data_stop, is_understated)


def _has_undeclared_audio(file: IO[bytes], declared_stop: int, file_size: int) -> bool:
    if file_size - declared_stop < _MIN_UNDECLARED_BYTES:
        return False
    file.seek(declared_stop)
    trailer = file.read(16)
    if re.match(rb"(?s)\0?RIFF....WAVE", trailer):
        raise ValueError("it is several WAV files joined end to end")
    if _METADATA.match(trailer):
        return False
    # Writers disagree on whether a data chunk of odd size has its pad byte.
    for padding in range(1 + declared_stop % 2):
        chunk_id, size = struct.unpack_from("<4sI", trailer, padding)
        if _CHUNK_ID.match(chunk_id) and declared_stop + padding + 8 + size <= file_size:
            return False
    return True


class WavSource:
    def __init__(self, file: IO[bytes], header: WavHeader) -> None:
        self._file = file
        self._header = header
        self._dtype = np.dtype(header.dtype)
        self._frame_count = (header.data_stop - header.data_start) // header.frame_bytes
        self.stated_seconds = self._frame_count / header.sample_rate
        self.is_float_pcm = self._dtype.kind == "f"

    def read_chunks(self, start_second: int) -> Iterator[Chunk]:
        header = self._header
        for start in range(start_second * header.sample_rate, self._frame_count, header.sample_rate):
            self._file.seek(header.data_start + start * header.frame_bytes)
            data = self._file.read(min(header.sample_rate, self._frame_count - start) * header.frame_bytes)
            yield Chunk(start, header.sample_rate, self._parse_samples(data).reshape(-1, header.channel_count).T)

    def _parse_samples(self, data: bytes) -> NDArray[Any]:
        if self._header.frame_bytes != 3 * self._header.channel_count:
            return np.frombuffer(data, self._dtype)
        # Read each 24-bit sample with the byte before it, and clear that byte.
        return np.ndarray(len(data) // 3, self._dtype, b"\0" + data, strides=(3,)) & ~0xFF
