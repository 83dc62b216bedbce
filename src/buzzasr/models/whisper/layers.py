"""Whisper's transformer layers, with transformers' parameter names."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from buzzasr.models.invariance import use_invariant_attention
from buzzasr.models.kv_cache import KeysValues, KvCacheSlot


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.head_dim = width // head_count
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)
        self.q_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(
        self, states: Tensor, source: KeysValues | list[KeysValues], mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        """Attend from `states` (rows x positions x width) to `source`, and return the same shape.

        If `source` is a list, its blocks divide the rows of `states` equally among them, in order.
        """
        blocks = source if isinstance(source, list) else [source]
        # Rows that share their keys (the beams of a clip, the lines of a text step) form one sequence of queries.
        sequence_count = len(blocks) * blocks[0][0].shape[0]
        queries = self._split_heads(self.q_proj(states).reshape(sequence_count, -1, states.shape[-1]))
        with use_invariant_attention(queries):
            context = _attend_to_blocks(queries, blocks, mask, is_causal)
        output: Tensor = self.out_proj(context.transpose(1, 2).reshape(states.shape))
        return output

    def project_keys_values(self, states: Tensor) -> KeysValues:
        return self._split_heads(self.k_proj(states)), self._split_heads(self.v_proj(states))

    def project_queries(self, states: Tensor) -> Tensor:
        return self._split_heads(self.q_proj(states))

    def _split_heads(self, states: Tensor) -> Tensor:
        """Map rows x positions x width to rows x heads x positions x head_dim."""
        return states.view(*states.shape[:2], self.head_count, self.head_dim).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, head_count: int, ffn_width: int) -> None:
        super().__init__()
        self.self_attn = Attention(width, head_count)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, ffn_width)
        self.fc2 = nn.Linear(ffn_width, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, states: Tensor, key_padding_mask: Tensor | None, dropout: float) -> Tensor:
        """Transform `states` (clips x frames x width)."""
        normed = self.self_attn_layer_norm(states)
        attended = self.self_attn(normed, self.self_attn.project_keys_values(normed), key_padding_mask)
        return _apply_feed_forward(self, states + F.dropout(attended, dropout), dropout)


class DecoderLayer(nn.Module):
    def __init__(self, width: int, head_count: int, ffn_width: int) -> None:
        super().__init__()
        self.self_attn = Attention(width, head_count)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = Attention(width, head_count)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, ffn_width)
        self.fc2 = nn.Linear(ffn_width, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(
        self,
        states: Tensor,
        audio_blocks: KeysValues | list[KeysValues],
        audio_mask: Tensor | None,
        cache_slot: KvCacheSlot | None,
        token_mask: Tensor | None,
        cross_attention_inputs: list[Tensor] | None,
        dropout: float,
    ) -> Tensor:
        """Transform `states` (rows x tokens x width). Self-attention is causal unless `token_mask` is given."""
        normed = self.self_attn_layer_norm(states)
        token_block = self.self_attn.project_keys_values(normed)
        if cache_slot is not None:
            token_block = cache_slot.update(token_block)
        states = states + F.dropout(self.self_attn(normed, token_block, token_mask, token_mask is None), dropout)
        normed = self.encoder_attn_layer_norm(states)
        if cross_attention_inputs is not None:
            cross_attention_inputs.append(normed)
        states = states + F.dropout(self.encoder_attn(normed, audio_blocks, audio_mask), dropout)
        return _apply_feed_forward(self, states, dropout)


def _apply_feed_forward(layer: EncoderLayer | DecoderLayer, states: Tensor, dropout: float) -> Tensor:
    return states + F.dropout(layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(states)))), dropout)


def _attend_to_blocks(queries: Tensor, blocks: list[KeysValues], mask: Tensor | None, is_causal: bool) -> Tensor:
    if len(blocks) == 1:
        return _compute_attention(queries, blocks[0], mask, is_causal)
    pairs = zip(queries.chunk(len(blocks)), blocks, strict=True)
    return torch.cat([_compute_attention(block_queries, block, mask, is_causal) for block_queries, block in pairs])


def _compute_attention(queries: Tensor, block: KeysValues, mask: Tensor | None, is_causal: bool) -> Tensor:
    keys, values = block
    has_token_mask = mask is not None and mask.shape[-2] > 1
    if not keys.is_cpu or keys.dtype != torch.bfloat16 or has_token_mask or queries.shape[2] == 1:
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal)
    # On a CPU, the fused kernel gains nothing from bfloat16, and takes several times as long as this.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(2, 3)
    if is_causal:
        mask = scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    if mask is not None:
        scores += mask
    context: Tensor = scores.softmax(dim=-1) @ values
    return context
