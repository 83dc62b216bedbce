"""Load and save a model directory: its family's files, and `buzzasr.json` with the CTC head and the language model."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from buzzasr.corpus.fingerprints import FingerprintIndex
from buzzasr.decoding.types import RescoringWeights
from buzzasr.errors import BuzzError
from buzzasr.lm.ngram import NgramLM
from buzzasr.models.adapter import AdaptedEncoder, ConvAdapter, get_backbone
from buzzasr.models.base import AsrModel, CtcHead, ModelBundle, ModelFamily, get_model_family, list_model_families
from buzzasr.storage.model_info import (
    ADAPTER_FILE,
    CTC_HEAD_FILE,
    EXTRAS_DIRECTORY,
    FINGERPRINTS_FILE,
    INFO_FILE,
    MODEL_FORMAT,
    NGRAM_FILE,
    CtcInfo,
    ModelInfo,
    compress_to_ranges,
    compute_checksums,
    read_model_info,
    read_model_type,
    verify_checksums,
    write_model_info,
)

_MAX_CAUSE_CHARACTERS = 300


def load_bundle(directory: Path, keep_stored_dtype: bool = False) -> ModelBundle:
    """Load a model onto the CPU, in float32 and in evaluation mode, and verify its checksums.

    With `keep_stored_dtype`, the layers' matrices stay memory-mapped as stored, for a caller that converts them.
    """
    family = get_model_family(read_model_type(directory))
    if family is None:
        names = ", ".join(sorted((supported.display_name for supported in list_model_families()), key=str.lower))
        raise BuzzError(
            f"{directory} is not a model of a supported family ({names}). "
            "Give a directory with its config.json and weights."
        )
    info = read_model_info(directory)
    if info is None:
        return _read_bundle(family, directory, None, keep_stored_dtype)
    # Hashing releases the GIL, so it overlaps with loading.
    with ThreadPoolExecutor(1) as executor:
        verification = executor.submit(verify_checksums, directory, info)
        try:
            return _read_bundle(family, directory, info, keep_stored_dtype)
        finally:
            verification.result()


def save_bundle(
    bundle: ModelBundle,
    directory: Path,
    dtype: torch.dtype = torch.float32,
    training_audio: FingerprintIndex | None = None,
) -> None:
    """Write `bundle` into `directory`, with its weights in `dtype`. The caller makes the directory atomic."""
    model = bundle.model
    stock_model = AsrModel(get_backbone(model.encoder), None, model.decoder)
    model.family.save(replace(bundle, model=stock_model), directory, dtype)
    if training_audio and training_audio.fingerprints:
        (directory / EXTRAS_DIRECTORY).mkdir()
        training_audio.save(directory / FINGERPRINTS_FILE)
    ctc_info = _save_ctc_parts(bundle, directory) if model.ctc_head else None
    info = ModelInfo(
        format=MODEL_FORMAT,
        language_tokens=dict(bundle.language_tokens),
        short_context=bundle.short_context,
        live_ids=compress_to_ranges(model.decoder.active_token_ids.tolist() if model.decoder else []),
        training_runs=list(bundle.training_runs),
        ctc=ctc_info,
        checksums=compute_checksums(directory),
    )
    write_model_info(directory, info)
    # safetensors makes its files readable only by their owner.
    for path in directory.rglob("*.safetensors"):
        path.chmod((directory / INFO_FILE).stat().st_mode)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the file or the shards of a transformers model. Raises `BuzzError` if there are none."""
    single_path = directory / "model.safetensors"
    paths = [single_path] if single_path.exists() else sorted(directory.glob("model-*-of-*.safetensors"))
    if not paths:
        raise BuzzError(f"{directory} has no model.safetensors. Save the model with transformers' save_pretrained.")
    return paths


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise BuzzError(
            f"{path.name} cannot be written ({error}). Free disk space, then repeat the command."
        ) from error


@contextmanager
def translate_weight_errors(directory: Path) -> Iterator[None]:
    """Raise `BuzzError` for an error in reading the weights of `directory`, or in assigning them to modules."""
    try:
        yield
    except KeyError as error:
        raise BuzzError(f"The weights in {directory} lack {error}. Copy or download them again.") from error
    except (OSError, RuntimeError, TypeError, IndexError, SafetensorError) as error:
        raise BuzzError(
            f"The weights in {directory} cannot be loaded ({_format_cause(error)}). Copy or download them again."
        ) from error


def _read_bundle(family: ModelFamily, directory: Path, info: ModelInfo | None, keep_stored_dtype: bool) -> ModelBundle:
    bundle = family.load(directory, info, keep_stored_dtype)
    bundle.model.eval()
    if info is None:
        return bundle
    bundle = replace(
        bundle,
        language_tokens=info.language_tokens,
        short_context=info.short_context,
        training_runs=info.training_runs or [],
    )
    return _load_ctc_parts(bundle, directory, info.ctc) if info.ctc else bundle


def _load_ctc_parts(bundle: ModelBundle, directory: Path, info: CtcInfo) -> ModelBundle:
    encoder = bundle.model.encoder
    if info.adapter:
        encoder = AdaptedEncoder(encoder, ConvAdapter(encoder.width))
    ctc_head = CtcHead(info.characters, encoder.width)
    try:
        if isinstance(encoder, AdaptedEncoder):
            encoder.adapter.load_state_dict(load_file(directory / ADAPTER_FILE))
        ctc_head.linear.load_state_dict(load_file(directory / CTC_HEAD_FILE))
        lm = NgramLM.load(directory / NGRAM_FILE) if info.ngram else None
        weights = RescoringWeights(**info.weights)
    except (OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise BuzzError(
            f"The CTC head or n-gram model of {directory} cannot be loaded ({_format_cause(error)}). "
            f"Copy the model again, with its directory {EXTRAS_DIRECTORY}/."
        ) from error
    model = AsrModel(encoder, ctc_head, bundle.model.decoder)
    return replace(bundle, model=model, lm=lm, decoding_weights=weights)


def _save_ctc_parts(bundle: ModelBundle, directory: Path) -> CtcInfo:
    ctc_head = bundle.model.require_ctc_head()
    (directory / EXTRAS_DIRECTORY).mkdir(exist_ok=True)
    save_tensors(ctc_head.linear.state_dict(), directory / CTC_HEAD_FILE)
    encoder = bundle.model.encoder
    if isinstance(encoder, AdaptedEncoder):
        save_tensors(encoder.adapter.state_dict(), directory / ADAPTER_FILE)
    if bundle.lm:
        lm_tensors = {name: torch.tensor(values) for name, values in bundle.lm.get_arrays().items()}
        save_tensors(lm_tensors, directory / NGRAM_FILE)
    return CtcInfo(
        characters=ctc_head.characters,
        ngram=bool(bundle.lm),
        weights=bundle.decoding_weights.model_dump(),
        adapter=isinstance(encoder, AdaptedEncoder) or None,
    )


def _format_cause(error: Exception) -> str:
    return " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
