"""The record types that every corpus format is converted to."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from buzzasr.audio import Samples

SPLITS = ("train", "dev", "test")
UNCHECKED_TEXT = "unchecked machine text"

type Fault = tuple[str, str]
"""The `kind` and `detail` of a `Problem`."""


@dataclass(frozen=True, slots=True)
class Utterance:
    """One row of a corpus: an audio file, or a segment of one, with its transcript."""

    audio: Path
    text: str
    language: str
    """The `code` of a `Language`."""
    source: str
    """The name of its corpus."""
    origin: str
    """The file and line that it was read from, for messages."""
    duration: float | None = None
    offset: float | None = None
    """In seconds. Set if the utterance is a segment of a longer recording."""
    speaker: str | None = None
    channel: int | None = None
    """Counted from 1. None selects the downmix."""
    fault: Fault | None = None
    """Set by a reader to make validation reject the row."""
    dropped_marks: tuple[str, ...] = ()
    """The annotation marks that were removed from `text`, as they were written."""
    is_marked: bool = False
    """Whether `text` may still hold annotation marks. `remove_marks` clears it."""
    is_unchecked: bool = False
    """Set by a reader if `text` is machine text that nobody has edited or confirmed. No split of a `Corpus` has one."""


type Clip = tuple[Utterance, Samples]
"""An utterance with its decoded audio."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A validation finding. The field names are keys of left-out.jsonl and of `data check --json`."""

    origin: str
    kind: str
    detail: str
    left_out: bool = True
    """True if the row is rejected, and false for a warning."""


@dataclass(frozen=True, slots=True)
class TimedProblem(Problem):
    """A problem of one stretch of a recording, from `start` to `end` in seconds."""

    start: float = 0.0
    end: float = 0.0
    text: str = ""
    """The part of the transcript, if the stretch has one."""


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    start: float = 0.0
    end: float = math.inf


@dataclass(frozen=True)
class Corpus:
    """The combined, capped splits of one or more corpora."""

    splits: dict[str, list[Utterance]]
    """Has a key for every name in `SPLITS`; a split may be empty."""
    licences: dict[str, str | None]
    """The licence of each source."""
    over_caps: dict[str, int] = field(default_factory=dict)
    """The number of rows that the caps removed from each split."""
    excluded: list[Problem] = field(default_factory=list)
    """Rows that the corpus itself marks as unused, as with `_skipme`. They do not count towards `max_lost`."""
    unlabeled: list[Utterance] = field(default_factory=list)
    """The spans of train whose machine text is unchecked, without that text. They are also among `excluded`."""

    def list_unlabeled_spans(self) -> dict[Path, list[Span]]:
        """Return the sorted spans of `unlabeled` in each recording that exists. Overlapping ones are merged."""
        resolved_paths = {path: path.resolve() for path in {utterance.audio for utterance in self.unlabeled}}
        spans: dict[Path, list[Span]] = {}
        for utterance in sorted(self.unlabeled, key=lambda utterance: utterance.offset or 0.0):
            start = utterance.offset or 0.0
            end = start + (utterance.duration or math.inf)
            file_spans = spans.setdefault(resolved_paths[utterance.audio], [])
            if file_spans and start <= file_spans[-1].end:
                file_spans[-1] = Span(file_spans[-1].start, max(end, file_spans[-1].end))
            else:
                file_spans.append(Span(start, end))
        return {path: spans[path] for path in sorted(spans) if path.is_file()}
