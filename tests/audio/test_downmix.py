"""Every channel counts, and nothing is cancelled or clipped, in files, arrays and streams."""

import io

import av
import numpy as np
import pytest
from audio_builders import encode_chirp, encode_wav, generate_chirp, measure_start
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.audio import SampleConverter, convert_samples, open_audio

CHIRP = generate_chirp(3)
DETERMINISTIC_SETTINGS = settings(max_examples=25, derandomize=True, deadline=None, database=None)
SAMPLE_RATES = st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000])


def read_as_file(samples, sample_rate=16_000, **span):
    with open_audio(io.BytesIO(encode_wav(samples, sample_rate))) as track:
        return track.read_samples(**span)


def read_as_stream(samples, sample_rate=16_000):
    converter = SampleConverter(sample_rate)
    blocks = [converter.convert(samples[start : start + 3001]) for start in range(0, len(samples), 3001)]
    return np.concatenate([*blocks, converter.flush()])


parametrize_readers = pytest.mark.parametrize("read_samples", [read_as_file, convert_samples, read_as_stream])


@parametrize_readers
@pytest.mark.parametrize("channel_count", [2, 3, 6, 8])
def test_every_channel_has_the_same_weight(read_samples, channel_count):
    for weights in np.eye(channel_count, dtype=np.float32):
        np.testing.assert_allclose(read_samples(np.outer(CHIRP, weights)), CHIRP / channel_count, atol=1e-6)


@parametrize_readers
@pytest.mark.parametrize("weights", [(1, -1), (1, -0.6), (0, 1, -1), (1, -1, -1, 1, 0, 0)])
def test_channels_of_opposite_polarity_add_up(read_samples, weights):
    expected = CHIRP * np.abs(weights).mean()
    np.testing.assert_allclose(read_samples(np.outer(CHIRP, weights)), expected, atol=1e-6)


def test_polarity_that_changes_midway_is_followed():
    right = np.concatenate([CHIRP[:16_000], -CHIRP[16_000:]])
    np.testing.assert_allclose(read_as_file(np.stack([CHIRP, right], axis=1)), CHIRP, atol=1e-6)


@parametrize_readers
def test_unrelated_channels_are_averaged(read_samples):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (32_005, 2)).astype(np.float32)
    np.testing.assert_allclose(read_samples(noise), noise.mean(axis=1), atol=1e-6)


def test_one_channel_can_be_selected():
    np.testing.assert_array_equal(read_as_file(np.outer(CHIRP, [0, 0, -1]), channel=3), -CHIRP)


@parametrize_readers
@pytest.mark.parametrize("gain", [3, 25, 32768])
def test_float_samples_over_full_scale_are_scaled(read_samples, gain):
    np.testing.assert_allclose(read_samples(gain * CHIRP), CHIRP / 0.4, atol=1e-3)


def test_a_quiet_span_has_the_gain_of_its_whole_file():
    samples = np.concatenate([CHIRP, 10 * CHIRP])
    np.testing.assert_allclose(read_as_file(samples, offset=1, seconds=1), CHIRP[16_000:32_000] / 4, atol=1e-4)


def test_a_lossy_stream_over_full_scale_is_not_clipped():
    with open_audio(io.BytesIO(encode_chirp("ogg-vorbis", 3, gain=10))) as track:
        samples = track.read_samples(1, 1)
    assert np.corrcoef(samples, CHIRP[16_000:32_000])[0, 1] > 0.995


@pytest.mark.parametrize(("codec", "layout"), [("ac3", "5.1(side)"), ("libopus", "7.1")])
def test_every_channel_of_a_compressed_stream_counts(codec, layout):
    channel_count = av.AudioLayout(layout).nb_channels
    # The fourth channel is the LFE, which lossy codecs limit to about 120 Hz.
    samples = np.zeros((channel_count, 48_000), np.float32)
    samples[3] = 0.4 * np.sin(2 * np.pi * 60 * np.arange(48_000) / 48_000)
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream(codec, 48_000, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = 48_000
        container.mux(stream.encode(frame) + stream.encode())
    with open_audio(file) as track:
        assert track.read_samples(0.2, 0.5).max() == pytest.approx(0.4 / channel_count, rel=0.2)


def test_one_corrupt_sample_does_not_silence_the_recording():
    samples = generate_chirp(12)
    samples[100] = 1e6
    np.testing.assert_array_equal(read_as_file(samples)[2000:], samples[2000:])


@parametrize_readers
def test_samples_that_are_not_finite_become_zeros(read_samples):
    samples = CHIRP.copy()
    samples[8000:8003] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(read_samples(samples), np.nan_to_num(samples, posinf=0, neginf=0))


@DETERMINISTIC_SETTINGS
@given(SAMPLE_RATES, st.lists(st.floats(-5, 5), min_size=1, max_size=8), st.floats(0, 3.2), st.floats(0, 2))
def test_a_span_has_the_samples_of_the_whole_recording(sample_rate, weights, offset, seconds):
    noise = np.random.default_rng(0).normal(0, 0.05, (3 * sample_rate, len(weights)))
    samples = (np.outer(generate_chirp(3, sample_rate), weights) + noise).astype(np.float32)
    start = round(offset * 16_000)
    expected = convert_samples(samples, sample_rate)[start : start + round(seconds * 16_000)]
    np.testing.assert_allclose(read_as_file(samples, sample_rate, offset=offset, seconds=seconds), expected, atol=1e-5)


@DETERMINISTIC_SETTINGS
@given(SAMPLE_RATES)
def test_a_stream_is_resampled_like_a_whole_array(sample_rate):
    samples = generate_chirp(2, sample_rate)
    np.testing.assert_allclose(read_as_stream(samples, sample_rate), convert_samples(samples, sample_rate), atol=1e-6)


@pytest.mark.parametrize(
    "samples",
    [
        (generate_chirp(3, 44_100) * 32768).astype(np.int16),
        (generate_chirp(3, 44_100) * 128 + 128).astype(np.uint8),
        np.stack([generate_chirp(3, 44_100)] * 2),
        generate_chirp(3, 44_100).tolist(),
    ],
    ids=["int16", "uint8", "channels first", "list"],
)
def test_an_array_may_have_any_usual_dtype_and_shape(samples):
    assert measure_start(convert_samples(samples, 44_100)[16_000:32_000]) == 1


def test_converting_does_not_modify_the_array():
    samples = 10 * CHIRP
    convert_samples(samples)
    np.testing.assert_array_equal(samples, 10 * CHIRP)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "message"),
    [
        (np.zeros((100, 100)), 16_000, r"shape \(100, 100\)"),
        (np.zeros((2, 2, 100)), 16_000, "shape"),
        (np.zeros(100, np.int64), 16_000, "dtype int64"),
        (CHIRP, 16, "sample_rate is 16"),
    ],
)
def test_an_unusable_array_is_refused(samples, sample_rate, message):
    with pytest.raises(BuzzError, match=message):
        convert_samples(samples, sample_rate)
