"""Load a model and a split, and run the encoder only once for each clip, however often it is decoded."""

import argparse
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from processes import Corpus

from buzzasr.audio import read_audio
from buzzasr.corpus.loading import load_corpus
from buzzasr.inference.driver import DecodingDriver


@dataclass(frozen=True)
class Split:
    """Clips of at most 30 s, each from its own file."""

    clips: list[np.ndarray]
    references: list[str]

    @classmethod
    def load(cls, corpus: Corpus, name: str) -> Split:
        utterances = load_corpus(corpus.directory, corpus.language).splits[name]
        return cls([read_audio(row.audio) for row in utterances], [row.text for row in utterances])

    def decode_texts(self, driver: DecodingDriver) -> list[str]:
        tokens = [driver.info.language_tokens[driver.language]] * len(self.clips)
        return [hypothesis.text for hypothesis in driver.generate_hypotheses(self.clips, tokens)]


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Corpus.parse, metavar="LANGUAGE=CORPUS")
    parser.add_argument("model", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--decoding", default="auto")
    return parser


def load_caching_driver(model: Path, decoding: str) -> DecodingDriver:
    driver = DecodingDriver.load(model, decoding)
    encode = driver.backend.encode
    states_by_digest = {}

    def encode_once(clips):
        digests = [hashlib.sha256(clip).digest() for clip in clips]
        for digest, clip in zip(digests, clips, strict=True):
            if digest not in states_by_digest:
                [states_by_digest[digest]] = encode([clip])
        return [states_by_digest[digest] for digest in digests]

    driver.backend.encode = encode_once
    return driver
