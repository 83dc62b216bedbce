"""A paired comparison of two runs on the utterances that both were scored on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from buzzasr.errors import BuzzError
from buzzasr.metrics.error_rates import (
    ErrorCounts,
    compute_difference_interval,
    count_errors,
    format_interval,
    run_permutation_test,
)
from buzzasr.reports.page import Part, Sample, Samples, Table
from buzzasr.reports.results import ResultRow, create_normalizer, embed_row_audio, list_results, read_results
from buzzasr.reports.samples import diff_graphemes
from buzzasr.storage.run_directory import RunDirectory

_SIGNIFICANCE_LEVEL = 0.05
_MAX_SAMPLES = 5
_COLUMNS = ("Measure", "Utterances", "Other run", "This run", "Difference", "Difference, 95%", "p", "Better", "Worse")


class _Measure(NamedTuple):
    """A row of the table, in the order of `_COLUMNS`."""

    name: str
    utterance_count: int
    other_rate: float
    rate: float
    difference: float
    interval: str
    p_value: float
    better_count: int
    worse_count: int


class _Pair(NamedTuple):
    row: ResultRow
    other_row: ResultRow


@dataclass(frozen=True)
class PairedResults:
    path: Path
    other_path: Path
    pairs: list[_Pair]


def pair_results(paths: Sequence[Path], against: Path) -> PairedResults:
    """Return the first of `paths` that shares utterances with a results file of the run, or the file, `against`."""
    other_run = RunDirectory(against)
    if not against.is_file() and not other_run.summary_path.is_file():
        raise BuzzError(f"--against {against} is neither a finished run nor a results file of `evaluate`.")
    other_paths = [against] if against.is_file() else list_results(other_run)
    other_results = {path: read_results(path) for path in other_paths}
    for path in paths:
        rows = read_results(path)
        candidates = [PairedResults(path, other, _pair_rows(rows, other_results[other])) for other in other_results]
        if matches := [candidate for candidate in candidates if candidate.pairs]:
            return max(matches, key=_compute_priority)
    raise BuzzError(
        f"This run and {against} have no scored utterance in common. Run `buzzasr evaluate` on both with one corpus."
    )


def build_comparison(results: PairedResults, against: Path) -> tuple[str, list[Part]]:
    """Return a sentence with the outcome, and the parts of the report."""
    pairs = results.pairs
    # The two files may have been scored with different options.
    counts = [_count_errors(pair.row, pair.row) for pair in pairs]
    other_counts = [_count_errors(pair.other_row, pair.row) for pair in pairs]
    measures = [
        _compare_measure("CER", counts, other_counts, lambda item: (item.character_errors, item.characters)),
        _compare_measure("WER", counts, other_counts, lambda item: (item.word_errors, item.words)),
    ]
    outcome = f"Against {against.resolve().name}, {'; '.join(map(_describe_measure, measures))}."
    note = (
        f"On the {len(pairs):,} utterances that are in both {results.path.name} of this run and "
        f"{results.other_path.name} of the other. {_describe_caveats(pairs)}"
        "The difference is in points, and p is that of a two-sided paired permutation test. "
        "Better and Worse count the utterances on which this run has fewer or more errors."
    )
    changes = [item.character_errors - other.character_errors for item, other in zip(counts, other_counts, strict=True)]
    indices = sorted(range(len(pairs)), key=changes.__getitem__)
    parts: list[Part] = [Table("Paired comparison", _COLUMNS, measures, note)]
    for title, selected in (
        ("Largest gains", [index for index in indices if changes[index] < 0]),
        ("Largest losses", [index for index in reversed(indices) if changes[index] > 0]),
    ):
        if selected:
            samples = [_build_sample(pairs[index], changes[index]) for index in selected[:_MAX_SAMPLES]]
            parts.append(Samples(title, samples, labels=("other run", "this run")))
    return outcome, parts


def _pair_rows(rows: Sequence[ResultRow], other_rows: Sequence[ResultRow]) -> list[_Pair]:
    """Match utterances without their directories, which differ between machines, unless that is ambiguous."""
    key_counts = Counter(map(_get_key, rows)) | Counter(map(_get_key, other_rows))

    def get_unique_key(row: ResultRow) -> tuple[object, ...]:
        key = _get_key(row)
        return (*key, row["audio_filepath"]) if key_counts[key] > 1 else key

    other_by_key = {get_unique_key(row): row for row in other_rows}
    return [_Pair(row, other_row) for row in rows if (other_row := other_by_key.pop(get_unique_key(row), None))]


def _get_key(row: ResultRow) -> tuple[object, ...]:
    name = PureWindowsPath(row["audio_filepath"]).name
    return name, row["offset"], row.get("audio_channel"), row["speaker"], row["reference"]


def _compute_priority(results: PairedResults) -> tuple[bool, bool, int]:
    row, other_row = results.pairs[0]
    is_held_out = not other_row.get("includes_training_audio")
    return is_held_out, row.get("decoding") == other_row.get("decoding"), len(results.pairs)


def _count_errors(row: ResultRow, settings_row: ResultRow) -> ErrorCounts:
    return count_errors(row["reference"], row["hypothesis"], create_normalizer(settings_row))


def _compare_measure(
    name: str,
    counts: Sequence[ErrorCounts],
    other_counts: Sequence[ErrorCounts],
    get_fraction: Callable[[ErrorCounts], tuple[int, int]],
) -> _Measure:
    errors, lengths = zip(*map(get_fraction, counts), strict=True)
    other_errors = [get_fraction(item)[0] for item in other_counts]
    rate = 100 * sum(errors) / max(1, sum(lengths))
    other_rate = 100 * sum(other_errors) / max(1, sum(lengths))
    interval = format_interval(compute_difference_interval(errors, other_errors, lengths))
    p_value = run_permutation_test(errors, other_errors)
    changes = [count - other_count for count, other_count in zip(errors, other_errors, strict=True)]
    better_count = len([change for change in changes if change < 0])
    worse_count = len([change for change in changes if change > 0])
    return _Measure(
        name, len(counts), other_rate, rate, rate - other_rate, interval, p_value, better_count, worse_count
    )


def _describe_measure(measure: _Measure) -> str:
    verdict = "better" if measure.difference < 0 else "worse"
    if measure.p_value >= _SIGNIFICANCE_LEVEL:
        verdict = "no significant difference"
    change = f"{measure.name} goes from {measure.other_rate:.2f} to {measure.rate:.2f}"
    return f"{change} ({verdict}, p = {measure.p_value:.2g})"


def _describe_caveats(pairs: Sequence[_Pair]) -> str:
    caveats = ""
    if len(decodings := dict.fromkeys(row.get("decoding", "auto") for row in pairs[0])) > 1:
        caveats += f"Their decoding differs: {' and '.join(decodings)}. "
    if any(row.get("includes_training_audio") or row.get("split") == "train" for row in pairs[0]):
        caveats += "They may include audio that a model was trained on. "
    if any(row.get("split") == "dev" for row in pairs[0]):
        caveats += "Dev also guides training, so a test split is the stricter comparison. "
    return caveats


def _build_sample(pair: _Pair, change: int) -> Sample:
    """Show the two hypotheses, each with its errors highlighted."""
    normalizer = create_normalizer(pair.row)
    reference = normalizer(pair.row["reference"])
    spans, other_spans = (diff_graphemes(reference, normalizer(row["hypothesis"]))[1] for row in pair)
    caption = f"{change:+} character errors in {Path(pair.row['audio_filepath']).name}"
    return Sample(caption, pair.row["language"], other_spans, spans, embed_row_audio(pair.row), reference)
