"""Run CTC searches in worker processes, so that they overlap with a GPU's encoder and use several cores.

Threads do not suffice: a search holds the GIL for most of its time, and so would also delay the kernel launches.
"""

import atexit
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from uuid import UUID

from buzzasr.decoding.ctc_beam_search import CtcFrames
from buzzasr.inference.ctc_search import CtcSearcher, Hotwords, SearchConfig
from buzzasr.utils.logging import log
from buzzasr.utils.worker_process import WorkerDiedError, WorkerProcess

# Each worker has its own copy of the LM of each cached searcher.
_MAX_WORKER_COUNT = 8
_SEARCHERS_PER_WORKER = 3
# A smaller search takes less time than the start of a process. This is about 80 s of speech.
_MIN_FRAMES_FOR_WORKER = 4000

# One core is left to the thread that feeds the GPU. Each thread has a process, and both start only when needed.
_executor = ThreadPoolExecutor(max(1, min(_MAX_WORKER_COUNT, (os.process_cpu_count() or 1) - 1)), "ctc-search")
_thread_state = threading.local()
# Used in a worker process. The most recently used searcher is last.
_searchers = OrderedDict[UUID, CtcSearcher]()


def start_search(
    searcher: CtcSearcher, clips: Sequence[CtcFrames], hotwords: Sequence[Hotwords], size: int
) -> Future[list[list[str]]]:
    """Start `searcher.generate_nbest` in the background."""
    if sum(len(clip.columns) for clip in clips) < _MIN_FRAMES_FOR_WORKER:
        return _executor.submit(searcher.generate_nbest, clips, hotwords, size)
    return _executor.submit(_call_worker, searcher, clips, hotwords, size)


def _call_worker(
    searcher: CtcSearcher, clips: Sequence[CtcFrames], hotwords: Sequence[Hotwords], size: int
) -> list[list[str]]:
    if not hasattr(_thread_state, "worker"):
        _thread_state.worker = WorkerProcess({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
        atexit.register(_thread_state.worker.stop_process)
    worker: WorkerProcess = _thread_state.worker
    try:
        if not worker.call(partial(_has_searcher, searcher.id)):
            worker.call(partial(_add_searcher, searcher.id, searcher.config))
        return worker.call(partial(_run_search, searcher.id, clips, hotwords, size))
    except WorkerDiedError as error:
        # The system may have killed it for its memory. The next search starts a new process.
        log.warning("A CTC search process has died (%s). Repeating its search in this process.", error)
        return searcher.generate_nbest(clips, hotwords, size)


def _has_searcher(searcher_id: UUID) -> bool:
    return searcher_id in _searchers


def _add_searcher(searcher_id: UUID, config: SearchConfig) -> None:
    _searchers[searcher_id] = CtcSearcher(config)
    if len(_searchers) > _SEARCHERS_PER_WORKER:
        _searchers.popitem(last=False)


def _run_search(
    searcher_id: UUID, clips: Sequence[CtcFrames], hotwords: Sequence[Hotwords], size: int
) -> list[list[str]]:
    _searchers.move_to_end(searcher_id)
    return _searchers[searcher_id].generate_nbest(clips, hotwords, size)
