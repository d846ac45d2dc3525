"""Takes a run through the checks that `fit` makes before its first step, with no weights and no folder."""

from lightning.pytorch import Trainer

from ..data.module import RubricDataModule
from ..grpo.module import GRPOModule
from ..run import lightning
from ..run.interface import RunPlan


def dry_run(trainer: Trainer, module: GRPOModule, data: RubricDataModule) -> RunPlan:
    """Leaves the module set up, but for its policy. A checkpoint that `fit` would refuse is refused."""
    lightning.attach_for_a_dry_run(trainer, module, data)
    try:
        data.setup("fit")
        for callback in lightning.callbacks_of(trainer):
            if not type(callback).__module__.startswith("lightning."):  # those may write to disk
                callback.setup(trainer, module, "fit")
        module.setup("fit")
    finally:
        module.keeper.close()
    return module.run.plan


def evaluations_left(plan: RunPlan, trainer: Trainer) -> int:
    """The one before the first update included."""
    done = plan.steps.start // lightning.evaluation_interval(trainer)
    return 1 + plan.evaluations - done if plan.held_out else 0
