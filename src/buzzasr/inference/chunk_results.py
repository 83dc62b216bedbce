"""The text of each audio chunk, and how the texts of overlapping chunks are merged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.transcripts.types import Segment, Word


@dataclass(frozen=True)
class ChunkResult:
    """`start`, `keep_after` and `keep_until` are those of the `AudioChunk`."""

    start: int
    segment: Segment | None
    """None if the text is empty."""
    language: str
    """The language token that the chunk was decoded with."""
    keep_after: float
    keep_until: float

    @classmethod
    def from_chunk(cls, chunk: AudioChunk, text: str, words: list[Word], language: str) -> ChunkResult:
        """Without `words`, the segment spans the whole chunk."""
        start_seconds = round(chunk.start / SAMPLE_RATE, 3)
        end_seconds = round((chunk.start + len(chunk.samples)) / SAMPLE_RATE, 3)
        segment = Segment.from_words(text, words) if words else Segment(start_seconds, end_seconds, text)
        return cls(chunk.start, segment if text else None, language, chunk.keep_after, chunk.keep_until)


def merge_chunk_results(results: Iterable[ChunkResult], previous_end: float = 0.0) -> Iterator[Segment]:
    """Yield the segments of consecutive chunks, so that each word occurs once and no two segments overlap.

    `previous_end` is the end of the last segment before `results`, in seconds.
    """
    for result in results:
        segment = result.segment
        if segment and segment.words:
            # Use previous_end, not the chunk boundary: two chunks may align one word on different sides of it.
            segment = _trim_segment(segment, max(result.keep_after, previous_end), result.keep_until, previous_end)
        if segment:
            previous_end = segment.end
            yield segment


def _trim_segment(segment: Segment, keep_after: float, keep_until: float, min_start: float) -> Segment | None:
    midpoints = ((word.start + word.end) / 2 for word in segment.words)
    kept_indices = [index for index, midpoint in enumerate(midpoints) if keep_after < midpoint <= keep_until]
    if not kept_indices:
        return None
    trimmed = segment.slice_words(kept_indices[0], kept_indices[-1] + 1)
    first_word, *other_words = trimmed.words
    return Segment.from_words(trimmed.text, [replace(first_word, start=max(first_word.start, min_start)), *other_words])
