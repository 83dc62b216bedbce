"""Handle a transcription request, from its upload to its response, and record the server's metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing
from functools import partial
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from buzzasr.errors import BuzzError
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.channels import RecordingResults, transcribe_channels
from buzzasr.inference.language_selection import SelectedLanguage
from buzzasr.inference.recordings import Recording, transcribe_recordings
from buzzasr.server.errors import ApiError, report_model_error
from buzzasr.server.guard import RequestGuard
from buzzasr.server.identification import LanguageIdentifier
from buzzasr.server.model_pool import ModelPool
from buzzasr.server.protocol import TranscriptionRequest, build_response, generate_events
from buzzasr.server.registry import ModelRegistry
from buzzasr.text.languages import find_language
from buzzasr.transcripts.types import Segment
from buzzasr.utils.io import StrPath

_MAX_UPLOAD_HOURS = 10
_LATENCY_BUCKETS_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class ServerMetrics:
    """The Prometheus metrics of one server."""

    def __init__(self, guard: RequestGuard, model_pool: ModelPool) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.error_count = Counter("buzzasr_refusals", "Error responses.", ["status"], registry=registry)
        self.audio_seconds = Counter("buzzasr_audio_seconds", "Audio transcribed.", ["model"], registry=registry)
        self.transcription_seconds = Histogram(
            "buzzasr_transcription_seconds",
            "Time from the start of audio decoding to the last segment.",
            ["model"],
            registry=registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        active_requests = Gauge("buzzasr_requests_under_way", "Uploading, queued or running.", registry=registry)
        active_requests.set_function(lambda: guard.request_slots.active_count)
        open_streams = Gauge("buzzasr_streams_open", "Realtime sessions.", registry=registry)
        open_streams.set_function(lambda: guard.stream_slots.active_count)
        loaded_models = Gauge("buzzasr_models_loaded", "Models in memory.", registry=registry)
        loaded_models.set_function(lambda: len(model_pool.loaded_models))


class TranscriptionService:
    """Raises `BuzzError` if a model exceeds the pool's budget. `detector` is as in `LanguageIdentifier`."""

    def __init__(self, registry: ModelRegistry, model_pool: ModelPool, guard: RequestGuard, detector: StrPath) -> None:
        self.registry = registry
        self.guard = guard
        self.metrics = ServerMetrics(guard, model_pool)
        self.model_pool = model_pool
        self.identifier = LanguageIdentifier(model_pool, detector, list(registry.find_candidates("")))
        for model in registry.models.values():
            model_pool.check_memory_budget(model)

    async def handle_request(self, http_request: Request, exit_stack: AsyncExitStack) -> Response:
        """The caller closes `exit_stack` once the response has been sent, or the client has disconnected."""
        exit_stack.enter_context(self.guard.request_slots.acquire_slot())
        form = await self.guard.read_form(http_request)
        exit_stack.push_async_callback(form.close)
        request = TranscriptionRequest.from_form(form)
        candidates = self.registry.find_candidates(request.model, request.languages, request.language_param)
        recording = Recording(request.file.file, "The upload", max_hours=_MAX_UPLOAD_HOURS)
        try:
            model = await self.identifier.select_model(candidates, recording)
            batcher = await exit_stack.enter_async_context(self.model_pool.acquire_model(model))
        except BuzzError as error:
            raise report_model_error(error) from error
        if request.prompt or request.keywords:
            recording.hotwords = await asyncio.to_thread(batcher.driver.parse_prompt, request.prompt, request.keywords)

        reader = _SegmentReader(batcher, recording, candidates[model], request)
        exit_stack.push_async_callback(reader.close)
        start_time = time.monotonic()
        # A stream starts after its first segment, so that invalid audio still gets its HTTP status.
        first_segment = await reader.read_segment()

        async def generate_segments() -> AsyncIterator[Segment]:
            segment = first_segment
            while segment:
                yield segment
                if not request.stream and await http_request.is_disconnected():
                    raise ApiError(408, "The client has disconnected.")
                segment = await reader.read_segment()
            self.metrics.audio_seconds.labels(model.name).inc(recording.duration)
            self.metrics.transcription_seconds.labels(model.name).observe(time.monotonic() - start_time)

        language = get_decoded_language(candidates[model], recording.language_token)
        if request.stream:
            events = generate_events(request, generate_segments(), recording, language)
            response: Response = StreamingResponse(events, media_type="text/event-stream")
        else:
            segments = [segment async for segment in generate_segments()]
            tokenizer = batcher.driver.info.tokenizer
            response = await asyncio.to_thread(build_response, request, segments, recording, language, tokenizer)
        response.headers["x-model"] = quote(model.name)
        return response


class _SegmentReader:
    """Runs the blocking `transcribe_recordings` on one thread, so that `close` waits for a read in progress."""

    def __init__(
        self,
        batcher: DynamicBatcher,
        recording: Recording,
        languages: list[SelectedLanguage],
        request: TranscriptionRequest,
    ) -> None:
        def transcribe_all(recordings: Iterable[Recording]) -> RecordingResults:
            tokens = [language.token for language in languages]
            return transcribe_recordings(batcher, recordings, tokens, request.needs_word_timestamps)

        def generate_segments() -> Generator[Segment]:
            is_diarized = request.format == "diarized_json"
            transcribe = partial(transcribe_channels, transcribe_all) if is_diarized else transcribe_all
            with closing(transcribe([recording])) as recordings:
                for _, segments in recordings:
                    yield from segments

        self._recording = recording
        self._segments = generate_segments()
        self._executor = ThreadPoolExecutor(1)

    async def read_segment(self) -> Segment | None:
        """Return None at the end of the recording."""
        try:
            segment = await asyncio.wrap_future(self._executor.submit(lambda: next(self._segments, None)))
        except BuzzError as error:
            raise report_model_error(error) from error
        if self._recording.error:
            raise ApiError(400, str(self._recording.error), "file", "invalid_value")
        return segment

    async def close(self) -> None:
        future = self._executor.submit(self._segments.close)
        self._executor.shutdown(wait=False)
        await asyncio.wrap_future(future)


def get_decoded_language(languages: list[SelectedLanguage], token: str | None) -> str | None:
    """Return the code of the language whose token is `token`, or None if that is ambiguous."""
    if not languages:
        return find_language(token).code if token else None
    codes = {language.code for language in languages if token in (language.token, None)}
    return codes.pop() if len(codes) == 1 else None
