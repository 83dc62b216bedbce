"""The parts of a report, and their rendering as HTML, CSV and JSON."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader

from buzzasr.transcripts.writers import escape_spreadsheet_cell

Cell = str | float | None
DiffSpan = tuple[str, bool]
"""A substring of a text, and whether it differs from the text that it is compared with."""

_LONG_CELL_LENGTH = 40


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    empty_note: str = ""
    """Displayed if there are no rows. Without it, such a table is omitted."""
    collapsed: bool = False
    """Whether the rows are hidden until the reader expands them."""
    is_subsection: bool = False
    """Whether the table is collapsed under its title, as a detail of the previous part."""

    @property
    def has_long_cells(self) -> bool:
        return any(isinstance(cell, str) and len(cell) > _LONG_CELL_LENGTH for row in self.rows for cell in row)

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower()).strip("-")

    def render_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for row in [self.header, *self.rows]:
            writer.writerow(escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row)
        # Without a byte order mark, Excel reads the file in a legacy code page.
        return "\ufeff" + buffer.getvalue()


@dataclass(frozen=True)
class Figures:
    title: str
    svg_images: Sequence[str]


@dataclass(frozen=True)
class Histogram:
    title: str
    bins: Sequence[tuple[str, int]]
    """The label and the count of each. Bin `n` starts at `n` on the axis."""
    unit: str


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Charts:
    """Simple charts, which the template draws without matplotlib."""

    title: str
    charts: Sequence[Histogram | BarChart]
    note: str = ""


@dataclass(frozen=True)
class CharacterGrid:
    class Tile(NamedTuple):
        character: str
        name: str
        occurrence_count: int
        tags: Sequence[str]

    title: str
    tiles: Sequence[Tile]
    language: str
    note: str = ""


@dataclass(frozen=True)
class Sample:
    """An utterance with its highlighted errors."""

    caption: str
    language: str
    reference: list[DiffSpan]
    hypothesis: list[DiffSpan] | None
    audio_url: str | None
    shared_reference: str | None = None
    """If set, `reference` and `hypothesis` are both hypotheses of this text."""


@dataclass(frozen=True)
class Samples:
    title: str
    samples: Sequence[Sample]
    note: str = ""
    labels: tuple[str, str] = ("reference", "hypothesis")


Part = Table | Figures | Charts | CharacterGrid | Samples


@dataclass(frozen=True)
class Page:
    title: str
    introduction: str
    parts: list[Part] = field(default_factory=list)

    def render_html(self) -> str:
        """Return the page as self-contained HTML."""
        parts = [part for part in self.parts if not isinstance(part, Table) or part.rows or part.empty_note]
        loader = FileSystemLoader(Path(__file__).parent)
        environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["format_cell"] = _format_cell
        return environment.get_template("page.html").render(page=self, parts=parts)

    def get_table_records(self) -> dict[str, list[dict[str, Cell]]]:
        """Return the rows of each non-empty table, as dictionaries by column name."""
        return {
            table.name: [dict(zip(table.header, row, strict=True)) for row in table.rows]
            for table in self._list_tables()
        }

    def render_files(self) -> dict[str, str]:
        """Return the content of each file by its name: first the HTML page, then the tables as JSON and CSV."""
        return {
            "report.html": self.render_html(),
            "report.json": json.dumps(self.get_table_records(), ensure_ascii=False, indent=2) + "\n",
            **{f"{table.name}.csv": table.render_csv() for table in self._list_tables()},
        }

    def _list_tables(self) -> list[Table]:
        return [part for part in self.parts if isinstance(part, Table) and part.rows]


def _format_cell(cell: Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, float):
        if 0 < abs(cell) < 0.001:
            return f"{cell:.4f}"
        return f"{cell:.3f}" if 0 < abs(cell) < 0.1 else f"{cell:,.2f}"
    return f"{cell:,}" if isinstance(cell, int) else cell
