"""Ablate each component of `auto`, and report dev CER without spaces.

Each run trains for the same number of epochs on a subset of train, so that it has as many epochs as a long run.
Finished runs in --work are reused.
"""

from dataclasses import replace
from pathlib import Path

from processes import Corpus, create_parser, run_buzzasr_training

from buzzasr.audio import read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.readers.manifest import create_manifest_row
from buzzasr.corpus.types import Utterance
from buzzasr.decoding.types import get_decoding_options
from buzzasr.inference.driver import DecodingDriver
from buzzasr.inference.evaluate import score_clips
from buzzasr.metrics.error_rates import compute_scores
from buzzasr.models.torch_backend import TorchBackend
from buzzasr.text.languages import find_language
from buzzasr.utils.io import write_json_lines

COMMON_SETTINGS = "shared_head_rows=true eval_every=100000 dev_utterances=50"
TRAINING_ABLATIONS = {
    "nothing, another seed": "seed=1",
    "the CTC head": "ctc_weight=0 decoding=greedy",
    "the romanised start": "tokenizer=warm",
    "whole-character tokens": "whole_characters=false",
    "the head's shared rows": "shared_head_rows=false",
    "text steps": "alpha=1",
    "augmentation": "speed_change=0 gain_decibels=0 noise_share=0 masked_bins=0 masked_time=0",
}
DECODING_ABLATIONS = {
    "the n-gram model": {"search_ngram": 0, "search_bonus": 0.6, "ngram": 0, "bonus": 0.6},
    "the correction for rarity": {"rarity": 0},
    "the decoder's part": {"decoder": 0, "decoder_proposes": False},
}


def main() -> None:
    parser = create_parser(__doc__, minutes=10)
    parser.add_argument("--work", type=Path, required=True, help="the directory for the runs")
    parser.add_argument("--every", type=int, default=10, help="train on every nth utterance")
    parser.add_argument("--epochs", type=int, default=7)
    names = [*TRAINING_ABLATIONS, *DECODING_ABLATIONS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="COMPONENT")
    args = parser.parse_args()
    training_ablations = {name: overrides for name, overrides in TRAINING_ABLATIONS.items() if name in args.only}
    for full_corpus in args.corpora:
        work_directory = args.work / full_corpus.directory.name
        corpus, dev = write_subset(full_corpus, work_directory / "corpus", args.every)
        print("| Removed | Joint | Decoder alone |\n|---|---|---|")
        for name, overrides in ({"nothing": ""} | training_ablations).items():
            run_directory = work_directory / (overrides.split("=")[0] or "default")
            settings = dict(item.split("=") for item in f"{COMMON_SETTINGS} epochs={args.epochs} {overrides}".split())
            assignments = [f"{key}={value}" for key, value in settings.items()]
            run_buzzasr_training(corpus, run_directory, args, "--set", *assignments)
            backend = TorchBackend.load(run_directory)
            joint_cer = compute_dev_cer(backend, dev)
            greedy_cer = compute_dev_cer(backend, dev, "greedy")
            print(f"| {name} | {joint_cer:.1f} | {greedy_cer:.1f} |")
        backend = TorchBackend.load(work_directory / "default")
        for name in DECODING_ABLATIONS.keys() & args.only:
            weights = backend.bundle.decoding_weights.model_copy(update=DECODING_ABLATIONS[name])
            ablated_backend = TorchBackend(replace(backend.bundle, decoding_weights=weights), backend.hardware)
            print(f"| {name} | {compute_dev_cer(ablated_backend, dev):.1f} | |", flush=True)


def write_subset(corpus: Corpus, directory: Path, stride: int) -> tuple[Corpus, list[Utterance]]:
    splits = load_corpus([corpus.directory], find_language(corpus.language).code).splits
    if not directory.exists():
        write_json_lines(directory / "train.jsonl", map(create_manifest_row, splits["train"][::stride]))
        write_json_lines(directory / "dev.jsonl", map(create_manifest_row, splits["dev"]))
        for text_path in corpus.directory.glob("text.txt*"):
            (directory / text_path.name).symlink_to(text_path.resolve())
    return Corpus(corpus.language, directory), splits["dev"]


def compute_dev_cer(backend: TorchBackend, dev: list[Utterance], decoding: str = "auto") -> float:
    driver = DecodingDriver(backend, get_decoding_options(decoding))
    clips = [(utterance, read_audio(utterance.audio)) for utterance in dev]
    return compute_scores(score_clips(driver, clips, driver.info.language_tokens, ignore_spaces=True)).cer


if __name__ == "__main__":
    main()
