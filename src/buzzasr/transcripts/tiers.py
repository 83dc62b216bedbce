"""The tiers of the ELAN and Praat files that buzzasr writes: a text tier for each speaker, and its child tiers."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, count

from buzzasr.transcripts.types import Annotation, Segment, Transcription, Word

SINGLE_TIER = "segments"
TIER_PREFIX = "buzzasr"
CHILD_KINDS = ("words", "confidence", "status", "speaker")

_CHANNEL_SPEAKER = re.compile(rf"(?:{TIER_PREFIX}-)?channel ([1-9][0-9]?)")


def name_child_tier(kind: str, text_tier: str) -> str:
    """Return the name of the child of `text_tier` for one of `CHILD_KINDS`."""
    return kind if text_tier == SINGLE_TIER else f"{kind}-{text_tier.removeprefix(f'{TIER_PREFIX}-')}"


def name_channel(channel: int) -> str:
    """Return the speaker of the segments of one channel."""
    return f"channel {channel}"


def parse_channel(name: str | None) -> int | None:
    """Return the channel that a speaker from `name_channel`, or the tier of one, stands for."""
    match = _CHANNEL_SPEAKER.fullmatch(name or "")
    return int(match[1]) if match else None


def build_text_tiers(result: Transcription, single_name: str) -> dict[str, list[Segment]]:
    """Return a tier for each tier or speaker of `result`. If there is only one, it is named `single_name`."""
    groups: dict[str, list[Segment]] = {}
    if len(result.tiers) > 1:
        groups = result.tiers
    else:
        for segment in result.segments:
            groups.setdefault(segment.speaker or SINGLE_TIER, []).append(segment)
    tiers: dict[str, list[Segment]] = {}
    for name, segments in groups.items():
        tiers.setdefault(name, [])
        for segment in segments:
            # Intervals within a tier cannot overlap.
            candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
            free_name = next(item for item in candidates if not tiers.get(item) or tiers[item][-1].end <= segment.start)
            tiers.setdefault(free_name, []).append(segment)
    if len(tiers) < 2:
        return {single_name: result.segments}
    return {f"{TIER_PREFIX}-{name}": segments for name, segments in tiers.items()}


def clip_words(segment: Segment) -> list[Word]:
    """Return the words of `segment` within its times and without overlaps, as a child tier requires."""
    words: list[Word] = []
    for word in segment.words:
        start = round(max(word.start, words[-1].end if words else segment.start), 3)
        end = round(min(word.end, segment.end), 3)
        if start < end:
            words.append(replace(word, start=start, end=end))
    return words


class AnnotationIndex:
    """Finds annotations by time."""

    def __init__(self, annotations: Sequence[Annotation]) -> None:
        self._annotations = sorted(annotations, key=lambda annotation: annotation.start)
        self._starts = [annotation.start for annotation in self._annotations]
        self._latest_ends = list(accumulate((annotation.end for annotation in self._annotations), max))

    def find_annotations(self, start: float, end: float) -> list[Annotation]:
        """Return those that overlap the span by at least half of the shorter of the two."""
        candidates = self._annotations[bisect_right(self._latest_ends, start) : bisect_left(self._starts, end)]
        return [
            item
            for item in candidates
            if 2 * (min(end, item.end) - max(start, item.start)) >= min(end - start, item.end - item.start)
        ]

    def find_texts(self, start: float, end: float) -> list[str]:
        return [annotation.text for annotation in self.find_annotations(start, end)]
