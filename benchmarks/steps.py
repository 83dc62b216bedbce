"""Time the speech steps of `train` for --minutes. Dev is not scored, which saves time with large bases."""

import argparse
import json
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from flops import count_flops, measure_peak_flops, read_synchronized_clock

import buzzasr
from buzzasr.models.device import GB
from buzzasr.models.host import configure_allocator
from buzzasr.models.whisper.features import SAMPLES_PER_FRAME
from buzzasr.training.examples import count_labels
from buzzasr.training.losses import LossComputer
from buzzasr.training.trainer import Trainer


class TimingFinished(Exception):
    pass


class StepTimer:
    def __init__(self, untimed_steps: int, seconds: float) -> None:
        self._untimed_steps = untimed_steps
        self._seconds = seconds
        self._original_step = Trainer.train_step
        self._original_compute_loss = LossComputer.compute_loss_terms
        self._step_count = 0
        self._examples = []
        self._padded_shapes = []

    def run_step(self, trainer, batch, lr_factor):
        if not self._step_count:
            self._warmup_start_time = read_synchronized_clock()
        if self._step_count == self._untimed_steps:
            self._examples.clear()
            self._padded_shapes.clear()
            self._start_time = read_synchronized_clock()
        loss = self._original_step(trainer, batch, lr_factor)
        self._step_count += 1
        self._examples += batch
        if self._step_count > self._untimed_steps and time.perf_counter() - self._start_time >= self._seconds:
            self.summary = self._build_summary(trainer, read_synchronized_clock() - self._start_time)
            raise TimingFinished
        return loss

    def record_shapes(self, loss_computer, micro_batch, *arguments):
        example_count, token_count = micro_batch.tokens.shape
        frame_count = 0 if micro_batch.audio is None else micro_batch.audio.shape[1] / SAMPLES_PER_FRAME
        self._padded_shapes += [(frame_count, token_count, len(micro_batch.labels) / example_count)] * example_count
        return self._original_compute_loss(loss_computer, micro_batch, *arguments)

    def _build_summary(self, trainer, seconds):
        shapes = [
            (example.length / SAMPLES_PER_FRAME, len(example.inputs), count_labels([example]))
            for example in self._examples
        ]
        is_cuda = trainer.hardware.is_cuda
        return {
            "audio_seconds_per_second": sum(example.speech_seconds for example in self._examples) / seconds,
            "flops_per_second": count_flops(trainer.model, self._padded_shapes) / seconds,
            "unpadded_flops_per_second": count_flops(trainer.model, shapes) / seconds,
            "gpu_gb": torch.cuda.max_memory_allocated() / GB if is_cuda else None,
            "warmup_seconds": self._start_time - self._warmup_start_time,
            "timed_steps": self._step_count - self._untimed_steps,
            "micro_batch_seconds": trainer.state.micro_batch_seconds,
            "gradient_checkpointing": trainer.state.gradient_checkpointing,
            "compiled": trainer.accumulator.is_compiled,
            "hardware": trainer.hardware,
        }

    def patch_training(self):
        return (
            patch.object(Trainer, "train_step", lambda *arguments: self.run_step(*arguments)),
            patch.object(LossComputer, "compute_loss_terms", lambda *arguments: self.record_shapes(*arguments)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--language", required=True)
    parser.add_argument("--base", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--untimed-steps", type=int, default=1)
    parser.add_argument("--probe", type=float, default=30, help="the base's CER; from 60 on, the tokenizer is replaced")
    parser.add_argument("--count-operations", action="store_true", help="and compare them with the matrix rate")
    parser.add_argument("--memory-limit", type=float, metavar="GIB", help="of the CUDA allocator")
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    # As the CLI does.
    configure_allocator()
    if args.memory_limit:
        torch.cuda.set_per_process_memory_fraction(min(1.0, args.memory_limit * GB / torch.cuda.mem_get_info()[1]))
    settings = {"max_steps": 10**6, "eval_every": 10**6, "checkpoint_seconds": 10**6}
    settings["compile"] = torch.cuda.is_available()
    settings |= dict(setting.split("=") for setting in args.set)
    timer = StepTimer(args.untimed_steps, 60 * args.minutes)
    step_patch, loss_patch = timer.patch_training()
    probe_patch = patch("buzzasr.training.measurement.estimate_base_cer", return_value=args.probe)
    with step_patch, loss_patch, probe_patch, suppress(TimingFinished):
        buzzasr.train(args.corpus, language=args.language, base=args.base, out=args.out / "run", settings=settings)
    summary = timer.summary
    hardware = summary.pop("hardware")
    if args.count_operations:
        # A GPU that was at its power limit needs a second to return to its maximum clock rate.
        time.sleep(1)
        summary["peak_flops_per_second"] = measure_peak_flops(hardware)
        summary["flops_utilization"] = summary["flops_per_second"] / summary["peak_flops_per_second"]
    (args.out / "summary.json").write_text(json.dumps(summary), "utf-8")


if __name__ == "__main__":
    main()
