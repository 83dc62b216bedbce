"""Run the built-in appendix plans with a small random Whisper, in this process."""

from collections import deque
from concurrent.futures import Future
from contextlib import nullcontext

import pytest
from helpers import read_demo_rows, read_rows, write_rows

from buzzasr import report, sweep
from buzzasr.utils.io import read_json

SOURCES = ("one", "two")

pytestmark = pytest.mark.slow


class InlineExecutor:
    """Runs each task as it is submitted, which saves a worker's import of torch."""

    def __init__(self):
        self.futures = deque()

    def submit(self, function, use_gpu=True):
        future = Future()
        future.set_result(function())
        self.futures.append(future)
        return future

    def wait_for_completion(self):
        return self.futures.popleft()


def write_two_corpora(directory, rows):
    rows_by_source = {"one": (rows[:4], rows[4:5], rows[5:6]), "two": (rows[6:10], [], rows[10:11])}
    for source, split_rows in rows_by_source.items():
        for split, manifest_rows in zip(("train", "dev", "test"), split_rows, strict=True):
            write_rows(directory / source / f"{split}.jsonl", manifest_rows)


@pytest.fixture
def run_appendix(random_model_directory, tmp_path, monkeypatch):
    """Return a function that runs a plan into `tmp_path / "out"`, and requires every task to succeed."""
    monkeypatch.setattr("buzzasr.sweeps.sweep.open_executor", lambda *_: nullcontext(InlineExecutor()))
    write_two_corpora(tmp_path / "ka", read_demo_rows("train", 12))
    write_two_corpora(tmp_path / "hy", read_demo_rows("dev", 12))

    def run_appendix(appendix, languages):
        result = sweep(
            f"appendix-{appendix}",
            out=tmp_path / "out",
            languages=languages,
            corpus=[tmp_path / "{language}" / source for source in SOURCES],
            base=random_model_directory,
            faithful=False,
            seeds=[1],
            settings={"max_steps": 2, "vocabulary_size": 300},
            device="cpu",
        )
        assert result.failures == []
        assert len(result.winners) == len(languages)
        return result

    return run_appendix


def assert_models_are_reported(result, model_count):
    tables = report(result.path).tables
    assert len(tables["systems-compared"]) == model_count
    assert len(tables["by-corpus"]) == len(SOURCES) * model_count


@pytest.mark.parametrize(("appendix", "system_count"), [("c", 6), ("d", 3), ("g", 3)])
def test_every_system_of_an_appendix_is_trained_and_reported(run_appendix, appendix, system_count):
    assert_models_are_reported(run_appendix(appendix, ["ka"]), system_count)


def test_appendix_e_trains_on_the_first_corpus_and_is_scored_on_both(run_appendix, tmp_path):
    assert_models_are_reported(run_appendix("e", ["ka"]), 2)
    run_directory = next(tmp_path.glob("out/languages/kat/runs/first-corpus-*"))
    assert {row["source"] for row in read_rows(run_directory / "data-kat/train.jsonl")} == {"one"}
    assert read_json(run_directory / "summary.json")["data"]["utterances"] == 4


def test_appendix_f_reports_its_three_systems_in_both_languages(run_appendix):
    result = run_appendix("f", ["ka", "hy"])
    assert list(result.winners) == ["kat", "hye"]
    assert_models_are_reported(result, 6)
