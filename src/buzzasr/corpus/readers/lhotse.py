"""Lhotse's cuts, or its supervisions with their recordings beside them."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from buzzasr.corpus.readers.base import ParsedCorpus
from buzzasr.corpus.readers.records import Record, RecordFile, Records, read_json_records
from buzzasr.corpus.readers.times import MAX_OVERLAP_SECONDS
from buzzasr.errors import BuzzError
from buzzasr.utils.io import prefix_errors

CUTS_NAME = re.compile(r"(?i)(?<![a-z])cuts")

_MAX_TRUNCATION_SECONDS = 0.25


def is_record(record: Record) -> bool:
    if "audio_filepath" in record:
        return False
    if any(isinstance(record.get(name), list) for name in ("supervisions", "tracks")):
        return True
    return {"id", "recording_id", "start", "duration"} <= record.keys() and isinstance(record["duration"], int | float)


def flatten_records(file: RecordFile, parsed: ParsedCorpus) -> RecordFile:
    return replace(file, read=partial(_read_supervisions, file, parsed), options={}, can_overlap=True)


def _read_supervisions(file: RecordFile, parsed: ParsedCorpus) -> Records:
    recordings: dict[str, Record] = {}
    seen_keys: set[Hashable] = set()
    for origin, record in file.read():
        with prefix_errors(origin):
            try:
                if "recording_id" in record:
                    recordings = recordings or _read_recordings(file.path)
                    rows = [_convert_supervision(record, recordings[record["recording_id"]], 0)]
                else:
                    rows = list(_convert_cut(record))
            except (KeyError, TypeError, AttributeError, ValueError, IndexError, OverflowError) as error:
                raise BuzzError(f"not a valid Lhotse record ({error!r}). Export it with its recordings.") from error
        if not rows:
            parsed.exclude_row(origin, "not transcribed", "the cut has no supervision.")
        truncated_rows = [row for row in rows if row["is_truncated"]]
        for row in rows:
            # Every cut that a supervision overlaps holds a copy of it.
            if (key := tuple(map(str, row.values()))) in seen_keys:
                continue
            seen_keys.add(key)
            if row["is_truncated"]:
                parsed.exclude_row(origin, "truncated supervision", "part of its speech is outside the audio file.")
            elif any(_measure_overlap(row, other) > MAX_OVERLAP_SECONDS for other in truncated_rows):
                parsed.exclude_row(origin, "overlapping speech", "it overlaps a truncated supervision of the same cut.")
            else:
                yield origin, {name: value for name, value in row.items() if name != "is_truncated"}


def _measure_overlap(first: Record, second: Record) -> float:
    if any(first[name] != second[name] for name in ("audio_filepath", "audio_channel")):
        return 0.0
    end = min(row["offset"] + row["duration"] for row in (first, second))
    return float(end - max(first["offset"], second["offset"]))


def _read_recordings(supervisions: Path) -> dict[str, Record]:
    path = supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))
    if path == supervisions or not path.is_file():
        raise BuzzError("supervisions need their recordings. Name both files identically except for those words.")
    return {record["id"]: record for _, record in read_json_records(path)}


def _convert_cut(cut: Record) -> Iterator[Record]:
    if (kind := cut.get("type", "MonoCut")) not in ("MonoCut", "MultiCut", "Cut"):
        raise BuzzError(f"a {kind} cannot be read. Export plain cuts of files.")
    for supervision in cut["supervisions"]:
        inherited = {"channel": cut.get("channel")}
        row = _convert_supervision(inherited | supervision, cut["recording"], float(cut.get("start") or 0))
        yield {**row, "_skipme": (cut.get("custom") or {}).get("_skipme")}


def _convert_supervision(supervision: Record, recording: Record, cut_start: float) -> Record:
    if transforms := {transform["name"] for transform in recording.get("transforms") or []} - {"Resample"}:
        raise BuzzError(f"its recording is changed by {min(transforms)}. Export cuts without augmentation.")
    channel = supervision.get("channel") or 0
    channels = channel if isinstance(channel, list) else [channel]
    sources = recording["sources"]
    source = next((source for source in sources if channels[0] in source["channels"]), sources[0])
    if source["type"] != "file":
        raise BuzzError(f"its audio is of the type {source['type']}, and only files are read. Save the audio as files.")
    selects_channel = len(channels) == 1 and len(source["channels"]) > 1
    # A supervision's start is relative to its cut, and is negative if it starts before the cut.
    start = round(cut_start + float(supervision.get("start") or 0), 6)
    duration = float(supervision["duration"])
    end = start + duration
    missing_seconds = max(-start, end - float(recording.get("duration") or end))
    is_truncated = missing_seconds > _MAX_TRUNCATION_SECONDS
    return {
        "audio_filepath": source["source"],
        "text": supervision.get("text"),
        "offset": start if is_truncated else max(0.0, start),
        "duration": duration,
        "speaker": supervision.get("speaker"),
        "language": supervision.get("language"),
        "audio_channel": source["channels"].index(channels[0]) + 1 if selects_channel else None,
        "is_truncated": is_truncated,
    }
