import threading
from contextlib import contextmanager

import pytest
from fake_backend import create_fake_driver, make_speech

from buzzasr import BuzzError
from buzzasr.audio.segmentation import AudioChunk
from buzzasr.inference.batching import DynamicBatcher
from buzzasr.inference.worker_pool import WorkerPool


@contextmanager
def create_paused_batcher(driver):
    """The only worker is blocked within the context, and has finished the queue after it."""
    resume_event = threading.Event()
    with WorkerPool() as worker_pool:
        worker_pool.submit(resume_event.wait)
        try:
            yield DynamicBatcher(driver, worker_pool)
        finally:
            resume_event.set()


def submit_texts(batcher, texts):
    return [batcher.submit_chunk(AudioChunk(0, make_speech(text)), "ka", False) for text in texts]


def test_queued_chunks_are_encoded_in_one_batch():
    driver = create_fake_driver()
    with create_paused_batcher(driver) as batcher:
        submit_texts(batcher, ["one", "three", "ten"])
    assert [len(batch) for batch in driver.backend.encoded_batches] == [3]


def test_each_future_gets_the_result_of_its_chunk():
    texts = ["a longer text", "one", "three"]
    with create_paused_batcher(create_fake_driver()) as batcher:
        futures = submit_texts(batcher, texts)
    assert [future.result()[0].segment.text for future in futures] == texts


def test_a_cancelled_chunk_is_not_encoded():
    driver = create_fake_driver()
    with create_paused_batcher(driver) as batcher:
        cancelled_future, _ = submit_texts(batcher, ["cancelled", "kept"])
        cancelled_future.cancel()
    assert driver.backend.encoded_batches == [[len(make_speech("kept"))]]


def test_a_backend_error_reaches_every_future_of_the_batch():
    def raise_error(_):
        raise BuzzError("Out of memory.")

    with create_paused_batcher(create_fake_driver(recognize=raise_error)) as batcher:
        futures = submit_texts(batcher, ["one", "two"])
    for future in futures:
        with pytest.raises(BuzzError, match="Out of memory"):
            future.result()


def test_a_batch_beside_a_running_one_waits_for_a_chunk_that_is_being_read():
    started_event = threading.Event()
    resume_event = threading.Event()

    def recognize(_):
        if not started_event.is_set():
            started_event.set()
            resume_event.wait(30)
        return "text"

    def generate_chunks():
        [future] = submit_texts(batcher, ["queued"])
        with pytest.raises(TimeoutError):
            future.result(timeout=0.1)
        yield future

    with WorkerPool(2, 2) as worker_pool:
        batcher = DynamicBatcher(create_fake_driver(recognize=recognize), worker_pool)
        [running_future] = submit_texts(batcher, ["running"])
        started_event.wait(30)
        try:
            [queued_future] = batcher.track_reading(generate_chunks())
            assert queued_future.result(timeout=30)
            assert not running_future.done()
        finally:
            resume_event.set()
