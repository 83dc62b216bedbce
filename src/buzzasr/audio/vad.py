"""Voice activity detection (VAD).

Silero VAD finds candidate frames. It also responds to tones and music, so a logistic regression on six features has to
confirm them.
"""

import math
from functools import cache
from importlib.metadata import distribution
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from buzzasr.audio.samples import SAMPLE_RATE, Samples
from buzzasr.utils.arrays import Floats, Ints

FRAME_SAMPLES = 512

_CONTEXT_SAMPLES = 64
WARM_UP_FRAMES = 16
# Silero misses quiet speech, so each frame is scaled by the peak within this many frames of it.
_LEVEL_RADIUS = 48
_TARGET_PEAK = 0.4
_MAX_GAIN = 800.0
# Speech is a run of frames above the low threshold, enough of which are confirmed.
SPEECH_LOW_THRESHOLD = 0.25
MIN_CONFIRMED_FRAMES = 4
_MIN_SPEECH_SCORE = -0.5
# A recording this short is nearly always one utterance, and has few frames that could confirm it.
_SHORT_RECORDING_SAMPLES = 3 * SAMPLE_RATE
_MIN_SHORT_RECORDING_SCORE = -2.0
_MAX_UNCONFIRMED_PROBABILITY = 0.99
# A run is also speech if this many frames exceed the high threshold, for voices that the regression misclassifies.
_SPEECH_HIGH_THRESHOLD = 0.9
_MIN_HIGH_FRAMES = 20

_TELEPHONE_BAND_HZ = (250, 3500)
_PITCH_BAND_HZ = (60, 350)
_PITCH_BAND_GAIN = 2.0
_HIGH_BAND_GAIN = 0.5
_FFT_SIZE_MULTIPLE = 8192
# With the default normalisation, NumPy transforms float32 in float64, which is over twice as slow.
_FFT_NORM: Final = "ortho"

# For the columns of `compute_features`. Fitted by benchmarks/vad_weights.py.
_REGRESSION_WEIGHTS = np.array([2.04, -4.6, -14.03, -7.14, -6.02, -1.58], np.float32)
_REGRESSION_BIAS = 32.29

# The factor cancels that of `_FFT_NORM`.
_HANN_WINDOW = math.sqrt(2 * FRAME_SAMPLES) * np.hanning(2 * FRAME_SAMPLES).astype(np.float32)
_SPECTRUM_BINS = slice(6, 218)  # 94 to 3,400 Hz.
_LOW_BIN_COUNT = 10  # Up to 250 Hz.
_PROBABILITY_RANGE = (0.002, 0.98)
_PEAK_BIN_COUNT = 8
_ENVELOPE_RADIUS_BINS = 5
# Lags and radii in frames.
_STATIONARITY_LAG = 4
_STATIONARITY_RADIUS = 4
_CONTEXT_RADIUS = 16
_NOISE_FLOOR_RADIUS = 32
# In a live stream, the filters get this much context on each side of a block.
_FILTER_MARGIN_SAMPLES = 2 * FRAME_SAMPLES
_PROVISIONAL_FRAMES = 12

type _LstmState = tuple[Floats, Floats]
_INITIAL_STATE: _LstmState = (np.zeros((1, 1, 128), np.float32), np.zeros((1, 1, 128), np.float32))


class VoiceActivityDetector:
    """Holds Silero's state for one recording, which it is given block by block."""

    def __init__(self) -> None:
        self._state = _INITIAL_STATE
        self._context: Floats = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._is_first_block = True

    def __call__(self, samples: Samples) -> Floats:
        """Return each frame's probability of speech, which is 1 only if it is confirmed.

        Only the last block may end in part of a frame.
        """
        is_short_recording = self._is_first_block and len(samples) < _SHORT_RECORDING_SAMPLES
        min_score = _MIN_SHORT_RECORDING_SCORE if is_short_recording else _MIN_SPEECH_SCORE
        return _confirm_frames(samples, self.compute_probabilities(samples), min_score)

    def compute_probabilities(self, samples: Samples) -> Floats:
        """Return Silero's probability of speech for each frame."""
        warm_up_frames = WARM_UP_FRAMES if self._is_first_block else 0
        extended = _extend_bandwidth(_prepend_warm_up(samples) if self._is_first_block else samples)
        self._is_first_block = False
        frames = _split_frames(self._context, extended)
        self._context = frames[-1, -_CONTEXT_SAMPLES:]
        probabilities, self._state = _run_silero(_normalize_level(frames), self._state)
        return probabilities[warm_up_frames:]


class LiveVoiceActivityDetector:
    """For blocks of a few frames. The first has at least `WARM_UP_FRAMES`, unless it is also the last.

    The gain and the features need right context, so the newest frames are provisional, and are computed again.
    """

    def __init__(self) -> None:
        self._samples: Samples = np.zeros(0, np.float32)
        self._frames: Floats = np.zeros((1, _CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)
        self._provisional_count = 0
        # Up to the provisional frames.
        self._state = _INITIAL_STATE
        self._probabilities: Floats = np.zeros(0, np.float32)

    def __call__(self, samples: Samples) -> Floats:
        """Return revised probabilities for the provisional frames of earlier blocks, and then those of `samples`."""
        new_frames = self._filter_block(samples if len(self._samples) else _prepend_warm_up(samples))
        frames = np.concatenate([self._frames, new_frames])
        pending_frames = _normalize_level(frames)[-self._provisional_count - len(new_frames) :]
        settled, self._state = _run_silero(pending_frames[:-_PROVISIONAL_FRAMES], self._state)
        provisional, _ = _run_silero(pending_frames[-_PROVISIONAL_FRAMES:], self._state)
        self._provisional_count = _PROVISIONAL_FRAMES
        self._frames = frames[-_LEVEL_RADIUS - _PROVISIONAL_FRAMES :]

        history_frames = _NOISE_FLOOR_RADIUS + _PROVISIONAL_FRAMES
        window = np.concatenate([self._samples, samples])
        self._samples = window[-history_frames * FRAME_SAMPLES :]
        self._probabilities = np.concatenate([self._probabilities[-history_frames:], settled])
        probabilities = np.concatenate([self._probabilities, provisional])[-math.ceil(len(window) / FRAME_SAMPLES) :]
        return _confirm_frames(window, probabilities, _MIN_SPEECH_SCORE)[-len(pending_frames) :]

    def _filter_block(self, samples: Samples) -> Floats:
        """Return Silero's input frames. Without the margins, hum would cause a click at the edges of each block."""
        history = self._samples[-_FILTER_MARGIN_SAMPLES:]
        padding = (_FILTER_MARGIN_SAMPLES - len(history), _FILTER_MARGIN_SAMPLES)
        padded = np.pad(np.concatenate([history, samples]), padding, "reflect", reflect_type="odd")
        extended = _extend_bandwidth(padded)[_FILTER_MARGIN_SAMPLES:-_FILTER_MARGIN_SAMPLES]
        return _split_frames(self._frames[-1, -_CONTEXT_SAMPLES:], extended)


def _prepend_warm_up(samples: Samples) -> Samples:
    """Silero classifies any abrupt onset as speech, so a recording is preceded by its mirrored start."""
    return np.pad(samples, (WARM_UP_FRAMES * FRAME_SAMPLES, 0), "reflect")


def _split_frames(context: Floats, samples: Samples) -> Floats:
    """Return a row for each frame, which starts with the `_CONTEXT_SAMPLES` before it."""
    padded = np.concatenate([context, samples, np.zeros(-len(samples) % FRAME_SAMPLES, np.float32)])
    return sliding_window_view(padded, _CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]


def _normalize_level(frames: Floats) -> Floats:
    peaks = np.pad(np.abs(frames).max(axis=1), _LEVEL_RADIUS)
    levels = sliding_window_view(peaks, 2 * _LEVEL_RADIUS + 1).max(axis=1)
    gains = _TARGET_PEAK / levels.clip(min=_TARGET_PEAK / _MAX_GAIN)
    normalized: Floats = frames * gains[:, None]
    return normalized


def _run_silero(frames: Floats, state: _LstmState) -> tuple[Floats, _LstmState]:
    inputs = {"input": frames, "h": state[0], "c": state[1]}
    probabilities, hidden, cell = _load_session().run(["speech_probs", "hn", "cn"], inputs)
    return np.ravel(probabilities), (hidden, cell)


def _confirm_frames(samples: Samples, probabilities: Floats, min_score: float) -> Floats:
    """Return Silero's `probabilities`, with 1 for exactly those candidates whose speech score exceeds `min_score`."""
    is_candidate = probabilities > SPEECH_LOW_THRESHOLD
    if not is_candidate.any():
        return probabilities
    is_confirmed = is_candidate & (compute_speech_scores(samples, probabilities) > min_score)
    return np.where(is_confirmed, 1, probabilities.clip(max=_MAX_UNCONFIRMED_PROBABILITY))


def get_speech_spans(probabilities: Floats) -> Ints:
    """Return the start and stop sample of each span of speech, from the output of `VoiceActivityDetector`."""
    runs = np.flatnonzero(np.diff(probabilities > SPEECH_LOW_THRESHOLD, prepend=False, append=False)).reshape(-1, 2)
    is_confirmed = _count_in_runs(probabilities >= 1, runs) >= MIN_CONFIRMED_FRAMES
    is_sustained = _count_in_runs(probabilities > _SPEECH_HIGH_THRESHOLD, runs) >= _MIN_HIGH_FRAMES
    spans: Ints = FRAME_SAMPLES * runs[is_confirmed | is_sustained]
    return spans


def _count_in_runs(mask: NDArray[np.bool], runs: Ints) -> Ints:
    cumulative_counts = np.r_[0, np.cumsum(mask)]
    counts: Ints = cumulative_counts[runs[:, 1]] - cumulative_counts[runs[:, 0]]
    return counts


def _extend_bandwidth(samples: Samples) -> Samples:
    """Regenerate the fundamental and the high band by rectification. Silero misses telephone speech without them.

    The original low band is dropped, so that hum and rumble do not set the gain.
    """
    size = len(samples) + -len(samples) % _FFT_SIZE_MULTIPLE
    low_bin, high_bin = (hertz * size // SAMPLE_RATE + 1 for hertz in _TELEPHONE_BAND_HZ)
    pitch_bins = slice(_PITCH_BAND_HZ[0] * size // SAMPLE_RATE + 1, math.ceil(_PITCH_BAND_HZ[1] * size / SAMPLE_RATE))
    spectrum = np.fft.rfft(samples - samples.mean(), size, norm=_FFT_NORM)
    spectrum[:low_bin] = 0
    rectified = np.abs(np.fft.irfft(spectrum[:high_bin], size, norm=_FFT_NORM))
    harmonics = np.fft.rfft(rectified, norm=_FFT_NORM)
    spectrum[pitch_bins] += _PITCH_BAND_GAIN * harmonics[pitch_bins]
    spectrum[high_bin:] += _HIGH_BAND_GAIN * harmonics[high_bin:]
    return np.fft.irfft(spectrum, size, norm=_FFT_NORM)[: len(samples)].astype(np.float32)


@cache
def _load_session() -> Any:
    import onnxruntime

    # Located by path, because importing silero_vad sets torch to one thread for the whole process.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def compute_speech_scores(samples: Samples, probabilities: Floats) -> Floats:
    """Return the log odds of speech for each frame. `probabilities` are Silero's."""
    scores: Floats = compute_features(samples, probabilities) @ _REGRESSION_WEIGHTS + _REGRESSION_BIAS
    return scores


def compute_features(samples: Samples, probabilities: Floats) -> Floats:
    """Return (frames, 6) local means: of Silero's logit, of the spectrum's stationarity over 128 and 32 ms, of its
    peakiness and entropy, and of its share of power under 250 Hz.
    """
    padded = np.pad(samples, (FRAME_SAMPLES // 2, FRAME_SAMPLES // 2 + -len(samples) % FRAME_SAMPLES))
    windows = sliding_window_view(padded, len(_HANN_WINDOW))[::FRAME_SAMPLES] * _HANN_WINDOW
    magnitudes = np.abs(np.fft.rfft(windows, norm=_FFT_NORM))[:, _SPECTRUM_BINS] + 1e-9
    amplitudes = np.linalg.norm(magnitudes, axis=1)
    power_shares = np.square(magnitudes / amplitudes[:, None])
    entropy = -np.sum(power_shares * np.log(power_shares + 1e-12), axis=1)
    peak_share = np.partition(power_shares, -_PEAK_BIN_COUNT)[:, -_PEAK_BIN_COUNT:].sum(axis=1)
    peakiness = -np.log10(1.0001 - peak_share)
    partials = _compute_partials(magnitudes)
    # The partials of a musical note are stationary, and those of a voice are not.
    long_similarities = _compute_similarities(partials, _STATIONARITY_LAG)
    long_stationarity = np.maximum(long_similarities[: len(partials)], long_similarities[-len(partials) :])
    short_stationarity = _compute_similarities(partials, 1)[1:]
    clipped = probabilities.clip(*_PROBABILITY_RANGE)
    logits = np.log(clipped / (1 - clipped))

    # The means describe the foreground sound: pauses, steady noise and unlikely frames get low weights.
    noise_floor = sliding_window_view(np.pad(amplitudes, _NOISE_FLOOR_RADIUS, "edge"), 2 * _NOISE_FLOOR_RADIUS + 1).min(
        axis=1
    )
    frame_weights = (amplitudes - 0.9 * noise_floor) * (probabilities + 0.1)
    columns = [
        _compute_local_mean(logits, frame_weights, _CONTEXT_RADIUS),
        _compute_local_mean(long_stationarity, frame_weights, _STATIONARITY_RADIUS),
        _compute_local_mean(short_stationarity, frame_weights, _CONTEXT_RADIUS),
        _compute_local_mean(peakiness, frame_weights, _CONTEXT_RADIUS),
        _compute_local_mean(entropy, frame_weights, _CONTEXT_RADIUS),
        _compute_local_mean(power_shares[:, :_LOW_BIN_COUNT].sum(axis=1), frame_weights, _CONTEXT_RADIUS),
    ]
    return np.stack(columns, axis=1)


def _compute_partials(magnitudes: Floats) -> Floats:
    """Return each frame's spectrum without its envelope, at unit length."""
    compressed = np.sqrt(magnitudes)
    width = 2 * _ENVELOPE_RADIUS_BINS + 1
    bins = np.arange(-_ENVELOPE_RADIUS_BINS - 1, compressed.shape[1] + _ENVELOPE_RADIUS_BINS)
    cumulative = np.cumsum(compressed.take(bins, axis=1, mode="clip"), axis=1)
    partials: Floats = compressed - (cumulative[:, width:] - cumulative[:, :-width]) / width
    partials /= np.linalg.norm(partials, axis=1, keepdims=True) + 1e-9
    return partials


def _compute_similarities(partials: Floats, lag: int) -> Floats:
    """Return the cosine similarities of frames that are `lag` apart, with `lag` zeros at each end."""
    return np.pad(np.sum(partials[lag:] * partials[:-lag], axis=1), lag)


def _compute_local_mean(values: Floats, weights: Floats, radius: int) -> Floats:
    kernel = np.ones(2 * radius + 1, np.float32)
    means: Floats = np.convolve(values * weights, kernel) / np.convolve(weights, kernel)
    return means[radius:-radius]
