"""Replays a function as a CUDA graph, one for each batch size."""

from collections.abc import Callable

import torch
from torch import Tensor


def bucket(rows: int) -> int:
    """The batch size whose graph serves this many rows."""
    step = 8 if rows <= 32 else 32
    return -(-rows // step) * step


class Graphed:
    """The function must be safe to run twice on the same input, as it is run once before it is captured."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._function = function
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        size = len(inputs[0])
        if size not in self._graphs:
            self._graphs[size] = self._capture([x.clone() for x in inputs])
        graph, held, outputs = self._graphs[size]
        for buffer, x in zip(held, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return tuple(output.clone() for output in outputs)

    def _capture(self, held: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]:
        self._function(*held)  # compiles and tunes, which cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = self._function(*held)
        return graph, held, outputs
