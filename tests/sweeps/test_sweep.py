"""Whole sweeps on the process pool, with a small random Whisper."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from helpers import write_corpus

from buzzasr import BuzzError, report, sweep
from buzzasr.server.registry import ModelRegistry
from buzzasr.utils.io import read_json

# The corpus of Amharic is missing.
PLAN = """
languages = ["ka", "am"]
corpora = "{language}"
latency_utterances = 1
settings = { max_steps = 60, dev_utterances = 1, checkpoint_seconds = 0, batch_seconds = 2 }
systems = [{ name = "full", recipe = "full", seeds = [1, 2] }]
"""
UNGUARDED_SCRIPT = """
import sys
import buzzasr

print("started")
result = buzzasr.sweep("auto", languages="ka", corpus="missing", base="unused", device="cpu")
print([failure.task for failure in result.failures], {"ray", "torch"} & sys.modules.keys())
"""
TIMEOUT_SECONDS = 180

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sweep")]


def wait_for_file(directory, pattern):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(directory.glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def kill_worker_after_checkpoint(runs_directory):
    wait_for_file(runs_directory, "*/checkpoints/last.safetensors")
    [worker] = [child for child in psutil.Process().children() if "serve_requests" in " ".join(child.cmdline())]
    worker.kill()


@pytest.fixture(scope="module")
def finished_sweep(random_model_directory, tmp_path_factory):
    """A sweep of PLAN whose worker was killed during the first run."""
    directory = tmp_path_factory.mktemp("sweep")
    write_corpus(directory / "ka", dev=1, test=2)
    (directory / "plan.toml").write_text(PLAN)
    output_directory = directory / "out"
    runs_directory = output_directory / "languages/kat/runs"

    def run_sweep(**options):
        return sweep(
            directory / "plan.toml", out=output_directory, base=random_model_directory, device="cpu", **options
        )

    with ThreadPoolExecutor(1) as threads:
        kill_future = threads.submit(kill_worker_after_checkpoint, runs_directory)
        result = run_sweep()
    kill_future.result()
    return SimpleNamespace(
        result=result,
        winner=result.winners["kat"]["run"],
        directory=output_directory,
        runs_directory=runs_directory,
        run_sweep=run_sweep,
    )


def test_the_run_of_a_killed_worker_resumes(finished_sweep):
    assert "Resuming from step" in (finished_sweep.runs_directory / "full-1/log.txt").read_text("utf-8")


def test_a_missing_corpus_fails_only_its_language(finished_sweep):
    assert [(failure.language, failure.task) for failure in finished_sweep.result.failures] == [("amh", "data")]


def test_the_winner_has_the_lowest_dev_cer(finished_sweep):
    results = {run.name: read_json(run / "result.json") for run in finished_sweep.runs_directory.iterdir()}
    dev_cer = {name: result["scores"]["kat"]["dev"]["cer"] for name, result in results.items()}
    assert dev_cer.keys() == {"full-1", "full-2"}
    assert dev_cer[finished_sweep.winner] == min(dev_cer.values())


def test_only_the_winner_keeps_its_model(finished_sweep):
    assert [path.parent.name for path in finished_sweep.runs_directory.glob("*/model")] == [finished_sweep.winner]


def test_the_published_models_can_be_served(finished_sweep):
    models = ModelRegistry(finished_sweep.directory / "models").models
    assert {name: model.language_codes for name, model in models.items()} == {"kat": ("kat",)}


def test_the_runs_of_a_language_share_the_base_scores_and_the_tokenizer(finished_sweep):
    cache_paths = finished_sweep.directory.glob("languages/kat/cache/*.json")
    assert sorted(path.name[:4] for path in cache_paths) == ["base", "toke"]


def test_repeating_a_finished_sweep_trains_nothing(finished_sweep):
    result = finished_sweep.run_sweep()
    assert result.winners == finished_sweep.result.winners
    assert not result.seconds.get("run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 3}, "minutes was not set, and is 3"),
        ({"settings": {"max_steps": 7}}, "max_steps was 60, and is 7"),
    ],
)
def test_a_change_to_finished_work_is_rejected(finished_sweep, options, message):
    with pytest.raises(BuzzError, match=message):
        finished_sweep.run_sweep(**options)


@pytest.fixture(scope="module")
def report_tables(finished_sweep):
    return report(finished_sweep.directory).tables


def test_the_report_has_the_winner_and_the_papers_result(finished_sweep, report_tables):
    [row] = report_tables["winners"]
    assert row["Winner"] == finished_sweep.winner
    assert row["Paper: Whisper"] > 0


def test_the_report_has_the_latency_by_script_and_overall(report_tables):
    assert [row["System"] for row in report_tables["latency"]] == ["whisper", "full"] * 2


def test_the_report_lists_failures(report_tables):
    assert report_tables["failures"][0]["Language"] == "Amharic"


def test_a_script_needs_no_main_guard_and_its_process_loads_neither_ray_nor_torch(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines() == ["started", "['data'] set()"]


def test_a_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(BuzzError, match="not a buzzasr sweep"):
        sweep("auto", languages="ka", corpus="missing", out=tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_saves_a_checkpoint_and_stops_the_worker(random_model_directory, corpus, tmp_path):
    command = [sys.executable, "-m", "buzzasr", "sweep", "auto", "--languages", "ka", "--corpus", corpus]
    command += ["--base", random_model_directory, "--out", tmp_path, "--device", "cpu"]
    command += ["--set", "max_steps=100000", "checkpoint_seconds=3600", "eval_every=100000"]
    run_directory = tmp_path / "languages/kat/runs/auto-42"
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            wait_for_file(run_directory, "metrics.jsonl")
            # The trainer installs its signal handlers just after it creates that file.
            time.sleep(0.5)
            [worker] = driver.children()
        finally:
            os.killpg(driver.pid, signal.SIGINT)
        try:
            _, stderr = driver.communicate(timeout=180)
        except subprocess.TimeoutExpired:
            driver.kill()
            raise
    assert driver.returncode == 130
    assert "Traceback" not in stderr
    assert not worker.is_running()
    assert (run_directory / "checkpoints/last.safetensors").is_file()
