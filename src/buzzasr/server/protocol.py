"""The request fields and response formats of OpenAI's transcription API."""

import asyncio
import json
import math
import zlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

import pycountry
from starlette.datastructures import FormData, UploadFile
from starlette.responses import JSONResponse, Response

from buzzasr.errors import BuzzError
from buzzasr.inference.context import check_prompt_length
from buzzasr.inference.recordings import Recording
from buzzasr.server.errors import ApiError
from buzzasr.text.languages import find_language
from buzzasr.text.normalization import join_texts
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.transcripts.subtitles import format_subrip, format_webvtt
from buzzasr.transcripts.types import Segment, Transcript

_RESPONSE_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_MAX_LANGUAGE_LENGTH = 100
# A rounded confidence may be 0, and JSON has no infinity.
_MIN_CONFIDENCE = 1e-4


@dataclass(frozen=True)
class TranscriptionRequest:
    file: UploadFile
    model: str
    languages: list[str]
    """The values of `language` and of `languages[]`."""
    language_param: str
    """The field to name in an error about `languages`."""
    format: str
    stream: bool
    granularities: list[str]
    include: list[str]
    prompt: str
    keywords: list[str]

    @classmethod
    def from_form(cls, form: FormData) -> TranscriptionRequest:
        """Raises `ApiError` for an invalid field."""
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, "Send the audio as the field `file` of a multipart form.", "file")
        format = _get_text_field(form, "response_format") or "json"
        _check_choices("response_format", [format], _RESPONSE_FORMATS)
        stream = _get_text_field(form, "stream").lower() or "false"
        _check_choices("stream", [stream], ("true", "false"))
        granularities = _get_list_field(form, "timestamp_granularities")
        _check_choices("timestamp_granularities", granularities, ("word", "segment"))
        if granularities and format != "verbose_json":
            message = "timestamp_granularities needs response_format verbose_json."
            raise ApiError(400, message, "timestamp_granularities")
        if stream == "true" and format not in ("json", "text", "diarized_json"):
            raise ApiError(400, f"response_format {format} cannot be streamed. Use json, or omit stream.", "stream")
        include = _get_list_field(form, "include")
        _check_choices("include", include, ("logprobs", "subtitles", "progress"))

        language_list = _get_list_field(form, "languages")
        languages = normalize_languages(
            name for name in form.getlist("language") + language_list if isinstance(name, str)
        )
        language_param = "languages" if language_list else "language"
        model = _get_text_field(form, "model")
        prompt = _get_text_field(form, "prompt")
        keywords = [keyword for keyword in _get_list_field(form, "keywords") if isinstance(keyword, str)]
        check_prompt(prompt, keywords)
        is_stream = stream == "true"
        return cls(file, model, languages, language_param, format, is_stream, granularities, include, prompt, keywords)

    @property
    def needs_word_timestamps(self) -> bool:
        return self.format not in ("json", "text") or bool(self.include)


def check_prompt(prompt: str, keywords: list[str]) -> None:
    """Raise `ApiError` if they exceed the limit."""
    try:
        check_prompt_length(prompt, keywords)
    except BuzzError as error:
        raise ApiError(400, str(error), "prompt" if prompt else "keywords", "invalid_value") from error


def normalize_languages(names: Iterable[str]) -> list[str]:
    """Return the distinct `names`, without those that request detection."""
    stripped_names = map(str.strip, names)
    return list(dict.fromkeys(name[:_MAX_LANGUAGE_LENGTH] for name in stripped_names if name not in ("", "auto")))


def _get_text_field(form: FormData, name: str) -> str:
    value = form.get(name)
    return value.strip() if isinstance(value, str) else ""


def _get_list_field(form: FormData, name: str) -> list[Any]:
    return form.getlist(f"{name}[]") + form.getlist(name)


def _check_choices(name: str, values: list[Any], choices: tuple[str, ...]) -> None:
    if any(value not in choices for value in values):
        raise ApiError(400, f"{name} must be one of: {', '.join(choices)}.", name, "invalid_value")


def build_response(
    request: TranscriptionRequest,
    segments: list[Segment],
    recording: Recording,
    language: str | None,
    tokenizer: WhisperTokenizer | None,
) -> Response:
    """`language` is the code of the language that the text was decoded as, or None if that is not known."""
    text = Transcript.from_segments(segments).text
    duration = round(recording.duration, 3)
    if request.format == "text":
        return Response(text + "\n", media_type="text/plain")
    if request.format == "srt":
        return Response(format_subrip(segments, duration), media_type="text/plain")
    if request.format == "vtt":
        return Response(format_webvtt(segments, duration), media_type="text/vtt")
    body: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(duration)}}
    body |= _build_result_fields(segments, recording, language)
    if request.format == "diarized_json":
        body |= {"task": "transcribe", "duration": duration}
        body["segments"] = [_build_diarized_segment(index, segment) for index, segment in enumerate(segments)]
    elif request.format == "verbose_json":
        body |= {"task": "transcribe", "duration": duration, "language": _get_language_name(language)}
        if "segment" in request.granularities or not request.granularities:
            body["segments"] = [_build_verbose_segment(*pair, tokenizer) for pair in enumerate(segments)]
        if "word" in request.granularities:
            body["words"] = [
                {"word": word.text, "start": word.start, "end": word.end, "probability": word.confidence}
                for segment in segments
                for word in segment.words
            ]
    return JSONResponse(body | _build_included_fields(request, segments, duration))


async def generate_events(
    request: TranscriptionRequest, segments: AsyncIterator[Segment], recording: Recording, language: str | None
) -> AsyncIterator[str]:
    """Yield server-sent events whose deltas concatenate to the whole text."""
    text = ""
    sent_segments: list[Segment] = []
    try:
        async for segment in segments:
            delta = join_texts([text, segment.text])[len(text) :]
            if request.format == "diarized_json":
                yield _format_event(_build_diarized_segment(len(sent_segments), segment))
            event: dict[str, Any] = {"type": "transcript.text.delta", "delta": delta}
            if "progress" in request.include:
                event |= {"start": segment.start, "end": segment.end, "duration": recording.expected_duration or None}
            yield _format_event(event | _build_logprobs_field(request, [segment]))
            text += delta
            sent_segments.append(segment)
    except ApiError as error:
        yield _format_event(error.to_json())
    else:
        event = {"type": "transcript.text.done", "text": text}
        event |= _build_result_fields(sent_segments, recording, language)
        if "progress" in request.include:
            event["language"] = _get_language_name(language)
        event |= await asyncio.to_thread(_build_included_fields, request, sent_segments, round(recording.duration, 3))
        yield _format_event(event)


def _format_event(event: dict[str, Any]) -> str:
    return f"data: {json.dumps(event)}\n\n"


def _build_result_fields(segments: list[Segment], recording: Recording, language: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"languages": build_languages_field(language if segments else None)}
    if warnings := recording.list_warnings(has_text=bool(segments)):
        fields["warnings"] = warnings
    return fields


def _build_included_fields(request: TranscriptionRequest, segments: list[Segment], duration: float) -> dict[str, Any]:
    fields = _build_logprobs_field(request, segments)
    if "subtitles" in request.include:
        fields["subtitles"] = {"srt": format_subrip(segments, duration), "vtt": format_webvtt(segments, duration)}
    return fields


def build_languages_field(language: str | None) -> list[dict[str, str]]:
    return [{"code": _get_short_code(language)}] if language else []


def _get_language_name(language: str | None) -> str:
    return find_language(language).name.lower() if language else "unknown"


def _get_short_code(code: str) -> str:
    """Return the ISO 639-1 code, which OpenAI uses, if the language has one."""
    return str(getattr(pycountry.languages.get(alpha_3=code), "alpha_2", find_language(code).own_token or code))


def _build_diarized_segment(index: int, segment: Segment) -> dict[str, Any]:
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{index}",
        "speaker": segment.speaker or "unknown",
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
    }


def _build_verbose_segment(index: int, segment: Segment, tokenizer: WhisperTokenizer | None) -> dict[str, Any]:
    text_bytes = segment.text.encode()
    return {
        "id": index,
        "seek": int(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": tokenizer.encode([segment.text])[0] if tokenizer else [],
        "temperature": 0.0,
        "avg_logprob": _compute_logprob(segment.confidence),
        "compression_ratio": len(text_bytes) / len(zlib.compress(text_bytes)),
        # Only audio that the VAD classifies as speech is decoded.
        "no_speech_prob": 0.0,
    }


def _build_logprobs_field(request: TranscriptionRequest, segments: list[Segment]) -> dict[str, Any]:
    return {"logprobs": build_logprobs(segments)} if "logprobs" in request.include else {}


def build_logprobs(segments: list[Segment]) -> list[dict[str, Any]]:
    return [
        {"token": word.text, "bytes": list(word.text.encode()), "logprob": _compute_logprob(word.confidence)}
        for segment in segments
        for word in segment.words
    ]


def _compute_logprob(confidence: float | None) -> float:
    return math.log(max(confidence or 0, _MIN_CONFIDENCE))
