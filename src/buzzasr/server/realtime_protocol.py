"""The client events and the session configuration of OpenAI's Realtime API, for transcription sessions."""

import base64
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import av
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import SENTENCE_PAUSE_SAMPLES
from buzzasr.server.errors import ApiError

_G711_CODECS = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_G711_SAMPLE_RATE = 8000
# OpenAI's clients for these models commit the audio themselves, and need not disable turn detection.
_MODELS_WITHOUT_VAD = ("gpt-live-transcribe", "gpt-realtime-whisper")
_MIN_SILENCE_MILLISECONDS = 200
_MAX_SILENCE_MILLISECONDS = 2000
_MAX_LANGUAGE_COUNT = 200


class _Schema(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(frozen=True)


class AudioFormat(_Schema):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=24_000, ge=8000, le=192_000)
    """For PCM. OpenAI accepts only the default."""

    @property
    def sample_rate(self) -> int:
        return _G711_SAMPLE_RATE if self.type in _G711_CODECS else self.rate

    def decode_samples(self, data: bytes) -> tuple[NDArray[np.int16], bytes]:
        """Return the samples, and the bytes of any incomplete last one."""
        if codec := _G711_CODECS.get(self.type):
            return _build_g711_table(codec)[np.frombuffer(data, np.uint8)], b""
        sample_count = len(data) // 2
        return np.frombuffer(data, "<i2", sample_count), data[2 * sample_count :]


@cache
def _build_g711_table(codec: str) -> NDArray[Any]:
    """Return the 16-bit sample of each byte value."""
    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = _G711_SAMPLE_RATE
    decoder.layout = "mono"
    [frame] = decoder.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray().ravel()


class TurnDetection(_Schema):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    silence_duration_ms: int = 1000 * SENTENCE_PAUSE_SAMPLES // SAMPLE_RATE

    @field_validator("silence_duration_ms")
    @classmethod
    def _clamp_silence(cls, milliseconds: int) -> int:
        return min(max(milliseconds, _MIN_SILENCE_MILLISECONDS), _MAX_SILENCE_MILLISECONDS)


class TranscriptionSettings(_Schema):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = Field(default=None, max_length=_MAX_LANGUAGE_COUNT)
    prompt: str | None = None
    keywords: list[str] | None = None

    def get_prompt(self) -> tuple[str, list[str]]:
        """Return the prompt and the keywords."""
        return self.prompt or "", self.keywords or []


class InputSettings(_Schema):
    format: AudioFormat = AudioFormat()
    transcription: TranscriptionSettings | None = None
    turn_detection: TurnDetection | None = TurnDetection()
    """None means that only the client commits the audio."""

    @property
    def endpoint_samples(self) -> int:
        return (self.turn_detection or TurnDetection()).silence_duration_ms * SAMPLE_RATE // 1000


class _AudioSettings(_Schema):
    input: InputSettings = InputSettings()


class SessionSettings(_Schema):
    type: Literal["transcription"] = "transcription"
    audio: _AudioSettings = _AudioSettings()
    include: list[Literal["item.input_audio_transcription.logprobs"]] | None = None

    @classmethod
    def from_model_name(cls, model: str) -> SessionSettings:
        """Return the initial settings for the `model` of the connection's URL."""
        return cls().apply_update(cls.model_validate({"audio": {"input": {"transcription": {"model": model}}}}))

    @property
    def transcription(self) -> TranscriptionSettings:
        return self.audio.input.transcription or TranscriptionSettings()

    @property
    def stream_settings(self) -> object:
        """Those that cannot change within a stream."""
        return self.audio.input.format, self.audio.input.turn_detection, self.include

    def apply_update(self, update: SessionSettings) -> SessionSettings:
        """Return these settings with the fields that `update` sets."""
        changes = update.audio.input.model_dump(exclude_unset=True)
        transcription_changes = changes.pop("transcription", None) or {}
        if transcription_changes.get("model") in _MODELS_WITHOUT_VAD:
            changes.setdefault("turn_detection", None)
        if transcription_changes.keys() & {"language", "languages"}:
            transcription_changes = {"language": None, "languages": None} | transcription_changes
        changes["transcription"] = self.transcription.model_dump() | transcription_changes
        input_settings = InputSettings.model_validate(self.audio.input.model_dump() | changes)
        include = update.include if "include" in update.model_fields_set else self.include
        return SessionSettings(audio=_AudioSettings(input=input_settings), include=include)

    def to_json(self, session_id: str) -> dict[str, Any]:
        session = self.model_dump()
        if self.audio.input.format.type in _G711_CODECS:
            del session["audio"]["input"]["format"]["rate"]
        return {"id": session_id, "object": "realtime.transcription_session", **session}


class ClientEvent(_Schema):
    type: Literal[
        "session.update", "input_audio_buffer.append", "input_audio_buffer.commit", "input_audio_buffer.clear"
    ]
    audio: str | None = None
    session: SessionSettings | None = None

    @classmethod
    def from_message(cls, message: str | bytes) -> ClientEvent:
        """Raises `ApiError` for an invalid event."""
        try:
            return cls.model_validate_json(message)
        except ValidationError as error:
            details = error.errors(include_input=False)[0]
            param = ".".join(map(str, details["loc"]))
            raise ApiError(400, f"{param or 'The event'}: {details['msg']}.", param or None, "invalid_value") from error

    def decode_audio(self) -> bytes:
        with suppress(ValueError):
            if self.audio is not None:
                return base64.b64decode(self.audio, validate=True)
        raise ApiError(400, "audio must be a Base64 string.", "audio", "invalid_value")


class _EventEnvelope(_Schema):
    event_id: str | None = Field(default=None, max_length=512)


def find_event_id(message: str | bytes) -> str | None:
    """Return the `event_id` of a client event that may be invalid."""
    try:
        return _EventEnvelope.model_validate_json(message).event_id
    except ValidationError:
        return None
