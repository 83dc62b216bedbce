"""Prefetching: start work on later items while the consumer handles earlier ones."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch[Item](
    items: Iterable[Item],
    max_weight: float,
    get_weight: Callable[[Item], float] = lambda _: 1,
    is_ready: Callable[[Item], bool] = lambda _: False,
    buffer: deque[Item] | None = None,
) -> Iterator[Item]:
    """Yield `items` in order, while iterating over them ahead of the consumer.

    The oldest item is yielded once it `is_ready`, or the buffered items' total `get_weight` exceeds `max_weight`.
    A caller that passes `buffer` can cancel the items that remain in it.
    """
    if buffer is None:
        buffer = deque()
    total_weight = 0.0
    for item in items:
        buffer.append(item)
        total_weight += get_weight(item)
        while buffer and (total_weight > max_weight or is_ready(buffer[0])):
            total_weight -= get_weight(buffer[0])
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()


def map_prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, prefetch_count: int
) -> Generator[Result]:
    """Yield `function(item)` in order, computed up to `prefetch_count` items ahead. `thread_count=0` runs inline."""
    if not thread_count:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count, "prefetch")
    try:
        for future in prefetch((executor.submit(function, item) for item in items), prefetch_count):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)
