"""Corpora, plans, sweeps, studies and tokenizers that earlier commits wrote open and continue."""

from pathlib import Path

import pytest
from golden.archives import read_manifests

import buzzasr
from buzzasr.utils.io import read_json

MANIFESTS = read_manifests()
SWEEP_COMMITS = [commit for commit, manifest in MANIFESTS.items() if "sweep" in manifest]
JSON_COMMITS = [commit for commit, manifest in MANIFESTS.items() if "json_outputs" in manifest]
PLAN = "stored/plan.toml"


@pytest.fixture(params=SWEEP_COMMITS)
def manifest(request, open_archive):
    open_archive(request.param)
    return MANIFESTS[request.param]


@pytest.fixture(params=JSON_COMMITS)
def outputs_by_command(request, open_archive):
    """The stored output of each command line, by its first two words."""
    open_archive(request.param)
    json_outputs = MANIFESTS[request.param]["json_outputs"]
    return {" ".join(command.split()[:2]): output for command, output in json_outputs.items()}


def test_a_prepared_corpus_has_its_stored_rows(manifest):
    splits = buzzasr.data.check("stored/prepared", language="ka").splits
    sizes = {name: {"utterances": split.utterances, "hours": split.hours} for name, split in splits.items()}
    assert sizes == {name: pytest.approx(size) for name, size in manifest["prepared_splits"].items()}


def test_a_plan_expands_to_the_same_jobs(manifest):
    expected_jobs = manifest["sweep"]["jobs"]
    jobs = buzzasr.sweep(PLAN, dry_run=True, device="cpu").jobs
    assert [{name: job[name] for name in expected_jobs[0]} for job in jobs] == expected_jobs


@pytest.mark.slow
def test_a_finished_sweep_returns_its_winners_without_training(manifest):
    result = buzzasr.sweep(PLAN, out="stored/sweep-finished", device="cpu")
    assert result.failures == []
    assert result.winners == manifest["sweep"]["winners"]
    assert "run" not in result.seconds


@pytest.mark.slow
def test_an_unfinished_sweep_resumes_its_interrupted_run(manifest):
    runs_directory = Path("stored/sweep-unfinished/languages/kat/runs")
    [checkpoints_directory] = runs_directory.glob("*/checkpoints")
    run_directory = checkpoints_directory.parent
    result = buzzasr.sweep(PLAN, out="stored/sweep-unfinished", device="cpu")
    assert result.failures == []
    assert "Resuming from step" in (run_directory / "log.txt").read_text("utf-8")
    assert read_json(run_directory / "result.json")["scores"]["kat"]["test"]["utterances"] == 2


def test_report_reads_a_stored_sweep(manifest):
    page = Path(buzzasr.report("stored/sweep-finished").page).read_text("utf-8")
    assert "Georgian" in page


def test_the_winner_of_a_stored_sweep_evaluates(manifest):
    result = buzzasr.evaluate("stored/sweep-finished/models/kat", "corpus", ignore_spaces=True, device="cpu")
    assert result.characters == manifest["sweep"]["winners"]["kat"]["test"]["characters"]


def test_a_stored_study_keeps_its_trial_and_adds_another(outputs_by_command):
    arguments = {"language": "ka", "base": "base", "settings": {"max_steps": 2}}
    trials = buzzasr.tune("corpus", out="stored/study", trials=2, **arguments).trials
    assert [trial.state for trial in trials] == ["complete", "complete"]
    assert outputs_by_command["tune corpus"]["best"]["score"] in [trial.score for trial in trials]


def test_a_stored_tokenizer_has_its_stored_statistics(outputs_by_command):
    statistics = buzzasr.tokenizer.stats("stored/tokenizer", base="base")
    assert vars(statistics.ours) == pytest.approx(outputs_by_command["tokenizer train"]["ours"])
