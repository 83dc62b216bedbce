"""A Whisper of any shape with random weights, made without a download."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from buzzasr.models.base import AsrModel, ModelBundle
from buzzasr.models.serialization import save_bundle
from buzzasr.models.whisper.model import WhisperConfig, WhisperDecoder, WhisperEncoder
from buzzasr.tokenizer.layout import restore_whisper_token_ids
from buzzasr.tokenizer.whisper import BYTE_TOKENS_IN_ID_ORDER, WhisperTokenizer

# Width, heads, encoder layers and decoder layers.
SHAPES = {"miniature": (32, 2, 1, 1), "tiny": (384, 6, 4, 4), "large-v3": (1280, 20, 32, 32)}


def write_random_whisper(directory: Path, shape: str) -> Path:
    """Write a model of one of `SHAPES` to `directory`, which is returned."""
    width, head_count, encoder_layers, decoder_layers = SHAPES[shape]
    byte_tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(BYTE_TOKENS_IN_ID_ORDER)}, []))
    byte_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_tokenizer.decoder = decoders.ByteLevel()
    special_names = "endoftext startoftranscript yue translate transcribe startofprev nospeech notimestamps"
    byte_tokenizer.add_special_tokens([f"<|{name}|>" for name in special_names.split()])
    tokenizer = restore_whisper_token_ids(WhisperTokenizer(json.loads(byte_tokenizer.to_str())))
    config = WhisperConfig(
        tokenizer.size, 128, width, encoder_layers, head_count, 4 * width, decoder_layers, head_count, 4 * width
    )
    torch.manual_seed(0)
    model = AsrModel(WhisperEncoder(config), None, WhisperDecoder(config))
    for name, parameter in model.named_parameters():
        if "embed_" in name:
            parameter.data.normal_(0, config.init_std)
    directory.mkdir(parents=True)
    save_bundle(ModelBundle(model, tokenizer), directory, torch.float16)
    # Without this file it is a stock model, which encodes full 30 s windows.
    (directory / "buzzasr.json").unlink()
    return directory
