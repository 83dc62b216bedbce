"""Split segments into readable cues, and write them as SubRip or WebVTT."""

import html
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import regex
from rich.cells import cell_len

from buzzasr.text.normalization import normalize_whitespace
from buzzasr.transcripts.status import format_checksums, list_checksums
from buzzasr.transcripts.types import Segment
from buzzasr.transcripts.word_times import estimate_word_times

LINE_COLUMNS = 42
CUE_SECONDS = 7.0

_MIN_CUE_SECONDS = 1.0
_MAX_LABEL_CHARACTERS = 40
_MIN_LINE_COLUMNS = 24
_NOTE_COLUMNS = 120
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\P{L}*$")
_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}\P{L}*$")
# In scripts without spaces: vowels that are written first, and signs that stack the next letter or follow the last.
_NO_BREAK_AFTER = regex.compile(r"[\p{Logical_Order_Exception}\p{InSC=Invisible_Stacker}\p{Ps}\p{Pi}]$")
_NO_BREAK_BEFORE = regex.compile(r"[\p{InSC=Vowel_Dependent}\p{lb=CJ}\p{lb=NS}](?<!\p{Logical_Order_Exception})")
# SubRip has no escapes. An invisible word joiner stops players from seeing a tag or a time line, but many hide
# whatever is in braces.
_SUBRIP_MARKUP = regex.compile(r"[<\\&]|-(?=>)")
_WIDE_BRACES = str.maketrans("{}", "｛｝")
_PARENTHESES = str.maketrans("[]", "()")


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: list[str]
    segment: Segment
    """The part of a segment that it shows."""


def build_cues(segments: Iterable[Segment], duration: float = math.inf, columns: int = LINE_COLUMNS) -> list[Cue]:
    """Return cues of at most two lines and `CUE_SECONDS`, unless one word is longer. None ends after `duration`."""

    def wrap_lines(part: Segment) -> list[str]:
        return [line.text for line in split_segment(part, lambda line: cell_len(line.text) <= columns)]

    def is_short_enough(part: Segment) -> bool:
        return part.end - part.start <= CUE_SECONDS and len(wrap_lines(part)) <= 2

    timed_segments = (
        segment if segment.words else replace(segment, words=estimate_word_times(segment))
        for segment in segments
        if segment.text
    )
    parts = [part for segment in timed_segments for part in split_segment(segment, is_short_enough)]
    parts.sort(key=lambda part: part.start)
    limits = [part.start for part in parts[1:]] + [duration]
    return [
        Cue(part.start, max(part.end, min(limit, part.start + _MIN_CUE_SECONDS)), wrap_lines(part), part)
        for part, limit in zip(parts, limits, strict=False)
    ]


def build_labels(segments: Iterable[Segment]) -> dict[str | None, str]:
    """Return the label of each speaker, such as `[Ana]`, or none if there is only one speaker."""
    speakers = {segment.speaker for segment in segments if segment.speaker and segment.text}
    if len(speakers) < 2:
        return {}
    names = {speaker: normalize_whitespace(speaker).translate(_PARENTHESES) for speaker in speakers}
    return {speaker: f"[{name[:_MAX_LABEL_CHARACTERS]}]" for speaker, name in names.items()}


def build_subrip_cues(segments: Sequence[Segment], duration: float = math.inf) -> list[Cue]:
    """Return the cues with their speakers' labels in the text, because SubRip has no tag for them."""
    prefixes = {speaker: f"{label}: " for speaker, label in build_labels(segments).items()}
    columns = max(_MIN_LINE_COLUMNS, LINE_COLUMNS - max(map(cell_len, prefixes.values()), default=0))
    return [
        replace(cue, lines=[prefixes.get(cue.segment.speaker, "") + cue.lines[0], *cue.lines[1:]])
        for cue in build_cues(segments, duration, columns)
    ]


def split_segment(segment: Segment, is_short_enough: Callable[[Segment], bool]) -> Iterator[Segment]:
    """Split `segment` recursively at the best-scoring word boundary, until each part satisfies `is_short_enough`."""
    if len(segment.words) < 2 or is_short_enough(segment):
        yield segment
        return
    offsets = segment.get_word_offsets()
    index = max(range(1, len(segment.words)), key=lambda index: _score_boundary(segment, index, offsets[index]))
    yield from split_segment(segment.slice_words(0, index), is_short_enough)
    yield from split_segment(segment.slice_words(index, len(segment.words)), is_short_enough)


def _score_boundary(segment: Segment, word_index: int, offset: int) -> float:
    """Score a split before a word: punctuation, a space, a pause and parts of equal length all raise the score."""
    previous_word = segment.words[word_index - 1]
    next_word = segment.words[word_index]
    has_space = segment.text[offset - 1] == " "
    if not has_space and (_NO_BREAK_AFTER.search(previous_word.text) or _NO_BREAK_BEFORE.match(next_word.text)):
        return -10.0
    score = 1 if has_space else 0
    if _SENTENCE_END.search(previous_word.text):
        score += 2
    elif _CLAUSE_END.search(previous_word.text):
        score += 1
    pause_seconds = min(1.0, next_word.start - previous_word.end)
    imbalance = abs(2 * offset / len(segment.text) - 1)
    return score + 3 * pause_seconds - 4 * imbalance


def format_subrip(segments: Iterable[Segment], duration: float = math.inf) -> str:
    def escape_line(line: str) -> str:
        return _SUBRIP_MARKUP.sub("\\g<0>\u2060", line.translate(_WIDE_BRACES))

    numbered_cues = enumerate(build_subrip_cues(list(segments), duration), 1)
    return "".join(f"{number}\n{_format_cue(cue, ',', escape_line)}" for number, cue in numbered_cues)


def format_webvtt(segments: Iterable[Segment], duration: float = math.inf) -> str:
    def escape_text(text: str) -> str:
        # Some players take \N for a line break, as in SubStation Alpha.
        return html.escape(text, quote=False).replace("\\", "&#92;")

    cues = build_cues(segments, duration)
    blocks = ["WEBVTT\n\n"]
    if status := format_checksums(list_checksums(cue.segment for cue in cues)):
        blocks.append(f"NOTE {textwrap.fill(status, _NOTE_COLUMNS, break_on_hyphens=False)}\n\n")
    for cue in cues:
        speaker = normalize_whitespace(cue.segment.speaker or "")
        blocks.append(_format_cue(cue, ".", escape_text, f"<v {escape_text(speaker)}>" if speaker else ""))
    return "".join(blocks)


def _format_cue(cue: Cue, decimal_mark: str, escape: Callable[[str], str], tag: str = "") -> str:
    times = f"{_format_timestamp(cue.start)} --> {_format_timestamp(cue.end)}".replace(".", decimal_mark)
    return f"{times}\n{tag}" + "\n".join([*map(escape, cue.lines), "", ""])


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
