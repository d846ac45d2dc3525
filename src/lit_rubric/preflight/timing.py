"""Times one real step of a run, with made-up rewards, for its user to read or to paste into a bug report."""

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TypeVar

import numpy as np
import torch

from ..grpo.module import GRPOModule
from ..grpo.rollout import Rollouts
from ..grpo.settings import workload
from ..grpo.update import accumulate_gradient
from ..judges.base import Judge
from ..policy.loading import dtype_name
from ..policy.memory import GIB
from ..policy.model import Policy
from ..policy.self_test import choose_path
from ..types import Group, Scored, Task, keyed_rng

T = TypeVar("T")

_PACKAGES = ("lit-rubric", "torch", "transformers", "peft")


class _FreeJudge(Judge):
    async def grade(self, task: Task, response: str) -> Sequence[float] | None:
        return [0.0] * len(task.rubric)


def time_step(module: GRPOModule) -> dict[str, str]:
    """The step is the second, since the first captures CUDA graphs. No judge is called, and nothing is saved."""
    device = module.trainer.strategy.root_device
    work = workload(module)
    module.trainer.accelerator.setup_device(device)
    policy, loading = _timed(
        device, lambda: Policy(module.policy_config, work, module.temperature, device, module.seed)
    )
    errors, testing = _timed(device, lambda: choose_path(policy))
    rollouts = Rollouts(policy, module.chat, module.env, _FreeJudge(), module.max_new_tokens)
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0.0, fused=True)

    def sample(step: int) -> list[Scored]:
        pending = rollouts.start(module.data.batch(step), module.group_size, module.seed, "train", step)
        return list(map(_rewarded_at_random, pending.groups()))

    def update(scored: Sequence[Scored]) -> dict[str, float]:
        metrics = accumulate_gradient(policy, module.objective, scored, module.max_new_tokens)
        optimizer.step()
        return metrics

    update(sample(0))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    scored, sampling = _timed(device, lambda: sample(1))
    metrics, updating = _timed(device, lambda: update(scored))
    precision = ", ".join(filter(None, (policy.config.quantize, dtype_name(policy.decoder.dtype))))
    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _PACKAGES)]
    facts = {
        "device": _describe(device),
        "software": ", ".join(versions),
        "model": f"{policy.config.name}, {precision}",
        "batch": f"{work.prompts} prompts × {work.group_size} rollouts, {metrics['tokens']:,} tokens written",
        "path": policy.path.name,
        "self-test": str(errors or "not run on a CPU"),
        "mismatch": f"{metrics['mismatch']:.3f} nats a token",
        "plan": f"{policy.plan.full_rows(work)} full rows at once; {policy.plan.micro_batches}",
        "start": f"{loading:.1f} s to load, {testing:.1f} s to compile and test",
        "step": f"{sampling + updating:.2f} s: {sampling:.2f} sampling, {updating:.2f} updating",
    }
    if device.type == "cuda":
        used = torch.cuda.max_memory_allocated(device)
        reserved = torch.cuda.max_memory_reserved(device)
        facts["peak memory"] = f"{used / GIB:.1f} GiB in use, {reserved / GIB:.1f} reserved"
    return facts


def _rewarded_at_random(group: Group) -> Scored:
    """So that every episode is trained on."""
    reward = keyed_rng("timing").random(len(group.episodes))
    graded = replace(group, outcome=reward)
    return Scored(graded, base=reward, reward=reward, advantage=reward - np.mean(reward))


def _timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / GIB:.1f} GiB, CUDA {torch.version.cuda}"
