"""Test the recovery of `sweep` from a killed worker and a killed driver, and measure its overhead on 102 languages."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmark_data import write_small_corpus
from processes import run_buzzasr
from random_whisper import write_random_whisper


def check_recovery(plan_path: Path, output_directory: Path) -> None:
    """Kill a worker after the first checkpoint and the driver after the first result, then repeat the command."""
    arguments = ["sweep", plan_path, "--out", output_directory]
    driver = psutil.Popen([sys.executable, "-m", "buzzasr", *arguments], stdin=subprocess.DEVNULL)

    def wait_for_file(pattern: str) -> None:
        while not any(output_directory.glob(pattern)):
            if driver.poll() is not None:
                sys.exit(f"The sweep ended before it wrote {pattern}.")
            time.sleep(0.5)

    wait_for_file("languages/*/runs/*/checkpoints/last.safetensors")
    time.sleep(5)
    driver.children()[0].kill()
    print("Killed a worker.", flush=True)
    wait_for_file("languages/*/runs/*/result.json")
    driver.kill()
    driver.wait()
    print("Killed the driver.", flush=True)
    print(*run_buzzasr(*arguments).lines, sep="\n")
    logs = [path.read_text("utf-8") for path in output_directory.glob("languages/*/runs/*/log.txt")]
    resume_count = sum(log.count("Resuming from") for log in logs)
    print(f"{len(logs)} runs, resumed {resume_count} times")
    print(*run_buzzasr("report", output_directory).lines)


def measure_overhead(step_count: int) -> None:
    """Print the share of the wall time that is spent outside the runs, with one worker for each core."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_small_corpus(directory / "corpus", 8)
        base = write_random_whisper(directory / "base", "miniature")
        plan_path = directory / "plan.toml"
        plan_path.write_text(
            f'languages = "all"\ncorpora = "corpus"\ncpus_per_run = 1\nsettings.max_steps = {step_count}'
        )
        process = run_buzzasr("sweep", plan_path, "--out", directory / "out", "--base", base, "--json")
    result = json.loads("\n".join(process.lines))
    shares = {kind: seconds / psutil.cpu_count() / process.seconds for kind, seconds in result["seconds"].items()}
    print(
        f"{len(result['winners'])} languages in {process.seconds:.0f} s. "
        f"Outside the runs: {1 - shares['run']:.1%}, of which "
        f"{shares['score_baseline']:.1%} scored the base and {shares['prepare']:.1%} prepared data."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    recovery_parser = subparsers.add_parser("recovery")
    recovery_parser.add_argument("plan", type=Path)
    recovery_parser.add_argument("out", type=Path)
    recovery_parser.set_defaults(run=lambda args: check_recovery(args.plan, args.out))
    overhead_parser = subparsers.add_parser("overhead")
    overhead_parser.add_argument("--steps", type=int, default=40, help="training steps of each run")
    overhead_parser.set_defaults(run=lambda args: measure_overhead(args.steps))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
