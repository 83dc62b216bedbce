from itertools import pairwise

import numpy as np
import pytest
from fake_model import detect_nonzero_frames
from helpers import read_demo_clips
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import segment_audio
from buzzasr.audio.vad import FRAME_SAMPLES
from buzzasr.training.augmentation import generate_non_speech


@st.composite
def segmented_recordings(draw):
    """Draw the samples of alternating silence and noise, a maximum chunk length, and the resulting chunks."""
    pause_and_speech_frames = st.tuples(st.integers(1, 150), st.integers(4, 60) | st.integers(4, 1500))
    frame_counts = np.array(draw(st.lists(pause_and_speech_frames, max_size=8)), int).ravel()
    is_speech = np.resize([False, True], len(frame_counts)).repeat(FRAME_SAMPLES * frame_counts)
    is_speech = np.pad(is_speech, (0, draw(st.integers(0, FRAME_SAMPLES - 1))))
    samples = np.where(is_speech, np.random.default_rng(0).uniform(0.1, 1, len(is_speech)), 0).astype(np.float32)
    max_chunk_samples = draw(st.sampled_from([12, 15, 30])) * SAMPLE_RATE
    blocks = np.array_split(samples, draw(st.integers(1, 9)))
    return samples, max_chunk_samples, list(segment_audio(blocks, max_chunk_samples, detect_nonzero_frames))


@given(segmented_recordings())
def test_chunks_within_the_maximum_length_cover_all_speech(recording):
    samples, max_chunk_samples, chunks = recording
    is_covered = np.zeros(len(samples), bool)
    for chunk in chunks:
        assert 0 < len(chunk.samples) <= max_chunk_samples
        assert np.array_equal(chunk.samples, samples[chunk.start :][: len(chunk.samples)])
        is_covered[chunk.start :][: len(chunk.samples)] = True
    assert is_covered[samples > 0].all()


@given(segmented_recordings())
def test_a_chunk_ends_in_a_pause_or_overlaps_the_next(recording):
    samples, _, chunks = recording
    for first, second in pairwise(chunks):
        stop = first.start + len(first.samples)
        if np.isfinite(first.keep_until):
            assert second.start / SAMPLE_RATE < second.keep_after < first.keep_until < stop / SAMPLE_RATE - 1
        else:
            assert stop <= second.start
            assert not samples[stop - 1]


def test_synthetic_non_speech_gives_no_chunks():
    assert [seed for seed in range(30) if list(segment_audio([generate_non_speech(5 * SAMPLE_RATE, seed)]))] == []


@pytest.mark.parametrize("gain", [1, 0.003])
def test_speech_is_detected_at_any_gain(gain):
    [clip] = read_demo_clips("test", 1)
    noise = np.random.default_rng(0).normal(0, 2e-5, 5 * SAMPLE_RATE).astype(np.float32)
    [chunk] = segment_audio([noise, gain * clip, noise])
    assert 4 * SAMPLE_RATE < chunk.start <= 5 * SAMPLE_RATE
    assert len(clip) < len(chunk.samples) < len(clip) + 1.5 * SAMPLE_RATE
