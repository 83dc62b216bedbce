"""Read a timed transcript whole, with its unchecked text, word times and speakers, and without its audio."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from buzzasr.audio import is_media
from buzzasr.corpus.readers import annotated, manifest, sidecar, spreadsheet
from buzzasr.corpus.readers.annotated import AnnotatedRecording, select_tiers
from buzzasr.corpus.readers.audacity import is_label_file
from buzzasr.corpus.readers.base import CorpusSource, ParsedCorpus, format_list
from buzzasr.corpus.readers.columns import find_columns
from buzzasr.corpus.readers.elan_export import is_export_file
from buzzasr.corpus.readers.record_parser import parse_span
from buzzasr.corpus.readers.records import UNCHECKED_FIELD, Record, RecordFile, format_cell
from buzzasr.corpus.readers.segments import read_segment_rows
from buzzasr.corpus.readers.tables import SUFFIXES as TABLE_SUFFIXES
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.index import RecordingLink, find_recording
from buzzasr.transcripts.media_search import MediaSearch
from buzzasr.transcripts.tiers import SINGLE_TIER, TIER_PREFIX, AnnotationIndex, name_child_tier
from buzzasr.transcripts.types import Segment, Word
from buzzasr.transcripts.word_times import UNKNOWN_CONFIDENCE, estimate_word_times
from buzzasr.utils.io import prefix_errors
from buzzasr.utils.logging import log


@dataclass(frozen=True)
class RecordingTranscript:
    name: str
    """The stem of its file or, if that has several recordings, of its recording."""
    audio: Path | None
    """It need not exist. None if the file names no recording, or if the speakers have different ones."""
    segments: list[Segment]
    """In order of time, which is that of `audio` if there is one."""


def read_transcripts(path: Path, tier_patterns: Sequence[str], search: MediaSearch) -> list[RecordingTranscript]:
    """Return the transcript of each recording in `path`. Only a table or a JSON Lines file can have several."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise BuzzError(f"{path} is not a file. Check the path.")
    if suffix in annotated.SUFFIXES or (suffix in sidecar.SUFFIXES and (is_label_file(path) or is_export_file(path))):
        return [_read_annotations(AnnotatedRecording(path, {}, search), list(tier_patterns))]
    source = CorpusSource(path, "", path.stem, {})
    if path.name.lower().endswith(manifest.SUFFIXES):
        return _read_tables(path, [manifest.open_file(source, path)])
    if suffix in TABLE_SUFFIXES and (files := spreadsheet.open_files(source, path)):
        return _read_tables(path, files)
    raise BuzzError(
        f"{path} is not a transcript with times. Give ELAN, Praat, subtitles, labels, or a table with the columns "
        "file, start, end and text. For plain text, use `buzzasr data align`."
    )


def _read_annotations(recording: AnnotatedRecording, patterns: list[str]) -> RecordingTranscript:
    path = recording.path
    tiers = select_tiers(recording, patterns, "speaker")
    if recording.tiers and not tiers:
        raise BuzzError(f"{path} has no tier like {patterns[0]!r}. Give --tier one of: {format_list(recording.tiers)}.")
    links: set[RecordingLink] = set()
    try:
        links = {RecordingLink(*recording.find_media(tier, tiers)) for tier in tiers or [""]}
    except BuzzError as error:
        log.warning("%s It is converted without a link to its recording.", error)
    segments = [segment for tier in tiers for segment in _convert_tier(recording, tier, len(tiers) > 1)]
    return _create_transcript(path, path.stem, links.pop() if len(links) == 1 else None, segments)


def _convert_tier(recording: AnnotatedRecording, tier: str, has_other_tiers: bool) -> Iterator[Segment]:
    # Without statuses, as in the files of 0.5.0, `words` is not recognised as a child tier.
    children = recording.child_tiers or (recording.tiers if tier == SINGLE_TIER else {})
    word_index, confidence_index, speaker_index = (
        AnnotationIndex(children.get(name_child_tier(kind, tier), [])) for kind in ("words", "confidence", "speaker")
    )
    default_speaker = tier.removeprefix(f"{TIER_PREFIX}-") if has_other_tiers else None
    for interval in recording.tiers[tier]:
        span = interval.start, interval.end
        words = [
            Word(word.start, word.end, word.text, UNKNOWN_CONFIDENCE) for word in word_index.find_annotations(*span)
        ]
        confidence = _parse_confidence(next(iter(confidence_index.find_texts(*span)), None))
        speaker = interval.speaker or next(iter(speaker_index.find_texts(*span)), default_speaker)
        yield Segment(*span, interval.text, confidence, words, speaker, is_checked=not interval.is_unchecked)


def _read_tables(path: Path, files: Sequence[RecordFile]) -> list[RecordingTranscript]:
    segments_by_file = defaultdict(list)
    for file in files:
        for origin, row in read_segment_rows(file, ParsedCorpus()):
            columns = find_columns(row, file.options)
            cells = {role: row[name] for role, name in columns.items()}
            with prefix_errors(origin):
                start, duration = parse_span(cells, columns, file.decimal_comma)
                if start is None or duration is None or "text" not in cells:
                    raise BuzzError("it is not a timed segment. Give it a start, an end and a text.")
                words = _parse_words(row.get("words"))
            segment = Segment(
                start,
                start + duration,
                format_cell(cells["text"]),
                _parse_confidence(row.get("confidence")),
                words,
                speaker=format_cell(cells.get("speaker") or row.get("tier")) or None,
                is_checked=not row.get(UNCHECKED_FIELD),
            )
            segments_by_file[format_cell(cells.get("audio"))].append(segment)
    transcripts = []
    for name, segments in segments_by_file.items() or [("", [])]:
        stem = PureWindowsPath(name).stem if len(segments_by_file) > 1 and name else path.stem
        link = RecordingLink(Path(name)) if is_media(name) else None
        with suppress(BuzzError):
            link = find_recording(path, name) or link
        transcripts.append(_create_transcript(path, stem, link, segments))
    return transcripts


def _parse_words(value: Any) -> list[Word]:
    def parse_word(word: Record) -> Word:
        confidence = _parse_confidence(word.get("confidence"))
        text = str(word.get("text", word.get("word", "")))
        return Word(
            float(word["start"]), float(word["end"]), text, UNKNOWN_CONFIDENCE if confidence is None else confidence
        )

    try:
        return list(map(parse_word, value)) if isinstance(value, list) else []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BuzzError('one of its "words" is not an object with a start and an end. Correct or remove it.') from error


def _parse_confidence(value: object) -> float | None:
    with suppress(ValueError):
        if 0 <= (confidence := float(str(value).replace(",", "."))) <= 1:
            return confidence
    return None


def _create_transcript(
    path: Path, name: str, link: RecordingLink | None, segments: list[Segment]
) -> RecordingTranscript:
    offset = link.offset if link else 0.0
    results = []
    untimed_count = 0
    for segment in segments:
        start = max(0.0, round(offset + segment.start, 3))
        end = round(offset + segment.end, 3)
        if end <= start:
            untimed_count += 1
        elif text := normalize_whitespace(segment.text):
            words = [replace(word, start=offset + word.start, end=offset + word.end) for word in segment.words]
            # The model's confidence says nothing about a person's text.
            confidence = None if segment.is_checked else segment.confidence
            result = replace(segment, start=start, end=end, text=text, confidence=confidence)
            results.append(replace(result, words=estimate_word_times(result, words) if words else []))
    if untimed_count:
        log.warning("%s: %d annotations have no duration, and are left out. Align them.", path, untimed_count)
    return RecordingTranscript(name, link.audio if link else None, sorted(results, key=lambda segment: segment.start))
