"""Select the compute device, and query its precision and memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from buzzasr.errors import BuzzError
from buzzasr.models.host import get_cpu_quota, get_memory_headroom
from buzzasr.utils.logging import log

GB = 2**30

# The largest Whisper whose full fine-tuning fits, by the GPU's memory.
_WHISPER_SIZE_BY_MEMORY = ((38 * GB, "large-v3"), (20 * GB, "large-v3-turbo"), (7 * GB, "small"), (0, "base"))
# The usable memory of a card that is sold as 16 GB.
_MIN_MEMORY_FOR_LARGE_LORA = 14 * GB


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16_on_cpu: bool = False
    """Whether to use bfloat16 on a CPU that has instructions for it. Only training does; inference uses int8."""

    @classmethod
    def detect(cls, name: str = "auto") -> Hardware:
        """Return the device `name`. "auto" selects the first that works of CUDA, MPS and the CPU."""
        availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        names = [device_type for device_type, is_available in availability.items() if is_available]
        names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if name not in ("auto", *names):
            raise BuzzError(f"This machine has no device {name!r}. Use one of: auto, {', '.join(names)}.")
        _limit_threads_to_cpu_quota()
        device = torch.device(names[0] if name == "auto" else name)
        if device.type == "cuda" and (problem := _probe_cuda_device(device)):
            if name != "auto":
                raise BuzzError(f"{problem} Or give --device cpu.")
            log.warning("%s Using the CPU.", problem)
            device = torch.device("cpu")
        return cls(device)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def compute_dtype(self) -> torch.dtype:
        if self.is_cuda:
            return torch.bfloat16 if torch.cuda.get_device_capability(self.device) >= (8, 0) else torch.float16
        is_requested = self.bfloat16_on_cpu and self.device.type == "cpu"
        return torch.bfloat16 if is_requested and torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32

    @property
    def is_mixed_precision(self) -> bool:
        return self.compute_dtype != torch.float32

    def autocast(self) -> torch.autocast:
        dtype = self.compute_dtype if self.is_mixed_precision else None
        return torch.autocast("cuda" if self.is_cuda else "cpu", dtype, enabled=self.is_mixed_precision)

    def get_free_memory(self) -> int:
        """Return the bytes that this process can still allocate on the device."""
        if self.is_cuda:
            free, total = torch.cuda.mem_get_info(self.device)
            # Set by torch.cuda.set_per_process_memory_fraction, or in PYTORCH_ALLOC_CONF.
            limit = int(total * torch.cuda.get_per_process_memory_fraction(self.device.index))
            return min(limit, free + torch.cuda.memory_reserved(self.device)) - torch.cuda.memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return int(min(psutil.virtual_memory().available, get_memory_headroom()))

    def choose_default_base(self, allow_lora: bool) -> str:
        """Return the largest base model that the device can train, with LoRA if `allow_lora`."""
        if self.device.type == "cpu":
            return "openai/whisper-tiny"
        # By total memory, so that a repeated command picks the same base whatever else is running.
        if self.is_cuda:
            memory = torch.cuda.get_device_properties(self.device).total_memory
            if allow_lora and memory >= _MIN_MEMORY_FOR_LARGE_LORA:
                return "openai/whisper-large-v3"
        else:
            # Apple's GPUs have the memory for larger models, but not the speed.
            memory = min(torch.mps.recommended_max_memory(), 16 * GB)
        return "openai/whisper-" + next(size for required, size in _WHISPER_SIZE_BY_MEMORY if memory >= required)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return copy_to_device(tensor, self.device)

    @contextmanager
    def translate_oom_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise BuzzError(
                f"{self.describe_device()} has too little free memory for this model. "
                "Free some and repeat the command, or use a smaller model."
            ) from error

    def describe_device(self) -> str:
        if self.is_cuda:
            return torch.cuda.get_device_name(self.device)
        return "Apple GPU" if self.device.type == "mps" else f"CPU, {torch.get_num_threads()} threads"


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to `device`, on CUDA without synchronising."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _limit_threads_to_cpu_quota() -> None:
    """torch starts a thread for each core of the host, and threads beyond a container's quota throttle one another."""
    quota = get_cpu_quota()
    if quota < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(math.ceil(quota))


@cache
def _probe_cuda_device(device: torch.device) -> str | None:
    """Run a kernel, and describe any failure. torch.cuda.is_available() is true even with no kernels for the GPU."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            # `translate_oom_errors` reports this when a model is loaded.
            return None
        major, minor = torch.cuda.get_device_capability(device)
        cause = str(error).partition("\n")[0]
        return (
            f"torch {torch.__version__} cannot run on {torch.cuda.get_device_name(device)}, which is sm_{major}{minor} "
            f"({cause}). It was built for {', '.join(torch.cuda.get_arch_list())}. "
            "Install a build for this GPU from https://pytorch.org/get-started/locally/."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception class for it.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory", "not enough memory")
    )
