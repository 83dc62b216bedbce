"""Gradient accumulation over micro-batches and ranks, with torch.compile and out-of-memory recovery."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from buzzasr.audio import WINDOW_SECONDS
from buzzasr.models.base import LayerOptions
from buzzasr.models.device import is_out_of_memory
from buzzasr.training.distributed import DistributedContext, GradientReducer
from buzzasr.training.examples import Example, count_labels
from buzzasr.training.loader import BatchLoader
from buzzasr.training.losses import LossComputer
from buzzasr.training.optimizer import Optimizer
from buzzasr.training.samplers import create_rng
from buzzasr.training.state import TrainState
from buzzasr.utils.logging import log

LayerForward = Callable[..., Tensor]

# Excludes cuDNN, which torch may prefer on recent GPUs: it builds an execution plan for every new batch shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class GradientAccumulator:
    """The forward and backward passes of a `Trainer`. It lowers the memory settings in `state` when they fail."""

    def __init__(
        self,
        loss_computer: LossComputer,
        loader: BatchLoader,
        optimizer: Optimizer,
        state: TrainState,
        distributed: DistributedContext,
    ) -> None:
        self._model = loss_computer.model
        self._hardware = loss_computer.hardware
        self._config = loss_computer.config
        self._loss_computer = loss_computer
        self._loader = loader
        self._optimizer = optimizer
        self._state = state
        self._distributed = distributed
        self._reducer: GradientReducer | None = None
        self._compiler: Callable[[LayerForward], LayerForward] | None = None
        self._has_compilation_failed = False

    @property
    def is_compiled(self) -> bool:
        return self._compiler is not None

    def enable_compilation(self) -> None:
        """Use torch.compile from the next step on, unless it has failed before."""
        if not self.is_compiled and not self._has_compilation_failed:
            self._compiler = cache(_compile_forward)

    @contextmanager
    def synchronize_ranks(self) -> Generator[None]:
        """Copy the weights of rank 0 to every rank. Within the context, `compute_gradients` covers all shards."""
        if self._distributed.world_size > 1:
            self._distributed.wait_for_main()
            self._reducer = GradientReducer(self._model)
        try:
            yield
        finally:
            self._reducer = None

    def compute_gradients(self, examples: Sequence[Example]) -> Tensor:
        """Return the mean loss per label of `examples`, and leave its gradient, times the loss scale, in the model.

        Neither depends on the division of `examples` into micro-batches and shards.
        """
        label_count = count_labels(examples)
        loss_scale = self._optimizer.scaler.scale(torch.ones((), device=self._hardware.device))
        # The reducer divides by the number of ranks.
        loss_sum = self._accumulate_with_retries(examples, loss_scale * self._distributed.world_size / label_count)
        if self._reducer:
            self._reducer.average_gradients()
        return self._distributed.sum_tensor(loss_sum) / label_count

    def _accumulate_with_retries(self, examples: Sequence[Example], loss_weight: Tensor) -> Tensor:
        while True:
            try:
                return self._accumulate_gradients(examples, loss_weight)
            except (RuntimeError, MemoryError) as error:
                if not self._apply_fallback(error):
                    raise
            # Outside the handler, whose traceback keeps the tensors of the failed attempt alive.
            self._optimizer.zero_grad()
            torch.cuda.empty_cache()

    def _accumulate_gradients(self, examples: Sequence[Example], loss_weight: Tensor) -> Tensor:
        config = self._config
        step = self._state.step
        self._model.train()
        self._model.set_layer_options(LayerOptions(config.dropout, self._state.gradient_checkpointing, self._compiler))
        if config.dropout:
            torch.manual_seed(create_rng(config.seed, "dropout", step).getrandbits(32) + self._distributed.rank)
        loss_sum = torch.zeros((), device=self._hardware.device)
        with sdpa_kernel(_ATTENTION_BACKENDS) if self._hardware.is_cuda else nullcontext():
            for index, batch in enumerate(self._loader.load_micro_batches(examples)):
                loss = self._loss_computer.compute_loss_terms(batch, step, index).compute_total(config.ctc_weight)
                torch.autograd.backward(loss * loss_weight)
                loss_sum += loss.detach()
        return loss_sum

    def _apply_fallback(self, error: Exception) -> bool:
        """Change one setting so that the same batch may succeed after `error`. Return False if none is left."""
        state = self._state
        if not is_out_of_memory(error):
            if not self.is_compiled:
                return False
            self._compiler = None
            self._has_compilation_failed = True
            log.warning("torch.compile failed (%s). Continuing in eager mode.", str(error).partition("\n")[0])
        elif state.micro_batch_seconds > WINDOW_SECONDS:
            state.micro_batch_seconds = max(WINDOW_SECONDS, state.micro_batch_seconds / 2)
            log.warning("Out of memory. Retrying the batch with micro_batch_seconds=%g.", state.micro_batch_seconds)
        elif not state.gradient_checkpointing:
            state.gradient_checkpointing = True
            log.warning("Out of memory. Retrying the batch with gradient checkpointing.")
        else:
            return False
        return True


def _compile_forward(eager_forward: LayerForward) -> LayerForward:
    """Compile a layer class's `forward` into a few graphs that serve every layer and every batch shape."""
    compiled_forward = torch.compile(eager_forward)

    def run_layer(layer: nn.Module, states: Tensor, *arguments: object) -> Tensor:
        # torch.compile specialises a dimension of size 1, and single examples are too rare to justify a graph.
        if len(states) == 1:
            return eager_forward(layer, states, *arguments)
        # After frozen convolutions, the first layer would otherwise need a graph of its own.
        states.requires_grad_()
        # dynamic=True would tie together dimensions that happen to be equal, and recompile once they differ.
        torch._dynamo.maybe_mark_dynamic(states, (0, 1))
        for argument in arguments:
            if isinstance(argument, tuple):
                for keys_or_values in argument:
                    torch._dynamo.maybe_mark_dynamic(keys_or_values, (0, 2))
            elif isinstance(argument, Tensor):
                # A key padding mask: examples x 1 x 1 x frames.
                torch._dynamo.maybe_mark_dynamic(argument, (0, 3))
        return compiled_forward(layer, states, *arguments)

    return run_layer
