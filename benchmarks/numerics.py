"""What the GPU's ways of computing do to a real model, as far as a CPU can show it. See docs/gpu.md."""

from unittest import mock

import torch
import transformers
from jsonargparse import auto_cli
from tabulate import tabulate
from workloads import DEVICE

from lit_rubric import Environment, Group, KeywordJudge, PolicyConfig, RubricDataModule, cli
from lit_rubric.grpo.rollout import Rollouts
from lit_rubric.policy import self_test
from lit_rubric.policy.chat import Chat
from lit_rubric.policy.memory import Workload
from lit_rubric.policy.model import Policy
from lit_rubric.policy.path import Path
from lit_rubric.policy.protocols import PromptGroup


def precision(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", prompts: int = 8, new_tokens: int = 64) -> None:
    """Each 16-bit dtype samples answers, and its log-probabilities are set against float32's for the same tokens.

    Args:
        model: A hub id or a folder.
        prompts: Of the built-in questions, with two answers each.
        new_tokens: The most in an answer.
    """
    data = RubricDataModule("builtin:everyday-train", prompts_per_step=prompts, val_size=0)
    data.setup("fit")
    work = Workload(128, new_tokens, prompts, 2)
    exact = Policy(PolicyConfig(model, dtype="float32"), work, 1.0, torch.device(DEVICE), seed=0)
    rows = []
    for config in (PolicyConfig(model, dtype="bfloat16"), PolicyConfig(model, dtype="float16")):
        policy = Policy(config, work, 1.0, torch.device(DEVICE), seed=0)
        rollouts = Rollouts(policy, Chat(config), Environment(), KeywordJudge(), new_tokens)
        groups = rollouts.start(data.batch(0), group_size=2, seed=0).groups()
        sampler, trainer = _logprobs(policy, groups)
        _, expected = _logprobs(exact, groups)
        pairs = {"sampler - float32": sampler - expected, "trainer - float32": trainer - expected}
        pairs["sampler - trainer"] = sampler - trainer
        errors = {name: f"{error.abs().mean():.4f} ({error.abs().max():.3f})" for name, error in pairs.items()}
        rows.append(
            {"dtype": config.dtype, "tokens": len(expected)} | errors | {"self-test": self_test.measure(policy)}
        )
    print("Mean (and largest) absolute difference, in nats a token")
    print(tabulate(rows, "keys", "github"))


def compiled(recipe: str = "quickstart") -> None:
    """Trains a recipe through compiled layers and head, on any device, to set beside a plain run of it.

    Args:
        recipe: A shipped config's name, or a path.
    """
    with mock.patch.object(self_test, "fastest", lambda *_: Path(compiled=True)):
        cli.main(["fit", "--config", recipe, "--trainer.default_root_dir", "runs/compiled"])


@torch.no_grad()
def _logprobs(policy: Policy, groups: tuple[Group, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sampler's, and this policy's own."""
    parts = list(policy.score([PromptGroup(group.prompt, group.episodes) for group in groups]))
    return torch.cat([part.sampler_logprobs for part in parts]), torch.cat([part.logprobs for part in parts])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    auto_cli([precision, compiled])
