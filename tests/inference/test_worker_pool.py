import threading

from buzzasr.inference.worker_pool import WorkerPool


def test_single_task_gets_all_cores():
    thread_counts = []
    with WorkerPool(2, 4, thread_counts.append) as pool:
        assert pool.submit(thread_counts.copy).result() == [4]


def test_concurrent_tasks_divide_the_cores():
    thread_counts = []
    barrier = threading.Barrier(2, timeout=30)
    with WorkerPool(2, 4, thread_counts.append) as pool:
        pool.submit(barrier.wait)
        pool.submit(barrier.wait).result()
        # The first task may have started before the second was submitted.
        assert sorted(thread_counts) in ([2, 2], [2, 4])


def test_exit_restores_the_thread_count():
    thread_counts = []
    with WorkerPool(2, 4, thread_counts.append):
        pass
    assert thread_counts == [4]
