"""The `tokenizer` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.output import print_json, print_table

if TYPE_CHECKING:
    from buzzasr.tokenizer import TokenizerStats

_Base = Annotated[
    str, Option(metavar="MODEL", description="Use this Whisper model's token ID layout and tokenizer as the reference.")
]
_MaxLines = Annotated[int, Option(ge=1, description="Read at most this many usable lines.")]

# The label, the field of TokenizerMetrics, and its format.
_METRIC_ROWS = (
    ("text tokens", "size", "{:,}"),
    ("characters per token", "characters_per_token", "{:.2f}"),
    ("tokens per word", "tokens_per_word", "{:.2f}"),
    ("vocabulary use", "vocabulary_use", "{:.1f}%"),
    ("UTF-8 coverage", "utf8_coverage", "{:.1f}%"),
    ("boundary crossing", "boundary_crossing", "{:.2f}%"),
)


def train(
    text: Annotated[
        list[Path], Argument(metavar="TEXT", description="Train on these UTF-8 files, which may be .gz, .xz or .bz2.")
    ],
    language: options.Language,
    out: Annotated[Path, Option(metavar="DIR", description="Write the tokenizer to this new directory.")],
    size: Annotated[int, Option(description="Set the number of text tokens, from 260 to 50256.")] = 8000,
    base: _Base = "openai/whisper-tiny",
    pre_tokenizer: Annotated[
        Literal["marks", "whisper"],
        Option(description="marks keeps vowel signs and joiners inside words, and whisper splits words at them."),
    ] = "marks",
    max_lines: _MaxLines = 500_000,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train a byte-level BPE tokenizer in Whisper's token ID layout, and measure it on held-out lines."""
    result = buzzasr.tokenizer.train(
        text,
        language=language,
        out=out,
        size=size,
        base=base,
        pre_tokenizer=pre_tokenizer,
        max_lines=max_lines,
        overwrite=overwrite,
    )
    _print_statistics(result, json)


def stats(
    model: Annotated[
        str,
        Argument(metavar="MODEL", description="Load this tokenizer, run or model directory, or Hugging Face model ID."),
    ],
    text: Annotated[
        list[Path] | None,
        Argument(metavar="TEXT", description="Measure on this text. The default is what `tokenizer train` held out."),
    ] = None,
    language: options.Language = "und",
    base: _Base = "openai/whisper-tiny",
    max_lines: _MaxLines = 20_000,
    json: options.Json = False,
) -> None:
    """Compare a tokenizer's compression and coverage with those of Whisper's tokenizer."""
    result = buzzasr.tokenizer.stats(model, text or [], language=language, base=base, max_lines=max_lines)
    _print_statistics(result, json)


def _print_statistics(result: TokenizerStats, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    rows = [
        [label, *(template.format(getattr(metrics, field)) for metrics in (result.ours, result.whisper))]
        for label, field, template in _METRIC_ROWS
    ]
    print_table([f"on {result.lines:,} lines", "ours", "Whisper"], rows)
