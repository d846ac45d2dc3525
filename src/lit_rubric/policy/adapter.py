"""The LoRA adapter, which peft makes, loads and saves."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model

from ..errors import InputError, require
from .config import PolicyConfig


def with_lora(base: Any, config: PolicyConfig, seed: int) -> Any:
    """peft keeps the adapter in float32, whatever the base is in."""
    # Drawn on the CPU, whatever Lightning has made the default device, so that a seed gives one adapter everywhere.
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if config.adapter:
            return _load_adapter(base, config.adapter)
        lora: dict[str, Any] = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora))


def _load_adapter(base: Any, source: str) -> Any:
    try:
        lora = PeftConfig.from_pretrained(source)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would train on from zeros
            model = PeftModel.from_pretrained(base, source, is_trainable=True)
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"model.policy.adapter: cannot load {source!r} onto this model: {cause}") from error
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    variants = ("rank_pattern", "alpha_pattern", "layers_to_transform", "alora_invocation_tokens")
    require(
        isinstance(lora, LoraConfig)
        and not any(getattr(lora, variant, None) for variant in variants)
        and all(name.endswith(("_proj.lora_A.default.weight", "_proj.lora_B.default.weight")) for name in trained),
        f"model.policy.adapter: {source} is not plain LoRA on the projections of every layer.",
    )
    return model


def trainable(model: Any) -> torch.nn.ParameterDict:
    """The adapter's weights under peft's names, with slashes for the dots that a key cannot hold."""
    return torch.nn.ParameterDict([(n.replace(".", "/"), w) for n, w in model.named_parameters() if w.requires_grad])


def peft_names(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A module's or a checkpoint's `state_dict`, under peft's own names again."""
    return {name.partition(".")[2].replace("/", "."): weight for name, weight in state.items()}


def save_lora(model: Any, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
    """Each file appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as draft:
        model.save_pretrained(draft, state_dict=dict(weights), save_embedding_layers=False)
        for file in Path(draft).glob("adapter_*"):
            file.replace(folder / file.name)
