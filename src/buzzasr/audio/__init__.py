"""Decode any audio to 16 kHz mono samples, with one timeline and one downmix for every command."""

from buzzasr.audio.arrays import SampleConverter, convert_samples
from buzzasr.audio.encoding import encode_audio, write_flac
from buzzasr.audio.pauses import QUIET_SAMPLES, find_quietest_cut, find_quietest_point
from buzzasr.audio.samples import SAMPLE_RATE, WINDOW_SAMPLES, WINDOW_SECONDS, Gap, Samples
from buzzasr.audio.track import Track, is_media, open_audio, read_audio

__all__ = [
    "QUIET_SAMPLES",
    "SAMPLE_RATE",
    "WINDOW_SAMPLES",
    "WINDOW_SECONDS",
    "Gap",
    "SampleConverter",
    "Samples",
    "Track",
    "convert_samples",
    "encode_audio",
    "find_quietest_cut",
    "find_quietest_point",
    "is_media",
    "open_audio",
    "read_audio",
    "write_flac",
]
