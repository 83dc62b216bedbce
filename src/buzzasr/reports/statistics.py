"""Compute the paper's summary statistics from a table of error rates, such as its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from buzzasr.corpus.readers.columns import normalize_column_name
from buzzasr.corpus.readers.tables import find_tables
from buzzasr.errors import BuzzError
from buzzasr.sweeps.jobs import BEST, ZERO_SHOT
from buzzasr.text.languages import find_language
from buzzasr.utils.io import prefix_errors

ErrorRates = Mapping[str, Mapping[str, float]]
"""By language code, and then by system. A system that was not scored has no entry."""

PAPER_RESULTS_PATH = Path(__file__).with_name("paper-results.tsv")
"""Tables 7 and 8 of the paper."""
PAPER_SYSTEMS = ("simple", "full", "multitask")
PAPER_BASELINES = (ZERO_SHOT, "omni_1b", "omni_7b", "mms", "qwen3", "cohere")

_SYSTEM_BY_COLUMN = {
    "sft": "simple",
    "fft": "full",
    "sft_mtl": "multitask",
    "whisper_large_v3": ZERO_SHOT,
    "mms_1b": "mms",
}


def read_error_rates(path: Path = PAPER_RESULTS_PATH) -> Mapping[str, ErrorRates]:
    """Return the table's `cer` and `wer`. As in the paper, the system `best` is the better of simple and full."""
    tables = find_tables(path, lambda cells: {"language", "metric"} <= set(map(normalize_column_name, cells)))
    if not tables:
        raise BuzzError(f"{path} is not a run, a sweep or a results table with the columns language and metric.")
    table = tables[0]
    error_rates: dict[str, dict[str, dict[str, float]]] = {"cer": {}, "wer": {}}
    for line_number, cells in table.iterate_rows():
        row = {name.strip().lower(): cell.strip() for name, cell in zip(table.header, cells, strict=True)}
        with prefix_errors(f"{path}, line {line_number}"):
            code = find_language(row.pop("language")).code
            metric = row.pop("metric").lower()
            try:
                error_rates[metric][code] = _parse_row(row)
            except (ValueError, KeyError) as error:
                raise BuzzError(
                    "a row needs the metric cer or wer, and numeric error rates that include simple or full."
                ) from error
    return error_rates


def _parse_row(cells_by_column: Mapping[str, str]) -> dict[str, float]:
    rates = {
        _SYSTEM_BY_COLUMN.get(column, column): float(cell.replace(",", "."))
        for column, cell in cells_by_column.items()
        if cell.strip("-–")
    }
    return rates | {BEST: min(rates[system] for system in ("simple", "full") if system in rates)}


def count_wins(error_rates: ErrorRates, system: str, baselines: Sequence[str]) -> tuple[int, int]:
    """Return the number of languages in which `system` beats all scored `baselines`, and the number compared."""
    rows = [row for row in error_rates.values() if system in row and row.keys() & baselines]
    won_rows = [row for row in rows if all(row[system] < row[baseline] for baseline in row.keys() & baselines)]
    return len(won_rows), len(rows)


def compute_reductions(error_rates: ErrorRates, system: str) -> dict[str, float]:
    """Return the zero-shot error rate divided by that of `system`, in each language where the latter is above 0."""
    return {
        code: row[ZERO_SHOT] / row[system] for code, row in error_rates.items() if ZERO_SHOT in row and row.get(system)
    }


def compute_statistics(cer: ErrorRates, baselines: Sequence[str]) -> dict[str, float | None]:
    """Return the statistics of the best system across languages, by their label in a report."""
    best_rates = [row[BEST] for row in cer.values() if BEST in row]
    reductions = list(compute_reductions(cer, BEST).values())
    return {
        "languages": len(best_rates),
        "wins over whisper": count_wins(cer, BEST, [ZERO_SHOT])[0],
        "wins over all baselines": count_wins(cer, BEST, baselines)[0],
        "median CER": median(best_rates) if best_rates else None,
        "mean reduction": fmean(reductions) if reductions else None,
        "median reduction": median(reductions) if reductions else None,
    }
