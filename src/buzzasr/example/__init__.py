"""The demo and its synthetic corpus."""

from pathlib import Path

DEMO_CORPUS = Path(__file__).parent / "synthetic-georgian"
