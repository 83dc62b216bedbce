"""Kill commands at random times, and check that rerunning each gives the result of an uninterrupted one."""

import argparse
import hashlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# A process that has started threads cannot be forked.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

from benchmark_data import write_small_corpus
from random_whisper import write_random_whisper

import buzzasr
from buzzasr.example import DEMO_CORPUS
from buzzasr.utils.logging import log

SETTINGS = {"max_steps": 30, "eval_every": 10, "checkpoint_seconds": 0, "dev_utterances": 1}


def hash_files(directory: Path, pattern: str) -> dict[str, str]:
    files = [path for path in directory.glob(pattern) if path.is_file()]
    return {str(path.relative_to(directory)): hashlib.sha1(path.read_bytes()).hexdigest() for path in files}


def run_with_timeout(timeout: float | None, command, output_path: Path) -> float:
    """Run `command` in a fork, so that a kill after `timeout` seconds interrupts it and not the imports."""
    start_time = time.perf_counter()
    process = multiprocessing.get_context("fork").Process(target=command, args=[output_path])
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode == 0 or (timeout is not None and process.exitcode == -signal.SIGKILL)
    return time.perf_counter() - start_time


def kill_and_rerun(command, result_pattern: str, work_directory: Path, kill_count: int, is_resumable: bool) -> None:
    full_seconds = run_with_timeout(None, command, work_directory / "uninterrupted" / "out")
    rng = random.Random(0)
    expected = hash_files(work_directory / "uninterrupted", result_pattern)
    assert expected
    for kill_index in range(kill_count):
        output_path = work_directory / str(kill_index) / "out"
        run_with_timeout(rng.uniform(0, full_seconds), command, output_path)
        if is_resumable or not output_path.exists():
            run_with_timeout(None, command, output_path)
            assert not list(output_path.parent.rglob(".partial-*")), output_path
        assert hash_files(output_path.parent, result_pattern) == expected, output_path


def kill_sweep(work_directory: Path, base: Path, kill_count: int) -> None:
    """Kill and restart sweeps `kill_count` times in all. Finished results must never change."""
    settings = "".join(f"settings.{name} = {value}\n" for name, value in SETTINGS.items())
    plan = f'languages = ["ka", "hy", "am", "he"]\ncorpora = "corpus"\nbase = "{base}"\ncpus_per_run = 1\n{settings}'
    (work_directory / "plan.toml").write_text(
        plan + 'systems = [{ name = "full", recipe = "full", seeds = [1, 2, 3] }]'
    )
    rng = random.Random(0)
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    while kill_count:
        output_path = work_directory / f"sweep-{kill_count}"
        previous_hashes = {}
        has_finished = False
        command = [sys.executable, "-m", "buzzasr", "sweep", work_directory / "plan.toml", "--out", output_path]
        while not has_finished:
            try:
                subprocess.run(command, timeout=rng.uniform(1, 16) if kill_count else None, check=True, **redirections)
                has_finished = True
            except subprocess.TimeoutExpired:
                kill_count -= 1
            current_hashes = hash_files(output_path, "languages/*/runs/*/result.json")
            assert previous_hashes.items() <= current_hashes.items()
            previous_hashes = current_hashes
            print(len(previous_hashes), end=" ", flush=True)
        assert len(previous_hashes) == 12
        selected_hashes = hash_files(output_path, "models/*/model.safetensors")
        run_hashes = hash_files(output_path, "languages/*/runs/*/model/model.safetensors")
        assert len(selected_hashes) == 4
        assert sorted(selected_hashes.values()) == sorted(run_hashes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["train", "export", "prepare", "sweep"])
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    log.setLevel("ERROR")
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        # Import before forking.
        train = buzzasr.train
        export = buzzasr.export
        prepare = buzzasr.data.prepare
        base = write_random_whisper(work_directory / "base", "miniature")
        corpus = write_small_corpus(work_directory / "corpus", 40)
        commands = {
            "train": (
                lambda path: train(corpus, language="ka", base=base, out=path, settings=SETTINGS),
                "out/model/**/*.safetensors",
            ),
            "export": (lambda path: export(base, to="ggml", out=path, check=DEMO_CORPUS / "dev.opus"), "out"),
            "prepare": (lambda path: prepare(corpus, language="ka", out=path), "out/**/*"),
        }
        for part in args.parts:
            if part == "sweep":
                kill_sweep(work_directory, base, args.kills)
            else:
                kill_and_rerun(*commands[part], work_directory / part, args.kills, is_resumable=part == "train")
            print(f"{part}: correct after each of {args.kills} kills", flush=True)


if __name__ == "__main__":
    main()
