import shutil
import subprocess
import sys
import time

import pytest
from helpers import read_demo_rows, read_rows, write_corpus, write_rows
from safetensors.torch import load_file, save_file
from training.run_helpers import read_tensor_files

from buzzasr import BuzzError
from buzzasr.utils.io import read_json, write_json


def read_losses(run_directory):
    return [(row["step"], row.get("speech_loss")) for row in read_rows(run_directory / "metrics.jsonl")]


def kill_after_metrics_lines(command, metrics_path, line_count):
    with subprocess.Popen(command) as process:
        while not metrics_path.exists() or metrics_path.read_bytes().count(b"\n") < line_count:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_uninterrupted_result(train_random_model, random_model_directory, corpus, tmp_path):
    settings = {"max_steps": 40, "eval_every": 15, "dropout": 0.1, "checkpoint_seconds": 0, "dev_utterances": 1}
    killed_run = tmp_path / "killed"
    command = [sys.executable, "-m", "buzzasr", "train", corpus, "-l", "ka", "--out", killed_run]
    command += ["--base", random_model_directory, "--recipe", "full", "--device", "cpu"]
    command += ["--set", *(f"{name}={value}" for name, value in settings.items())]
    for line_count in (5, 20):
        kill_after_metrics_lines(command, killed_run / "metrics.jsonl", line_count)
        assert not (killed_run / "summary.json").exists()
        assert len(list(killed_run.glob("checkpoints/*.safetensors"))) <= 4
    train_random_model(settings, out=killed_run)
    train_random_model(settings)
    assert read_tensor_files(killed_run) == read_tensor_files(tmp_path / "run")
    assert read_losses(killed_run) == read_losses(tmp_path / "run")


@pytest.mark.slow
def test_sigint_loses_no_step(train_random_model, interrupt_training, tmp_path, get_log_text):
    train_random_model({"max_steps": 12}, out=tmp_path / "uninterrupted")
    interrupt_training(lambda: train_random_model({"max_steps": 12}), step_count=7)
    train_random_model({"max_steps": 12})
    assert "Resuming from step 7" in get_log_text()
    assert read_tensor_files(tmp_path / "run") == read_tensor_files(tmp_path / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_an_auto_run_resumes_to_the_uninterrupted_result(train_auto_model, interrupt_training, tmp_path, lora_rank):
    settings = {"max_steps": 24, "lora_rank": lora_rank, "batch_seconds": 25, "eval_every": 10}
    train_auto_model(settings, out=tmp_path / "uninterrupted")
    interrupt_training(lambda: train_auto_model(settings), step_count=18)
    # Rewrite the record in format 2, with a removed setting and without a later one.
    record = read_json(tmp_path / "run" / "run.json") | {"format": 2}
    record["config"]["spliced_share"] = 0.5
    record["request"]["settings"]["spliced_share"] = 0.5
    del record["config"]["bfloat16_on_cpu"]
    write_json(tmp_path / "run" / "run.json", record)
    train_auto_model(settings)
    assert read_tensor_files(tmp_path / "run") == read_tensor_files(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_a_run_with_a_transcript_over_the_label_limit_resumes(train_auto_model, interrupt_training, tmp_path):
    rows = read_demo_rows("train", 30)
    long_row = rows[1] | {"text": "ß " * 500, "speaker": "other", "duration": 29}
    corpus = write_rows(write_corpus(tmp_path / "corpus") / "train.jsonl", [long_row, *rows]).parent
    interrupt_training(lambda: train_auto_model(corpus=corpus))
    assert train_auto_model(corpus=corpus).steps["total"] == 6


@pytest.mark.slow
def test_a_run_whose_text_only_adds_active_tokens_resumes(train_auto_model, interrupt_training, tmp_path):
    text_path = tmp_path / "text.txt"
    text_path.write_text("ახალი სიტყვა და კიდევ ერთი the\n", "utf-8")
    settings = {"ctc_weight": 0, "tokenizer": "stock", "alpha": 1}
    interrupt_training(lambda: train_auto_model(settings, text=text_path))
    assert train_auto_model(settings, text=text_path).steps["total"] == 6


def test_resuming_with_other_settings_is_refused(train_random_model, interrupt_training):
    interrupt_training(train_random_model)
    with pytest.raises(BuzzError, match="unfinished run with other settings: max_steps was 6, and is 7"):
        train_random_model({"max_steps": 7})


@pytest.mark.slow
def test_a_truncated_checkpoint_is_reported(train_random_model, interrupt_training, tmp_path):
    interrupt_training(train_random_model)
    checkpoint_path = tmp_path / "run" / "checkpoints" / "last.safetensors"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-100])
    with pytest.raises(BuzzError, match="damaged"):
        train_random_model()


def test_resuming_with_changed_base_weights_is_refused(
    train_random_model, interrupt_training, random_model_directory, tmp_path
):
    base_directory = shutil.copytree(random_model_directory, tmp_path / "base")
    interrupt_training(lambda: train_random_model({"train_convolutions": False}, base=base_directory))
    weights = load_file(base_directory / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, base_directory / "model.safetensors")
    with pytest.raises(BuzzError, match="base has changed"):
        train_random_model({"train_convolutions": False}, base=base_directory)
