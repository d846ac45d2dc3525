"""Loads a base model, and refuses those that our decoder would compute wrongly."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from ..errors import InputError, require
from .config import PolicyConfig
from .path import AMPERE, capability_of

FAMILIES = ("qwen3", "qwen2", "llama", "mistral")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def architecture(name: str) -> Any:
    """The model's transformers config. No weights are read."""
    require(
        Path(name).is_dir() or not name.startswith((".", "/", "~")),
        f"model.policy.name: no folder {Path(name).absolute()}.",
    )
    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"model.policy.name: cannot load {name!r}: {str(error).splitlines()[0]}") from error
    family = config.model_type
    require(family in FAMILIES, f"{name} is a {family} model; lit-rubric computes only {', '.join(FAMILIES)}.")
    layer_types = getattr(config, "layer_types", None)
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    require(not slides, f"{name} uses sliding-window attention, which lit-rubric does not compute.")
    rope = config.rope_parameters["rope_type"]
    require(rope in _FIXED_ROPES, f"{name} uses {rope} RoPE scaling, which lit-rubric does not compute.")
    require(
        not getattr(config, "quantization_config", None),
        f"{name} is already quantized. Name the original model, and set model.policy.quantize to nf4.",
    )
    return config


def compute_dtype(config: PolicyConfig, capability: tuple[int, int] | None) -> torch.dtype:
    """On a GPU of this compute capability, or on this CPU if it has none."""
    if config.dtype:
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[config.dtype]
    if capability is None:
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    return torch.bfloat16 if capability >= AMPERE else torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def load_base(config: PolicyConfig, device: torch.device) -> Any:
    dtype = compute_dtype(config, capability_of(device))
    nf4 = config.quantize and BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model: Any = AutoModelForCausalLM.from_pretrained(
        config.name, dtype=dtype, device_map={"": device}, quantization_config=nf4
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the weights in an eval-mode pass, and corrupt later gradients.
            module.support_avx512bf16_for_cpu = False
    return model
