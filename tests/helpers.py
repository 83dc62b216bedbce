"""Builders that several test files share."""

import json
import shutil
import tarfile
import wave
from pathlib import Path

import numpy as np

from buzzasr.audio import read_audio
from buzzasr.example import DEMO_CORPUS
from buzzasr.metrics.error_rates import compute_scores, count_errors
from buzzasr.text.normalization import TextNormalizer
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.hub import resolve_model_directory

TINY = "openai/whisper-tiny"
TURBO = "openai/whisper-large-v3-turbo"


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def read_demo_rows(split, count=None):
    rows = read_rows(DEMO_CORPUS / f"{split}.jsonl")[:count]
    return [row | {"audio_filepath": str(DEMO_CORPUS / row["audio_filepath"])} for row in rows]


def read_demo_clips(split, count):
    return [
        read_audio(Path(row["audio_filepath"]), row["offset"], row["duration"]) for row in read_demo_rows(split, count)
    ]


def compute_cer(references, hypotheses):
    return compute_scores(
        [count_errors(*pair, TextNormalizer("kat")) for pair in zip(references, hypotheses, strict=True)]
    ).cer


def write_corpus(directory, train=24, dev=2, test=2):
    for split, count in {"train": train, "dev": dev, "test": test}.items():
        if count:
            write_rows(directory / f"{split}.jsonl", read_demo_rows(split, count))
    return directory


def write_wav(path, samples, rate=16_000):
    """`samples` is frames, or frames x channels."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def join_clips(clips, pause):
    """One recording with `pause` seconds before each clip, and the second at which each starts and ends."""
    gap = np.zeros(round(pause * 16_000), np.float32)
    ends = np.cumsum([len(gap) + len(clip) for clip in clips]) / 16_000
    spans = [(end - len(clip) / 16_000, end) for clip, end in zip(clips, ends.tolist(), strict=True)]
    return np.concatenate([part for clip in clips for part in (gap, clip)]), spans


def create_tone(seconds, rate=16_000):
    return (0.3 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_random_whisper(directory, source_model):
    """A real Whisper with the tokenizer, ids and mel bins of `source_model`, and a few, random weights."""
    # Imported here, so that tests without a model start quickly.
    import torch
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    source = resolve_model_directory(source_model, weights=False)
    config = WhisperConfig.from_pretrained(source)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    config.update(
        {"d_model": 32} | {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    )
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config)
    model.generation_config = GenerationConfig.from_pretrained(source, alignment_heads=[[0, 0]])
    model.save_pretrained(directory)
    WhisperTokenizer.load(source).save(directory)
    return directory


def write_archive(path, directory):
    with tarfile.open(path, "w:gz") as tar:
        tar.add(directory, directory.name)
    return path


def write_fleurs(directory, packed, words=None):
    """Two clips in each split, of 1 and 2 s."""
    for number, split in enumerate(["train", "dev", "test"], 1):
        clips = directory / "audio" / split
        clips.mkdir(parents=True)
        transcripts = (
            [f"{word} {number}" for word in words] if words else [f'"{split.title()} ""one""."', f'"Two, {split}']
        )
        rows = [
            f"7\t{number}{seconds}{'0' * 20}.wav\t{text}\tplain\tp |\t{16_000 * seconds}\tMALE\n"
            for seconds, text in enumerate(transcripts, 1)
        ]
        (directory / f"{split}.tsv").write_text("".join(rows), "utf-8")
        for seconds in (1, 2):
            write_wav(clips / f"{number}{seconds}{'0' * 20}.wav", create_tone(seconds) / number)
        if packed:
            write_archive(directory / "audio" / f"{split}.tar.gz", clips)
            shutil.rmtree(clips)
