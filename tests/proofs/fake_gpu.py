"""Runs eager code on fake CUDA tensors, which have a shape and a device but no data.

torch raises where an operation mixes devices. Whatever the host reads back is 0. A backward pass needs a real device,
so none is run.
"""

import contextlib
import weakref
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cards
from lit_rubric.policy import attention, flex


class Launch(NamedTuple):
    kernel: triton.JITFunction
    arguments: tuple
    options: dict

    def build(self):
        """For the installed card, and specialised to these arguments as a real launch is."""
        return cards.Binary.of(self.kernel.run(*self.arguments, grid=None, warmup=True, **self.options))


class FakeGPU(TorchDispatchMode):
    """Sees every operation."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self.captures = 0
        self.allocated = self.peak = 0
        self._storages = weakref.WeakSet()
        self._capturing = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "lit_rubric":  # a fake tensor would get only the operator's shape function
            with self:
                return OPDEFS[op.name()]._init_fn(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_cuda:
            assert not self._capturing, "The captured step reads a number from the GPU."
            return 0
        result = op(*args, **kwargs)
        if self._capturing:  # a replay would skip the host's part
            assert all(x.is_cuda for x in _tensors(args, kwargs, result)), f"The captured step's {op} uses the host."
        for tensor in _tensors(result):
            self._count(tensor)
        return result

    def launch(self, kernel, *arguments, grid, warmup, **options):
        assert all(x.is_cuda for x in _tensors(arguments, options)), f"{kernel.__name__} got a tensor on the host."
        self.launches.append(Launch(kernel, *tree_map_only(torch.Tensor, _pointer, (arguments, options))))

    @contextlib.contextmanager
    def capture(self, *_, **__):
        self.captures += 1
        with mock.patch.object(self, "_capturing", True):
            yield

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_cuda and storage not in self._storages:
            self._storages.add(storage)
            self.allocated += storage.nbytes()
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.allocated -= size


@contextlib.contextmanager
def running(card):
    gpu = FakeGPU()
    graphs = {"graph": gpu.capture, "CUDAGraph": mock.Mock, "graph_pool_handle": mock.Mock()}
    streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
    with (
        cards.installed(card),
        mock.patch.multiple(torch.cuda, **graphs, **streams),
        mock.patch.object(triton.JITFunction, "run", lambda *given, **named: gpu.launch(*given, **named)),
        mock.patch.multiple(FakeTensor, numpy=_numpy, data_ptr=lambda x: x.storage_offset() * x.itemsize),
        mock.patch.object(torch.autograd, "backward", lambda loss: None),
        mock.patch.multiple(attention, scaled_dot_product_attention=_sdpa, causal_lower_right=lambda *_: None),
        mock.patch.object(flex, "flex_attention", _flex_attention),
        FakeTensorMode(),
        gpu,
    ):
        yield gpu


class _FusedAttention(torch.autograd.Function):
    """Keeps what CUDA's fused kernels keep. torch cannot choose one of them without a device."""

    @staticmethod
    def forward(ctx, q, k, v):
        assert q.device == k.device == v.device
        attended, log_sums = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, attended, log_sums)
        return attended


def _sdpa(q, k, v, *_, **__):
    return _FusedAttention.apply(q, k, v)


def _flex_attention(q, k, v, block_mask, **_):
    assert all(table.device == q.device for table in _tensors(block_mask.as_tuple()))
    index = torch.zeros(1, dtype=torch.int32, device=q.device)
    block_mask.mask_mod(index, index, index, index)
    return _FusedAttention.apply(q, k, v)


def _pointer(tensor):
    """All that Triton looks at in a tensor."""
    address = tensor.data_ptr()
    return SimpleNamespace(dtype=tensor.dtype, data_ptr=lambda: address)


def _numpy(tensor):
    assert tensor.is_cpu, "numpy cannot read a GPU's memory."
    return np.zeros(tensor.shape)


def _tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]
