"""Metrics of how well a tokenizer fits a text (appendix I of the paper)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from buzzasr.text.normalization import split_words
from buzzasr.tokenizer.whisper import WhisperTokenizer, token_to_bytes


@dataclass(frozen=True)
class TokenizerMetrics:
    size: int
    """The number of text tokens, without fillers."""
    characters_per_token: float
    tokens_per_word: float
    vocabulary_use: float
    """Percent of the text tokens that occur."""
    utf8_coverage: float
    """Percent of the tokens in the text that are whole characters, so decode alone without corruption."""
    boundary_crossing: float
    """Percent of the tokens in the text that have a space inside."""


def measure_tokenizer(tokenizer: WhisperTokenizer, lines: Sequence[str]) -> TokenizerMetrics:
    """Return the metrics of encoding `lines` with `tokenizer`."""
    id_counts = Counter(chain.from_iterable(tokenizer.encode(lines)))
    counts = {
        token_to_bytes(token): id_counts[token_id]
        for token, token_id in tokenizer.encodable_tokens.items()
        if token_id in id_counts
    }
    token_count = id_counts.total()
    valid_utf8_count = sum(count for token, count in counts.items() if token.decode(errors="ignore").encode() == token)
    crossing_count = sum(count for token, count in counts.items() if b" " in token.strip())
    return TokenizerMetrics(
        size=len(tokenizer.encodable_tokens),
        characters_per_token=sum(map(len, lines)) / token_count,
        tokens_per_word=token_count / sum(len(split_words(line)) for line in lines),
        vocabulary_use=100 * len(counts) / len(tokenizer.encodable_tokens),
        utf8_coverage=100 * valid_utf8_count / token_count,
        boundary_crossing=100 * crossing_count / token_count,
    )
