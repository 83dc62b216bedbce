"""The throughput of `serve` with concurrent clients relative to `transcribe`, and its language ID accuracy."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, cycle, islice
from pathlib import Path

import httpx2 as httpx
import psutil
from benchmark_data import load_test_utterances
from processes import Corpus, run_buzzasr
from rapidfuzz import process


@contextmanager
def start_server(*models):
    """Start a server on loopback. Yield a function that posts a file to it, and its process."""
    command = [sys.executable, "-m", "buzzasr", "serve", *map(str, models), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        address = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
        try:
            with httpx.Client(base_url=address, timeout=3600, trust_env=False) as client:

                def post_file(file: Path) -> httpx.Response:
                    return client.post("/v1/audio/transcriptions", files={"file": file.read_bytes()})

                yield post_file, psutil.Process(server.pid)
        finally:
            server.terminate()


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def get_cpu_seconds(server: psutil.Process) -> float:
    """Return the CPU time of the server and of this process, which has the clients."""
    times = server.cpu_times()
    return times.user + times.system + time.process_time()


def measure_load(model: Path, corpus: Corpus, client_count: int, seconds: float, command_clip_count: int) -> None:
    clips = load_test_utterances(corpus.directory, corpus.language)
    # The first use of a model may convert it.
    run_buzzasr("transcribe", model, clips[0].audio)
    start_cpu_seconds = get_child_cpu_seconds()
    cli_result = run_buzzasr("transcribe", model, *(clip.audio for clip in islice(cycle(clips), command_clip_count)))
    cli_cpu_seconds = (get_child_cpu_seconds() - start_cpu_seconds) / command_clip_count
    expected = cli_result.lines[: len(clips)]
    counter = count()
    responses = []

    def run_client(deadline: float) -> None:
        while time.perf_counter() < deadline:
            index = next(counter) % len(clips)
            responses.append((index, post_file(clips[index].audio)))

    with start_server(model) as (post_file, server), ThreadPoolExecutor(client_count) as pool:
        start_time = time.perf_counter()
        start_cpu_seconds = get_cpu_seconds(server)
        rss_samples = []
        futures = [pool.submit(run_client, start_time + seconds) for _ in range(client_count)]
        for _ in range(4):
            time.sleep(seconds / 4)
            rss_samples.append(f"{server.memory_info().rss / 2**30:.2f}")
        for future in futures:
            future.result()
        throughput = len(responses) / (time.perf_counter() - start_time)
        cpu_seconds = (get_cpu_seconds(server) - start_cpu_seconds) / len(responses)
    texts = [(index, response.json()["text"]) for index, response in responses if response.is_success]
    # Several speakers may have the same reference text.
    mismatch_count = sum(
        clips[process.extractOne(text, expected)[2]].text != clips[index].text for index, text in texts
    )
    print(
        f"Statuses {dict(Counter(response.status_code for _, response in responses))}; "
        f"{mismatch_count} nearer to another clip's text; "
        f"{sum(text == expected[index] for index, text in texts)} the same as the command's; memory {rss_samples} GB; "
        f"{throughput:.2f} clips a second, "
        f"{throughput * cli_result.seconds / command_clip_count:.0%} of the command's; "
        f"CPU seconds a clip {cpu_seconds:.3f} on {throughput * cpu_seconds:.2f} cores, and for the command "
        f"{cli_cpu_seconds:.3f} on {cli_cpu_seconds * command_clip_count / cli_result.seconds:.2f}"
    )


def measure_identification(models: list[Path], corpora: list[Corpus], clip_count: int) -> None:
    with start_server(*models) as (post_file, _), ThreadPoolExecutor(4) as pool:
        for model, corpus in zip(models, corpora, strict=True):
            files = [clip.audio for clip in load_test_utterances(corpus.directory, corpus.language)[:clip_count]]
            correct_count = sum(
                response.headers["x-model"] == model.resolve().name for response in pool.map(post_file, files)
            )
            print(f"{corpus.language}: {correct_count} of {len(files)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("--runs", nargs="+", type=Path, required=True, help="one for each corpus; several identify")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--command-clips", type=int, default=500, help="for the command that is compared")
    parser.add_argument("--clips", type=int, default=50, help="of each language, to identify")
    args = parser.parse_args()
    if len(args.runs) == 1:
        measure_load(args.runs[0], args.corpora[0], args.clients, args.seconds, args.command_clips)
    else:
        measure_identification(args.runs, args.corpora, args.clips)


if __name__ == "__main__":
    main()
