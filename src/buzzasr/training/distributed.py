"""Data-parallel training with the processes that torchrun or `accelerate launch` starts.

Every rank draws the same batch and computes the gradient of its shard, so the batches, the checkpoints and the result
do not depend on the number of ranks.
"""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import cast

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from buzzasr.errors import BuzzError
from buzzasr.models.device import Hardware
from buzzasr.utils.launcher import get_rank_and_world_size

# The other ranks wait in a collective operation while rank 0 trains the tokenizer or scores dev.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in the process group. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls) -> DistributedContext:
        return cls(*get_rank_and_world_size())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def select_hardware(self, device: str) -> Hardware:
        """Resolve `device`. With several ranks, `auto` and `cuda` mean the GPU of this process's local rank."""
        if self.world_size > 1 and device in ("auto", "cuda") and torch.cuda.is_available():
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        return Hardware.detect(device)

    @contextmanager
    def join_process_group(self, hardware: Hardware) -> Generator[None]:
        if self.world_size == 1:
            yield
            return
        if hardware.is_cuda:
            torch.cuda.set_device(hardware.device)
        # If the optimizer imported this module later, its default arguments would keep the process group's threads
        # alive, which can abort the interpreter's exit.
        import_module("torch.distributed.nn")
        # Objects are sent through Gloo, so broadcasting one does not synchronise with the GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if hardware.is_cuda else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
        try:
            yield
        finally:
            with suppress(RuntimeError):
                dist.destroy_process_group()

    def select_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's part of `items`. It is empty if there are too few."""
        return items[self.rank :: self.world_size]

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return the `value` of rank 0. The other ranks wait until rank 0 makes this call."""
        if self.world_size == 1:
            return value
        values = [value]
        try:
            dist.broadcast_object_list(values)
        except RuntimeError as error:
            peer = "another rank" if self.is_main else "rank 0"
            raise BuzzError(f"Rank {self.rank} lost its connection to {peer}. See the log of that rank.") from error
        return value if self.is_main else values[0]

    def run_on_main_rank[Value](self, compute: Callable[[], Value]) -> Value:
        """Call `compute` on rank 0 only, and return its picklable result on every rank."""
        return cast(Value, self.broadcast_object(compute() if self.is_main else None))

    def wait_for_main(self) -> None:
        self.broadcast_object(None)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over all ranks, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor


class GradientReducer:
    """Copies the weights of rank 0 to every rank on construction, then averages gradients on request.

    DistributedDataParallel reduces in a backward pass of its own, after the last micro-batch. A rank can therefore
    run any number of micro-batches, including none, and can retry them after an out-of-memory error.
    """

    def __init__(self, model: nn.Module) -> None:
        # A parameter that no rank has used, such as the encoder's in a text step, must keep a gradient of None.
        self._ddp = DistributedDataParallel(_ZeroLoss(model), find_unused_parameters=True, forward_sync_buffers=False)

    def average_gradients(self) -> None:
        self._ddp().backward()


class _ZeroLoss(nn.Module):
    """Owns the parameters of `model`, and returns a loss that depends on none of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.zero = nn.Parameter(torch.zeros((), device=next(model.parameters()).device))

    def forward(self) -> Tensor:
        return 0 * self.zero
