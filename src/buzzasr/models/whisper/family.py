"""Load and save Whisper as a stock transformers model directory, and describe how it trains."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from buzzasr.errors import BuzzError
from buzzasr.models.base import AsrModel, ModelBundle, ModelFamily, ParameterGroup
from buzzasr.models.device import Hardware
from buzzasr.models.serialization import list_weight_files, save_tensors, translate_weight_errors
from buzzasr.models.whisper.features import WINDOW_FRAMES, create_preprocessor_config
from buzzasr.models.whisper.model import (
    EMBEDDING_NAME,
    MODEL_TYPE,
    WhisperConfig,
    build_whisper_model,
    get_transformers_weights,
    get_whisper_config,
)
from buzzasr.storage.model_info import ModelInfo
from buzzasr.tokenizer.whisper import MAX_TOKENS, WhisperTokenizer, read_language_tokens
from buzzasr.utils.io import read_json, write_json

# Fields of a base's config that name its path, or that transformers has renamed or moved.
_OBSOLETE_CONFIG_FIELDS = ("_name_or_path", "torch_dtype", "max_length")
# Stock configs repeat these fields of the generation config, and converters would read the stale copy.
_CLEARED_CONFIG_FIELDS = ("forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens")

# The activations that a layer saves for each position, in multiples of d_model. An encoder layer saves 20.1. CUDA has
# less margin, because training recovers from its out-of-memory errors.
_CUDA_SAVED_ACTIVATIONS = 21
_HOST_SAVED_ACTIVATIONS = 24
_CHECKPOINTED_ACTIVATIONS = 2
_TOKENS_PER_WINDOW = 200
_HEAD_DIM = 64


class WhisperFamily(ModelFamily):
    model_type = MODEL_TYPE
    display_name = "Whisper"
    lora_target_modules = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")

    def load(self, directory: Path, info: ModelInfo | None, keep_stored_dtype: bool) -> ModelBundle:
        config = read_json(directory / "config.json")
        generation_path = directory / "generation_config.json"
        if info and not generation_path.is_file():
            raise BuzzError(f"{generation_path} is missing. Copy or download the whole model.")
        active_token_ids = info.list_active_token_ids() if info else None
        with translate_weight_errors(directory):
            weights = _read_weights(directory, keep_stored_dtype)
            model = build_whisper_model(WhisperConfig.from_dict(config), weights, active_token_ids)
        tokenizer = WhisperTokenizer.load(directory)
        # Older directories keep the generation settings in config.json.
        generation_config = read_json(generation_path) if generation_path.is_file() else config
        if not tokenizer.has_stock_layout:
            # These lists usually still hold the stock ids, which now mean other tokens.
            generation_config = generation_config | {"suppress_tokens": [], "begin_suppress_tokens": []}
        return ModelBundle(model, tokenizer, generation_config, read_language_tokens(directory))

    def save(self, bundle: ModelBundle, directory: Path, dtype: torch.dtype) -> None:
        tokenizer = bundle.require_tokenizer()
        tokenizer.save(directory)
        special_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_id)
        special_ids["decoder_start_token_id"] = tokenizer.start_id
        config = get_whisper_config(bundle.model)
        config_fields = {name: value for name, value in config.to_dict().items() if name not in _OBSOLETE_CONFIG_FIELDS}
        config_fields |= special_ids | dict.fromkeys(_CLEARED_CONFIG_FIELDS)
        config_fields["architectures"] = ["WhisperForConditionalGeneration"]
        config_fields["dtype"] = str(dtype).removeprefix("torch.")
        write_json(directory / "config.json", config_fields)
        write_json(directory / "generation_config.json", _create_generation_config(bundle) | special_ids)
        write_json(directory / "preprocessor_config.json", create_preprocessor_config(config.num_mel_bins))
        weights = {name: tensor.to(dtype) for name, tensor in get_transformers_weights(bundle.model).items()}
        save_tensors(weights, directory / "model.safetensors")

    def get_parameter_group(self, parameter_name: str) -> ParameterGroup:
        return "embedding" if parameter_name == EMBEDDING_NAME else super().get_parameter_group(parameter_name)

    def is_trained_with_lora(self, parameter_name: str) -> bool:
        return parameter_name.startswith((EMBEDDING_NAME, "encoder.conv", "head.")) or "layer_norm" in parameter_name

    def estimate_activation_bytes(self, model: AsrModel, hardware: Hardware, gradient_checkpointing: bool) -> int:
        config = get_whisper_config(model)
        layer_activations = _CUDA_SAVED_ACTIVATIONS if hardware.is_cuda else _HOST_SAVED_ACTIVATIONS
        if hardware.is_mixed_precision and not hardware.is_cuda:
            # Unfused attention also saves its attention weights.
            layer_activations += WINDOW_FRAMES // _HEAD_DIM
        # Every decoder layer's cross-attention keys and values, and the layer whose backward pass is running.
        fixed_count = (2 * config.decoder_layers + layer_activations) * WINDOW_FRAMES
        position_count = config.encoder_layers * WINDOW_FRAMES + config.decoder_layers * _TOKENS_PER_WINDOW
        saved_count = position_count * (_CHECKPOINTED_ACTIVATIONS if gradient_checkpointing else layer_activations)
        return (fixed_count + saved_count) * config.d_model * hardware.compute_dtype.itemsize


def _read_weights(directory: Path, keep_stored_dtype: bool) -> dict[str, Tensor]:
    paths = list_weight_files(directory)
    weights = {name.removeprefix("model."): tensor for path in paths for name, tensor in load_file(path).items()}
    for name, tensor in weights.items():
        is_layer_matrix = ".layers." in name and tensor.dim() == 2
        if not (keep_stored_dtype and is_layer_matrix):
            weights[name] = tensor.to(torch.float32, copy=True)
    embedding = weights[EMBEDDING_NAME]
    if not torch.equal(weights.get("proj_out.weight", embedding), embedding):
        raise BuzzError(
            f"{directory} has an output matrix that differs from its embedding. Use a Whisper that ties the two."
        )
    return weights


def _create_generation_config(bundle: ModelBundle) -> dict[str, object]:
    tokenizer = bundle.require_tokenizer()
    language_token = bundle.get_only_language_token()
    settings = {
        # A model of several languages needs language detection.
        "language": language_token and f"<|{language_token}|>",
        "task": "transcribe",
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": token_id for code, token_id in tokenizer.language_ids.items()},
        "task_to_id": {"transcribe": tokenizer.transcribe_id, "translate": tokenizer.translate_id},
        "prev_sot_token_id": tokenizer.previous_text_id,
        "no_timestamps_token_id": tokenizer.no_timestamps_id,
        "suppress_tokens": bundle.suppressed_token_ids,
        "begin_suppress_tokens": bundle.generation_config.get("begin_suppress_tokens"),
        "max_length": MAX_TOKENS,
        "max_initial_timestamp_index": 50,
        "return_timestamps": False,
        "alignment_heads": bundle.generation_config.get("alignment_heads"),
    }
    return {name: value for name, value in settings.items() if value is not None}
