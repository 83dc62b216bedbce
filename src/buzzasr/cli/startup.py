"""Process-wide settings for the commands that run a model. Library functions never change them."""

import gc
from functools import cache
from operator import attrgetter

import buzzasr

# Allocations between collections. The inference functions import torch later, and only if a model needs it.
_GC_THRESHOLD = 100_000


def configure_process(function_name: str) -> None:
    """Import `buzzasr.<function_name>` with the garbage collector disabled, and configure it and the allocator.

    torch creates a million long-lived objects. Scanning them would cost a second and delay every later full collection.
    """
    from buzzasr.models.host import configure_allocator

    gc.disable()
    try:
        attrgetter(function_name)(buzzasr)
        _freeze_objects_once()
    finally:
        gc.enable()
    gc.set_threshold(_GC_THRESHOLD)
    configure_allocator()


@cache
def _freeze_objects_once() -> None:
    gc.freeze()
