"""Test CER of the base, Seq2SeqTrainer, and each recipe, all trained for the same time.

Finished runs in --work are reused.
"""

import json
from functools import partial
from pathlib import Path

from processes import create_parser, run_buzzasr_training, run_peer_training

from buzzasr import evaluate
from buzzasr.metrics.error_rates import compute_scores, count_errors
from buzzasr.text.normalization import TextNormalizer
from buzzasr.utils.io import read_lines


def main() -> None:
    parser = create_parser(__doc__, minutes=10)
    parser.add_argument("--work", type=Path, required=True, help="the directory for the runs")
    parser.add_argument("--peer-rates", nargs="+", default=["1e-4"])
    args = parser.parse_args()
    print("| Corpus | System | CER | 95% interval | CER without spaces | WER |\n|---|---|---|---|---|---|")
    for corpus in args.corpora:
        work_directory = args.work / corpus.directory.name
        evaluate_model = partial(evaluate, corpus=corpus.directory, language=corpus.language)
        peer_directories = [work_directory / f"peer-{rate}" for rate in args.peer_rates]
        for rate, directory in zip(args.peer_rates, peer_directories, strict=True):
            if not (directory / "summary.json").exists():
                run_peer_training(corpus, directory, args, "--rate", rate)
        for recipe in ("simple", "full", "auto"):
            run_buzzasr_training(corpus, work_directory / recipe, args, "--recipe", recipe)
        for name, model, decoding in [
            ("zero-shot", args.base, "greedy"),
            *((directory.name, directory, "greedy") for directory in peer_directories),
            ("simple", work_directory / "simple", "greedy"),
            ("full", work_directory / "full", "greedy"),
            ("auto-decoder", work_directory / "auto", "greedy"),
            ("auto", work_directory / "auto", "auto"),
        ]:
            result = evaluate_model(model, decoding=decoding, out=work_directory / f"{name}-test.jsonl", overwrite=True)
            interval = "{:.1f}-{:.1f}".format(*result.cer_interval)
            unspaced_cer = compute_cer_without_spaces(Path(result.results))
            cells = f"{result.cer:.1f} | {interval} | {unspaced_cer:.1f} | {result.wer:.1f}"
            print(f"| {corpus.directory.name} | {name} | {cells} |", flush=True)


def compute_cer_without_spaces(results_path: Path) -> float:
    rows = [json.loads(line) for _, line in read_lines(results_path)]
    return compute_scores(
        [count_errors(row["reference"], row["hypothesis"], TextNormalizer(row["language"], True)) for row in rows]
    ).cer


if __name__ == "__main__":
    main()
