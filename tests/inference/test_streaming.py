import threading
import tracemalloc
from itertools import count, pairwise

import numpy as np
import pytest
from fake_backend import create_fake_driver, make_speech
from helpers import compute_cer, join_clips, read_demo_clips, read_demo_rows
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import buzzasr
from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.inference.streaming import StreamDecoder

TEXT = "hello world"
SPEECH = make_speech(TEXT)
SILENCE = np.zeros(SAMPLE_RATE, np.float32)
LONG_TEXT = " ".join(["the quick brown fox jumps over the lazy dog"] * 7)


@pytest.fixture
def recognizer(fake_vad):
    with buzzasr.Recognizer(create_fake_driver("ctc"), ["ka"]) as recognizer:
        yield recognizer


def stream_blocks(stream, blocks):
    return [segment for block in blocks for segment in stream.accept_audio(block)] + stream.finish()


def test_text_is_partial_during_speech_and_final_after_a_pause(recognizer):
    stream = recognizer.open_stream()
    assert stream.accept_audio(SILENCE) == []
    assert stream.partial_text == ""
    assert stream.accept_audio(SPEECH[: len(SPEECH) * 2 // 3]) == []
    assert stream.partial_text.startswith("hello")
    [segment] = stream.accept_audio(np.concatenate([SPEECH[len(SPEECH) * 2 // 3 :], SILENCE[: SAMPLE_RATE // 2]]))
    assert [word.text for word in segment.words] == TEXT.split()
    assert segment.start == pytest.approx(1, abs=0.05)
    assert stream.partial_text == ""
    assert stream.finish() == []


def test_finish_returns_the_remaining_speech_once(recognizer):
    stream = recognizer.open_stream()
    assert [segment.text for segment in stream_blocks(stream, [SPEECH])] == [TEXT]
    assert stream.finish() == []
    with pytest.raises(buzzasr.BuzzError, match="finished"):
        stream.accept_audio(SPEECH)


def test_speech_without_a_pause_is_cut_with_no_word_lost_or_repeated(recognizer):
    stream = recognizer.open_stream()
    segments = stream.accept_audio(make_speech(LONG_TEXT))
    final_text = " ".join(segment.text for segment in segments)
    assert final_text
    assert LONG_TEXT.startswith(f"{final_text} {stream.partial_text[:20]}")
    assert " ".join(segment.text for segment in segments + stream.finish()) == LONG_TEXT


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["one", "two words"]), min_size=1, max_size=4), st.floats(0.5, 3), st.integers(1, 60))
def test_a_stream_has_the_text_of_the_file(recognizer, texts, pause_seconds, block_count):
    samples, _ = join_clips(list(map(make_speech, texts)), pause_seconds)
    segments = stream_blocks(recognizer.open_stream(), np.array_split(samples, block_count))
    assert [segment.text for segment in segments] == texts
    assert " ".join(texts) == recognizer.transcribe(samples).text
    assert all(first.end <= second.start for first, second in pairwise(segments))


def test_integer_stereo_at_another_rate_is_converted(recognizer):
    stereo = (32767 * SPEECH).astype(np.int16).repeat(6).reshape(-1, 2)
    segments = stream_blocks(recognizer.open_stream(sample_rate=48_000), np.array_split(stereo, 20))
    assert [segment.text for segment in segments] == [TEXT]


def test_invalid_audio_and_a_closed_recognizer_raise_buzz_error(recognizer):
    stream = recognizer.open_stream()
    with pytest.raises(buzzasr.BuzzError, match="dtype"):
        stream.accept_audio(b"bytes")
    recognizer.close()
    with pytest.raises(buzzasr.BuzzError, match="closed"):
        stream_blocks(stream, [SPEECH])


def test_partial_text_is_decoded_only_when_it_is_read_and_the_speech_has_grown(fake_vad):
    driver = create_fake_driver()
    with buzzasr.Recognizer(driver, ["ka"]) as recognizer:
        stream = recognizer.open_stream()
        stream.accept_audio(SPEECH)
        assert driver.backend.encoded_batches == []
        assert stream.partial_text == stream.partial_text != ""
    assert len(driver.backend.encoded_batches) == 1


def test_a_partial_result_decodes_a_bounded_window_and_has_all_the_words():
    driver = create_fake_driver()
    decoder = StreamDecoder(["ka"])
    speech = make_speech(LONG_TEXT[:130])
    for stop in range(SAMPLE_RATE // 2, len(speech), SAMPLE_RATE // 2):
        decoder.decode_partial(driver, AudioChunk(SAMPLE_RATE, speech[:stop]))
        assert LONG_TEXT.startswith(decoder.partial_text)
    assert len(decoder.partial_text) > 120
    assert max(driver.backend.encoded_batches) <= [4 * SAMPLE_RATE]


def test_a_slow_model_gets_longer_intervals_between_partial_results():
    times = iter([0, 2, 2, 2])
    decoder = StreamDecoder(["ka"], clock=lambda: next(times))
    decoder.decode_partial(create_fake_driver(), AudioChunk(0, SILENCE))
    assert not decoder.is_partial_due(AudioChunk(0, np.tile(SILENCE, 3)), 3 * SAMPLE_RATE)
    assert decoder.is_partial_due(AudioChunk(0, np.tile(SILENCE, 4)), 4 * SAMPLE_RATE)


def test_the_language_is_kept_once_it_was_detected_in_a_long_chunk():
    driver = create_fake_driver(language_tokens={"kat": "ka", "hye": "hy"})
    decoder = StreamDecoder(["ka", "hy"])
    tokens = []
    for index, (detected_token, text) in enumerate([("ka", TEXT), ("hy", 4 * TEXT), ("ka", TEXT)]):
        driver.backend.detected_token = detected_token
        decoder.decode_final(driver, AudioChunk(10 * index * SAMPLE_RATE, make_speech(text)))
        tokens.append(decoder.language_token)
    assert tokens == ["ka", "hy", "hy"]


def test_a_stream_does_not_wait_for_the_batch_of_a_file(fake_vad):
    call_counter = count()
    batch_started = threading.Event()
    stream_finished = threading.Event()

    def recognize(_):
        if not next(call_counter):
            batch_started.set()
            stream_finished.wait(60)
        return TEXT

    with buzzasr.Recognizer(create_fake_driver(recognize=recognize), ["ka"]) as recognizer:
        thread = threading.Thread(target=recognizer.transcribe, args=[SPEECH])
        thread.start()
        batch_started.wait(60)
        stream_blocks(recognizer.open_stream(), [SPEECH])
        assert thread.is_alive()
        stream_finished.set()
        thread.join()


def test_memory_does_not_grow_with_speech_or_silence(recognizer):
    stream = recognizer.open_stream()
    block = np.concatenate([SPEECH, np.tile(SILENCE, 9)])
    tracemalloc.start()
    try:
        stream.accept_audio(block)
        initial_bytes, _ = tracemalloc.get_traced_memory()
        for _ in range(3):
            stream.accept_audio(block)
        assert tracemalloc.get_traced_memory()[0] - initial_bytes < SPEECH.nbytes
    finally:
        tracemalloc.stop()


def test_a_real_model_transcribes_a_stream(trained_run_directory):
    samples, _ = join_clips(read_demo_clips("test", 2), 1)
    with buzzasr.load(trained_run_directory) as recognizer:
        stream = recognizer.open_stream()
        segments = stream.accept_audio(samples[: 3 * SAMPLE_RATE])
        assert stream.partial_text
        segments += stream_blocks(stream, [samples[3 * SAMPLE_RATE :]])
    assert compute_cer([row["text"] for row in read_demo_rows("test", 2)], [segment.text for segment in segments]) < 35
