"""The policy's shape without its weights, for commands that should not wait for gigabytes."""

import warnings
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .adapter import with_lora
from .config import PolicyConfig
from .loading import architecture


def skeleton(config: PolicyConfig) -> Any:
    """The peft model on the meta device. A starting adapter that does not fit is refused, as in training."""
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(architecture(config.name))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        return with_lora(base, config, seed=0)
