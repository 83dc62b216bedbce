"""Kernels whose result for a clip depends on neither its batch nor the thread count.

BLAS libraries choose a summation order from the shape and the thread count. The last bits that differ are amplified by
int8 and bfloat16 rounding until a near tie between two tokens flips.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# CUDA kernels take another path for rows that are not aligned in memory.
_COLUMN_MULTIPLE = 64

# With fewer queries, the CPU attention kernel's per-thread buffers differ in alignment, and MKL's sums depend on it.
_MIN_PARALLEL_QUERIES = 32

# The cuBLAS and attention settings are process-wide.
_cuda_settings_lock = threading.RLock()


@contextmanager
def use_single_thread(device: torch.device) -> Iterator[None]:
    """Limit torch to one CPU thread, for the small fraction of work that runs on BLAS or FFT kernels."""
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or thread_count == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def use_invariant_cuda_kernels(device: torch.device) -> Iterator[None]:
    """Disable split-K matrix products, and the attention kernels that split the keys when a batch is small."""
    if device.type != "cuda" or torch.version.hip:
        yield
        return
    matmul = torch.backends.cuda.matmul
    names = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    with _cuda_settings_lock, sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        previous_library = torch.backends.cuda.preferred_blas_library()
        previous_settings = {name: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in names}
        try:
            torch.backends.cuda.preferred_blas_library("cublaslt")
            for name in names:
                setattr(matmul, name, (False, False))
            yield
        finally:
            for name, setting in previous_settings.items():
                setattr(matmul, name, setting)
            torch.backends.cuda.preferred_blas_library(previous_library)


def use_invariant_attention(queries: Tensor) -> AbstractContextManager[None]:
    """Use one CPU thread in inference if `queries` (clips x heads x frames x head_dim) are few."""
    is_parallel = torch.is_grad_enabled() or queries.shape[2] >= _MIN_PARALLEL_QUERIES
    return nullcontext() if is_parallel else use_single_thread(queries.device)


def disable_gemv(model: nn.Module) -> None:
    """Make each linear layer give a single row the result that it has in a batch."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            # Not the bound method: a reference cycle would keep the weights on the GPU after the model is dropped.
            project = partial(F.linear, weight=module.weight, bias=module.bias)
            module.forward = partial(_project_without_gemv, project)  # type: ignore[method-assign]


def _project_without_gemv(project: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """Duplicate a single row, which would otherwise get a matrix-vector kernel with another summation order."""
    if states.numel() != states.shape[-1]:
        return project(states)
    return project(torch.cat([states, states]))[:1]


@dataclass(frozen=True)
class PackedMatrix:
    """A float32 matrix in oneDNN's blocked layout, whose kernel sums each row in one order at any row count."""

    packed: Tensor

    @classmethod
    def from_weight(cls, weight: Tensor) -> PackedMatrix:
        return cls(torch.ops.mkldnn._reorder_linear_weight(weight.detach().float(), None))

    def __call__(self, states: Tensor) -> Tensor:
        return _project_without_gemv(self._multiply, states)

    def _multiply(self, states: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(states.float(), self.packed, None, "none", [], "")
        return product


def create_aligned_projection(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the product with `weight`, computed with its rows padded to a multiple of 64."""
    row_count = len(weight)
    padded = F.pad(weight, (0, 0, 0, -row_count % _COLUMN_MULTIPLE))
    return lambda states: _project_without_gemv(partial(F.linear, weight=padded), states)[..., :row_count]


def compute_log_softmax(logits: Tensor) -> Tensor:
    """On CUDA, the summation order of a row depends on its alignment, so rows are padded to one alignment."""
    if not logits.is_cuda:
        return logits.log_softmax(dim=-1)
    column_count = logits.shape[-1]
    padded = F.pad(logits, (0, -column_count % _COLUMN_MULTIPLE), value=-torch.inf)
    return padded.log_softmax(dim=-1)[..., :column_count]
