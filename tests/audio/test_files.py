import errno
import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from audio_builders import encode_chirp, encode_wav, measure_start
from helpers import DEMO_CORPUS, create_tone, write_wav

from buzzasr import BuzzError
from buzzasr.audio import find_quietest_cut, read_audio, write_flac


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (16_000, 1)])
def test_any_sample_rate_and_channel_count_gives_the_same_samples(tmp_path, rate, channels):
    samples = read_audio(write_wav(tmp_path / "a.wav", np.tile(create_tone(2, rate)[:, None], channels), rate))
    assert len(samples) == 32_000
    np.testing.assert_allclose(samples[100:-100], create_tone(2)[100:-100], atol=0.01)


@pytest.mark.parametrize("offset", [0.2, 7.31])
def test_a_span_equals_that_slice_of_the_whole_file(offset):
    path = DEMO_CORPUS / "dev.opus"
    start = round(offset * 16_000)
    assert np.corrcoef(read_audio(path, offset, 2), read_audio(path)[start : start + 32_000])[0, 1] > 0.99


@pytest.mark.parametrize("content", [b"", b"not audio at all"])
def test_the_error_for_an_undecodable_file_has_its_name(tmp_path, content):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(BuzzError, match=r"bad\.wav"):
        read_audio(tmp_path / "bad.wav")


@pytest.mark.parametrize("declared_bytes", [0, 16_000, 16_001, 2**32 - 1])
def test_a_wav_file_is_read_to_its_end_whatever_its_header_declares(tmp_path, declared_bytes):
    (tmp_path / "a.wav").write_bytes(
        encode_wav((create_tone(3) * 32768).astype(np.int16), declared_bytes=declared_bytes)
    )
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), create_tone(3), atol=1e-4)


def test_a_compressed_wav_file_is_read_past_its_declared_end(tmp_path):
    content = bytearray(encode_chirp("wav-mulaw", 12))
    struct.pack_into("<I", content, content.index(b"data") + 4, 8000)
    (tmp_path / "a.wav").write_bytes(content)
    assert measure_start(read_audio(tmp_path / "a.wav", 10, 1)) == pytest.approx(10, abs=0.001)


@pytest.mark.parametrize("chunk_id", [b"LIST", b"iXML", b"_PMX"])
def test_a_chunk_after_the_wav_data_is_not_audio(tmp_path, chunk_id):
    trailer = chunk_id + struct.pack("<I", 5000) + b"x" * 5000
    (tmp_path / "a.wav").write_bytes(encode_wav(create_tone(1), trailer=trailer))
    assert len(read_audio(tmp_path / "a.wav")) == 16_000


def test_concatenated_wav_files_are_refused(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_wav(create_tone(1)) * 2)
    with pytest.raises(BuzzError, match="several WAV files"):
        read_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"])
@pytest.mark.parametrize(("sample_rate", "layout"), [(16_000, "mono"), (44_100, "stereo")])
def test_pcm_wav_gives_the_samples_of_ffmpegs_own_conversion(tmp_path, codec, sample_rate, layout):
    with av.open(tmp_path / "a.wav", "w") as container:
        stream = container.add_stream(codec, sample_rate, layout=layout)
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, (av.AudioLayout(layout).nb_channels, 2 * sample_rate + 123))
        frame = av.AudioFrame.from_ndarray(noise, "dblp", layout)
        frame.sample_rate = sample_rate
        container.mux(stream.encode(frame) + stream.encode())
    resampler = av.AudioResampler("s32", "mono", 16_000)
    with av.open(tmp_path / "a.wav") as container:
        frames = [output for frame in [*container.decode(), None] for output in resampler.resample(frame)]
    expected = np.concatenate([frame.to_ndarray()[0] for frame in frames]) / 2**31
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), expected, atol=1e-6)


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "other.wav", create_tone(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(BuzzError):
        read_audio(tmp_path / "list.wav")


def test_joined_mp3_files_are_read_past_their_tags_and_change_of_rate(tmp_path):
    def encode_mp3(rate):
        file = io.BytesIO()
        with av.open(file, "w", "mp3") as container:
            container.metadata["title"] = "tag"
            stream = container.add_stream("mp3", rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(create_tone(2, rate)[None], "flt", "mono")
            frame.sample_rate = rate
            container.mux(stream.encode(frame) + stream.encode(None))
        return file.getvalue()

    (tmp_path / "joined.mp3").write_bytes(encode_mp3(44_100) + encode_mp3(22_050))
    samples = read_audio(tmp_path / "joined.mp3")
    assert len(samples) == pytest.approx(64_000, rel=0.05)
    assert np.abs(np.fft.rfft(samples[-24_000:-8000])).argmax() == 440


def test_find_quietest_cut_returns_an_index_in_the_pause():
    samples = np.concatenate([create_tone(3), np.zeros(8000, np.float32), create_tone(5)])
    assert 3 * 16_000 < find_quietest_cut(samples) < 3.5 * 16_000


def test_tags_that_are_not_utf8_are_ignored(tmp_path):
    content = encode_chirp("flac", 1).replace(b"encoder=Lavf", b"encoder=L\xe9vf")
    assert b"L\xe9vf" in content
    (tmp_path / "a.flac").write_bytes(content)
    assert len(read_audio(tmp_path / "a.flac")) == 16_000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_write_flac_raises_oserror_on_a_full_disk_without_output(capfd):
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
        write_flac(Path("/dev/full"), create_tone(5))
    assert capfd.readouterr().err == ""
