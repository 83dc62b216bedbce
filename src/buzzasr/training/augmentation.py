"""Render an example's audio, with the distortions of real recordings. The result depends only on the example."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from buzzasr.audio import SAMPLE_RATE, Samples, encode_audio, open_audio
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.training.config import Config
from buzzasr.training.examples import Distortion, Example

type AudioReader = Callable[[StoredAudio], Samples]

_NOISE_SNR_RANGE_DB = (10, 35)
_NOISE_SAMPLES = 2**15
_BABBLE_SNR_RANGE_DB = (5, 20)
_RT60_RANGE_SECONDS = (0.15, 0.9)
_DIRECT_TO_REVERBERANT_RANGE_DB = (-6, 10)
_LOW_CUTOFF_RANGE_HZ = (100, 400)
_HIGH_CUTOFF_RANGE_HZ = (3000, 3800)
_MU = 255
# FFmpeg's codec, its sample format, and bit rates at which its artefacts are audible.
_CODECS = (("opus", "flt", (6000, 8000, 12_000)), ("mp3", "fltp", (8000, 16_000, 24_000)))
_CODEC_PEAK = 0.5
# Silence after a signal keeps a circular transform from wrapping its end onto its start.
_FFT_MARGIN = 256
_RESAMPLED_LENGTH_MULTIPLE = 64
_FREQUENCY_MASK_COUNT = 2
# In feature frames of 10 ms.
_MAX_TIME_MASK_WIDTH = 16


def render_window(example: Example, read_audio: AudioReader, config: Config) -> Samples:
    """Return the `example.length` samples of `example`, with its speed perturbation and its distortion."""
    if not example.segments:
        return generate_non_speech(example.length, example.seed)
    window = np.zeros(example.length, np.float32)
    for segment in example.segments:
        samples = perturb_speed(read_audio(segment.clip.audio), segment.clip.length)
        window[segment.start : segment.end] = samples[: example.length - segment.start]
    return distort_window(window, example.distortion, read_audio, config) if example.distortion else window


def distort_window(window: Samples, distortion: Distortion, read_audio: AudioReader, config: Config) -> Samples:
    """Apply, in the order of a real recording and each with its probability: a room, babble, noise and a channel."""
    rng = np.random.default_rng([distortion.seed, 2])
    level_rng = np.random.default_rng([distortion.seed, 0])
    if rng.random() < config.reverb_share * distortion.strength:
        window = add_reverberation(window, rng)
    if distortion.babble_sources:
        babble = mix_babble([read_audio(source) for source in distortion.babble_sources], len(window), rng)
        window = add_at_snr(window, babble, rng.uniform(*_BABBLE_SNR_RANGE_DB))
    if level_rng.random() < config.noise_share * distortion.strength:
        snr = level_rng.uniform(*_NOISE_SNR_RANGE_DB)
        window = add_at_snr(window, generate_colored_noise(_NOISE_SAMPLES, level_rng).astype(np.float32), snr)
    if rng.random() < config.telephone_share * distortion.strength:
        window = simulate_telephone(window, rng)
    if rng.random() < config.codec_share * distortion.strength:
        window = apply_lossy_codec(window, rng)
    if config.gain_decibels:
        window = window * np.float32(10 ** (level_rng.uniform(-1, 1) * config.gain_decibels / 20))
    return window


def perturb_speed(samples: Samples, length: int) -> Samples:
    """Resample to `length` samples, which also shifts the pitch. Frequencies that would alias are removed."""
    if length == len(samples):
        return samples
    input_length = _get_fft_length(len(samples))
    block_count = round(input_length * length / len(samples) / _RESAMPLED_LENGTH_MULTIPLE)
    spectrum = np.fft.rfft(samples, input_length, norm="forward")
    return np.fft.irfft(spectrum, block_count * _RESAMPLED_LENGTH_MULTIPLE, norm="forward")[:length].astype(np.float32)


def add_at_snr(window: Samples, noise: Samples, snr_db: float) -> Samples:
    """Add `noise`, repeated as needed, at `snr_db` below the level of `window`."""
    gain = window.std() * 10 ** (-snr_db / 20) / (noise.std() or 1)
    return window + np.resize(noise * np.float32(gain), len(window))


def mix_babble(clips: Sequence[Samples], length: int, rng: np.random.Generator) -> Samples:
    """Return `length` samples of `clips` together, each at the same level and looped from a random offset."""
    babble = np.zeros(length, np.float32)
    for clip in clips:
        babble += np.resize(np.roll(clip, rng.integers(len(clip))), length) / (clip.std() or np.float32(1))
    return babble


def add_reverberation(window: Samples, rng: np.random.Generator) -> Samples:
    """Convolve with a synthetic room impulse response: the direct sound, then exponentially decaying noise."""
    response_length = round(rng.uniform(*_RT60_RANGE_SECONDS) * SAMPLE_RATE)
    response = rng.standard_normal(response_length) * np.logspace(0, -3, response_length)
    response *= 10 ** (-rng.uniform(*_DIRECT_TO_REVERBERANT_RANGE_DB) / 20) / np.linalg.norm(response)
    response[0] = 1
    fft_length = _get_fft_length(len(window) + response_length)
    unit_response = (response / np.linalg.norm(response)).astype(np.float32)
    spectrum = np.fft.rfft(window, fft_length) * np.fft.rfft(unit_response, fft_length)
    return np.fft.irfft(spectrum, fft_length)[: len(window)].astype(np.float32)


def simulate_telephone(window: Samples, rng: np.random.Generator) -> Samples:
    """Quantise to 8-bit mu-law, and keep a random band of about 300 to 3,400 Hz."""
    peak = np.abs(window).max() or np.float32(1)
    levels = np.rint(np.log1p(_MU * np.abs(window) / peak) / np.log1p(_MU) * 127) / 127
    quantized = np.sign(window) * np.expm1(levels * np.log1p(_MU)) * peak / _MU
    fft_length = _get_fft_length(len(window))
    frequencies = np.fft.rfftfreq(fft_length, 1 / SAMPLE_RATE)
    low_cutoff = rng.uniform(*_LOW_CUTOFF_RANGE_HZ)
    high_cutoff = rng.uniform(*_HIGH_CUTOFF_RANGE_HZ)
    gains = np.interp(frequencies, [low_cutoff / 2, low_cutoff, high_cutoff, high_cutoff + 200], [0, 1, 1, 0])
    return np.fft.irfft(np.fft.rfft(quantized, fft_length) * gains, fft_length)[: len(window)].astype(np.float32)


def apply_lossy_codec(window: Samples, rng: np.random.Generator) -> Samples:
    """Encode with Opus or MP3 at a low bit rate, and decode again."""
    codec, sample_format, bit_rates = _CODECS[rng.integers(len(_CODECS))]
    gain = np.float32(_CODEC_PEAK / (np.abs(window).max() or 1))
    # A file that is shorter than a few frames cannot be probed.
    padded = np.pad(window * gain, (0, max(0, SAMPLE_RATE - len(window))))
    content = encode_audio(padded, sample_format, codec, int(rng.choice(bit_rates)))
    with open_audio(io.BytesIO(content), codec) as track:
        decoded = track.read_samples()[: len(window)]
    return np.pad(decoded, (0, len(window) - len(decoded))) / gain


def _get_fft_length(sample_count: int) -> int:
    """Return a length with only small prime factors, which leaves a margin after `sample_count` samples."""
    min_length = sample_count + _FFT_MARGIN
    shift = min_length.bit_length() - 3
    return ((min_length >> shift) + 1) << shift


def draw_spec_augment_masks(
    example: Example, bin_count: int, frame_count: int, config: Config
) -> tuple[NDArray[np.bool], NDArray[np.bool]]:
    """Return the frequency mask (`bin_count`) and the time mask (`frame_count`) of SpecAugment (Park et al., 2019)."""
    rng = np.random.default_rng([example.seed, 1])
    strength = example.augmentation_strength
    frequency_mask = np.zeros(bin_count, bool)
    max_width = round(2 * config.masked_bins * strength * bin_count / _FREQUENCY_MASK_COUNT)
    for width in rng.integers(0, min(max_width, bin_count) + 1, _FREQUENCY_MASK_COUNT):
        start = rng.integers(bin_count - width + 1)
        frequency_mask[start : start + width] = True
    time_mask = np.zeros(frame_count, bool)
    mask_count = rng.poisson(2 * config.masked_time * strength * frame_count / _MAX_TIME_MASK_WIDTH)
    for start in rng.integers(frame_count, size=mask_count):
        time_mask[start : start + rng.integers(_MAX_TIME_MASK_WIDTH + 1)] = True
    return frequency_mask, time_mask


def generate_colored_noise(length: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return `length` samples with a random spectral slope between those of white and brown noise."""
    spectrum = np.fft.rfft(rng.standard_normal(length))
    return np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** rng.uniform(0, 1), length)


def generate_non_speech(length: int, seed: int) -> Samples:
    """Return `length` samples of silence, colored noise, mains hum or musical notes, at a random level."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(["silence", "noise", "hum", "notes"], p=[0.2, 0.4, 0.2, 0.2])
    if kind == "silence":
        return np.zeros(length, np.float32)
    if kind == "noise":
        signal = generate_colored_noise(length, rng)
    else:
        note_length = round(rng.uniform(0.15, 1) * SAMPLE_RATE)
        notes = 110 * 2 ** (rng.integers(0, 36, length // note_length + 1) / 12)
        pitch = np.full(length, rng.choice([50, 60])) if kind == "hum" else notes.repeat(note_length)[:length]
        phase = 2 * np.pi * pitch.cumsum() / SAMPLE_RATE
        signal = np.sum([rng.random() * np.sin(harmonic * phase) / harmonic for harmonic in range(1, 5)], axis=0)
    level = 10 ** rng.uniform(-3.5, -0.7)
    samples: Samples = (signal * level / signal.std()).astype(np.float32)
    return samples
