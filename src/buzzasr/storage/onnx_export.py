"""The directory of an ONNX export: its graph, its compressed n-gram model, and an ordinary `buzzasr.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt, ValidationError

from buzzasr.errors import BuzzError
from buzzasr.utils.io import check_format_version, read_json, write_json

ONNX_FORMAT = 1
ONNX_MODEL_TYPE = "buzzasr-onnx"
GRAPH_FILE = "model.onnx"
COMPRESSED_NGRAM_FILE = "ngram.npz"


class OnnxConfig(BaseModel, frozen=True):
    """The schema of the export's `config.json`. Field names are part of the stored format."""

    model_type: str = ONNX_MODEL_TYPE
    format: int = ONNX_FORMAT
    source_model_type: str
    quantisation: str
    samples_per_frame: PositiveInt


def read_onnx_config(directory: Path) -> OnnxConfig:
    path = directory / "config.json"
    content = read_json(path)
    check_format_version(path, content.get("format"), ONNX_FORMAT)
    try:
        return OnnxConfig.model_validate(content)
    except ValidationError as error:
        field_name = error.errors()[0]["loc"][0]
        raise BuzzError(f'{path} has no valid field "{field_name}". Copy or download the model again.') from error


def read_ngram_arrays(directory: Path) -> dict[str, NDArray[Any]]:
    """Return the fields of `NgramLM`."""
    with np.load(directory / COMPRESSED_NGRAM_FILE, allow_pickle=False) as archive:
        arrays = dict(archive)
    arrays["keys"] = arrays.pop("key_steps").cumsum()
    return arrays


def write_ngram_arrays(directory: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The keys ascend, so their differences compress far better than they do."""
    other_arrays = {name: values for name, values in arrays.items() if name != "keys"}
    key_steps = np.diff(arrays["keys"], prepend=0)
    np.savez_compressed(directory / COMPRESSED_NGRAM_FILE, allow_pickle=False, key_steps=key_steps, **other_arrays)


def write_onnx_config(directory: Path, config: OnnxConfig) -> None:
    write_json(directory / "config.json", config.model_dump())
