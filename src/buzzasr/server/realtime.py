"""A transcription session of OpenAI's Realtime API."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.live_segmentation import LiveSegmenter
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.errors import BuzzError
from buzzasr.inference.recordings import Recording
from buzzasr.inference.streaming import StreamDecoder
from buzzasr.server.deltas import DeltaTracker
from buzzasr.server.errors import ApiError, report_model_error
from buzzasr.server.identification import SUFFICIENT_EXCERPT_SAMPLES
from buzzasr.server.protocol import build_languages_field, build_logprobs, check_prompt, normalize_languages
from buzzasr.server.realtime_connection import RealtimeConnection, create_id
from buzzasr.server.realtime_protocol import ClientEvent, SessionSettings, find_event_id
from buzzasr.server.registry import Candidates, ServedModel
from buzzasr.server.service import TranscriptionService, get_decoded_language
from buzzasr.text.normalization import join_texts
from buzzasr.transcripts.types import Segment, Transcript

_MAX_SESSION_HOURS = 24
# A long message is segmented in parts, so that it occupies a thread only briefly, and its text comes in order.
_MAX_PART_SECONDS = 2
_TRANSCRIPTION_EVENT = "conversation.item.input_audio_transcription"


@dataclass
class _Item:
    """A conversation item: one chunk of speech or, without turn detection, all chunks up to a commit."""

    id: str = field(default_factory=lambda: create_id("item"))
    segments: list[Segment] = field(default_factory=list)
    deltas: DeltaTracker = field(default_factory=DeltaTracker)
    """For the chunk after `segments`."""
    has_speech_started: bool = False
    language: str | None = None


class RealtimeSession:
    """Raises `ApiError` if `model_name` is not served. A model is held only while it decodes, so it can be evicted."""

    def __init__(self, service: TranscriptionService, connection: RealtimeConnection, model_name: str) -> None:
        self._service = service
        self._connection = connection
        self._id = create_id("sess")
        self._settings = SessionSettings.from_model_name(model_name)
        self._candidates = self._find_candidates(self._settings)
        self._model: ServedModel | None = None
        self._is_model_confirmed = False
        self._item = _Item()
        self._previous_item_id: str | None = None
        # Positions count 16 kHz samples from the start of the session.
        self._committed_position = 0
        self._stream_position = 0
        self._start_stream()

    async def run(self) -> None:
        """Handle events until the connection ends."""
        async with self._connection.open():
            await self._connection.send_event("session.created", session=self._settings.to_json(self._id))
            try:
                while True:
                    await self._handle_message(await self._connection.receive_message())
                    if self._position > _MAX_SESSION_HOURS * 3600 * SAMPLE_RATE:
                        message = f"A session has at most {_MAX_SESSION_HOURS} hours of audio. Connect again."
                        raise ApiError(400, message, code="session_expired")
            except BuzzError as error:
                raise report_model_error(error) from error

    @property
    def _position(self) -> int:
        return self._stream_position + self._segmenter.sample_count

    @property
    def _has_turn_detection(self) -> bool:
        return self._settings.audio.input.turn_detection is not None

    async def _handle_message(self, message: str | bytes) -> None:
        try:
            event = ClientEvent.from_message(message)
            match event.type:
                case "session.update":
                    await self._update_settings(event.session or SessionSettings())
                case "input_audio_buffer.append":
                    await self._append_audio(event.decode_audio())
                case "input_audio_buffer.commit":
                    await self._commit_audio()
                case "input_audio_buffer.clear":
                    await self._clear_audio()
        except ApiError as error:
            self._service.metrics.error_count.labels(error.status).inc()
            await self._connection.send_error(error, find_event_id(message))

    async def _update_settings(self, update: SessionSettings) -> None:
        settings = self._settings.apply_update(update)
        candidates = self._find_candidates(settings)
        check_prompt(*settings.transcription.get_prompt())
        needs_restart = settings.stream_settings != self._settings.stream_settings or candidates != self._candidates
        if needs_restart:
            await self._finish_stream()
        if candidates != self._candidates:
            self._model = None
            self._is_model_confirmed = False
        self._settings = settings
        self._candidates = candidates
        self._decoder.set_prompt(*settings.transcription.get_prompt())
        if needs_restart:
            self._start_stream()
        await self._connection.send_event("session.updated", session=settings.to_json(self._id))

    def _find_candidates(self, settings: SessionSettings) -> Candidates:
        transcription = settings.transcription
        languages = normalize_languages([transcription.language or "", *(transcription.languages or [])])
        language_param = "languages" if transcription.languages else "language"
        return self._service.registry.find_candidates(transcription.model or "", languages, language_param)

    def _start_stream(self) -> None:
        input_settings = self._settings.audio.input
        self._segmenter = LiveSegmenter(input_settings.format.sample_rate, input_settings.endpoint_samples)
        self._incomplete_sample = b""
        self._select_model(next(iter(self._candidates)) if len(self._candidates) == 1 else self._model)

    def _select_model(self, model: ServedModel | None) -> None:
        self._model = model
        tokens = [language.token for language in self._candidates[model]] if model else []
        self._decoder = StreamDecoder(tokens, word_timestamps=bool(self._settings.include))
        self._decoder.set_prompt(*self._settings.transcription.get_prompt())

    async def _finish_stream(self) -> None:
        """Add the buffered speech to the item. Call `_start_stream` next."""
        for chunk in await asyncio.to_thread(self._segmenter.finish):
            await self._start_speech(chunk)
            await self._decode_final(chunk)
        self._stream_position = self._position

    async def _append_audio(self, data: bytes) -> None:
        audio_format = self._settings.audio.input.format
        samples, self._incomplete_sample = audio_format.decode_samples(self._incomplete_sample + data)
        part_length = _MAX_PART_SECONDS * audio_format.sample_rate
        for offset in range(0, len(samples), part_length):
            for chunk in await asyncio.to_thread(self._segmenter.accept_audio, samples[offset : offset + part_length]):
                await self._handle_endpoint(chunk)
        if open_chunk := self._segmenter.get_open_chunk():
            await self._start_speech(open_chunk)
            if not self._connection.has_backlog:
                await self._decode_partial(open_chunk)
        elif self._item.has_speech_started and self._has_turn_detection:
            # The VAD has rejected the sound with more context, or `_update_settings` has ended the speech.
            await self._complete_item(self._position)

    async def _handle_endpoint(self, chunk: AudioChunk) -> None:
        await self._start_speech(chunk)
        await self._decode_final(chunk)
        if self._has_turn_detection:
            await self._complete_item(self._stream_position + chunk.start + len(chunk.samples))

    async def _commit_audio(self) -> None:
        if self._position == self._committed_position:
            message = "The audio buffer is empty. Append audio before a commit."
            raise ApiError(400, message, code="input_audio_buffer_commit_empty")
        await self._finish_stream()
        self._start_stream()
        await self._complete_item(self._position)

    async def _clear_audio(self) -> None:
        self._stream_position = self._position
        self._committed_position = self._stream_position
        self._start_stream()
        self._item = _Item()
        await self._connection.send_event("input_audio_buffer.cleared")

    async def _start_speech(self, chunk: AudioChunk) -> None:
        if self._has_turn_detection and not self._item.has_speech_started:
            self._item.has_speech_started = True
            start = _to_milliseconds(self._stream_position + chunk.start)
            await self._send_item_event("input_audio_buffer.speech_started", audio_start_ms=start)

    async def _identify_language(self, chunk: AudioChunk) -> ServedModel:
        """Select the model again for each chunk, until one is long enough to be reliable."""
        if len(self._candidates) > 1 and not self._is_model_confirmed:
            model = await self._service.identifier.select_model(self._candidates, Recording(chunk.samples, "The audio"))
            self._is_model_confirmed = len(chunk.samples) >= SUFFICIENT_EXCERPT_SAMPLES
            if model != self._model:
                self._select_model(model)
        assert self._model
        return self._model

    async def _decode_partial(self, chunk: AudioChunk) -> None:
        if len(chunk.samples) >= SUFFICIENT_EXCERPT_SAMPLES:
            await self._identify_language(chunk)
        if self._model and self._decoder.is_partial_due(chunk, self._segmenter.sample_count):
            await self._run_model(self._model, self._decoder.decode_partial, chunk)
            await self._send_delta(self._decoder.partial_text, is_final=False)

    async def _decode_final(self, chunk: AudioChunk) -> None:
        model = await self._identify_language(chunk)
        segments = await self._run_model(model, self._decoder.decode_final, chunk)
        self._service.metrics.audio_seconds.labels(model.name).inc(len(chunk.samples) / SAMPLE_RATE)
        await self._send_delta(Transcript.from_segments(segments).text, is_final=True)
        self._item.deltas = DeltaTracker()
        if segments:
            self._item.segments += segments
            self._item.language = get_decoded_language(self._candidates[model], self._decoder.language_token)

    async def _run_model[Result](self, model: ServedModel, task: Callable[..., Result], chunk: AudioChunk) -> Result:
        async with self._service.model_pool.acquire_model(model) as batcher:
            return await asyncio.wrap_future(batcher.submit_live_task(task, chunk))

    async def _send_delta(self, hypothesis: str, is_final: bool) -> None:
        previous_text = self._item.segments[-1].text if self._item.segments else ""
        separated = join_texts([previous_text, hypothesis]).removeprefix(previous_text) if hypothesis else ""
        if delta := self._item.deltas.compute_delta(separated, is_final):
            await self._send_item_event(f"{_TRANSCRIPTION_EVENT}.delta", content_index=0, delta=delta)

    async def _complete_item(self, end_position: int) -> None:
        item = self._item
        if item.has_speech_started:
            await self._send_item_event(
                "input_audio_buffer.speech_stopped", audio_end_ms=_to_milliseconds(end_position)
            )
        await self._send_item_event("input_audio_buffer.committed", previous_item_id=self._previous_item_id)
        message = {"id": item.id, "object": "realtime.item", "type": "message", "role": "user", "status": "completed"}
        for event_type in ("conversation.item.added", "conversation.item.done"):
            content = {"content": [{"type": "input_audio"}]}
            await self._connection.send_event(
                event_type, item=message | content, previous_item_id=self._previous_item_id
            )
        await self._send_item_event(
            f"{_TRANSCRIPTION_EVENT}.completed",
            content_index=0,
            transcript=Transcript.from_segments(item.segments).text,
            usage={"type": "duration", "seconds": round((end_position - self._committed_position) / SAMPLE_RATE, 3)},
            languages=build_languages_field(item.language),
            logprobs=build_logprobs(item.segments) if self._settings.include else None,
        )
        self._previous_item_id = item.id
        self._committed_position = end_position
        self._item = _Item()

    async def _send_item_event(self, type: str, **fields: Any) -> None:
        await self._connection.send_event(type, item_id=self._item.id, **fields)


def _to_milliseconds(position: int) -> int:
    return 1000 * position // SAMPLE_RATE
