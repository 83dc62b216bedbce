"""The JSON objects that the review page displays."""

import base64
import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from buzzasr.audio import SAMPLE_RATE, WINDOW_SECONDS, Samples, encode_audio, read_audio
from buzzasr.server.reviewing.database import StoredSegment
from buzzasr.server.reviewing.edits import replace_text
from buzzasr.server.reviewing.session import ReviewSession
from buzzasr.text.scripts import format_character
from buzzasr.transcripts.tiers import parse_channel

type JsonObject = dict[str, Any]

# Word timestamps start slightly after the sound does, and end slightly before it.
_MARGIN_SECONDS = 0.15
_MAX_PLAYBACK_SECONDS = 10 * WINDOW_SECONDS
_PEAK_COUNT = 400
_MAX_GAIN = 10.0
_MAX_LETTER_COUNT = 500


def summarize_segment(session: ReviewSession, stored: StoredSegment) -> JsonObject:
    name = session.plans[stored.recording_id].source.relative_path.as_posix()
    return {
        "id": stored.id,
        "recording": replace_surrogates(name),
        "start": stored.segment.start,
        "end": stored.segment.end,
        "text": stored.current_text,
        "is_checked": stored.segment.is_checked,
    }


def describe_segment(session: ReviewSession, segment_id: int) -> JsonObject:
    """Describe the segment with its words and neighbours or, if it is no longer active, the one that replaced it."""
    stored = session.get_segment(segment_id)
    with session.database.begin_transaction():
        if not stored.is_active:
            stored = session.database.find_replacement(stored) or stored
        previous, following = (session.database.find_neighbor(stored, is_next) for is_next in (False, True))
    segment = stored.segment
    words = segment.words if stored.draft is None else replace_text(segment, stored.draft).words
    return summarize_segment(session, stored) | {
        "revision": stored.revision,
        "stored_text": segment.text,
        "speaker": segment.speaker,
        "words": [
            {"text": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
            for word in ([] if segment.is_checked else words)
            if not math.isnan(word.confidence)
        ],
        "previous": previous and summarize_segment(session, previous),
        "next": following and summarize_segment(session, following),
    }


def read_clip(session: ReviewSession, segment_id: int) -> tuple[float, Samples]:
    """Return the start time and the samples of a segment with its margins."""
    stored = session.get_segment(segment_id)
    segment = stored.segment
    start = max(0.0, segment.start - _MARGIN_SECONDS)
    seconds = min(segment.end + _MARGIN_SECONDS - start, _MAX_PLAYBACK_SECONDS)
    path = Path(session.plans[stored.recording_id].source.name)
    return start, read_audio(path, start, seconds, parse_channel(segment.speaker))


def describe_clip(start: float, samples: Samples) -> JsonObject:
    """Return the waveform and a FLAC file at a normalised level. Browsers cannot play or seek in every recording."""
    samples = np.pad(samples, (0, max(0, _PEAK_COUNT - len(samples))))
    samples = samples / max(float(np.abs(samples).max()), 1 / _MAX_GAIN)
    peaks = np.maximum.reduceat(np.abs(samples), np.linspace(0, len(samples), _PEAK_COUNT, endpoint=False, dtype=int))
    flac = encode_audio((samples * np.iinfo(np.int16).max).astype(np.int16), "s16", "flac")
    return {
        "start": start,
        "seconds": len(samples) / SAMPLE_RATE,
        "peaks": peaks.astype(np.float64).round(2).tolist(),
        "flac": base64.b64encode(flac).decode(),
    }


def describe_letters(alphabet: Iterable[str], extra_letters: str) -> list[JsonObject]:
    """Return a button for each of `extra_letters`, and for each character of `alphabet` that is not ASCII."""
    special_letters = sorted({letter for letter in alphabet if not letter.isascii() and not letter.isspace()})
    if len(special_letters) > _MAX_LETTER_COUNT:
        # A logographic script is typed with an input method.
        special_letters = []
    letters = extra_letters.split() if " " in extra_letters.strip() else list(extra_letters.strip())
    return [
        {"text": letter, "label": format_character(letter), "name": unicodedata.name(letter[0], "").lower()}
        for letter in dict.fromkeys([*letters, *special_letters])
    ]


def replace_surrogates(text: str) -> str:
    """A file name that is not UTF-8 cannot be sent as JSON."""
    return text.encode(errors="replace").decode()
