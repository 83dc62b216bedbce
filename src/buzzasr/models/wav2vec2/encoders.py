"""`SpeechEncoder` wrappers for transformers' models that take a waveform: wav2vec 2.0 and Omnilingual."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from buzzasr.models.base import SpecAugmentMasks, SpeechEncoder
from buzzasr.models.masks import create_key_padding_mask, create_padding_mask, mask_states

VARIANCE_EPSILON = 1e-7


class TransformersEncoder(SpeechEncoder):
    """Wraps `model`, a transformers base model. `preprocessor_config` is the content of its file of that name."""

    saved_activations: ClassVar[int]
    """The values that a layer saves for the backward pass at each frame, in multiples of the width."""
    features_per_frame = 2

    def __init__(self, model: Any, preprocessor_config: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.preprocessor_config = preprocessor_config
        self.width = self.config.hidden_size

    @property
    def config(self) -> Any:
        """The transformers configuration that has the encoder's dimensions."""
        return self.model.config

    @abstractmethod
    def get_layers(self) -> nn.ModuleList: ...

    def get_window_length(self, sample_count: int, short_context: bool, frame_multiple: int) -> int:
        # These models normalise each clip, and padding would change its mean and variance.
        return max(1, math.ceil(sample_count / self.samples_per_frame)) * self.samples_per_frame

    def get_transformers_weights(self) -> dict[str, Tensor]:
        """Return the state dict that the class of `model` loads."""
        return dict(self.model.state_dict())


class _WaveformEncoder(TransformersEncoder):
    """A convolutional feature extractor, a convolutional position embedding and transformer layers."""

    saved_activations = 24

    def __init__(self, model: Any, preprocessor_config: Mapping[str, Any]) -> None:
        super().__init__(model, preprocessor_config)
        self.feature_bin_count = self.width
        self.samples_per_frame = 1
        receptive_field = 1
        for kernel_size, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            receptive_field += (kernel_size - 1) * self.samples_per_frame
            self.samples_per_frame *= stride
        margin = receptive_field - self.samples_per_frame
        self.audio_padding = (margin // 2, margin - margin // 2)

    def embed_audio(
        self, audio: Tensor, lengths: Tensor | None = None, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> Tensor:
        is_padding = create_padding_mask(lengths, audio.shape[1], audio.device)
        if lengths is not None and is_padding is not None and self._normalizes_over_time():
            rows = zip(audio, lengths.numpy(), strict=True)
            states = pad_sequence([self.embed_audio(row[None, :length])[0] for row, length in rows], batch_first=True)
            states = F.pad(states, (0, 0, 0, audio.shape[1] // self.samples_per_frame - states.shape[1]))
        else:
            if self.preprocessor_config.get("do_normalize", True):
                audio = standardize(audio, is_padding, correction=0)
            states = self._extract_features(F.pad(audio, self.audio_padding))
        return mask_states(states, spec_augment_masks)

    def run_layers(self, states: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        is_padding = create_padding_mask(frame_counts, states.shape[1], states.device)
        if is_padding is not None:
            states = states.masked_fill(is_padding[..., None], 0)
        # The residual stream is float32 even under autocast.
        states = self._embed_positions(states.float())
        key_padding_mask = create_key_padding_mask(frame_counts, states)
        for layer in self.get_layers():
            states = self.layer_options.run_layer(layer, states, key_padding_mask, forward=_run_transformer_layer)
        return self._normalize_output(states)

    def _normalizes_over_time(self) -> bool:
        return False

    @abstractmethod
    def _extract_features(self, audio: Tensor) -> Tensor: ...

    @abstractmethod
    def _embed_positions(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _normalize_output(self, states: Tensor) -> Tensor: ...


class Wav2Vec2Encoder(_WaveformEncoder):
    model_type = "wav2vec2"

    def get_layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.model.encoder.layers
        return layers

    def freeze_front_end(self) -> None:
        self.model.feature_extractor.requires_grad_(False)

    def _normalizes_over_time(self) -> bool:
        return bool(self.config.feat_extract_norm == "group")

    def _extract_features(self, audio: Tensor) -> Tensor:
        features = audio[:, None]
        for layer in self.model.feature_extractor.conv_layers:
            features = layer(features)
        states: Tensor = self.model.feature_projection(features.transpose(1, 2))[0]
        return states

    def _embed_positions(self, states: Tensor) -> Tensor:
        states = states + self.model.encoder.pos_conv_embed(states)
        normed: Tensor = states if self.config.do_stable_layer_norm else self.model.encoder.layer_norm(states)
        return normed

    def _normalize_output(self, states: Tensor) -> Tensor:
        normed: Tensor = self.model.encoder.layer_norm(states) if self.config.do_stable_layer_norm else states
        return normed


class OmnilingualEncoder(_WaveformEncoder):
    model_type = "omniasr_ctc"

    @property
    def config(self) -> Any:
        return self.model.config.audio_config

    def get_layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.model.audio_tower.layers
        return layers

    def freeze_front_end(self) -> None:
        self.model.audio_tower.subsampling.conv_layers.requires_grad_(False)

    def _extract_features(self, audio: Tensor) -> Tensor:
        states: Tensor = self.model.audio_tower.subsampling(audio[:, None])
        return states

    def _embed_positions(self, states: Tensor) -> Tensor:
        embedded: Tensor = self.model.audio_tower.encode_positions(states)
        return embedded

    def _normalize_output(self, states: Tensor) -> Tensor:
        normed: Tensor = self.model.audio_tower.layer_norm(states)
        return normed


def standardize(values: Tensor, is_padding: Tensor | None, correction: int) -> Tensor:
    """Give `values` zero mean and unit variance along dimension 1. Padding is ignored, and becomes zero."""
    if is_padding is None:
        variance, mean = torch.var_mean(values, dim=1, correction=correction, keepdim=True)
        return (values - mean) * torch.rsqrt(variance + VARIANCE_EPSILON)
    counts = (~is_padding).sum(dim=1, keepdim=True)
    mean = values.masked_fill(is_padding, 0).sum(dim=1, keepdim=True) / counts
    centered = (values - mean).masked_fill(is_padding, 0)
    variance = centered.square().sum(dim=1, keepdim=True) / (counts - correction)
    return centered * torch.rsqrt(variance + VARIANCE_EPSILON)


def _run_transformer_layer(layer: Any, states: Tensor, key_padding_mask: Tensor | None, dropout: float) -> Tensor:
    layer.dropout.p = dropout
    output: Tensor = layer.forward(states, attention_mask=key_padding_mask)
    return output
