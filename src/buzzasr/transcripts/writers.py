"""Render a transcription in each output format."""

import csv
import io
import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.transcripts.elan import ElanDocument
from buzzasr.transcripts.index import is_elan
from buzzasr.transcripts.status import (
    compute_checksum,
    format_checksums,
    format_status,
    list_checksums,
    parse_checksums,
)
from buzzasr.transcripts.subtitles import build_cues, build_labels, build_subrip_cues, format_subrip, format_webvtt
from buzzasr.transcripts.tiers import (
    SINGLE_TIER,
    TIER_PREFIX,
    AnnotationIndex,
    build_text_tiers,
    clip_words,
    name_child_tier,
)
from buzzasr.transcripts.types import Segment, Transcript, Transcription
from buzzasr.utils.io import format_json_line

STANDARD_INPUT = "-"
SUFFIXES = {name: f".{name}" for name in ("txt", "jsonl", "srt", "vtt", "tsv", "eaf")} | {"textgrid": ".TextGrid"}
MULTI_RECORDING_FORMATS = ("txt", "jsonl", "tsv")
"""The formats that can contain several recordings."""
TSV_HEADER = "file\tstart\tend\tconfidence\ttext\tspeaker\tstatus\n"

_ESCAPED_SEPARATORS = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


def check_output_format(format: str) -> None:
    if format not in SUFFIXES:
        raise BuzzError(f"There is no format {format!r}. Use one of: {', '.join(SUFFIXES)}.")


def list_output_formats(format: str | Iterable[str]) -> list[str]:
    """Return the distinct names in `format`. Raises `BuzzError` if one is unknown, or if there is none."""
    formats = list(dict.fromkeys([format] if isinstance(format, str) else format))
    if not formats:
        raise BuzzError("format is empty. Give at least one, such as 'txt'.")
    for name in formats:
        check_output_format(name)
    return formats


def render_transcription(result: Transcription, format: str, output_directory: Path = Path()) -> str:
    """Return the file content for `result` in `format`. Links to the recording are relative to `output_directory`."""
    writers: dict[str, Callable[[], str]] = {
        "txt": lambda: _render_text(result),
        "jsonl": lambda: _render_json(result),
        "srt": lambda: format_subrip(result.segments, result.duration),
        "vtt": lambda: format_webvtt(result.segments, result.duration),
        "tsv": lambda: _render_tsv(result),
        "textgrid": lambda: _render_textgrid(result),
        "eaf": lambda: _render_elan(result, output_directory),
    }
    return writers[format]()


def render_named_text(result: Transcription) -> str:
    """Return the plain text with the file's path and a tab before each line, for a list of several recordings."""
    name = result.file.translate(_ESCAPED_SEPARATORS)
    return "".join(f"{name}\t{line}\n" for line in _render_text(result).removesuffix("\n").split("\n"))


def render_file_status(result: Transcription, format: str) -> str:
    """Return the status of all unchecked text, in the units into which `format` divides it."""
    segments = result.segments
    if format in ("srt", "vtt"):
        segments = [cue.segment for cue in (build_subrip_cues if format == "srt" else build_cues)(segments)]
    return format_checksums(list_checksums(segments))


def _render_text(result: Transcription) -> str:
    """Return one line, or with several speakers a labelled line for each turn."""
    if not (labels := build_labels(result.segments)):
        return result.text + "\n"
    turns = groupby((segment for segment in result.segments if segment.text), lambda segment: segment.speaker)
    lines = (f"{labels.get(speaker, '')} {Transcript.from_segments(turn).text}".lstrip() for speaker, turn in turns)
    return "".join(f"{line}\n" for line in lines)


def _convert_segment(segment: Segment) -> dict[str, object]:
    words = [vars(word) | ({"confidence": None} if math.isnan(word.confidence) else {}) for word in segment.words]
    fields = {"start": segment.start, "end": segment.end, "text": segment.text, "confidence": segment.confidence}
    optional_fields = {"speaker": segment.speaker, "status": format_status(segment)}
    return fields | {name: value for name, value in optional_fields.items() if value} | {"words": words}


def _render_json(result: Transcription) -> str:
    segments = list(map(_convert_segment, result.segments))
    if len(result.tiers) > 1:
        named_segments = [(segment, name) for name, tier in result.tiers.items() for segment in tier]
        named_segments.sort(key=lambda item: item[0].start)
        segments = [_convert_segment(segment) | {"tier": name} for segment, name in named_segments]
    optional_fields = {"error": result.error, "warnings": result.warnings}
    fields = {"file": result.file, "text": result.text, "segments": segments}
    return format_json_line(fields | {name: value for name, value in optional_fields.items() if value})


def escape_spreadsheet_cell(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _render_tsv(result: Transcription) -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    file_cell = escape_spreadsheet_cell(result.file)
    for segment in result.segments:
        times = f"{segment.start:.3f}", f"{segment.end:.3f}"
        text_cells = map(escape_spreadsheet_cell, (segment.text, segment.speaker or ""))
        writer.writerow([file_cell, *times, segment.confidence, *text_cells, format_status(segment)])
    return TSV_HEADER + table.getvalue()


def _render_textgrid(result: Transcription) -> str:
    from praatio.textgrid import IntervalTier, Textgrid

    end = max(result.duration, 0.001, *(segment.end for segment in result.segments))
    grid = Textgrid(0, end)
    for name, entries in _build_textgrid_tiers(result).items():
        # Praat reads a backslash as the start of a trigraph, and this one stands for the backslash itself.
        escaped_entries = [(start, stop, text.replace("\\", "\\bs")) for start, stop, text in entries if text]
        grid.addTier(IntervalTier(name, escaped_entries, 0, end))
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "grid")
        grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
        return path.read_text("utf-8")


def _build_textgrid_tiers(result: Transcription) -> dict[str, list[tuple[float, float, str]]]:
    """Return the text tiers, then their words, their statuses and any speakers."""
    text_tiers = build_text_tiers(result, SINGLE_TIER)
    tiers = {name: [(item.start, item.end, item.text) for item in items] for name, items in text_tiers.items()}
    for name, segments in text_tiers.items():
        words = [word for segment in segments for word in clip_words(segment)]
        tiers[name_child_tier("words", name)] = [(word.start, word.end, word.text) for word in words]
    for name, segments in text_tiers.items():
        tiers[name_child_tier("status", name)] = [(item.start, item.end, format_status(item)) for item in segments]
        if speakers := [(item.start, item.end, item.speaker) for item in segments if item.speaker and item.text]:
            tiers[name_child_tier("speaker", name)] = speakers
    return tiers


def _render_elan(result: Transcription, output_directory: Path) -> str:
    if not is_elan(result.file):
        document = ElanDocument.create(None if result.file == STANDARD_INPUT else Path(result.file))
        return document.serialize_with_tiers(build_text_tiers(result, SINGLE_TIER), output_directory)
    document = ElanDocument.read(Path(result.file))
    tiers = _confirm_known_texts(build_text_tiers(result, TIER_PREFIX), document)
    return document.serialize_with_tiers(tiers, output_directory)


def _confirm_known_texts(tiers: dict[str, list[Segment]], document: ElanDocument) -> dict[str, list[Segment]]:
    """Mark a segment as checked if a person has annotated the same text at its time.

    That annotation would otherwise be taken for a copy of the machine text.
    """
    existing_tiers = document.read_annotations()
    machine_names = {name for name in existing_tiers if name == SINGLE_TIER or name.startswith(TIER_PREFIX)}
    machine_names |= {name_child_tier("words", name) for name in machine_names}
    index = AnnotationIndex([item for name in existing_tiers.keys() - machine_names for item in existing_tiers[name]])

    def confirm_segment(segment: Segment) -> Segment:
        texts = index.find_texts(segment.start, segment.end)
        earlier_checksums = {checksum for text in texts for checksum in parse_checksums(text)}
        is_known = compute_checksum(segment.text) in set(map(compute_checksum, texts)) - earlier_checksums
        return replace(segment, is_checked=True) if is_known else segment

    return {name: list(map(confirm_segment, segments)) for name, segments in tiers.items()}
