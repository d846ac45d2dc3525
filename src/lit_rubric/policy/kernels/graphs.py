"""Replays a function as a CUDA graph, one for each shape of its inputs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


def bucket(rows: int) -> int:
    """The batch size whose graph serves this many rows."""
    step = 8 if rows <= 32 else 32
    return -(-rows // step) * step


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class Graphed:
    """The function must be safe to run twice on the same input, as it is run once before it is captured."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._function = function
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        """Its own, since cuBLAS keeps a workspace per stream, which is freed with any graph captured there."""
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in self._captures:
            self._captures[shapes] = self._capture([x.clone() for x in inputs])
        capture = self._captures[shapes]
        for held, x in zip(capture.inputs, inputs, strict=True):
            held.copy_(x)
        capture.graph.replay()
        return tuple(output.clone() for output in capture.outputs)

    def _capture(self, inputs: list[Tensor]) -> _Capture:
        self._function(*inputs)  # compiles and tunes, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a copy or a wait on any other thread, such as an environment's, would break the capture.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # A capture that fails does not switch back from its stream by itself.
        with _no_garbage_collection(), torch.cuda.stream(torch.cuda.current_stream()), capturing:
            outputs = self._function(*inputs)
        return _Capture(graph, inputs, outputs)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an earlier run's graphs would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
