"""A torch.compile backend that has Inductor write each graph's CUDA kernels, and runs none of them.

The program runs on the meta device, since autograd refuses fake CUDA tensors. Each forward and backward graph moves to
"cuda" just before Inductor, and keeps Dynamo's symbols, so the guards that CUDA code needs are really installed.
"""

import contextlib
import copy
import functools
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, scheduler, utils
from torch._inductor.runtime import hints, triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map

import cards

META = torch.device("meta")
_INDUCTOR_SETTINGS = {
    "fx_graph_cache": False,
    "autotune_local_cache": False,
    "joint_graph_constant_folding": False,  # which would drop every operation on the meta device
}


class Kernel(NamedTuple):
    """Inductor's source, with the block sizes that it would try."""

    tuner: CachingAutotuner

    def build(self, card):
        """The first choice of block sizes that fits, or else the last. Inductor, too, passes over those that do not."""
        tuner = copy.copy(self.tuner)
        tuner.device_props = tuner.device_props._replace(cc=card.arch, major=card.capability[0])
        with _seen_by_inductor(card), torch._inductor.config.patch(use_static_cuda_launcher=False):
            for config in tuner.configs:
                binary = cards.Binary.of(tuner._precompile_config(config).kernel)
                if binary.shared_memory <= card.shared_memory:
                    break
        return binary


class Graph(NamedTuple):
    module: str
    function: str
    is_backward: bool
    kernels: list[Kernel]


@contextlib.contextmanager
def compiling_for(card, only=None):
    """Gives a list that grows by each graph that is compiled. With `only`, other modules' functions stay eager."""
    graphs = []
    real_compile = torch.compile

    def compile(function, **options):
        if only and function.__module__ != only.__name__:
            return function

        def lower(module, _, **lowering):
            kernels = _write_kernels(module, card, lowering)
            graphs.append(Graph(function.__module__, function.__name__, lowering.get("is_backward", False), kernels))
            return make_boxed_func(module)

        return real_compile(function, backend=functools.partial(compile_fx.compile_fx, inner_compile=lower), **options)

    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.object(triton.JITFunction, "run"),
        mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
        mock.patch.multiple(torch.Tensor, **{name: _reading_zeros(name) for name in ("cpu", "item")}),
        torch._inductor.config.patch(_INDUCTOR_SETTINGS),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield graphs


def _reading_zeros(method):
    real = getattr(torch.Tensor, method)
    return lambda x: real(torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x)


def _write_kernels(module, card, options):
    kernels = []
    moved = _moved_to_cuda(module)
    inputs = [node.meta["val"] for node in moved.graph.find_nodes(op="placeholder")]
    utils.clear_caches()  # they hold the previous card's properties, and its kernels
    hints.DeviceProperties.create.cache_clear()
    with (
        _seen_by_inductor(card),
        mock.patch.object(CachingAutotuner, "precompile", lambda tuner, *_, **__: kernels.append(Kernel(tuner))),
    ):
        compile_fx.compile_fx_inner(moved, inputs, **options)
    return kernels


@contextlib.contextmanager
def _seen_by_inductor(card):
    with cards.installed(card):
        properties, yes = torch.cuda.get_device_properties, mock.Mock(return_value=True)
        with (
            mock.patch.multiple(
                CudaInterface, get_device_properties=properties, is_available=yes, is_bf16_supported=yes
            ),
            mock.patch.object(CudaInterface.Worker, "get_device_properties", properties),
            mock.patch.object(scheduler, "has_triton", yes),
            mock.patch.object(triton_helpers, "set_driver_to_gpu"),
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", create=True),  # the written code imports it
        ):
            yield


def _moved_to_cuda(module):
    module = copy.deepcopy(module)
    for part in module.modules():
        for node in part.graph.nodes:
            node.kwargs = tree_map(_on_cuda, dict(node.kwargs))
            if "val" in node.meta:
                node.meta["val"] = tree_map(_on_cuda, node.meta["val"])
        part.recompile()
    return module


def _on_cuda(value):
    if isinstance(value, torch.Tensor):
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=cards.CUDA)
    return cards.CUDA if isinstance(value, torch.device) else value
