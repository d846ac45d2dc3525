"""The learning rate at each step, by `model.schedule` or by a scheduler of the user's own."""

import math
import warnings
from functools import partial
from typing import Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from ..errors import require

Schedule = Literal["constant", "linear", "cosine"]


def rate_factor(step: int, schedule: Schedule, warmup_steps: int, max_steps: int) -> float:
    """For the update that follows `step` others. Neither the first nor the last is wasted at a rate of 0."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / max(1, max_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


class LearningRate:
    """A function of the step: a resumed run replays the scheduler, so that a new rate or schedule takes effect."""

    def __init__(self, module: LightningModule, schedule: Schedule, warmup_steps: int, start: int) -> None:
        trainer = module.trainer
        require(len(trainer.optimizers) == 1, "configure_optimizers must give one optimiser.")
        self._module, self._optimizer = module, trainer.optimizers[0]
        self._schedulers = list(trainer.lr_scheduler_configs)
        if self._schedulers:
            require(
                schedule == "constant" and not warmup_steps,
                "configure_optimizers gives a scheduler, so leave model.schedule and model.warmup_steps alone.",
            )
            require(
                not any(isinstance(config.scheduler, ReduceLROnPlateau) for config in self._schedulers),
                "ReduceLROnPlateau is not supported: the learning rate must follow from the step alone.",
            )
        else:
            factor = partial(rate_factor, schedule=schedule, warmup_steps=warmup_steps, max_steps=trainer.max_steps)
            self._schedulers = [LRSchedulerConfig(LambdaLR(self._optimizer, factor))]
        self._steps = 0
        for _ in range(start):
            self.step()
        self._at_the_start = [_without_weights(group) for group in self._optimizer.param_groups]
        self._optimizer.register_load_state_dict_post_hook(self._reassert)

    @property
    def current(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def step(self) -> None:
        """After each graded batch, whatever `interval` a scheduler states: there are no epochs."""
        self._steps += 1
        with warnings.catch_warnings():  # a replayed or skipped batch has no step of the optimiser before it
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
            for config in self._schedulers:
                if self._steps % config.frequency == 0:
                    self._module.lr_scheduler_step(config.scheduler, None)

    def _reassert(self, optimizer: Optimizer) -> None:
        """Restoring the optimiser's moments brings the checkpoint's rate with them."""
        for group, settings in zip(optimizer.param_groups, self._at_the_start, strict=True):
            group.update(settings)


def _without_weights(group: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in group.items() if name != "params"}
