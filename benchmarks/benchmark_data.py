"""Load test utterances, and build longer audio from them."""

import wave
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path

import numpy as np

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.types import Utterance
from buzzasr.example import DEMO_CORPUS
from buzzasr.metrics.error_rates import compute_scores, count_errors
from buzzasr.text.normalization import TextNormalizer
from buzzasr.utils.io import read_json_lines, write_json_lines


def load_test_utterances(corpus: Path, language: str) -> list[Utterance]:
    """Return the test split of `corpus`, which must have one file per utterance."""
    return load_corpus([corpus], language).splits["test"]


def compute_cer(references: Iterable[str], hypotheses: Iterable[str], language: str) -> float:
    """Return the CER with spaces ignored."""
    normalizer = TextNormalizer(language, ignore_spaces=True)
    return compute_scores([count_errors(*pair, normalizer) for pair in zip(references, hypotheses, strict=True)]).cer


def write_wav(path: Path, blocks: Iterable[np.ndarray]) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for block in blocks:
            file.writeframes((block.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


def join_clips(clips: list[Utterance], minutes: float, path: Path) -> list[tuple[Utterance, float, float]]:
    """Write `clips` repeatedly to `path` for `minutes`, 0.2 to 0.8 s apart. Return each clip's start and end."""
    samples = {clip: read_audio(clip.audio) for clip in clips}
    rng = np.random.default_rng(0)
    spans = []

    def generate_blocks():
        sample_offset = 0
        for clip in cycle(clips):
            if sample_offset >= 60 * minutes * SAMPLE_RATE:
                return
            pause = np.zeros(round(rng.uniform(0.2, 0.8) * SAMPLE_RATE), np.float32)
            spans.append((clip, sample_offset / SAMPLE_RATE, (sample_offset + len(samples[clip])) / SAMPLE_RATE))
            sample_offset += len(samples[clip]) + len(pause)
            yield from (samples[clip], pause)

    write_wav(path, generate_blocks())
    return spans


def write_joined_clips(clips: list[Utterance], seconds: float, count: int, directory: Path) -> list[dict]:
    """Write `count` concatenations of `clips`, each within a sixth of `seconds` long. Return their manifest rows."""
    rows = []
    group = []
    for clip in cycle(clips):
        group.append(clip)
        while sum(member.duration for member in group) > seconds * 7 / 6:
            group.pop(0)
        if sum(member.duration for member in group) >= seconds - min(1, seconds / 6):
            path = write_wav(directory / f"{len(rows)}.wav", (read_audio(member.audio) for member in group))
            rows.append({"audio_filepath": path, "text": " ".join(member.text for member in group)})
            group = []
        if len(rows) == count:
            break
    return rows


def write_small_corpus(directory: Path, train_count: int) -> Path:
    """Write `train_count` training rows of the demo corpus, and one row each for dev and test."""
    for split, count in {"train": train_count, "dev": 1, "test": 1}.items():
        rows = read_json_lines(DEMO_CORPUS / f"{split}.jsonl")[:count]
        rows = [row | {"audio_filepath": DEMO_CORPUS / row["audio_filepath"]} for row in rows]
        write_json_lines(directory / f"{split}.jsonl", rows)
    return directory
