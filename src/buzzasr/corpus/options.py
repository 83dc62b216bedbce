"""The keyword options of every function that reads a corpus. docs/data.md describes them."""

from collections.abc import Sequence
from typing import TypedDict

from buzzasr.errors import BuzzError

MAX_LOST_PERCENT = 5.0
"""The default of `max_lost`: the percentage of rows that validation may reject."""


class ReadOptions(TypedDict, total=False):
    tier: str | Sequence[str]
    channel: int
    audio_column: str
    text_column: str
    speaker_column: str
    keep_marks: bool
    spoken_mark: str | Sequence[str]
    drop_mark: str | Sequence[str]
    max_hours: float
    max_common_voice_hours: float
    max_test: int
    data_seed: int


def validate_options(options: ReadOptions) -> None:
    """Raise `BuzzError` for an unknown option, or for a cap or channel that is not a positive number."""
    known_names = ReadOptions.__annotations__.keys()
    if unknown_names := options.keys() - known_names:
        raise BuzzError(f"There is no option {min(unknown_names)!r}. For corpora, use: {', '.join(known_names)}.")
    for name, value in options.items():
        if name.startswith(("max_", "channel")) and not (isinstance(value, int | float) and value > 0):
            raise BuzzError(f"--{name.replace('_', '-')} is {value!r}. Give a number above 0.")


def list_patterns(patterns: str | Sequence[str]) -> list[str]:
    """Return the values of a repeatable option, which Python callers may give as one string."""
    return [patterns] if isinstance(patterns, str) else list(patterns)
