"""The latency of a stream on one core, its CER relative to the file's, and its memory over hours.

    python benchmarks/streaming.py LANGUAGE=CORPUS RUN [latency] [accuracy] [memory]

The recording is the corpus's test clips, with a pause of faint noise after each.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from benchmark_data import compute_cer
from processes import Corpus
from vad import compute_speech_mask

import buzzasr
from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.server.deltas import DeltaTracker

BLOCK_SAMPLES = 512
PAUSE_SAMPLES = SAMPLE_RATE
NOISE_LEVEL = 3e-4
MEMORY_HOURS = 3


class SimulatedClock:
    """Advances with the process's CPU time, and skips waits, so other processes do not distort the latencies."""

    def __init__(self):
        self._offset = -time.process_time()

    def __call__(self):
        return time.process_time() + self._offset

    def wait_until(self, seconds):
        self._offset += max(0, seconds - self())


def build_recording(utterances):
    """Return the samples, and the second at which each utterance's speech ends, judged by its energy."""
    rng = np.random.default_rng(0)
    parts = []
    speech_ends = []
    for utterance in utterances:
        clip = read_audio(utterance.audio)
        speech_ends.append((sum(map(len, parts)) + np.flatnonzero(compute_speech_mask(clip))[-1]) / SAMPLE_RATE)
        parts += [clip, rng.normal(0, NOISE_LEVEL, PAUSE_SAMPLES).astype(np.float32)]
    return np.concatenate(parts), speech_ends


def split_into_blocks(samples, block_samples):
    return np.split(samples, range(block_samples, len(samples), block_samples))


def print_latencies(name, latencies):
    median, percentile, maximum = np.quantile(latencies, [0.5, 0.95, 1])
    print(f"{name}: median {median:.2f} s, 95th percentile {percentile:.2f} s, maximum {maximum:.2f} s")


def measure_latency(recognizer, utterances, language):
    """Feed the blocks in real time, and read the partial text whenever there is no backlog, as `--live` does."""
    samples, speech_ends = build_recording(utterances)
    recognizer.transcribe(samples[: 5 * SAMPLE_RATE])
    stream = recognizer.open_stream()
    clock = SimulatedClock()
    stream._decoder._clock = clock
    start_cpu_seconds = time.process_time()
    finals = []
    # The end of the audio that each text covers, and the time of that text.
    updates = []
    deltas = []
    tracker = DeltaTracker()
    previous_span = None
    for index, block in enumerate(split_into_blocks(samples, BLOCK_SAMPLES), 1):
        clock.wait_until(index * BLOCK_SAMPLES / SAMPLE_RATE)
        if segments := stream.accept_audio(block):
            finals += [(segment, clock()) for segment in segments]
            updates.append((segments[-1].end, clock()))
            deltas.append(tracker.compute_delta(" ".join(segment.text for segment in segments), is_final=True))
            tracker = DeltaTracker()
        if clock() < (index + 1) * BLOCK_SAMPLES / SAMPLE_RATE:
            text = stream.partial_text
            if text and stream._decoder._partial_span != previous_span:
                previous_span = stream._decoder._partial_span
                updates.append((previous_span[1] / SAMPLE_RATE, clock()))
                deltas.append(tracker.compute_delta(text))
    core_share = (time.process_time() - start_cpu_seconds) / clock()

    word_ends = [word.end for segment, _ in finals for word in segment.words]
    partial_latencies = [next(now for covered, now in updates if covered >= end) - end for end in word_ends]
    final_latencies = []
    for end in speech_ends:
        segment, now = next((segment, now) for segment, now in reversed(finals) if segment.start < end)
        # A click after the last word has energy too.
        final_latencies.append(now - min(end, segment.end))
    print_latencies(f"Partial text, after each of {len(word_ends)} words", partial_latencies)
    print_latencies(f"Final text, after each of {len(speech_ends)} utterances", final_latencies)
    reference = " ".join(utterance.text for utterance in utterances)
    final_cer = compute_cer([reference], [" ".join(segment.text for segment, _ in finals)], language)
    delta_cer = compute_cer([reference], ["".join(deltas)], language)
    print(f"{core_share:.0%} of the core. CER of the final text {final_cer:.1f}, and of the deltas {delta_cer:.1f}")


def measure_accuracy(recognizer, utterances, language):
    samples, _ = build_recording(utterances)
    stream = recognizer.open_stream()
    segments = [segment for block in split_into_blocks(samples, SAMPLE_RATE) for segment in stream.accept_audio(block)]
    reference = " ".join(utterance.text for utterance in utterances)
    stream_cer = compute_cer([reference], [" ".join(segment.text for segment in segments + stream.finish())], language)
    file_cer = compute_cer([reference], [recognizer.transcribe(samples).text], language)
    print(
        f"CER on {len(samples) / SAMPLE_RATE / 60:.0f} minutes: stream {stream_cer:.2f}, file {file_cer:.2f}, "
        f"ratio {stream_cer / file_cer:.3f}"
    )


def measure_memory():
    """With the tests' fake model and VAD, because a real model would take hours."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from fake_backend import create_fake_driver
    from fake_model import patch_vad

    # A short utterance, speech that has to be cut without a pause, and a long silence.
    minute = np.zeros(60 * SAMPLE_RATE, np.float32)
    minute[: 3 * SAMPLE_RATE] = 0.1
    minute[4 * SAMPLE_RATE : 24 * SAMPLE_RATE] = 0.1
    driver = create_fake_driver("greedy", has_ctc=False, recognize=lambda _: "one two three")
    with pytest.MonkeyPatch.context() as monkeypatch, buzzasr.Recognizer(driver, ["ka"]) as recognizer:
        patch_vad(monkeypatch)
        stream = recognizer.open_stream()
        for minute_count in range(1, 60 * MEMORY_HOURS + 1):
            for block in split_into_blocks(minute, 2 * SAMPLE_RATE):
                stream.accept_audio(block)
                _ = stream.partial_text
            driver.backend.encoded_batches.clear()
            driver.backend.generated_tokens.clear()
            if minute_count == 5 or minute_count % 60 == 0:
                print(f"After {minute_count} minutes: {psutil.Process().memory_info().rss / 2**20:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("run", type=Path)
    parser.add_argument("measurements", nargs="*", choices=["latency", "accuracy", "memory"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--latency-clips", type=int, default=40)
    arguments = parser.parse_args()
    measurements = arguments.measurements or ["latency", "accuracy", "memory"]
    if "memory" in measurements:
        measure_memory()
    if measurements == ["memory"]:
        return
    language = arguments.corpus.language
    utterances = load_corpus([arguments.corpus.directory], language).splits[arguments.split]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with buzzasr.load(arguments.run, device="cpu") as recognizer:
        if "latency" in measurements:
            step = max(1, len(utterances) // arguments.latency_clips)
            measure_latency(recognizer, utterances[::step][: arguments.latency_clips], language)
        if "accuracy" in measurements:
            measure_accuracy(recognizer, utterances, language)


if __name__ == "__main__":
    main()
