"""Times follow the container's timeline, and seeking agrees with reading from the start."""

import io
import tracemalloc
from fractions import Fraction
from functools import cache
from unittest.mock import ANY

import av
import numpy as np
import pytest
from audio_builders import FORMATS, encode_chirp, generate_chirp, measure_start, overwrite_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

from buzzasr import BuzzError
from buzzasr.audio import open_audio

RAW_FORMATS = ["mp3-cbr", "mp3-vbr", "adts", "ac3"]
VIDEO_FORMATS = [name for name in FORMATS if name.startswith(("mkv", "mp4", "ts"))]
TIMESTAMPED_FORMATS = [*VIDEO_FORMATS, "webm-opus", "flac"]
COMPRESSED_FORMATS = [*RAW_FORMATS, *TIMESTAMPED_FORMATS, "ogg-opus", "ogg-vorbis"]
# ADTS and MPEG-TS do not store the encoder's delay.
CODEC_DELAY_SECONDS = 0.03
# AAC and AC-3 decoders add pseudo-random noise, which depends on where decoding began.
DECODER_NOISE = 0.02

OFFSETS = st.floats(0, 13)
DURATIONS = st.floats(0.05, 3)


def create_deterministic_settings(max_examples):
    return settings(max_examples=max_examples, derandomize=True, deadline=None, database=None)


def read_span(content, offset=0.0, seconds=None):
    with open_audio(io.BytesIO(content), "story") as track:
        return track.read_samples(offset, seconds), track.gaps


read_cached_file = cache(read_span)


def assert_seek_matches(content, offset, seconds):
    start = round(offset * 16_000)
    expected = read_cached_file(content)[0][start : start + round(seconds * 16_000)]
    np.testing.assert_allclose(read_span(content, offset, seconds)[0], expected, atol=DECODER_NOISE)


def measure_error(content, offset, chirp_second):
    samples = read_cached_file(content)[0]
    return abs(measure_start(samples[round(offset * 16_000) :][:8000]) - chirp_second)


class UnseekableFile(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("name", FORMATS)
@create_deterministic_settings(6)
@given(OFFSETS, DURATIONS)
def test_seeking_matches_sequential_reading(name, offset, seconds):
    assert_seek_matches(encode_chirp(name, 12), offset, seconds)


@pytest.mark.parametrize("name", FORMATS)
def test_an_intact_file_has_no_gaps(name):
    assert read_cached_file(encode_chirp(name, 12))[1] == []


@pytest.mark.parametrize("name", ["mp3-vbr", "ogg-opus", "webm-opus", "mp4-aac", "mkv-aac"])
def test_a_stored_encoder_delay_is_removed(name):
    assert measure_error(encode_chirp(name, 12), 8, 8) < 0.001


@pytest.mark.parametrize("name", ["mp3-vbr", "ogg-opus", "ts-aac", "mp4-aac", "aiff"])
@create_deterministic_settings(3)
@given(st.lists(OFFSETS, min_size=2, max_size=4))
def test_one_track_reads_spans_in_any_order(name, span_offsets):
    content = encode_chirp(name, 12)
    with open_audio(io.BytesIO(content)) as track:
        for offset in span_offsets:
            expected = read_span(content, offset, 1)[0]
            np.testing.assert_allclose(track.read_samples(offset, 1), expected, atol=DECODER_NOISE)


@create_deterministic_settings(16)
@given(st.sampled_from(VIDEO_FORMATS), st.floats(0.05, 9), OFFSETS)
def test_audio_that_starts_late_keeps_the_time_of_the_video(name, delay, offset):
    content = encode_chirp(name, 4, delay=delay)
    assert measure_error(content, delay + 2, 2) < 0.003
    assert_seek_matches(content, offset, 2)


def test_a_late_start_is_not_a_gap():
    assert read_span(encode_chirp("mp4-aac", 2, delay=1))[1] == []


@create_deterministic_settings(20)
@given(st.sampled_from(TIMESTAMPED_FORMATS), st.floats(1, 5), st.floats(0.25, 3), OFFSETS)
def test_a_timestamp_gap_becomes_silence_and_is_reported(name, start, length, offset):
    content = encode_chirp(name, 10, gap=(start, start + length))
    samples, gaps = read_cached_file(content)
    assert gaps == [pytest.approx((start, start + length), abs=0.25)]
    assert not samples[round(gaps[0].start * 16_000) + 1 : round(gaps[0].end * 16_000) - 400].any()
    assert measure_error(content, 9, 9) < CODEC_DELAY_SECONDS
    assert_seek_matches(content, offset, 2)


def test_a_span_reports_only_its_part_of_a_gap():
    content = encode_chirp("mkv-aac", 12, gap=(4, 8))
    assert read_span(content, 5, 1)[1] == [(5, 6)]
    assert read_span(content, 9, 1)[1] == []


def test_a_span_inside_a_gap_is_silence_of_its_length():
    assert read_span(encode_chirp("mkv-aac", 12, gap=(4, 8)), 5, 1)[0].tolist() == [0] * 16_000


@pytest.mark.parametrize("name", COMPRESSED_FORMATS)
def test_damaged_packets_do_not_shift_later_audio(name):
    content = encode_chirp(name, 12, damage=(4.5, 6))
    assert measure_error(content, 10, 10) < 0.08
    assert_seek_matches(content, 8.3, 2)


@pytest.mark.parametrize("name", COMPRESSED_FORMATS)
@create_deterministic_settings(3)
@given(st.floats(0.15, 0.5), st.floats(0.02, 0.1), st.none() | st.integers(0, 9))
def test_overwritten_bytes_are_reported_and_do_not_shift_later_audio(name, start, length, seed):
    content = overwrite_bytes(encode_chirp(name, 12), start, start + length, seed)
    # At a variable bit rate without timestamps, the length of the damage is an estimate.
    tolerance = 0.25 if name in ("mp3-vbr", "adts") else 0.06
    assert read_cached_file(content)[1]
    assert measure_error(content, 11, 11) < tolerance
    assert_seek_matches(content, 10.7, 1)


@pytest.mark.parametrize("name", ["mkv-aac", "webm-opus"])
def test_damage_at_the_end_keeps_the_length(name):
    samples, gaps = read_span(encode_chirp(name, 12, damage=(6, 13)))
    assert len(samples) == pytest.approx(12 * 16_000, abs=500)
    assert gaps == [pytest.approx((6, 12), abs=0.05)]


def test_damage_at_the_start_keeps_later_times():
    content = encode_chirp("mkv-mp3", 12, damage=(-1, 2))
    assert read_cached_file(content)[1] == [pytest.approx((0, 2), abs=0.1)]
    assert measure_error(content, 5, 5) < CODEC_DELAY_SECONDS


@pytest.mark.parametrize("name", ["ogg-opus", "ogg-vorbis", "webm-opus", "flac"])
def test_overwritten_bytes_at_the_start_keep_later_times(name):
    intact = encode_chirp(name, 12)
    with av.open(io.BytesIO(intact)) as container:
        first_byte = next(container.demux()).pos
    content = overwrite_bytes(intact, (first_byte + 0.5) / len(intact), 0.2)
    assert read_cached_file(content)[1] == [(pytest.approx(0, abs=0.05), ANY)]
    assert measure_error(content, 11, 11) < CODEC_DELAY_SECONDS


@pytest.mark.parametrize("name", ["flac", "mkv-aac"])
def test_the_missing_end_of_a_truncated_file_is_reported(name):
    content = encode_chirp(name, 12)
    assert read_span(content[: len(content) // 2])[1] == [pytest.approx((6, 12), abs=0.5)]


@pytest.mark.parametrize("name", ["ogg-opus", "ogg-vorbis"])
def test_a_recording_of_a_running_stream_starts_at_zero(name):
    intact = encode_chirp(name, 12)
    with av.open(io.BytesIO(intact)) as container:
        page_starts = sorted({packet.pos for packet in container.demux() if packet.size})
    content = intact[: page_starts[0]] + intact[page_starts[3] :] + intact
    assert read_cached_file(content)[1] == []
    assert measure_error(content, 0.2, 3.2) < 0.1
    assert measure_error(content, 10, 1) < 0.1
    assert_seek_matches(content, 5.5, 2)


def test_a_file_with_only_damaged_packets_is_refused():
    with pytest.raises(BuzzError, match="story cannot be decoded"):
        read_span(encode_chirp("mkv-flac", 2, damage=(-1, 3)))


@create_deterministic_settings(10)
@given(
    st.lists(
        st.tuples(st.sampled_from(["ogg-opus", "ogg-vorbis"]), st.sampled_from([2, 3.3, 5])), min_size=2, max_size=4
    ),
    OFFSETS,
)
def test_the_links_of_a_chained_ogg_file_follow_each_other(links, offset):
    content = b"".join(encode_chirp(*link) for link in links)
    last_start = sum(seconds for _, seconds in links[:-1])
    assert measure_error(content, last_start + 1, 1) < 0.005
    assert_seek_matches(content, offset, 3)


@pytest.mark.parametrize("name", [*RAW_FORMATS, "ts-aac", "ts-mp2", "flac", "webm-opus"])
def test_concatenated_files_follow_each_other_without_a_gap(name):
    content = encode_chirp(name, 7) + encode_chirp(name, 12)
    assert read_cached_file(content)[1] == []
    assert measure_error(content, 10, 3) < 0.08
    assert_seek_matches(content, 6.6, 2)
    assert_seek_matches(content, 9.1, 2)


@pytest.mark.parametrize("name", ["ogg-opus", "ts-aac", "mp3-cbr", "mkv-flac"])
def test_a_pipe_gives_the_timeline_of_a_file(name):
    content = encode_chirp(name, 12, damage=(4.5, 6) if name != "ogg-opus" else (0, 0))
    with open_audio(UnseekableFile(content)) as track:
        np.testing.assert_allclose(track.read_samples(7, 2), read_span(content, 7, 2)[0], atol=DECODER_NOISE)


def encode_with_timestamp_errors(errors_ms):
    """Return Matroska with one PCM packet of 100 ms for each of `errors_ms`."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_f32le", 16_000, layout="mono")
        for index, samples in enumerate(generate_chirp(len(errors_ms) / 10).reshape(-1, 1600)):
            packet = av.Packet(samples.tobytes())
            packet.stream = stream
            packet.time_base = Fraction(1, 1000)
            packet.pts = packet.dts = 100 * index + errors_ms[index]
            container.mux(packet)
    return file.getvalue()


def test_timestamp_jitter_changes_no_sample():
    samples, _ = read_span(encode_with_timestamp_errors([0, 25, -25, 30, -20] * 10 + [0]))
    np.testing.assert_array_equal(samples, generate_chirp(5.1))


def test_timestamps_that_run_at_the_wrong_rate_drop_no_audio():
    samples, _ = read_span(encode_with_timestamp_errors([-8 * index for index in range(50)]))
    np.testing.assert_array_equal(samples[:64_000], generate_chirp(4))


def test_a_gap_of_over_an_hour_is_refused():
    with pytest.raises(BuzzError, match="gap of 7200 s at 1 s"):
        read_span(encode_with_timestamp_errors([0] * 10 + [7_200_000] * 10))


def test_memory_does_not_grow_with_the_length_of_a_gap():
    content = encode_with_timestamp_errors([0] * 10 + [3_000_000] * 10)
    tracemalloc.start()
    with open_audio(io.BytesIO(content)) as track:
        sample_count = sum(len(block) for block in track.read_blocks())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 3002 * 16_000
    assert peak_bytes < 5e6
