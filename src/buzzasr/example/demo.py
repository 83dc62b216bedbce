"""The `demo` command as a function: the standard training pipeline on a small corpus of synthetic Georgian speech."""

from dataclasses import dataclass
from pathlib import Path

from buzzasr.example import DEMO_CORPUS
from buzzasr.inference.evaluate import Evaluation, evaluate
from buzzasr.training.train import train
from buzzasr.utils.io import StrPath, read_json_lines
from buzzasr.utils.logging import log
from buzzasr.utils.outputs import find_unused_path

_BASE = "openai/whisper-tiny"
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class Example:
    """The reference (`said`) of a test utterance, and its hypotheses before and after training."""

    said: str
    before: str
    after: str


@dataclass(frozen=True)
class DemoResult:
    """Scores on the test split, which shares no sentence and no speaker with the training split."""

    before: Evaluation
    after: Evaluation
    examples: list[Example]


def demo(out: StrPath = "buzzasr-demo", *, minutes: float = 3, device: str = "auto") -> DemoResult:
    """Fine-tune whisper-tiny for `minutes` in the run directory `out`, and score it before and after."""
    log.info("Demo: fine-tuning whisper-tiny on synthetic Georgian speech for %g minutes.", minutes)
    train(DEMO_CORPUS, language="ka", out=out, base=_BASE, minutes=minutes, device=device)
    log.info("Scoring both models on the test split.")

    def evaluate_model(model: StrPath, name: str) -> Evaluation:
        results_path = find_unused_path(Path(out, "evaluations"), name, ".jsonl")
        return evaluate(model, DEMO_CORPUS, language="ka", out=results_path, device=device)

    before = evaluate_model(_BASE, "demo-before")
    after = evaluate_model(out, "demo-after")
    before_rows = read_json_lines(Path(before.results))
    after_rows = read_json_lines(Path(after.results))
    examples = [
        Example(before_row["reference"], before_row["hypothesis"], after_row["hypothesis"])
        for before_row, after_row in zip(before_rows, after_rows, strict=True)
    ]
    return DemoResult(before, after, examples[:_EXAMPLE_COUNT])
