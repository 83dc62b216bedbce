"""Byte-level BPE tokenizers in the id layout that every Whisper runtime assumes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from buzzasr.tokenizer.training import TokenizerStats, stats, train

__all__ = ["TokenizerStats", "stats", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that loading a model does not import the text corpus readers.
    if name in __all__:
        return getattr(import_module(f"{__name__}.training"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
