"""Run whole commands on `FakeBackend`: a model directory without weights, and a VAD that accepts `make_speech`."""

import numpy as np
from fake_backend import FakeBackend

from buzzasr.audio.vad import FRAME_SAMPLES
from buzzasr.storage.model_info import MODEL_FORMAT, ModelInfo, read_model_info, write_model_info
from buzzasr.utils.io import write_json


def write_fake_model(directory, language_tokens):
    directory.mkdir(parents=True)
    write_json(directory / "config.json", {"model_type": "whisper"})
    info = ModelInfo(format=MODEL_FORMAT, language_tokens=language_tokens, short_context=True, live_ids=[])
    write_model_info(directory, info)
    return directory


def load_fake_backend(directory, *_):
    return FakeBackend(language_tokens=read_model_info(directory).language_tokens)


def detect_nonzero_frames(block):
    frames = np.pad(block, (0, -len(block) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    return frames.any(axis=1).astype(np.float32)


def patch_vad(monkeypatch):
    """Classify every frame that is not silent as speech. The real VAD rejects tones."""
    monkeypatch.setattr("buzzasr.audio.segmentation.VoiceActivityDetector", lambda: detect_nonzero_frames)
    monkeypatch.setattr("buzzasr.audio.live_segmentation.LiveVoiceActivityDetector", lambda: detect_nonzero_frames)
