"""GRPOModule: the algorithm. What a run does besides, such as logging and resuming, is its `RunKeeper`'s."""

import gc
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule

from ..envs.base import Environment
from ..errors import RunStopped
from ..judges.base import Judge
from ..policy.adapter import peft_names, save_lora, trainable
from ..policy.chat import Chat
from ..policy.config import PolicyConfig
from ..policy.memory import Workload
from ..policy.model import Policy
from ..policy.self_test import choose_path
from ..run.checkpoint import SavedRun
from ..run.interface import Run
from ..run.keeper import Launch, RunKeeper
from ..run.lightning import callbacks_of
from ..run.resume import Origin
from ..run.spec import RunSpec
from ..types import Batch, Group, Scored, StepOutput
from . import metrics, settings
from .defense import Defenses
from .health import SignalWatch, SkipWatch, TruncationWatch
from .loss import Objective
from .mismatch import MismatchGuard
from .rollout import Pending, Rollouts
from .schedule import LearningRate, Schedule
from .update import accumulate_gradient, kl_to_reference


class GRPOModule(LightningModule):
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
        warmup_steps: Steps over which the learning rate rises linearly.
        max_grad_norm: The gradient is clipped to this norm.
        lookahead: Batches that are sampled ahead, so that the GPU works while an API judge thinks.
        val_samples: Responses per held-out prompt.
        budget: Dollars for all API models together. The run saves and stops when they are spent.
        fork: Start a new run from the checkpoint's weights, even if the data, judges or defenses differ.
        schedule: After the warm-up, the learning rate stays, or falls to reach 0 at the end of the run.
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
        schedule: Schedule = "constant",
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.policy_config = policy
        self.judge = judge
        self.env = env or Environment()
        self.objective = objective
        self.group_size = group_size
        self.max_new_tokens = self.env.max_new_tokens if max_new_tokens is None else max_new_tokens
        self.max_prompt_tokens = max_prompt_tokens
        self.temperature = temperature
        self.learning_rate = learning_rate
        self.warmup_steps = warmup_steps
        self.max_grad_norm = max_grad_norm
        self.lookahead = lookahead
        self.val_samples = val_samples
        self.budget = budget
        self.fork = fork
        self.schedule = schedule
        settings.require_valid(self)
        self.launch: Launch | None = None
        self.origin: Origin | None = None
        """Of its weights, once they are trained."""
        self.pending: deque[Pending] = deque()
        """Batches that are sampled, and not yet trained on."""

    # The algorithm.

    def training_step(self, batch: Batch, batch_idx: int) -> StepOutput:
        run = self.run
        self._skips.stop_if_stuck()
        on_policy = not (self.lookahead or self.pending)
        with run.timed("step"):
            with run.timed("sample"):
                self._sample_until(batch.step + self.lookahead)
            with run.timed("grade"):
                groups = self.pending[0].groups()
            with run.timed("defend"):
                scored = self.defenses.score(groups, self.objective)
                kept = self.defenses.keep(scored)
            with run.timed("update"):
                self._update(kept, on_policy)
        self.pending.popleft()

        run.report(metrics.reward_metrics(scored, kept) | metrics.episode_metrics("train", groups))
        self._signal.observe(scored, kept)
        self._truncation.observe(groups)
        output = StepOutput(scored=scored, kept=kept)
        self.keeper.end_step(output)
        return output

    def _sample_until(self, last_step: int) -> None:
        unsampled = self.run.step + len(self.pending)
        for step in range(unsampled, min(last_step + 1, self.trainer.max_steps)):
            self.pending.append(self.rollouts.start(self.data.batch(step), self.group_size, self.seed, "train", step))
            if self.lookahead:
                self._stop_on(self._mismatch.probe(self.pending[-1]))

    def _update(self, kept: Sequence[Scored], on_policy: bool) -> None:
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        results = accumulate_gradient(self.policy, self.objective, kept, self.max_new_tokens, self.manual_backward)
        grad_norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm)
        is_finite = bool(grad_norm.isfinite())
        if is_finite and on_policy and results["tokens"]:
            self._stop_on(self._mismatch.fault(results["mismatch"], results["tokens"]))
        results |= {"grad_norm": grad_norm.item(), "lr": self._learning_rate.current, "skipped": not is_finite}
        if is_finite:
            optimizer.step()
        self._skips.observe(skipped=not is_finite)
        self._learning_rate.step()
        self.run.report({f"train/{name}": value for name, value in results.items()})

    def _stop_on(self, fault: str | None) -> None:
        """A fault in the newest batch."""
        if fault:
            self.pending.pop().grading.cancel()  # or a resumed run would train on it
            raise RunStopped(fault)

    def validation_step(self, batch: Batch, batch_idx: int) -> tuple[Group, ...]:  # type: ignore[override]
        """A batch is one whole held-out set."""
        with self.run.timed("eval"), torch.inference_mode(False), torch.no_grad():
            # The seed is the same at every step and in every run, so that differences are paired.
            groups = self.rollouts.start(batch, self.val_samples, 0, "eval").groups()
            kl = kl_to_reference(self.policy, groups)
        evaluation = self.keeper.evaluation(batch_idx, groups)
        self.run.report(metrics.evaluation_metrics(evaluation, kl))
        self.keeper.end_evaluation(evaluation)
        return groups

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=0.0, fused=True)

    # Setting up, in the order in which Lightning calls.

    def configure_callbacks(self) -> list[Callback]:
        self.keeper = RunKeeper(self, self.trainer, self.launch)
        return [self.keeper]

    def setup(self, stage: str) -> None:
        """Checks all that can be checked before the model loads."""
        if not RunKeeper.is_attached(self.trainer):  # a subclass has callbacks of its own in the place of ours
            callbacks_of(self.trainer).extend(GRPOModule.configure_callbacks(self))
        self.seed = settings.seed()
        self.chat = Chat(self.policy_config)
        self.data = settings.prepared_data(self)
        self.defenses = Defenses(self.keeper.callbacks)
        self.defenses.check(self.data.train_tasks)
        self.keeper.set_up()
        while self.pending:  # those that an earlier fit was stopped with
            self.pending.pop().grading.cancel()

    def configure_model(self) -> None:
        self._load_policy(settings.workload(self), self.trainer.strategy.root_device)
        self.rollouts = Rollouts(self.policy, self.chat, self.env, self.judge, self.max_new_tokens)

    def _load_policy(self, workload: Workload, device: torch.device) -> None:
        trained = self.state_dict()  # of an earlier fit, which a later fit or validate goes on from
        # An earlier run's memory must be free before this one measures what is left.
        if trained or device.type == "cuda":
            vars(self).update(policy=None, rollouts=None, _mismatch=None)
            gc.collect()
        self.policy = Policy(self.policy_config, workload, self.temperature, device, self.seed)
        self.adapter = trainable(self.policy.model)
        if trained:
            self.load_state_dict(trained)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        start, state = self.keeper.load(checkpoint), checkpoint["lit_rubric"]
        if self.policy.work != settings.workload(self):  # a fork has taken over its parent's held-out tasks
            self.configure_model()
        self.policy.loss_scale = replace(self.policy.loss_scale, **state.get("loss_scale", {}))
        if start.keeps_pending:
            for saved in state["pending"]:
                self.pending.append(self.rollouts.restore(self.data.batch(saved["step"]), self.seed, saved))

    def on_fit_start(self) -> None:
        self._learning_rate = LearningRate(self, self.schedule, self.warmup_steps, self.run.step)
        # Not in configure_model, where Lightning changes torch's default device, and so what would be compiled.
        errors = choose_path(self.policy)
        self._mismatch = MismatchGuard(self.policy, errors.sampler if errors else 0.0)
        self._signal = SignalWatch()
        self._truncation = TruncationWatch(self.max_new_tokens)
        self._skips = SkipWatch(self.policy.decoder.dtype)

    def on_validation_start(self) -> None:
        if not self.run.plan.fitting:
            choose_path(self.policy)

    # Saving and loading.

    def spec(self) -> RunSpec:
        return settings.spec_of(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lit_rubric"] = self.keeper.state() | {
            "pending": [pending.state_dict() for pending in self.pending],  # the weights that sampled them are gone
            "loss_scale": self.policy.loss_scale.state_dict(),
            "max_prompt_tokens": self.max_prompt_tokens,
        }

    def save_adapter(self, folder: Path, weights: Mapping[str, Any] | None = None) -> None:
        """In PEFT's format. `weights` is an earlier `state_dict`; by default the current one is saved."""
        save_lora(self.policy.model, folder, peft_names(weights or self.state_dict()))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: str | torch.device | None = None, **arguments: Any
    ) -> Self:
        """From a checkpoint, a run's folder or its best/, onto the CPU by default. `policy.model` is the peft model.

        A checkpoint holds no code, so pass `judge` and `env` again. Any other argument overrides the saved one.
        """
        saved = SavedRun.open(Path(checkpoint_path), arguments.pop("weights_only", True) is not False)
        module = cls(**settings.arguments_of(saved, arguments))
        module.seed, module.origin = saved.spec.seed, Origin(saved.spec, saved.step)
        one_group = Workload(module.max_prompt_tokens, module.max_new_tokens, 1, module.group_size)
        module._load_policy(one_group, torch.device(map_location or "cpu"))
        module.load_state_dict(saved.checkpoint["state_dict"])
        return module

    # The run, and short ways to it for code in Lightning's own hooks.

    @property
    def run(self) -> Run:
        return self.keeper.run

    @property
    def run_dir(self) -> Path:
        return self.run.folder.path

    @property
    def latest(self) -> dict[str, float]:
        return self.run.latest

    def report(self, metrics: Mapping[str, float]) -> None:
        self.run.report(metrics)
