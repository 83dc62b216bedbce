"""Group items into batches under a size constraint."""

from collections.abc import Callable, Iterable, Iterator


def split_batches[Item](items: Iterable[Item], can_add: Callable[[list[Item], Item], bool]) -> Iterator[list[Item]]:
    """Yield consecutive batches of `items`. An item starts a new batch unless `can_add(batch, item)` is true."""
    batch: list[Item] = []
    for item in items:
        if batch and not can_add(batch, item):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def batch_by_length[Item](
    items: Iterable[Item],
    get_length: Callable[[Item], float],
    can_add: Callable[[list[Item], Item], bool],
    descending: bool = False,
) -> list[list[Item]]:
    """Sort `items` stably by `get_length`, which minimizes padding, and batch them as `split_batches` does."""
    return list(split_batches(sorted(items, key=get_length, reverse=descending), can_add))
