"""The GPUs that the fast path must build for, and stand-ins that let torch and Triton believe in one."""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)
KIB = 1024
MEMORY = 24 * 2**30


class Card(NamedTuple):
    arch: int
    shared_memory: int
    """The most bytes that one block may ask for."""

    def __str__(self):
        return f"sm_{self.arch}"

    @property
    def capability(self):
        return divmod(self.arch, 10)


T4 = Card(75, 64 * KIB)
A100 = Card(80, 163 * KIB)
RTX_3090 = Card(86, 99 * KIB)
RTX_4090 = Card(89, 99 * KIB)
H100 = Card(90, 227 * KIB)
RTX_5090 = Card(120, 99 * KIB)
CARDS = [T4, A100, RTX_3090, RTX_4090, H100, RTX_5090]


class Binary(NamedTuple):
    """What a kernel needs once ptxas has built it, in bytes."""

    name: str
    shared_memory: int
    spilled: int
    """By each thread."""

    @classmethod
    def of(cls, kernel):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        return cls(kernel.name, kernel.metadata.shared, int(re.search(r"STACK:(\d+)", usage)[1]))


@contextlib.contextmanager
def installed(card):
    """Answers what torch and Triton ask about the GPU. Nothing can run on it."""
    _allow_fake_cuda_tensors()
    major, minor = card.capability
    properties = SimpleNamespace(
        name=str(card),
        gcnArchName="",
        major=major,
        minor=minor,
        total_memory=MEMORY,
        shared_memory_per_block_optin=card.shared_memory,
        multi_processor_count=82,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65536,
        warp_size=32,
        L2_cache_size=6 * 2**20,
    )
    answers = {
        "get_device_properties": properties,
        "current_device": CUDA.index,
        "mem_get_info": (MEMORY, MEMORY),
        "get_per_process_memory_fraction": 1.0,
        "memory_reserved": 0,
    }
    # Triton keeps what it has built by device, so each card gets a number of its own.
    driver = mock.Mock(
        get_current_device=lambda: card.arch, get_current_target=lambda: GPUTarget("cuda", card.arch, 32)
    )
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in answers.items()}),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield


@functools.cache
def _allow_fake_cuda_tensors():
    """Even a fake tensor's operations switch to its device. This lets a CPU build of torch do so, as a no-op."""
    if torch.backends.cuda.is_built():
        return
    source = """
        #include <c10/core/impl/DeviceGuardImplInterface.h>
        namespace c10 { C10_REGISTER_GUARD_IMPL(CUDA, impl::NoOpDeviceGuardImpl<DeviceType::CUDA>); }
    """
    home = Path(torch.__file__).parent
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
        subprocess.run(["g++", "-xc++", "-", *flags, "-o", library.name], input=source, text=True, check=True)
        ctypes.CDLL(library.name)
