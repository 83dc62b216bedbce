"""The `data` commands, and their terminal output."""

from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from typer import Argument, Option

import buzzasr
from buzzasr.cli import options
from buzzasr.cli.output import print_json, print_table
from buzzasr.cli.startup import configure_process
from buzzasr.corpus.options import ReadOptions

if TYPE_CHECKING:
    from buzzasr.corpus.spelling import SpellingComparison
    from buzzasr.corpus.writing import WrittenCorpus
    from buzzasr.data.checking import CheckResult, ProblemGroup

_DEFAULT_TRANSCRIPT_COUNT = 5
_DEFAULT_MODEL_TRANSCRIPT_COUNT = 20
_LISTED_ORIGIN_COUNT = 3
_MAX_ALPHABET_CHARACTERS = 500
_MAX_RARE_CHARACTERS = 40
_MAX_MISMATCHES = 40
_MAX_MARKS = 200
_MAX_TEXT_LENGTH = 300

_CorpusDirectory = Annotated[Path, Option(metavar="DIR", description="Write the corpus to this new directory.")]
_Format = Literal["txt", "jsonl", "srt", "vtt", "tsv", "textgrid", "eaf"]
_FORMAT_METAVAR = "txt|jsonl|srt|vtt|tsv|textgrid|eaf"


@options.add_read_options
def check(
    corpora: options.Corpora,
    language: options.Language,
    text: options.Text = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            description="Rank the transcripts by their distance from this model's hypotheses.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="REPORT.html", description="Write an HTML report with plots and the suspect rows' audio."),
    ] = None,
    overwrite: options.Overwrite = False,
    show: Annotated[
        int | None, Option(ge=0, metavar="N", description="Print N problems of each kind, and N suspect transcripts.")
    ] = None,
    device: options.Device = "auto",
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Print the statistics and the problems of a corpus. --text compares spellings, and --json lists every problem."""
    if model:
        configure_process("data.check")
    result = buzzasr.data.check(
        corpora,
        language=language,
        text=text or (),
        model=model,
        out=out,
        overwrite=overwrite,
        device=device,
        **read_options,
    )
    if json:
        print_json(result)
    else:
        _print_check(result, show)


@options.add_read_options
def prepare(
    corpora: options.Corpora,
    language: options.Language,
    out: _CorpusDirectory,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", description="Segment rows over 30 s by forced alignment with this model."),
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **read_options: Unpack[ReadOptions],
) -> None:
    """Write the usable rows and their audio in the native format, in splits without leakage."""
    if model:
        configure_process("data.prepare")
    result = buzzasr.data.prepare(
        corpora, language=language, out=out, model=model, device=device, overwrite=overwrite, **read_options
    )
    _print_corpus(result, json)


def align(
    model: options.Model,
    audio: Annotated[Path, Argument(metavar="AUDIO", description="Segment this recording, of up to 10 hours.")],
    transcript: Annotated[
        Path, Argument(metavar="TRANSCRIPT", description="Align this text, preferably with one sentence per line.")
    ],
    out: _CorpusDirectory,
    language: options.ModelLanguage = None,
    format: Annotated[
        list[_Format] | None,
        Option(
            "--format",
            "-f",
            metavar=_FORMAT_METAVAR,
            case_sensitive=False,
            description="Write the whole text with its times in this format. Repeatable. The default is srt, eaf and "
            "jsonl.",
        ),
    ] = None,
    keep_doubtful: Annotated[
        bool, Option("--keep-doubtful", description="Keep the clips whose text differs from what the model recognises.")
    ] = False,
    channel: options.Channel = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Align a long recording with its untimed transcript, to get training clips, subtitles and word times."""
    configure_process("data.align")
    result = buzzasr.data.align(
        model,
        audio,
        transcript,
        out=out,
        language=language,
        format=format or None,
        keep_doubtful=keep_doubtful,
        channel=channel,
        device=device,
        overwrite=overwrite,
    )
    _print_corpus(result, json)
    if not json:
        print(f"The whole text with its times is in {', '.join(result.transcripts)}.")


def convert(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", description="Convert these transcripts with times, or those in these directories."),
    ],
    format: Annotated[
        list[_Format],
        Option(
            "--format",
            "-f",
            metavar=_FORMAT_METAVAR,
            case_sensitive=False,
            description="Select the output format. Repeatable with --out.",
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", description="Write a file here for each recording. The default is to print.")
    ] = None,
    tier: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", description="Convert the matching ELAN or Praat tiers, such as 'tx@*'. Repeatable."),
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", description="Mark all machine text as checked, so that it counts as a transcript.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", description="Replace existing files in --out.")] = False,
) -> None:
    """Convert corrected transcripts to subtitles or another format, without recognising the audio again."""
    from buzzasr.inference.output_files import record_printed_results
    from buzzasr.transcripts.writers import render_transcription

    if not out and len(set(format)) > 1:
        raise buzzasr.BuzzError(f"Only one format can be printed. Give --out DIR, to get {' and '.join(format)}.")
    results = buzzasr.data.convert(files, format=format, out=out, tier=tier or (), confirm=confirm, overwrite=overwrite)
    if out:
        print(f"Files written to {out}: {sum(len(result.outputs) for result in results):,}.")
    elif len(results) > 1:
        raise buzzasr.BuzzError(f"There are {len(results):,} transcripts. Give --out DIR, to get a file for each.")
    else:
        record_printed_results(results, format[0])
        print(render_transcription(results[0], format[0]), end="")


def _print_corpus(result: WrittenCorpus, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    rows = [[split, f"{size['utterances']:,}", f"{size['hours']:.2f}"] for split, size in result.splits.items()]
    print_table(["split", "utterances", "hours"], rows)
    print(f"Wrote {result.path}. Its left-out.jsonl lists the {sum(result.left_out.values()):,} rejected rows.")


def _print_check(result: CheckResult, show: int | None) -> None:
    """`show` is the number of messages of each kind of problem, and of suspect transcripts. None is the default."""
    _print_splits(result)
    _print_alphabet(result)
    if result.dropped_marks:
        print("\nDropped marks, with their counts. If one is speech, give --spoken-mark.")
        _print_lines([f"{mark.count:>6,}  {_truncate(mark.mark)}" for mark in result.dropped_marks], _MAX_MARKS)
    if result.spelling:
        _print_spelling(result.spelling)
    for group in result.group_problems():
        # Two messages take no more lines than one and a summary of the rest.
        default_count = 2 if len(group.origins_by_detail) == 2 else 1
        _print_problems(group, default_count if show is None else show)
    _print_suspect_transcripts(result, show)
    print(f"\n{result.describe_loss()}")
    if result.page:
        print(f"Wrote {result.page}.")


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


def _limit_items(items: list[str], max_count: int) -> list[str]:
    if len(items) <= max_count:
        return items
    return [*items[:max_count], f"and {len(items) - max_count:,} more (see --json)"]


def _print_lines(lines: list[str], max_count: int) -> None:
    for line in _limit_items(lines, max_count):
        print(f"  {line}")


def _print_splits(result: CheckResult) -> None:
    rows = [
        [
            split,
            f"{statistics.utterances:,}",
            f"{statistics.hours:.2f}",
            str(statistics.speakers),
            f"{statistics.shortest:.1f} / {statistics.median:.1f} / {statistics.longest:.1f}",
            "+".join(statistics.scripts),
        ]
        for split, statistics in result.splits.items()
    ]
    print_table(["split", "utterances", "hours", "speakers", "seconds: min / median / max", "script"], rows)


def _print_alphabet(result: CheckResult) -> None:
    from buzzasr.text.scripts import describe_character, format_character

    alphabet = sorted({character for statistics in result.splits.values() for character in statistics.alphabet} - {" "})
    if alphabet:
        characters = _limit_items(list(map(format_character, alphabet)), _MAX_ALPHABET_CHARACTERS)
        print(f"\nThe {len(alphabet):,} characters: {' '.join(characters)}")
    missing = [usage for usage in result.rare_characters if not usage.train_count and result.splits["train"].utterances]
    rare = [usage for usage in result.rare_characters if usage.train_count or not missing]
    for title, usages in (("Not in train", missing), ("Rare", rare)):
        if usages:
            characters = [format_character(usage.character) for usage in usages]
            print(f"{title}: {' '.join(_limit_items(characters, _MAX_RARE_CHARACTERS))}")
    for group in result.look_alikes:
        variants = ", ".join(f"{describe_character(usage.character)} ({usage.count:,})" for usage in group)
        print(f"Look-alikes: {variants}; the rarest first occurs at {group[-1].origin}")


def _print_spelling(spelling: SpellingComparison) -> None:
    from buzzasr.corpus.spelling import SPELLING_ADVICE

    if spelling.replacements:
        print(f"\nLook-alike characters in {spelling.line_count:,} lines of text, as `train` rewrites them:")
        _print_lines(spelling.describe_replacements(), _MAX_MISMATCHES)
    if spelling.mismatches:
        print(f"\nThe text is spelled differently from the transcripts. {SPELLING_ADVICE}")
        _print_lines(spelling.describe_mismatches(), _MAX_MISMATCHES)
    if not spelling.replacements and not spelling.mismatches:
        print(
            f"\nNo difference in spelling was found between {spelling.line_count:,} lines of text and the transcripts."
        )


def _print_problems(group: ProblemGroup, message_count: int) -> None:
    print(f"\n{group.count:,} {group.effect}: {group.kind}")
    if not message_count:
        return
    for detail, origins in islice(group.origins_by_detail.items(), message_count):
        repeats = f" and {len(origins) - 1:,} more" if len(origins) > 1 else ""
        print(f"  {origins[0]}{repeats}: {detail}")
    other_origins = list(chain.from_iterable(islice(group.origins_by_detail.values(), message_count, None)))
    if other_origins:
        listed = "; ".join(other_origins[:_LISTED_ORIGIN_COUNT])
        print(f"  {len(other_origins):,} more, such as {listed}. See --show N.")


def _print_suspect_transcripts(result: CheckResult, show: int | None) -> None:
    if result.suspects:
        for suspect in result.suspects[: _DEFAULT_MODEL_TRANSCRIPT_COUNT if show is None else show]:
            print(f"\n{suspect.describe()}: {suspect.origin}")
            print(f"  transcript: {suspect.text}\n  hypothesis: {suspect.heard}")
    elif result.rate_outliers:
        print(f"\n{len(result.rate_outliers):,} suspect: outlying speaking rate")
        for outlier in result.rate_outliers[: _DEFAULT_TRANSCRIPT_COUNT if show is None else show]:
            print(f"  {outlier.origin}: {outlier.describe()}\n    {_truncate(outlier.text)}")
