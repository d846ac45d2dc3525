"""Which of the GPU's means of speed are in use. With none, the policy runs plain PyTorch, as on a CPU."""

from dataclasses import dataclass

import torch

from .config import PolicyConfig

AMPERE = (8, 0)
"""The compute capability from which a GPU has bfloat16, and Triton uses its tensor cores."""


@dataclass(frozen=True)
class Path:
    compiled: bool = False
    """Layers and head go through torch.compile."""
    kernels: bool = False
    """The sampler runs our Triton kernels."""
    graphs: bool = False
    """And replays each decoding step as a CUDA graph."""
    flex: bool = False
    """The update attends with FlexAttention."""

    @property
    def name(self) -> str:
        return "plain" if self == PLAIN else "fast"


PLAIN = Path()


def fastest(config: PolicyConfig, dtype: torch.dtype, capability: tuple[int, int] | None) -> Path:
    """On a GPU of this compute capability, or on a CPU if it has none. The self-test decides whether it is taken."""
    if capability is None or not config.compile or dtype == torch.float32:
        return PLAIN
    # On older cards PyTorch's own attention is the faster, as it does use their tensor cores.
    return Path(compiled=True, kernels=True, graphs=True, flex=capability >= AMPERE)


def capability_of(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
