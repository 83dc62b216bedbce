"""Read any format that FFmpeg can demux, so that seeking gives the same timeline as reading from the start."""

import io
import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise
from typing import IO, Any, NamedTuple, cast

import av
from av.codec.context import Flags2
from av.container import Flags, InputContainer

from buzzasr.audio.file import ByteRange, ScanCache, find_pattern
from buzzasr.audio.packets import MATROSKA, RAW_FORMATS, DecodedFrame, decode_frames, read_extent
from buzzasr.audio.samples import Chunk, Gap
from buzzasr.audio.timeline import MAX_GAP_SECONDS, Cursor, Timeline, TimelineOptions

# With an open file and this, neither a name nor a playlist can make FFmpeg fetch anything.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
# PyAV 18 raises on tags that are not UTF-8. PyAV 19 does not, and has no such parameter.
_TAG_ARGUMENTS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# A lossy decoder needs some audio before the seek target to converge.
_PREROLL_SECONDS = 0.5
# After a seek, FFmpeg's timestamps for the first page of Ogg FLAC can be off by a frame.
_OGG_FLAC_PREROLL_SECONDS = 3.0
_SEEK_BACKOFF_SECONDS = (0, 2, 20)
# The clock of these formats can restart or jump.
_BROADCAST_FORMATS = ("mpegts", "mpeg")
_MAX_BROADCAST_GAP_SECONDS = 60
# Up to here, decoding from the start costs less than building a seek index.
_MIN_INDEXED_SECONDS = 5
_MIN_TRUNCATION_SECONDS = 0.5
# Not FLAC or MP4: a tool that cuts them without encoding can leave the length of the original in the header.
_PADDED_FORMATS = ("ogg", MATROSKA)
# The FLAC marker with its STREAMINFO header, and the EBML header with its first element.
_SIGNATURES = {
    "flac": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    MATROSKA: re.compile(rb"(?s)\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01"),
}
# RFC 3533: the capture pattern, version 0, the beginning-of-stream flag and granule position 0.
_OGG_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
_OGG_PAGE_HEADER_BYTES = 27


class NoAudioTrackError(Exception):
    pass


def open_container(file: Any, options: dict[str, str], format: str | None = None) -> InputContainer:
    """Open an object that has `read`. `options` are those of FFmpeg's demuxer, and `format` is its name."""
    container: InputContainer = av.open(file, "r", format, container_options=_NO_PROTOCOLS | options, **_TAG_ARGUMENTS)
    return container


class ContainerSource:
    def __init__(self, file: ByteRange | IO[bytes], cache: ScanCache, options: dict[str, str] | None = None) -> None:
        """`file` is a `ByteRange` unless it is not seekable. `options` are those of FFmpeg's demuxer."""
        self._file = file
        self._range = file if isinstance(file, ByteRange) else None
        self._cache = cache
        self._demuxer_options = options or {}
        self._container = self._open_container()
        try:
            if not self._container.streams.audio:
                raise NoAudioTrackError
            extent, frames = read_extent(self._container, self._range)
        except BaseException:
            self.close()
            raise
        self._unread_frames: Iterator[DecodedFrame] | None = frames
        self._origin = extent.origin
        self._format = self._container.format.name
        self._options = TimelineOptions(
            has_timestamps=self._format not in RAW_FORMATS,
            can_restart=self._format != "ogg" or not self._range,
            max_jump_seconds=_MAX_BROADCAST_GAP_SECONDS if self._format in _BROADCAST_FORMATS else math.inf,
            is_rounded=float(self._container.streams.audio[0].time_base or 0) == 0.001,
            frame_boundary=extent.first_frame_end,
        )
        self.exact_seconds = extent.exact_seconds
        self.stated_seconds = extent.exact_seconds or (self._container.duration or 0) / av.time_base
        codec = self._container.streams.audio[0].codec_context.name
        self.is_float_pcm = codec.startswith(("pcm_f", "wavpack"))
        is_ogg_flac = self._format == "ogg" and codec == "flac"
        self._preroll_seconds = _OGG_FLAC_PREROLL_SECONDS if is_ogg_flac else _PREROLL_SECONDS
        # FFmpeg seeks in a compressed WAV file by its nominal bit rate.
        is_compressed_wav = self._format == "wav" and not codec.startswith("pcm_")
        self._needs_index = is_compressed_wav or self._format in (*RAW_FORMATS, *_BROADCAST_FORMATS)

    def close(self) -> None:
        self._container.close()

    def read_chunks(self, start_second: int) -> Iterator[Chunk | Gap]:
        target = start_second - self._preroll_seconds
        timeline = None
        if self._range and target > self._options.frame_boundary:
            if not self._needs_index:
                timeline = None if self._is_concatenated(self._range) else self._seek_by_timestamp(target)
            elif target > _MIN_INDEXED_SECONDS:
                yield from self._read_by_index(target)
                return
        timeline = timeline or self._rewind()
        yield from timeline.read_chunks()
        if (missing_seconds := self.exact_seconds - timeline.cursor.seconds) > _MIN_TRUNCATION_SECONDS:
            yield Gap(timeline.cursor.seconds, self.exact_seconds)
            if self._format in _PADDED_FORMATS and missing_seconds < MAX_GAP_SECONDS:
                yield from timeline.mark_end(self.exact_seconds)

    def _open_container(self) -> InputContainer:
        if self._range:
            self._range.seek(0)
        container = open_container(self._file, self._demuxer_options)
        if container.format.name == "aac" and self._range:
            # The ADTS demuxer skips damaged bytes. Only without the parser do the packets' positions show that.
            container.flags |= cast(int, Flags.no_parse.value)
            container.seek(0, unsupported_byte_offset=True)
        return container

    def _rewind(self) -> Timeline:
        if self._unread_frames is None:
            self._container.close()
            self._container = self._open_container()
            _, self._unread_frames = read_extent(self._container, self._range)
        timeline = Timeline(self._unread_frames, Cursor(self._origin), self._options)
        self._unread_frames = None
        return timeline

    def _seek_by_timestamp(self, target: float) -> Timeline | None:
        """Return None if the demuxer cannot seek to `target` or earlier."""
        self._unread_frames = None
        for backoff in _SEEK_BACKOFF_SECONDS:
            if backoff >= target:
                break
            with suppress(av.FFmpegError):
                self._container.seek(int((self._origin + target - backoff) * av.time_base))
                timeline = Timeline(decode_frames(self._container, self._range), Cursor(self._origin), self._options)
                if timeline.synchronize() and timeline.cursor.seconds <= target + _PREROLL_SECONDS / 4:
                    return timeline
        return None

    def _is_concatenated(self, file: ByteRange) -> bool:
        """Whether the file is several joined end to end, so that a timestamp does not identify one position."""
        signature = _SIGNATURES.get(self._format)
        return bool(signature and self._cache.get_result("signatures", lambda: find_pattern(file, signature))[1:])

    def _read_by_index(self, target: float) -> Iterator[Chunk | Gap]:
        index = self._cache.get_result("seek index", lambda: self._rewind().build_index())
        count = bisect_right(index.checkpoints, target, key=lambda checkpoint: checkpoint.seconds)
        if count < 2:
            yield from self._rewind().read_chunks()
            return
        cursor = replace(index.checkpoints[count - 1])
        self._unread_frames = None
        self._container.seek(cursor.byte_position, unsupported_byte_offset=True)
        # FFmpeg would take the new position for the start, and remove the encoder's delay and padding from there.
        self._container.streams.audio[0].codec_context.flags2 |= Flags2.skip_manual
        for item in Timeline(decode_frames(self._container, self._range), cursor, self._options, index).read_chunks():
            yield item.crop(0, round(index.end * item.sample_rate)) if isinstance(item, Chunk) else item


class OggLink(NamedTuple):
    byte_start: int
    byte_stop: int
    start: float
    end: float


def find_ogg_links(file: IO[bytes]) -> list[OggLink]:
    """Return the links of a chained Ogg file, or an empty list if it has only one."""
    byte_starts = []
    previous_page_stop = None
    for position in find_pattern(ByteRange(file), _OGG_FIRST_PAGE):
        # Multiplexed streams have adjacent first pages, and belong to one link.
        if position != previous_page_stop:
            byte_starts.append(position)
        file.seek(position + _OGG_PAGE_HEADER_BYTES - 1)
        segment_sizes = file.read(int.from_bytes(file.read(1)))
        previous_page_stop = file.tell() + sum(segment_sizes)
    if len(byte_starts) < 2:
        return []
    links: list[OggLink] = []
    for byte_start, byte_stop in pairwise([*byte_starts, file.seek(0, io.SEEK_END)]):
        start = links[-1].end if links else 0.0
        with closing(ContainerSource(ByteRange(file, byte_start, byte_stop), ScanCache())) as source:
            links.append(OggLink(byte_start, byte_stop, start, start + source.exact_seconds))
    return links


class ChainedOggSource:
    """Reads a chained Ogg file link by link: FFmpeg cannot seek in one, nor follow a change of format."""

    is_float_pcm = False

    def __init__(self, file: IO[bytes], links: list[OggLink]) -> None:
        self._file = file
        self._links = links
        self.stated_seconds = links[-1].end

    def read_chunks(self, start_second: int) -> Iterator[Chunk | Gap]:
        for link in self._links:
            if link.end <= start_second:
                continue
            byte_range = ByteRange(self._file, link.byte_start, link.byte_stop)
            with closing(ContainerSource(byte_range, ScanCache())) as source:
                for item in source.read_chunks(int(max(0, start_second - link.start))):
                    if isinstance(item, Gap):
                        yield Gap(link.start + item.start, link.start + item.end)
                    else:
                        yield item._replace(start=item.start + round(link.start * item.sample_rate))
