"""The response times of `review` with a large archive, relative to one hour, on generated text and silence."""

import argparse
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx2 as httpx
import psutil

from buzzasr.audio import SAMPLE_RATE
from buzzasr.transcripts.types import Segment, Transcript, Transcription, Word
from buzzasr.transcripts.writers import render_transcription
from buzzasr.utils.io import write_text

SEGMENT_SECONDS = 6
WORDS_PER_SEGMENT = 12
EDIT_COUNT = 20


def generate_transcription(hours: int) -> Transcription:
    rng = random.Random(0)
    segments = []
    for start in range(0, 3600 * hours, SEGMENT_SECONDS):
        times = [round(start + 0.45 * index, 2) for index in range(WORDS_PER_SEGMENT + 1)]
        texts = ["".join(rng.choices("ሀለመሰረቀበተነአከወዘየደገ", k=4)) for _ in range(WORDS_PER_SEGMENT)]
        words = [Word(*fields, round(rng.random(), 3)) for fields in zip(times, times[1:], texts, strict=False)]
        segments.append(Segment.from_words(" ".join(texts), words))
    return Transcription("", Transcript.from_segments(segments).text, segments)


def write_archive(directory: Path, file_count: int, hours: int) -> None:
    """Write sparse WAV files, and a transcript for each."""
    transcription = generate_transcription(hours)
    content = render_transcription(replace(transcription, file="RECORDING"), "jsonl")
    size = 2 * SAMPLE_RATE * 3600 * hours
    fields = (b"RIFF", 36 + size, b"WAVEfmt ", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16, b"data", size)
    (directory / "audio").mkdir()
    for index in range(file_count):
        with (directory / "audio" / f"{index}.wav").open("wb") as file:
            file.truncate(file.write(struct.pack("<4sI8sIHHIIHH4sI", *fields)) + size)
        write_text(directory / "out" / f"{index}.jsonl", content.replace("RECORDING", f"../audio/{index}.wav"))


@contextmanager
def start_review(model: Path, directory: Path):
    """Start a review on loopback. Yield a client once all transcripts are open, and the server's process."""
    arguments = ["review", model, directory / "audio", "--out", directory / "out", "--port", "0"]
    with subprocess.Popen([sys.executable, "-m", "buzzasr", *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            process = psutil.Process(server.pid)
            with httpx.Client(base_url=f"{address}/review", timeout=600, trust_env=False) as client:
                while not (status := client.get("status").json())["queue"]:
                    time.sleep(0.1)
                first_seconds = get_cpu_seconds(process)
                while status["is_transcribing"]:
                    time.sleep(1)
                    status = client.get("status").json()
                assert not status["errors"], status["errors"]
                print(f"  CPU s to the first segment {first_seconds:.1f}, to all {get_cpu_seconds(process):.1f}")
                yield client, process
        finally:
            server.terminate()


def get_cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure_edits(client: httpx.Client, process: psutil.Process) -> float:
    """Print the cost of each request of a correction, and return the server's CPU seconds for one correction."""
    wall_seconds = defaultdict(list)
    cpu_seconds = defaultdict(float)

    def send_request(name: str, path: str, fields: dict | None = None) -> dict:
        cpu_start = get_cpu_seconds(process)
        response = client.post(path, data=fields) if fields else client.get(path)
        cpu_seconds[name] += (get_cpu_seconds(process) - cpu_start) / EDIT_COUNT
        wall_seconds[name].append(response.elapsed.total_seconds())
        return response.raise_for_status().json()

    for _ in range(EDIT_COUNT):
        path = f"segments/{send_request('queue', 'status')['queue'][0]['id']}"
        segment = send_request("segment", path)
        send_request("audio", f"{path}/audio")
        fields = {"revision": segment["revision"], "text": segment["text"][1:]}
        fields |= send_request("draft", f"{path}/draft", fields)
        send_request("confirm", f"{path}/confirm", fields)
    for name, seconds in wall_seconds.items():
        print(f"  {name}: {1000 * cpu_seconds[name]:.0f} CPU ms, median {1000 * statistics.median(seconds):.0f} ms")
    print(f"  resident memory: {process.memory_info().rss / 2**20:.0f} MB")
    return sum(cpu_seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--hours", type=int, default=200)
    arguments = parser.parse_args()
    costs = []
    for file_count, hours in [(1, 1), (arguments.hours, 1), (1, 10)]:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            write_archive(directory, file_count, hours)
            print(f"{file_count} x {hours} h, importing:")
            with start_review(arguments.model, directory):
                print("resuming:")
            with start_review(arguments.model, directory) as (client, process):
                costs.append(measure_edits(client, process))
            print(f"  one correction: {1000 * costs[-1]:.0f} CPU ms, {costs[-1] / costs[0]:.2f} times that with 1 h")


if __name__ == "__main__":
    main()
