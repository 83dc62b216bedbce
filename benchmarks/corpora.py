"""The `data` commands: recall of wrong transcripts, alignment accuracy, and time and memory at scale."""

import argparse
import json
import math
import random
import tempfile
import wave
from collections.abc import Iterator
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
from benchmark_data import join_clips, load_test_utterances, write_wav
from processes import Corpus, ProcessResult, run_buzzasr, run_python

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.readers.manifest import create_manifest_row
from buzzasr.corpus.validation import load_samples
from buzzasr.utils.io import read_json_lines, write_json_lines

TOLERANCE_SECONDS = 0.3
CHECKED_HOURS = 5
# Sample rate and channel count.
CHECKED_WAV_FORMATS = ((16_000, 1), (48_000, 1), (44_100, 2))
COUNT_ROWS_SCRIPT = """
import sys
from buzzasr.corpus.loading import load_corpus
print(len(load_corpus(*sys.argv[1:]).splits["train"]))
"""


def measure_ranking(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    """Swap 5% of the transcripts among themselves, and count how many `data check --model` ranks worst."""
    splits = load_corpus(corpus.directory, corpus.language).splits
    rows = [create_manifest_row(utterance) for split in splits.values() for utterance in split]
    swapped = random.Random(0).sample(range(len(rows)), len(rows) // 20)
    for index, text in zip(swapped, [rows[index]["text"] for index in swapped[1:] + swapped[:1]], strict=True):
        rows[index]["text"] = text
    manifest_path = work_directory / "swapped.jsonl"
    write_json_lines(manifest_path, rows)
    result = run_buzzasr("data", "check", manifest_path, "-l", corpus.language, "--model", run_directory, "--json")
    top_suspects = json.loads("\n".join(result.lines))["suspects"][: len(rows) // 10]
    detected = {int(suspect["origin"].split()[-1]) - 1 for suspect in top_suspects} & set(swapped)
    print(f"{len(detected)} of {len(swapped)} swapped transcripts are in the worst 10%; {result.seconds:.0f} s")


def measure_alignment(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    audio_path = work_directory / "joined.wav"
    text_path = work_directory / "joined.txt"
    clip_spans = join_clips(load_test_utterances(corpus.directory, corpus.language), 20, audio_path)
    text_path.write_text("\n".join(clip.text for clip, _, _ in clip_spans), "utf-8")
    result = run_buzzasr("data", "align", run_directory, audio_path, text_path, "--out", work_directory / "aligned")
    rows = read_json_lines(work_directory / "aligned" / "train.jsonl")
    ends = [(row["offset"] + row["duration"], row["text"][-15:]) for row in rows]
    starts = [(row["offset"], row["text"][:15]) for row in rows]
    print(f"{len(rows)} clips of {len(clip_spans)}, in {result.seconds:.0f} s")
    speech_spans = [
        (clip, *(start + seconds for seconds in find_speech_span(clip.audio))) for clip, start, _ in clip_spans
    ]
    for name, spans in {"the pause in the speech": speech_spans, "the inserted silence": clip_spans}.items():
        is_within_tolerance = [
            any(
                text == expected_text and end - TOLERANCE_SECONDS <= seconds <= start + TOLERANCE_SECONDS
                for seconds, text in boundaries
            )
            for (previous, _, end), (following, start, _) in pairwise(spans)
            for boundaries, expected_text in ((ends, previous.text[-15:]), (starts, following.text[:15]))
        ]
        print(f"{fmean(is_within_tolerance):.1%} of the boundaries are within {TOLERANCE_SECONDS} s of {name}")


def find_speech_span(path: Path) -> tuple[float, float]:
    """Return the first and last second at which a clip is within 25 dB of its loudest 100 ms."""
    power = np.convolve(np.square(read_audio(path)), np.ones(SAMPLE_RATE // 10), "same")
    loud_seconds = np.flatnonzero(power > power.max() * 10**-2.5) / SAMPLE_RATE
    return loud_seconds[0], loud_seconds[-1]


def measure_million_rows(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    texts = cycle(clip.text for clip in load_test_utterances(corpus.directory, corpus.language))
    directory = work_directory / "common-voice"
    directory.mkdir()
    with (
        (directory / "train.tsv").open("w", encoding="utf-8") as table_file,
        (directory / "clip_durations.tsv").open("w") as durations_file,
    ):
        table_file.write("client_id\tpath\tsentence_id\tsentence\tup_votes\tdown_votes\tlocale\n")
        durations_file.write("clip\tduration[ms]\n")
        for index, text in enumerate(islice(texts, 1_000_000)):
            table_file.write(f"{index // 50:0128x}\tcommon_voice_{index}.mp3\t{index:064x}\t{text}\t2\t0\t\n")
            durations_file.write(f"common_voice_{index}.mp3\t{3000 + index % 4000}\n")
    result = run_python("-c", COUNT_ROWS_SCRIPT, directory, corpus.language)
    print(f"A million rows, capped to {result.lines[0]}: {result.seconds:.1f} s, {result.peak_gb:.2f} GB")


def measure_scale(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    """Time `data check` and `train` on repeated rows of WAV files."""
    splits = load_corpus(corpus.directory, corpus.language).splits
    rows = [
        create_manifest_row(utterance)
        | {"audio_filepath": write_wav(work_directory / f"{index}.wav", [read_audio(utterance.audio)])}
        for index, utterance in enumerate(splits["train"][::5])
    ]
    directory = work_directory / "scaled"
    write_json_lines(directory / "dev.jsonl", map(create_manifest_row, splits["dev"][:4]))
    for hours in (10, 100):
        total_seconds = accumulate(row["duration"] for row in cycle(rows))
        row_count = next(index for index, seconds in enumerate(total_seconds) if seconds > 3600 * hours)
        write_json_lines(directory / "train.jsonl", islice(cycle(rows), row_count))
        check_seconds = run_buzzasr("data", "check", directory, "-l", corpus.language).seconds
        options = ["--out", work_directory / str(hours), "--set", "max_steps=10"]
        peak_gb = run_buzzasr("train", directory, "-l", corpus.language, *options).peak_gb
        print(f"{hours} hours: checked in {check_seconds:.1f} s; training takes {peak_gb:.2f} GB", flush=True)


def measure_checking(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    """Time `data check` on distinct WAV files, and on the rows of one long recording."""
    utterances = load_corpus(corpus.directory, corpus.language).splits["train"][:100]
    for sample_rate, channel_count in CHECKED_WAV_FORMATS:
        clips = [
            (utterance.text, convert_to_pcm(load_samples(utterance), sample_rate, channel_count))
            for utterance in utterances
        ]
        seconds = sum(len(frames) for _, frames in clips) / sample_rate
        clips *= math.ceil(3600 * CHECKED_HOURS / seconds)
        for name, write_rows in {"files": write_clip_files, "one recording": write_long_recording}.items():
            with tempfile.TemporaryDirectory(dir=work_directory) as directory:
                rows = list(write_rows(Path(directory), clips, sample_rate))
                result = run_check(Path(directory), rows, corpus.language)
            speed = sum(row["duration"] for row in rows) / result.seconds
            print(f"{sample_rate} Hz, {channel_count} channels, {name}: {speed:,.0f} times real time", flush=True)


def measure_row_count(corpus: Corpus, run_directory: Path, work_directory: Path) -> None:
    """Time `data check` on up to 200,000 WAV files of a quarter of a second."""
    utterances = load_corpus(corpus.directory, corpus.language).splits["train"]
    frames = convert_to_pcm(load_samples(utterances[0]), SAMPLE_RATE, 1)
    frames = frames[len(frames) // 2 :][: SAMPLE_RATE // 4]
    clips = [(utterance.text[:20], frames) for utterance in islice(cycle(utterances), 200_000)]
    rows = list(write_clip_files(work_directory, clips, SAMPLE_RATE))
    for count in (20_000, 200_000):
        result = run_check(work_directory, rows[:count], corpus.language)
        print(f"{count:,} rows: checked in {result.seconds:.1f} s, {result.peak_gb:.2f} GB", flush=True)


def run_check(directory: Path, rows: list[dict], language: str) -> ProcessResult:
    write_json_lines(directory / "train.jsonl", rows)
    return run_buzzasr("data", "check", directory / "train.jsonl", "-l", language)


def convert_to_pcm(samples: np.ndarray, sample_rate: int, channel_count: int) -> np.ndarray:
    """Return int16 frames of shape (frames, channels)."""
    positions = np.arange(len(samples) * sample_rate // SAMPLE_RATE) * SAMPLE_RATE / sample_rate
    resampled = np.interp(positions, np.arange(len(samples)), samples)
    return np.outer(resampled, [32767] * channel_count).astype("<i2")


def write_pcm(path: Path, blocks: list[np.ndarray], sample_rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((blocks[0].shape[1], 2, sample_rate, 0, "NONE", ""))
        for block in blocks:
            file.writeframesraw(block.tobytes())


def write_clip_files(directory: Path, clips: list[tuple[str, np.ndarray]], sample_rate: int) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for index, (text, frames) in enumerate(clips):
        # Dither makes every file distinct, as in a real corpus.
        dithered = frames ^ rng.integers(0, 2, frames.shape, np.int16)
        write_pcm(directory / f"{index}.wav", [dithered], sample_rate)
        yield {"audio_filepath": f"{index}.wav", "text": text, "duration": len(frames) / sample_rate}


def write_long_recording(directory: Path, clips: list[tuple[str, np.ndarray]], sample_rate: int) -> Iterator[dict]:
    write_pcm(directory / "long.wav", [frames for _, frames in clips], sample_rate)
    offset = 0.0
    for text, frames in clips:
        duration = len(frames) / sample_rate
        yield {"audio_filepath": "long.wav", "text": text, "offset": offset, "duration": duration}
        offset += duration


def main() -> None:
    parts = {
        "ranking": measure_ranking,
        "alignment": measure_alignment,
        "million": measure_million_rows,
        "scale": measure_scale,
        "checking": measure_checking,
        "row_count": measure_row_count,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("run", type=Path, help="trained on the corpus")
    parser.add_argument("parts", nargs="+", choices=parts)
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            parts[name](args.corpus, args.run, Path(work_directory))


if __name__ == "__main__":
    main()
