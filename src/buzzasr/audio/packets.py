"""Demux and decode the packets of a container, continuing past damaged ones, and find its start and end."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import av
from av.container import InputContainer

from buzzasr.audio.file import ByteRange

# Formats that are a bare sequence of frames, with the sync word of a frame. FFmpeg only counts their timestamps.
_SYNC_WORDS = {
    "mp3": re.compile(rb"\xff[\xe2-\xfe]"),
    "aac": re.compile(rb"\xff[\xf0\xf1\xf8\xf9]"),
    "ac3": re.compile(rb"\x0b\x77|\x77\x0b"),
    "eac3": re.compile(rb"\x0b\x77|\x77\x0b"),
}
RAW_FORMATS = frozenset(_SYNC_WORDS)
MATROSKA = "matroska,webm"
MP4 = "mov,mp4,m4a,3gp,3g2,mj2"
_TAG = re.compile(rb"ID3[\x02-\x04]\x00|\ATAG|APETAGEX")
_TAG_BYTES = 16
# These decoders verify their checksums only on request, and otherwise output noise.
_CHECKSUM_CODECS = ("ac3", "eac3", "flac")
_MAX_CONSECUTIVE_DEMUX_ERRORS = 1000
_MAX_CODEC_DELAY_SECONDS = 0.2
# The formats whose timestamps normally start at 0, and whose demuxer skips damaged bytes without an error.
_RESYNCHRONIZING_FORMATS = ("flac", "ogg", MATROSKA)
# Of the bytes that the seconds before the first timestamp would take, this share shows that they were in the file.
_MIN_SKIPPED_SHARE = 0.7
_OGG_GRANULE_OFFSET = 6


class DecodedFrame(NamedTuple):
    frame: av.AudioFrame | None
    """None for a packet that cannot be decoded."""
    timestamp: float | None
    duration: float
    byte_position: int | None
    byte_count: int
    is_tag: bool = False
    """Whether the packet is metadata, as between joined MP3 files."""
    has_sync_word: bool = False


def decode_frames(container: InputContainer, file: ByteRange | None) -> Iterator[DecodedFrame]:
    """Yield the frames of the first audio stream, from the current position of `container`, which reads `file`."""
    stream = container.streams.audio[0]
    decoder = stream.codec_context
    if decoder is None:
        raise ValueError("its codec is not supported")
    if decoder.name in _CHECKSUM_CODECS and not decoder.is_open:
        decoder.options = {"err_detect": "crccheck+explode"}
    time_base = float(stream.time_base or 0)
    sync_word = _SYNC_WORDS.get(container.format.name)
    expected_position = None
    for packet in _demux_packets(container, stream):
        if file and container.format.name == "aac" and packet.pos is not None:
            if expected_position is not None and packet.pos > expected_position:
                is_tag = bool(_TAG.search(file.read_at(expected_position, _TAG_BYTES)))
                yield DecodedFrame(None, None, 0.0, None, packet.pos - expected_position, is_tag)
            expected_position = packet.pos + packet.size
        # A parser attaches damaged bytes to the frame that follows them, and some decoders skip those silently.
        is_intact = not sync_word or not packet.size or bool(sync_word.match(packet))
        try:
            frames = packet.decode() if is_intact else None
        except av.FFmpegError:
            frames = None
        if frames is None:
            timestamp = None if packet.pts is None else packet.pts * time_base
            duration = (packet.duration or 0) * time_base
            is_tag = bool(packet.size and _TAG.search(packet))
            yield DecodedFrame(None, timestamp, duration, None, packet.size, is_tag, has_sync_word=is_intact)
            continue
        for index, frame in enumerate(frames):
            if frame.samples and frame.sample_rate:
                timestamp = None if frame.pts is None else frame.pts * time_base
                duration = frame.samples / frame.sample_rate
                yield DecodedFrame(frame, timestamp, duration, None if index else packet.pos, packet.size)


def _demux_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet[av.AudioStream]]:
    error_count = 0
    while True:
        try:
            for packet in container.demux(stream):
                error_count = 0
                yield packet
            return
        except av.FFmpegError:
            # A demuxer resynchronises on its next call.
            error_count += 1
            if error_count > _MAX_CONSECUTIVE_DEMUX_ERRORS:
                raise


class Extent(NamedTuple):
    origin: float
    """The timestamp of second 0: the start of the earliest stream, after the codec delay."""
    first_frame_end: float
    exact_seconds: float
    """The end of the audio if the format states it exactly, else 0."""


def read_extent(container: InputContainer, file: ByteRange | None) -> tuple[Extent, Iterator[DecodedFrame]]:
    """Decode the first frame of a newly opened container. Return its extent, and all frames from the first on."""
    stream = container.streams.audio[0]
    time_base = float(stream.time_base or 0)
    frames = decode_frames(container, file)
    first = next(frames, None)
    has_damage = False
    while first and not first.frame:
        has_damage = True
        first = next(frames, None)
    if not first:
        if has_damage:
            raise ValueError("all of its packets are damaged")
        return Extent(0.0, 0.0, 0.0), frames

    origin = (container.start_time or 0) / av.time_base
    stream_start = origin if stream.start_time is None else stream.start_time * time_base
    head = [first]
    if file and container.format.name == "ogg" and stream.codec_context.name == "vorbis":
        head, correction = _read_first_vorbis_page(first, frames, file, time_base)
        first = head[0]
        origin += correction
        stream_start += correction
    first_timestamp = origin if first.timestamp is None else first.timestamp
    if file and _is_start_lost(container, file, origin, first):
        has_damage = True
        stream_start = origin = 0.0
    if has_damage:
        head.insert(0, DecodedFrame(None, None, first_timestamp - stream_start, None, 0))

    follows_video = stream_start > origin + 0.001
    is_delayed = follows_video or has_damage or first_timestamp > origin + _MAX_CODEC_DELAY_SECONDS
    if container.format.name in RAW_FORMATS or not is_delayed:
        origin = first_timestamp
    end = _get_end_timestamp(container)
    extent = Extent(origin, first_timestamp + first.duration - origin, 0.0 if end is None else end - origin)
    return extent, chain(head, frames)


def _read_first_vorbis_page(
    first: DecodedFrame, frames: Iterator[DecodedFrame], file: ByteRange, time_base: float
) -> tuple[list[DecodedFrame], float]:
    """Return the frames of the first page and the next frame, and the correction that their timestamps got.

    The FFmpeg of PyAV 19 starts this page at 0 even in a recording of a stream that began earlier.
    """
    page = [first]
    while (following := next(frames, None)) and following.frame and following.byte_position == first.byte_position:
        page.append(following)
    granule = int.from_bytes(file.read_at((first.byte_position or 0) + _OGG_GRANULE_OFFSET, 8), "little", signed=True)
    correction = granule * time_base - (page[-1].timestamp or 0) - page[-1].duration
    if correction <= _MAX_CODEC_DELAY_SECONDS or not (following and following.frame):
        correction = 0.0
    page = [frame._replace(timestamp=(frame.timestamp or 0) + correction) if correction else frame for frame in page]
    return [*page, following] if following else page, correction


def _is_start_lost(container: InputContainer, file: ByteRange, start: float, first: DecodedFrame) -> bool:
    """Whether timestamps begin at `start` because the demuxer skipped damaged bytes, as opposed to a cut stream."""
    if container.format.name not in _RESYNCHRONIZING_FORMATS or start <= _MAX_CODEC_DELAY_SECONDS:
        return False
    end = _get_end_timestamp(container) or (container.duration or 0) / av.time_base
    return end > start and (first.byte_position or 0) > _MIN_SKIPPED_SHARE * file.size * start / end


def _get_end_timestamp(container: InputContainer) -> float | None:
    """Return None unless the format states the end of the audio exactly."""
    stream = container.streams.audio[0]
    name = container.format.name
    if name == MATROSKA and len(container.streams) == 1 and container.duration:
        return container.duration / av.time_base
    if name not in ("flac", "ogg", MP4) or not stream.duration:
        return None
    time_base = float(stream.time_base or 0)
    header = stream.codec_context.extradata or b""
    if name == "ogg" and header.startswith(b"OpusHead"):
        # FFmpeg gives the last granule position, which includes the pre-skip (RFC 7845).
        return (stream.duration - int.from_bytes(header[10:12], "little")) * time_base
    # The length in a FLAC header counts from timestamp 0.
    start_time = 0 if name == "flac" else stream.start_time or 0
    return (start_time + stream.duration) * time_base
