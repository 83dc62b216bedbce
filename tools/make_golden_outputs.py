"""Write `stored/` and `manifest.json` in the working directory. make_golden_files.py runs this on a commit's source."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

from golden.probes import compute_log_probabilities, run_json_command, transcribe_training_clips

import buzzasr
from buzzasr.training.trainer import Trainer

STORED_DIRECTORY = Path("stored")
# The commits whose archives also include sweeps, and `--json` outputs.
SWEEP_COMMITS = {"c70ff34"}
JSON_COMMITS = {"eee4269"}

# Short windows without timestamps train quickly, and leave most embedding rows equal.
_SHORT_WINDOWS = {"packed_share": 0.0, "padded_share": 0.0, "timestamp_share": 0.0, "non_speech_share": 0.0}
_LEARNING_RATE_SETTINGS = ("decoder_rate", "encoder_rate", "embedding_rate", "head_rate")
_AUGMENTATION_SETTINGS = ("speed_change", "gain_decibels", "noise_share", "masked_bins", "masked_time")
_REMAINING_STEPS = 2

_PLAN = """\
format = 1
languages = ["ka"]
base = "../base"
corpora = "../corpus"
text = "../text.txt"
latency_utterances = 1
settings = { max_steps = 20, checkpoint_seconds = 0, packed_share = 0, padded_share = 0, timestamp_share = 0 }

[[systems]]
name = "simple"
recipe = "simple"
configurations = ["A"]
seeds = [1, 2]

[language.ka]
settings = { ignore_spaces = true }
"""

_JSON_COMMANDS = [
    "train corpus --language ka --text text.txt --base base --out new/run --set max_steps=2 --json",
    "train corpus --language ka --recipe simple --base base --out new/simple --set max_steps=2 --json",
    "demo --out new/demo --json",
    "evaluate stored/finished corpus --out new/results.jsonl --json",
    "score text.txt text.txt --language ka --json",
    "transcribe stored/finished corpus/train-0.opus --format jsonl",
    "export stored/finished --to ctranslate2 --quantisation float32 --out new/export --json",
    "sweep stored/plan.toml --dry-run --json",
    "sweep stored/plan.toml --seeds 1 --set max_steps=2 --out new/sweep --json",
    "tune corpus --language ka --base base --trials 1 --set max_steps=2 --out new/study --json",
    "latency stored/finished corpus --utterances 1 --json",
    "report stored/finished --out new/report --json",
    "data check corpus stored/faulty.jsonl --language ka --model stored/finished --json",
    "data prepare corpus stored/faulty.jsonl --language ka --out new/prepared --json",
    "data align stored/finished corpus/train-0.opus stored/transcript.txt --out new/aligned --json",
    "tokenizer train text.txt --language ka --size 300 --base base --out new/tokenizer --json",
    "tokenizer stats stored/finished text.txt --language ka --base base --json",
]


def create_train_arguments(recipe: str, settings: dict, **arguments) -> dict:
    inputs = {"corpus": "corpus", "language": "ka", "text": "text.txt", "base": "base", "device": "cpu"}
    return inputs | {"recipe": recipe, "settings": _SHORT_WINDOWS | settings} | arguments


def write_unfinished_run(name: str, arguments: dict) -> dict:
    """Send SIGINT during training, so that the run saves a checkpoint shortly before its last step."""
    stop_step = arguments["settings"]["max_steps"] - _REMAINING_STEPS
    train_step = Trainer.train_step

    def train_step_and_interrupt(trainer, *step_arguments):
        if trainer.state.step + 1 == stop_step:
            signal.raise_signal(signal.SIGINT)
        return train_step(trainer, *step_arguments)

    with patch.object(Trainer, "train_step", train_step_and_interrupt), contextlib.suppress(KeyboardInterrupt):
        buzzasr.train(out=STORED_DIRECTORY / name, **arguments)
    return {"arguments": arguments, "step": stop_step}


def write_look_alike_inputs() -> dict:
    """Write a corpus and a text with different apostrophes. The text's cleaning then decides the CTC alphabet."""
    directory = STORED_DIRECTORY / "look-alikes"
    directory.mkdir(parents=True)
    for path in Path("corpus").glob("*.jsonl"):
        manifest = path.read_text("utf-8").replace('"audio_filepath": "', '"audio_filepath": "../../corpus/')
        (directory / path.name).write_text(manifest.replace("მა", "მ'ა"), "utf-8")
    text_path = STORED_DIRECTORY / "look-alikes.txt"
    text_path.write_text(Path("text.txt").read_text("utf-8").replace("ავ", "ა’ვ"), "utf-8")
    return {"corpus": directory.as_posix(), "text": text_path.as_posix()}


def write_runs() -> dict:
    # The model memorises the training clips, so its transcripts do not depend on rounding.
    settings = dict.fromkeys(_LEARNING_RATE_SETTINGS, 0.01) | dict.fromkeys(_AUGMENTATION_SETTINGS, 0.0)
    settings |= {"max_steps": 500, "eval_every": 495, "alpha": 0.9, "batch_seconds": 8.0, "bfloat16_on_cpu": False}
    arguments = create_train_arguments("auto", settings)
    short_settings = {"max_steps": 4, "eval_every": 2}
    lora_settings = short_settings | {"lora_rank": 2, "shared_head_rows": True}
    variants = {
        "unfinished": arguments,
        "unfinished-timed": create_train_arguments("simple", short_settings, minutes=60.0),
        "unfinished-lora": create_train_arguments("auto", lora_settings),
        "unfinished-look-alikes": create_train_arguments("auto", short_settings, **write_look_alike_inputs()),
    }
    unfinished_runs = {name: write_unfinished_run(name, variant) for name, variant in variants.items()}

    run_directory = shutil.copytree(STORED_DIRECTORY / "unfinished", STORED_DIRECTORY / "finished")
    summary = buzzasr.train(out=run_directory, **arguments)
    buzzasr.evaluate(run_directory, "corpus", out=run_directory / "evaluations" / "test.jsonl", device="cpu")
    decodings = ("auto", "ctc", "greedy")
    return {
        "run_format": summary.format,
        "model_format": json.loads((run_directory / "model" / "buzzasr.json").read_text("utf-8"))["format"],
        "arguments": arguments,
        "unfinished_runs": unfinished_runs,
        "transcripts": {decoding: transcribe_training_clips(run_directory, decoding) for decoding in decodings},
        "log_probabilities": compute_log_probabilities(run_directory / "model"),
    }


def write_auxiliary_inputs() -> None:
    """Write a plan, the transcript of one clip, and a manifest whose only row has no audio."""
    (STORED_DIRECTORY / "plan.toml").write_text(_PLAN, "utf-8")
    row = json.loads(Path("corpus/train.jsonl").read_text("utf-8").splitlines()[0])
    (STORED_DIRECTORY / "transcript.txt").write_text(f"{row['text']}\n", "utf-8")
    (STORED_DIRECTORY / "faulty.jsonl").write_text(json.dumps(row | {"audio_filepath": "missing.wav"}) + "\n", "utf-8")


def write_sweeps() -> dict:
    """Interrupt a sweep during its second run, then finish a copy."""
    unfinished_directory = STORED_DIRECTORY / "sweep-unfinished"

    def interrupt_second_run():
        while not (
            any(unfinished_directory.glob("languages/*/runs/*/result.json"))
            and any(unfinished_directory.glob("languages/*/runs/*/checkpoints/last.safetensors"))
        ):
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_second_run, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        buzzasr.sweep(STORED_DIRECTORY / "plan.toml", out=unfinished_directory, device="cpu")
    if not any(unfinished_directory.glob("languages/*/runs/*/checkpoints/last.safetensors")):
        sys.exit("The second run finished before the interrupt reached it. Repeat the command.")
    finished_directory = shutil.copytree(unfinished_directory, STORED_DIRECTORY / "sweep-finished")
    result = buzzasr.sweep(STORED_DIRECTORY / "plan.toml", out=finished_directory, device="cpu")
    return {"jobs": result.jobs, "winners": result.winners}


def write_manifest(commit: str) -> None:
    manifest = write_runs()
    if commit in SWEEP_COMMITS | JSON_COMMITS:
        write_auxiliary_inputs()
    if commit in SWEEP_COMMITS:
        corpora = ["corpus", STORED_DIRECTORY / "faulty.jsonl"]
        prepared = buzzasr.data.prepare(corpora, language="ka", out=STORED_DIRECTORY / "prepared")
        manifest["prepared_splits"] = prepared.splits
        manifest["sweep"] = write_sweeps()
    if commit in JSON_COMMITS:
        manifest["json_outputs"] = {command: run_json_command(command) for command in _JSON_COMMANDS}
        shutil.copytree("new/study", STORED_DIRECTORY / "study")
        shutil.copytree("new/tokenizer", STORED_DIRECTORY / "tokenizer")
    Path("manifest.json").write_text(json.dumps(manifest), "utf-8")


if __name__ == "__main__":
    write_manifest(sys.argv[1])
