"""Parse and check the times of utterances: their notation, their unit, their reference point and their overlaps."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from buzzasr.corpus.marks import has_no_speech
from buzzasr.corpus.splitting import probe_duration
from buzzasr.corpus.types import Utterance
from buzzasr.errors import BuzzError
from buzzasr.utils.logging import log

MAX_OVERLAP_SECONDS = 0.25

_CLOCK = re.compile(r"(?:([0-9]{1,4}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")
_THOUSANDS_SEPARATED = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_MAX_SECONDS = 1e10
_PROBED_FILE_COUNT = 16
_MIN_OFFSET_SECONDS = 0.5
_MAX_PADDING_SECONDS = 1.0
# No utterance lasts this many seconds, and nearly every one lasts this many milliseconds.
_MIN_MILLISECONDS = 300


def parse_seconds(value: object, name: str, decimal_comma: bool = True) -> float:
    """Parse a number of seconds or a clock time. `name` is for errors; `decimal_comma` permits 1,250 for 1.25."""
    raw_value = str(value).strip()
    if clock := _CLOCK.fullmatch(raw_value):
        return round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")), 6)
    if not decimal_comma and _THOUSANDS_SEPARATED.fullmatch(raw_value):
        raise BuzzError(
            f'"{name}" is {raw_value}, where the comma could mark decimals or thousands. Use a point, or none.'
        )
    try:
        seconds = float(raw_value.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < _MAX_SECONDS:
        raise BuzzError(f'"{name}" is {raw_value[:50]!r}. Give seconds as a number, such as 2.5, or as 0:01:02.5.')
    return seconds


def check_time_units(utterances: list[Utterance]) -> None:
    """Refuse a table of which most rows have times in a smaller unit, since every row would be lost."""
    long_rows = [row for row in utterances if row.offset is not None and (row.duration or 0) >= _MIN_MILLISECONDS]
    if 2 * len(long_rows) <= len(utterances):
        return
    row = long_rows[len(long_rows) // 2]
    seconds = probe_duration(row.audio)
    if seconds and (row.duration or 0) > 2 * seconds:
        raise BuzzError(
            f"{row.origin}: it lasts {row.duration:g} s, but {row.audio} has {seconds:.1f} s. If the times are "
            "milliseconds, end their columns' names in _ms, as in start_ms. Convert samples or frames to seconds."
        )


def remove_source_times(utterances: list[Utterance]) -> list[Utterance]:
    """Clear the offsets if most sampled files last `duration`, and so are too short to contain their spans.

    The duration stays, so a row whose file is not such a clip is reported as having the wrong duration.
    """
    row_counts = Counter(utterance.audio for utterance in utterances)

    def has_unshared_file(utterance: Utterance) -> bool:
        return utterance.offset is not None and bool(utterance.duration) and row_counts[utterance.audio] == 1

    candidates = [row for row in utterances if has_unshared_file(row) and (row.offset or 0) >= _MIN_OFFSET_SECONDS]
    sample = candidates[:: 1 + len(candidates) // _PROBED_FILE_COUNT]
    clips = list(filter(_is_already_cut, sample))
    if 2 * len(clips) <= len(sample):
        return utterances
    log.info("The audio is already cut to its start and end, as at %s, so each file is used whole.", clips[0].origin)
    return [replace(row, offset=None) if has_unshared_file(row) else row for row in utterances]


def _is_already_cut(utterance: Utterance) -> bool:
    if (seconds := probe_duration(utterance.audio)) is None:
        return False
    difference = abs(seconds - (utterance.duration or 0))
    return difference < min(_MAX_PADDING_SECONDS, (utterance.offset or 0) / 2)


def flag_overlaps(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Give a fault to both utterances of each overlap, since neither transcript has all the words of its audio.

    `utterances` are those of one recording, sorted by offset. Those of different channels do not overlap.
    """
    results = list(utterances)
    latest_by_channel: dict[int | None, tuple[float, int]] = {}
    for index, utterance in enumerate(utterances):
        if has_no_speech(utterance):
            continue
        latest_end, latest_index = latest_by_channel.get(utterance.channel, (0.0, 0))
        start = utterance.offset or 0
        end = start + (utterance.duration or 0)
        if min(end, latest_end) - start > MAX_OVERLAP_SECONDS:
            for flagged_index, other_index in ((index, latest_index), (latest_index, index)):
                other_origin = utterances[other_index].origin
                detail = f"it overlaps {other_origin}. If each speaker has a channel, give one tier and --channel."
                fault = results[flagged_index].fault or ("overlapping speech", detail)
                results[flagged_index] = replace(results[flagged_index], fault=fault)
        if end >= latest_end:
            latest_by_channel[utterance.channel] = end, index
    return results
