"""The decoder's KV caches: of the audio for cross-attention, and of the previous tokens for self-attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from buzzasr.models.masks import create_additive_mask

type KeysValues = tuple[Tensor, Tensor]
"""Each is rows x heads x positions x head_dim."""


@dataclass(frozen=True)
class CrossAttentionCache:
    layers: Sequence[KeysValues | list[KeysValues]]
    """For each decoder layer, either one block that holds all clips, or a list with an unpadded block for each clip."""
    mask: Tensor | None = None
    """Additive, clips x 1 x 1 x frames. Only a padded block has one."""

    def select_clips(self, clip_indices: Sequence[int]) -> CrossAttentionCache:
        indices = list(clip_indices)
        if isinstance(self.layers[0], list):
            return CrossAttentionCache([[blocks[index] for index in indices] for blocks in self._list_blocks()])
        rows = torch.tensor(indices, device=self.get_keys(0).device)
        layers = [(keys[rows], values[rows]) for [(keys, values)] in self._list_blocks()]
        return CrossAttentionCache(layers, None if self.mask is None else self.mask[rows])

    def get_keys(self, layer_index: int) -> Tensor:
        """Return the keys of the layer's first block."""
        return self._list_blocks()[layer_index][0][0]

    def _list_blocks(self) -> list[list[KeysValues]]:
        return [blocks if isinstance(blocks, list) else [blocks] for blocks in self.layers]


@dataclass(frozen=True)
class KvCacheSlot:
    """One layer's buffers, and the positions that the current tokens take in them."""

    buffers: KeysValues
    positions: Tensor

    def update(self, block: KeysValues) -> KeysValues:
        for buffer, tensor in zip(self.buffers, block, strict=True):
            buffer.index_copy_(2, self.positions, tensor)
        return self.buffers


class KvCache:
    """A static self-attention cache. A step changes no shape, address or host value, so a CUDA graph can replay it."""

    def __init__(self, cross_attention: CrossAttentionCache, row_count: int, capacity: int) -> None:
        keys = cross_attention.get_keys(0)
        shape = (row_count, keys.shape[1], capacity, keys.shape[3])
        self.layers = [(keys.new_zeros(shape), keys.new_zeros(shape)) for _ in cross_attention.layers]
        self.length = keys.new_zeros(1, dtype=torch.long)

    @property
    def capacity(self) -> int:
        return self.layers[0][0].shape[2]

    def advance(self, token_count: int) -> tuple[Tensor, Tensor]:
        """Return the positions of the next `token_count` tokens, and their causal mask over the whole capacity."""
        positions = self.length + torch.arange(token_count, device=self.length.device)
        self.length += token_count
        is_visible = torch.arange(self.capacity, device=positions.device) <= positions[:, None]
        return positions, create_additive_mask(is_visible, self.layers[0][0].dtype)

    def reorder_rows(self, row_indices: Tensor) -> None:
        """Reorder in place. `row_indices` has one entry for each row."""
        for buffers in self.layers:
            for buffer in buffers:
                buffer.copy_(buffer.index_select(0, row_indices))

    def select_rows(self, row_indices: Tensor) -> None:
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = keys[row_indices], values[row_indices]

    def extend_capacity(self, position_count: int) -> None:
        padding = (0, 0, 0, position_count)
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = F.pad(keys, padding), F.pad(values, padding)
