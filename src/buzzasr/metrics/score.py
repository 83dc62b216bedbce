"""Score one transcript file against another."""

from itertools import zip_longest
from pathlib import Path

from buzzasr.errors import BuzzError
from buzzasr.metrics.error_rates import Scores, compute_scores, count_errors
from buzzasr.text.languages import resolve_language
from buzzasr.text.normalization import TextNormalizer
from buzzasr.utils.io import StrPath, read_lines

# Edit distance takes quadratic time.
MAX_TRANSCRIPT_CHARACTERS = 200_000


def score(
    references: StrPath, hypotheses: StrPath, *, language: str, ignore_spaces: bool = False, keep: str = ""
) -> Scores:
    """Return the corpus-level CER and WER of the file `hypotheses` against the file `references`.

    Both have one utterance per line, and an empty line is an empty transcript. `language` selects the normalization
    rules, `ignore_spaces` removes spaces before CER is computed, and `keep` lists punctuation that counts as letters.
    """
    normalizer = TextNormalizer(resolve_language(language).code, ignore_spaces, keep)
    reference_lines = _read_transcripts(Path(references))
    hypothesis_lines = _read_transcripts(Path(hypotheses))
    shared_count = min(len(reference_lines), len(hypothesis_lines))
    if any(reference_lines[shared_count:] + hypothesis_lines[shared_count:]):
        raise BuzzError(
            f"{references} has {len(reference_lines)} lines and {hypotheses} has {len(hypothesis_lines)}. "
            "Give one utterance a line, in the same order, with no title and an empty line only for no words."
        )
    pairs = zip_longest(reference_lines, hypothesis_lines, fillvalue="")
    return compute_scores([count_errors(*pair, normalizer) for pair in pairs if any(pair)])


def _read_transcripts(path: Path) -> list[str]:
    lines = []
    for line_number, line in read_lines(path):
        if len(line) > MAX_TRANSCRIPT_CHARACTERS:
            raise BuzzError(f"{path}, line {line_number}: over {MAX_TRANSCRIPT_CHARACTERS:,} characters. Split it.")
        lines.append(line.strip())
    return lines
