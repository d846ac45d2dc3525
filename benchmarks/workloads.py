"""The shapes to time, random-weight Qwen3 models of those shapes, and the least time that hardware allows."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from lit_rubric import Criterion, PolicyConfig, Task
from lit_rubric.policy.loading import compute_dtype
from lit_rubric.policy.path import capability_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = compute_dtype(PolicyConfig(""), capability_of(torch.device(DEVICE)))
END = 0
# Hidden size, MLP size, layers, query heads, key heads, head size, vocabulary. "small" is ours; the rest are Qwen3's.
SIZES = {
    "small": (256, 768, 4, 4, 2, 64, 8192),
    "0.6B": (1024, 3072, 28, 16, 8, 128, 151_936),
    "1.7B": (2048, 6144, 28, 16, 8, 128, 151_936),
    "4B": (2560, 9728, 36, 32, 8, 128, 151_936),
}


@dataclass(frozen=True)
class Workload:
    size: str
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int

    @classmethod
    def named(cls, name: str) -> "Workload":
        """One of WORKLOADS, or its five fields with commas between."""
        size, *numbers = WORKLOADS.get(name, name).split(",")
        return cls(size, *map(int, numbers))

    def texts(self, count: int, seed: int = 0) -> list[str]:
        words = np.random.default_rng(seed).integers(1, SIZES[self.size][-1], (count, self.prompt_tokens))
        return [" ".join(f"t{word}" for word in row) for row in words]

    def tasks(self, count: int) -> list[Task]:
        rubric = tuple(Criterion(f"Makes point {i}.") for i in range(12))
        return [Task(str(i), ({"role": "user", "content": text},), rubric) for i, text in enumerate(self.texts(count))]


WORKLOADS = {
    "A": "0.6B,16,8,256,512",
    "B": "1.7B,16,8,256,512",
    "C": "1.7B,8,16,2048,256",
    "D": "4B,16,8,256,512",
    "cpu": "0.6B,2,8,128,64",
    "small": "small,16,8,64,96",
}


def save_model(size: str, folder: Path) -> None:
    hidden, mlp, layers, heads, key_heads, head_dim, vocabulary = SIZES[size]
    shape = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "head_dim": head_dim}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": vocabulary}
    config = Qwen3Config(**shape, tie_word_embeddings=True, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": END} | {f"t{i}": i for i in range(1, vocabulary)}, unk_token="t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[-1].content }}"
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def floor(work: Workload) -> float:
    """Seconds for a full-length step at this device's measured bandwidth and matrix speed.

    Each decoding step reads the weights, each group's prompt and each row's past once, or does its arithmetic if that
    takes longer. The update does four operations per weight and token, and attention forward and backward.
    """
    hidden, mlp, layers, heads, key_heads, head_dim, vocabulary = SIZES[work.size]
    weights = layers * hidden * (2 * (heads + key_heads) * head_dim + 3 * mlp) + vocabulary * hidden
    rows, prompt, new = work.prompts * work.group, work.prompt_tokens, work.new_tokens
    side = 8192 if DEVICE == "cuda" else 2048
    square, block = (torch.randn(n, side, device=DEVICE, dtype=DTYPE) for n in (side, 2**30 // DTYPE.itemsize // side))
    flops, bandwidth = 2 * side**3 / _best(lambda: square @ square.T), 2**30 / _best(block.view(torch.float32).sum)
    cached = 2 * layers * key_heads * head_dim * (work.prompts * prompt + rows * new / 2)
    decoding = new * max(DTYPE.itemsize * (weights + cached) / bandwidth, 2 * weights * rows / flops)
    pairs = work.prompts * prompt**2 / 2 + rows * new * (prompt + new / 2)
    update = 4 * weights * (work.prompts * prompt + rows * new) + 14 * layers * heads * head_dim * pairs
    return decoding + update / flops


def _best(function: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = now()
        function()
        times.append(now() - start)
    return min(times)
