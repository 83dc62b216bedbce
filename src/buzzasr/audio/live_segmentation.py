"""Run the segmenter on live audio, in steps of about 0.1 s."""

import numpy as np
from numpy.typing import ArrayLike

from buzzasr.audio.arrays import SampleConverter
from buzzasr.audio.samples import SAMPLE_RATE, Samples
from buzzasr.audio.segmentation import SENTENCE_PAUSE_SAMPLES, AudioChunk, Segmenter, get_max_chunk_samples
from buzzasr.audio.vad import FRAME_SAMPLES, WARM_UP_FRAMES, LiveVoiceActivityDetector

_STEP_SAMPLES = 3 * FRAME_SAMPLES


class LiveSegmenter:
    """Splits a stream at `sample_rate` into chunks of 16 kHz speech, which do not depend on the sizes of its blocks."""

    def __init__(self, sample_rate: int = SAMPLE_RATE, endpoint_samples: int = SENTENCE_PAUSE_SAMPLES) -> None:
        """A pause of `endpoint_samples` ends a chunk."""
        self._converter = SampleConverter(sample_rate)
        self._detect_speech = LiveVoiceActivityDetector()
        # For every model: a longer chunk would delay the final text.
        self._segmenter = Segmenter(get_max_chunk_samples(short_context=True), endpoint_samples)
        self._unprocessed: Samples = np.zeros(0, np.float32)
        self._step_samples = WARM_UP_FRAMES * FRAME_SAMPLES
        self.sample_count = 0
        """The number of 16 kHz samples so far."""

    def accept_audio(self, samples: ArrayLike) -> list[AudioChunk]:
        """Return the chunks that `samples` complete."""
        return self._process_samples(self._converter.convert(samples))

    def finish(self) -> list[AudioChunk]:
        """Return the remaining chunks. Call it once, at the end of the stream."""
        chunks = self._process_samples(self._converter.flush())
        if len(self._unprocessed):
            self._segmenter.append_block(self._unprocessed, self._detect_speech(self._unprocessed))
        return [*chunks, *self._segmenter.pop_chunks(is_final=True)]

    def get_open_chunk(self) -> AudioChunk | None:
        """Return the speech that has not reached an endpoint, or None if there is none."""
        return self._segmenter.get_open_chunk()

    def _process_samples(self, samples: Samples) -> list[AudioChunk]:
        self.sample_count += len(samples)
        remaining = np.concatenate([self._unprocessed, samples])
        chunks: list[AudioChunk] = []
        while len(remaining) >= self._step_samples:
            block, remaining = np.split(remaining, [self._step_samples])
            self._step_samples = _STEP_SAMPLES
            self._segmenter.append_block(block, self._detect_speech(block))
            chunks += self._segmenter.pop_chunks(is_final=False)
        self._unprocessed = remaining.copy()
        return chunks
