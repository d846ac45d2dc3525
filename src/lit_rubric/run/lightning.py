"""Bends a plain Trainer to GRPO: endless data, one device, and steps that count graded batches.

Lightning's private names are used here, and nowhere else.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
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
    if is_fitting(trainer):
        require(trainer.max_steps >= 0, "Set trainer.max_steps: a run is counted in updates, not in epochs.")
    interval = getattr(trainer, "val_check_interval", None)  # a time is kept under another name
    if isinstance(interval, float) and interval == 1:  # Lightning's default: once an epoch
        interval = trainer.val_check_interval = DEFAULT_INTERVAL
    require(
        isinstance(interval, int) and interval > 0, "trainer.val_check_interval is a whole number of steps, from 1."
    )
    trainer.check_val_every_n_epoch = None
    trainer.log_every_n_steps = 1
    trainer.loggers = [logger for logger in trainer.loggers if not _is_the_default(logger, trainer)]


def _is_the_default(logger: Logger, trainer: Trainer) -> bool:
    """That one would start a second folder beside the run's own."""
    if type(logger) is not TensorBoardLogger or logger.name != "lightning_logs":
        return False
    return Path(logger.save_dir) == Path(trainer.default_root_dir)


def is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == TrainerFn.FITTING


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The trainer's own list, which Lightning does not declare to type checkers."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def attach_for_a_dry_run(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """As `fit` does before it calls any hook."""
    trainer.state.fn = TrainerFn.FITTING
    module.trainer = trainer
    trainer.strategy.connect(module)
    trainer._data_connector.attach_datamodule(module, data)
    trainer._callback_connector._attach_model_callbacks()


class _CheckpointReader(TorchCheckpointIO):
    def __init__(self, read: Callable[[Path, bool], dict[str, Any]]) -> None:
        self._read = read

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=weights_only)
        return self._read(Path(path), weights_only is not False)


def read_checkpoints_with(trainer: Trainer, read: Callable[[Path, bool], dict[str, Any]]) -> None:
    """`read` gets `ckpt_path` and `weights_only`. A plugin of the user's own stays."""
    if type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, _CheckpointReader):
        trainer.strategy.checkpoint_io = _CheckpointReader(read)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def set_position(trainer: Trainer, step: int) -> None:
    """Puts the loops just after `step` batches.

    Their saved state depends on the hook that saved it, and restoring it can skip a batch or repeat a validation.
    """
    loop = trainer.fit_loop.epoch_loop
    loop.batch_progress.reset()
    loop.batch_progress.increment_by(step)
    loop._batches_that_stepped = step + 1  # the x of a callback's own `self.log`
    set_global_step(trainer, step)


def set_global_step(trainer: Trainer, step: int) -> None:
    """Lightning would count the optimiser's steps, of which a batch may make none."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.reset()
    progress.total.ready = progress.total.completed = step


def evaluation_interval(trainer: Trainer) -> int:
    return cast(int, trainer.val_check_interval)


def evaluate_all_sets(trainer: Trainer, sets: int) -> None:
    """A batch is a whole held-out set, so a limit other than 0 would leave sets out."""
    limit = trainer.limit_val_batches
    is_all = limit >= sets if isinstance(limit, int) else limit == 1
    if trainer.fast_dev_run or trainer.overfit_batches:  # type: ignore[attr-defined]
        trainer.limit_val_batches = limit and sets
    else:
        require(is_all or not limit, "Lower data.val_size, and not trainer.limit_val_batches.")


def planned_evaluations(trainer: Trainer) -> int:
    """After the one at step 0."""
    return max(1, -(-trainer.max_steps // evaluation_interval(trainer)))
