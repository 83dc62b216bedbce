"""Audacity label tracks: a start, an end and a label on each line, separated by tabs."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from buzzasr.corpus.readers.base import AnnotationFile, Interval
from buzzasr.errors import BuzzError
from buzzasr.utils.io import read_lines

_HEAD_BYTES = 1024
# Audacity writes the decimal separator of the user's locale.
_TIME = r" *(-?\d{1,10}(?:[.,]\d+)?(?:[eE][-+]?\d{1,2})?) *"
_LABEL = re.compile(rf"{_TIME}\t{_TIME}(?:\t([^\t]*))?\s*")


def is_label_file(path: Path) -> bool:
    """Return whether the file starts with a label, and has decimal times, which a table of numbered rows has not."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).decode("ascii", "replace")
        matches = [_LABEL.match(line) for line in head.strip().splitlines()]
        if matches and matches[0]:
            return any(not (match[1] + match[2]).isdecimal() for match in matches if match)
    return False


def read_labels(path: Path) -> AnnotationFile:
    intervals = []
    for line_number, line in read_lines(path):
        # A line that starts with a backslash gives the frequency range of the label before it.
        if not line.strip() or line.startswith("\\"):
            continue
        if not (match := _LABEL.fullmatch(line)):
            raise BuzzError(
                f"{path}, line {line_number}: {line[:60]!r} is not an Audacity label. "
                "Give a start and an end in seconds and one text, separated by tabs."
            )
        start, end = (float(time.replace(",", ".")) for time in match.group(1, 2))
        intervals.append(Interval(start, end, match[3] or "", line=line_number))
    return AnnotationFile({"labels": intervals})
