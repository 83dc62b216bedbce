from itertools import count
from types import SimpleNamespace

import pytest
from helpers import DEMO_CORPUS, read_demo_rows, write_corpus

import buzzasr


def test_the_corpus_is_under_3_mb():
    assert sum(path.stat().st_size for path in DEMO_CORPUS.iterdir()) < 3_000_000


def test_the_licence_states_that_the_speech_is_synthetic():
    assert "synthetic" in (DEMO_CORPUS / "LICENSE").read_text()


@pytest.mark.parametrize("field", ["text", "speaker"])
def test_the_test_split_is_disjoint_from_train(field):
    assert not {row[field] for row in read_demo_rows("test")} & {row[field] for row in read_demo_rows("train")}


@pytest.mark.slow
@pytest.mark.network
def test_the_demo_trains_a_model_that_beats_whisper(tmp_path, monkeypatch):
    # A simulated clock gives the time-limited run the same number of steps on any machine.
    ticks = count()
    clock = SimpleNamespace(monotonic=lambda: next(ticks) / 4)
    monkeypatch.setattr("buzzasr.training.time_budget.time", clock)
    monkeypatch.setattr("buzzasr.training.comparison.time", clock)
    # The base is slow to score, because it generates tokens up to the length limit.
    monkeypatch.setattr("buzzasr.example.demo.DEMO_CORPUS", write_corpus(tmp_path / "corpus", train=400, dev=4, test=4))
    result = buzzasr.demo(tmp_path / "run", minutes=0.5)
    assert result.after.cer < result.before.cer / 2
    assert [example.said for example in result.examples] == [row["text"] for row in read_demo_rows("test", 3)]
