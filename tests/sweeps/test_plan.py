from dataclasses import replace

import pytest
from helpers import read_rows, write_corpus
from training.run_helpers import DATASET_STATISTICS

from buzzasr import BuzzError, sweep
from buzzasr.training.auto_recipe import resolve_auto_recipe
from buzzasr.training.recipes import resolve_paper_recipe


def estimate_plan(plan, **options):
    return sweep(plan, dry_run=True, device="cpu", **options)


@pytest.mark.parametrize(
    ("plan", "run_count"),
    [
        ("paper", 1530),
        ("auto", 102),
        ("appendix-c", 102),
        ("appendix-d", 153),
        ("appendix-e", 102),
        ("appendix-f", 81),
        ("appendix-g", 153),
    ],
)
def test_the_built_in_plans_have_the_papers_runs(plan, run_count, tmp_path):
    result = estimate_plan(plan, out=tmp_path / "out")
    assert len(result.jobs) == run_count
    assert min(result.estimate.values()) > 0
    assert not list(tmp_path.iterdir())


@pytest.fixture
def overridden_jobs(tmp_path):
    write_corpus(tmp_path / "ka")
    (tmp_path / "plan.toml").write_text(
        '\ufefflanguages = ["ka", "hy"]\r\ncorpora = ["{language}", "none-*"]\r\n'
        "settings = { alpha = 0.3, epochs = 2 }\r\n"
        '[language.Armenian]\r\ncorpora = "ka"\r\nsettings = { epochs = 3 }',
        "utf-8",
    )
    return estimate_plan(tmp_path / "plan.toml", seeds=[1], settings={"alpha": "0.7"}).jobs


def test_corpus_paths_are_relative_to_the_plan(overridden_jobs, tmp_path):
    corpora = {job["language"]: job["corpora"] for job in overridden_jobs}
    assert corpora == {"kat": [str(tmp_path / "ka")], "hye": [str(tmp_path / "ka")]}


def test_arguments_and_language_tables_override_the_plans_settings(overridden_jobs):
    expected = [{"alpha": 0.7, "epochs": epochs, "seed": 1} for epochs in (2, 3)]
    assert [job["settings"] for job in overridden_jobs] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("languages = [", "not valid TOML"),
        ('langauges = "am"', "at languages"),
        ('languages = "am"\nsettings = { alfa = 1 }', "no setting 'alfa'"),
        ('languages = "am"\nreading = { hours = 1 }', "no option 'hours'"),
        ('languages = "am"\nfaithful = true', "cannot be faithful"),
        ('languages = "am"\n[[systems]]\nname = "../up"', r"systems\.1\.name"),
        ('languages = "x-../../up"', "not a valid directory name"),
        ('languages = "am"\nformat = 9', "Upgrade"),
    ],
)
def test_an_invalid_plan_is_rejected_before_any_output(tmp_path, content, message):
    (tmp_path / "plan.toml").write_text(content)
    with pytest.raises(BuzzError, match=message):
        sweep(tmp_path / "plan.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recipe", ["auto", "simple"])
def test_a_dry_run_assumes_the_epochs_that_training_plans(recipe, tmp_path):
    corpus = write_corpus(tmp_path / "ka")
    (tmp_path / "plan.toml").write_text(
        f'languages = "ka"\ncorpora = "ka"\nsystems = [{{name = "a", recipe = "{recipe}"}}]'
    )
    train_seconds = sum(row["duration"] for row in read_rows(corpus / "train.jsonl"))
    statistics = replace(DATASET_STATISTICS, train_seconds=train_seconds)
    config = (
        resolve_auto_recipe(statistics, 100, 0, None, {}, {})[0]
        if recipe == "auto"
        else resolve_paper_recipe(recipe, False, None, statistics, {}, {})
    )
    assert estimate_plan(tmp_path / "plan.toml").jobs[0]["epochs"] == config.epochs
