"""`buzzasr.json`: what buzzasr adds to a transformers model directory, and the checksums of its tensor files."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, GetPydanticSchema, ValidationError

from buzzasr.errors import BuzzError
from buzzasr.storage.migrations import migrate_model_info
from buzzasr.storage.onnx_export import COMPRESSED_NGRAM_FILE, ONNX_MODEL_TYPE
from buzzasr.storage.schemas import TrainingRunRecord
from buzzasr.utils.io import check_format_version, hash_file, read_json, write_json

MODEL_FORMAT = 3
INFO_FILE = "buzzasr.json"
CARD_FILE = "README.md"

# A subdirectory, because some runtimes load every tensor file beside the config as a part of the model.
EXTRAS_DIRECTORY = Path("buzzasr")
CTC_HEAD_FILE = EXTRAS_DIRECTORY / "ctc-head.safetensors"
ADAPTER_FILE = EXTRAS_DIRECTORY / "adapter.safetensors"
NGRAM_FILE = EXTRAS_DIRECTORY / "ngram.safetensors"
FINGERPRINTS_FILE = EXTRAS_DIRECTORY / "training-audio.safetensors"

_CARD_TAGS = re.compile(r"\ntags:\n- [\w-]+\n- buzzasr\n")
# Validation as a TypedDict would drop unknown keys, and saving would drop null values.
_AS_PLAIN_DICT = GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))


class CtcInfo(BaseModel, frozen=True):
    characters: str
    """The CTC head's symbols after the blank."""
    ngram: bool
    """Whether the model has an n-gram language model."""
    weights: dict[str, Any]
    """The fields of `RescoringWeights`, which validates them."""
    adapter: bool | None = None
    """True if a `ConvAdapter` lies between the encoder and the head."""


class ModelInfo(BaseModel, frozen=True):
    """The schema of `buzzasr.json`. Field names are part of the stored format."""

    format: int
    language_tokens: dict[str, str]
    short_context: bool
    live_ids: list[tuple[int, int]]
    """The decoder's active token ids, as half-open ranges."""
    training_runs: list[Annotated[TrainingRunRecord, _AS_PLAIN_DICT]] | None = None
    """None in formats 1 and 2."""
    ctc: CtcInfo | None = None
    checksums: dict[str, str] = {}
    """The SHA-256 of files by relative path. Empty in formats 1 and 2."""

    def list_active_token_ids(self) -> list[int]:
        return [token_id for start, stop in self.live_ids for token_id in range(start, stop)]


def read_model_info(directory: Path) -> ModelInfo | None:
    """Return the content of `buzzasr.json`, or None for a model that buzzasr did not write."""
    path = directory / INFO_FILE
    if not path.is_file():
        if _has_buzzasr_files(directory):
            raise BuzzError(
                f"{path} is missing, and this model gives wrong text without it. Copy or download the whole model."
            )
        return None
    content = read_json(path)
    check_format_version(path, content.get("format"), MODEL_FORMAT)
    try:
        return ModelInfo.model_validate(migrate_model_info(content))
    except ValidationError as error:
        details = error.errors()[0]
        problem = "no field" if details["type"] == "missing" else "an invalid field"
        field_name = ".".join(map(str, details["loc"]))
        raise BuzzError(f'{path} has {problem} "{field_name}". Copy or download the model again.') from error


def write_model_info(directory: Path, info: ModelInfo) -> None:
    write_json(directory / INFO_FILE, info.model_dump(exclude_none=True))


def read_model_type(directory: Path) -> str | None:
    """Return `model_type` from the directory's `config.json`, or None if there is none."""
    path = directory / "config.json"
    return read_json(path).get("model_type") if path.is_file() else None


def is_onnx_export(directory: Path) -> bool:
    return read_model_type(directory) == ONNX_MODEL_TYPE


def compress_to_ranges(token_ids: Iterable[int]) -> list[tuple[int, int]]:
    """Return the half-open ranges of consecutive `token_ids`."""
    ranges: list[tuple[int, int]] = []
    for token_id in token_ids:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == token_id else token_id
        ranges.append((start, token_id + 1))
    return ranges


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file of weights and of any tokenizer, by its path relative to `directory`."""
    patterns = ("**/*.safetensors", "tokenizer.json", "*.onnx*", COMPRESSED_NGRAM_FILE)
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}


def verify_checksums(directory: Path, info: ModelInfo) -> None:
    """Raise `BuzzError` naming the first file that is missing or altered."""
    for name in info.checksums:
        if not (directory / name).is_file():
            raise BuzzError(f"{directory / name} is missing. Copy or download the whole model.")
    for name, expected in info.checksums.items():
        if hash_file(directory / name) != expected:
            raise BuzzError(
                f"{directory / name} is damaged: its SHA-256 is not the one in {INFO_FILE}. Copy or download it again. "
                'If you changed it on purpose, remove its entry from "checksums".'
            )


def get_model_id(directory: Path) -> str | None:
    """Return an identifier of the model's weights that survives copying, or None if it has no checksums."""
    info = read_model_info(directory)
    if info is None or not info.checksums:
        return None
    return hashlib.sha256("".join(info.checksums.values()).encode()).hexdigest()[:16]


def has_ctc_head(directory: Path) -> bool:
    return (directory / CTC_HEAD_FILE).is_file() or is_onnx_export(directory)


def has_stock_ctc_head(directory: Path) -> bool:
    """Return whether the transformers model has a CTC head that reads the encoder's states directly."""
    path = directory / "config.json"
    config = read_json(path) if path.is_file() else {}
    is_ctc_model = any(str(name).endswith("ForCTC") for name in config.get("architectures") or [])
    return is_ctc_model and not config.get("add_adapter")


def is_buzzasr_card(card: str) -> bool:
    return bool(_CARD_TAGS.search(card))


def _has_buzzasr_files(directory: Path) -> bool:
    card_path = directory / CARD_FILE
    has_card = card_path.is_file() and is_buzzasr_card(card_path.read_text("utf-8", "replace"))
    return has_card or (directory / EXTRAS_DIRECTORY).is_dir() or is_onnx_export(directory)
