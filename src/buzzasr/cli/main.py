"""The entry point: register the commands, and report expected errors without a traceback."""

import io
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

from typer import Exit, Option, Typer

from buzzasr.cli import data, deployment, experiments, recognition, review, tokenizer, training
from buzzasr.cli.parsing import StrictCommand
from buzzasr.errors import BuzzError
from buzzasr.utils.extras import FULL_INSTALL_HINT

_LIST_OPTIONS = ("--text", "--set", "--check", "--languages", "--corpus", "--seeds", "--baselines", "--against")

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False, rich_markup_mode=None)
for command in (
    training.demo,
    training.train,
    recognition.evaluate,
    recognition.score,
    recognition.transcribe,
    review.review,
    deployment.export,
    deployment.serve,
    experiments.sweep,
    experiments.tune,
    experiments.latency,
    experiments.report,
):
    app.command(cls=StrictCommand)(command)

data_app = Typer(no_args_is_help=True, description="Check or prepare a corpus, align a text, or convert transcripts.")
for command in (data.check, data.prepare, data.align, data.convert):
    data_app.command(cls=StrictCommand)(command)
app.add_typer(data_app, name="data")

tokenizer_app = Typer(no_args_is_help=True, description="Train a tokenizer, or measure one.")
tokenizer_app.command(cls=StrictCommand)(tokenizer.train)
tokenizer_app.command(cls=StrictCommand)(tokenizer.stats)
app.add_typer(tokenizer_app, name="tokenizer")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"buzzasr {version('buzzasr')}")
        raise Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, description="Print the version and exit.")] = False,
) -> None:
    """Train and run speech recognition for languages in which Whisper is inaccurate. Start with `buzzasr demo`."""


def repeat_list_options(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--text a b` as `--text a --text b`, because Typer takes one value per option."""
    expanded_arguments: list[str] = []
    list_option = None
    for argument in arguments:
        if argument.startswith("-"):
            list_option = argument if argument in _LIST_OPTIONS else None
        elif list_option and expanded_arguments[-1] != list_option:
            expanded_arguments.append(list_option)
        expanded_arguments.append(argument)
    return expanded_arguments


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv[1:]`. Always raises `SystemExit`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows would otherwise get a code page that lacks most scripts.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(repeat_list_options(sys.argv[1:] if arguments is None else arguments), prog_name="buzzasr")
    except BuzzError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if find_spec("torch"):
            raise
        sys.exit(f"error: This command needs {error.name}. {FULL_INSTALL_HINT}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {prefix}{error.strerror or error}. Check the path, its permissions and the free disk space.")
