"""Timed text. Times are seconds from the start of the recording, and confidences run from 0 to 1."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from statistics import fmean

from buzzasr.text.normalization import fold_name, join_texts


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str
    confidence: float


@dataclass(frozen=True)
class Annotation:
    """The text of a time interval in an annotation file."""

    start: float
    end: float
    text: str
    speaker: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    confidence: float | None = None
    words: list[Word] = field(default_factory=list)
    """Successive parts of `text`. Without word times there are none, and no confidence."""
    speaker: str | None = None
    """The participant or name of its ELAN tier, or its channel, as in `channel 1`."""
    is_checked: bool = False
    """Whether a person has written or confirmed `text`. A corpus uses no other text as a transcript."""

    @classmethod
    def from_words(cls, text: str, words: list[Word]) -> Segment:
        return cls(words[0].start, words[-1].end, text, round(fmean(word.confidence for word in words), 3), words)

    def get_word_offsets(self) -> list[int]:
        """Return the offset of each word in `text`, followed by the length of `text`."""
        offsets = []
        search_start = 0
        for word in self.words:
            offsets.append(self.text.index(word.text, search_start))
            search_start = offsets[-1] + len(word.text)
        return [*offsets, len(self.text)]

    def slice_words(self, start_index: int, stop_index: int) -> Segment:
        """Return the segment of `words[start_index:stop_index]`, with its original spacing."""
        offsets = self.get_word_offsets()
        text = self.text[offsets[start_index] : offsets[stop_index]].strip()
        part = Segment.from_words(text, self.words[start_index:stop_index])
        return replace(part, speaker=self.speaker, is_checked=self.is_checked)


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: list[Segment]

    @classmethod
    def from_segments(cls, segments: Iterable[Segment]) -> Transcript:
        segments = list(segments)
        return cls(join_texts([segment.text for segment in segments if segment.text]), segments)


@dataclass(frozen=True)
class Transcription:
    """The result of transcribing one input."""

    file: str
    """The path as given, or `-` for standard input and for audio in memory."""
    text: str
    segments: list[Segment]
    error: str | None = None
    """Why the input could not be transcribed. It then has no text."""
    duration: float = 0.0
    warnings: list[str] = field(default_factory=list)
    """For example, that no speech was found, or that part of the audio is damaged."""
    skipped: bool = False
    """Whether all of its `outputs` existed and were kept. They are not read, so `text` may then be empty."""
    outputs: list[str] = field(default_factory=list)
    """Its files under `out`, one a format."""
    tiers: dict[str, list[Segment]] = field(default_factory=dict)
    """The `segments` of each ELAN tier or channel. Those of different tiers may overlap."""


def matches_tier(name: str, pattern: str) -> bool:
    """Return whether `pattern`, a value of --tier, is the tier's `name` or a glob that matches it."""
    name = fold_name(name)
    pattern = fold_name(pattern)
    return name == pattern or fnmatchcase(name, pattern)
