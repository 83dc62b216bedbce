"""Run a trained model in ONNX Runtime, from int8 graphs that are cached at its first use.

Importing torch and quantising the weights take most of the time of a short transcription.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from buzzasr.corpus.download import get_cache_directory
from buzzasr.decoding.types import DecodingOptions, RescoringWeights
from buzzasr.errors import BuzzError
from buzzasr.inference.onnx_backend import OnnxBackend, create_session
from buzzasr.inference.onnx_decoder import OnnxDecoderGraph
from buzzasr.storage.identity import compute_digest
from buzzasr.storage.model_info import ModelInfo, compute_checksums, read_model_info, verify_checksums
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.io import hash_file, read_json, remove_path, replace_atomically, write_json
from buzzasr.utils.logging import log

ENCODER_FILE = "encoder.onnx"
DECODER_FILE = "decoder.onnx"

_ENTRY_FILE = "entry.json"
_MAX_CACHE_BYTES = 4 * 2**30
# A smaller model is converted within seconds.
_MIN_ANNOUNCED_BYTES = 2**29
# The graphs depend on this source code.
_BUILDER_DIRECTORY = Path(__file__).parents[1] / "models" / "onnx_graphs"

type GraphWriter = Callable[[Path, Path], int]
"""Writes the graphs of a model directory into another directory, and returns the samples per frame."""


def load_cached_backend(
    directory: Path, options: DecodingOptions, thread_count: int, write_graphs: GraphWriter
) -> OnnxBackend | None:
    """Return None if `options` need the decoder to generate text, or if the graphs cannot be cached."""
    info = read_model_info(directory)
    if info is None or not _is_supported(directory, info, options):
        return None
    entry_directory = get_cache_directory() / "onnx" / _compute_cache_key(directory, info)
    # Hashing releases the GIL, so it overlaps with loading.
    with ThreadPoolExecutor(1) as executor:
        verification = executor.submit(verify_checksums, directory, info)
        try:
            if not _is_intact(entry_directory):
                _write_entry(entry_directory, directory, write_graphs)
            return _load_entry(entry_directory, directory, info, thread_count)
        except BuzzError, OSError:
            # The torch backend needs no cache, and reports any fault of the model itself.
            return None
        finally:
            verification.result()


def _is_supported(directory: Path, info: ModelInfo, options: DecodingOptions) -> bool:
    tensor_names = {path.relative_to(directory).as_posix() for path in directory.rglob("*.safetensors")}
    # The checksums identify the weights. A user may remove one, and formats 1 and 2 have none.
    if not info.ctc or not tensor_names <= info.checksums.keys():
        return False
    has_decoder = bool(info.live_ids)
    if not has_decoder or options.ctc_mode == "only":
        return True
    try:
        weights = RescoringWeights(**info.ctc.weights)
    except ValidationError:
        # The torch backend reports it.
        return False
    return options.ctc_mode == "joint" and not weights.needs_decoder_hypothesis


def _compute_cache_key(directory: Path, info: ModelInfo) -> str:
    paths = [*sorted(directory.glob("*config.json")), *sorted(_BUILDER_DIRECTORY.glob("*.py"))]
    has_adapter = info.ctc and info.ctc.adapter
    return compute_digest([info.checksums, info.short_context, info.live_ids, has_adapter, *map(hash_file, paths)])


def _is_intact(entry_directory: Path) -> bool:
    try:
        return read_json(entry_directory / _ENTRY_FILE).get("checksums") == compute_checksums(entry_directory)
    except BuzzError:
        return False


def _write_entry(entry_directory: Path, model_directory: Path, write_graphs: GraphWriter) -> None:
    if sum(path.stat().st_size for path in model_directory.glob("*.safetensors")) > _MIN_ANNOUNCED_BYTES:
        log.info("Converting %s for ONNX Runtime, so that later commands start sooner.", model_directory)
    remove_path(entry_directory)
    with replace_atomically(entry_directory) as staged_directory:
        # The graphs have the weights, so other users may not read them.
        staged_directory.mkdir(mode=0o700)
        samples_per_frame = write_graphs(model_directory, staged_directory)
        entry = {"samples_per_frame": samples_per_frame, "checksums": compute_checksums(staged_directory)}
        write_json(staged_directory / _ENTRY_FILE, entry)
    _evict_entries(entry_directory)


def _evict_entries(new_entry: Path) -> None:
    """Remove the least recently used entries, and the remains of killed processes, beyond `_MAX_CACHE_BYTES`."""
    total_bytes = 0
    for entry in sorted(new_entry.parent.iterdir(), key=os.path.getmtime, reverse=True):
        total_bytes += sum(path.stat().st_size for path in entry.rglob("*"))
        if total_bytes > _MAX_CACHE_BYTES and entry != new_entry:
            remove_path(entry)


def _load_entry(entry_directory: Path, model_directory: Path, info: ModelInfo, thread_count: int) -> OnnxBackend:
    # The cache may be read-only.
    with suppress(OSError):
        os.utime(entry_directory)
    decoder = None
    if info.live_ids:
        session = create_session(entry_directory / DECODER_FILE, thread_count)
        decoder = OnnxDecoderGraph(session, WhisperTokenizer.load(model_directory), info.list_active_token_ids())
    samples_per_frame = read_json(entry_directory / _ENTRY_FILE)["samples_per_frame"]
    return OnnxBackend(model_directory, info, entry_directory / ENCODER_FILE, samples_per_frame, thread_count, decoder)
