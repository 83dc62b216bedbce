"""Train a tokenizer without a model, and compare a tokenizer with Whisper's."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from buzzasr.corpus.text import DEFAULT_MAX_LINES, TextSource, clean_text, interleave_lines, resolve_text_sources
from buzzasr.errors import BuzzError
from buzzasr.text.languages import find_language, resolve_language
from buzzasr.text.normalization import TextStyle
from buzzasr.text.scripts import find_main_scripts
from buzzasr.tokenizer.bpe import PreTokenizer, learn_merges
from buzzasr.tokenizer.layout import MIN_VOCABULARY_SIZE, replace_vocabulary
from buzzasr.tokenizer.metrics import TokenizerMetrics, measure_tokenizer
from buzzasr.tokenizer.whisper import TEXT_TOKEN_COUNT, WhisperTokenizer
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath, to_paths, write_text
from buzzasr.utils.outputs import stage_directory

DEFAULT_BASE = "openai/whisper-tiny"
DEFAULT_SIZE = 8000
DEFAULT_STATS_LINES = 20_000

_HELD_OUT_FILE = "held-out.txt"
_HELD_OUT_FRACTION = 0.05
_SCRIPT_SAMPLE_LINES = 5000


@dataclass(frozen=True)
class TokenizerStats:
    lines: int
    ours: TokenizerMetrics
    whisper: TokenizerMetrics
    """Of the base model's tokenizer."""


def train(
    text: StrPath | Iterable[StrPath],
    *,
    language: str,
    out: StrPath,
    size: int = DEFAULT_SIZE,
    base: StrPath = DEFAULT_BASE,
    pre_tokenizer: PreTokenizer = "marks",
    max_lines: int = DEFAULT_MAX_LINES,
    overwrite: bool = False,
) -> TokenizerStats:
    """Train a tokenizer of at most `size` text tokens on `text`, and write it to the new directory `out`.

    The tokenizer has the id layout of `base`. Returns the metrics of both on lines held out from training.
    """
    if not MIN_VOCABULARY_SIZE <= size <= TEXT_TOKEN_COUNT:
        raise BuzzError(f"size={size} does not fit Whisper's layout. Give {MIN_VOCABULARY_SIZE} to {TEXT_TOKEN_COUNT}.")
    with stage_directory(Path(out), _HELD_OUT_FILE, overwrite, to_paths(text)) as directory:
        base_tokenizer = WhisperTokenizer.load(resolve_model_directory(base, weights=False))
        base_tokenizer.require_stock_layout(str(base))
        lines = _read_clean_lines(resolve_text_sources(text, resolve_language(language)), language, max_lines)
        if len(lines) < 2:
            raise BuzzError("The text has 1 usable line, and training and measuring need at least 2. Give more text.")
        random.Random(0).shuffle(lines)
        held_out_count = max(1, min(DEFAULT_STATS_LINES, round(_HELD_OUT_FRACTION * len(lines))))
        tokenizer = replace_vocabulary(base_tokenizer, learn_merges(lines[held_out_count:], size, pre_tokenizer), size)
        tokenizer.save(directory)
        write_text(directory / _HELD_OUT_FILE, "\n".join(lines[:held_out_count]) + "\n")
    return _compare_tokenizers(tokenizer, base_tokenizer, lines[:held_out_count])


def stats(
    model: StrPath,
    text: StrPath | Iterable[StrPath] = (),
    *,
    language: str = "und",
    base: StrPath = DEFAULT_BASE,
    max_lines: int = DEFAULT_STATS_LINES,
) -> TokenizerStats:
    """Measure the tokenizers of `model` and `base` on `text`, or on the lines that `train` held out."""
    directory = resolve_model_directory(model, weights=False)
    sources = resolve_text_sources(text, find_language(language)) or [*directory.glob(_HELD_OUT_FILE)]
    if not sources:
        raise BuzzError(f"{model} has no held-out text. Name a text file that its tokenizer was not trained on.")
    base_tokenizer = WhisperTokenizer.load(resolve_model_directory(base, weights=False))
    tokenizer = WhisperTokenizer.load(directory)
    return _compare_tokenizers(tokenizer, base_tokenizer, _read_clean_lines(sources, language, max_lines))


def _read_clean_lines(sources: list[TextSource], language: str, max_lines: int) -> list[str]:
    # Many languages have two scripts, so the script is detected from the text.
    scripts = find_main_scripts(islice(interleave_lines(sources), _SCRIPT_SAMPLE_LINES))
    return clean_text(sources, find_language(language).code, scripts, TextStyle(), max_lines=max_lines)


def _compare_tokenizers(
    tokenizer: WhisperTokenizer, base_tokenizer: WhisperTokenizer, lines: list[str]
) -> TokenizerStats:
    return TokenizerStats(len(lines), measure_tokenizer(tokenizer, lines), measure_tokenizer(base_tokenizer, lines))
