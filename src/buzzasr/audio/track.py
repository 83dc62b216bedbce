"""Open an audio or video file, and read spans of its first audio track."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

import av

from buzzasr.audio.container import ChainedOggSource, ContainerSource, NoAudioTrackError, find_ogg_links
from buzzasr.audio.downmix import compute_gain
from buzzasr.audio.file import ByteRange, ScanCache, get_scan_cache
from buzzasr.audio.rendering import get_start_second, render_span
from buzzasr.audio.resampling import concatenate_blocks
from buzzasr.audio.samples import SAMPLE_RATE, Chunk, Gap, Samples, Source
from buzzasr.audio.wav import WavSource, read_wav_header
from buzzasr.errors import BuzzError

_MEDIA = (
    "3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dss flac flv gsm m2ts m4a m4b m4v mka mkv mov mp2 mp3 mp4 "
    "mpeg mpg mpga mts mxf oga ogg ogv opus ra rf64 sph spx ts vob w64 wav weba webm wma wmv wv"
)
_SUFFIXES = {f".{name}" for name in _MEDIA.split()}
_MAX_LISTED_GAPS = 3


def is_media(path: str | Path) -> bool:
    """Return whether `path` has an audio or video suffix. `open_audio` accepts any suffix."""
    return os.path.splitext(path)[1].lower() in _SUFFIXES


def read_audio(path: Path, offset: float = 0.0, seconds: float | None = None, channel: int | None = None) -> Samples:
    """Decode at most `seconds` of a file, from `offset` seconds on."""
    with open_audio(path) as track:
        return track.read_samples(offset, seconds, channel)


@contextmanager
def open_audio(source: Path | IO[bytes], name: str | None = None) -> Iterator[Track]:
    """Open the first audio track of a file. `name` replaces its path in error messages."""
    name = name or str(source)
    with ExitStack() as stack:
        with _translate_errors(name):
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            cache = get_scan_cache(file) if isinstance(source, Path) else ScanCache()
            track = Track(_open_source(file, cache, stack), cache if file.seekable() else None, name)
        yield track


def _open_source(file: IO[bytes], cache: ScanCache, stack: ExitStack) -> Source:
    if not file.seekable():
        return stack.enter_context(closing(ContainerSource(file, cache)))
    file.seek(0)
    is_ogg = file.read(4) == b"OggS"
    if is_ogg and (links := cache.get_result("links", lambda: find_ogg_links(file))):
        return ChainedOggSource(file, links)
    file.seek(0)
    header = read_wav_header(file)
    if header and header.dtype:
        return WavSource(file, header)
    options = {"ignore_length": "1"} if header and header.is_understated else None
    return stack.enter_context(closing(ContainerSource(ByteRange(file), cache, options)))


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except NoAudioTrackError:
        raise BuzzError(f"{name} has no audio track. Give a file with sound.") from None
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BuzzError(f"{name} cannot be decoded as audio ({cause}). Convert or replace it.") from error
    except OSError as error:
        raise BuzzError(f"{name} cannot be read ({error.strerror}). Check the path.") from error


class Track:
    """A track can be read repeatedly, one span at a time, if its file is seekable."""

    def __init__(self, source: Source, cache: ScanCache | None, name: str) -> None:
        """`cache` is None if the file is not seekable."""
        self._source = source
        self._cache = cache
        self._name = name
        self.stated_seconds = source.stated_seconds
        """The duration in the file's header, which may be wrong, or 0 if it has none."""
        self.gaps: list[Gap] = []
        """The gaps of the span that was read last. Audio that starts late has no gap before it."""

    def read_blocks(
        self, offset: float = 0.0, seconds: float | None = None, channel: int | None = None
    ) -> Iterator[Samples]:
        """Yield at most `seconds` of the container's timeline from `offset` seconds on, about a second at a time.

        A late start and gaps are zeros. `channel` counts from 1, and None is the downmix of all channels.
        """
        start = round(max(0.0, offset) * SAMPLE_RATE)
        stop = sys.maxsize if seconds is None else start + round(seconds * SAMPLE_RATE)
        self.gaps = []
        with _translate_errors(self._name):
            gain = self._cache.get_result("gain", self._scan_gain) if self._cache and self._source.is_float_pcm else 1
            yield from render_span(self._read_chunks(start, stop, channel), start, stop, gain)

    def read_samples(self, offset: float = 0.0, seconds: float | None = None, channel: int | None = None) -> Samples:
        """Return the blocks of `read_blocks` as one array."""
        return concatenate_blocks(list(self.read_blocks(offset, seconds, channel)))

    def read_channels(self) -> Iterator[Chunk]:
        """Yield the whole timeline with all its channels, at its original sample rate and scale."""
        with _translate_errors(self._name):
            yield from (item for item in self._source.read_chunks(0) if isinstance(item, Chunk))

    def describe_gaps(self) -> str | None:
        """Return a message about `gaps`, or None if there are none."""
        if not self.gaps:
            return None
        spans = [f"{gap.start:.2f} to {gap.end:.2f} s" for gap in self.gaps[:_MAX_LISTED_GAPS]]
        if len(self.gaps) > _MAX_LISTED_GAPS:
            spans.append(f"and {len(self.gaps) - _MAX_LISTED_GAPS} more")
        missing_seconds = sum(gap.end - gap.start for gap in self.gaps)
        return (
            f"{self._name} has {missing_seconds:.2f} s of missing or damaged audio ({', '.join(spans)}), "
            "which is read as silence. Use an intact copy if there is one."
        )

    def _scan_gain(self) -> float:
        return compute_gain(chunk.samples for chunk in self.read_channels())

    def _read_chunks(self, start: int, stop: int, channel: int | None) -> Iterator[Chunk]:
        """Yield the chunks of `channel`, and record the gaps between the 16 kHz indices `start` and `stop`."""
        is_first_chunk = True
        for item in self._source.read_chunks(get_start_second(start)):
            if isinstance(item, Gap):
                gap = Gap(max(item.start, start / SAMPLE_RATE), min(item.end, stop / SAMPLE_RATE))
                if gap.start < gap.end:
                    self.gaps.append(gap)
                continue
            if channel:
                channel_count = len(item.samples)
                if is_first_chunk and not 0 < channel <= channel_count:
                    raise BuzzError(f"{self._name} has no channel {channel}. Give --channel 1 to {channel_count}.")
                index = min(channel, channel_count) - 1
                item = item._replace(samples=item.samples[index : index + 1])
            is_first_chunk = False
            yield item
