"""The `Backend` of a `ModelBundle` in torch."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from buzzasr.audio import Samples
from buzzasr.decoding.ctc_beam_search import TOP_K_CHARACTERS, CtcFrames
from buzzasr.decoding.ctc_scoring import UNKNOWN_CHARACTER_COST
from buzzasr.decoding.types import BLANK, IMPOSSIBLE_SCORE, DecodingOptions, Hypothesis
from buzzasr.decoding.word_timestamps import AlignmentInput
from buzzasr.errors import BuzzError
from buzzasr.inference.backend import Backend, BackendInfo, find_language_token
from buzzasr.inference.worker_pool import WorkerPool
from buzzasr.models.base import ModelBundle, pad_clips
from buzzasr.models.baselines import load_baseline
from buzzasr.models.device import Hardware
from buzzasr.models.invariance import use_invariant_cuda_kernels, use_single_thread
from buzzasr.models.kv_cache import CrossAttentionCache
from buzzasr.models.quantization import load_inference_bundle
from buzzasr.models.whisper.beam_search import build_prefixes, run_beam_search
from buzzasr.models.whisper.teacher_forcing import compute_attention_alignment_inputs, compute_decoder_scores
from buzzasr.tokenizer.whisper import MAX_TOKENS
from buzzasr.utils.arrays import Floats
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath

# A clip's window depends on its own length only, so its text does not depend on its batch.
INFERENCE_FRAME_MULTIPLE = 25
_MAX_BATCH_SIZE = 64
_MAX_CUDA_BATCH_SIZE = 256
_MAX_BATCH_BYTES = 2**28
_CPU_FRAMES_PER_ENCODER_PASS = 1500
_CUDA_FRAMES_PER_ENCODER_PASS = 24_000
# The STFT and the convolutions choose their kernels by batch size, so they always get this many clips, or else one.
_CUDA_FRONT_END_CLIPS = 8
# On a CPU, padding would change the summation order.
_CPU_CLIPS_PER_SCORING_PASS = 1
_GPU_CLIPS_PER_SCORING_PASS = 32


def load_torch_backend(model: StrPath, device: str, precision: str, allow_baselines: bool) -> Backend[Any]:
    """The torch implementation of `inference.backend.load_backend`."""
    baseline = load_baseline(model, device) if allow_baselines else None
    return baseline or TorchBackend.load(model, device, precision)


def create_worker_pool(hardware: Hardware) -> WorkerPool:
    """Return one worker for a GPU, and two for a CPU: one multiplies matrices while the other searches."""
    core_count = torch.get_num_threads()
    worker_count = min(2, core_count) if hardware.device.type == "cpu" else 1
    return WorkerPool(worker_count, core_count, torch.set_num_threads, torch.get_num_threads)


@contextmanager
def use_inference_mode(hardware: Hardware) -> Generator[None]:
    """Disable gradients, enable autocast and batch-invariant kernels, and raise `BuzzError` when out of memory."""
    with (
        torch.no_grad(),
        hardware.autocast(),
        hardware.translate_oom_errors(),
        use_invariant_cuda_kernels(hardware.device),
    ):
        yield


class TorchBackend:
    """Runs `bundle`, which must be on `hardware` and in eval mode. A clip's states are a frames x width tensor."""

    def __init__(self, bundle: ModelBundle, hardware: Hardware) -> None:
        self.bundle = bundle
        self.hardware = hardware
        self.ctc = TorchCtcBackend(bundle, hardware) if bundle.model.ctc_head else None
        self.info = BackendInfo(
            device_type=hardware.device.type,
            device_name=hardware.describe_device(),
            language_tokens=bundle.language_tokens,
            short_context=bundle.short_context,
            samples_per_frame=bundle.model.encoder.samples_per_frame,
            tokenizer=bundle.tokenizer,
            has_decoder=bundle.model.decoder is not None,
        )

    @classmethod
    def load(cls, model: StrPath, device: str = "auto", precision: str = "auto") -> TorchBackend:
        """Load `model` for inference only. `precision` is `auto` (int8 on x86 CPUs) or `full`."""
        if precision not in ("auto", "full"):
            raise BuzzError(f"There is no precision {precision!r}. Use auto or full.")
        hardware = Hardware.detect(device)
        bundle = load_inference_bundle(resolve_model_directory(model), hardware, allow_int8=precision == "auto")
        bundle.require_multilingual(str(model))
        if not bundle.can_transcribe:
            raise BuzzError(f"{model} is an encoder without a CTC head. Give it to `buzzasr train` as --base first.")
        return cls(bundle, hardware)

    def get_language_token(self, language: str) -> str | None:
        return find_language_token(self.info, language)

    def get_max_batch_sizes(self, sample_counts: Sequence[int], beam_size: int) -> list[int]:
        model = self.bundle.model
        # The KV caches dominate the memory use. Without a decoder, the encoder output does.
        position_values = 2 * model.decoder.layer_count * model.decoder.width if model.decoder else model.encoder.width
        position_bytes = position_values * self.hardware.compute_dtype.itemsize
        max_bytes = _MAX_BATCH_BYTES
        max_size = _MAX_BATCH_SIZE
        token_positions = 0
        if self.hardware.is_cuda:
            max_bytes = max(max_bytes, self.hardware.get_free_memory() // 3)
            max_size = _MAX_CUDA_BATCH_SIZE
            token_positions = beam_size * MAX_TOKENS
        position_counts = (self._count_window_frames(count) + token_positions for count in sample_counts)
        return [min(max_size, max_bytes // (count * position_bytes)) for count in position_counts]

    def encode(self, clips: Sequence[Samples]) -> list[Tensor]:
        encoder = self.bundle.model.encoder
        max_frames = _CUDA_FRAMES_PER_ENCODER_PASS if self.hardware.is_cuda else _CPU_FRAMES_PER_ENCODER_PASS
        states: list[Tensor] = []
        with use_inference_mode(self.hardware):
            for padded_count, group in groupby(clips, lambda clip: self._count_padded_frames(len(clip))):
                for pass_clips in batched(group, max(1, max_frames // padded_count), strict=False):
                    audio = self.hardware.to_device(pad_clips(pass_clips, padded_count * encoder.samples_per_frame))
                    frame_counts = [self._count_window_frames(len(clip)) for clip in pass_clips]
                    counts = torch.tensor(frame_counts)
                    rows = encoder.run_layers(self._run_front_end(audio, counts * encoder.samples_per_frame), counts)
                    states += [row[:count] for row, count in zip(rows, frame_counts, strict=True)]
        return states

    def offload_states(self, states: Tensor) -> Tensor:
        return states.cpu()

    def create_decoder(self, states: Sequence[Tensor]) -> TorchAttentionDecoder:
        return TorchAttentionDecoder(self.bundle, self.hardware, states)

    def create_worker_pool(self) -> WorkerPool:
        return create_worker_pool(self.hardware)

    def _count_window_frames(self, sample_count: int) -> int:
        encoder = self.bundle.model.encoder
        window_length = encoder.get_window_length(sample_count, self.bundle.short_context, INFERENCE_FRAME_MULTIPLE)
        return window_length // encoder.samples_per_frame

    def _count_padded_frames(self, sample_count: int) -> int:
        """A GPU needs large batches, so windows of similar lengths share a padded length, and are masked."""
        frame_count = self._count_window_frames(sample_count)
        return frame_count + (-frame_count % INFERENCE_FRAME_MULTIPLE if self.hardware.is_cuda else 0)

    def _run_front_end(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map clips x samples to clips x frames x width. `lengths` are those of the windows."""
        clip_count = _CUDA_FRONT_END_CLIPS if audio.is_cuda else 1
        padded = F.pad(audio, (0, 0, 0, -len(audio) % clip_count))
        lengths = F.pad(lengths, (0, len(padded) - len(audio)), value=audio.shape[1])
        embed_audio = self.bundle.model.encoder.embed_audio
        with use_single_thread(audio.device):
            parts = list(map(embed_audio, padded.split(clip_count), lengths.split(clip_count), strict=True))
        return torch.cat(parts)[: len(audio)]


class TorchCtcBackend:
    """Implements `CtcBackend`. Only reduced results are copied to the host, never all the posteriors."""

    def __init__(self, bundle: ModelBundle, hardware: Hardware) -> None:
        self._head = bundle.model.require_ctc_head()
        self._hardware = hardware
        self.characters = self._head.characters
        self.lm = bundle.lm
        self.weights = bundle.decoding_weights

    def compute_frames(self, states: Sequence[Tensor]) -> list[CtcFrames]:
        clip_tensors = []
        with use_inference_mode(self._hardware), use_single_thread(self._hardware.device):
            for clip_states in states:
                log_probs = self._head(clip_states.to(self._hardware.device))
                top_k = log_probs[:, BLANK + 1 :].topk(min(TOP_K_CHARACTERS, len(self.characters)))
                clip_tensors.append((log_probs[:, BLANK].clone(), top_k.indices, top_k.values))
            frame_counts = [len(clip_states) for clip_states in states]
            # One transfer to the host for each field.
            fields = [torch.cat(tensors).cpu().split(frame_counts) for tensors in zip(*clip_tensors, strict=True)]
        return [
            CtcFrames.from_top_k(blank_log_probs.numpy(), indices.numpy() + BLANK + 1, log_probs.numpy())
            for blank_log_probs, indices, log_probs in zip(*fields, strict=True)
        ]

    def score_texts(self, states: Sequence[Tensor], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        scores: dict[int, Floats] = {}
        with use_inference_mode(self._hardware):
            for group in _split_into_passes(texts, self._hardware):
                group_states = [states[index] for index in group]
                group_scores = self._compute_scores(group_states, [texts[index] for index in group])
                scores.update(zip(group, group_scores, strict=True))
        return scores

    def compute_alignment_inputs(
        self, states: Sequence[Tensor], texts: Mapping[int, str], frame_counts: Sequence[int]
    ) -> list[AlignmentInput]:
        inputs = []
        with use_inference_mode(self._hardware):
            for group in _split_into_passes(texts, self._hardware):
                group_states = [states[index][: frame_counts[index]] for index in group]
                log_probs, targets = self._gather_log_probs(group_states, [[texts[index]] for index in group])
                for index, clip_log_probs, target in zip(group, log_probs.cpu().unbind(dim=1), targets, strict=True):
                    frame_scores = clip_log_probs[: frame_counts[index]].numpy()
                    inputs.append(AlignmentInput(texts[index], frame_scores, target, np.arange(len(target))))
        return inputs

    def _compute_scores(self, states: list[Tensor], text_lists: list[list[str]]) -> list[Floats]:
        log_probs, targets = self._gather_log_probs(states, text_lists)
        # MPS has no CTC loss.
        log_probs = log_probs.cpu() if log_probs.is_mps else log_probs
        clip_indices = [index for index, texts in enumerate(text_lists) for _ in texts]
        labels = [column for target in targets for column in target]
        losses = F.ctc_loss(
            log_probs[:, clip_indices],
            torch.tensor(labels, dtype=torch.long, device=log_probs.device),
            torch.tensor([len(states[index]) for index in clip_indices]),
            torch.tensor([len(target) for target in targets]),
            reduction="none",
        )
        scores = (-losses).clamp(min=IMPOSSIBLE_SCORE).cpu()
        return [clip_scores.numpy() for clip_scores in scores.split([len(texts) for texts in text_lists])]

    def _gather_log_probs(self, states: list[Tensor], text_lists: list[list[str]]) -> tuple[Tensor, list[list[int]]]:
        """Return padded frames x clips x columns log probabilities, and each text as columns of its clip.

        A clip's columns are the blank and the characters of its texts.
        """
        alphabets = [sorted(set().union(*texts)) for texts in text_lists]
        head_columns = np.full((len(alphabets), 1 + max(map(len, alphabets))), BLANK)
        character_to_index = self._head.character_to_index
        targets = []
        for columns, alphabet, texts in zip(head_columns, alphabets, text_lists, strict=True):
            # Column -1 is for a character that the head lacks.
            columns[1 : 1 + len(alphabet)] = [character_to_index.get(character, -1) for character in alphabet]
            column_by_character = {character: column for column, character in enumerate(alphabet, BLANK + 1)}
            targets += [[column_by_character[character] for character in text] for text in texts]
        device = self._hardware.device
        tables = []
        with use_single_thread(device):
            for clip_states, clip_columns in zip(states, torch.from_numpy(head_columns).to(device), strict=True):
                log_probs = self._head(clip_states.to(device))
                unknown = log_probs[:, BLANK + 1 :].logsumexp(dim=1, keepdim=True) - UNKNOWN_CHARACTER_COST
                tables.append(torch.cat([log_probs, unknown], dim=1)[:, clip_columns])
        return pad_sequence(tables), targets


class TorchAttentionDecoder:
    """Implements `AttentionDecoder`. The cross-attention cache is computed on demand, and only for the clips needed."""

    def __init__(self, bundle: ModelBundle, hardware: Hardware, states: Sequence[Tensor]) -> None:
        self._bundle = bundle
        self._hardware = hardware
        self._decoder = bundle.model.require_decoder()
        self._states = [clip_states.to(hardware.device) for clip_states in states]
        self._batch_cache: CrossAttentionCache | None = None

    def compute_language_probabilities(self) -> list[dict[str, float]]:
        tokenizer = self._bundle.require_tokenizer()
        with use_inference_mode(self._hardware):
            start_ids = torch.full((len(self._states), 1), tokenizer.start_id, device=self._hardware.device)
            logits = self._decoder.compute_logits(self._decoder(start_ids, self._get_batch_cache())[:, 0])
            columns = self._decoder.token_id_to_index[list(tokenizer.language_ids.values())]
            probabilities = logits[:, columns].float().softmax(dim=-1).tolist()
        return [dict(zip(tokenizer.language_ids, row, strict=True)) for row in probabilities]

    def generate_hypotheses(self, language_tokens: Sequence[str], options: DecodingOptions) -> list[Hypothesis]:
        with use_inference_mode(self._hardware):
            prefixes = build_prefixes(self._bundle, language_tokens)
            return run_beam_search(self._bundle, self._get_batch_cache(), prefixes, options)

    def score_texts(self, language_tokens: Sequence[str], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        scores: dict[int, Floats] = {}
        with use_inference_mode(self._hardware):
            prefixes = build_prefixes(self._bundle, language_tokens).tolist()
            for group in _split_into_passes(texts, self._hardware):
                group_prefixes = [prefixes[index] for index in group]
                text_lists = [texts[index] for index in group]
                cache = self._select_cache(group)
                group_scores = compute_decoder_scores(self._bundle, cache, group_prefixes, text_lists)
                scores.update(zip(group, group_scores, strict=True))
        return scores

    def compute_alignment_inputs(
        self, language_tokens: Sequence[str], texts: Mapping[int, str], frame_counts: Sequence[int]
    ) -> list[AlignmentInput]:
        inputs = []
        with use_inference_mode(self._hardware):
            for group in _split_into_passes(texts, self._hardware):
                inputs += compute_attention_alignment_inputs(
                    self._bundle,
                    self._select_cache(group),
                    build_prefixes(self._bundle, [language_tokens[index] for index in group]),
                    [texts[index] for index in group],
                    window_frame_counts=[len(self._states[index]) for index in group],
                    audio_frame_counts=[frame_counts[index] for index in group],
                )
        return inputs

    def _get_batch_cache(self) -> CrossAttentionCache:
        self._batch_cache = self._batch_cache or self._decoder.compute_cross_attention_cache(self._states)
        return self._batch_cache

    def _select_cache(self, clip_indices: Sequence[int]) -> CrossAttentionCache:
        if self._batch_cache:
            return self._batch_cache.select_clips(clip_indices)
        return self._decoder.compute_cross_attention_cache([self._states[index] for index in clip_indices])


def _split_into_passes(clip_indices: Iterable[int], hardware: Hardware) -> Iterator[tuple[int, ...]]:
    """Group the clips whose texts are padded into one forward pass."""
    clip_count = _CPU_CLIPS_PER_SCORING_PASS if hardware.device.type == "cpu" else _GPU_CLIPS_PER_SCORING_PASS
    return batched(clip_indices, clip_count, strict=False)
