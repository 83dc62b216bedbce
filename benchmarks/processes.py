"""Run buzzasr and its peers as separate processes, and measure their time and memory."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from buzzasr.text.languages import find_language


@dataclass(frozen=True)
class Corpus:
    language: str
    directory: Path

    @classmethod
    def parse(cls, argument: str) -> Corpus:
        language, directory = argument.split("=", 1)
        return cls(language, Path(directory))


def create_parser(description: str, minutes: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "corpora", nargs="+", type=Corpus.parse, metavar="LANGUAGE=CORPUS", help="may contain text.txt*"
    )
    parser.add_argument("--base", default="openai/whisper-tiny")
    parser.add_argument("--minutes", type=float, default=minutes, help="for each run")
    return parser


def run_peer_training(corpus: Corpus, output_directory: Path, args: argparse.Namespace, *options: object) -> dict:
    token = find_language(corpus.language).token_candidates[0]
    command = [Path(__file__).with_name("peer.py"), corpus.directory, "--language", token, *options]
    return _run_training(command, output_directory, args)


def run_buzzasr_training(corpus: Corpus, output_directory: Path, args: argparse.Namespace, *options: object) -> dict:
    text_options = [part for path in corpus.directory.glob("text.txt*") for part in ("--text", path)]
    command = ["-m", "buzzasr", "train", corpus.directory, "--language", corpus.language, *text_options, *options]
    return _run_training(command, output_directory, args)


def run_steps(corpus: Corpus, output_directory: Path, args: argparse.Namespace, *options: object) -> dict:
    command = [Path(__file__).with_name("steps.py"), corpus.directory, "--language", corpus.language, *options]
    return _run_training(command, output_directory, args)


def _run_training(command: list[object], output_directory: Path, args: argparse.Namespace) -> dict:
    """Return the run's summary, with the peak resident memory of its process."""
    result = run_python(*command, "--out", output_directory, "--base", args.base, "--minutes", args.minutes)
    return json.loads((output_directory / "summary.json").read_text("utf-8")) | {"peak_gb": result.peak_gb}


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_gb: float
    lines: list[str]


def run_python(*arguments: object) -> ProcessResult:
    """Run Python with `arguments`, and exit if it fails."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, encoding="utf-8")
    lines = process.stdout.read().split("\n")[:-1]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(process.args)[:500]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ProcessResult(time.perf_counter() - start_time, peak_bytes / 2**30, lines)


def run_buzzasr(*arguments: object) -> ProcessResult:
    return run_python("-m", "buzzasr", *arguments)


def run_peer_recognition(peer: str, model: object, language_token: str, files: list) -> ProcessResult:
    return run_python(Path(__file__).with_name("recognition_peers.py"), peer, model, language_token, *files)
