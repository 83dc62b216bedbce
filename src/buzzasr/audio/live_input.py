"""Receive live audio from the microphone or a pipe on a background thread, so that none is lost during decoding."""

import io
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from queue import Queue, ShutDown
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer

from buzzasr.audio.arrays import SampleConverter
from buzzasr.audio.container import open_container
from buzzasr.audio.packets import decode_frames
from buzzasr.audio.samples import SAMPLE_RATE, Samples
from buzzasr.audio.wav import read_wav_header
from buzzasr.errors import BuzzError
from buzzasr.utils.logging import log

_MICROPHONE_BLOCK_MILLISECONDS = 32
_BACKLOG_WARNING_SECONDS = 30
# Beyond this, the writer of a pipe has to wait.
_MAX_QUEUED_PIPE_BLOCKS = 2000
# By default, FFmpeg reads seconds of a stream before it returns the first frame.
_LOW_LATENCY_OPTIONS = {"probesize": "32", "formatprobesize": "16384", "max_probe_packets": "1"}
# A recorder cannot know the length when it writes the header of a WAV stream.
_WAV_OPTIONS = {"ignore_length": "1"}
_WAV_HEADER_BYTES = 512


class AudioQueue:
    """Blocks of 16 kHz mono samples, from one producer thread to one consumer."""

    def __init__(self, max_blocks: int = 0) -> None:
        """A `max_blocks` of 0 is no limit."""
        self.blocks: Queue[Samples] = Queue(max_blocks)
        self.error: Exception | None = None
        """Why the input ended early."""

    def read_blocks(self) -> Iterator[Samples]:
        """Yield the blocks until `blocks` is shut down and empty."""
        with suppress(ShutDown):
            while True:
                yield self.blocks.get()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.blocks.shutdown()


@contextmanager
def open_microphone() -> Generator[AudioQueue]:
    """Record from the system's default input device."""
    import miniaudio

    queue = AudioQueue()
    receiver = _receive_microphone_blocks(queue)
    next(receiver)
    try:
        with miniaudio.CaptureDevice(
            miniaudio.SampleFormat.FLOAT32,
            nchannels=1,
            sample_rate=SAMPLE_RATE,
            buffersize_msec=_MICROPHONE_BLOCK_MILLISECONDS,
            backends=_list_audio_backends(),
            app_name="buzzasr",
        ) as device:
            device.stop_callback = lambda: queue.fail(BuzzError("The microphone has stopped. Check its connection."))
            device.start(receiver)
            yield queue
    except miniaudio.MiniaudioError as error:
        remedy = "Connect one and allow access to it, or pipe audio to `--live -`."
        raise BuzzError(f"No microphone can be opened ({error.args[0]}). {remedy}") from error


def _list_audio_backends() -> list[Any]:
    """Without the null backend, which would record silence."""
    from miniaudio import Backend

    return [backend for backend in Backend if backend not in (Backend.NULL, Backend.CUSTOM)]


def _receive_microphone_blocks(queue: AudioQueue) -> Generator[None, Any]:
    has_warned = False
    while True:
        block = yield
        with suppress(ShutDown):
            queue.blocks.put(np.frombuffer(block, np.float32))
        if not has_warned and queue.blocks.qsize() * len(block) > _BACKLOG_WARNING_SECONDS * SAMPLE_RATE:
            log.warning("The text is over %d s behind the microphone. Use a smaller model.", _BACKLOG_WARNING_SECONDS)
            has_warned = True


@contextmanager
def open_pipe(file: IO[bytes], name: str, sample_rate: int | None) -> Generator[AudioQueue]:
    """Decode a streamable format or, with `sample_rate`, raw mono 16-bit little-endian PCM."""
    queue = AudioQueue(_MAX_QUEUED_PIPE_BLOCKS)

    def copy_blocks() -> None:
        try:
            with suppress(ShutDown), closing(_decode_pipe(file, name, sample_rate)) as blocks:
                for block in blocks:
                    queue.blocks.put(block)
            queue.blocks.shutdown()
        except Exception as error:
            queue.fail(error)

    # A daemon, because a read of the pipe cannot be interrupted.
    threading.Thread(target=copy_blocks, name="pipe-reader", daemon=True).start()
    try:
        yield queue
    finally:
        queue.blocks.shutdown(immediate=True)


class _PipeReader:
    """Returns the bytes that have arrived. A buffered `read` would wait until FFmpeg's buffer is full."""

    def __init__(self, file: IO[bytes]) -> None:
        self._read_available = getattr(file, "read1", file.read)
        self._unread = b""

    def peek(self, byte_count: int) -> bytes:
        while len(self._unread) < byte_count and (data := self._read_available(byte_count)):
            self._unread += data
        return self._unread

    def read(self, byte_count: int) -> bytes:
        data = self._unread[:byte_count]
        self._unread = self._unread[byte_count:]
        return data or self._read_available(byte_count)


def _open_stream(reader: _PipeReader, sample_rate: int | None) -> InputContainer:
    channel_count = 1
    if sample_rate is None:
        header = read_wav_header(io.BytesIO(reader.peek(_WAV_HEADER_BYTES)))
        if not header or header.dtype != "<i2":
            return open_container(reader, _LOW_LATENCY_OPTIONS | _WAV_OPTIONS)
        # Read as raw PCM: FFmpeg's WAV demuxer would first search 64 KB, which can be 4 s, for S/PDIF data.
        reader.read(header.data_start)
        sample_rate = header.sample_rate
        channel_count = header.channel_count
    options = {"sample_rate": str(sample_rate), "ch_layout": f"{channel_count} channels"}
    return open_container(reader, _LOW_LATENCY_OPTIONS | options, "s16le")


def _decode_pipe(file: IO[bytes], name: str, sample_rate: int | None) -> Generator[Samples]:
    converter_rate = SAMPLE_RATE if sample_rate is None else sample_rate
    converter = SampleConverter(converter_rate)
    has_warned = False
    try:
        with _open_stream(_PipeReader(file), sample_rate) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio track")
            for decoded in decode_frames(container, None):
                if not (frame := decoded.frame):
                    if not has_warned and not decoded.is_tag:
                        log.warning("%s has damaged audio, which is skipped.", name)
                        has_warned = True
                    continue
                if frame.sample_rate != converter_rate:
                    yield converter.flush()
                    converter_rate = frame.sample_rate
                    converter = SampleConverter(converter_rate)
                samples = frame.to_ndarray()
                yield converter.convert(samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1))
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        remedy = "Send WAV, Ogg or MP3, or give --sample-rate for raw mono 16-bit PCM."
        raise BuzzError(f"{name} cannot be decoded as an audio stream ({cause}). {remedy}") from error
    yield converter.flush()
