"""Streaming recognition.

The encoder is not causal. The growing chunk is decoded repeatedly for the partial text, and once more at its endpoint.
"""

import time
from collections.abc import Callable, Sequence

from numpy.typing import ArrayLike

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.live_segmentation import LiveSegmenter
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.errors import BuzzError
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.chunk_results import ChunkResult, merge_chunk_results
from buzzasr.inference.ctc_search import Hotwords
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.recordings import detect_language_token, split_long_segments
from buzzasr.text.normalization import join_texts
from buzzasr.transcripts.types import Segment

# The interval between partial results is at least this many seconds, and this multiple of the time that one takes.
_MIN_PARTIAL_INTERVAL_SECONDS = 0.15
_PARTIAL_INTERVAL_FACTOR = 1.5
# The language that is detected in a shorter chunk is too uncertain to keep for the rest of the stream.
_MIN_DETECTION_SAMPLES = 3 * SAMPLE_RATE
# To bound the cost of a partial result, older words are frozen once the decoded window is longer than this.
_MAX_WINDOW_SECONDS = 3.5
_UNFROZEN_SECONDS = 1.0
_LEFT_CONTEXT_SECONDS = 0.7


class Stream:
    """Live audio, from `Recognizer.open_stream`. Use each stream from one thread at a time.

    A segment is final after a pause of 0.4 s, or after 15 s of speech. Its times count from the stream's first sample.
    """

    def __init__(
        self, get_batcher: Callable[[], DynamicBatcher], language_tokens: Sequence[str], sample_rate: int
    ) -> None:
        self._get_batcher = get_batcher
        self._segmenter = LiveSegmenter(sample_rate)
        self._decoder = StreamDecoder(language_tokens)
        self._is_finished = False

    def accept_audio(self, samples: ArrayLike) -> list[Segment]:
        """Append `samples`, of shape (frames,) or (frames, channels), and return the segments that became final."""
        if self._is_finished:
            raise BuzzError("This stream is finished. Call open_stream again.")
        return self._decode_chunks(self._segmenter.accept_audio(samples))

    def finish(self) -> list[Segment]:
        """End the stream, and return its remaining segments."""
        if self._is_finished:
            return []
        self._is_finished = True
        return self._decode_chunks(self._segmenter.finish())

    @property
    def partial_text(self) -> str:
        """The provisional text of the speech after the last final segment. It is decoded when it is read."""
        chunk = self._segmenter.get_open_chunk()
        if not chunk:
            return ""
        if self._decoder.is_partial_due(chunk, self._segmenter.sample_count):
            self._get_batcher().submit_live_task(self._decoder.decode_partial, chunk).result()
        return self._decoder.partial_text

    def _decode_chunks(self, chunks: list[AudioChunk]) -> list[Segment]:
        segments = []
        for chunk in chunks:
            segments += self._get_batcher().submit_live_task(self._decoder.decode_final, chunk).result()
        return segments


class StreamDecoder:
    """The decoding state of one stream. It keeps no driver, so a server can unload the model between calls.

    `language_tokens` are the candidates for language detection. Empty means all that the model has.
    """

    def __init__(
        self,
        language_tokens: Sequence[str],
        word_timestamps: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._language_tokens = language_tokens
        self._word_timestamps = word_timestamps
        self._clock = clock
        self._previous_end = 0.0
        self._partial_span = (0, 0)
        self._frozen_text = ""
        self._frozen_end = 0.0
        self._partial_start_time = 0.0
        self._partial_interval = 0.0
        self._prompt = ""
        self._keywords: Sequence[str] = ()
        self._hotwords: Hotwords | None = None
        self.partial_text = ""
        self.language_token: str | None = None
        """That of the last final result."""

    def set_prompt(self, prompt: str, keywords: Sequence[str]) -> None:
        """Bias later results, as `DecodingDriver.parse_prompt` does."""
        self._prompt = prompt
        self._keywords = keywords
        self._hotwords = None

    def is_partial_due(self, chunk: AudioChunk, stream_sample_count: int) -> bool:
        """Return whether to call `decode_partial`. The interval grows with its cost, to keep up with real time."""
        start, stop = self._partial_span
        if chunk.start != start or not stop:
            return True
        if chunk.start + len(chunk.samples) == stop:
            return False
        audio_seconds = (stream_sample_count - stop) / SAMPLE_RATE
        return max(audio_seconds, self._clock() - self._partial_start_time) >= self._partial_interval

    def decode_partial(self, driver: DecodingDriver, chunk: AudioChunk) -> None:
        """Set `partial_text` from the open `chunk`, without the cost of n-best rescoring."""
        self._partial_start_time = self._clock()
        if chunk.start != self._partial_span[0]:
            self._frozen_text = ""
            self._frozen_end = self._previous_end
        self._partial_span = (chunk.start, chunk.start + len(chunk.samples))
        window = chunk.drop_before(self._frozen_end, _LEFT_CONTEXT_SECONDS)
        # Without short context, every window costs as much as 30 s.
        is_too_long = driver.info.short_context and len(window.samples) > _MAX_WINDOW_SECONDS * SAMPLE_RATE
        results = self._decode_chunk(driver, window, word_timestamps=is_too_long, is_partial=True)
        segments = list(merge_chunk_results(results, self._frozen_end))
        self.partial_text = _append_text(self._frozen_text, segments)
        if is_too_long:
            self._freeze_words(segments, self._partial_span[1] / SAMPLE_RATE - _UNFROZEN_SECONDS)
        elapsed_seconds = self._clock() - self._partial_start_time
        self._partial_interval = max(_MIN_PARTIAL_INTERVAL_SECONDS, _PARTIAL_INTERVAL_FACTOR * elapsed_seconds)

    def decode_final(self, driver: DecodingDriver, chunk: AudioChunk) -> list[Segment]:
        """Return the segments of the stream's next completed `chunk`."""
        results = self._decode_chunk(driver, chunk, self._word_timestamps, is_partial=False)
        segments = list(split_long_segments(merge_chunk_results(results, self._previous_end)))
        self.partial_text = ""
        if segments:
            self._previous_end = segments[-1].end
            self.language_token = results[0].language
            if len(chunk.samples) >= _MIN_DETECTION_SAMPLES:
                self._language_tokens = [self.language_token]
        return segments

    def _freeze_words(self, segments: list[Segment], max_end: float) -> None:
        for segment in segments:
            if word_count := sum(word.end <= max_end for word in segment.words):
                frozen_segment = segment.slice_words(0, word_count)
                self._frozen_text = _append_text(self._frozen_text, [frozen_segment])
                self._frozen_end = frozen_segment.end

    def _decode_chunk(
        self, driver: DecodingDriver, chunk: AudioChunk, word_timestamps: bool, is_partial: bool
    ) -> list[ChunkResult]:
        if self._hotwords is None:
            self._hotwords = driver.parse_prompt(self._prompt, self._keywords)
        token = next(iter(self._language_tokens), None)
        if len(set(self._language_tokens)) > 1:
            token = detect_language_token(driver, chunk.samples, self._language_tokens)
        if is_partial:
            driver = driver.with_ctc_decoding()
        [results] = driver.decode_chunks([chunk], [token], [word_timestamps], [self._hotwords])
        return results


def _append_text(text: str, segments: list[Segment]) -> str:
    return join_texts([text, *(segment.text for segment in segments)])
