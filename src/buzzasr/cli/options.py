"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from buzzasr.errors import BuzzError

_LANGUAGE_HELP = "Identify the language by an ISO 639, FLEURS or Common Voice code, or by its English name."
CORPUS_HELP = (
    "Read these directories or files: manifests, spreadsheets, Parquet, Common Voice, FLEURS, Kaldi, LibriSpeech, "
    "IWSLT, Label Studio, ELAN, Praat or subtitles. `fleurs` or OWNER/NAME downloads a Hugging Face dataset."
)

Model = Annotated[
    str, Argument(metavar="MODEL", description="Load this run directory, model directory or Hugging Face model ID.")
]
Corpora = Annotated[list[str], Argument(metavar="CORPUS", description=CORPUS_HELP)]
Channel = Annotated[
    int | None, Option(ge=1, description="Read only this audio channel, counted from 1. The default is their mean.")
]
Language = Annotated[str, Option("--language", "-l", description=_LANGUAGE_HELP)]
ModelLanguage = Annotated[
    str | None, Option("--language", "-l", description=f"{_LANGUAGE_HELP} The default is the model's language.")
]
Decoding = Annotated[
    str,
    Option(
        description="Select the decoding method: auto (the model's most accurate one), greedy, beam, ctc, "
        "or paper (with the paper's repetition penalties)."
    ),
]
Base = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        description="Start from this Whisper or CTC encoder. The default suits the device and the data.",
    ),
]
Text = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE...",
        description="Read these UTF-8 text corpora, which may be .gz, .xz or .bz2 files. `fish-food` downloads one.",
    ),
]
Hotwords = Annotated[
    Path | None, Option(metavar="FILE", description="Favour the names or terms in this file, one on each line.")
]
DomainText = Annotated[
    list[Path] | None,
    Option("--text", metavar="FILE...", description="Add an n-gram model of this text on the recordings' subject."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE...", description="Override training settings, such as seed=1 or max_steps=500."),
]
MaxLost = Annotated[
    float, Option(metavar="PERCENT", description="Stop if validation rejects more than this percentage of the rows.")
]
Faithful = Annotated[
    bool, Option("--faithful", description="Run the simple or full recipe exactly as published, which is slower.")
]
Device = Annotated[str, Option(description="Select the device: auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[
    Literal["auto", "full"], Option(description="auto uses int8 quantisation on x86 processors, and full disables it.")
]
IgnoreSpaces = Annotated[bool, Option("--ignore-spaces", description="Exclude spaces from CER.")]
Keep = Annotated[
    str,
    Option(metavar="CHARACTERS", description="Score these punctuation characters, such as the apostrophe, as letters."),
]
Host = Annotated[str, Option(description="Listen on this address. Any but loopback requires an API key.")]
Port = Annotated[int, Option(ge=0, le=65535, description="Listen on this port. 0 selects a free port.")]
ApiKey = Annotated[
    str | None,
    Option(
        envvar="BUZZASR_API_KEY",
        description="Require this key. Prefer the environment variable, which other users cannot read.",
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", description="Replace an existing output at --out.")]
Json = Annotated[bool, Option("--json", description="Print the result as JSON.")]


def parse_settings(settings: list[str] | None) -> dict[str, str]:
    """Return the KEY=VALUE arguments of --set as a dictionary."""
    if malformed := [setting for setting in settings or [] if "=" not in setting]:
        raise BuzzError(f"--set {malformed[0]} has no value. Write KEY=VALUE, and name corpora before --set.")
    return dict(setting.split("=", 1) for setting in settings or [])


def _declare_read_options(
    *,
    tier: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", description="Read the matching ELAN or Praat tiers, such as 'tx@*'. Repeatable."),
    ] = None,
    channel: Channel = None,
    audio_column: Annotated[
        str | None, Option(metavar="NAME", description="Read the audio paths from this table column.")
    ] = None,
    text_column: Annotated[
        str | None, Option(metavar="NAME", description="Read the transcripts from this table column.")
    ] = None,
    speaker_column: Annotated[
        str | None, Option(metavar="NAME", description="Read the speakers from this table column or tier.")
    ] = None,
    keep_marks: Annotated[
        bool | None, Option("--keep-marks", description="Keep annotation marks, such as [laughs] and xxx, as text.")
    ] = None,
    spoken_mark: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", description="Keep the words inside matching marks, such as '[*]'. Repeatable."),
    ] = None,
    drop_mark: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", description="Remove matching non-speech marks, such as '<*>'. Repeatable."),
    ] = None,
    max_hours: Annotated[
        float | None,
        Option(description="Limit the hours of training speech. The default is 100 with Common Voice, otherwise all."),
    ] = None,
    max_common_voice_hours: Annotated[
        float | None, Option(description="Limit the training hours of each Common Voice corpus. The default is 90.")
    ] = None,
    max_test: Annotated[
        int | None,
        Option(
            description="Limit the utterances of test, and of dev. "
            "The default is 2000 with Common Voice, otherwise all."
        ),
    ] = None,
    data_seed: Annotated[
        int | None, Option(description="Seed the random sampling that applies these limits. The default is 0.")
    ] = None,
) -> None:
    """The signature declares a command-line option for each key of `ReadOptions`."""


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the last parameter of `command`, `**read_options`, with options. It receives only those that are set."""
    signature = inspect.signature(command)
    read_parameters = inspect.signature(_declare_read_options).parameters

    @wraps(command)
    def run_command(**arguments: object) -> None:
        unset_names = {name for name in read_parameters if arguments[name] in (None, [])}
        command(**{name: value for name, value in arguments.items() if name not in unset_names})

    *command_parameters, _ = signature.parameters.values()
    vars(run_command)["__signature__"] = signature.replace(parameters=[*command_parameters, *read_parameters.values()])
    return run_command
