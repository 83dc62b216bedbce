"""Whisper's byte-level BPE tokenizer: encoding, decoding, special token ids, and the files that runtimes read."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from buzzasr.errors import BuzzError
from buzzasr.storage.model_info import read_model_info, read_model_type
from buzzasr.text.languages import find_language
from buzzasr.utils.io import read_json, write_json, write_text

Merge = tuple[str, str]

MAX_TOKENS = 448
"""The decoder's context length."""
BYTE_TOKEN_COUNT = 256
# Ids from here on (the empty string, special tokens, timestamps) never change their meaning.
TEXT_TOKEN_COUNT = 50_256
TIMESTAMP_COUNT = 1501
SECONDS_PER_TIMESTAMP = 0.02

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
# Byte-level BPE represents each byte as one printable character.
_CODE_POINT_TO_BYTE = {byte: byte for byte in _PRINTABLE_BYTES}
_CODE_POINT_TO_BYTE |= {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_BYTE_TO_CODE_POINT = {byte: code_point for code_point, byte in _CODE_POINT_TO_BYTE.items()}
BYTE_TOKENS_IN_ID_ORDER = [chr(code_point) for code_point in _CODE_POINT_TO_BYTE]

_SPECIAL_TOKEN = re.compile(r"<\|.+\|>")
_LANGUAGE_TOKEN = re.compile(r"<\|[a-z]{2,3}\|>")


def text_to_token(text: str) -> str:
    return text.encode().decode("latin-1").translate(_BYTE_TO_CODE_POINT)


def token_to_bytes(token: str) -> bytes:
    return token.translate(_CODE_POINT_TO_BYTE).encode("latin-1")


def list_timestamp_tokens() -> list[str]:
    return [f"<|{step * SECONDS_PER_TIMESTAMP:.2f}|>" for step in range(TIMESTAMP_COUNT)]


class WhisperTokenizer:
    """A vocabulary with fewer than `TEXT_TOKEN_COUNT` text tokens is padded with fillers, which no text encodes to."""

    def __init__(self, spec: dict[str, Any]) -> None:
        """`spec` is the content of a `tokenizer.json`."""
        self.spec = spec
        self._added_ids: dict[str, int] = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.text_ids: dict[str, int] = {
            token: token_id
            for token, token_id in spec["model"]["vocab"].items()
            if token and token not in self._added_ids
        }
        # Some trainers add a language's letters or words after the special tokens.
        for token in spec["added_tokens"]:
            if token["content"] and not token["special"] and not _SPECIAL_TOKEN.fullmatch(token["content"]):
                self.text_ids[text_to_token(token["content"])] = token["id"]
        self.space_id = self.text_ids["Ġ"]
        self.end_id = self._added_ids["<|endoftext|>"]
        self.start_id = self._added_ids["<|startoftranscript|>"]
        self.translate_id = self._added_ids["<|translate|>"]
        self.transcribe_id = self._added_ids["<|transcribe|>"]
        self.previous_text_id = self._added_ids["<|startofprev|>"]
        self.no_speech_id = self._added_ids.get("<|nospeech|>") or self._added_ids["<|nocaptions|>"]
        self.no_timestamps_id = self._added_ids["<|notimestamps|>"]
        self.first_timestamp_id = self.no_timestamps_id + 1
        self.size = self.first_timestamp_id + TIMESTAMP_COUNT
        self.language_ids = {
            name[2:-2]: token_id for name, token_id in self._added_ids.items() if _LANGUAGE_TOKEN.fullmatch(name)
        }

    @classmethod
    def load(cls, directory: Path) -> WhisperTokenizer:
        if (directory / "tokenizer.json").is_file():
            spec = read_json(directory / "tokenizer.json")
        elif (directory / "vocab.json").is_file():
            import transformers

            spec = json.loads(transformers.WhisperTokenizer.from_pretrained(directory).backend_tokenizer.to_str())
        else:
            raise BuzzError(
                f"{directory} has no tokenizer.json or vocab.json. Give a Whisper directory with its tokenizer."
            )
        try:
            return cls(spec)
        except KeyError as error:
            raise BuzzError(f"The tokenizer in {directory} lacks {error}, so it is not Whisper's.") from error

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        # Without added tokens, a transcript that reads "<|endoftext|>" stays text.
        return Tokenizer.from_str(json.dumps(self.spec | {"added_tokens": [], "post_processor": None}))

    @cached_property
    def merges(self) -> list[Merge]:
        # Older files write a merge as one string.
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in self.spec["model"]["merges"])
        return [(left, right) for left, right in pairs]

    @cached_property
    def encodable_tokens(self) -> dict[str, int]:
        """The ids of the text tokens that `encode` can produce: all but the fillers."""
        merged = {left + right for left, right in self.merges}
        return {token: token_id for token, token_id in self.text_ids.items() if len(token) == 1 or token in merged}

    def get_ids_without_fillers(self) -> list[int]:
        return [*sorted(self.encodable_tokens.values()), *range(self.end_id, self.size)]

    @property
    def has_stock_layout(self) -> bool:
        """Whether the text and special tokens have the id ranges of the multilingual Whisper models."""
        has_stock_special_ids = self.end_id == TEXT_TOKEN_COUNT + 1 and self.start_id == TEXT_TOKEN_COUNT + 2
        return has_stock_special_ids and max(self.id_to_text_token) < TEXT_TOKEN_COUNT

    def require_stock_layout(self, model_name: str) -> None:
        if not self.has_stock_layout:
            raise BuzzError(
                f"{model_name} is English-only, or its special ids have moved. Use a multilingual Whisper, such as "
                "openai/whisper-small, or restore the ids with `buzzasr export --to transformers`."
            )

    @cached_property
    def token_to_id(self) -> dict[str, int]:
        """The ids of text and special tokens, including the timestamps, which older files do not list."""
        has_timestamps = self.first_timestamp_id not in self.id_to_text_token
        timestamps = enumerate(list_timestamp_tokens() if has_timestamps else [], self.first_timestamp_id)
        return {token: token_id for token_id, token in timestamps} | self._added_ids | self.text_ids

    @cached_property
    def id_to_text_token(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.text_ids.items()}

    @cached_property
    def output_token_ids(self) -> NDArray[np.int64]:
        """The ids of the end token and the text tokens."""
        return np.array([self.end_id, *self.id_to_text_token])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, with the leading space that Whisper puts before a transcript."""
        inputs = [" " + text if text else "" for text in texts]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(inputs, add_special_tokens=False)]

    def strip_leading_space(self, token_ids: list[int]) -> list[int]:
        """Remove a bare space from the start, where runtimes suppress it."""
        return token_ids[1:] if token_ids[:1] == [self.space_id] else token_ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`, ignoring special tokens."""
        tokens = "".join(self.id_to_text_token.get(token_id, "") for token_id in token_ids)
        return token_to_bytes(tokens).decode(errors="replace").strip()

    def encode_token(self, token: str) -> list[int]:
        """Return the ids that make up another vocabulary's token, which need not consist of whole characters."""
        return [piece.id for piece in self._tokenizer.model.tokenize(token)]

    def get_timestamp_id(self, seconds: float) -> int:
        return self.first_timestamp_id + min(TIMESTAMP_COUNT - 1, round(seconds / SECONDS_PER_TIMESTAMP))

    def save(self, directory: Path) -> None:
        """Write the files of every runtime. transformers' `save_pretrained` would restore Whisper's pre-tokenizer."""
        end_token = "<|endoftext|>"
        added_tokens = sorted(self._added_ids, key=self._added_ids.__getitem__)
        special_tokens = [token for token in added_tokens if self._added_ids[token] < self.first_timestamp_id]
        roles = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), end_token)
        special_tokens_map = roles | {"additional_special_tokens": special_tokens}
        settings = {
            "tokenizer_class": "WhisperTokenizer",
            "processor_class": "WhisperProcessor",
            "add_prefix_space": False,
            "clean_up_tokenization_spaces": False,
            "model_max_length": 1024,
        }
        added_ids = {token: token_id for token, token_id in self._added_ids.items() if token != end_token}
        merge_lines = "".join(f"{left} {right}\n" for left, right in self.merges)
        write_text(directory / "tokenizer.json", json.dumps(self.spec, ensure_ascii=False))
        write_text(directory / "vocab.json", json.dumps(self.spec["model"]["vocab"], ensure_ascii=False))
        write_text(directory / "merges.txt", f"#version: 0.2\n{merge_lines}")
        write_json(directory / "added_tokens.json", added_ids)
        write_json(directory / "special_tokens_map.json", special_tokens_map)
        write_json(directory / "tokenizer_config.json", settings | special_tokens_map)


def read_language_tokens(directory: Path) -> dict[str, str]:
    """Return a model's token for each language that it was trained on, without loading it. A stock Whisper has none."""
    model_type = read_model_type(directory)
    if model_type and (info := read_model_info(directory)):
        return info.language_tokens
    if model_type != "whisper":
        raise BuzzError(
            f"{directory} is not a Whisper model, nor one that buzzasr trained. "
            "Give a directory with its config.json and weights, or give a CTC encoder to `buzzasr train` as --base."
        )
    # Other trainers name the language in the generation config, or force its id at position 1.
    path = directory / "generation_config.json"
    generation_config = read_json(path) if path.is_file() else {}
    language = (generation_config.get("language") or "").strip("<|>")
    forced_id = dict(generation_config.get("forced_decoder_ids") or []).get(1)
    if not language and not forced_id:
        return {}
    language_ids = WhisperTokenizer.load(directory).language_ids
    if language:
        candidates = [language, *find_language(language).token_candidates]
    else:
        candidates = [code for code, token_id in language_ids.items() if token_id == forced_id]
    return next(({find_language(code).code: code} for code in candidates if code in language_ids), {})
