"""Compare frozen encoders: train the same adapter and CTC head on the same clips, and report dev CER without spaces.

`train` freezes only CTC encoders, so a Whisper is given to it without its decoder, and no model is saved.
"""

import argparse
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from processes import Corpus

import buzzasr
from buzzasr.models.base import AsrModel, ModelBundle
from buzzasr.models.host import configure_allocator
from buzzasr.models.serialization import load_bundle
from buzzasr.models.whisper.model import WhisperEncoder


class TrainingFinished(Exception):
    pass


def load_encoder(context) -> ModelBundle:
    encoder = load_bundle(context.base_directory).model.encoder
    return ModelBundle(AsrModel(encoder, None, None).to(context.hardware.device), short_context=True)


def get_unpadded_window_length(encoder: WhisperEncoder, sample_count: int, *_) -> int:
    return math.ceil(sample_count / encoder.samples_per_frame) * encoder.samples_per_frame


def measure_dev_cer(corpus: Corpus, base: str, args: argparse.Namespace) -> float:
    settings = {"freeze_encoder": True, "cached_clips": args.clips, "dev_utterances": args.dev_clips}
    settings |= {"max_steps": args.steps, "eval_every": args.steps, "ignore_spaces": True}
    settings |= dict(setting.split("=") for setting in args.set)
    scores = []
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("buzzasr.training.train.load_base", load_encoder),
        patch("buzzasr.training.train.finalize", side_effect=TrainingFinished),
        patch.object(WhisperEncoder, "get_window_length", get_unpadded_window_length),
        suppress(TrainingFinished),
    ):
        buzzasr.train(
            corpus.directory,
            language=corpus.language,
            text=list(corpus.directory.glob("text.txt*")),
            base=base,
            out=Path(directory, "run"),
            settings=settings,
            cache=args.cache,
            on_score=scores.append,
        )
    return scores[-1]["cer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("bases", nargs="+")
    parser.add_argument("--clips", type=int, default=100, help="of train")
    parser.add_argument("--dev-clips", type=int, default=30)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the encoders' states")
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    # As the CLI does.
    configure_allocator()
    print("| Base | Dev CER |\n|---|---|")
    for base in args.bases:
        print(f"| {base} | {measure_dev_cer(args.corpus, base, args):.1f} |", flush=True)


if __name__ == "__main__":
    main()
