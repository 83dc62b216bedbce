"""Align the words of a hypothesis with those of its reference, and store the words that a model was trained on."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from rapidfuzz.distance import Levenshtein

from buzzasr.errors import BuzzError
from buzzasr.text.normalization import TextNormalizer, split_words
from buzzasr.utils.io import read_json, write_json


class WordResult(NamedTuple):
    reference: str
    hypothesis: str
    """The word that is aligned with `reference`, or empty if that was deleted."""

    @property
    def is_missed(self) -> bool:
        return self.reference != self.hypothesis


def align_words(reference: str, hypothesis: str, normalizer: TextNormalizer) -> list[WordResult]:
    """Return a result for each word of the normalised `reference`, by the alignment that WER counts.

    If `normalizer` ignores spaces, the characters are aligned instead, so that a wrong space is no error.
    """
    reference_words = split_words(normalizer(reference))
    hypothesis_words = split_words(normalizer(hypothesis))
    if normalizer.ignore_spaces:
        return _align_characters(reference_words, "".join(hypothesis_words))
    aligned_words = list(reference_words)
    for edit in Levenshtein.editops(reference_words, hypothesis_words):
        if edit.tag != "insert":
            aligned_words[edit.src_pos] = hypothesis_words[edit.dest_pos] if edit.tag == "replace" else ""
    return list(map(WordResult, reference_words, aligned_words, strict=True))


def _align_characters(reference_words: list[str], hypothesis: str) -> list[WordResult]:
    reference = "".join(reference_words)
    spans = list(pairwise(accumulate(map(len, reference_words), initial=0)))
    boundaries = {0, *(stop for _, stop in spans)}
    aligned = list(reference)
    for edit in Levenshtein.editops(reference, hypothesis):
        if edit.tag != "insert":
            aligned[edit.src_pos] = hypothesis[edit.dest_pos] if edit.tag == "replace" else ""
        elif edit.src_pos not in boundaries:
            aligned[edit.src_pos - 1] += hypothesis[edit.dest_pos]
    return [WordResult(reference[start:stop], "".join(aligned[start:stop])) for start, stop in spans]


@dataclass(frozen=True)
class Vocabulary:
    """The distinct words of the training data, as they were written. The field names are stored."""

    transcripts: frozenset[str] = frozenset()
    text: frozenset[str] = frozenset()

    @classmethod
    def from_lines(cls, transcripts: Iterable[str], text_lines: Iterable[str]) -> Vocabulary:
        return cls(_collect_words(transcripts), _collect_words(text_lines))

    @classmethod
    def load(cls, path: Path) -> Vocabulary | None:
        """Return None if there is no file, as in a run of 0.5.0."""
        try:
            return TypeAdapter(cls).validate_python(read_json(path)) if path.is_file() else None
        except ValidationError as error:
            raise BuzzError(f"{path} does not contain lists of words. Restore or delete the file.") from error

    def save(self, path: Path) -> None:
        # One word a line, because a line that `read_json` reads has a limited length.
        write_json(path, {name: sorted(words) for name, words in vars(self).items()})

    def merge(self, other: Vocabulary | None) -> Vocabulary:
        return Vocabulary(self.transcripts | other.transcripts, self.text | other.text) if other else self

    def normalize(self, normalizer: TextNormalizer) -> Vocabulary:
        """Return the words in the form in which `align_words` returns them."""
        return Vocabulary.from_lines([normalizer(" ".join(self.transcripts))], [normalizer(" ".join(self.text))])


def _collect_words(lines: Iterable[str]) -> frozenset[str]:
    tokens: set[str] = set()
    for line in lines:
        tokens.update(line.split())
    return frozenset(split_words(" ".join(tokens)))
