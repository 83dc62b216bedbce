"""The `export` and `serve` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.output import print_json, print_scores
from buzzasr.cli.startup import configure_process

_FORMAT_HELP = (
    "Select the format. onnx is for buzzasr without torch, and sherpa-onnx for phones: both keep the CTC head and the "
    "n-gram model. arpa is the n-gram model alone. faster-whisper reads ctranslate2, and whisper.cpp reads ggml."
)
_QUANTISATION_HELP = (
    "Select the weight type: int8 or float32 for onnx and sherpa-onnx; float32 or float16 for transformers; "
    "float16, float32 or int8 for ctranslate2; float16, q8_0, q5_0 or q4_0 for ggml. The first of each is the default."
)


def export(
    model: options.Model,
    to: Annotated[
        Literal["onnx", "sherpa-onnx", "arpa", "transformers", "ctranslate2", "ggml"],
        Option(description=_FORMAT_HELP),
    ],
    out: Annotated[
        Path, Option(metavar="PATH", description="Write to this new directory or, for ggml and arpa, this new file.")
    ],
    quantisation: Annotated[
        str | None, Option("--quantisation", "--quantization", "-q", description=_QUANTISATION_HELP)
    ] = None,
    check: Annotated[
        list[Path] | None,
        Option(metavar="AUDIO...", description="Run the parity check on this audio. The default is the demo's."),
    ] = None,
    push: Annotated[
        str | None, Option(metavar="OWNER/NAME", description="Also upload the export to this Hugging Face repository.")
    ] = None,
    public: Annotated[bool, Option("--public", description="Make the repository of --push public.")] = False,
    include_private_text: Annotated[
        bool, Option("--include-private-text", description="Keep the n-grams that occur in only one line of --text.")
    ] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Export a model for another runtime, check that both decode the same tokens, and score it on dev."""
    configure_process("export")
    result = buzzasr.export(
        model,
        to=to,
        out=out,
        quantisation=quantisation,
        check=check or (),
        push=push,
        public=public,
        include_private_text=include_private_text,
        overwrite=overwrite,
    )
    if json:
        print_json(result)
        return
    print(f"Wrote {result.path}")
    if parity := result.parity:
        print(f"{result.runtime} and buzzasr agree on {parity.same_tokens} of {parity.tokens} tokens")
    if scores := result.scores:
        rows = {"this export": scores.export, "in transformers": scores.in_transformers, "before export": scores.source}
        print_scores("dev", {label: row for label, row in rows.items() if row})
    elif parity:
        print("The export has no dev CER, because MODEL is not in a run directory whose dev audio is available.")
    if result.advice:
        print(result.advice)
    if result.url:
        print(f"Pushed to {result.url}")


def serve(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", description="Serve these runs, models, directories of models, or Hugging Face IDs."),
    ],
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    api_key: options.ApiKey = None,
    memory: Annotated[
        float | None,
        Option(metavar="GB", description="Limit the memory of loaded models. The default is half of the free memory."),
    ] = None,
    max_requests: Annotated[
        int, Option(ge=1, description="Limit the concurrent requests. Further requests get HTTP status 429.")
    ] = 64,
    max_streams: Annotated[
        int, Option(ge=1, description="Limit the concurrent Realtime sessions. Further ones get HTTP status 429.")
    ] = 16,
    max_upload: Annotated[float, Option(metavar="MB", description="Limit the size of an upload.")] = 500,
    identifier: Annotated[
        str,
        Option(
            metavar="MODEL", description="Use this pretrained Whisper model for language identification, if needed."
        ),
    ] = "openai/whisper-base",
    decoding: options.Decoding = "auto",
    hotwords: options.Hotwords = None,
    text: options.DomainText = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Serve models through an OpenAI-compatible transcription API and a web page."""
    configure_process("serve")
    buzzasr.serve(
        models,
        host=host,
        port=port,
        api_key=api_key,
        memory=memory,
        max_requests=max_requests,
        max_streams=max_streams,
        max_upload=max_upload,
        identifier=identifier,
        decoding=decoding,
        hotwords=hotwords,
        text=text or (),
        device=device,
        precision=precision,
    )
