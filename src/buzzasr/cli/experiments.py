"""The `sweep`, `tune`, `latency` and `report` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument, Exit, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.output import print_json, print_table
from buzzasr.cli.startup import configure_process
from buzzasr.corpus.options import MAX_LOST_PERCENT, ReadOptions

if TYPE_CHECKING:
    from buzzasr.sweeps.sweep import Sweep


def sweep(
    plan: Annotated[
        str,
        Argument(
            metavar="PLAN", description="Run this TOML file, or a built-in plan: paper, auto, appendix-c to appendix-g."
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", description="Write the sweep to this directory. The default is sweep-PLAN.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", description="Only list the runs, with estimates of disk space and compute time.")
    ] = False,
    address: Annotated[
        str | None,
        Option(description="Run on the Ray cluster at HOST:PORT, or auto. The default is a local process pool."),
    ] = None,
    languages: Annotated[
        list[str] | None,
        Option(metavar="LANGUAGE...", description="Train these languages, or all (the paper's 102) or core (its 17)."),
    ] = None,
    corpus: Annotated[
        list[str] | None,
        Option(metavar="CORPUS...", description="Read these corpora. {language} is replaced by each language."),
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(
            metavar="FILE...",
            description="Read these text corpora. {language} is replaced, and a pattern with * may match no file.",
        ),
    ] = None,
    base: options.Base = None,
    minutes: Annotated[float | None, Option(description="Limit each run to this many minutes.")] = None,
    faithful: Annotated[
        bool | None, Option("--faithful/--no-faithful", description="Run the recipes exactly as published.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option(metavar="SEED...", description="Train every system with each of these seeds.")
    ] = None,
    baselines: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL...",
            description="Score these models in addition to the base: mms, omnilingual, qwen3, cohere, "
            "a Hugging Face model ID, or none.",
        ),
    ] = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Train and score the runs of a plan, and keep the best model of each language. The same command resumes a sweep.

    The options from --languages to --set override the plan. If a task fails, the others continue, and the exit status
    is 1.
    """
    result = buzzasr.sweep(
        plan,
        out=out,
        address=address,
        dry_run=dry_run,
        languages=languages or None,
        corpus=corpus or None,
        text=text or None,
        base=base,
        minutes=minutes,
        faithful=faithful,
        seeds=seeds or None,
        baselines=baselines or None,
        settings=options.parse_settings(settings),
        device=device,
    )
    if json:
        print_json(result)
    elif dry_run:
        _print_estimates(result)
    else:
        _print_winners(result)
    if result.failures:
        raise Exit(1)


def _print_estimates(result: Sweep) -> None:
    fields = ("language", "name", "speech_hours", "epochs", "gpu_hours", "cpu_hours", "weights_gb")
    rows = [[str(job.get(field)) for field in fields] for job in result.jobs]
    print_table([field.replace("_", " ") for field in fields], rows)
    template = (
        "about {gpu_hours:,} hours on an A100, or {cpu_hours:,} on two CPU cores. The results use {disk_gb:,} GB "
        "of disk space, and each run in progress needs {disk_gb_for_each_running:,} GB."
    )
    print(f"{len(result.jobs):,} runs:", template.format_map(result.estimate))


def _print_winners(result: Sweep) -> None:
    rows = []
    for language, winner in result.winners.items():
        error_rates = [winner["dev"]["cer"], winner["dev"]["wer"], winner["test"]["cer"], winner["test"]["wer"]]
        rows.append([language, winner["run"], *(f"{error_rate:.2f}" for error_rate in error_rates)])
    print_table(["language", "winner", "dev CER", "dev WER", "test CER", "test WER"], rows)
    for failure in result.failures:
        print(f"failed: {failure.language}, {failure.task}: {failure.cause}")
    print(f"The models are in {Path(result.path, 'models')}. `buzzasr report` writes a report on the sweep.")


@options.add_read_options
def tune(
    corpora: options.Corpora,
    language: options.Language,
    out: Annotated[Path, Option(metavar="DIR", description="Write the study and its runs to this directory.")],
    trials: Annotated[
        int, Option(ge=1, description="Set the total number of trials. Increase it to continue a study.")
    ] = 5,
    text: options.Text = None,
    base: options.Base = None,
    recipe: Annotated[str, Option(description="Select the recipe: simple, full or auto.")] = "simple",
    faithful: options.Faithful = False,
    minutes: Annotated[float | None, Option(description="Limit each trial to this many minutes.")] = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    max_lost: options.MaxLost = MAX_LOST_PERCENT,
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Search for the learning rate, batch size, schedule and weight decay with the lowest dev error rate.

    The same command resumes an interrupted search.
    """
    configure_process("tune")
    result = buzzasr.tune(
        corpora,
        language=language,
        out=out,
        trials=trials,
        text=text or [],
        base=base,
        recipe=recipe,
        faithful=faithful,
        minutes=minutes,
        settings=options.parse_settings(settings),
        device=device,
        max_lost=max_lost,
        **read_options,
    )
    if json:
        print_json(result)
        return
    rows = [
        [Path(trial.run).name, trial.state, "" if trial.score is None else f"{trial.score:.2f}"]
        for trial in result.trials
    ]
    print_table(["trial", "state", f"dev {result.measure.upper()}"], rows)
    print(f"The best trial is {result.best.run}. This command reproduces it:\n{result.command}")


@options.add_read_options
def latency(
    model: options.Model,
    corpora: options.Corpora,
    against: Annotated[
        list[str] | None, Option(metavar="MODEL...", description="Also time these models on the same utterances.")
    ] = None,
    language: options.ModelLanguage = None,
    utterances: Annotated[int, Option(ge=1, description="Time this many test utterances of each corpus.")] = 50,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Measure the latency of greedy decoding at batch size 1, as in the paper's appendix H."""
    configure_process("latency")
    result = buzzasr.latency(
        [model, *(against or [])],
        corpora,
        language=language,
        utterances=utterances,
        device=device,
        precision=precision,
        **read_options,
    )
    if json:
        print_json(result)
        return
    rows = [
        [
            timing.model,
            timing.script,
            timing.language,
            f"{timing.milliseconds:.0f}",
            f"{timing.tokens_per_second:.0f}",
            f"{timing.tokens:g}",
        ]
        for timing in result.timings
    ]
    print_table([result.device, "script", "language", "ms per utterance", "tokens per second", "tokens"], rows)


def report(
    path: Annotated[
        Path, Argument(metavar="PATH", description="Report on this run, sweep, or results table in the paper's layout.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", description="Write to this directory. The default is a new PATH/report, report-2, ..."),
    ] = None,
    results: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            description="Analyse this results file of `evaluate`. The default is the run's test results, or its dev.",
        ),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="RUN", description="Compare with this run or results file, on the utterances that both have."),
    ] = None,
    corpus: Annotated[
        list[str] | None,
        Option(metavar="CORPUS...", description="Read the training words of a run that did not store them."),
    ] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="FILE...", description="With --corpus, read the words of the run's text.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a self-contained HTML report on a run or a sweep, and its tables as CSV and JSON."""
    from buzzasr.models.host import configure_allocator

    # Only a run without stored results loads a model, so torch is not imported in advance.
    configure_allocator()
    result = buzzasr.report(
        path,
        out=out,
        results=results,
        against=against,
        corpus=corpus or (),
        text=text or (),
        device=device,
        overwrite=overwrite,
    )
    if json:
        print_json(result)
    else:
        if result.comparison:
            print(result.comparison)
        print(f"Wrote {result.page}, and its tables in the same directory.")
