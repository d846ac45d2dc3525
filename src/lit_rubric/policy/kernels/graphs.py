"""Replays a function as a CUDA graph, one for each shape of its inputs."""

from collections.abc import Callable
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
        # In the default mode, a CUDA call on any other thread, such as an environment's, would break the capture.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            outputs = self._function(*inputs)
        return _Capture(graph, inputs, outputs)
