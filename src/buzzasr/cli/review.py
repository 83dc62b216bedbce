"""The `review` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.startup import configure_process


def review(
    model: options.Model,
    audio: Annotated[
        list[Path], Argument(metavar="AUDIO", description="Review these audio or video files, or directories of them.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", description="Save the transcripts in this directory, or resume from it.")
    ] = Path("corrections"),
    language: options.ModelLanguage = None,
    letters: Annotated[
        str, Option(description="Add buttons for these letters. Separate them by spaces if one has several characters.")
    ] = "",
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    api_key: options.ApiKey = None,
    decoding: options.Decoding = "auto",
    hotwords: options.Hotwords = None,
    text: options.DomainText = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Correct transcripts in a web page, the most doubtful segments first. The result is a corpus for `train`."""
    configure_process("review")
    buzzasr.review(
        model,
        audio,
        out=out,
        language=language,
        letters=letters,
        host=host,
        port=port,
        api_key=api_key,
        hotwords=hotwords,
        text=text or (),
        decoding=decoding,
        device=device,
        precision=precision,
    )
