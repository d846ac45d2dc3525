"""Takes a run through the checks that `fit` makes before its first step, with no weights and no folder."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from lightning.pytorch.trainer.states import TrainerFn

from ..data.module import RubricDataModule
from ..module import GRPOModule
from ..policy.adapter import trainable
from ..policy.model import Policy
from ..policy.skeleton import skeleton
from ..run.resume import read_checkpoint
from ..run.trainer import planned_evaluations


def rehearse(trainer: Any, module: GRPOModule, data: RubricDataModule) -> None:
    """Leaves the module set up, with a skeleton for its policy."""
    trainer.state.fn, module.trainer = TrainerFn.FITTING, trainer
    trainer._data_connector.attach_datamodule(module, data)
    module.prepare_trainer()
    data.setup("fit")
    for callback in trainer.callbacks:
        if not type(callback).__module__.startswith("lightning."):  # those may write to disk
            callback.setup(trainer, module, "fit")
    module.setup("fit")
    module.policy = cast(Policy, SimpleNamespace(model=skeleton(module.policy_config)))
    module.adapter = trainable(module.policy.model)


def resumed_step(module: GRPOModule, path: Path) -> int:
    """The step that the run goes on from. A checkpoint that `fit` would refuse is refused."""
    checkpoint = read_checkpoint(path)
    module.require_match(checkpoint, path)
    return int(checkpoint["global_step"])


def evaluations_from(module: GRPOModule, step: int) -> int:
    """The one before the first update included."""
    trainer = module.trainer
    if not (module.data.val_tasks and trainer.limit_val_batches):
        return 0
    interval = trainer.val_check_interval
    return 1 + planned_evaluations(trainer) - (step // interval if isinstance(interval, int) else 0)
