"""Learn byte-level BPE merges from a language's text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from buzzasr.tokenizer.whisper import Merge, text_to_token

PreTokenizer = Literal["marks", "whisper"]

# Whisper's rules, except that combining marks and zero-width joiners count as letters.
_LETTER = "\\p{L}\\p{M}\u200c\u200d"
_WORD_PATTERN = rf"'s|'t|'re|'ve|'m|'ll|'d| ?[{_LETTER}]+| ?\p{{N}}+| ?[^\s{_LETTER}\p{{N}}]+|\s+(?!\S)|\s+"
# In scripts without spaces, nothing else stops a whole phrase from becoming a token.
_MAX_TOKEN_BYTES = 48


@dataclass(frozen=True)
class LearnedMerges:
    merges: list[Merge]
    pre_tokenizer: dict[str, Any]
    """Serialised as in `tokenizer.json`."""


def learn_merges(lines: Sequence[str], size: int, pre_tokenizer: PreTokenizer = "marks") -> LearnedMerges:
    """Learn merges from `lines` for at most `size` tokens, including the 256 bytes."""
    splitter = _create_byte_splitter(pre_tokenizer)
    merges = _train_bpe(lines, splitter, pre_tokenizers.ByteLevel.alphabet(), size, _MAX_TOKEN_BYTES)
    return LearnedMerges(merges, _serialize_splitter(splitter))


def learn_character_merges(lines: Sequence[str], size: int, alphabet: str) -> LearnedMerges:
    """Return merges that make one token of each character of `alphabet`, then learned merges of whole characters."""
    tokens = map(text_to_token, alphabet)
    merges = [(token[:index], token[index]) for token in tokens for index in range(1, len(token))]
    character_merges = _train_bpe(lines, _create_word_splitter(), list(alphabet), size, _MAX_TOKEN_BYTES // 3)
    merges += [(text_to_token(left), text_to_token(right)) for left, right in character_merges]
    return LearnedMerges(merges, _serialize_splitter(_create_byte_splitter("marks")))


def _create_word_splitter() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(_WORD_PATTERN), behavior="isolated")


def _create_byte_splitter(kind: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "whisper")
    return byte_level if kind == "whisper" else pre_tokenizers.Sequence([_create_word_splitter(), byte_level])


def _serialize_splitter(splitter: pre_tokenizers.PreTokenizer) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    spec: dict[str, Any] = json.loads(tokenizer.to_str())["pre_tokenizer"]
    return spec


def _train_bpe(
    lines: Sequence[str], splitter: pre_tokenizers.PreTokenizer, alphabet: list[str], size: int, max_token_length: int
) -> list[Merge]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=max_token_length,
        show_progress=False,
    )
    tokenizer.train_from_iterator((" " + line for line in lines), trainer, len(lines))
    return [(left, right) for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]
