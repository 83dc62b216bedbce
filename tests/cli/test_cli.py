import gc
import json
import subprocess
import sys
from typing import NamedTuple
from unittest.mock import Mock

import pytest
from helpers import read_demo_clips, read_demo_rows, write_wav

from buzzasr.cli.main import main


class CommandResult(NamedTuple):
    exit_code: int | str
    """The message, after an error."""
    output: str


@pytest.fixture
def run_command(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code, capsys.readouterr().out)

    return run_command


@pytest.fixture
def clip_path(tmp_path):
    return write_wav(tmp_path / "a.wav", read_demo_clips("test", 1)[0])


@pytest.fixture
def transcript(run_command, trained_run_directory, clip_path):
    return json.loads(run_command("transcribe", trained_run_directory, clip_path, "--format", "jsonl").output)["text"]


@pytest.fixture
def transcript_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ref.txt").write_text("a b\n")
    (tmp_path / "hyp.txt").write_text("A c.\n")


def test_score_prints_json(run_command, transcript_files):
    scores = json.loads(run_command("score", "ref.txt", "hyp.txt", "-l", "en", "--json").output)
    assert scores.items() >= {"wer": 50, "character_errors": 1, "characters": 3}.items()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--help", "score ref.txt hyp.txt -l en", "report results.tsv"])
def test_a_command_without_a_model_does_not_import_torch(transcript_files, tmp_path, arguments):
    (tmp_path / "results.tsv").write_text("language\tmetric\twhisper\tsimple\nam\tcer\t90\t10\n")
    command = [sys.executable, "-X", "importtime", "-m", "buzzasr", *arguments.split()]
    assert "torch" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ("train missing -l ka --out run", 1),
        ("evaluate . missing", 1),
        ("transcribe . missing.wav", 1),
        ("latency . missing", 1),
        ("serve .", 1),
        ("data check missing -l ka --model .", 1),
        ("data check missing -l ka", 0),
        ("score ref.txt hyp.txt -l en", 0),
    ],
)
def test_only_a_command_that_runs_a_model_configures_the_allocator(
    run_command, transcript_files, monkeypatch, arguments, expected_count
):
    configure_allocator = Mock()
    monkeypatch.setattr("buzzasr.models.host.configure_allocator", configure_allocator)
    run_command(*arguments.split())
    assert configure_allocator.call_count == expected_count


def test_a_command_imports_its_function_with_the_garbage_collector_disabled(run_command, transcript_files, monkeypatch):
    imports = []
    monkeypatch.setattr("buzzasr.cli.startup.attrgetter", lambda name: lambda _: imports.append((name, gc.isenabled())))
    run_command("transcribe", ".", "missing.wav")
    assert imports == [("transcribe", False)]
    assert gc.isenabled()


@pytest.mark.slow
def test_train_prints_only_its_scores_or_its_summary(run_command, random_model_directory, corpus, tmp_path):
    command = ["train", corpus, "--language", "Georgian", "--out", tmp_path, "--base", random_model_directory]
    command += ["--set", "max_steps=2"]
    result = run_command(*command)
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.output.splitlines()[2:4]] == ["before", "after"]
    summary = json.loads((tmp_path / "summary.json").read_text("utf-8"))
    assert json.loads(run_command(*command, "--json").output) == summary


def test_evaluate_prints_json(run_command, trained_run_directory, corpus):
    assert json.loads(run_command("evaluate", trained_run_directory, corpus, "--json").output)["utterances"] == 2


def test_evaluate_prints_a_table(run_command, trained_run_directory, corpus, tmp_path):
    model_directory = trained_run_directory / "model"
    result = run_command("evaluate", model_directory, corpus, "--split", "dev", "--out", tmp_path / "results.jsonl")
    assert "CER" in result.output


def test_transcribe_continues_after_a_missing_file_and_fails(run_command, trained_run_directory, clip_path, tmp_path):
    result = run_command("transcribe", trained_run_directory, tmp_path / "missing.wav", clip_path, "--format", "jsonl")
    failed_row, transcribed_row = map(json.loads, result.output.splitlines())
    assert result.exit_code == 1
    assert "error" in failed_row
    assert list(transcribed_row) == ["file", "text", "segments"]


def test_transcribe_prints_plain_text_by_default(run_command, trained_run_directory, clip_path, transcript):
    assert run_command("transcribe", trained_run_directory, clip_path) == CommandResult(0, f"{transcript}\n")


def test_transcribe_prints_one_tsv_header(run_command, trained_run_directory, clip_path, transcript):
    output = run_command("transcribe", trained_run_directory, clip_path, clip_path, "--format", "TSV").output
    assert [line.split("\t")[4] for line in output.splitlines()] == ["text", transcript, transcript]


def test_transcribe_with_out_prints_nothing(run_command, trained_run_directory, clip_path, transcript, tmp_path):
    result = run_command("transcribe", trained_run_directory, clip_path, "--format", "TextGrid", "--out", tmp_path)
    assert result == CommandResult(0, "")
    assert transcript in (tmp_path / "a.TextGrid").read_text("utf-8")


def test_tokenizer_train_and_stats_print_the_same_table(run_command, random_model_directory, tmp_path):
    text_path = tmp_path / "text.txt"
    text_path.write_text("\n".join(row["text"] for row in read_demo_rows("train")), "utf-8")
    base_option = ["--base", random_model_directory]
    result = run_command("tokenizer", "train", text_path, "-l", "ka", "--out", tmp_path / "tokenizer", *base_option)
    assert result.exit_code == 0
    assert "characters per token" in result.output
    assert run_command("tokenizer", "stats", tmp_path / "tokenizer", *base_option) == result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score missing.txt missing.txt -l en", "missing.txt cannot be read"),
        ("train missing -l ka --out run", "missing is not a directory"),
        ("train . -l ka --out run --set alpha", "KEY=VALUE"),
        ("train . -l ka --out run --device tpu", "no device 'tpu'"),
        ("transcribe missing a.wav", "missing is not a directory"),
        ("transcribe missing a.wav b.wav --format srt", "Give --out"),
        ("transcribe missing .", "no file"),
        ("transcribe missing a.wav --tier words", "ELAN"),
        ("export . --to ggml --out a.bin", "not a model of a supported family"),
        ("serve .", "not a Whisper model"),
        ("evaluate . .", "not a model of a supported family"),
    ],
)
def test_invalid_input_gives_an_error_message_and_no_output(run_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run_command(*arguments.split())
    assert message in result.exit_code
    assert not result.output
    assert not list(tmp_path.iterdir())
