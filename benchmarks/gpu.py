"""Compare training with transformers' trainer on a GPU, with random weights and generated clips: nothing is downloaded.

It needs buzzasr and accelerate. On a CPU, give --shape tiny or small-w2v-bert, and few --clips.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from benchmark_data import write_wav
from ctc_peer import ENCODER_SHAPES, write_random_encoder
from processes import Corpus, run_peer_training, run_steps
from random_whisper import SHAPES, write_random_whisper

from buzzasr.audio import SAMPLE_RATE
from buzzasr.models.device import Hardware
from buzzasr.utils.io import write_json_lines

# The memory of a 16 GB GPU that is available to torch's allocator, without the CUDA context.
SMALL_GPU_GIB = 14
# The peer's LoRA rank, or None for no peer, and the arguments of steps.py.
CASES = {
    "full": (0, ["--set", "lora_rank=0"]),
    "full-eager": (0, ["--set", "lora_rank=0", "compile=false"]),
    "lora": (64, ["--set", "lora_rank=64"]),
    # `auto` must select LoRA without a setting.
    "16gb": (None, ["--memory-limit", SMALL_GPU_GIB, "--set"]),
}
COLUMNS = (
    "Case",
    "Peer, s/s",
    "buzzasr, s/s",
    "Ratio",
    "Share of the matrix rate",
    "Without padding",
    "Peer's memory",
    "Memory",
    "Warm-up",
)


def write_random_corpus(count: int, output_directory: Path) -> None:
    rng = np.random.default_rng(0)
    rows = []
    clips = [
        rng.normal(0, 0.05, int(SAMPLE_RATE * seconds)).astype(np.float32) for seconds in rng.uniform(5, 12, count)
    ]
    for index, clip in enumerate(clips):
        # The random model's tokenizer has one token for each letter.
        text = "".join(rng.choice(list("abcdefghijklmnop  "), round(5 * len(clip) / SAMPLE_RATE)))
        rows.append({"audio_filepath": write_wav(output_directory / f"{index}.wav", [clip]), "text": text})
    write_json_lines(output_directory / "train.jsonl", rows[1:])
    write_json_lines(output_directory / "dev.jsonl", rows[:1])


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def format_memory(summary: dict) -> str:
    return f"{summary['gpu_gb'] or summary['peak_gb']:.1f} GiB"


def compare_training(corpus: Corpus, work_directory: Path, args: argparse.Namespace) -> None:
    has_gpu = torch.cuda.is_available()
    warmup_options = ["--untimed-steps", 10 if has_gpu else 1]
    peer_options = [*warmup_options, "--batch", args.peer_batch, "--loaders", args.peer_loaders, "--no-model"]
    # The batch size for a corpus of ten hours.
    batch_settings = ["batch_seconds=360"] if has_gpu else []
    if args.shape in ENCODER_SHAPES:
        batch_settings.append("freeze_encoder=false")
    peer_summaries = {}
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name in args.cases:
        rank, options = CASES[name]
        step_options = [*warmup_options, "--count-operations", *options, *batch_settings]
        summary = run_steps(corpus, work_directory / name, args, *step_options)
        if rank is not None and rank not in peer_summaries:
            peer_directory = work_directory / f"peer-{rank}"
            peer_summaries[rank] = run_peer_training(corpus, peer_directory, args, *peer_options, "--lora", rank)
        peer = peer_summaries.get(rank)
        speed = summary["audio_seconds_per_second"]
        print_row(
            name,
            f"{peer['audio_seconds_per_second']:.0f}" if peer else "",
            f"{speed:.0f}",
            f"{speed / peer['audio_seconds_per_second']:.1f}x" if peer else "",
            f"{summary['flops_utilization']:.0%} of {summary['peak_flops_per_second'] / 1e12:.3g} TFLOP/s",
            f"{summary['unpadded_flops_per_second'] / summary['peak_flops_per_second']:.0%}",
            format_memory(peer) if peer else "",
            format_memory(summary),
            f"{summary['warmup_seconds']:.0f} s",
        )


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=[*SHAPES, *ENCODER_SHAPES], default="large-v3")
    parser.add_argument("--clips", type=int, default=4096, help="the default is about ten hours")
    parser.add_argument("--minutes", type=float, default=0.5, help="for each timing")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES) if has_gpu else ["full", "lora"])
    parser.add_argument("--peer-batch", type=int, default=12, help="the default fits 80 GB")
    parser.add_argument("--peer-loaders", type=int, default=8 if has_gpu else 0)
    args = parser.parse_args()
    print(f"{args.shape} on {Hardware.detect().describe_device()}, with torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        write_base = write_random_encoder if args.shape in ENCODER_SHAPES else write_random_whisper
        args.base = write_base(work_directory / "base", args.shape)
        write_random_corpus(args.clips, work_directory)
        compare_training(Corpus("en", work_directory), work_directory, args)


if __name__ == "__main__":
    main()
