"""The interfaces that every model family implements, and the model and bundle that are built from them."""

import copy
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from buzzasr import models
from buzzasr.audio import Samples
from buzzasr.decoding.types import BLANK, RescoringWeights
from buzzasr.errors import BuzzError
from buzzasr.lm.ngram import NgramLM
from buzzasr.models.device import Hardware
from buzzasr.models.kv_cache import CrossAttentionCache, KvCache
from buzzasr.storage.model_info import ModelInfo
from buzzasr.storage.schemas import TrainingRunRecord
from buzzasr.tokenizer.whisper import WhisperTokenizer

type ParameterGroup = Literal["encoder", "decoder", "embedding", "head"]
type SpecAugmentMasks = tuple[Tensor, Tensor]
"""Boolean: clips x bins x 1, and clips x 1 x feature frames."""


@dataclass(frozen=True)
class LayerOptions:
    """How transformer layers run in training mode."""

    dropout: float = 0.0
    gradient_checkpointing: bool = False
    compile_forward: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] | None = None
    """Maps a layer class's `forward` to its compiled version. It is called for every layer call, so must cache."""

    def run_layer(self, layer: nn.Module, *arguments: object, forward: Callable[..., Tensor] | None = None) -> Tensor:
        """Call `forward`, or that of the class, with `layer`, `arguments` and the dropout probability."""
        forward = forward or type(layer).forward
        if not layer.training:
            return forward(layer, *arguments, 0.0)
        if self.compile_forward:
            forward = self.compile_forward(forward)
        if not self.gradient_checkpointing:
            return forward(layer, *arguments, self.dropout)
        states: Tensor = checkpoint(forward, layer, *arguments, self.dropout, use_reentrant=False)
        return states


class SpeechEncoder(nn.Module, ABC):
    """Maps audio to one state for each frame. A clip's states do not depend on the other clips in its batch.

    A clip is zero-padded to its window (`get_window_length`), which the encoder attends to. Padding beyond the window
    is masked. Lengths are int64 tensors on the CPU, so that reading them does not synchronise with the device.
    """

    model_type: str
    width: int
    samples_per_frame: int
    feature_bin_count: int
    features_per_frame: int
    layer_options = LayerOptions()

    def forward(
        self, audio: Tensor, lengths: Tensor, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> tuple[Tensor, Tensor]:
        """Encode `audio` (clips x samples), given each clip's window length in samples.

        Returns the states (clips x frames x width) and each clip's frame count. Later frames hold arbitrary values.
        """
        frame_counts = lengths // self.samples_per_frame
        return self.run_layers(self.embed_audio(audio, lengths, spec_augment_masks), frame_counts), frame_counts

    @abstractmethod
    def get_window_length(self, sample_count: int, short_context: bool, frame_multiple: int) -> int:
        """Return the number of samples to which a clip is padded. `frame_multiple` limits the distinct shapes."""

    @abstractmethod
    def embed_audio(
        self, audio: Tensor, lengths: Tensor | None = None, spec_augment_masks: SpecAugmentMasks | None = None
    ) -> Tensor:
        """Run the front end: clips x samples to clips x frames x width. Without `lengths`, no clip is padded."""

    @abstractmethod
    def run_layers(self, states: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """Run the layers on the output of `embed_audio`. Without `frame_counts`, no clip is padded."""

    @abstractmethod
    def freeze_front_end(self) -> None:
        """Exclude the parameters of `embed_audio` from training."""

    def get_layers(self) -> nn.ModuleList:
        """Return the list from which training may delete the top layers. It is empty if the encoder needs them all."""
        return nn.ModuleList()


class StateProvider(Protocol):
    def get_states(self, samples: Samples) -> Tensor:
        """Return a frozen encoder's output for one window: frames x width."""


class TextDecoder(nn.Module, ABC):
    """An attention decoder whose tied embedding has rows only for the active tokens: those that it can generate."""

    width: int
    layer_count: int
    head_count: int
    active_token_ids: Tensor
    """The token id of each embedding row, and so of each logit column."""
    token_id_to_index: Tensor
    """The inverse of `active_token_ids`, with -1 for an inactive token."""
    output_projection: Callable[[Tensor], Tensor] | None = None
    """For inference, a faster equivalent of the product with the embedding."""
    layer_options = LayerOptions()

    @property
    @abstractmethod
    def embedding(self) -> nn.Parameter:
        """Active tokens x width."""

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        cross_attention: CrossAttentionCache,
        kv_cache: KvCache | None = None,
        ancestors: Tensor | None = None,
        cross_attention_inputs: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the states (rows x tokens x width) for token ids (rows x tokens).

        Consecutive rows may share a clip of `cross_attention`. With `ancestors` (rows x tokens x tokens), each row is
        a prefix tree in which a token attends only to the tokens that it marks. Each layer appends the input of its
        cross-attention to `cross_attention_inputs`.
        """

    def compute_logits(self, states: Tensor) -> Tensor:
        """Map ... x width to ... x active tokens."""
        return self.output_projection(states) if self.output_projection else F.linear(states, self.embedding)

    @abstractmethod
    def project_encoder_states(self, states: Tensor, frame_counts: Tensor | None = None) -> CrossAttentionCache:
        """Return the keys and values of a batch (clips x frames x width), masked beyond `frame_counts`."""

    @abstractmethod
    def compute_cross_attention_cache(self, clips: Sequence[Tensor]) -> CrossAttentionCache:
        """Return the keys and values of `clips` (each frames x width), in a layout that is bitwise batch-invariant."""

    @abstractmethod
    def project_cross_attention_queries(self, layer_index: int, inputs: Tensor) -> Tensor:
        """Map an entry of `cross_attention_inputs` to that layer's queries: rows x heads x tokens x head_dim."""

    @abstractmethod
    def get_full_embedding(self) -> Tensor:
        """Return vocabulary size x width, on the CPU. An inactive token gets a row that never scores highest."""

    @abstractmethod
    def replace_embedding(self, full_embedding: Tensor, active_token_ids: Sequence[int]) -> Self:
        """Return a new decoder with those rows of `full_embedding`. Its other weights share storage with this one."""


class CtcHead(nn.Module):
    """A character-level CTC head. Symbol 0 is the blank, and symbol n is `characters[n - 1]`."""

    def __init__(self, characters: str, width: int) -> None:
        super().__init__()
        self.characters = characters
        self.character_to_index = {character: index for index, character in enumerate(characters, BLANK + 1)}
        self.linear = nn.Linear(width, 1 + len(characters))

    def forward(self, states: Tensor) -> Tensor:
        """Map ... x frames x width to float32 log probabilities, ... x frames x symbols."""
        logits: Tensor = self.linear(states)
        return logits.float().log_softmax(dim=-1)


@dataclass(frozen=True)
class AsrOutput:
    frame_counts: Tensor
    ctc_log_probs: Tensor | None
    """Clips x frames x CTC symbols."""
    decoder_logits: Tensor | None


class AsrModel(nn.Module):
    """An encoder with a CTC head, an attention decoder, or both.

    Methods that return a new model share tensor storage with this one, so they need no memory for weights. This model
    keeps its structure, but its values change when the new one is trained.
    """

    def __init__(self, encoder: SpeechEncoder, ctc_head: CtcHead | None, decoder: TextDecoder | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        # Checkpoints store the CTC head's parameters under "head.".
        self.head = ctc_head
        self.train(encoder.training)

    @property
    def ctc_head(self) -> CtcHead | None:
        return self.head

    @property
    def family(self) -> ModelFamily:
        return _families[self.encoder.model_type]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def set_layer_options(self, options: LayerOptions) -> None:
        self.encoder.layer_options = options
        if self.decoder:
            self.decoder.layer_options = options

    def require_ctc_head(self) -> CtcHead:
        assert self.head, "The model has no CTC head."
        return self.head

    def require_decoder(self) -> TextDecoder:
        assert self.decoder, "The model has no decoder."
        return self.decoder

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        tokens: Tensor | None = None,
        label_indices: Tensor | None = None,
        spec_augment_masks: SpecAugmentMasks | None = None,
    ) -> AsrOutput:
        """Run every part of the model. See `SpeechEncoder.forward` and `compute_decoder_logits` for the arguments."""
        states, frame_counts = self.encoder(audio, lengths, spec_augment_masks)
        decoder_logits = None
        if self.decoder and tokens is not None:
            decoder_logits = self.compute_decoder_logits(tokens, states, frame_counts, label_indices)
        return AsrOutput(frame_counts, self.head(states) if self.head else None, decoder_logits)

    def compute_decoder_logits(
        self,
        tokens: Tensor,
        encoder_states: Tensor,
        frame_counts: Tensor | None = None,
        label_indices: Tensor | None = None,
    ) -> Tensor:
        """Return the teacher-forced logits for `tokens` (rows x tokens): rows x tokens x active tokens.

        With `label_indices`, which index the flattened `tokens`, the result is len(label_indices) x active tokens.
        """
        decoder = self.require_decoder()
        states = decoder(tokens, decoder.project_encoder_states(encoder_states, frame_counts))
        if label_indices is not None:
            states = states.flatten(0, 1).index_select(0, label_indices)
        return decoder.compute_logits(states)

    def replace_ctc_head(self, ctc_head: CtcHead | None) -> AsrModel:
        """Return a new model with `ctc_head`, which is moved to this model's device."""
        decoder = self.decoder and copy_modules(self.decoder)
        return AsrModel(copy_modules(self.encoder), ctc_head and ctc_head.to(self.device), decoder)

    def replace_decoder(self, decoder: TextDecoder) -> AsrModel:
        return AsrModel(copy_modules(self.encoder), self.head and copy_modules(self.head), decoder)


@dataclass(frozen=True)
class ModelBundle:
    """Everything in a model directory that recognition needs."""

    model: AsrModel
    tokenizer: WhisperTokenizer | None = None
    """The decoder's tokenizer."""
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    language_tokens: Mapping[str, str] = field(default_factory=dict)
    """The model's token for each language that it was trained on, the main language first."""
    short_context: bool = False
    """Whether the model was trained on windows under 30 s."""
    lm: NgramLM | None = None
    decoding_weights: RescoringWeights = field(default_factory=RescoringWeights)
    training_runs: Sequence[TrainingRunRecord] = ()
    """The base, data and licences of each run that produced the weights, the earliest first."""

    @property
    def suppressed_token_ids(self) -> list[int]:
        return list(self.generation_config.get("suppress_tokens") or [])

    def get_only_language_token(self) -> str | None:
        """Return the language token if the model was trained with exactly one."""
        tokens = set(self.language_tokens.values())
        return tokens.pop() if len(tokens) == 1 else None

    def require_multilingual(self, model_name: str) -> None:
        is_multilingual = self.generation_config.get("is_multilingual") is not False
        if self.tokenizer and not (self.tokenizer.language_ids and is_multilingual):
            raise BuzzError(f"{model_name} is English-only. Use a multilingual Whisper, such as openai/whisper-small.")

    @property
    def can_transcribe(self) -> bool:
        """False for a self-supervised encoder, which has neither a CTC head nor a decoder."""
        return bool(self.model.ctc_head or self.model.decoder)

    def require_tokenizer(self) -> WhisperTokenizer:
        assert self.tokenizer, "The model has no tokenizer."
        return self.tokenizer


class ModelFamily(ABC):
    """The operations that depend on a model's architecture. A subpackage of `models` registers each family."""

    model_type: str
    """The value of `model_type` in `config.json`."""
    display_name: str
    lora_target_modules: Sequence[str]
    """The attribute names of the linear layers that get LoRA adapters."""
    training_defaults: Mapping[str, object] = {}
    """Training settings that replace the general defaults."""

    @abstractmethod
    def load(self, directory: Path, info: ModelInfo | None, keep_stored_dtype: bool) -> ModelBundle:
        """Load the encoder and any decoder and tokenizer. `load_bundle` adds the rest, and defines the arguments."""

    @abstractmethod
    def save(self, bundle: ModelBundle, directory: Path, dtype: torch.dtype) -> None:
        """Write the files that `load` reads, with the weights in `dtype`."""

    @abstractmethod
    def is_trained_with_lora(self, parameter_name: str) -> bool:
        """Return whether a parameter is still trained in full when the model has LoRA adapters."""

    @abstractmethod
    def estimate_activation_bytes(self, model: AsrModel, hardware: Hardware, gradient_checkpointing: bool) -> int:
        """Return the memory that a training step needs for the activations of one 30 s window."""

    def get_parameter_group(self, parameter_name: str) -> ParameterGroup:
        """Return the group that sets a parameter's learning rate."""
        if parameter_name.startswith(("head.", "encoder.adapter.")):
            return "head"
        return "encoder" if parameter_name.startswith("encoder.") else "decoder"


_families: dict[str, ModelFamily] = {}


def register_model_family(family: ModelFamily) -> None:
    _families[family.model_type] = family


def list_model_families() -> list[ModelFamily]:
    """Import every subpackage of `models`, each of which registers its family, and return all families."""
    for module in pkgutil.iter_modules(models.__path__, f"{models.__name__}."):
        if module.ispkg:
            import_module(module.name)
    return list(_families.values())


def get_model_family(model_type: str | None) -> ModelFamily | None:
    return next((family for family in list_model_families() if family.model_type == model_type), None)


def copy_modules[Module: nn.Module](module: Module) -> Module:
    """Return a copy of `module` with new submodules and `Parameter` objects, which share their tensors' storage."""
    memo: dict[int, Tensor] = {id(buffer): buffer for buffer in module.buffers()}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    return copy.deepcopy(module, memo)


def pad_clips(clips: Sequence[Samples], sample_count: int) -> Tensor:
    """Return `clips` as clips x `sample_count`, padded with zeros."""
    batch = torch.zeros(len(clips), sample_count)
    for row, clip in zip(batch.numpy(), clips, strict=True):
        row[: len(clip)] = clip
    return batch
