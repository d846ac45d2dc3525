"""Bends a plain Trainer to GRPO: endless data, one device, and an x axis that counts updates."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn

from ..errors import require

DEFAULT_INTERVAL = 20


def prepare(trainer: Any) -> None:
    """Refuses what would be computed wrongly or ignored, and replaces the defaults that assume epochs."""
    require(
        trainer.world_size == 1, f"lit-rubric trains on one device, not {trainer.world_size}: set trainer.devices to 1."
    )
    device = trainer.strategy.root_device.type
    require(
        device in ("cpu", "cuda"), f"lit-rubric runs on a CPU or CUDA, not {device}: set trainer.accelerator to cpu."
    )
    require(trainer.precision == "32-true", "Leave trainer.precision alone: model.policy.dtype sets the precision.")
    require(trainer.gradient_clip_val is None, "Use model.max_grad_norm, and not trainer.gradient_clip_val.")
    require(trainer.accumulate_grad_batches == 1, "Raise data.prompts_per_step, and not accumulate_grad_batches.")
    if trainer.state.fn == TrainerFn.FITTING:
        require(trainer.max_steps >= 0, "Set trainer.max_steps: a run is counted in updates, not in epochs.")
    if isinstance(trainer.val_check_interval, float):
        require(trainer.val_check_interval == 1, "trainer.val_check_interval is a whole number of steps.")
        trainer.val_check_interval = DEFAULT_INTERVAL
    interval = trainer.val_check_interval
    require(not isinstance(interval, int) or interval > 0, f"trainer.val_check_interval cannot be {interval}.")
    trainer.check_val_every_n_epoch, trainer.log_every_n_steps = None, 1
    # The default logger would start a second folder beside the run's own.
    trainer.loggers = [
        logger
        for logger in trainer.loggers
        if not (isinstance(logger, TensorBoardLogger) and logger.name == "lightning_logs")
    ]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The trainer's own list, which Lightning does not declare to type checkers."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def set_position(trainer: Trainer, step: int) -> None:
    """Puts the loops just after `step` updates.

    Their saved state depends on the hook that saved it, and restoring it can skip a batch or repeat a validation.
    """
    loop = trainer.fit_loop.epoch_loop
    for progress in (loop.manual_optimization.optim_step_progress, loop.batch_progress):
        progress.reset()
    loop.manual_optimization.optim_step_progress.total.completed = step
    loop.batch_progress.increment_by(step)
    loop._batches_that_stepped = step + 1  # the x of a callback's own `self.log`


def on_interval(trainer: Trainer) -> bool:
    interval = trainer.val_check_interval
    return trainer.global_step % (interval if isinstance(interval, int) else DEFAULT_INTERVAL) == 0


def planned_evaluations(trainer: Trainer) -> int:
    """After the one at step 0."""
    interval = trainer.val_check_interval
    return max(1, -(-trainer.max_steps // (interval if isinstance(interval, int) else DEFAULT_INTERVAL)))
