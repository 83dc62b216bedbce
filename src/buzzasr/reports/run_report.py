"""The report on one run: its scores, learning curves and error analysis."""

import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from buzzasr.metrics.error_rates import ErrorCounts, Scores, compute_scores, format_interval
from buzzasr.metrics.word_errors import Vocabulary
from buzzasr.reports.charts import Point, render_line_chart
from buzzasr.reports.page import Cell, Figures, Page, Sample, Samples, Table
from buzzasr.reports.results import ResultRow, create_normalizer, embed_row_audio, read_results
from buzzasr.reports.samples import diff_graphemes
from buzzasr.reports.word_tables import build_word_tables
from buzzasr.storage.run_directory import RunDirectory
from buzzasr.training.summary import describe_outcome, describe_sample, list_score_rows
from buzzasr.utils.io import read_json_lines

_MAX_SAMPLES = 20
_MAX_CONFUSIONS = 25
_MAX_GROUPS = 100
_MAX_GROUP_NAME_LENGTH = 40
# Added to a reference's length, so that very short utterances do not dominate the worst ones.
_LENGTH_SMOOTHING = 10
_DURATION_BIN_EDGES = (0, 3, 6, 12, 20)
_SCORE_COLUMNS = ("Utterances", "CER", "CER, 95%", "WER")


def build_run_page(run: RunDirectory, results_path: Path, vocabulary: Vocabulary | None) -> Page:
    """Return the report on the finished `run`. The error analysis is of the utterances in `results_path`."""
    summary = run.read_summary()
    rows = read_results(results_path)
    score_rows = [[label, *_list_score_cells(Scores(**scores))] for label, scores in list_score_rows(summary)]
    score_note = f"{describe_sample(summary)} {describe_outcome(summary)}"
    source_table = _build_group_table("Source", rows, lambda row: row["source"])
    rows_by_duration = sorted(rows, key=lambda row: _get_seconds(row) or 0)
    worst_rows = sorted(rows, key=lambda row: -row["character_errors"] / (row["characters"] + _LENGTH_SMOOTHING))
    samples = [_build_sample(row) for row in worst_rows[:_MAX_SAMPLES] if row["character_errors"]]
    return Page(
        f"{summary.language_name}: {run.path.resolve().name}",
        f"Recipe {summary.recipe} from {summary.base}, on {summary.data['hours']:.2f} hours of speech: "
        f"{summary.steps['total']:,} steps in {summary.seconds['total'] / 60:.1f} minutes ({summary.device}). "
        "Error rates are in percent.",
        [
            Table("Before and after", ["", *_SCORE_COLUMNS], score_rows, score_note),
            _build_learning_curves(run),
            replace(source_table, note=_describe_results(rows, results_path)),
            _build_group_table("Speaker", rows, lambda row: row["speaker"]),
            _build_group_table("Duration", rows_by_duration, _get_duration_bin),
            _build_confusion_table(rows),
            *build_word_tables(rows, vocabulary),
            Samples("Worst utterances", samples),
        ],
    )


def _build_learning_curves(run: RunDirectory) -> Figures:
    metrics = read_json_lines(run.metrics_path)

    def get_series(name: str) -> list[Point]:
        return [(row["step"], row[name]) for row in metrics if row.get(name) is not None]

    losses = {"speech": get_series("speech_loss"), "text": get_series("text_loss")}
    error_rates = {"CER": get_series("dev_cer"), "WER": get_series("dev_wer")}
    loss_chart = render_line_chart(losses, "step", "loss")
    error_rate_chart = render_line_chart(error_rates, "step", "error rate on the selection sample of dev")
    return Figures("Learning curves", [loss_chart, error_rate_chart])


def _describe_results(rows: list[ResultRow], path: Path) -> str:
    if not rows:
        return ""
    row = rows[0]
    split = f" {row['split']}" if "split" in row else ""
    decoding = f", with decoding {row['decoding']}" if "decoding" in row else ""
    spaces = ", with spaces ignored" if row.get("ignore_spaces") else ""
    warning = " They may include audio that the model was trained on." if row.get("includes_training_audio") else ""
    return f"From here on, measured on the {len(rows):,}{split} utterances in {path.name}{decoding}{spaces}.{warning}"


def _list_score_cells(scores: Scores) -> list[Cell]:
    return [scores.utterances, scores.cer, format_interval(scores.cer_interval), scores.wer]


def _build_group_table(column: str, rows: list[ResultRow], get_group: Callable[[ResultRow], str | None]) -> Table:
    counts_by_group: dict[str, list[ErrorCounts]] = {}
    for row in rows:
        group = get_group(row)
        if group and row["characters"]:
            counts = ErrorCounts(row["character_errors"], row["characters"], row["word_errors"], row["words"])
            counts_by_group.setdefault(group, []).append(counts)
    largest_groups = set(sorted(counts_by_group, key=lambda group: -len(counts_by_group[group]))[:_MAX_GROUPS])
    table_rows = [
        [group[:_MAX_GROUP_NAME_LENGTH], *_list_score_cells(compute_scores(group_counts))]
        for group, group_counts in counts_by_group.items()
        if group in largest_groups
    ]
    note = f"The {_MAX_GROUPS} largest groups are shown." if len(counts_by_group) > _MAX_GROUPS else ""
    return Table(f"By {column.lower()}", [column, *_SCORE_COLUMNS], table_rows, note)


def _get_seconds(row: ResultRow) -> float | None:
    return row.get("seconds", row["duration"])


def _get_duration_bin(row: ResultRow) -> str | None:
    seconds = _get_seconds(row)
    if seconds is None:
        return None
    index = bisect_right(_DURATION_BIN_EDGES, seconds)
    if index == len(_DURATION_BIN_EDGES):
        return f"over {_DURATION_BIN_EDGES[-1]} s"
    return f"{_DURATION_BIN_EDGES[index - 1]} to {_DURATION_BIN_EDGES[index]} s"


def _build_confusion_table(rows: list[ResultRow]) -> Table:
    confusions = Counter[tuple[str, str]]()
    for row in rows:
        normalizer = create_normalizer(row)
        reference = normalizer.get_cer_characters(normalizer(row["reference"]))
        hypothesis = normalizer.get_cer_characters(normalizer(row["hypothesis"]))
        for edit in Levenshtein.editops(reference, hypothesis):
            reference_character = "" if edit.tag == "insert" else reference[edit.src_pos]
            hypothesis_character = "" if edit.tag == "delete" else hypothesis[edit.dest_pos]
            confusions[_label_character(reference_character), _label_character(hypothesis_character)] += 1
    table_rows: list[list[Cell]] = [[*pair, count] for pair, count in confusions.most_common(_MAX_CONFUSIONS)]
    # The title and the column names are keys of report.json.
    return Table("Commonest confusions", ["Said", "Heard", "Times"], table_rows)


def _label_character(character: str) -> str:
    if not character.strip():
        return "(space)" if character else "(nothing)"
    return f"◌{character}" if unicodedata.category(character).startswith("M") else character


def _build_sample(row: ResultRow) -> Sample:
    path = Path(row["audio_filepath"])
    normalizer = create_normalizer(row)
    reference, hypothesis = diff_graphemes(normalizer(row["reference"]), normalizer(row["hypothesis"]))
    caption = f"{row['character_errors']} errors in {row['characters']} characters: {path.name}"
    return Sample(caption, row["language"], reference, hypothesis, embed_row_audio(row))
