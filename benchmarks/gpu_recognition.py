"""Compare recognition speed with transformers' batched pipeline, with random weights and generated clips of 5 to 12 s.

Nothing is downloaded. On a CPU, give --shape miniature and few --clips.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from random_whisper import SHAPES, write_random_whisper

from buzzasr.audio import SAMPLE_RATE
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.decoding.types import BLANK, DecodingOptions, RescoringWeights
from buzzasr.inference.driver import DecodingDriver
from buzzasr.lm.kneser_ney import estimate_ngram_lm
from buzzasr.models.base import AsrModel, CtcHead
from buzzasr.models.host import configure_allocator
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.models.whisper.features import WINDOW_FRAMES

# With random weights a decoder never emits the end token, so both systems generate this many tokens per clip.
TOKEN_COUNT = 40
ALPHABET = "abcdefghijklmnopqrstuvwxyz "
FRAMES_PER_CHARACTER = 4


class PeakedHead(CtcHead):
    """A random head gives flat posteriors. This one adds noise, and peaks for the characters of `text`."""

    def __init__(self, text: str, width: int) -> None:
        super().__init__(ALPHABET, width)
        peaks = torch.zeros(WINDOW_FRAMES, 1 + len(ALPHABET))
        peaks[:, BLANK] = 12
        character_frames = peaks[::FRAMES_PER_CHARACTER]
        character_frames.normal_(0, 2)
        columns = [self.character_to_index[character] for character in text[: len(character_frames)]]
        character_frames[range(len(character_frames)), columns] += 7
        self.register_buffer("peaks", peaks)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return (self.linear(states) + self.peaks[: len(states)]).log_softmax(dim=-1)


def generate_clips(clip_count: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    durations = generator.uniform(5, 12, clip_count)
    return [generator.normal(0, 0.05, int(SAMPLE_RATE * seconds)).astype(np.float32) for seconds in durations]


def create_backend(model_directory: Path) -> TorchBackend:
    """Return a backend with a CTC head, an n-gram model of random words, and the end token suppressed."""
    backend = TorchBackend.load(model_directory)
    bundle = backend.bundle
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list(ALPHABET.strip()), length)) for length in generator.integers(2, 9, 5000)]
    lines = [" ".join(line) for line in generator.choice(words, (5000, 10))]
    torch.manual_seed(0)
    ctc_head = PeakedHead(" ".join(lines), bundle.model.encoder.width).to(backend.hardware.device)
    lm = estimate_ngram_lm(lines)
    bundle = replace(
        bundle,
        model=AsrModel(bundle.model.encoder, ctc_head, bundle.model.decoder).eval(),
        generation_config={**bundle.generation_config, "suppress_tokens": [bundle.tokenizer.end_id]},
        lm=lm,
        decoding_weights=RescoringWeights.create_default(lm),
    )
    return TorchBackend(bundle, backend.hardware)


def print_speed(name: str, recognize_clips, clips: list[np.ndarray]) -> None:
    """Time `recognize_clips` after one warm-up call. It returns text, so it has synchronised the device."""
    recognize_clips(clips)
    start_time = time.perf_counter()
    recognize_clips(clips)
    elapsed_seconds = time.perf_counter() - start_time
    audio_seconds = sum(map(len, clips)) / SAMPLE_RATE
    print(f"| {name} | {len(clips)} | {elapsed_seconds:.2f} | {audio_seconds / elapsed_seconds:.0f} |", flush=True)


def measure_buzzasr(backend: TorchBackend, clips: list[np.ndarray]) -> None:
    def measure_decoding(name, decoding, selected_clips, *, word_timestamps=False, short_context=True):
        def recognize_clips(batch):
            chunks = [AudioChunk(0, clip) for clip in batch]
            driver.decode_chunks(chunks, ["en"] * len(batch), [word_timestamps] * len(batch))

        bundle = replace(backend.bundle, short_context=short_context)
        driver = DecodingDriver(TorchBackend(bundle, backend.hardware), decoding)
        print_speed(f"buzzasr, {name}", recognize_clips, selected_clips)

    greedy = DecodingOptions(max_tokens=TOKEN_COUNT)
    joint = DecodingOptions(max_tokens=TOKEN_COUNT, ctc_mode="joint")
    measure_decoding("greedy", greedy, clips)
    measure_decoding("greedy, 30 s windows", greedy, clips, short_context=False)
    measure_decoding("greedy, one clip", greedy, clips[:1])
    measure_decoding("beam", DecodingOptions(beam_size=5, max_tokens=TOKEN_COUNT), clips)
    measure_decoding("CTC", DecodingOptions(ctc_mode="only"), clips)
    measure_decoding("joint, with word times", joint, clips, word_timestamps=True)


def measure_pipeline(model_directory: Path, backend: TorchBackend, clips: list[np.ndarray], batch_sizes) -> None:
    from transformers import pipeline

    tokenizer = backend.bundle.tokenizer
    settings = {"num_beams": 1, "language": "en", "min_new_tokens": TOKEN_COUNT, "max_new_tokens": TOKEN_COUNT}
    # After a timestamp token, the pipeline would decode the rest of the clip again.
    settings["suppress_tokens"] = list(range(tokenizer.start_id, tokenizer.size))
    options = {"device": backend.hardware.device, "dtype": backend.hardware.compute_dtype}
    peer = pipeline("automatic-speech-recognition", str(model_directory), generate_kwargs=settings, **options)
    for batch_size in batch_sizes:
        # Its time for a batch is constant, so two batches suffice.
        print_speed(
            f"pipeline, greedy, batches of {batch_size}",
            lambda batch, batch_size=batch_size: peer(batch, batch_size=batch_size),
            clips[: 2 * batch_size],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="large-v3")
    parser.add_argument("--clips", type=int, default=512)
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[1, 16, 64, 128], help="128 needs 80 GB")
    arguments = parser.parse_args()
    # As the CLI does.
    configure_allocator()
    clips = generate_clips(arguments.clips)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = write_random_whisper(Path(temporary_directory, "base"), arguments.shape)
        backend = create_backend(model_directory)
        print(f"| {backend.hardware.describe_device()} | Clips | Seconds | Times real time |\n|---|---|---|---|")
        measure_buzzasr(backend, clips)
        measure_pipeline(model_directory, backend, clips, arguments.peer_batches)


if __name__ == "__main__":
    main()
