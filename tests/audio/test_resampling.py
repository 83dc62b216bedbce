"""A pooled filter gives the samples of a new FFmpeg resampler."""

import av
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr.audio import convert_samples


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([8000, 11_025, 22_050, 22_254, 24_000, 32_000, 44_100, 48_000, 96_000]), st.integers(500, 9000))
def test_samples_do_not_depend_on_earlier_signals(sample_rate, frame_count):
    samples = np.random.default_rng(frame_count).uniform(-0.4, 0.4, frame_count).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = sample_rate
    resampler = av.AudioResampler("fltp", "mono", 16_000)
    expected = [output.to_ndarray()[0] for output in resampler.resample(frame) + resampler.resample(None)]
    np.testing.assert_allclose(convert_samples(samples, sample_rate), np.concatenate(expected), atol=1e-6)


def test_signals_shorter_than_the_filter_keep_their_length():
    for frame_count in range(1, 120):
        assert abs(len(convert_samples(np.full(frame_count, 0.1), 48_000)) - frame_count / 3) <= 1
