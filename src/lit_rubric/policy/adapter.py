"""The LoRA adapter, which peft makes, loads and saves."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError

from ..errors import InputError, require
from ..files import replacing
from .config import PolicyConfig

_NOT_PLAIN = "model.policy.adapter: {} is not plain LoRA on the projections of every layer."
_LORA_WEIGHTS = ("_proj.lora_A.default.weight", "_proj.lora_B.default.weight")


def with_lora(base: Any, config: PolicyConfig, seed: int) -> Any:
    """peft keeps the adapter in float32, whatever the base is in."""
    # Drawn on the CPU, whatever Lightning has made the default device, so that a seed gives one adapter everywhere.
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if config.adapter:
            return _load_adapter(base, config.adapter)
        lora: dict[str, Any] = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora))


def rank_and_alpha(config: PolicyConfig) -> tuple[int, float]:
    """A starting adapter brings its own."""
    if not config.adapter:
        return config.lora_rank, config.lora_alpha
    lora = _lora_config(config.adapter)
    return lora.r, lora.lora_alpha


def _lora_config(source: str) -> Any:
    try:
        lora = PeftConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise _cannot_load(source, error) from error
    require(isinstance(lora, LoraConfig), _NOT_PLAIN.format(source))
    return lora


def _cannot_load(source: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300]
    return InputError(f"model.policy.adapter: cannot load {source!r} onto this model: {cause}")


def _load_adapter(base: Any, source: str) -> Any:
    lora = _lora_config(source)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # peft would train on from zeros
            model = PeftModel.from_pretrained(base, source, is_trainable=True)
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        raise _cannot_load(source, error) from error
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    variants = ("rank_pattern", "alpha_pattern", "layers_to_transform", "alora_invocation_tokens")
    is_a_variant = any(getattr(lora, variant, None) for variant in variants)
    only_projections = all(name.endswith(_LORA_WEIGHTS) for name in trained)
    require(only_projections and not is_a_variant, _NOT_PLAIN.format(source))
    return model


class _BesideTheBase(torch.nn.ParameterDict):
    """Lightning moves a module to the CPU after a fit, but the base is no part of the module, and would stay behind."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        here = next(self.parameters()).device
        asked = fn(torch.empty(0, device=here)).device
        require(
            asked.type != "cuda" or asked == here,
            "The policy stays where it was loaded. Choose its device with map_location, or in the Trainer.",
        )
        return self


def trainable(model: Any) -> torch.nn.ParameterDict:
    """The adapter's weights under peft's names, with slashes for the dots that a key cannot hold."""
    named = [(name.replace(".", "/"), weight) for name, weight in model.named_parameters() if weight.requires_grad]
    return _BesideTheBase(named)  # from pairs, as it would sort a dict


def peft_names(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A module's or a checkpoint's `state_dict`, under peft's own names again."""
    return {name.partition(".")[2].replace("/", "."): weight for name, weight in state.items()}


def save_lora(model: Any, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
    """Each file appears whole or not at all."""
    with replacing(folder) as draft:
        try:
            model.save_pretrained(draft, state_dict=dict(weights), save_embedding_layers=False)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (draft / "README.md").unlink()  # peft's blank model card
