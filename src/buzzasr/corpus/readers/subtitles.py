"""SubRip and WebVTT, reduced to the spoken words: without tags, repeated lines, dialogue dashes and speaker labels.

Subtitle libraries are not used, because they parse a malformed time line as text.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from pathlib import Path

import regex

from buzzasr.corpus.mark_labels import MarkKind, MarkPatterns, describe_ambiguity
from buzzasr.corpus.options import ReadOptions
from buzzasr.corpus.readers.base import AnnotationFile, Interval
from buzzasr.corpus.readers.times import parse_seconds
from buzzasr.errors import BuzzError
from buzzasr.text.normalization import join_texts, split_words, strip_punctuation
from buzzasr.transcripts.index import find_checksums
from buzzasr.transcripts.status import (
    find_unchecked,
    is_file_confirmed,
    merge_checksums,
    parse_checksums,
    remove_confirmation,
)
from buzzasr.utils.io import prefix_errors, read_lines
from buzzasr.utils.logging import log

_TIMES = re.compile(r"\s*([\d:.,]+)\s*-->\s*([\d:.,]+)(\s.*)?")
_POSSIBLE_TIMES = re.compile(r"\s*\d+:\d\d.*>\s*\d+:\d\d")
_VTT_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION|WEBVTT)(?:\s|$)")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?[ \t]([^<>]*)>")
_LINE_BREAK = re.compile(r"<br ?/?>|\\N", re.I)
# Only real tags match, since words can stand in angle brackets: <i think> is speech.
_STYLE = re.compile(
    r"<r[tp](?:\.[^\s<>]*)?>[^<]*|</?(?:[ibuscv]|font|lang|ruby|r[tp]|span)(?:\.[^\s<>]*)?>|"
    r"<(?:font|span) [^<>]*=[^<>]*>|<lang(?:\.[^\s<>]*)? [\w-]+>|<\d+:[\d:.]+>|\{\\[^{}]*\}|\{/?[ibu]\}",
    re.I,
)
# `transcribe` puts a word joiner after characters that SubRip players would take for markup.
_INVISIBLE = re.compile("[\u2060\u200e\u200f\u202a-\u202e]")
_ENTITY = re.compile(r"&#?\w+;")

NumberedLine = tuple[int, str]

_SPEAKER_CHANGE = regex.compile(r"(?:>>+(?!\S*[<>])|[-‐–—](?![-\d]))(?= ?\S)")
# Unicode counts Georgian letters as lower case, but names have no capitals there.
_NAME_WORD = r"[\p{Lu}\p{Lo}\p{Georgian}\p{N}#][\p{L}\p{M}\p{N}_.'’-]*"
_BRACKETED_NAME = r"\[(?P<name>[^\[\]]{1,40})\]"
# As in MAN 2 (on radio).
_BARE_NAME = rf"(?P<name>(?!\d){_NAME_WORD}(?: {_NAME_WORD}){{0,3}})(?: ?\([^()]*\))?"
_LABEL = regex.compile(rf"(?P<label>(?:{_BRACKETED_NAME}|{_BARE_NAME})(?: ?:(?= |$)|：)) *")
_DISPLAY_NAME_LABEL = regex.compile(r"(?P<label>(?P<name>[^:：]{1,60}):) +")
_MIN_LABELLED_SHARE = 0.9
_NUMBERED_SPEAKER = regex.compile(r"(?i)speaker[ _]?(?:\d+|[a-z])")
_INNER_COLON = regex.compile(r"\p{L}\p{M}*[:：]")
_MAX_INNER_COLON_SHARE = 0.2
_MIN_RECURRENCE = 3

REPEATED_TEXT = "(repeated caption text)"
"""The dropped mark that is recorded for each removed repetition."""

# YouTube repeats each finished line in a cue of 10 ms.
_MAX_TRANSITION_SECONDS = 0.05
_MAX_GAP_SECONDS = 0.1


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: tuple[str, ...]
    """Without tags. A blank line stays, since rolling captions use it for a row that is still empty."""
    voices: tuple[str, ...]
    markup: str
    """The payload as it was written."""
    line_number: int
    is_unchecked: bool = False


def read_cues(path: Path) -> list[Cue]:
    is_webvtt = path.suffix.lower() == ".vtt"
    cues = []
    for (line_number, timing), payload in _split_cues(path, is_webvtt):
        with prefix_errors(f"{path}, line {line_number}"):
            if not (times := _TIMES.fullmatch(timing)):
                raise BuzzError("a cue has to start with its times. Write them like 00:01:02,500 --> 00:01:04,000.")
            start = parse_seconds(times[1], "start")
            end = parse_seconds(times[2], "end")
        markup = "\n".join(payload)
        # SubRip has no voice tag, but files converted from WebVTT keep it, with its end tag.
        has_voices = is_webvtt or "</v>" in markup
        voices = _VOICE.findall(markup) if has_voices else []
        text = _STYLE.sub("", _LINE_BREAK.sub("\n", _VOICE.sub("", markup) if has_voices else markup))
        lines = tuple(_unescape_text(line).strip() for line in text.split("\n"))
        names = tuple(dict.fromkeys(_unescape_text(voice).strip() for voice in voices))
        cues.append(Cue(start, end, lines, names, markup, line_number))
    return cues


def _unescape_text(text: str) -> str:
    # html.unescape alone also expands names without a semicolon, as in "rock&not".
    return _INVISIBLE.sub("", _ENTITY.sub(lambda match: html.unescape(match[0]), text))


def _split_cues(path: Path, is_webvtt: bool) -> Iterator[tuple[NumberedLine, list[str]]]:
    """Yield the time line and the payload of each cue. A stray line is yielded as a time line, to be refused."""
    lines = list(read_lines(path))
    starts = [index for index, (_, line) in enumerate(lines) if "-->" in line or _POSSIBLE_TIMES.match(line)]
    if not starts and not is_webvtt:
        yield from ((line, []) for line in lines if line[1].strip())
    for start, stop in pairwise([*starts, len(lines)]):
        body = lines[start + 1 : stop]
        if stop < len(lines) and body and _is_identifier(body, is_webvtt):
            body.pop()
        payload: list[str] = []
        stray_lines: list[NumberedLine] = []
        has_ended = False
        is_comment = False
        for line_number, line in body:
            # In WebVTT only an empty line ends a cue, and a line of spaces belongs to it.
            if not (line if is_webvtt else line.strip()):
                has_ended = has_ended or any(map(str.strip, payload))
                is_comment = False
                payload.append("")
            elif is_comment or (is_webvtt and payload and not payload[-1].strip() and _VTT_BLOCK.match(line)):
                is_comment = True
            elif not has_ended:
                payload.append(line)
            elif line.strip() and not line.strip().isdecimal():
                stray_lines.append((line_number, line))
        while payload and not payload[-1].strip():
            payload.pop()
        yield lines[start], payload
        yield from ((line, []) for line in stray_lines)


def _is_identifier(body: list[NumberedLine], is_webvtt: bool) -> bool:
    """Return whether the last line of `body`, which a time line follows, is the number or name of the next cue."""
    if len(body) > 1 and not body[-2][1].strip():
        return is_webvtt or body[-1][1].strip("\ufeff \t").isdecimal()
    # With no blank line between two cues, the second one's number would end the first.
    return body[-1][1].strip("\ufeff \t").isdecimal() and (len(body) > 1 or not is_webvtt)


def read_subtitles(path: Path, options: ReadOptions) -> AnnotationFile:
    checksums = _read_checksums(path)
    cues = _apply_statuses(read_cues(path), checksums)
    # buzzasr's own cues never scroll.
    cues_with_counts = [(cue, 0) for cue in cues] if checksums else _remove_repetitions(cues)
    cues = [cue for cue, _ in cues_with_counts]
    labels = None if options.get("keep_marks") else _SpeakerLabels(cues, MarkPatterns(options))
    intervals = [_convert_cue(cue, repetition_count, labels) for cue, repetition_count in cues_with_counts]
    if not checksums and _has_rolling_overlaps(cues):
        log.info("The captions of %s scroll, so each is cut where the next starts.", path)
        for index, (cue, next_cue) in enumerate(pairwise(cues)):
            if cue.start < next_cue.start < cue.end:
                intervals[index] = replace(intervals[index], end=next_cue.start)
    return AnnotationFile({"subtitles": intervals}, has_statuses=bool(checksums))


def _read_checksums(path: Path) -> list[str]:
    """Return the checksums of the machine text, from the index and from a comment before the first cue."""
    header = takewhile(lambda line: "-->" not in line, (line for _, line in read_lines(path)))
    return merge_checksums(parse_checksums("\n".join(header)), find_checksums(path))


def _apply_statuses(cues: list[Cue], checksums: list[str]) -> list[Cue]:
    if not checksums:
        return cues
    texts = [join_texts([line for line in cue.lines if line]) for cue in cues]
    flags = find_unchecked(texts, [()] * len(cues), [] if is_file_confirmed(texts) else checksums)
    return [
        replace(cue, lines=tuple(map(remove_confirmation, cue.lines)), is_unchecked=is_unchecked)
        for cue, is_unchecked in zip(cues, flags, strict=True)
    ]


def _convert_cue(cue: Cue, repetition_count: int, labels: _SpeakerLabels | None) -> Interval:
    dropped_marks = [REPEATED_TEXT] * repetition_count
    speakers = list(cue.voices)
    fault = None
    parts: list[str] = []
    turn_count = 0
    for line in filter(None, cue.lines):
        change_mark, label, rest = labels.split_line(line) if labels else ("", None, line)
        kind = labels.classify_label(label, change_mark) if labels and label else MarkKind.SPEECH
        if change_mark:
            dropped_marks.append(change_mark)
        if label and kind is MarkKind.LABEL:
            dropped_marks.append(label["label"])
            speakers.append(label["name"])
        elif label:
            rest = label[0] + rest
            fault = describe_ambiguity(label["label"]) if kind is MarkKind.AMBIGUOUS else fault
        if change_mark or kind is MarkKind.LABEL or not parts:
            turn_count += 1
        parts.append(rest)
    speaker = speakers[0] if len(set(speakers)) == 1 and turn_count <= len(speakers) else None
    text = join_texts([part for part in parts if part])
    return Interval(cue.start, cue.end, text, speaker, cue.line_number, tuple(dropped_marks), fault, cue.is_unchecked)


def _find_display_labels(cues: list[Cue]) -> set[str]:
    """Return the labels if nearly every cue starts with one of a few. Meeting software writes names in any form."""
    matches = (_DISPLAY_NAME_LABEL.match(cue.lines[0]) for cue in cues if cue.lines)
    labels = [match["label"] for match in matches if match]
    is_majority = len(labels) >= max(_MIN_RECURRENCE, _MIN_LABELLED_SHARE * len(cues), 2 * len(set(labels)))
    return set(labels) if is_majority else set()


class _SpeakerLabels:
    """Decides from one file whether `Ana:` at the start of a line names a speaker, or is a word before a colon."""

    def __init__(self, cues: list[Cue], patterns: MarkPatterns) -> None:
        self._patterns = patterns
        self._display_labels = _find_display_labels(cues)
        split_cues = [[self.split_line(line) for line in cue.lines if line] for cue in cues if any(cue.lines)]
        split_lines = [split_line for lines in split_cues for split_line in lines]
        self._name_counts = Counter(label["name"] for _, label, _ in split_lines if label)
        self._has_lower_case = any(not rest.isupper() for _, _, rest in split_lines if any(map(str.isalpha, rest)))
        words = {word for _, _, rest in split_lines for word in split_words(strip_punctuation(rest))}
        self._lower_case_words = {word for word in words if word == word.lower()}
        # Some orthographies write a colon for vowel length, or between words.
        inner_colon_count = sum(bool(_INNER_COLON.search(rest)) for _, _, rest in split_lines)
        self._has_colons_in_words = inner_colon_count > max(1, _MAX_INNER_COLON_SHARE * len(split_lines))
        labelled_count = sum(bool(lines[0][1]) for lines in split_cues)
        self._is_mostly_labelled = labelled_count > 1 and 2 * labelled_count > len(split_cues)

    def split_line(self, line: str) -> tuple[str, regex.Match[str] | None, str]:
        """Return the mark of a change of speaker, what may be a speaker label, and the rest of `line`."""
        change = _SPEAKER_CHANGE.match(line)
        rest = line[change.end() :].lstrip() if change else line
        label = _LABEL.match(rest)
        if not label and (candidate := _DISPLAY_NAME_LABEL.match(rest)) and candidate["label"] in self._display_labels:
            label = candidate
        return change[0] if change else "", label, rest[label.end() :] if label else rest

    def classify_label(self, label: regex.Match[str], change_mark: str) -> MarkKind:
        name = label["name"]
        if kind := self._patterns.get_kind(label["label"]):
            return kind
        is_capitalised = name.isupper() and len(name) > 1 and self._has_lower_case
        if label[0].startswith("[") or is_capitalised or _NUMBERED_SPEAKER.fullmatch(name):
            return MarkKind.LABEL
        if label["label"] in self._display_labels:
            return MarkKind.LABEL
        is_full_name = " " in name and name.istitle()
        if self._has_colons_in_words and not is_full_name:
            return MarkKind.SPEECH
        is_recurrent = self._name_counts[name] >= _MIN_RECURRENCE
        if self._is_mostly_labelled or change_mark.startswith(">") or (change_mark and is_recurrent):
            return MarkKind.LABEL
        has_corpus_words = self._lower_case_words.issuperset(split_words(name.lower()))
        return MarkKind.SPEECH if has_corpus_words and not is_recurrent else MarkKind.AMBIGUOUS


def _remove_repetitions(cues: list[Cue]) -> list[tuple[Cue, int]]:
    """Return the cues with each word once, and the number of repetitions that were removed from each.

    People repeat themselves too, so a repetition is removed only if the file as a whole shows the pattern.
    """
    results: list[tuple[Cue, int]] = []
    is_scrolling = _is_scrolling(cues)
    is_incremental = _is_majority([_is_extension(previous, cue) for previous, cue in pairwise(cues)])
    for previous, cue in zip([None, *cues], cues, strict=False):
        repeated_count = _count_repeated_lines(previous, cue) if previous and is_scrolling else 0
        is_restyled = previous is not None and _is_karaoke_repetition(previous, cue)
        is_extended = previous is not None and is_incremental and _is_extension(previous, cue)
        new_cue = replace(cue, lines=cue.lines[repeated_count:])
        if results and not any(new_cue.lines) and repeated_count:
            results[-1] = results[-1][0], results[-1][1] + repeated_count
        elif not repeated_count and (is_restyled or is_extended):
            first_cue, removed_count = results[-1]
            results[-1] = replace(first_cue, end=cue.end, lines=cue.lines), removed_count + 1
        else:
            results.append((new_cue, repeated_count))
    return results


def _has_rolling_overlaps(cues: list[Cue]) -> bool:
    """Return whether nearly every cue stays on the screen into the next, as one row of two that scroll."""
    overlaps = [previous.start < cue.start < previous.end <= cue.end for previous, cue in pairwise(cues)]
    return len(overlaps) > 1 and overlaps.count(True) >= 0.8 * len(overlaps) and not any(cue.voices for cue in cues)


def _is_majority(observations: list[bool]) -> bool:
    return observations.count(True) > 1 and 2 * observations.count(True) >= len(observations)


def _is_scrolling(cues: list[Cue]) -> bool:
    pairs = [(previous, cue) for previous, cue in pairwise(cues) if any(cue.lines)]
    if any(_is_transition_cue(cue) and _count_repeated_lines(previous, cue) for previous, cue in pairs):
        return True
    counts = [(_count_repeated_lines(previous, cue), len(cue.lines)) for previous, cue in pairs if len(cue.lines) > 1]
    return _is_majority([0 < repeated_count < line_count for repeated_count, line_count in counts])


def _is_transition_cue(cue: Cue) -> bool:
    return cue.end - cue.start <= _MAX_TRANSITION_SECONDS


def _count_repeated_lines(previous: Cue, cue: Cue) -> int:
    """Return how many lines at the top of `cue` were at the bottom of `previous`."""
    # Except in a transition cue, the last of several lines is new, even if it equals the previous line.
    limit = len(cue.lines) if _is_transition_cue(cue) or len(cue.lines) == 1 else len(cue.lines) - 1
    for count in range(min(limit, len(previous.lines)), 0, -1):
        if cue.lines[:count] == previous.lines[-count:] and any(cue.lines[:count]):
            return count
    return 0


def _is_contiguous(previous: Cue, cue: Cue) -> bool:
    return abs(cue.start - previous.end) <= _MAX_GAP_SECONDS and cue.voices == previous.voices


def _is_karaoke_repetition(previous: Cue, cue: Cue) -> bool:
    """Return whether `cue` repeats `previous` with other markup, as karaoke captions do to highlight a word."""
    return _is_contiguous(previous, cue) and cue.lines == previous.lines and cue.markup != previous.markup


def _is_extension(previous: Cue, cue: Cue) -> bool:
    """Return whether `cue` repeats `previous` with text appended, as live captions do."""
    previous_text = " ".join(previous.lines).strip()
    text = " ".join(cue.lines).strip()
    is_longer = len(text) > len(previous_text) > 0
    return _is_contiguous(previous, cue) and is_longer and text.startswith(previous_text)
