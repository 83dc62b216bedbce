"""Encoded audio for the tests of live input."""

import io

import av


def encode_stream(samples, format, codec, sample_rate=16_000, layout="mono"):
    """Return 16 kHz mono `samples` in another format."""
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = 16_000
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, sample_rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
