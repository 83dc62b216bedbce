"""Padding masks and attention masks."""

import torch
from torch import Tensor

from buzzasr.models.device import copy_to_device


def create_padding_mask(lengths: Tensor | None, padded_length: int, device: torch.device) -> Tensor | None:
    """Return batch x `padded_length`, true beyond each of `lengths` (on the CPU), or None if nothing is padded."""
    if lengths is None or lengths.numpy().min() >= padded_length:
        return None
    return torch.arange(padded_length, device=device) >= copy_to_device(lengths, device)[:, None]


def create_key_padding_mask(frame_counts: Tensor | None, states: Tensor) -> Tensor | None:
    """Return the additive mask (clips x 1 x 1 x frames) for attending to `states`, or None if nothing is padded."""
    is_padding = create_padding_mask(frame_counts, states.shape[1], states.device)
    if is_padding is None:
        return None
    device_type = states.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else states.dtype
    return create_additive_mask(~is_padding[:, None, None], dtype)


def create_additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `is_visible`, else -inf. Attention would convert a boolean mask again in every layer."""
    return torch.full_like(is_visible, -torch.inf, dtype=dtype).masked_fill_(is_visible, 0)


def mask_states(states: Tensor, spec_augment_masks: tuple[Tensor, Tensor] | None) -> Tensor:
    """Zero the masked channels and frames of `states` (clips x frames x width). Time masks may have a finer rate."""
    if spec_augment_masks is None:
        return states
    channel_mask, time_mask = spec_augment_masks
    time_mask = time_mask[..., :: time_mask.shape[2] // states.shape[1]]
    return states.masked_fill((channel_mask | time_mask).transpose(1, 2), 0)
