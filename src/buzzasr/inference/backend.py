"""The interface between the decoding driver and a model's runtime.

Arrays cross it as NumPy arrays. `States`, the encoder output of one clip, is opaque: the driver only passes it back.
A language token is the model's own code for a language.
"""

import ctypes
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from buzzasr.audio import Samples
from buzzasr.decoding.ctc_beam_search import CtcFrames
from buzzasr.decoding.types import DecodingOptions, Hypothesis, RescoringWeights
from buzzasr.decoding.word_timestamps import AlignmentInput
from buzzasr.errors import BuzzError
from buzzasr.inference.worker_pool import WorkerPool
from buzzasr.lm.ngram import NgramLM
from buzzasr.storage.model_info import INFO_FILE, is_onnx_export
from buzzasr.text.languages import find_language
from buzzasr.tokenizer.whisper import WhisperTokenizer
from buzzasr.utils.arrays import Floats
from buzzasr.utils.extras import require_torch
from buzzasr.utils.hub import resolve_model_directory
from buzzasr.utils.io import StrPath
from buzzasr.utils.logging import log

if TYPE_CHECKING:
    from buzzasr.models.device import Hardware

_ROCM_DEVICE = Path("/dev/kfd")


@dataclass(frozen=True)
class BackendInfo:
    device_type: str
    """`cpu`, `cuda` or `mps`."""
    device_name: str
    language_tokens: Mapping[str, str] = field(default_factory=dict)
    """The token of each language that the model was trained on, the main language first."""
    short_context: bool = False
    """Whether the model was trained on windows under 30 s."""
    samples_per_frame: int = 320
    tokenizer: WhisperTokenizer | None = None
    has_decoder: bool = True
    is_baseline: bool = False
    """A third-party model. It splits long audio itself, and has no word timestamps or language detection."""


class CtcBackend[States](Protocol):
    """A CTC head, with the LM and the weights that were tuned for it. Mapping keys are indices into `states`."""

    characters: str
    lm: NgramLM | None
    weights: RescoringWeights

    def compute_frames(self, states: Sequence[States]) -> list[CtcFrames]:
        """Return the top-k posteriors of each clip."""

    def score_texts(self, states: Sequence[States], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        """Return the log probability of each text, summed over all alignments."""

    def compute_alignment_inputs(
        self, states: Sequence[States], texts: Mapping[int, str], frame_counts: Sequence[int]
    ) -> list[AlignmentInput]:
        """Return the posteriors for aligning each of `texts` to the first `frame_counts[index]` frames."""


class AttentionDecoder(Protocol):
    """A decoder bound to one batch, whose cross-attention cache its calls share.

    Sequences have one element for each clip of the batch, and mapping keys are indices into it.
    """

    def compute_language_probabilities(self) -> list[dict[str, float]]:
        """Return each clip's probability of each language token."""

    def generate_hypotheses(self, language_tokens: Sequence[str], options: DecodingOptions) -> list[Hypothesis]:
        """Run greedy decoding or beam search."""

    def score_texts(self, language_tokens: Sequence[str], texts: Mapping[int, list[str]]) -> dict[int, Floats]:
        """Return the log probability of each text, by teacher forcing."""

    def compute_alignment_inputs(
        self, language_tokens: Sequence[str], texts: Mapping[int, str], frame_counts: Sequence[int]
    ) -> list[AlignmentInput]:
        """Return the cross-attention scores for aligning each of `texts` to the first `frame_counts[index]` frames."""


class Backend[States](Protocol):
    """A loaded model, with a CTC head, an attention decoder or both."""

    @property
    def info(self) -> BackendInfo: ...

    @property
    def ctc(self) -> CtcBackend[States] | None: ...

    def get_language_token(self, language: str) -> str | None:
        """Return the token of `language` or of its proxy, or None if one must be detected from the audio."""

    def get_max_batch_sizes(self, sample_counts: Sequence[int], beam_size: int) -> list[int]:
        """Return how many clips of each of `sample_counts` fit in memory together."""

    def encode(self, clips: Sequence[Samples]) -> list[States]:
        """Run the encoder on a batch. A clip's result does not depend on the other clips."""

    def offload_states(self, states: States) -> States:
        """Move `states` to host memory. Every method accepts the result."""

    def create_decoder(self, states: Sequence[States]) -> AttentionDecoder:
        """Called only if `info.has_decoder`. Nothing is computed until the decoder is used."""

    def create_worker_pool(self) -> WorkerPool:
        """Return a pool with as many workers as should run this model concurrently."""


def load_backend(
    model: StrPath,
    device: str = "auto",
    precision: str = "auto",
    allow_baselines: bool = False,
    options: DecodingOptions | None = None,
) -> Backend[Any]:
    """Load `model`, a directory or a Hub name. With `allow_baselines`, third-party architectures are accepted too.

    With `options`, the result is the fastest backend for them, and may support no others.
    """
    # This module alone imports models/ from this layer, and only on demand: most of it imports torch.
    from buzzasr.inference.onnx_backend import OnnxBackend
    from buzzasr.inference.onnx_cache import load_cached_backend

    if precision not in ("auto", "full"):
        raise BuzzError(f"There is no precision {precision!r}. Use auto or full.")
    # A baseline's weights are downloaded by transformers.
    directory = resolve_model_directory(model, weights=not allow_baselines)
    if allow_baselines and (directory / INFO_FILE).is_file():
        directory = resolve_model_directory(model)
    if is_onnx_export(directory):
        if device != "auto" and _detect_gpu(device):
            log.info("%s is an ONNX export, so it runs on the CPU.", model)
        return OnnxBackend.load_export(directory, _count_cpu_threads())
    require_torch(f"{model} is not an ONNX export, so running it")
    if options and precision == "auto" and not _detect_gpu(device):
        backend = load_cached_backend(directory, options, _count_cpu_threads(), _write_graphs)
        if backend:
            return backend
    from buzzasr.models.torch_backend import load_torch_backend

    return load_torch_backend(model, device, precision, allow_baselines)


def find_language_token(info: BackendInfo, language: str) -> str | None:
    """Implement `Backend.get_language_token`."""
    if token := info.language_tokens.get(language):
        return token
    candidates = find_language(language).token_candidates
    # A CTC head is not conditioned on the language. Its token serves to rank models by Whisper's detection.
    if not info.tokenizer:
        return next(iter(candidates), language)
    return next((token for token in candidates if token in info.tokenizer.language_ids), None)


def create_shared_worker_pool(device: str) -> WorkerPool:
    """Return a pool for any number of models on `device`, whichever their backends."""
    if gpu := _detect_gpu(device):
        from buzzasr.models.torch_backend import create_worker_pool

        return create_worker_pool(gpu)

    def set_torch_thread_count(thread_count: int) -> None:
        # Not `torch`: another thread may be importing it.
        if "buzzasr.models.torch_backend" in sys.modules:
            import_module("torch").set_num_threads(thread_count)

    core_count = _count_cpu_threads()
    return WorkerPool(min(2, core_count), core_count, set_torch_thread_count)


def get_free_memory(device: str) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    import psutil

    from buzzasr.models.host import get_memory_headroom

    if gpu := _detect_gpu(device):
        return gpu.get_free_memory()
    return int(min(psutil.virtual_memory().available, get_memory_headroom()))


def _detect_gpu(device: str) -> Hardware | None:
    """Return the GPU that `device` selects, or None for the CPU. torch is imported only if there may be one."""
    if device == "cpu" or (device == "auto" and not (find_spec("torch") and _has_gpu_driver())):
        return None
    require_torch(f"--device {device}")
    from buzzasr.models.device import Hardware

    hardware = Hardware.detect(device)
    return None if hardware.device.type == "cpu" else hardware


def _has_gpu_driver() -> bool:
    if sys.platform == "darwin" or _ROCM_DEVICE.exists():
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _count_cpu_threads() -> int:
    """Follow `OMP_NUM_THREADS`, as torch does. Without it, count the physical cores that this process may use."""
    import psutil

    from buzzasr.models.host import get_cpu_quota

    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting):
        return int(setting)
    return math.ceil(min(psutil.cpu_count(logical=False) or math.inf, os.process_cpu_count() or 1, get_cpu_quota()))


def _write_graphs(model_directory: Path, directory: Path) -> int:
    from buzzasr.models.onnx_graphs.writing import write_cached_graphs

    return write_cached_graphs(model_directory, directory)
