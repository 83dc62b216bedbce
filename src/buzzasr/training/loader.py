"""Load the micro-batches of this rank's shard, ahead of time in worker threads where collation would stall a GPU."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from buzzasr.audio import Samples
from buzzasr.corpus.audio_store import StoredAudio
from buzzasr.training.collation import Batch, Collator
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.examples import Example
from buzzasr.training.samplers import SpeechSampler, TextSampler
from buzzasr.training.state import TrainState
from buzzasr.utils.concurrency import map_prefetched


@dataclass(frozen=True)
class BatchSource:
    speech_sampler: SpeechSampler
    text_sampler: TextSampler
    read_audio: Callable[[StoredAudio], Samples]


@dataclass(frozen=True)
class _PrefetchedBatch:
    examples: list[Example]
    max_seconds: float
    micro_batches: list[Batch]


class BatchLoader:
    """Collates augmented micro-batches of at most the current `state.micro_batch_seconds`."""

    def __init__(
        self, collator: Collator, state: TrainState, distributed: DistributedContext, thread_count: int
    ) -> None:
        self._collator = collator
        self._state = state
        self._distributed = distributed
        self._thread_count = thread_count
        self._prefetched: _PrefetchedBatch | None = None

    def prefetch_batches(self, batches: Iterable[list[Example]]) -> Generator[list[Example]]:
        """Yield `batches` while the threads collate the following ones. Close the generator to stop the threads."""
        if not self._thread_count:
            yield from batches
            return
        with closing(map_prefetched(self._prefetch_batch, batches, self._thread_count, self._thread_count)) as results:
            for prefetched in results:
                self._prefetched = prefetched
                yield prefetched.examples

    def load_micro_batches(self, examples: Sequence[Example]) -> Iterable[Batch]:
        """Return the prefetched micro-batches, unless an out-of-memory error has lowered the size limit since."""
        prefetched = self._prefetched
        max_seconds = self._state.micro_batch_seconds
        if prefetched and prefetched.examples is examples and prefetched.max_seconds == max_seconds:
            return prefetched.micro_batches
        return self._collate_shard(examples, max_seconds)

    def _prefetch_batch(self, examples: list[Example]) -> _PrefetchedBatch:
        max_seconds = self._state.micro_batch_seconds
        return _PrefetchedBatch(examples, max_seconds, list(self._collate_shard(examples, max_seconds)))

    def _collate_shard(self, examples: Sequence[Example], max_seconds: float) -> Iterator[Batch]:
        for group in self._collator.split_micro_batches(self._distributed.select_shard(examples), max_seconds):
            yield self._collator.collate_examples(group, augment=True)
