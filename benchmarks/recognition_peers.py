"""Run another runtime as a process that prints one line of text for each file."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
FASTEST_OPTIONS = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "condition_on_previous_text": False}


def _join_segments(segments) -> str:
    return " ".join(segment.text.strip() for segment in segments)


def run_faster_whisper_fastest(model: str, language: str, files: list[str]):
    """Use one worker per core, which is faster than all cores on each file."""
    from faster_whisper import WhisperModel

    worker_count = min(CORE_COUNT, len(files))
    whisper = WhisperModel(
        model, "cpu", compute_type="int8", cpu_threads=CORE_COUNT // worker_count, num_workers=worker_count
    )
    return ThreadPoolExecutor(worker_count).map(
        lambda file: _join_segments(whisper.transcribe(file, language, **FASTEST_OPTIONS)[0]), files
    )


def run_faster_whisper_batched(model: str, language: str, files: list[str]):
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    pipeline = BatchedInferencePipeline(WhisperModel(model, "cpu", compute_type="int8", cpu_threads=CORE_COUNT))
    return (_join_segments(pipeline.transcribe(file, language, **FASTEST_OPTIONS)[0]) for file in files)


def run_faster_whisper_defaults(model: str, language: str, files: list[str]):
    from faster_whisper import WhisperModel

    whisper = WhisperModel(model, "cpu", compute_type="int8", cpu_threads=1, num_workers=CORE_COUNT)
    return ThreadPoolExecutor(CORE_COUNT).map(lambda file: _join_segments(whisper.transcribe(file, language)[0]), files)


def run_whisper_cpp_defaults(model: str, language: str, files: list[str]):
    from faster_whisper import decode_audio
    from pywhispercpp.model import Model

    whisper = Model(
        model, n_threads=CORE_COUNT, print_progress=False, language=language, redirect_whispercpp_logs_to=None
    )
    return (_join_segments(whisper.transcribe(decode_audio(file))) for file in files)


def run_transformers_pipeline(model: str, language: str, files: list[str]):
    from faster_whisper import decode_audio
    from transformers import pipeline

    settings = {"num_beams": 1, "language": language}
    recognizer = pipeline("automatic-speech-recognition", model=model, batch_size=8, generate_kwargs=settings)
    return (result["text"].strip() for result in recognizer([decode_audio(file) for file in files]))


PEERS = {
    peer.__name__.removeprefix("run_"): peer
    for peer in (
        run_faster_whisper_fastest,
        run_faster_whisper_batched,
        run_faster_whisper_defaults,
        run_whisper_cpp_defaults,
        run_transformers_pipeline,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("language", help="Whisper's code")
    parser.add_argument("files", nargs="+")
    args = parser.parse_args()
    for text in PEERS[args.peer](args.model, args.language, args.files):
        print(" ".join(text.split()), flush=True)
