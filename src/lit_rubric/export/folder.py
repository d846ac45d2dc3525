"""Writes a checkpoint's policy as a folder that plain peft or transformers loads."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import InputError, require
from ..files import replacing
from ..policy.adapter import peft_names, save_lora, with_lora
from ..policy.chat import Chat
from ..policy.config import PolicyConfig
from ..policy.loading import load_base
from ..policy.skeleton import skeleton
from ..run.checkpoint import SavedRun
from ..run.spec import RunSpec
from .model_card import model_card


@dataclass(frozen=True)
class Snapshot:
    """A run's policy at one step."""

    spec: RunSpec
    policy: PolicyConfig
    step: int
    weights: Mapping[str, torch.Tensor]
    metrics: Mapping[str, float]
    """What the run logged at that step."""
    best: bool
    """Whether it was chosen by its held-out score."""

    @classmethod
    def of(cls, saved: SavedRun, best: bool) -> "Snapshot":
        step, weights = saved.best() if best else (saved.step, saved.checkpoint["state_dict"])
        policy, metrics = saved.policy(), {}
        if run := saved.folder:
            metrics = {tag: value for row in run.read_metrics() if row["step"] == step for tag, value in row.items()}
            # A starting adapter gives only its LoRA settings here. The run's own have the same, and move with the run.
            own = [path for path in (run.adapter, run.best_adapter) if (path / "adapter_config.json").is_file()]
            if policy.adapter and own:
                policy = replace(policy, adapter=str(own[0]))
        return cls(saved.spec, policy, step, weights, metrics, best or saved.is_best)


def export_policy(snapshot: Snapshot, out: Path, merge: bool) -> None:
    with _all_or_nothing(out) as draft:
        Chat(snapshot.policy).tokenizer.save_pretrained(draft)
        (_save_merged if merge else _save_adapter)(snapshot, draft)
        spec = replace(snapshot.spec, policy=snapshot.spec.policy | {"name": snapshot.policy.name})
        card = model_card(spec, snapshot.step, snapshot.metrics, out.resolve().name, snapshot.best, merge)
        (draft / "README.md").write_text(card, encoding="utf-8")


def _save_adapter(snapshot: Snapshot, folder: Path) -> None:
    model = _with_weights(skeleton(snapshot.policy), snapshot)
    # A starting adapter may have named another base, or none, but training used this one.
    lora = model.peft_config["default"]
    lora.base_model_name_or_path, lora.revision, lora.task_type = snapshot.policy.name, None, "CAUSAL_LM"
    save_lora(model, folder, peft_names(snapshot.weights))


def _save_merged(snapshot: Snapshot, folder: Path) -> None:
    """Onto the base as training saw it, rounded or quantized, and in float32: bfloat16 would erase small updates."""
    base = load_base(snapshot.policy, torch.device("cpu"))
    if snapshot.policy.quantize:
        base = base.dequantize()
    model = _with_weights(with_lora(base.float(), snapshot.policy, seed=0), snapshot)
    model.merge_and_unload().save_pretrained(folder)


def _with_weights(model: Any, snapshot: Snapshot) -> Any:
    weights = peft_names(snapshot.weights)
    shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
    require(
        shapes == {name: weight.shape for name, weight in weights.items()},
        f"The checkpoint's adapter does not fit {snapshot.policy.name}: the base or the starting adapter has changed.",
    )
    model.load_state_dict(weights, strict=False, assign=True)
    return model


@contextlib.contextmanager
def _all_or_nothing(out: Path) -> Iterator[Path]:
    """A folder to fill, whose files reach `out` only once all are written."""
    try:
        is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
        require(is_free, f"{out} exists and is not an empty folder.")
        with replacing(out) as draft:
            yield draft
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot export to {out}: {error}") from error
