"""Compare a recipe's defaults with Seq2SeqTrainer: throughput in audio seconds per second, and peak memory."""

import tempfile
from pathlib import Path
from statistics import geometric_mean

from processes import create_parser, run_buzzasr_training, run_peer_training


def main() -> None:
    parser = create_parser(__doc__, minutes=3)
    parser.add_argument("--recipe", default="auto")
    args = parser.parse_args()
    ratios = []
    print("| Corpus | Peer | buzzasr | Ratio | Peer's memory | Ours |\n|---|---|---|---|---|---|")
    for corpus in args.corpora:
        with tempfile.TemporaryDirectory() as directory:
            peer_summary = run_peer_training(corpus, Path(directory, "peer"), args)
            buzzasr_summary = run_buzzasr_training(corpus, Path(directory, "buzzasr"), args, "--recipe", args.recipe)
        peer_speed = peer_summary["audio_seconds_per_second"]
        buzzasr_speed = buzzasr_summary["audio_seconds_per_second"]
        ratios.append(buzzasr_speed / peer_speed)
        memory = f"{peer_summary['peak_gb']:.1f} GB | {buzzasr_summary['peak_gb']:.1f} GB"
        print(
            f"| {corpus.directory.name} | {peer_speed:.2f} | {buzzasr_speed:.1f} | {ratios[-1]:.1f}x | {memory} |",
            flush=True,
        )
    print(f"\nGeometric mean: {geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
