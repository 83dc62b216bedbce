"""Whisper's encoder and decoder, for windows of any length and a subset of the vocabulary.

Parameters have transformers' names. Importing its classes would take longer than most commands do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from buzzasr.audio import WINDOW_SAMPLES
from buzzasr.models.base import AsrModel, SpecAugmentMasks, SpeechEncoder, TextDecoder, copy_modules
from buzzasr.models.kv_cache import CrossAttentionCache, KvCache, KvCacheSlot
from buzzasr.models.masks import create_additive_mask, create_key_padding_mask, create_padding_mask
from buzzasr.models.whisper.features import HOP_SAMPLES, SAMPLES_PER_FRAME, LogMel, count_short_window_frames
from buzzasr.models.whisper.layers import Attention, DecoderLayer, EncoderLayer

MODEL_TYPE = "whisper"
EMBEDDING_NAME = "decoder.embed_tokens.weight"

# How far an inactive token's logit lies below the mean active logit.
_INACTIVE_LOGIT_MARGIN = 20.0
# The longest shift of its row that may achieve this, in multiples of the mean norm of the active rows.
_MAX_INACTIVE_SHIFT = 8.0
# CUDA attention copies a mask whose rows are not aligned.
_MASK_MULTIPLE = 16


@dataclass(frozen=True)
class WhisperConfig:
    """Whisper's dimensions. transformers omits from `config.json` the values that equal these defaults."""

    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536
    max_source_positions: int = 1500
    max_target_positions: int = 448
    init_std: float = 0.02
    extra_fields: Mapping[str, object] = field(default_factory=dict)
    """The source file's fields, which `to_dict` preserves for transformers."""

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> WhisperConfig:
        names = {config_field.name for config_field in fields(cls)} - {"extra_fields"}
        return cls(**{name: content[name] for name in names if name in content}, extra_fields=content)

    def to_dict(self) -> dict[str, object]:
        dimensions = {name: value for name, value in vars(self).items() if name != "extra_fields"}
        return {**self.extra_fields, **dimensions, "model_type": MODEL_TYPE}


class WhisperEncoder(SpeechEncoder):
    model_type = MODEL_TYPE
    samples_per_frame = SAMPLES_PER_FRAME
    features_per_frame = SAMPLES_PER_FRAME // HOP_SAMPLES

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config = config
        self.width = config.d_model
        self.feature_bin_count = config.num_mel_bins
        self.log_mel = LogMel(config.num_mel_bins)
        self.conv1 = nn.Conv1d(config.num_mel_bins, self.width, kernel_size=3, padding=1)
        self.conv2 = nn.Conv1d(self.width, self.width, kernel_size=3, stride=2, padding=1)
        self.embed_positions = _create_embedding(torch.empty(config.max_source_positions, self.width), freeze=True)
        self.layers = nn.ModuleList(
            EncoderLayer(self.width, config.encoder_attention_heads, config.encoder_ffn_dim)
            for _ in range(config.encoder_layers)
        )
        self.layer_norm = nn.LayerNorm(self.width)

    def get_window_length(self, sample_count: int, short_context: bool, frame_multiple: int) -> int:
        if not short_context:
            return WINDOW_SAMPLES
        return count_short_window_frames(sample_count, frame_multiple) * SAMPLES_PER_FRAME

    def embed_audio(
        self, audio: Tensor, lengths: Tensor | None = None, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> Tensor:
        features = self.log_mel(audio, lengths)
        feature_counts = None if lengths is None else lengths // HOP_SAMPLES
        is_padding = create_padding_mask(feature_counts, features.shape[2], features.device)
        if spec_augment_masks:
            bin_mask, time_mask = spec_augment_masks
            features = torch.where(bin_mask | time_mask, _compute_window_means(features, is_padding), features)
        if is_padding is not None:
            # conv1 must see its own zero padding at the end of a window. conv2, at stride 2, never reads that far.
            features = features.masked_fill(is_padding[:, None], 0)
        states = F.gelu(self.conv2(F.gelu(self.conv1(features)))).transpose(1, 2)
        return states.contiguous() + self.embed_positions.weight[: states.shape[1]]

    def run_layers(self, states: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        key_padding_mask = create_key_padding_mask(frame_counts, states)
        for layer in self.layers:
            states = self.layer_options.run_layer(layer, states, key_padding_mask)
        normed: Tensor = self.layer_norm(states)
        return normed

    def freeze_front_end(self) -> None:
        self.conv1.requires_grad_(False)
        self.conv2.requires_grad_(False)


class WhisperDecoder(TextDecoder):
    def __init__(self, config: WhisperConfig, active_token_ids: Sequence[int] | None = None) -> None:
        """By default, every token is active."""
        super().__init__()
        self.config = config
        self.width = config.d_model
        self.layer_count = config.decoder_layers
        self.head_count = config.decoder_attention_heads
        self._register_active_tokens(active_token_ids or range(config.vocab_size), torch.device("cpu"))
        self.embed_tokens = _create_embedding(torch.empty(len(self.active_token_ids), self.width))
        self.embed_positions = _create_embedding(torch.empty(config.max_target_positions, self.width))
        self.layers = nn.ModuleList(
            DecoderLayer(self.width, self.head_count, config.decoder_ffn_dim) for _ in range(self.layer_count)
        )
        self.layer_norm = nn.LayerNorm(self.width)

    @property
    def embedding(self) -> nn.Parameter:
        return cast(nn.Parameter, self.embed_tokens.weight)

    def forward(
        self,
        tokens: Tensor,
        cross_attention: CrossAttentionCache,
        kv_cache: KvCache | None = None,
        ancestors: Tensor | None = None,
        cross_attention_inputs: list[Tensor] | None = None,
    ) -> Tensor:
        positions: Tensor | slice = slice(tokens.shape[1])
        token_mask = None
        cache_slots: Sequence[KvCacheSlot | None] = [None] * self.layer_count
        if kv_cache is not None:
            positions, token_mask = kv_cache.advance(tokens.shape[1])
            cache_slots = [KvCacheSlot(buffers, positions) for buffers in kv_cache.layers]
        elif ancestors is not None:
            positions = ancestors.sum(dim=2) - 1
            token_mask = ancestors[:, None]
        # A sparse gradient is added to that of the logits without allocating a second dense matrix.
        states = F.embedding(self.token_id_to_index[tokens], self.embedding, sparse=tokens.is_cpu)
        states = states + self.embed_positions.weight[positions]
        for layer, audio_blocks, cache_slot in zip(self.layers, cross_attention.layers, cache_slots, strict=True):
            states = self.layer_options.run_layer(
                layer, states, audio_blocks, cross_attention.mask, cache_slot, token_mask, cross_attention_inputs
            )
        normed: Tensor = self.layer_norm(states)
        return normed

    def project_encoder_states(self, states: Tensor, frame_counts: Tensor | None = None) -> CrossAttentionCache:
        if states.is_cuda and torch.is_autocast_enabled("cuda"):
            # Autocast would make and keep a copy for the keys and for the values of every layer.
            states = states.to(torch.get_autocast_dtype("cuda"))
        blocks = [attention.project_keys_values(states) for attention in self._list_cross_attentions()]
        return CrossAttentionCache(blocks, create_key_padding_mask(frame_counts, states))

    def compute_cross_attention_cache(self, clips: Sequence[Tensor]) -> CrossAttentionCache:
        if not clips[0].is_cpu:
            return self._compute_padded_cache(clips)
        # On a CPU, padding would change the summation order.
        blocks_by_layer = []
        for attention in self._list_cross_attentions():
            blocks = (attention.project_keys_values(states[None]) for states in clips)
            blocks_by_layer.append([(keys.contiguous(), values.contiguous()) for keys, values in blocks])
        return CrossAttentionCache(blocks_by_layer)

    def project_cross_attention_queries(self, layer_index: int, inputs: Tensor) -> Tensor:
        return self._list_cross_attentions()[layer_index].project_queries(inputs)

    @torch.no_grad()
    def get_full_embedding(self) -> Tensor:
        active_rows = self.embedding.cpu()
        # The mean row's logit is the mean logit, but 50,000 such rows would take real probability in sampling.
        # The final layer norm's output has a constant product with 1 / weight, so that direction acts as a bias.
        direction = 1 / self.layer_norm.weight.cpu()
        shift = -_INACTIVE_LOGIT_MARGIN * direction / (direction @ self.layer_norm.bias.cpu())
        shift *= (_MAX_INACTIVE_SHIFT * active_rows.norm(dim=1).mean() / shift.norm()).clamp(max=1)
        inactive_row = active_rows.mean(dim=0) + shift.nan_to_num(0, 0, 0)
        full_embedding: Tensor = inactive_row.repeat(self.config.vocab_size, 1)
        full_embedding[self.active_token_ids.cpu()] = active_rows
        return full_embedding

    def replace_embedding(self, full_embedding: Tensor, active_token_ids: Sequence[int]) -> Self:
        device = self.embedding.device
        decoder = copy_modules(self)
        decoder.config = replace(self.config, vocab_size=len(full_embedding))
        decoder._register_active_tokens(active_token_ids, device)
        decoder.embed_tokens = _create_embedding(full_embedding.detach().to(device)[decoder.active_token_ids])
        return decoder

    def _register_active_tokens(self, token_ids: Sequence[int], device: torch.device) -> None:
        active_token_ids = torch.tensor(token_ids, device=device)
        token_id_to_index = torch.full((self.config.vocab_size,), -1, device=device)
        token_id_to_index[active_token_ids] = torch.arange(len(token_ids), device=device)
        self.register_buffer("active_token_ids", active_token_ids, persistent=False)
        self.register_buffer("token_id_to_index", token_id_to_index, persistent=False)

    def _list_cross_attentions(self) -> list[Attention]:
        return [layer.encoder_attn for layer in cast(Iterable[DecoderLayer], self.layers)]

    def _compute_padded_cache(self, clips: Sequence[Tensor]) -> CrossAttentionCache:
        """The mask is present even if no clip is padded, so that every batch takes the same attention kernel."""
        padded = pad_sequence(list(clips), batch_first=True)
        padded = F.pad(padded, (0, 0, 0, -padded.shape[1] % _MASK_MULTIPLE))
        cache = self.project_encoder_states(padded)
        frame_counts = torch.tensor([len(states) for states in clips])
        is_visible = torch.arange(padded.shape[1]) < frame_counts[:, None, None, None]
        mask = create_additive_mask(is_visible, cache.get_keys(0).dtype).to(padded.device)
        return CrossAttentionCache(cache.layers, mask)


class _SkipRandomInitialization(TorchFunctionMode):
    """On the meta device, `uniform_` draws no random numbers, but imports sympy, which dominates the load time."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        return None if func in (nn.init.kaiming_uniform_, nn.init.uniform_) else func(*args, **(kwargs or {}))


def build_whisper_model(
    config: WhisperConfig, weights: Mapping[str, Tensor], active_token_ids: Sequence[int] | None = None
) -> AsrModel:
    """Return a model that takes ownership of `weights`, which are named as in transformers' `WhisperModel`."""
    with torch.device("meta"), _SkipRandomInitialization():
        model = AsrModel(WhisperEncoder(config), None, WhisperDecoder(config, active_token_ids))
    state_dict = {name: weights[name] for name in model.state_dict()}
    if active_token_ids:
        state_dict[EMBEDDING_NAME] = state_dict[EMBEDDING_NAME][model.require_decoder().active_token_ids]
    model.load_state_dict(state_dict, assign=True)
    return model


def get_whisper_config(model: AsrModel) -> WhisperConfig:
    assert isinstance(model.decoder, WhisperDecoder)
    return model.decoder.config


def get_transformers_weights(model: AsrModel) -> dict[str, Tensor]:
    """Return the weights on the CPU, under transformers' names. The output matrix is tied, so has no entry."""
    decoder = model.require_decoder()
    weights = model.encoder.state_dict(prefix="model.encoder.") | decoder.state_dict(prefix="model.decoder.")
    weights[f"model.{EMBEDDING_NAME}"] = decoder.get_full_embedding()
    return {name: tensor.cpu() for name, tensor in weights.items()}


def _compute_window_means(features: Tensor, is_padding: Tensor | None) -> Tensor:
    """Return the mean of each clip's features (clips x bins x frames) without its padding, as clips x 1 x 1."""
    if is_padding is None:
        return features.mean(dim=(1, 2), keepdim=True)
    return features.masked_fill(is_padding[:, None], torch.nan).nanmean(dim=(1, 2), keepdim=True)


def _create_embedding(weight: Tensor, freeze: bool = False) -> nn.Embedding:
    embedding: nn.Embedding = nn.Embedding.from_pretrained(weight, freeze=freeze)
    return embedding
