import numpy as np
import pytest
from fake_backend import compute_log_softmax, create_ctc_frames

from buzzasr.decoding.types import RescoringWeights
from buzzasr.inference import search_pool
from buzzasr.inference.ctc_search import CtcSearcher, SearchConfig
from buzzasr.lm.kneser_ney import estimate_ngram_lm

CLIPS = [create_ctc_frames(compute_log_softmax(row)) for row in np.random.default_rng(0).normal(size=(2, 12, 5))]
HOTWORDS = [("cab",), ()]


def create_searcher(line):
    lm = estimate_ngram_lm([line])
    return CtcSearcher(SearchConfig("abc ", lm, RescoringWeights.create_default(lm)))


@pytest.fixture(autouse=True)
def single_worker(monkeypatch):
    monkeypatch.setattr(search_pool, "_MIN_FRAMES_FOR_WORKER", 0)
    with search_pool.ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(search_pool, "_executor", executor)
        yield
        executor.submit(lambda: search_pool._thread_state.worker.stop_process()).result()


@pytest.mark.slow
def test_worker_gives_the_local_results_for_more_models_than_it_caches(monkeypatch):
    searchers = [create_searcher(line) for line in ("aaa", "bbb", "ccc", "a b c")] * 2
    expected = [searcher.generate_nbest(CLIPS, HOTWORDS, 4) for searcher in searchers]
    monkeypatch.delattr(CtcSearcher, "generate_nbest")
    assert [search_pool.start_search(searcher, CLIPS, HOTWORDS, 4).result() for searcher in searchers] == expected


@pytest.mark.slow
def test_search_survives_the_death_of_its_worker():
    searcher = create_searcher("abc")
    expected = search_pool.start_search(searcher, CLIPS, HOTWORDS, 4).result()
    search_pool._executor.submit(lambda: search_pool._thread_state.worker._process.kill()).result()
    for _ in range(2):
        assert search_pool.start_search(searcher, CLIPS, HOTWORDS, 4).result() == expected
