"""`buzzasr.load`: a model that is loaded once and transcribes any number of recordings."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from buzzasr.audio import SAMPLE_RATE, Samples
from buzzasr.errors import BuzzError
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.channels import RecordingResults, transcribe_channels
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.language_selection import ModelLanguages
from buzzasr.inference.recordings import Recording, transcribe_recordings
from buzzasr.inference.sources import AudioInput, Source, TierInterval, find_single_source
from buzzasr.inference.streaming import Stream
from buzzasr.transcripts.types import Segment, Transcript, Transcription
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath

type _RecordingResult = tuple[Recording, list[Segment]]


def load(
    model: StrPath,
    *,
    language: str | None = None,
    hotwords: StrPath | Iterable[str] | None = None,
    text: StrPath | Iterable[StrPath] = (),
    decoding: str = "auto",
    device: str = "auto",
    precision: str = "auto",
) -> Recognizer:
    """Load `model`, which is a run directory, a model directory or a hub id. The options are those of `transcribe`.

    Without `language`, each recording's language is detected among those of the model. `hotwords` are names or terms
    to favour, or a file with one on each line. `text` are files on the recordings' subject, for a second n-gram model.
    """
    directory = resolve_model_directory(model)
    languages = ModelLanguages(directory, str(model))
    candidates = [languages.select_language(language)] if language else languages.trained
    driver = DecodingDriver.load(directory, decoding, device, precision).with_context(hotwords, text)
    return Recognizer(driver, [candidate.token for candidate in candidates])


class Recognizer:
    """A loaded model, from `load`. It is thread-safe, and batches the audio of concurrent calls together.

    Its worker threads end when it is closed, used as a context manager or garbage-collected.
    """

    def __init__(self, driver: DecodingDriver, language_tokens: Sequence[str]) -> None:
        """`language_tokens` are the candidates for language detection. Empty means all that the model has."""
        self._language_tokens = language_tokens
        self._resources = ExitStack()
        worker_pool = self._resources.enter_context(driver.backend.create_worker_pool())
        self._batcher: DynamicBatcher | None = DynamicBatcher(driver, worker_pool)

    def __enter__(self) -> Recognizer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker threads and release the model. Call it after all calls of `transcribe` have returned."""
        self._batcher = None
        self._resources.close()

    def transcribe(self, audio: AudioInput, *, sample_rate: int | None = None) -> Transcription:
        """Return the `text`, `segments` with word timestamps, `duration` and `warnings` of one recording.

        `audio` is a path, the bytes of an audio file, a binary file object, or an array of samples at `sample_rate`
        (16 kHz by default). Raises `BuzzError` if it cannot be read.
        """
        [result] = self.transcribe_sources([find_single_source(audio, sample_rate)])
        if result.error:
            raise BuzzError(result.error)
        return result

    def open_stream(self, *, sample_rate: int = SAMPLE_RATE) -> Stream:
        """Return a `Stream` for live audio at `sample_rate`. Any number of streams may be open at once."""
        self._get_batcher()
        return Stream(self._get_batcher, self._language_tokens, sample_rate)

    def transcribe_sources(
        self,
        sources: Sequence[Source],
        word_timestamps: bool = True,
        on_progress: Callable[[float], None] = lambda _: None,
        split_channels: bool = False,
    ) -> Generator[Transcription]:
        """Yield a result for each source, with `error` set if it cannot be read. This is internal to buzzasr.

        `on_progress` receives the fractional number of sources that are finished.
        """
        batcher = self._get_batcher()
        # The source of each recording that has been submitted, and has no result yet.
        source_indices: deque[int] = deque()

        def generate_recordings() -> Iterator[Recording]:
            for index, source in enumerate(sources):
                for recording in source.open_recordings():
                    source_indices.append(index)
                    yield recording

        def transcribe_all(recordings: Iterable[Recording]) -> RecordingResults:
            return transcribe_recordings(batcher, recordings, self._language_tokens, word_timestamps)

        transcribe = partial(transcribe_channels, transcribe_all) if split_channels else transcribe_all
        recordings = transcribe(generate_recordings())
        with closing(recordings):
            parts: list[_RecordingResult] = []
            for recording, segments in recordings:
                index = source_indices.popleft()
                part_count = len(sources[index].intervals) or 1
                finished_segments = []
                for segment in segments:
                    finished_segments.append(segment)
                    fraction = min(1.0, segment.end / (recording.expected_duration or math.inf))
                    on_progress(index + (len(parts) + fraction) / part_count)
                parts.append((recording, finished_segments))
                if len(parts) == part_count:
                    yield _build_result(sources[index], parts)
                    parts = []

    def generate_alternatives(self, clip: Samples) -> list[str]:
        """Return the n-best list of at most 30 s, ahead of any queued batches. This is internal to buzzasr."""
        token = self._language_tokens[0] if len(set(self._language_tokens)) == 1 else None
        return self._get_batcher().submit_live_task(DecodingDriver.generate_alternatives, clip, token).result()

    def get_alphabet(self) -> str:
        """Return the characters of the CTC head, or none if the model has no head. This is internal to buzzasr."""
        ctc = self._get_batcher().driver.backend.ctc
        return ctc.characters if ctc else ""

    def _get_batcher(self) -> DynamicBatcher:
        if not self._batcher:
            raise BuzzError("This Recognizer is closed. Call buzzasr.load again.")
        return self._batcher


def _build_result(source: Source, parts: list[_RecordingResult]) -> Transcription:
    if error := next((recording.error for recording, _ in parts if recording.error), None):
        return Transcription(source.file, "", [], str(error))
    if source.intervals:
        return _build_tier_result(source, parts)
    [(recording, segments)] = parts
    return Transcription(
        source.file,
        Transcript.from_segments(segments).text,
        segments,
        duration=round(recording.duration, 3),
        warnings=recording.list_warnings(has_text=bool(segments)),
    )


def _build_tier_result(source: Source, parts: list[_RecordingResult]) -> Transcription:
    tiers: dict[str, list[Segment]] = {}
    for interval, (_, segments) in zip(source.intervals, parts, strict=True):
        tiers.setdefault(interval.tier, []).append(
            replace(_merge_segments(interval, segments), speaker=interval.speaker)
        )
    merged = sorted((segment for tier in tiers.values() for segment in tier), key=lambda segment: segment.start)
    warnings = [recording.gap_warning for recording, _ in parts if recording.gap_warning]
    if empty_count := [segment.text for segment in merged].count(""):
        warnings.append(f"{source.name}: no speech was found in {empty_count} of {len(merged)} intervals.")
    duration = max(segment.end for segment in merged)
    text = Transcript.from_segments(merged).text
    return Transcription(source.file, text, merged, duration=duration, warnings=warnings, tiers=tiers)


def _merge_segments(interval: TierInterval, segments: list[Segment]) -> Segment:
    """Return one segment with the times of `interval`, even if it has no speech."""
    start = interval.start
    end = interval.end
    words = [
        replace(word, start=round(start + word.start, 3), end=min(end, round(start + word.end, 3)))
        for segment in segments
        for word in segment.words
    ]
    text = Transcript.from_segments(segments).text
    return replace(Segment.from_words(text, words), start=start, end=end) if words else Segment(start, end, text)
