"""Long recordings with time-aligned annotations: ELAN, Praat, subtitles, Audacity labels, Transcriber and CHAT."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from buzzasr.corpus.marks import Context, MarkFilter
from buzzasr.corpus.options import ReadOptions, list_patterns
from buzzasr.corpus.readers import sidecar
from buzzasr.corpus.readers.audacity import is_label_file, read_labels
from buzzasr.corpus.readers.base import AnnotationFile, CorpusSource, Interval, ParsedCorpus, format_list, parse_locale
from buzzasr.corpus.readers.chat import read_chat
from buzzasr.corpus.readers.child_tiers import resolve_child_tiers
from buzzasr.corpus.readers.elan_export import is_export_file, read_export
from buzzasr.corpus.readers.subtitles import read_subtitles
from buzzasr.corpus.readers.textgrid import read_textgrid
from buzzasr.corpus.readers.times import flag_overlaps
from buzzasr.corpus.readers.transcriber import read_transcriber
from buzzasr.corpus.types import Fault, Utterance
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import SPOKEN_CHARACTER, fold_name
from buzzasr.transcripts.elan import ElanDocument
from buzzasr.transcripts.index import find_checksums, find_recording, read_index
from buzzasr.transcripts.media_search import MediaSearch, MissingRecordingError, parse_link
from buzzasr.transcripts.tiers import TIER_PREFIX, parse_channel
from buzzasr.transcripts.types import matches_tier
from buzzasr.utils.logging import log

_SUBTITLE_NAME = re.compile(r"(?P<name>.+)\.(?P<locale>[a-z]{2,3}(?:[-_]\w+)*)")
_MAX_ADJACENT_GAP_SECONDS = 0.05
# An interval that starts further before its recording has probably lost words.
_MAX_EARLY_START_SECONDS = 0.5

SUBTITLE_SUFFIXES = (".srt", ".vtt")
_NAMED_TIER_SUFFIXES = (".eaf", ".textgrid")
_SPEAKER_TIER_SUFFIXES = (".trs", ".cha")
SUFFIXES = (*_NAMED_TIER_SUFFIXES, *_SPEAKER_TIER_SUFFIXES, *SUBTITLE_SUFFIXES)
"""Audacity labels and ELAN's export have no suffix of their own."""


class _Row(NamedTuple):
    utterance: Utterance
    context: Context


def read_corpus(source: CorpusSource) -> ParsedCorpus | None:
    text_paths = source.list_documents(*sidecar.SUFFIXES)
    paths = _select_subtitles(source.list_documents(*SUFFIXES), source.language)
    # Beside annotation files, an export only repeats them.
    label_paths = [path for path in text_paths if is_label_file(path) or (not paths and is_export_file(path))]
    if not paths and not label_paths:
        return None
    # Of two files that hold one transcript, the first is read. Subtitles have the least exact times.
    paths.sort(key=lambda path: path.suffix.lower() in SUBTITLE_SUFFIXES)
    search = MediaSearch(source.root)
    if paths:
        # Beside annotation files, labels that have no recording are notes.
        label_paths = [path for path in label_paths if _has_recording(path, search)]
    rows_by_recording = _read_rows(source, paths + label_paths, search)
    texts = [row.utterance.text for _, rows in rows_by_recording for row in rows if not row.utterance.is_unchecked]
    mark_filter = MarkFilter(texts, source.options)
    parsed = ParsedCorpus()
    for path, rows in rows_by_recording:
        utterances = [
            utterance if utterance.is_unchecked else mark_filter.clean_utterance(utterance, context)
            for utterance, context in rows
        ]
        parsed.splits[source.get_directory_split(path) or "train"] += flag_overlaps(utterances)
    mark_filter.log_summary()
    if not paths:
        _add_plain_transcripts(parsed, source, set(text_paths) - set(label_paths))
    return parsed


def _select_subtitles(paths: list[Path], language: str) -> list[Path]:
    """Return `paths` without talk.en.srt, if the subtitles of `talk` exist in `language` too."""
    languages = {}
    for path in paths:
        if path.suffix.lower() in SUBTITLE_SUFFIXES and (match := _SUBTITLE_NAME.fullmatch(path.stem)):
            languages[path] = path.parent / match["name"], parse_locale(match["locale"])
    matched_names = {name for name, code in languages.values() if code == language}
    foreign_paths = [path for path, (_, code) in languages.items() if code not in (None, language)]
    translations = {path for path in foreign_paths if languages[path][0] in matched_names}
    if translations:
        log.info("Not read, because the subtitles exist in %s too: %s.", language, format_list(sorted(translations)))
    if other_paths := [path for path in foreign_paths if path not in translations]:
        log.warning("Read as %s, though named for another language: %s.", language, format_list(other_paths))
    return [path for path in paths if path not in translations]


def _has_recording(path: Path, search: MediaSearch) -> bool:
    try:
        if search.find_by_stem(path):
            return True
    except MissingRecordingError:
        # Several recordings match. Each row of the file reports that as its fault.
        return True
    log.warning("Skipping the labels in %s, since no recording has its name.", path)
    return False


def _read_rows(source: CorpusSource, paths: list[Path], search: MediaSearch) -> list[tuple[Path, list[_Row]]]:
    """Return the rows of each recording in order of time, with the file that annotates it."""
    patterns = list_patterns(source.options.get("tier", ()))
    speaker_tier = source.options.get("speaker_column", "speaker")
    tier_names: dict[str, None] = {}
    results: dict[Path, tuple[Path, list[_Row]]] = {}
    for path in paths:
        recording = AnnotatedRecording(path, source.options, search)
        tier_names |= dict.fromkeys(recording.tiers)
        selected_tiers = select_tiers(recording, patterns, speaker_tier)
        if not selected_tiers:
            log.warning("Skipping %s, which has no text%s.", path, " in the tiers named" if patterns else "")
        rows_by_audio: dict[Path, list[_Row]] = defaultdict(list)
        for tier in selected_tiers:
            rows = list(_create_rows(source, recording, tier, selected_tiers, speaker_tier))
            audio = rows[0].utterance.audio
            # Files whose recordings are missing must not be treated as annotations of the same one.
            rows_by_audio[audio.resolve() if audio.is_file() else path / audio.name] += rows
        for audio, rows in rows_by_audio.items():
            rows.sort(key=lambda row: row.utterance.offset or 0)
            first_path, first_rows = results.setdefault(audio, (path, rows))
            if first_path != path and recording.has_statuses and _is_untouched(first_rows) and not _is_untouched(rows):
                log.info("Skipping %s, which is unchecked machine text, since %s is not.", first_path, path)
                results[audio] = path, rows
            elif first_path != path:
                _check_duplicate(path, rows, first_path, first_rows)
    for pattern in patterns:
        if not any(matches_tier(name, pattern) for name in tier_names):
            names = format_list(tier_names)
            raise BuzzError(f"{source.path} has no tier like {pattern!r}. Give --tier one of: {names}.")
    return list(results.values())


def _create_rows(
    source: CorpusSource, recording: AnnotatedRecording, tier: str, selected_tiers: list[str], speaker_tier: str
) -> Iterator[_Row]:
    path = recording.path
    media_fault = None
    try:
        audio, origin = recording.find_media(tier, selected_tiers)
    except MissingRecordingError as error:
        audio = error.expected_path
        origin = 0.0
        media_fault = ("missing audio", str(error))
    speakers = {
        (interval.start, interval.end): interval.text
        for name, intervals in recording.tiers.items()
        if fold_name(name) == fold_name(speaker_tier)
        for interval in intervals
    }
    default_speaker = tier if len(selected_tiers) > 1 else None
    intervals = sorted(recording.tiers[tier], key=lambda interval: interval.start)
    for index, interval in enumerate(intervals):
        location = f"line {interval.line}" if interval.line else f"tier {tier}, {interval.start:.2f} s"
        start = max(0.0, origin + interval.start)
        speaker = interval.speaker or speakers.get((interval.start, interval.end)) or default_speaker
        utterance = source.create_utterance(
            audio,
            interval.text,
            f"{path}, {location}",
            # Channel 1 of two recordings is not one person.
            speaker=None if parse_channel(speaker) else speaker,
            channel=parse_channel(speaker) or parse_channel(tier),
            offset=round(start, 6),
            duration=round(max(0.0, origin + interval.end - start), 6),
            dropped_marks=interval.dropped_marks,
            fault=interval.fault or _check_times(interval, origin) or media_fault,
            is_unchecked=interval.is_unchecked,
        )
        yield _Row(utterance, _get_context(path, intervals, index))


def _check_times(interval: Interval, origin: float) -> Fault | None:
    if interval.end < interval.start:
        return "no times", f"it ends at {interval.end:g} s, and starts at {interval.start:g} s. Correct the times."
    if interval.end == interval.start:
        return "no times", "it has no interval of its own. Align it, or use its parent tier."
    if origin + interval.start < -_MAX_EARLY_START_SECONDS or origin + interval.end <= 0:
        return "outside the recording", f"it starts at {interval.start:g} s. Make the times relative to the audio."
    return None


def _get_context(path: Path, intervals: list[Interval], index: int) -> Context:
    if path.suffix.lower() in SUBTITLE_SUFFIXES:
        return Context.SUBTITLE
    neighbourhood = intervals[max(0, index - 1) : index + 2]
    gaps = (later.start - earlier.end for earlier, later in pairwise(neighbourhood))
    is_adjacent = any(gap <= _MAX_ADJACENT_GAP_SECONDS for gap in gaps)
    return Context.ADJACENT_INTERVAL if is_adjacent else Context.ISOLATED_INTERVAL


def _is_untouched(rows: list[_Row]) -> bool:
    return all(row.utterance.is_unchecked for row in rows)


def _check_duplicate(path: Path, rows: list[_Row], first_path: Path, first_rows: list[_Row]) -> None:
    """Refuse a second file for one recording, unless it is a label track, unchecked or has the same text."""
    audio = rows[0].utterance.audio
    if _join_letters(rows) == _join_letters(first_rows):
        log.info("Skipping %s, which has the same text as %s.", path, first_path)
    elif _is_untouched(rows):
        log.info("Skipping %s, which is unchecked machine text, since %s annotates %s.", path, first_path, audio)
    elif path.suffix.lower() in sidecar.SUFFIXES and first_path.suffix.lower() in SUFFIXES:
        log.warning("Skipping the labels in %s, since %s annotates %s.", path, first_path, audio)
    else:
        raise BuzzError(f"{first_path} and {path} both annotate {audio}. Name only the files to use.")


def _join_letters(rows: list[_Row]) -> str:
    return "".join(letter for row in rows for letter in SPOKEN_CHARACTER.findall(row.utterance.text))


def _add_plain_transcripts(parsed: ParsedCorpus, source: CorpusSource, text_paths: set[Path]) -> None:
    """Add the recordings that have a plain transcript, in a directory where others have labels."""
    if not (plain_corpus := sidecar.read_files(source, sorted(text_paths))):
        return
    audio_paths = {utterance.audio for utterances in parsed.splits.values() for utterance in utterances}
    labelled_audio = set(map(Path.resolve, audio_paths))
    for split, utterances in plain_corpus.splits.items():
        parsed.splits[split] += [row for row in utterances if row.text and row.audio.resolve() not in labelled_audio]


class AnnotatedRecording:
    def __init__(self, path: Path, options: ReadOptions, search: MediaSearch) -> None:
        self.path = path
        self._search = search
        self._document = ElanDocument.read(path) if path.suffix.lower() == ".eaf" else None
        content = _convert_document(self._document) if self._document else _parse_file(path, options)
        self._media_name = content.media_name
        tiers = _remove_empty(content.tiers)
        is_subtitles = path.suffix.lower() in SUBTITLE_SUFFIXES
        resolved = None if is_subtitles else resolve_child_tiers(tiers, find_checksums(path))
        self.has_statuses = content.has_statuses or resolved is not None
        """Whether it is known which of its text a model wrote."""
        self.tiers = _remove_empty(resolved.text_tiers) if resolved else tiers
        """Without empty intervals and tiers, and without `child_tiers`."""
        self.child_tiers = resolved.child_tiers if resolved else {}
        """The words, confidences, statuses and speakers that buzzasr wrote."""

    def find_media(self, tier: str, selected_tiers: Sequence[str]) -> tuple[Path, float]:
        """Return the recording of `tier`, and the second in it at which the file's times start."""
        if self._document:
            try:
                return self._document.find_media(tier, self._search, selected_tiers)
            except MissingRecordingError:
                # The index of `transcribe` holds one recording, which fits only a document with one link.
                if self._document.count_links() > 1 or not find_recording(self.path):
                    raise
        if link := find_recording(self.path):
            return link.audio, link.offset
        if self._media_name and (audio := self._search.find_linked(self.path, self._media_name)):
            return audio, 0.0
        if audio := self._search.find_by_stem(self.path):
            return audio, 0.0
        name = parse_link(self._media_name).name if self._media_name else self.path.stem
        raise MissingRecordingError(
            f"No audio or video file named {name} was found for {self.path}. Put it in the same directory.",
            self.path.parent / name,
        )


def select_tiers(recording: AnnotatedRecording, patterns: list[str], speaker_tier: str) -> list[str]:
    """Return the tiers that hold the transcript. `patterns` are the values of --tier."""
    path = recording.path
    tiers = recording.tiers
    suffix = path.suffix.lower()
    has_named_tiers = suffix in _NAMED_TIER_SUFFIXES or (suffix not in SUFFIXES and is_export_file(path))
    if patterns and (has_named_tiers or suffix in _SPEAKER_TIER_SUFFIXES):
        return [name for name in tiers if any(matches_tier(name, pattern) for pattern in patterns)]
    if not has_named_tiers or len(tiers) < 2:
        return list(tiers)
    names = [name for name in tiers if fold_name(name) != fold_name(speaker_tier)]
    if len(names) == 1:
        return names
    # These are the tiers that `transcribe` writes, in a new file and in its copy of an ELAN document.
    if set(names) == {"segments", "words"}:
        return ["segments"]
    recognised_tiers = [name for name in names if name.startswith(TIER_PREFIX)]
    is_own_file = recording.has_statuses or path.name in read_index(path.parent)
    if recognised_tiers == names or (recognised_tiers and is_own_file):
        log.info("Reading the tiers that `transcribe` added to %s: %s.", path, ", ".join(recognised_tiers))
        return recognised_tiers
    examples = "".join(
        f"\n  {name}: {len(tier)} annotations, such as {tier[0].text[:60]!r}" for name, tier in tiers.items()
    )
    raise BuzzError(
        f"{path} has several tiers. Name those with the transcript by --tier, which takes patterns:{examples}"
    )


def _parse_file(path: Path, options: ReadOptions) -> AnnotationFile:
    match path.suffix.lower():
        case ".textgrid":
            return read_textgrid(path)
        case ".trs":
            return read_transcriber(path)
        case ".cha":
            return read_chat(path, options.get("keep_marks", False))
        case ".srt" | ".vtt":
            return read_subtitles(path, options)
        case _ if is_export_file(path):
            return read_export(path, options)
        case _:
            return read_labels(path)


def _convert_document(document: ElanDocument) -> AnnotationFile:
    tiers = document.read_annotations()
    return AnnotationFile({name: [Interval(**vars(item)) for item in tier] for name, tier in tiers.items()})


def _remove_empty(tiers: Mapping[str, Sequence[Interval]]) -> dict[str, list[Interval]]:
    return {name: kept for name, intervals in tiers.items() if (kept := list(filter(_has_content, intervals)))}


def _has_content(interval: Interval) -> bool:
    return bool(interval.text.strip() or interval.dropped_marks or interval.fault)
