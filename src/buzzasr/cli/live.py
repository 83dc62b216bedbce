"""The output of `transcribe --live`."""

import sys
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from buzzasr.transcripts.types import Segment, Transcript, Transcription
from buzzasr.transcripts.writers import MULTI_RECORDING_FORMATS, STANDARD_INPUT, TSV_HEADER, render_transcription


def print_live_transcript(transcribe_live: Callable[..., float], format: str) -> None:
    """Call `transcribe_live` with callbacks that print `format`, and show the partial text on a terminal.

    A format that contains only one recording is printed at the end, and its text is shown on standard error meanwhile.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    is_incremental = format in MULTI_RECORDING_FORMATS
    unprinted_segments: list[Segment] = []
    duration = 0.0
    has_printed = False

    def print_segments(segments: list[Segment]) -> None:
        nonlocal has_printed
        text = Transcript.from_segments(segments).text
        result = Transcription(STANDARD_INPUT, text, segments, duration=max(duration, segments[-1].end))
        output = render_transcription(result, format)
        print(output.removeprefix(TSV_HEADER) if has_printed else output, end="", flush=True)
        has_printed = True

    def handle_segment(segment: Segment) -> None:
        if is_incremental:
            print_segments([segment])
        else:
            unprinted_segments.append(segment)
            console.print(segment.text, soft_wrap=True)

    def show_partial(text: str) -> None:
        display.update(Text(text, "dim"), refresh=True)

    display = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
    try:
        with display:
            on_partial = show_partial if console.is_terminal else None
            duration = transcribe_live(on_segment=handle_segment, on_partial=on_partial)
    finally:
        if unprinted_segments:
            print_segments(unprinted_segments)
