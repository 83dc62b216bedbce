"""Split a batch into micro-batches and collate each into host tensors. It uses no device, so any thread may run it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from buzzasr.audio import SAMPLE_RATE, WINDOW_SAMPLES, Samples
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.decoding.types import BLANK
from buzzasr.models.base import AsrModel
from buzzasr.models.device import Hardware
from buzzasr.models.torch_backend import INFERENCE_FRAME_MULTIPLE
from buzzasr.text.normalization import join_texts
from buzzasr.tokenizer.whisper import MAX_TOKENS
from buzzasr.training.augmentation import (
    draw_spec_augment_masks,
    render_window,
)
from buzzasr.training.config import Config
from buzzasr.training.ctc_loss import CtcTargets
from buzzasr.training.examples import IGNORE_INDEX, Example
from buzzasr.utils.batching import batch_by_length

# A micro-batch is split rather than pad a window to more than this many times its length.
_MAX_PADDING_RATIO = 1.5
_BALANCING_FACTORS = (0.55, 0.6, 0.7, 0.8, 0.9)
# A GPU is faster with aligned shapes. A CPU uses the windows of inference.
_GPU_FRAME_MULTIPLE = 32
_GPU_TOKEN_MULTIPLE = 16


@dataclass(frozen=True)
class Batch:
    """The host tensors of one micro-batch. A text step has only the first three."""

    tokens: Tensor
    """The decoder's input: examples x tokens."""
    label_indices: Tensor
    """The indices into the flattened `tokens` that have a label. Finding them on the device would synchronise."""
    labels: Tensor
    audio: Tensor | None = None
    """Examples x samples, padded with zeros."""
    lengths: Tensor | None = None
    """The window length of each example in samples. It does not depend on the other examples."""
    spec_augment_masks: tuple[Tensor, Tensor] | None = None
    """Examples x bins x 1, and examples x 1 x feature frames."""
    ctc_targets: CtcTargets | None = None


class Collator:
    def __init__(
        self, model: AsrModel, read_audio: Callable[[StoredAudio], Samples], hardware: Hardware, config: Config
    ) -> None:
        self._encoder = model.encoder
        self._ctc_head = model.ctc_head
        self._read_audio = read_audio
        self._config = config
        self._pin_memory = hardware.is_cuda
        self._is_cpu = hardware.device.type == "cpu"
        self._frame_multiple = INFERENCE_FRAME_MULTIPLE if self._is_cpu else _GPU_FRAME_MULTIPLE
        self._token_multiple = 1 if self._is_cpu else _GPU_TOKEN_MULTIPLE

    def split_micro_batches(self, examples: Sequence[Example], max_seconds: float) -> list[list[Example]]:
        """Return groups that each need at most the memory of `max_seconds` of audio, longest example first."""
        max_frames = max_seconds * SAMPLE_RATE / self._encoder.samples_per_frame
        groups = self._group_examples(examples, max_frames)
        if self._is_cpu or len(groups) <= 1:
            return groups
        # A small remainder underuses a GPU, so take the lowest limit that needs no more groups.
        candidates = (self._group_examples(examples, factor * max_frames) for factor in _BALANCING_FACTORS)
        return next((candidate for candidate in candidates if len(candidate) == len(groups)), groups)

    def collate_examples(self, examples: Sequence[Example], augment: bool) -> Batch:
        """`examples` must be all speech or all text. `augment` enables SpecAugment."""
        tokens, label_indices, labels = self._collate_tokens(examples)
        if not examples[0].length:
            return Batch(tokens, label_indices, labels)
        lengths = [self._get_window_length(example) for example in examples]
        # If the encoder does not round its windows, masked padding limits the number of distinct shapes.
        sample_multiple = self._frame_multiple * self._encoder.samples_per_frame
        padded_length = min(WINDOW_SAMPLES, math.ceil(max(lengths) / sample_multiple) * sample_multiple)
        padded_length = max(padded_length, *lengths)
        return Batch(
            tokens,
            label_indices,
            labels,
            audio=self._collate_audio(examples, padded_length),
            lengths=torch.tensor(lengths),
            spec_augment_masks=self._collate_masks(examples, lengths, padded_length) if augment else None,
            ctc_targets=self._collate_ctc_targets(examples, lengths),
        )

    def _group_examples(self, examples: Sequence[Example], max_frames: float) -> list[list[Example]]:
        def can_add(group: list[Example], example: Example) -> bool:
            padded_size = self._estimate_size(group[0])
            if example.length and padded_size > _MAX_PADDING_RATIO * self._estimate_size(example):
                return False
            return (len(group) + 1) * padded_size <= max_frames

        return batch_by_length(examples, self._estimate_size, can_add, descending=True)

    def _get_window_length(self, example: Example) -> int:
        return self._encoder.get_window_length(example.length, self._config.short_context, self._frame_multiple)

    def _estimate_size(self, example: Example) -> int:
        """Return the number of encoder frames that need as much memory as `example`."""
        if example.length:
            return self._get_window_length(example) // self._encoder.samples_per_frame
        return 2 * len(example.inputs) + (0 if self._config.share_text_vectors else self._config.text_vectors // 4)

    def _collate_tokens(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
        max_length = max(len(example.inputs) for example in examples)
        padded_length = min(MAX_TOKENS, math.ceil(max_length / self._token_multiple) * self._token_multiple)
        tokens = np.empty((len(examples), padded_length), np.int64)
        labels = np.full_like(tokens, IGNORE_INDEX)
        for row, example in enumerate(examples):
            # Attention is causal, so any active token serves as padding.
            tokens[row] = example.inputs + example.inputs[:1] * (padded_length - len(example.inputs))
            labels[row, : len(example.labels)] = example.labels
        label_indices = np.flatnonzero(labels != IGNORE_INDEX)
        return torch.from_numpy(tokens), torch.from_numpy(label_indices), torch.from_numpy(labels.take(label_indices))

    def _collate_audio(self, examples: Sequence[Example], padded_length: int) -> Tensor:
        audio = torch.empty(len(examples), padded_length, pin_memory=self._pin_memory)
        # Filled through NumPy: a torch operator would start an OpenMP thread pool in each worker thread.
        for row, example in zip(audio.numpy(), examples, strict=True):
            row[: example.length] = render_window(example, self._read_audio, self._config)
            row[example.length :] = 0
        return audio

    def _collate_masks(
        self, examples: Sequence[Example], lengths: list[int], padded_length: int
    ) -> tuple[Tensor, Tensor] | None:
        is_enabled = self._config.masked_bins or self._config.masked_time
        if not is_enabled or not any(example.augmentation_strength for example in examples):
            return None
        bin_count = self._encoder.feature_bin_count
        samples_per_feature = self._encoder.samples_per_frame // self._encoder.features_per_frame
        frequency_masks = np.zeros((len(examples), bin_count, 1), bool)
        time_masks = np.zeros((len(examples), 1, padded_length // samples_per_feature), bool)
        for row, (example, length) in enumerate(zip(examples, lengths, strict=True)):
            frequency_mask, time_mask = draw_spec_augment_masks(
                example, bin_count, length // samples_per_feature, self._config
            )
            frequency_masks[row, :, 0] = frequency_mask
            time_masks[row, 0, : len(time_mask)] = time_mask
        return torch.from_numpy(frequency_masks), torch.from_numpy(time_masks)

    def _collate_ctc_targets(self, examples: Sequence[Example], lengths: list[int]) -> CtcTargets | None:
        if self._ctc_head is None:
            return None
        indices = self._ctc_head.character_to_index
        targets = []
        frame_counts = []
        for example, length in zip(examples, lengths, strict=True):
            text = join_texts([clip.text for clip in example.complete_clips])
            targets.append([indices[character] for character in text if character in indices])
            # The audio from the start of a truncated clip onwards has no label.
            end = next((segment.start for segment in example.segments if segment.end > example.length), length)
            frame_counts.append(max(1, end // self._encoder.samples_per_frame))
        padded_length = max(1, *map(len, targets))
        return CtcTargets(
            labels=torch.tensor([target + [BLANK] * (padded_length - len(target)) for target in targets]),
            label_counts=torch.tensor([len(target) for target in targets]),
            frame_counts=torch.tensor(frame_counts),
        )
