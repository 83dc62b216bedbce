"""Load models on demand, and evict the least recently used to stay within a memory budget."""

import asyncio
import gc
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from buzzasr.errors import BuzzError
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.server.registry import ServedModel

# The tokenizer, and the tables that are derived from it.
_OVERHEAD_BYTES = 50 * 2**20
# The size in memory over that on disk, for the graph and the compressed n-gram model of an ONNX export.
_EXPORT_EXPANSION_FACTORS = {"model.onnx*": 2, "*.npz": 4}


@cache
def estimate_model_bytes(directory: Path) -> int:
    """Return an upper bound for a loaded model: its weights in float32, and any CTC head and n-gram LM."""
    total = _OVERHEAD_BYTES + sum(path.stat().st_size for path in directory.glob("buzzasr/*"))
    for pattern, factor in _EXPORT_EXPANSION_FACTORS.items():
        total += factor * sum(path.stat().st_size for path in directory.glob(pattern))
    for path in directory.glob("model*.safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                total += 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise BuzzError(f"{path} cannot be loaded ({error}). Copy or download it again.") from error
    return total


class ModelPool:
    """An LRU cache of the batchers that `load_model` returns. Used from the event loop only."""

    def __init__(self, load_model: Callable[[Path], DynamicBatcher], budget_bytes: float) -> None:
        self.loaded_models: dict[ServedModel, DynamicBatcher] = {}
        """The least recently used first."""
        self._load_model = load_model
        self._budget_bytes = budget_bytes
        self._reference_counts: Counter[ServedModel] = Counter()
        self._load_lock = asyncio.Lock()
        self._release_event = asyncio.Event()
        self._model_to_evict: ServedModel | None = None

    def check_memory_budget(self, model: ServedModel) -> None:
        """Raise `BuzzError` if `model` alone exceeds the budget."""
        required_bytes = estimate_model_bytes(model.directory)
        if required_bytes > self._budget_bytes:
            raise BuzzError(
                f"{model.name} needs {required_bytes / 2**30:.2f} GB, and the budget is "
                f"{self._budget_bytes / 2**30:.2f}. Raise --memory."
            )

    def preload_model(self, model: ServedModel) -> None:
        """Load the first model, before the event loop starts."""
        self.loaded_models[model] = self._load_model(model.directory)

    @asynccontextmanager
    async def acquire_model(self, model: ServedModel) -> AsyncGenerator[DynamicBatcher]:
        """Load `model` if necessary, and protect it from eviction within the context."""
        # New requests for a model that awaits eviction queue behind the load, which would otherwise starve.
        if model not in self.loaded_models or model == self._model_to_evict:
            async with self._load_lock:
                if model not in self.loaded_models:
                    await self._evict_models(model)
                    self.loaded_models[model] = await asyncio.to_thread(self._load_model, model.directory)
        self.loaded_models[model] = self.loaded_models.pop(model)
        self._reference_counts[model] += 1
        try:
            yield self.loaded_models[model]
        finally:
            self._reference_counts[model] -= 1
            self._release_event.set()

    async def _evict_models(self, new_model: ServedModel) -> None:
        """Evict until `new_model` fits, idle models first. A model that is in use is evicted once it is released."""
        self.check_memory_budget(new_model)
        available_bytes = self._budget_bytes - estimate_model_bytes(new_model.directory)
        while sum(estimate_model_bytes(model.directory) for model in self.loaded_models) > available_bytes:
            evicted_model = min(self.loaded_models, key=lambda model: self._reference_counts[model] > 0)
            self._model_to_evict = evicted_model
            try:
                while self._reference_counts[evicted_model]:
                    self._release_event.clear()
                    await self._release_event.wait()
            finally:
                self._model_to_evict = None
            del self.loaded_models[evicted_model]
            gc.collect()
