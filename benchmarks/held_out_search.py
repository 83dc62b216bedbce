"""Measure how often self-training finds held-out speech inside other audio, and how often it is wrong."""

import argparse
import time

import numpy as np
from processes import Corpus
from robustness import pass_through_telephone

from buzzasr.audio import SAMPLE_RATE
from buzzasr.corpus.audio_search import AudioSearchIndex
from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.validation import load_samples
from buzzasr.training.augmentation import add_at_snr, apply_lossy_codec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("--clips", type=int, default=50)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    conditions = {
        "Unchanged": lambda clip: clip,
        "Opus or MP3": lambda clip: apply_lossy_codec(clip, rng),
        "Telephone": pass_through_telephone,
        "Noise at 20 dB": lambda clip: add_at_snr(clip, rng.standard_normal(len(clip), np.float32), 20),
    }
    print(f"| Corpus | {' | '.join(conditions)} | Other speech | Times real time |\n{'|---' * (3 + len(conditions))}|")
    for corpus in args.corpora:
        splits = load_corpus(corpus.directory, corpus.language).splits
        held_out = list(map(load_samples, splits["test"]))
        others = list(map(load_samples, splits["train"][:: len(splits["train"]) // args.clips][: args.clips]))
        index = AudioSearchIndex(held_out)
        recordings = [
            np.insert(other / other.std(), rng.integers(len(other)), clip / clip.std()) * np.float32(0.02)
            for clip, other in zip(held_out, others, strict=False)
        ]
        counts = [sum(index.overlaps(degrade(clip)) for clip in recordings) for degrade in conditions.values()]
        start_time = time.process_time()
        counts.append(sum(map(index.overlaps, others)))
        speed = sum(map(len, others)) / SAMPLE_RATE / (time.process_time() - start_time)
        print(f"| {corpus.directory.name} | {' | '.join(map(str, counts))} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
