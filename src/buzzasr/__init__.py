"""Speech recognition for the languages that Whisper serves badly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from buzzasr.errors import BuzzError
from buzzasr.utils.telemetry import disable_telemetry

if TYPE_CHECKING:
    from buzzasr import data, tokenizer
    from buzzasr.example.demo import demo
    from buzzasr.exporters.export import export
    from buzzasr.inference.evaluate import evaluate
    from buzzasr.inference.latency import latency
    from buzzasr.inference.recognizer import Recognizer, load
    from buzzasr.inference.streaming import Stream
    from buzzasr.inference.transcribe import transcribe
    from buzzasr.inference.transcribe_live import transcribe_live
    from buzzasr.metrics.score import score
    from buzzasr.reports.report import report
    from buzzasr.server.reviewing.review import review
    from buzzasr.server.serve import serve
    from buzzasr.sweeps.sweep import sweep
    from buzzasr.sweeps.tune import tune
    from buzzasr.training.train import train

__all__ = [
    "BuzzError",
    "Recognizer",
    "Stream",
    "data",
    "demo",
    "evaluate",
    "export",
    "latency",
    "load",
    "report",
    "review",
    "score",
    "serve",
    "sweep",
    "tokenizer",
    "train",
    "transcribe",
    "transcribe_live",
    "tune",
]

# Imported on first use, because torch takes seconds to load.
_MODULE_BY_NAME = {
    "Recognizer": "inference.recognizer",
    "Stream": "inference.streaming",
    "demo": "example.demo",
    "evaluate": "inference.evaluate",
    "export": "exporters.export",
    "latency": "inference.latency",
    "load": "inference.recognizer",
    "report": "reports.report",
    "review": "server.reviewing.review",
    "score": "metrics.score",
    "serve": "server.serve",
    "sweep": "sweeps.sweep",
    "train": "training.train",
    "transcribe": "inference.transcribe",
    "transcribe_live": "inference.transcribe_live",
    "tune": "sweeps.tune",
}

disable_telemetry()


def __getattr__(name: str) -> Any:
    if name in ("data", "tokenizer"):
        return import_module(f"buzzasr.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"buzzasr.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'buzzasr' has no attribute {name!r}")
