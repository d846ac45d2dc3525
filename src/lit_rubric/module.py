"""GRPOModule: the algorithm."""

import gc
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.core.optimizer import LightningOptimizer

from .data.module import RubricDataModule
from .defense import Defenses
from .envs.base import Environment
from .errors import RunStopped, require
from .judges.base import Judge
from .loss import Objective
from .mismatch import MismatchGuard
from .policy.adapter import peft_names, save_lora, trainable
from .policy.chat import Chat
from .policy.config import PolicyConfig
from .policy.loading import compute_dtype, dtype_name
from .policy.memory import Workload
from .policy.model import Policy
from .policy.path import capability_of
from .policy.self_test import choose_path
from .rollout import Pending, Rollouts
from .run import console, figures, samples
from .run.base import RunModule
from .run.checkpoint import RunCheckpoint
from .run.folder import write_lines
from .run.resume import describe
from .run.trainer import callbacks_of
from .types import Batch, Group, Scored, StepOutput
from .update import accumulate_gradient, divergence_from_start


class GRPOModule(RunModule):
    """GRPO with LoRA, rewarded by a judge that grades rubrics.

    Args:
        policy: The model to train.
        judge: Grades the rubrics. Tasks that have only short answers need none.
        env: What the policy acts in. By default it answers once.
        objective: The loss and the advantage.
        group_size: Rollouts per prompt.
        max_new_tokens: The most tokens after the prompt, observations included. By default 512; 3072 in search.
        max_prompt_tokens: Longer prompts are left out, never cut.
        temperature: Of sampling, which draws from the full softmax.
        learning_rate: AdamW's, after the warm-up.
        warmup_steps: Updates over which the learning rate rises linearly.
        max_grad_norm: The gradient is clipped to this norm.
        lookahead: Batches that are sampled ahead, so that the GPU works while an API judge thinks.
        val_samples: Responses per held-out prompt.
        budget: Dollars for all API models together. The run saves and stops at the first step past it.
        fork: Start a new run from the checkpoint's weights, even if the data, judges or defenses differ.
    """

    def __init__(
        self,
        policy: PolicyConfig,
        judge: Judge | None = None,
        env: Environment | None = None,
        objective: Objective = Objective(),  # noqa: B008 (it is frozen)
        group_size: int = 8,
        max_new_tokens: int | None = None,
        max_prompt_tokens: int = 2048,
        temperature: float = 1.0,
        learning_rate: float = 1e-5,
        warmup_steps: int = 0,
        max_grad_norm: float = 1.0,
        lookahead: int = 0,
        val_samples: int = 1,
        budget: float | None = None,
        fork: bool = False,
    ) -> None:
        super().__init__(budget, fork)
        self.automatic_optimization = False
        self.policy_config, self.judge, self.env, self.objective = policy, judge, env or Environment(), objective
        self.group_size, self.val_samples, self.temperature = group_size, val_samples, temperature
        self.max_new_tokens = self.env.max_new_tokens if max_new_tokens is None else max_new_tokens
        self.max_prompt_tokens, self.lookahead = max_prompt_tokens, lookahead
        self.learning_rate, self.warmup_steps, self.max_grad_norm = learning_rate, warmup_steps, max_grad_norm
        require(judge is None or isinstance(judge, Judge), f"model.judge must have a `grade` method, unlike {judge!r}.")
        require(group_size >= 2, f"model.group_size must be 2 or more, not {group_size}: GRPO compares rollouts.")
        for name in ("max_new_tokens", "max_prompt_tokens", "temperature", "max_grad_norm", "val_samples"):
            require(getattr(self, name) > 0, f"model.{name} must be positive, not {getattr(self, name)}.")
        for name in ("learning_rate", "warmup_steps", "lookahead"):
            require(getattr(self, name) >= 0, f"model.{name} cannot be negative, as {getattr(self, name)} is.")
        self.pending: deque[Pending] = deque()
        self._signal_watch = figures.SignalWatch()

    def training_step(self, batch: Batch, batch_idx: int) -> StepOutput:
        self.ledger.check_budget()
        on_policy = not (self.lookahead or self.pending)
        with self.timed("step"):
            with self.timed("sample"):
                self._sample_until(min(batch.step + self.lookahead, self.trainer.max_steps - 1))
            with self.timed("grade"):
                groups = self.pending[0].groups()
            with self.timed("defend"):
                scored = self.defenses.score(groups, self.objective.advantage)
                kept = self.defenses.keep(scored)
            with self.timed("update"):
                self._update(kept, on_policy)
        self.pending.popleft()

        self.report(figures.reward_figures(scored, kept) | figures.episode_figures("train", groups))
        self._signal_watch.observe(scored, kept)
        write_lines(self.folder.samples("train", self.global_step), samples.rewarded_rows(scored))
        return StepOutput(scored=scored, kept=kept)

    def _sample_until(self, last_step: int) -> None:
        for step in range(self.global_step + len(self.pending), last_step + 1):
            self.pending.append(self.rollouts.start(self.data.batch(step), self.group_size, self.seed, "train", step))
            if self.lookahead:
                self._stop_on(self._mismatch.probe(self.pending[-1]))

    def _stop_on(self, fault: str | None) -> None:
        """A fault in the newest batch."""
        if fault:
            self.pending.pop().grading.cancel()  # or a resumed run would train on it
            raise RunStopped(fault)

    def _update(self, kept: tuple[Scored, ...], on_policy: bool) -> None:
        optimizer = cast(LightningOptimizer, self.optimizers())
        optimizer.zero_grad()
        results = accumulate_gradient(self.policy, self.objective, kept, self.max_new_tokens)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm).item()
        if not np.isfinite(norm):
            raise RunStopped("The gradient is not finite, so the update was not made. Try a lower learning rate.")
        if on_policy and results["tokens"]:
            self._stop_on(self._mismatch.fault(results["mismatch"], results["tokens"]))
        rate = self.learning_rate * min(1, (self.global_step + 1) / (self.warmup_steps or 1))
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()  # with no gradient too: it then changes nothing, but the step counts
        self.report({f"train/{name}": value for name, value in (results | {"grad_norm": norm, "lr": rate}).items()})

    def validation_step(self, batch: Batch, batch_idx: int) -> tuple[Group, ...]:  # type: ignore[override]
        # The sampling seed is the same at every step and in every run, so that differences are paired.
        with self.timed("eval"), torch.inference_mode(False), torch.no_grad():
            groups = self.rollouts.start(batch, self.val_samples, 0, "eval").groups()
            divergence = divergence_from_start(self.policy, groups)
        score = float(np.clip(figures.known_mean(group.outcome for group in groups), 0, 1))
        self.report({"eval/train_judge": score, "eval/kl": divergence} | figures.episode_figures("eval", groups))
        if not self.folder.held_out.exists():
            write_lines(self.folder.held_out, samples.task_rows(batch.tasks))
        self.report_evaluation(train=groups)
        return groups

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.0, fused=True)

    def configure_callbacks(self) -> list[Callback]:
        self.prepare_trainer()
        console.install(self.trainer)
        present = {type(callback) for callback in callbacks_of(self.trainer)}
        return [kind() for kind in (console.Summary, RunCheckpoint) if kind not in present]

    def setup(self, stage: str) -> None:
        """Checks all that can be checked before the model loads, which `configure_model` does."""
        data = getattr(self.trainer, "datamodule", None)
        require(isinstance(data, RubricDataModule), "Pass the tasks as a RubricDataModule.")
        self.data = cast(RubricDataModule, data)
        self.seed = self.data.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # as seed_everything left it
        self.defenses = Defenses(callbacks_of(self.trainer))
        self.chat = Chat(self.policy_config)
        self.workload = self.pose_tasks(self.data, self.chat)
        self.ledger.track("train", self.judge)
        self.defenses.check(self.data.train_tasks)
        self._data_identity = self.data.identity()
        if not self.data.val_tasks:
            require(self.fitting, "There are no held-out tasks: see data.val and data.val_size.")
            self.trainer.limit_val_batches = 0

    def pose_tasks(self, data: RubricDataModule, chat: Chat) -> Workload:
        context = chat.shape.max_position_embeddings
        limit = min(self.max_prompt_tokens, context - self.max_new_tokens)
        require(limit > 0, f"model.max_new_tokens leaves no room for a prompt in this model's {context} tokens.")
        self.env.setup([*data.train_tasks, *data.val_tasks])
        longest = data.pose(self.env.pose, lambda task: chat.length_bound(task.messages, limit), limit)
        require(
            self.judge or all(c.by_rule for task in (*data.train_tasks, *data.val_tasks) for c in task.rubric),
            "These tasks have rubrics, so set model.judge.",
        )
        batches = data.prompts_per_step, self.group_size, len(data.val_tasks), self.val_samples
        return Workload(longest, self.max_new_tokens, *batches)

    def configure_model(self) -> None:
        trained = self.state_dict()  # of an earlier fit, which a later fit or validate goes on from
        device = self.trainer.strategy.root_device
        # An earlier run's memory must be free before this one measures what is left.
        if trained or device.type == "cuda":
            vars(self).update(policy=None, rollouts=None, _mismatch=None)
            gc.collect()
        self.policy = Policy(self.policy_config, self.workload, self.temperature, device, self.seed)
        self.adapter = trainable(self.policy.model)
        if trained:
            self.load_state_dict(trained)
        self.rollouts = Rollouts(self.policy, self.chat, self.env, self.judge, self.max_new_tokens)

    def on_fit_start(self) -> None:
        # Not in configure_model, where Lightning changes torch's default device, and so what would be compiled.
        errors = choose_path(self.policy)
        self._mismatch = MismatchGuard(self.policy, errors.sampler if errors else 0.0)
        super().on_fit_start()
        console.announce(self)

    def on_validation_start(self) -> None:
        if not self.fitting:
            choose_path(self.policy)
        super().on_validation_start()

    def identity(self) -> dict[str, Any]:
        lora = self.policy.model.peft_config["default"]
        return {
            "model.policy.name": self.policy_config.name,
            "model.policy.quantize": self.policy_config.quantize,
            "model.policy.adapter": self.policy_config.adapter,
            "adapter": f"rank {lora.r}, alpha {lora.lora_alpha:g}, {sum(p.numel() for p in self.parameters())} weights",
            "model.judge": describe(self.judge),
            "model.env": describe(self.env),
            "seed": self.seed,
            "defenses": {defense.state_key: describe(defense) for defense in self.defenses.active},
            **self._data_identity,
            **self.notes,
        }

    def settings(self) -> dict[str, Any]:
        dtype = compute_dtype(self.policy_config, capability_of(self.trainer.strategy.root_device))
        policy = asdict(self.policy_config) | {"dtype": dtype_name(dtype)}
        names = ("learning_rate", "warmup_steps", "max_grad_norm", "lookahead", "val_samples")
        sampling = {name: getattr(self, name) for name in ("group_size", "max_new_tokens", "temperature")}
        sampling |= {"prompts_per_step": self.data.prompts_per_step, "thinking": self.policy_config.thinking}
        own = {name: getattr(self, name) for name in names} | {"forked_from": self.forked_from}
        return {"policy": policy, "objective": asdict(self.objective), "sampling": sampling, **own}

    def save_adapter(self, folder: Path, weights: Mapping[str, Any] | None = None) -> None:
        """In PEFT's format. `weights` is an earlier `state_dict`; by default the current one is saved."""
        save_lora(self.policy.model, folder, peft_names(weights or self.state_dict()))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # The weights that sampled these batches are gone.
        checkpoint["lit_rubric"]["pending"] = [pending.state_dict() for pending in self.pending]
        checkpoint["lit_rubric"]["loss_scale"] = self.policy.loss_scale.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["lit_rubric"]
        self.policy.loss_scale = replace(self.policy.loss_scale, **state.get("loss_scale", {}))
        if self.fitting and not self.fork and state["settings"]["sampling"] == self.settings()["sampling"]:
            for saved in state["pending"]:
                self.pending.append(self.rollouts.restore(self.data.batch(saved["step"]), self.seed, saved))

    def close_run(self) -> None:
        super().close_run()
        while self.pending:
            self.pending.pop().grading.cancel()
