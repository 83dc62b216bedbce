"""Build media files whose samples identify their own time."""

import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np

# Name: (container format, encoder, sample rate, encoder options).
FORMATS = {
    "mp3-cbr": ("mp3", "libmp3lame", 44_100, {"b": "64k"}),
    "mp3-vbr": ("mp3", "libmp3lame", 44_100, {"flags": "+qscale", "global_quality": "590"}),
    "adts": ("adts", "aac", 44_100, {"aac_coder": "fast"}),
    "ac3": ("ac3", "ac3", 48_000, {}),
    "flac": ("flac", "flac", 22_050, {}),
    "aiff": ("aiff", "pcm_s16be", 44_100, {}),
    "wav-mulaw": ("wav", "pcm_mulaw", 8000, {}),
    "ogg-opus": ("ogg", "libopus", 48_000, {"compression_level": "0"}),
    "ogg-vorbis": ("ogg", "vorbis", 44_100, {"strict": "-2"}),
    "webm-opus": ("webm", "libopus", 48_000, {"compression_level": "0"}),
    "mkv-aac": ("matroska", "aac", 44_100, {"aac_coder": "fast"}),
    "mkv-ac3": ("matroska", "ac3", 48_000, {}),
    "mkv-flac": ("matroska", "flac", 48_000, {}),
    "mkv-mp3": ("matroska", "libmp3lame", 44_100, {}),
    "mp4-aac": ("mp4", "aac", 48_000, {"aac_coder": "fast"}),
    "ts-aac": ("mpegts", "aac", 48_000, {"aac_coder": "fast"}),
    "ts-ac3": ("mpegts", "ac3", 48_000, {}),
    "ts-mp2": ("mpegts", "mp2", 44_100, {}),
}


def generate_chirp(seconds, sample_rate=16_000):
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    return (0.4 * np.sin(2 * np.pi * (300 * time + 60 * time**2))).astype(np.float32)


def measure_start(samples):
    """Return the second of the chirp at which `samples` start, or NaN if they are not an undistorted part of it."""
    reference = generate_chirp(30)
    size = 1 << 19
    correlation = np.fft.irfft(np.fft.rfft(reference, size) * np.fft.rfft(samples, size).conj())
    index = int(np.abs(correlation).argmax())
    similarity = abs(correlation[index]) / (np.linalg.norm(samples) * 0.4 * np.sqrt(len(samples) / 2) + 1e-9)
    return index / 16_000 if similarity > 0.9 else np.nan


@cache
def encode_chirp(name, seconds, delay=None, gap=(0, 0), damage=(0, 0), gain=1):
    """Return a file in one of `FORMATS`.

    With `delay`, a video stream starts that many seconds before the audio. Packets that start within `gap` are
    omitted, and those within `damage` are overwritten. Both are in seconds of the chirp.
    """
    container_format, codec, sample_rate, options = FORMATS[name]
    # FFmpeg's Vorbis encoder takes only stereo.
    layout = "stereo" if codec == "vorbis" else "mono"
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        video = None if delay is None else container.add_stream("mpeg2video", 25, width=32, height=32)
        stream = container.add_stream(codec, sample_rate, dict(options), layout=layout)
        packets = _encode_video(video, seconds + delay) if video else []
        samples = np.tile(gain * generate_chirp(seconds, sample_rate), (av.AudioLayout(layout).nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = sample_rate
        frame.time_base = Fraction(1, sample_rate)
        frame.pts = round((delay or 0) * sample_rate)
        for packet in stream.encode(frame) + stream.encode():
            time = float(packet.pts * packet.time_base) - (delay or 0)
            if damage[0] <= time < damage[1]:
                packet.update(b"\xff" * packet.size)
            if not gap[0] <= time < gap[1]:
                packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: float(packet.dts * packet.time_base)))
    return file.getvalue()


def _encode_video(stream, seconds):
    packets = []
    image = av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p")
    for index in range(int(25 * seconds)):
        image.pts = index
        packets += stream.encode(image)
    return packets + stream.encode()


def overwrite_bytes(content, start_fraction, stop_fraction, seed=None):
    """Replace a part of a file with random bytes or, without `seed`, with zeros."""
    start = int(start_fraction * len(content))
    stop = int(stop_fraction * len(content))
    replacement = bytes(stop - start) if seed is None else np.random.default_rng(seed).bytes(stop - start)
    return content[:start] + replacement + content[stop:]


def encode_wav(samples, sample_rate=16_000, declared_bytes=None, trailer=b""):
    """`samples` has shape (frames,) or (frames, channels), and the dtype that the file is to have."""
    channel_count = samples.shape[1] if samples.ndim > 1 else 1
    frame_bytes = channel_count * samples.itemsize
    format_tag = 3 if samples.dtype.kind == "f" else 1
    size = samples.nbytes if declared_bytes is None else declared_bytes
    fields = (format_tag, channel_count, sample_rate, sample_rate * frame_bytes, frame_bytes, 8 * samples.itemsize)
    header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", (36 + size) % 2**32, b"WAVEfmt ", 16, *fields, b"data", size)
    return header + samples.tobytes() + trailer
