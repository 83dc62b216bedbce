"""The `data check` command as a function, and its page."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Unpack

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.spelling import SPELLING_ADVICE, SpellingComparison
from buzzasr.data.checking import CheckResult, ProblemGroup, SplitStatistics, check_corpus
from buzzasr.data.statistics import RowAudio
from buzzasr.errors import BuzzError
from buzzasr.reports.page import BarChart, Cell, CharacterGrid, Charts, Histogram, Page, Part, Sample, Samples, Table
from buzzasr.reports.samples import MAX_EMBEDDED_SECONDS, diff_graphemes, embed_audio
from buzzasr.text.scripts import describe_character, format_character, format_code_points
from buzzasr.utils.io import StrPath, encode_text, to_list, to_paths
from buzzasr.utils.outputs import stage_file

# These bound the page's size, whatever the size of the corpus.
_MAX_SAMPLES = 40
_MAX_SPEAKERS = 10
_MAX_PROBLEM_ROWS = 100
_MAX_RARE_CHARACTERS = 200
_MAX_ALPHABET_SIZE = 10_000
_MAX_MARKS = 2000
_MAX_CELL_CHARACTERS = 500
_MAX_TRANSCRIPT_CHARACTERS = 2000
_LISTED_ORIGIN_COUNT = 3
_NAME_END_LENGTH = 10
_MAX_EXPANDED_ROWS = 12


def check(
    corpus: StrPath | Iterable[StrPath],
    *,
    language: str,
    text: StrPath | Iterable[StrPath] = (),
    model: StrPath | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    device: str = "auto",
    **read_options: Unpack[ReadOptions],
) -> CheckResult:
    """Describe each split, and list every problem. With `out`, also write a self-contained HTML page there.

    The spelling of the `text` files is compared with that of the transcripts. A `model` of the language ranks the
    transcripts by how much they differ from its hypotheses.
    """
    corpora = to_list(corpus)
    text_paths = to_paths(text)

    def run_check() -> CheckResult:
        return check_corpus(corpora, language=language, text=text_paths, model=model, device=device, **read_options)

    if not out:
        return run_check()
    output_path = Path(out)
    # A page under a manifest's name would replace the manifest, or be read as one.
    if output_path.suffix.lower() not in ("", ".html", ".htm"):
        raise BuzzError(
            f"--out is {out}, but the report is an HTML page. Give a name that ends in .html, or use --json."
        )
    with stage_file(output_path, overwrite, [*to_paths(corpora), *text_paths]) as staged_path:
        result = run_check()
        title = ", ".join(Path(path).resolve().name for path in corpora)
        staged_path.write_bytes(encode_text(build_check_page(result, title).render_html()))
    return replace(result, page=str(output_path))


def build_check_page(result: CheckResult, corpus_name: str) -> Page:
    splits = {split: statistics for split, statistics in result.splits.items() if statistics.utterances}
    utterance_count = sum(statistics.utterances for statistics in splits.values())
    hours = sum(statistics.hours for statistics in splits.values())
    return Page(
        f"Data check: {_truncate(corpus_name)}",
        f"{result.language_name} ({result.language}): {utterance_count:,} utterances with readable audio, "
        f"{hours:,.2f} hours. {result.describe_loss().replace('`', '')}",
        [
            _build_split_table(result.splits),
            _build_duration_charts(splits),
            _build_speaker_charts(splits),
            *_build_problem_tables(result.group_problems()),
            *_build_alphabet_parts(result),
            _build_mark_table(result),
            *(_build_spelling_tables(result.spelling) if result.spelling else ()),
            _build_samples(result),
        ],
    )


def _truncate(text: str, max_length: int = _MAX_CELL_CHARACTERS) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def _abbreviate_name(name: str) -> str:
    """Keep both ends, since the names of a corpus's speakers often share a prefix."""
    return name if len(name) <= 2 * _NAME_END_LENGTH + 1 else f"{name[:_NAME_END_LENGTH]}…{name[-_NAME_END_LENGTH:]}"


def _describe_limit(total_count: int, max_count: int) -> str:
    if total_count <= max_count:
        return ""
    return f" The first {max_count:,} of {total_count:,} are shown; --json lists all."


def _build_split_table(splits: dict[str, SplitStatistics]) -> Table:
    rows: list[list[Cell]] = [
        [
            split,
            statistics.utterances,
            statistics.hours,
            statistics.speakers or None,
            *(seconds or None for seconds in (statistics.shortest, statistics.median, statistics.longest)),
            "+".join(statistics.scripts),
        ]
        for split, statistics in splits.items()
    ]
    header = ["Split", "Utterances", "Hours", "Speakers", "Shortest (s)", "Median (s)", "Longest (s)", "Script"]
    capped = ", ".join(
        f"{statistics.over_caps:,} of {split}" for split, statistics in splits.items() if statistics.over_caps
    )
    return Table("Splits", header, rows, f"Rows over the caps were not read: {capped}." if capped else "")


def _build_duration_charts(splits: dict[str, SplitStatistics]) -> Charts:
    # One axis for all splits, so that they can be compared.
    longest = max((statistics.longest for statistics in splits.values()), default=0)
    bin_count = min(WINDOW_SECONDS + 1, 5 * (int(longest) // 5 + 1))
    bin_labels = [f"{start} to {start + 1} s" for start in range(WINDOW_SECONDS)] + [f"over {WINDOW_SECONDS} s"]
    histograms = [
        Histogram(split, list(zip(bin_labels, statistics.duration_counts, strict=True))[:bin_count], "seconds")
        for split, statistics in splits.items()
    ]
    note = f" The last bar counts all clips over {WINDOW_SECONDS} s." if longest > WINDOW_SECONDS else ""
    return Charts("Durations", histograms, f"The number of clips of each length.{note}")


def _build_speaker_charts(splits: dict[str, SplitStatistics]) -> Charts:
    charts = []
    for split, statistics in splits.items():
        minutes = [(_abbreviate_name(name), 60 * hours) for name, hours in statistics.speaker_hours.items()]
        bars = minutes[:_MAX_SPEAKERS]
        if other_speakers := minutes[_MAX_SPEAKERS:]:
            bars.append((f"{len(other_speakers):,} more", sum(value for _, value in other_speakers)))
        if bars:
            charts.append(BarChart(split, bars))
    return Charts("Speakers", charts, "Minutes of speech." if charts else "The corpus names no speakers.")


def _build_problem_tables(groups: list[ProblemGroup]) -> Iterator[Table]:
    rows: list[list[Cell]] = [[group.kind, group.effect, group.count] for group in groups]
    yield Table("Problems", ["Kind", "Effect", "Count"], rows, empty_note="None was found.")
    for group in groups:
        details = islice(group.origins_by_detail.items(), _MAX_PROBLEM_ROWS)
        yield Table(
            f"{group.kind}: {group.count:,} {group.effect}",
            ["Location", "Message", "Count"],
            [[_format_origins(origins), _truncate(detail), len(origins)] for detail, origins in details],
            _describe_limit(len(group.origins_by_detail), _MAX_PROBLEM_ROWS),
            is_subsection=True,
        )


def _format_origins(origins: Sequence[str]) -> str:
    listed = "; ".join(map(_truncate, origins[:_LISTED_ORIGIN_COUNT]))
    return f"{listed}; …" if len(origins) > _LISTED_ORIGIN_COUNT else listed


def _format_character_name(character: str) -> str:
    """Return its code points, and its Unicode name if it is a single character."""
    name = unicodedata.name(character, "").lower() if len(character) == 1 else ""
    return f"{format_code_points(character)} {name}".strip()


def _build_alphabet_parts(result: CheckResult) -> Iterator[Part]:
    counts = sum((Counter(statistics.alphabet) for statistics in result.splits.values()), Counter[str]())
    del counts[" "]
    rare_characters = {usage.character for usage in result.rare_characters}
    look_alikes = {usage.character for group in result.look_alikes for usage in group}
    tiles = []
    for character, count in sorted(counts.most_common(_MAX_ALPHABET_SIZE)):
        tags = ["rare"] if character in rare_characters else []
        if character.lower() in look_alikes:
            tags.append("look-alike")
        tiles.append(CharacterGrid.Tile(format_character(character), _format_character_name(character), count, tags))
    note = f"{len(counts):,} characters, with their counts in all splits."
    yield CharacterGrid("Alphabet", tiles, result.language, note + _describe_limit(len(counts), _MAX_ALPHABET_SIZE))
    yield Table(
        "Look-alike characters",
        ["Character", "Count", "Looks like", "Its count", "First at"],
        [
            [
                describe_character(usage.character),
                usage.count,
                describe_character(dominant.character),
                dominant.count,
                _truncate(usage.origin),
            ]
            for dominant, *usages in result.look_alikes
            for usage in usages
        ],
        "A model learns these as different letters. Unless the orthography distinguishes them, use only one.",
        empty_note="None was found.",
    )
    yield Table(
        "Rare characters",
        ["Character", "Name", "In train", "In all splits", "First at"],
        [
            [
                format_character(usage.character),
                _format_character_name(usage.character),
                usage.train_count,
                usage.count,
                _truncate(usage.origin),
            ]
            for usage in result.rare_characters[:_MAX_RARE_CHARACTERS]
        ],
        "Train has too few of these for a model to learn them. Some may be typing errors."
        + _describe_limit(len(rare_characters), _MAX_RARE_CHARACTERS),
        empty_note="None was found.",
        collapsed=len(rare_characters) > _MAX_EXPANDED_ROWS,
    )


def _build_mark_table(result: CheckResult) -> Table:
    return Table(
        "Dropped marks",
        ["Mark", "Count", "First at"],
        [[_truncate(mark.mark), mark.count, _truncate(mark.origin)] for mark in result.dropped_marks[:_MAX_MARKS]],
        "These were removed from the transcripts. If one is speech, give --spoken-mark."
        + _describe_limit(len(result.dropped_marks), _MAX_MARKS),
        empty_note="None was dropped.",
    )


def _build_spelling_tables(spelling: SpellingComparison) -> Iterator[Table]:
    yield Table(
        "Look-alikes in the text",
        ["In the text", "Replaced by", "Count"],
        [
            [describe_character(replacement.source), describe_character(replacement.target), replacement.count]
            for replacement in spelling.replacements
        ],
        f"Training replaces these as the transcripts spell them. The counts are of {spelling.line_count:,} lines.",
        empty_note=f"None needs replacing in {spelling.line_count:,} lines.",
    )
    yield Table(
        "Spelling of the text",
        ["Character", "Difference", "Transcripts (%)", "Text (%)"],
        [
            [mismatch.label, mismatch.describe(), mismatch.transcripts_percent, mismatch.text_percent]
            for mismatch in spelling.mismatches[:_MAX_RARE_CHARACTERS]
        ],
        SPELLING_ADVICE + _describe_limit(len(spelling.mismatches), _MAX_RARE_CHARACTERS),
        empty_note="No character is far more frequent in the text than in the transcripts, or the reverse.",
    )


def _build_samples(result: CheckResult) -> Samples:
    if result.suspects:
        suspects = [suspect for suspect in result.suspects if suspect.mismatch]
        samples = [_build_sample(suspect, suspect.describe(), suspect.heard) for suspect in suspects[:_MAX_SAMPLES]]
        note = "Ranked by how much the transcript differs from the model's hypothesis."
        note += _describe_limit(len(suspects), _MAX_SAMPLES)
    else:
        outliers = result.rate_outliers
        samples = [_build_sample(outlier, outlier.describe()) for outlier in outliers[:_MAX_SAMPLES]]
        note = "These have an outlying speaking rate." if outliers else "No row has an outlying speaking rate."
        note += _describe_limit(len(outliers), _MAX_SAMPLES)
        note += " With --model, wrong transcripts of a plausible length are found too."
    return Samples("Suspect transcripts", samples, note, labels=("transcript", "hypothesis"))


def _build_sample(row: RowAudio, reason: str, hypothesis: str | None = None) -> Sample:
    # The isolate keeps a right-to-left file or tier name from reordering the numbers after it.
    caption = f"\N{LEFT-TO-RIGHT ISOLATE}{_truncate(row.origin)}\N{POP DIRECTIONAL ISOLATE}: {reason}."
    if row.seconds > MAX_EMBEDDED_SECONDS:
        caption += f" The first {MAX_EMBEDDED_SECONDS} of its {row.seconds:.0f} s can be played."
    transcript = _truncate(row.text, _MAX_TRANSCRIPT_CHARACTERS)
    audio_url = embed_audio(Path(row.audio_filepath), row.offset or 0, row.seconds, row.channel)
    if hypothesis is None:
        return Sample(caption, row.language, [(transcript, False)], None, audio_url)
    transcript_spans, hypothesis_spans = diff_graphemes(transcript, _truncate(hypothesis, _MAX_TRANSCRIPT_CHARACTERS))
    return Sample(caption, row.language, transcript_spans, hypothesis_spans, audio_url)
