"""`transcribe --live` as a function."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import IO, Literal, cast

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.live_input import AudioQueue, open_microphone, open_pipe
from buzzasr.errors import BuzzError
from buzzasr.inference.recognizer import load
from buzzasr.inference.streaming import Stream
from buzzasr.transcripts.types import Segment
from buzzasr.transcripts.writers import STANDARD_INPUT
from buzzasr.utils.io import StrPath
from buzzasr.utils.logging import log

# On Windows, a wait without a timeout cannot be interrupted.
_INTERRUPT_POLL_SECONDS = 0.5


def transcribe_live(
    model: StrPath,
    audio: IO[bytes] | Literal["-"] | None = None,
    *,
    on_segment: Callable[[Segment], None],
    on_partial: Callable[[str], None] | None = None,
    sample_rate: int | None = None,
    language: str | None = None,
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    decoding: str = "auto",
    device: str = "auto",
    precision: str = "auto",
) -> float:
    """Transcribe until the end of `audio` or Ctrl-C, and return the seconds of audio.

    `audio` is a binary stream, `-` for standard input, or None for the microphone. With `sample_rate`, a stream is raw
    mono 16-bit little-endian PCM. `on_segment` gets each final segment, and `on_partial` each change of the provisional
    text after it. Both are called on one background thread. The other options are those of `load`.
    """
    source = _select_input(audio, sample_rate)
    with (
        load(
            model,
            language=language,
            hotwords=hotwords,
            text=text,
            decoding=decoding,
            device=device,
            precision=precision,
        ) as recognizer,
        ThreadPoolExecutor(1, "live") as executor,
        source as queue,
    ):
        if audio is None:
            log.info("Listening. Press Ctrl-C to stop.")
        # On another thread, so that Ctrl-C cannot interrupt the decoding of a segment.
        future = executor.submit(_run_stream, recognizer.open_stream(), queue, on_segment, on_partial)
        try:
            while wait([future], _INTERRUPT_POLL_SECONDS).not_done:
                pass
        except KeyboardInterrupt:
            queue.blocks.shutdown()
        return future.result()


def _select_input(audio: object, sample_rate: int | None) -> AbstractContextManager[AudioQueue]:
    if audio is None:
        if sample_rate is not None:
            raise BuzzError("--sample-rate is for raw PCM on standard input. Add -, or leave it out for a microphone.")
        return open_microphone()
    if isinstance(audio, str) and audio == STANDARD_INPUT:
        # Unbuffered: Python aborts at exit if a thread is still reading the buffered stream.
        return open_pipe(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), "Standard input", sample_rate)
    if not hasattr(audio, "read"):
        raise BuzzError("audio must be a binary stream, '-' or None. For samples, use Recognizer.open_stream.")
    return open_pipe(cast(IO[bytes], audio), "The stream", sample_rate)


def _run_stream(
    stream: Stream, queue: AudioQueue, on_segment: Callable[[Segment], None], on_partial: Callable[[str], None] | None
) -> float:
    sample_count = 0
    partial_text = ""
    has_text = False

    def report_partial(text: str) -> None:
        nonlocal partial_text
        if on_partial and text != partial_text:
            partial_text = text
            on_partial(text)

    def report_segments(segments: Iterable[Segment]) -> None:
        nonlocal has_text
        for segment in segments:
            has_text = True
            report_partial("")
            on_segment(segment)

    for block in queue.read_blocks():
        sample_count += len(block)
        report_segments(stream.accept_audio(block))
        # With a backlog, a partial result would be outdated, and would delay the final ones.
        if on_partial and queue.blocks.empty():
            report_partial(stream.partial_text)
    report_segments(stream.finish())
    if queue.error:
        raise queue.error
    if not has_text:
        log.warning("No speech was recognised in %.1f s of audio. Check the input.", sample_count / SAMPLE_RATE)
    return sample_count / SAMPLE_RATE
