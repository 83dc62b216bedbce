"""The Whisper model family."""

from buzzasr.models.base import register_model_family
from buzzasr.models.whisper.family import WhisperFamily

register_model_family(WhisperFamily())
