"""Load and save a CTC encoder with transformers, and describe how it trains."""

import copy
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES
from buzzasr.errors import BuzzError
from buzzasr.models.adapter import get_backbone
from buzzasr.models.base import AsrModel, CtcHead, ModelBundle, ModelFamily
from buzzasr.models.device import Hardware
from buzzasr.models.serialization import list_weight_files, save_tensors, translate_weight_errors
from buzzasr.models.wav2vec2.encoders import TransformersEncoder
from buzzasr.storage.model_info import ModelInfo, has_stock_ctc_head
from buzzasr.utils.hub import summarize_error
from buzzasr.utils.io import read_json, write_json

_PREPROCESSOR_FILE = "preprocessor_config.json"
_CHECKPOINTED_ACTIVATIONS = 2
# The first convolutions run at 64 times the frame rate. This is their peak, in values for each audio sample.
_FRONT_END_VALUES_PER_SAMPLE = 400


class CtcEncoderFamily(ModelFamily):
    lora_target_modules = (
        *("q_proj", "k_proj", "v_proj", "out_proj"),
        *("linear_q", "linear_k", "linear_v", "linear_out", "pointwise_conv1", "pointwise_conv2"),
        *("intermediate_dense", "output_dense"),
    )

    def __init__(self, encoder_class: type[TransformersEncoder], display_name: str, encoder_rate: float) -> None:
        """`encoder_rate` is the peak learning rate for fine-tuning the whole encoder."""
        self._encoder_class = encoder_class
        self.model_type = encoder_class.model_type
        self.display_name = display_name
        self.training_defaults = {"encoder_rate": encoder_rate}

    def load(self, directory: Path, info: ModelInfo | None, keep_stored_dtype: bool) -> ModelBundle:
        list_weight_files(directory)
        preprocessor_config = _read_preprocessor_config(directory)
        has_head = has_stock_ctc_head(directory)
        with _suppress_transformers_logging(), translate_weight_errors(directory):
            model = _load_pretrained(directory, has_head)
            ctc_head = _convert_ctc_head(model, directory) if has_head else None
        encoder = self._encoder_class(model.base_model, preprocessor_config)
        for module in encoder.modules():
            if isinstance(module, nn.Dropout):
                # The setting `dropout` replaces those of the configuration.
                module.p = 0
            for name, parameter in module.named_parameters(recurse=False):
                if not (keep_stored_dtype and isinstance(module, nn.Linear) and name == "weight"):
                    parameter.data = parameter.data.float()
        return ModelBundle(AsrModel(encoder, ctc_head, None), short_context=True)

    def save(self, bundle: ModelBundle, directory: Path, dtype: torch.dtype) -> None:
        encoder = cast(TransformersEncoder, bundle.model.encoder)
        config = copy.deepcopy(encoder.model.config)
        getattr(config, "audio_config", config).num_hidden_layers = len(encoder.get_layers())
        config.architectures = [type(encoder.model).__name__]
        config.dtype = dtype
        config.save_pretrained(directory)
        write_json(directory / _PREPROCESSOR_FILE, encoder.preprocessor_config)
        weights = {name: tensor.to(dtype).contiguous() for name, tensor in encoder.get_transformers_weights().items()}
        save_tensors(weights, directory / "model.safetensors")

    def is_trained_with_lora(self, parameter_name: str) -> bool:
        return self.get_parameter_group(parameter_name) == "head" or "layer_norm" in parameter_name

    def estimate_activation_bytes(self, model: AsrModel, hardware: Hardware, gradient_checkpointing: bool) -> int:
        encoder = cast(TransformersEncoder, get_backbone(model.encoder))
        layer_activations = _CHECKPOINTED_ACTIVATIONS if gradient_checkpointing else encoder.saved_activations
        # The layer whose backward pass is running needs its activations, and as much again for their gradients.
        activations = len(encoder.get_layers()) * layer_activations + 2 * encoder.saved_activations
        value_count = activations * encoder.width * WINDOW_SAMPLES // encoder.samples_per_frame
        if hasattr(encoder.config, "conv_dim"):
            value_count = max(value_count, _FRONT_END_VALUES_PER_SAMPLE * WINDOW_SAMPLES)
        return value_count * hardware.compute_dtype.itemsize


def _read_preprocessor_config(directory: Path) -> dict[str, Any]:
    # A processor that transformers 5 saved has its feature extractor's fields in another file.
    processor_path = directory / "processor_config.json"
    config = read_json(processor_path).get("feature_extractor") if processor_path.is_file() else None
    config = config or read_json(directory / _PREPROCESSOR_FILE)
    if config.get("sampling_rate", SAMPLE_RATE) != SAMPLE_RATE:
        raise BuzzError(f"{directory} expects audio at {config['sampling_rate']} Hz. Use a model for {SAMPLE_RATE} Hz.")
    return config


def _load_pretrained(directory: Path, has_head: bool) -> Any:
    """Return the transformers model, with its weights in their stored dtype."""
    from transformers import AutoConfig, AutoModel, AutoModelForCTC

    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    # transformers' own SpecAugment and its subsampling adapter are not used, so they get no parameters.
    unused_parts = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "add_adapter": False}
    config.update({name: value for name, value in unused_parts.items() if hasattr(config, name)})
    getattr(config, "audio_config", config).attention_dropout = 0.0
    auto_class: Any = AutoModelForCTC if has_head else AutoModel
    model, loading_info = auto_class.from_pretrained(
        directory, config=config, use_safetensors=True, attn_implementation="sdpa", output_loading_info=True
    )
    if loading_info["missing_keys"]:
        raise KeyError(min(loading_info["missing_keys"]))
    return model


@torch.no_grad()
def _convert_ctc_head(model: Any, directory: Path) -> CtcHead:
    """Return the rows of the pretrained head for the blank and for the tokens that are single characters."""
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        cause = summarize_error(error)
        raise BuzzError(f"The tokenizer of {directory} cannot be loaded ({cause}). Copy the whole model.") from error
    linear = model.ctc_head if hasattr(model, "ctc_head") else model.lm_head
    blank_id = getattr(model.config, "blank_token_id", model.config.pad_token_id)
    space_tokens = {getattr(tokenizer, "word_delimiter_token", None), "▁"}
    token_ids: dict[str, int] = {}
    for token, token_id in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        character = " " if token in space_tokens else token
        if len(character) == 1 and token_id != blank_id and token_id < linear.out_features:
            token_ids.setdefault(character, token_id)
    head = CtcHead("".join(token_ids), linear.in_features)
    rows = [blank_id, *token_ids.values()]
    head.linear.weight.copy_(linear.weight[rows])
    head.linear.bias.copy_(linear.bias[rows])
    return head


@contextmanager
def _suppress_transformers_logging() -> Generator[None]:
    """Hide its progress bar, and its report of the weights that are unused on purpose."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
