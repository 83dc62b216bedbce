"""The `evaluate`, `score` and `transcribe` commands."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from typer import Argument, Exit, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.live import print_live_transcript
from buzzasr.cli.output import print_json, print_scores
from buzzasr.cli.startup import configure_process
from buzzasr.corpus.options import ReadOptions
from buzzasr.transcripts.types import Transcription
from buzzasr.transcripts.writers import (
    MULTI_RECORDING_FORMATS,
    STANDARD_INPUT,
    TSV_HEADER,
    render_named_text,
    render_transcription,
)


@options.add_read_options
def evaluate(
    model: options.Model,
    corpora: options.Corpora,
    split: Annotated[Literal["train", "dev", "test"], Option(description="Score this split of the corpora.")] = "test",
    language: options.ModelLanguage = None,
    decoding: options.Decoding = "auto",
    hotwords: options.Hotwords = None,
    text: options.DomainText = None,
    ignore_spaces: options.IgnoreSpaces = False,
    keep: options.Keep = "",
    out: Annotated[
        Path | None,
        Option(metavar="FILE", description="Write the per-utterance results here. The default is in evaluations/."),
    ] = None,
    overwrite: options.Overwrite = False,
    include_training_audio: Annotated[
        bool, Option("--include-training-audio", description="Also score audio that the model was trained on.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Score a model on a corpus: CER and WER with 95% confidence intervals, for each source and combined."""
    configure_process("evaluate")
    result = buzzasr.evaluate(
        model,
        corpora,
        split=split,
        language=language,
        decoding=decoding,
        hotwords=hotwords,
        text=text or (),
        ignore_spaces=ignore_spaces,
        keep=keep,
        out=out,
        overwrite=overwrite,
        include_training_audio=include_training_audio,
        device=device,
        precision=precision,
        **read_options,
    )
    if json:
        print_json(result)
        return
    scores_by_source = dict(result.sources)
    if len(scores_by_source) > 1:
        scores_by_source["all sources"] = result
    print_scores(split, scores_by_source)
    if result.left_out:
        print("Left out:", ", ".join(f"{count} {reason}" for reason, count in result.left_out.items()))
    print(f"The per-utterance results are in {result.results}")


def score(
    references: Annotated[
        Path, Argument(metavar="REF.txt", description="Read the references from this file, one per line.")
    ],
    hypotheses: Annotated[
        Path, Argument(metavar="HYP.txt", description="Read the hypotheses from this file, in the same order.")
    ],
    language: options.Language,
    ignore_spaces: options.IgnoreSpaces = False,
    keep: options.Keep = "",
    json: options.Json = False,
) -> None:
    """Compute the CER and WER of a file of hypotheses against a file of references."""
    result = buzzasr.score(references, hypotheses, language=language, ignore_spaces=ignore_spaces, keep=keep)
    if json:
        print_json(result)
    else:
        print_scores("", {hypotheses.name: result})


def transcribe(
    model: options.Model,
    audio: Annotated[
        list[str] | None,
        Argument(
            metavar="AUDIO",
            description="Transcribe these audio or video files, directories or ELAN documents. - reads standard input.",
        ),
    ] = None,
    format: Annotated[
        list[Literal["txt", "jsonl", "srt", "vtt", "tsv", "textgrid", "eaf"]] | None,
        Option(
            "--format",
            "-f",
            metavar="txt|jsonl|srt|vtt|tsv|textgrid|eaf",
            case_sensitive=False,
            description="Select the output format. The default is txt; jsonl, textgrid and eaf have word timestamps. "
            "Repeatable with --out.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", description="Write a file here for each input that has none. The default is to print."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", description="Replace existing files in --out.")] = False,
    tier: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", description="Transcribe the intervals of these ELAN tiers, such as 'tx@*'. Repeatable."
        ),
    ] = None,
    split_channels: Annotated[
        bool, Option("--split-channels", description="Transcribe each speaker's channel separately, and label it.")
    ] = False,
    live: Annotated[
        bool,
        Option("--live", description="Transcribe the microphone or, with -, standard input, as the audio arrives."),
    ] = False,
    sample_rate: Annotated[
        int | None,
        Option(metavar="HZ", description="With --live -, read raw mono 16-bit little-endian PCM at this rate."),
    ] = None,
    language: options.ModelLanguage = None,
    hotwords: options.Hotwords = None,
    text: options.DomainText = None,
    decoding: options.Decoding = "auto",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Transcribe recordings of any length, or live audio.

    If a file fails, its error is printed, the other files are transcribed, and the exit status is 1.
    """
    formats = list(dict.fromkeys(format or ["txt"]))
    printed_format = formats[0]
    model_options: dict[str, Any] = {
        "language": language,
        "hotwords": hotwords,
        "text": text or (),
        "decoding": decoding,
        "device": device,
        "precision": precision,
    }
    if live:
        if audio and audio != [STANDARD_INPUT]:
            raise buzzasr.BuzzError("--live reads the microphone or -, not files. Leave out --live, or the files.")
        if out or tier or split_channels or len(formats) > 1:
            raise buzzasr.BuzzError(
                "--live prints one format, and takes no --out, --tier or --split-channels. To save it, add > FILE."
            )
        configure_process("transcribe_live")
        source: Literal["-"] | None = "-" if audio else None
        transcribe_live = partial(buzzasr.transcribe_live, model, source, sample_rate=sample_rate, **model_options)
        print_live_transcript(transcribe_live, printed_format)
        return
    if not audio:
        raise buzzasr.BuzzError("AUDIO is missing. Name files or directories before any --text, or give --live.")
    if sample_rate is not None:
        raise buzzasr.BuzzError("--sample-rate is for raw PCM with --live -. A file states its own rate.")
    if not out and len(formats) > 1:
        raise buzzasr.BuzzError(f"Only one format can be printed. Give --out DIR, to get {' and '.join(formats)}.")
    if not out and printed_format not in MULTI_RECORDING_FORMATS and (len(audio) > 1 or os.path.isdir(audio[0])):
        raise buzzasr.BuzzError(
            f"A {printed_format} file contains one recording. Give --out DIR, to get a file for each."
        )
    # With several speakers, a file has several lines.
    has_file_names = any(map(os.path.isdir, audio)) or (len(audio) > 1 and bool(tier or split_channels))
    printed_results: list[Transcription] = []

    def print_result(result: Transcription) -> None:
        if result.error:
            print(f"error: {result.error}", file=sys.stderr)
        if not out and (printed_format in MULTI_RECORDING_FORMATS or not result.error):
            is_named = has_file_names and printed_format == "txt"
            output = render_named_text(result) if is_named else render_transcription(result, printed_format)
            printed_results.append(result)
            print(output.removeprefix(TSV_HEADER) if len(printed_results) > 1 else output, end="", flush=True)

    configure_process("transcribe")
    from buzzasr.inference.output_files import record_printed_results

    try:
        results = buzzasr.transcribe(
            model,
            audio,
            format=formats,
            out=out,
            overwrite=overwrite,
            tier=tier,
            split_channels=split_channels,
            on_result=print_result,
            **model_options,
        )
    finally:
        record_printed_results(printed_results, printed_format)
    if any(result.error for result in results):
        raise Exit(1)
