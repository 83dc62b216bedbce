import shlex
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest

import buzzasr
from buzzasr.cli.main import main
from buzzasr.training.trainer import Trainer

SETTINGS = {"max_steps": 2, "eval_every": 1, "dev_utterances": 1, "batch_utterances": 2, "tokenizer": "warm"}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tune")]


@pytest.fixture
def run_search(random_model_directory, corpus, tmp_path):
    return partial(buzzasr.tune, corpus, language="ka", out=tmp_path, base=random_model_directory, settings=SETTINGS)


@pytest.fixture(scope="module")
def finished_search(random_model_directory, corpus, tmp_path_factory):
    """A study of one trial. Its path has a space and it has a corpus option, which the printed command must keep."""
    directory = tmp_path_factory.mktemp("tune") / "my search"
    options = {"language": "ka", "base": random_model_directory, "settings": SETTINGS, "max_hours": 0.01}
    run_search = partial(buzzasr.tune, corpus, out=directory, **options)
    return SimpleNamespace(result=run_search(trials=1), directory=directory, run_search=run_search)


def test_an_interrupted_trial_is_resumed_first(run_search, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_validation", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run_search(trials=1)
    [interrupted_directory] = tmp_path.glob("trial-*")
    [trial] = run_search(trials=1).trials
    assert trial.state == "complete"
    assert Path(trial.run) == interrupted_directory


def test_only_the_best_complete_trial_keeps_its_model(run_search, tmp_path, monkeypatch):
    run_search(trials=2)
    monkeypatch.setattr(optuna.pruners.MedianPruner, "prune", lambda *_: True)
    result = run_search(trials=3)
    assert [trial.state for trial in result.trials] == ["complete", "complete", "pruned"]
    assert len({trial.run for trial in result.trials}) == 3
    assert result.best.score == min(trial.score for trial in result.trials[:2])
    assert [str(path.parent) for path in tmp_path.glob("*/model")] == [result.best.run]


def test_fixed_settings_are_not_searched(finished_search):
    searched_names = finished_search.result.best.settings.keys()
    assert searched_names == {"decoder_rate", "weight_decay", "schedule", "decay", "warmup_steps"}


def test_a_study_with_other_arguments_is_rejected(finished_search):
    with pytest.raises(buzzasr.BuzzError, match="a search with other settings"):
        finished_search.run_search(trials=2, recipe="full")


def test_the_printed_command_reproduces_the_best_trial(finished_search):
    result = finished_search.result
    with pytest.raises(SystemExit, match=r"^0$"):
        main(shlex.split(result.command)[1:])
    weights_path = Path("model", "model.safetensors")
    expected_weights = (result.best.run / weights_path).read_bytes()
    assert (finished_search.directory / "best" / weights_path).read_bytes() == expected_weights
