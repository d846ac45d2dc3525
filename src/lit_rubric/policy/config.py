"""The policy's settings."""

from dataclasses import dataclass
from typing import Literal

from ..errors import require


@dataclass(frozen=True)
class PolicyConfig:
    """The model to train.

    Args:
        name: A hub id or a folder, of a Qwen3, Qwen2 or Llama-style chat model.
        lora_rank: The rank of the adapter, which covers every linear layer but the head.
        lora_alpha: The adapter's output is scaled by this over the rank.
        adapter: A PEFT adapter to start from. It brings its own rank and alpha.
        quantize: Keep the base weights in 4 bits.
        dtype: What the base computes in. By default bfloat16; without it, float16 on a GPU and float32 on a CPU.
        thinking: Let Qwen3 think before it answers. Thinking is never graded.
        gradient_checkpointing: Compute activations twice to save memory. By default, only on a GPU that needs it.
        micro_batch_tokens: Tokens in one forward and backward pass. By default sized to the GPU.
        cache_gib: The most memory that the sampler's cache may take. By default sized to the GPU.
        compile: On a GPU, take the fast path if it passes a self-test: compiled layers, Triton and CUDA graphs.
    """

    name: str
    lora_rank: int = 16
    lora_alpha: float = 32.0
    adapter: str | None = None
    quantize: Literal["nf4"] | None = None
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    thinking: bool = False
    gradient_checkpointing: bool | None = None
    micro_batch_tokens: int | None = None
    cache_gib: float | None = None
    compile: bool = True

    def __post_init__(self) -> None:
        for name in ("lora_rank", "lora_alpha", "micro_batch_tokens", "cache_gib"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.policy.{name} must be positive, not {value}.")
        require(self.quantize in (None, "nf4"), f"model.policy.quantize must be nf4 or null, not {self.quantize!r}.")
        require(
            self.dtype in (None, "bfloat16", "float16", "float32"),
            f"model.policy.dtype must be bfloat16, float16, float32 or null, not {self.dtype!r}.",
        )
