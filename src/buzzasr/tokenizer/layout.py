"""Build tokenizers in Whisper's stock id layout from learned merges, and select the token ids that a text needs."""

import string
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from typing import Any

from buzzasr.tokenizer.bpe import LearnedMerges
from buzzasr.tokenizer.whisper import (
    BYTE_TOKEN_COUNT,
    BYTE_TOKENS_IN_ID_ORDER,
    TEXT_TOKEN_COUNT,
    Merge,
    WhisperTokenizer,
    list_timestamp_tokens,
    token_to_bytes,
)

# faster-whisper suppresses the first token of " -", " '", "♪" and " ♪". Without these merges it would suppress the
# bare space, or the byte that starts a zero-width joiner. "âĻ" is the first two bytes of ♪ and similar symbols.
RESERVED_MERGES = [("Ġ", "-"), ("Ġ", "'"), ("â", "Ļ"), ("Ġ", "âĻ")]
MIN_VOCABULARY_SIZE = BYTE_TOKEN_COUNT + len(RESERVED_MERGES)

_ENCODING_BATCH_SIZE = 10_000


def replace_vocabulary(base: WhisperTokenizer, learned: LearnedMerges, size: int) -> WhisperTokenizer:
    """Return a tokenizer with the bytes and special tokens of `base`, and at most `size` text tokens from `learned`."""
    id_to_token = {token_id: token for token, token_id in base.text_ids.items() if token_id < BYTE_TOKEN_COUNT}
    merges = _assign_token_ids(id_to_token, range(BYTE_TOKEN_COUNT, size), [*RESERVED_MERGES, *learned.merges])
    return _build_tokenizer(base.spec | {"pre_tokenizer": learned.pre_tokenizer}, id_to_token, merges)


def extend_vocabulary(base: WhisperTokenizer, learned: LearnedMerges, lines: Sequence[str]) -> WhisperTokenizer:
    """Return `base` with the `learned` merges appended. New tokens take the ids of tokens that `lines` never use."""
    spec = base.spec | {"pre_tokenizer": learned.pre_tokenizer}
    id_to_token = {token_id: token for token, token_id in base.encodable_tokens.items()}
    used_ids = find_used_token_ids(_build_tokenizer(spec, id_to_token, base.merges), lines)
    used_ids |= find_used_token_ids(base, ["-", "'", "♪", "a♪"])
    learned_tokens = {left + right for left, right in learned.merges}
    required_tokens = {id_to_token[token_id] for token_id in used_ids} | learned_tokens
    for left, right in reversed(base.merges):
        if left + right in required_tokens:
            required_tokens.update((left, right))

    # Rarest first: a token has a higher id than its parts.
    candidate_ids = reversed(range(BYTE_TOKEN_COUNT, TEXT_TOKEN_COUNT))
    unused_ids = [token_id for token_id in candidate_ids if id_to_token.get(token_id) not in required_tokens]
    free_ids = unused_ids[: len(learned_tokens - base.encodable_tokens.keys())]
    for token_id in free_ids:
        id_to_token.pop(token_id, None)
    base_merges = _filter_merges(base.merges, set(id_to_token.values()))
    new_merges = _assign_token_ids(id_to_token, reversed(free_ids), learned.merges)
    return _build_tokenizer(spec, id_to_token, list(dict.fromkeys(base_merges + new_merges)))


def restore_whisper_token_ids(tokenizer: WhisperTokenizer) -> WhisperTokenizer:
    """Return the same tokens at the ids that runtimes assume. If there are too many, those learned last are dropped."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    reserved_tokens = [left + right for left, right in RESERVED_MERGES]
    learned_tokens = sorted(tokenizer.text_ids, key=tokenizer.text_ids.__getitem__)
    tokens = list(dict.fromkeys([*BYTE_TOKENS_IN_ID_ORDER, *reserved_tokens, *learned_tokens]))[:TEXT_TOKEN_COUNT]
    merges = _filter_merges(dict.fromkeys([*tokenizer.merges, *RESERVED_MERGES]), set(tokens))

    languages = [code for code in LANGUAGES if code != "yue" or code in tokenizer.language_ids]
    no_speech = "nospeech" if "<|nospeech|>" in tokenizer.token_to_id else "nocaptions"
    tasks = ["translate", "transcribe", "startoflm", "startofprev", no_speech, "notimestamps"]
    special_tokens = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *languages, *tasks)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added_tokens = [
        {"id": token_id, "content": token, "special": token in special_tokens, **flags}
        for token_id, token in enumerate([*special_tokens, *list_timestamp_tokens()], TEXT_TOKEN_COUNT + 1)
    ]
    spec = tokenizer.spec | {"added_tokens": added_tokens, "post_processor": None}
    return _build_tokenizer(spec, dict(enumerate(tokens)), merges)


def find_used_token_ids(tokenizer: WhisperTokenizer, lines: Sequence[str]) -> set[int]:
    """Return the ids that occur in the encoding of `lines`."""
    batches = batched(lines, _ENCODING_BATCH_SIZE, strict=False)
    return set(chain.from_iterable(chain.from_iterable(map(tokenizer.encode, batches))))


def select_active_token_ids(tokenizer: WhisperTokenizer, texts: Iterable[str]) -> list[int]:
    """Return the ids of the bytes, the special tokens, and all tokens that use only the alphabet of `texts`."""
    characters = "".join(set().union(*texts))
    alphabet = set(characters + characters.lower() + characters.upper() + string.digits + string.punctuation + " ")
    alphabet_bytes = set("".join(alphabet).encode())

    def is_in_alphabet(token: bytes) -> bool:
        return alphabet_bytes.issuperset(token) and alphabet.issuperset(token.decode(errors="ignore"))

    excluded_ids = {
        token_id
        for token, token_id in tokenizer.encodable_tokens.items()
        if len(token) > 1 and not is_in_alphabet(token_to_bytes(token))
    }
    return [token_id for token_id in tokenizer.get_ids_without_fillers() if token_id not in excluded_ids]


def _filter_merges(merges: Iterable[Merge], tokens: set[str]) -> list[Merge]:
    """Return the merges whose two parts and result are all in `tokens`."""
    return [(left, right) for left, right in merges if tokens >= {left, right, left + right}]


def _assign_token_ids(id_to_token: dict[int, str], free_ids: Iterable[int], merges: Iterable[Merge]) -> list[Merge]:
    """Add the tokens of `merges` to `id_to_token` until `free_ids` is exhausted, and return the merges that fit."""
    remaining_ids = iter(free_ids)
    known_tokens = set(id_to_token.values())
    accepted_merges = []
    for left, right in dict.fromkeys(merges):
        if left + right not in known_tokens:
            if (token_id := next(remaining_ids, None)) is None:
                break
            id_to_token[token_id] = left + right
            known_tokens.add(left + right)
        accepted_merges.append((left, right))
    return accepted_merges


def _build_tokenizer(spec: dict[str, Any], id_to_token: dict[int, str], merges: list[Merge]) -> WhisperTokenizer:
    # No text encodes to an "[unusedN]" filler: no merge produces it, and every pre-tokenizer splits it.
    vocab = {id_to_token.get(token_id, f"[unused{token_id}]"): token_id for token_id in range(TEXT_TOKEN_COUNT)}
    vocab |= {"": TEXT_TOKEN_COUNT, "<|endoftext|>": TEXT_TOKEN_COUNT + 1}
    model = spec["model"] | {"vocab": vocab, "merges": [list(merge) for merge in merges]}
    return WhisperTokenizer(spec | {"model": model})
