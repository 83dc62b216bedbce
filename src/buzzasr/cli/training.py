"""The `train` and `demo` commands."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack, cast

from typer import Argument, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.output import print_json, print_scores
from buzzasr.cli.startup import configure_process
from buzzasr.corpus.options import MAX_LOST_PERCENT, ReadOptions
from buzzasr.utils.launcher import get_rank_and_world_size

if TYPE_CHECKING:
    from buzzasr.storage.schemas import ScoresRecord, Summary

_RunDirectory = Annotated[
    Path, Option(metavar="RUN", description="Write the run to this directory, and the model to RUN/model.")
]


@options.add_read_options
def train(
    language: options.Language,
    out: _RunDirectory,
    corpora: Annotated[
        list[str] | None,
        Argument(metavar="CORPUS", description=f"{options.CORPUS_HELP} The default is fleurs, with --text fish-food."),
    ] = None,
    text: options.Text = None,
    unlabeled: Annotated[
        list[Path] | None,
        Option(metavar="AUDIO...", description="Also learn from these untranscribed recordings or directories."),
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(metavar="MODEL...", description="Transcribe --unlabeled with these models, in place of self-training."),
    ] = None,
    base: options.Base = None,
    recipe: Annotated[
        str | None,
        Option(
            description="auto (the default) derives the settings from the data, and adds a CTC head and an n-gram "
            "model. The paper's recipes are simple (fine-tuning on speech) and full (a new tokenizer, then "
            "multitask training on speech and text; the default with --faithful)."
        ),
    ] = None,
    faithful: options.Faithful = False,
    minutes: Annotated[
        float | None,
        Option(description="Limit the whole command to this many minutes. Scoring can extend a very short limit."),
    ] = None,
    settings: options.Settings = None,
    licence: Annotated[
        list[str] | None,
        Option(metavar="TEXT", description="List this licence of the data in the model card. Repeatable."),
    ] = None,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", description="Replace the existing run in RUN once the new one is complete.")
    ] = False,
    max_lost: options.MaxLost = MAX_LOST_PERCENT,
    cache: Annotated[
        Path | None,
        Option(metavar="DIR", description="Cache cleaned text, tokenizers and base model scores here, for other runs."),
    ] = None,
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Train a speech recogniser for one language. The same command resumes an interrupted run."""
    start_time = time.monotonic()
    configure_process("train")
    summary = buzzasr.train(
        corpora or [],
        language=language,
        out=out,
        text=text or [],
        unlabeled=unlabeled or [],
        teacher=teacher or [],
        base=base,
        recipe=recipe,
        faithful=faithful,
        minutes=minutes,
        settings=options.parse_settings(settings),
        licences=licence or [],
        device=device,
        overwrite=overwrite,
        max_lost=max_lost,
        cache=cache,
        started=start_time,
        **read_options,
    )
    # Under torchrun every rank returns the summary, and only rank 0 prints it.
    rank, _ = get_rank_and_world_size()
    if rank > 0:
        return
    if json:
        print_json(summary)
    else:
        _print_summary(summary, out)


def _print_summary(summary: Summary, run_directory: Path) -> None:
    from buzzasr.metrics.error_rates import Scores
    from buzzasr.training.summary import SCORE_LABELS, describe_outcome, describe_sample

    records = cast("dict[str, ScoresRecord]", summary.scores)
    print_scores("dev", {name.replace("_", " "): Scores(**records[name]) for name in records if name in SCORE_LABELS})
    print(describe_sample(summary))
    print(describe_outcome(summary))
    model_directory = run_directory / "model"
    if "rejected" not in summary.scores:
        print(f"The model is in {model_directory}")
    elif summary.comparison:
        print(f"The base model is in {model_directory}, and the trained model in {run_directory / 'rejected-model'}")
    else:
        print(f"The base model is in {model_directory}")


def demo(
    out: _RunDirectory = Path("buzzasr-demo"), device: options.Device = "auto", json: options.Json = False
) -> None:
    """Fine-tune whisper-tiny on a small corpus of synthetic Georgian speech, in a few minutes."""
    configure_process("demo")
    result = buzzasr.demo(out, device=device)
    if json:
        print_json(result)
        return
    for example in result.examples:
        print(f"reference: {example.said}\nbefore:    {example.before[:80]}\nafter:     {example.after}\n")
    print_scores("test", {"before": result.before, "after": result.after})
    print(f"The speech is synthetic, so expect higher error rates on real speech. The model is in {out / 'model'}")
