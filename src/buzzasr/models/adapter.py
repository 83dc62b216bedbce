"""A small convolutional network on top of a pretrained encoder, which can be trained while the encoder is frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from buzzasr.models.base import SpecAugmentMasks, SpeechEncoder, StateProvider
from buzzasr.models.device import copy_to_device
from buzzasr.models.masks import create_padding_mask, mask_states

_WIDTH = 256
_BLOCK_COUNT = 3
_KERNEL_SIZE = 11
_FFN_WIDTH = 512
_MIN_DEVIATION = 1e-4


class ConvAdapter(nn.Module):
    """Standardises each channel, projects the states to a smaller width, and applies convolutional blocks."""

    def __init__(self, input_width: int) -> None:
        super().__init__()
        # Parameters, so that checkpoints store them. `standardize_states` detaches them, so they are never updated.
        self.mean = nn.Parameter(torch.zeros(input_width))
        self.scale = nn.Parameter(torch.ones(input_width))
        self.projection = nn.Linear(input_width, _WIDTH)
        self.blocks = nn.ModuleList(_ConvBlock() for _ in range(_BLOCK_COUNT))
        self.layer_norm = nn.LayerNorm(_WIDTH)

    @torch.no_grad()
    def fit_standardization(self, clips: Sequence[Tensor]) -> None:
        """Measure each channel's mean and deviation over `clips`, each of which is frames x input width."""
        deviation, mean = torch.std_mean(torch.cat(list(clips)).float(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(1 / deviation.clamp(min=_MIN_DEVIATION))

    def standardize_states(self, states: Tensor) -> Tensor:
        return (states - self.mean.detach()) * self.scale.detach()

    def forward(self, states: Tensor, frame_counts: Tensor | None, dropout: float) -> Tensor:
        """Map standardised states, clips x frames x input width, to clips x frames x 256."""
        is_padding = create_padding_mask(frame_counts, states.shape[1], states.device)
        states = F.dropout(self.projection(states).float(), dropout)
        for block in self.blocks:
            states = block(states, is_padding, dropout)
        normed: Tensor = self.layer_norm(states)
        return normed


class _ConvBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv1d(_WIDTH, _WIDTH, _KERNEL_SIZE, groups=_WIDTH)
        self.layer_norm = nn.LayerNorm(_WIDTH)
        self.fc1 = nn.Linear(_WIDTH, _FFN_WIDTH)
        self.fc2 = nn.Linear(_FFN_WIDTH, _WIDTH)

    def forward(self, states: Tensor, is_padding: Tensor | None, dropout: float) -> Tensor:
        inputs = states if is_padding is None else states.masked_fill(is_padding[..., None], 0)
        inputs = F.pad(inputs, (0, 0, _KERNEL_SIZE // 2, _KERNEL_SIZE // 2))
        hidden = F.gelu(self.fc1(self.layer_norm(convolve_depthwise(self.depthwise_conv, inputs))))
        return states + F.dropout(self.fc2(hidden), dropout)


class AdaptedEncoder(SpeechEncoder):
    """`backbone`, followed by `adapter`.

    With a `state_provider`, the backbone is not run: its output is looked up, and counts as the front end's.
    """

    width = _WIDTH

    def __init__(
        self, backbone: SpeechEncoder, adapter: ConvAdapter, state_provider: StateProvider | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.adapter = adapter
        self.state_provider = state_provider
        self.model_type = backbone.model_type
        self.samples_per_frame = backbone.samples_per_frame
        self.features_per_frame = backbone.features_per_frame
        self.feature_bin_count = backbone.width if state_provider else backbone.feature_bin_count
        self.train(backbone.training)

    def get_window_length(self, sample_count: int, short_context: bool, frame_multiple: int) -> int:
        return self.backbone.get_window_length(sample_count, short_context, frame_multiple)

    def get_layers(self) -> nn.ModuleList:
        return self.backbone.get_layers()

    def freeze_front_end(self) -> None:
        self.backbone.freeze_front_end()

    def embed_audio(
        self, audio: Tensor, lengths: Tensor | None = None, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> Tensor:
        if not self.state_provider:
            return self.backbone.embed_audio(audio, lengths, spec_augment_masks)
        window_lengths = [audio.shape[1]] * len(audio) if lengths is None else lengths.tolist()
        windows = zip(audio.cpu().numpy(), window_lengths, strict=True)
        states = pad_sequence([self.state_provider.get_states(row[:length]) for row, length in windows], True)
        states = F.pad(states, (0, 0, 0, audio.shape[1] // self.samples_per_frame - states.shape[1]))
        return mask_states(self.adapter.standardize_states(copy_to_device(states, audio.device)), spec_augment_masks)

    def run_layers(self, states: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        if not self.state_provider:
            self.backbone.layer_options = self.layer_options
            states = self.adapter.standardize_states(self.backbone.run_layers(states, frame_counts))
        adapted: Tensor = self.adapter(states, frame_counts, self.layer_options.dropout if self.training else 0.0)
        return adapted


def get_backbone(encoder: SpeechEncoder) -> SpeechEncoder:
    """Return `encoder` without its adapter, if it has one."""
    return encoder.backbone if isinstance(encoder, AdaptedEncoder) else encoder


def convolve_depthwise(convolution: nn.Conv1d, states: Tensor) -> Tensor:
    """Apply `convolution`, without padding, to clips x frames x channels. As `channels_last`, that needs no copy."""
    inputs = states.transpose(1, 2).unsqueeze(2)
    output = F.conv2d(inputs, convolution.weight.unsqueeze(2), convolution.bias, groups=convolution.groups)
    return output.squeeze(2).transpose(1, 2)
