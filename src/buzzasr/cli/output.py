"""Print results on standard output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from buzzasr.metrics.error_rates import Scores


def print_json(result: DataclassInstance) -> None:
    print(json.dumps(asdict(result), ensure_ascii=False, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = [Column(header[0]), *(Column(title, justify="right") for title in header[1:])]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_scores(title: str, scores_by_label: Mapping[str, Scores]) -> None:
    """Print a row of CER and WER, with their confidence intervals and error counts, for each label."""
    # Imported here, so that --help does not load NumPy.
    from buzzasr.metrics.error_rates import format_interval

    rows = [
        [
            label,
            f"{scores.cer:.2f}",
            format_interval(scores.cer_interval, "-"),
            f"{scores.character_errors}/{scores.characters}",
            f"{scores.wer:.2f}",
            format_interval(scores.wer_interval, "-"),
            f"{scores.word_errors}/{scores.words}",
            str(scores.utterances),
        ]
        for label, scores in scores_by_label.items()
    ]
    print_table([title, "CER", "95%", "errors", "WER", "95%", "errors", "clips"], rows)
