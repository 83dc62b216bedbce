"""The standard fine-tuning recipe: transformers' Seq2SeqTrainer on 30 s windows, for a fixed time.

It trains for all of --minutes, with linear warm-up and decay to 0, fused AdamW, and bfloat16 where that is fast.
A w2v-BERT base is trained on the CTC loss, with each batch padded to its longest clip.
It writes OUT/model and OUT/summary.json, as `buzzasr train` does.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from ctc_peer import load_ctc_model
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from buzzasr.audio import SAMPLE_RATE, read_audio
from buzzasr.models.device import Hardware

WARMUP_FRACTION = 0.1


class TimeLimitCallback(TrainerCallback):
    """Stops training `seconds` after the first `untimed_steps` steps."""

    def __init__(self, seconds: float, untimed_steps: int) -> None:
        self.seconds = seconds
        self.untimed_steps = untimed_steps
        self.start_time: float | None = None
        self.audio_seconds = 0.0

    def get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time if self.start_time else 0.0

    def get_lr_factor(self, _step: int) -> float:
        progress = self.get_elapsed_seconds() / self.seconds
        return max(0.0, min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION)))

    def on_train_begin(self, *_args: object, **_kwargs: object) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, _args: object, state: object, control: object, **_kwargs: object) -> None:
        if state.global_step == self.untimed_steps:
            self.start_time = time.perf_counter()
            self.audio_seconds = 0.0
        control.should_training_stop = (
            state.global_step > self.untimed_steps and self.get_elapsed_seconds() >= self.seconds
        )


def collate_rows(corpus: Path, extract_features: Callable, label_multiple: int, rows: list[dict]) -> dict:
    """At module level, so that it can be pickled for the loader processes."""
    clips = [read_audio(corpus / row["audio_filepath"]) for row in rows]
    features = extract_features(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    width = label_multiple * math.ceil(max(len(row["labels"]) for row in rows) / label_multiple)
    return {
        "seconds": sum(map(len, clips)) / SAMPLE_RATE,
        **features,
        "labels": torch.tensor([row["labels"] + [-100] * (width - len(row["labels"])) for row in rows]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--language", required=True, help="Whisper's code for the language")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--base", default="openai/whisper-tiny")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("--loaders", type=int, default=0, help="processes that prepare batches")
    parser.add_argument("--single-precision", action="store_true", help="even on a processor that has bfloat16")
    parser.add_argument("--untimed-steps", type=int, default=0)
    parser.add_argument("--no-model", action="store_true", help="write only the summary")
    args = parser.parse_args()

    rows = [json.loads(line) for line in (args.corpus / "train.jsonl").read_text("utf-8").splitlines()]
    if AutoConfig.from_pretrained(args.base).model_type == "whisper":
        processor = WhisperProcessor.from_pretrained(args.base, language=args.language, task="transcribe")
        extract_features = processor.feature_extractor
        model = WhisperForConditionalGeneration.from_pretrained(args.base, dtype=torch.float32)
        model.generation_config.update(language=args.language, task="transcribe", forced_decoder_ids=None)
        # The model prepends the start token when it shifts the labels.
        rows = [row | {"labels": processor.tokenizer(row["text"]).input_ids[1:]} for row in rows]
        rows = [row for row in rows if len(row["labels"]) <= model.config.max_target_positions]
        lora_targets = ["q_proj", "v_proj"]
    else:
        processor = extract_features = AutoFeatureExtractor.from_pretrained(args.base)
        model, rows = load_ctc_model(args.base, rows)
        lora_targets = ["linear_q", "linear_v"]
    if args.lora:
        from peft import LoraConfig, get_peft_model

        lora_config = LoraConfig(r=args.lora, lora_alpha=args.lora, target_modules=lora_targets)
        model = get_peft_model(model, lora_config)

    class Trainer(Seq2SeqTrainer):
        def training_step(self, model, inputs, *arguments):
            time_limit.audio_seconds += inputs.pop("seconds")
            return super().training_step(model, inputs, *arguments)

    hardware = replace(Hardware.detect(), bfloat16_on_cpu=not args.single_precision)
    time_limit = TimeLimitCallback(args.minutes * 60, args.untimed_steps)
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        lr=args.rate,
        weight_decay=0.0,
        fused=True,
    )
    trainer = Trainer(
        model,
        Seq2SeqTrainingArguments(
            str(args.out),
            per_device_train_batch_size=args.batch,
            num_train_epochs=1000,
            bf16=hardware.compute_dtype == torch.bfloat16,
            fp16=hardware.compute_dtype == torch.float16,
            use_cpu=hardware.device.type == "cpu",
            dataloader_pin_memory=torch.cuda.is_available(),
            dataloader_num_workers=args.loaders,
            dataloader_persistent_workers=bool(args.loaders),
            save_strategy="no",
            logging_steps=20,
            report_to="none",
            remove_unused_columns=False,
            disable_tqdm=True,
        ),
        # On a GPU, labels are padded to few distinct widths, since each shape costs kernel autotuning.
        data_collator=partial(collate_rows, args.corpus, extract_features, 16 if hardware.is_cuda else 1),
        train_dataset=rows,
        callbacks=[time_limit],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, time_limit.get_lr_factor)),
    )
    step_count = trainer.train().global_step
    speed = time_limit.audio_seconds / time_limit.get_elapsed_seconds()
    summary = {"audio_seconds_per_second": speed, "steps": step_count}
    summary["gpu_gb"] = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.no_model:
        (model.merge_and_unload() if args.lora else model).save_pretrained(args.out / "model")
        processor.save_pretrained(args.out / "model")
    (args.out / "summary.json").write_text(json.dumps(summary), "utf-8")


if __name__ == "__main__":
    main()
