"""Whisper's log-mel spectrogram, computed on the device for windows of any length."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES, WINDOW_SECONDS
from buzzasr.models.device import copy_to_device
from buzzasr.models.masks import create_padding_mask

HOP_SAMPLES = 160
SAMPLES_PER_FRAME = 320
"""Of an encoder frame, which spans two mel frames."""
WINDOW_FRAMES = WINDOW_SAMPLES // SAMPLES_PER_FRAME

_FFT_SAMPLES = 400
# In log10 units below the clip's peak.
DYNAMIC_RANGE = 8
# Trailing silence lets the decoder detect the end of the speech.
_SILENT_FRAMES = 4
# A short window that is nearly full saves no time.
_MAX_SHORT_FRAMES = 1400


def count_short_window_frames(sample_count: int, frame_multiple: int) -> int:
    """Return the encoder frames of the short window for a clip, rounded up to `frame_multiple`."""
    frame_count = math.ceil((sample_count / SAMPLES_PER_FRAME + _SILENT_FRAMES) / frame_multiple) * frame_multiple
    return frame_count if frame_count <= _MAX_SHORT_FRAMES else WINDOW_FRAMES


def create_preprocessor_config(bin_count: int) -> dict[str, object]:
    """Return the content of `preprocessor_config.json`."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": bin_count,
        "sampling_rate": SAMPLE_RATE,
        "n_fft": _FFT_SAMPLES,
        "hop_length": HOP_SAMPLES,
        "chunk_length": WINDOW_SECONDS,
        "n_samples": WINDOW_SAMPLES,
        "nb_max_frames": WINDOW_SAMPLES // HOP_SAMPLES,
    }


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        # Explicitly on the CPU: a model is constructed on the meta device, and these buffers are not loaded.
        self.register_buffer("window", torch.hann_window(_FFT_SAMPLES, device="cpu"), persistent=False)
        self.register_buffer("filters", _compute_mel_filters(bin_count), persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map clips x samples to clips x bins x mel frames. Frames within `lengths` ignore the samples beyond."""
        frame_counts = None if lengths is None else lengths // HOP_SAMPLES
        is_padding = create_padding_mask(frame_counts, audio.shape[1] // HOP_SAMPLES, audio.device)
        # The power spectrum exceeds the range of half precision.
        with torch.autocast("cuda" if audio.is_cuda else "cpu", enabled=False):
            audio = _pad_by_reflection(audio, None if is_padding is None else lengths)
            spectrum = torch.stft(
                audio, _FFT_SAMPLES, HOP_SAMPLES, window=self.window, center=False, return_complex=True
            )
            power = spectrum.real.square() + spectrum.imag.square()
            log_mel = (self.filters @ power)[..., :-1].clamp(min=1e-10).log10()
        if is_padding is not None:
            log_mel = log_mel.masked_fill(is_padding[:, None], -torch.inf)
        floor = log_mel.amax(dim=(1, 2), keepdim=True) - DYNAMIC_RANGE
        return (torch.maximum(log_mel, floor) + 4) / 4


def _pad_by_reflection(audio: Tensor, lengths: Tensor | None) -> Tensor:
    """Pad as a centred STFT does, but reflect each clip at its own length."""
    margin = _FFT_SAMPLES // 2
    padded = F.pad(audio, (margin, margin), "reflect")
    if lengths is None:
        return padded
    last_indices = copy_to_device(lengths, audio.device)[:, None] + (margin - 1)
    offsets = torch.arange(1, margin + 1, device=audio.device)
    return padded.scatter_(1, last_indices + offsets, padded.gather(1, last_indices - offsets))


def _compute_mel_filters(bin_count: int) -> Tensor:
    """Return triangular filters of equal area on Slaney's scale: linear up to 1 kHz (15 mels), logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / log_step, bin_count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    frequencies = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
    peaks = 2 / (edges[2:] - edges[:-2])
    filters = [np.interp(frequencies, edges[index : index + 3], [0, peak, 0]) for index, peak in enumerate(peaks)]
    return torch.from_numpy(np.array(filters)).float()
