from itertools import chain, pairwise

import numpy as np
from helpers import compute_cer, read_demo_clips
from hypothesis import given
from hypothesis import strategies as st

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.inference.chunk_results import ChunkResult, merge_chunk_results
from buzzasr.inference.driver import DecodingDriver
from buzzasr.transcripts.types import Word


@given(st.integers(0, 999), st.integers(31, 100))
def test_each_word_is_kept_once_although_overlapping_chunks_align_it_differently(seed, seconds):
    rng = np.random.default_rng(seed)
    boundaries = np.cumsum(rng.uniform(0.25, 1.2, 400))
    word_spans = {f"w{index}": span for index, span in enumerate(pairwise(boundaries[boundaries < seconds].tolist()))}

    def decode_chunk(chunk):
        chunk_start = chunk.start / SAMPLE_RATE
        chunk_end = (chunk.start + len(chunk.samples)) / SAMPLE_RATE
        jitter = rng.uniform(-0.05, 0.05)
        words = []
        for text, (start, end) in word_spans.items():
            if start < chunk_end and end > chunk_start:
                hypothesis = text if chunk_start <= start and end <= chunk_end else "truncated"
                words.append(Word(max(start, chunk_start) + jitter, min(end, chunk_end) + jitter, hypothesis, 1))
        return ChunkResult.from_chunk(chunk, " ".join(word.text for word in words), words, "en")

    chunks = AudioChunk(0, rng.random(seconds * SAMPLE_RATE, np.float32)).split_into_windows()
    segments = list(merge_chunk_results(map(decode_chunk, chunks)))
    assert " ".join(segment.text for segment in segments).split() == list(word_spans)
    assert all(first.end <= second.start for first, second in pairwise(segments))


def test_a_word_across_a_chunk_boundary_is_kept_once(trained_run_directory):
    driver = DecodingDriver.load(trained_run_directory)
    chunk = AudioChunk(0, read_demo_clips("test", 1)[0])

    def recognize_words(chunks):
        results = driver.decode_chunks(chunks, ["ka"] * len(chunks), [True] * len(chunks))
        return [word for segment in merge_chunk_results(chain.from_iterable(results)) for word in segment.words]

    expected_words = recognize_words([chunk])
    expected_text = " ".join(word.text for word in expected_words)
    assert len(expected_words) > 2
    for split_word in expected_words[1:-1]:
        split_index = round(SAMPLE_RATE * (split_word.start + split_word.end) / 2)
        words = recognize_words(chunk.split_at(split_index, min(split_index, 12_000)))
        assert len(words) == len(expected_words)
        assert compute_cer([expected_text], [" ".join(word.text for word in words)]) < 15
