"""A telephone channel, and synthetic sounds that are not speech."""

import io

import av
import numpy as np

from buzzasr.audio import SAMPLE_RATE, open_audio

TELEPHONE_RATE = 8000


def filter_band(samples, low_hz, high_hz):
    spectrum = np.fft.rfft(samples)
    frequencies = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    return np.fft.irfft(spectrum * ((low_hz <= frequencies) & (frequencies <= high_hz)), len(samples))


def simulate_telephone(samples):
    """Limit to 300-3400 Hz, encode as 8 kHz mu-law, and decode again."""
    narrowband = filter_band(samples, 300, 3400)[:: SAMPLE_RATE // TELEPHONE_RATE]
    frame = av.AudioFrame.from_ndarray((32767 * narrowband.clip(-1, 1)).astype(np.int16)[None], layout="mono")
    frame.sample_rate = TELEPHONE_RATE
    file = io.BytesIO()
    with av.open(file, "w", "wav") as container:
        stream = container.add_stream("pcm_mulaw", TELEPHONE_RATE, layout="mono")
        container.mux(stream.encode(frame) + stream.encode(None))
    with open_audio(file, "telephone") as track:
        return np.concatenate(list(track.read_blocks()))[: len(samples)]


def synthesize_noise(times, rng):
    """Return noise with a random spectral slope, between white and brown."""
    spectrum = np.fft.rfft(rng.standard_normal(len(times)))
    return np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** rng.uniform(0, 1), len(times))


def synthesize_gusts(times, rng):
    """Return noise whose level changes a few times a second."""
    knots = np.arange(0, times[-1] + 1, rng.uniform(0.1, 0.8))
    return synthesize_noise(times, rng) * np.interp(times, knots, rng.random(len(knots)) ** 3)


def synthesize_hum(times, rng):
    return _synthesize_harmonics(np.full(len(times), rng.choice([50.0, 60.0])), rng.random(rng.integers(3, 40)))


def synthesize_melody(times, rng, vibrato_depth=0.0):
    note_seconds = rng.uniform(0.12, 0.8)
    note_indices = (times / note_seconds).astype(int)
    pitches = rng.uniform(110, 330) * 2 ** (rng.integers(0, 15, note_indices[-1] + 1) / 12)
    vibrato = 1 + vibrato_depth * np.sin(2 * np.pi * rng.uniform(4.5, 7) * times)
    note_times = times % note_seconds
    envelope = np.minimum(1, note_times / rng.uniform(0.005, 0.05)) * np.exp(-note_times * rng.uniform(0, 6))
    return envelope * _synthesize_harmonics(pitches[note_indices] * vibrato, rng.random(rng.integers(2, 12)))


def synthesize_vibrato(times, rng):
    return synthesize_melody(times, rng, rng.uniform(0.005, 0.03))


def synthesize_chords(times, rng):
    chord_seconds = rng.uniform(0.3, 2)
    chord_indices = (times / chord_seconds).astype(int)
    roots = 110 * 2 ** (rng.integers(0, 18, chord_indices[-1] + 1) / 12)
    amplitudes = rng.random(rng.integers(2, 8))
    intervals = (0, rng.choice([3, 4]), 7, 12)
    chord = sum(_synthesize_harmonics(roots[chord_indices] * 2 ** (step / 12), amplitudes) for step in intervals)
    return chord * np.exp(-(times % chord_seconds) * rng.uniform(0, 4))


def synthesize_drums(times, rng):
    beat_seconds = rng.uniform(0.3, 0.7)
    kick_times = times % (2 * beat_seconds)
    kick = np.sin(2 * np.pi * (50 * kick_times + 4 * (1 - np.exp(-25 * kick_times)))) * np.exp(-12 * kick_times)
    noise = rng.standard_normal(len(times))
    snare = filter_band(noise, 150, 6000) * np.exp(-25 * ((times + beat_seconds) % (2 * beat_seconds)))
    cymbal = filter_band(noise, 4000, 8000) * np.exp(-60 * (times % (beat_seconds / 2)))
    return kick + 0.4 * snare + 0.2 * cymbal


def synthesize_band(times, rng):
    parts = [synthesize(times, rng) for synthesize in (synthesize_vibrato, synthesize_chords, synthesize_drums)]
    return sum(rng.uniform(0.5, 1) * part / part.std() for part in parts)


def synthesize_ring_tone(times, rng):
    """Return one of the ringing, busy and dial tones, or a warbling ringer."""
    cadences = [((440, 480), 2, 4), ((425,), 1, 4), ((400, 450), 0.4, 0.2), ((480, 620), 0.5, 0.5), ((350, 440), 1, 0)]
    frequencies, on_seconds, off_seconds = cadences[rng.integers(len(cadences))]
    tone = sum(np.sin(2 * np.pi * frequency * times) for frequency in frequencies)
    if rng.random() < 0.3:
        tone = _synthesize_harmonics(rng.uniform(500, 1300) * np.where(times % 0.06 < 0.03, 1, 1.25), [1, 0, 1])
    return tone * (times % (on_seconds + off_seconds) < on_seconds)


def synthesize_dtmf(times, rng):
    key_seconds = rng.uniform(0.12, 0.6)
    key_indices = (times / key_seconds).astype(int)
    rows = rng.choice([697, 770, 852, 941], key_indices[-1] + 1)[key_indices]
    columns = rng.choice([1209, 1336, 1477], key_indices[-1] + 1)[key_indices]
    return (np.sin(2 * np.pi * rows * times) + np.sin(2 * np.pi * columns * times)) * (times / key_seconds % 1 < 0.6)


def synthesize_clicks(times, rng):
    """Return random impulses, convolved with a decaying resonance."""
    impulses = np.zeros(len(times))
    impulses[rng.integers(0, len(times), 1 + round(times[-1] * rng.uniform(0.5, 8)))] = 1
    response_times = times[:1600]
    resonance = np.cos(2 * np.pi * rng.uniform(150, 3000) * response_times) + rng.normal(0, 0.3, len(response_times))
    return np.convolve(impulses, resonance * np.exp(-response_times * rng.uniform(40, 1000)))[: len(times)]


def synthesize_siren(times, rng):
    sweep = 1 + 0.3 * np.sin(2 * np.pi * rng.uniform(0.2, 3) * times)
    return _synthesize_harmonics(rng.uniform(500, 1100) * sweep, rng.random(rng.integers(1, 5)))


NON_SPEECH = {
    "noise": synthesize_noise,
    "gusts": synthesize_gusts,
    "hum": synthesize_hum,
    "melody": synthesize_melody,
    "vibrato": synthesize_vibrato,
    "chords": synthesize_chords,
    "drums": synthesize_drums,
    "band": synthesize_band,
    "ring tone": synthesize_ring_tone,
    "DTMF": synthesize_dtmf,
    "clicks": synthesize_clicks,
    "siren": synthesize_siren,
}


def synthesize_non_speech(kind, seed):
    """Return 0.5 to 12 s at any level. Half start after a pause, and odd seeds pass through the telephone channel."""
    rng = np.random.default_rng([seed, list(NON_SPEECH).index(kind)])
    times = np.arange(round(0.5 * 24 ** rng.random() * SAMPLE_RATE)) / SAMPLE_RATE
    sound = NON_SPEECH[kind](times, rng)
    sound = np.pad(sound / np.abs(sound).max(), rng.integers(2) * rng.integers(SAMPLE_RATE))
    sound = 10 ** rng.uniform(-2, -0.2) * (sound + rng.normal(0, 10 ** rng.uniform(-5, -2), len(sound)))
    return simulate_telephone(sound) if seed % 2 else sound.astype(np.float32)


def _synthesize_harmonics(pitches, amplitudes):
    phases = 2 * np.pi * pitches.cumsum() / SAMPLE_RATE
    return sum(
        amplitude / number * np.sin(number * phases) * (number * pitches < SAMPLE_RATE / 2)
        for number, amplitude in enumerate(amplitudes, 1)
    )
