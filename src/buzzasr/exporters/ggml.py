"""Write whisper.cpp's model file: hyperparameters, mel filters, tokens and tensors, in that order."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType, quantize
from numpy.typing import NDArray

from buzzasr.models.base import ModelBundle
from buzzasr.models.whisper.features import LogMel
from buzzasr.models.whisper.model import EMBEDDING_NAME, get_transformers_weights, get_whisper_config
from buzzasr.tokenizer.whisper import token_to_bytes

_MAGIC = 0x67676D6C
_VERSION_FACTOR = 1000
# From transformers' names to openai-whisper's, applied in this order.
_RENAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"_layer_norm\.(?<!final_layer_norm\.)": "_ln.",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}
# The weight of the mean row in the English token's row, so that language detection still prefers the model's language.
_MEAN_ROW_WEIGHT = 0.02


def write_ggml(bundle: ModelBundle, path: Path, quantisation: str) -> None:
    """Write `bundle`, which has the stock id layout, to `path`, with its matrices in `quantisation`."""
    config = get_whisper_config(bundle.model)
    tokenizer = bundle.require_tokenizer()
    type_name = quantisation.upper().replace("FLOAT", "F")
    weights = {name: tensor.numpy() for name, tensor in get_transformers_weights(bundle.model).items()}
    _alias_english_token(bundle, weights[f"model.{EMBEDDING_NAME}"])
    filters = LogMel(config.num_mel_bins).filters.numpy()
    with path.open("wb") as file:
        _write_integers(file, _MAGIC, config.vocab_size)
        _write_integers(
            file, config.max_source_positions, config.d_model, config.encoder_attention_heads, config.encoder_layers
        )
        _write_integers(
            file, config.max_target_positions, config.d_model, config.decoder_attention_heads, config.decoder_layers
        )
        file_type = _VERSION_FACTOR * GGML_QUANT_VERSION + LlamaFileType[f"MOSTLY_{type_name}"]
        _write_integers(file, config.num_mel_bins, file_type, *filters.shape)
        file.write(filters.astype("<f4").tobytes())
        # whisper.cpp generates the special tokens itself.
        _write_integers(file, tokenizer.end_id)
        for token_id in range(tokenizer.end_id):
            token_bytes = token_to_bytes(tokenizer.id_to_text_token.get(token_id, ""))
            _write_integers(file, len(token_bytes))
            file.write(token_bytes)
        for name, values in weights.items():
            _write_tensor(file, name, values, GGMLQuantizationType[type_name])


def _alias_english_token(bundle: ModelBundle, embedding: NDArray[np.float32]) -> None:
    """Make the English token select the model's language: whisper.cpp defaults to it, and stores no language."""
    language_ids = bundle.require_tokenizer().language_ids
    language_token = bundle.get_only_language_token()
    if language_token and language_token != "en":
        row = embedding[language_ids[language_token]]
        embedding[language_ids["en"]] = row + _MEAN_ROW_WEIGHT * (embedding.mean(axis=0) - row)


def _write_tensor(file: BinaryIO, name: str, values: NDArray[np.float32], matrix_type: GGMLQuantizationType) -> None:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if values.ndim == 1 or "positional" in name:
        tensor_type = GGMLQuantizationType.F32
    else:
        tensor_type = GGMLQuantizationType.F16 if "conv" in name else matrix_type
    shape = (len(values), 1) if "conv" in name and values.ndim == 1 else values.shape
    _write_integers(file, len(shape), len(name), tensor_type, *reversed(shape))
    file.write(name.encode() + quantize(values, tensor_type).tobytes())


def _write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))
