import numpy as np
import pytest
from helpers import join_clips, read_demo_clips

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.live_segmentation import LiveSegmenter
from buzzasr.audio.segmentation import segment_audio
from buzzasr.training.augmentation import generate_non_speech

CLIPS = read_demo_clips("test", 2)


def list_chunk_spans(blocks):
    segmenter = LiveSegmenter()
    chunks = [chunk for block in blocks for chunk in segmenter.accept_audio(block)] + segmenter.finish()
    return [(chunk.start, chunk.start + len(chunk.samples)) for chunk in chunks]


@pytest.mark.parametrize("gain", [1, 0.003])
def test_a_sentence_is_complete_within_0_7_seconds_of_its_end(gain):
    samples, [(start, end)] = join_clips(CLIPS[:1], 1)
    samples = np.pad(gain * samples, (0, round(0.7 * SAMPLE_RATE)))
    [chunk] = LiveSegmenter().accept_audio(samples + np.random.default_rng(0).normal(0, 2e-5, len(samples)))
    assert chunk.start < start * SAMPLE_RATE
    assert chunk.start + len(chunk.samples) > (end - 0.1) * SAMPLE_RATE


def test_chunks_do_not_depend_on_the_block_sizes_and_are_close_to_those_of_a_file():
    samples, _ = join_clips(CLIPS, 1)
    spans = list_chunk_spans([samples])
    assert list_chunk_spans(np.split(samples, np.sort(np.random.default_rng(0).integers(0, len(samples), 99)))) == spans
    file_chunks = segment_audio([samples], 15 * SAMPLE_RATE)
    file_spans = [(chunk.start, chunk.start + len(chunk.samples)) for chunk in file_chunks]
    assert np.allclose(spans, file_spans, atol=0.4 * SAMPLE_RATE)


def test_synthetic_non_speech_gives_no_chunks():
    assert [seed for seed in range(8) if list_chunk_spans([generate_non_speech(3 * SAMPLE_RATE, seed)])] == []


@pytest.mark.parametrize("sample_count", [0, 1, 511, 8192, 8193])
def test_a_very_short_stream_gives_no_chunks(sample_count):
    assert list_chunk_spans([np.zeros(sample_count, np.float32)]) == []
