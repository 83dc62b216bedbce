"""Prepare an utterance for display: the differences between two transcripts, and its audio as a `data:` URL."""

import base64
from pathlib import Path

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from buzzasr.audio import encode_audio, read_audio
from buzzasr.errors import BuzzError
from buzzasr.reports.page import DiffSpan

MAX_EMBEDDED_SECONDS = 45

# Every browser plays MP3, and at this rate it is a fifth the size of FLAC.
_BIT_RATE = 32_000
_PEAK_LEVEL = 0.8
_MAX_GAIN = 100


def diff_graphemes(reference: str, hypothesis: str) -> tuple[list[DiffSpan], list[DiffSpan]]:
    """Return the spans of each text. They end at grapheme boundaries, since a separated mark would not display."""
    reference_graphemes = regex.findall(r"\X", reference)
    hypothesis_graphemes = regex.findall(r"\X", hypothesis)
    reference_spans = []
    hypothesis_spans = []
    for edit in Levenshtein.opcodes(reference_graphemes, hypothesis_graphemes):
        differs = edit.tag != "equal"
        if edit.tag != "insert":
            reference_spans.append(("".join(reference_graphemes[edit.src_start : edit.src_end]), differs))
        if edit.tag != "delete":
            hypothesis_spans.append(("".join(hypothesis_graphemes[edit.dest_start : edit.dest_end]), differs))
    return reference_spans, hypothesis_spans


def embed_audio(path: Path, offset: float, seconds: float, channel: int | None) -> str | None:
    """Return a `data:` URL of up to `MAX_EMBEDDED_SECONDS` of a file, at an audible level. None if it is unreadable."""
    try:
        samples = read_audio(path, offset, min(seconds, MAX_EMBEDDED_SECONDS), channel)
    except BuzzError:
        return None
    if not len(samples):
        return None
    gain = _PEAK_LEVEL / max(float(np.abs(samples).max()), _PEAK_LEVEL / _MAX_GAIN)
    encoded = encode_audio(gain * samples, "fltp", "mp3", _BIT_RATE)
    return f"data:audio/mpeg;base64,{base64.b64encode(encoded).decode()}"
