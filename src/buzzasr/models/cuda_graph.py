"""Replay a decoder step as a CUDA graph: launching its kernels one by one takes longer than running them."""

import threading
from collections.abc import Callable

import torch

# The allocator cannot release its cache during a capture.
_MIN_UNRESERVED_BYTES = 2**30


class _CaptureState(threading.local):
    """Each capture reuses the stream and the memory pool of the thread's previous graph on that device."""

    def __init__(self) -> None:
        self.previous: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


_capture_state = _CaptureState()


class GraphedStep:
    """A thread may use one instance at a time, since its graphs share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reset()

    def reset(self) -> None:
        """Call when a tensor that the step reads or writes has been replaced."""
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[[], None]) -> None:
        """Run eagerly once, as a warm-up, and then as a graph. `step` must work in place, without synchronising."""
        if not self._is_warm:
            step()
            self._is_warm = True
            return
        if self._graph is None:
            self._graph = self._capture_graph(step)
        self._graph.replay()

    def _capture_graph(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not with `torch.cuda.graph`, which always synchronises and empties the allocator's cache."""
        if torch.cuda.mem_get_info(self._device)[0] < _MIN_UNRESERVED_BYTES:
            torch.cuda.empty_cache()
        previous = _capture_state.previous.get(self._device)
        stream = previous[0] if previous else torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin(previous[1].pool() if previous else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        _capture_state.previous[self._device] = stream, graph
        return graph
