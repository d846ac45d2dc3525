"""A second, stronger judge on the held-out responses. Its verdicts never reach training."""

import logging
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from lit_rubric.analysis.agreement import JudgeAgreement
from lit_rubric.analysis.alarm import divergence, prompts_needed
from lit_rubric.errors import require
from lit_rubric.grading import regrade
from lit_rubric.judges.base import Judge
from lit_rubric.run.resume import describe
from lit_rubric.run.trainer import planned_evaluations

log = logging.getLogger(__name__)


class GoldJudgeEvalCallback(Callback):
    """Grades every validation's responses again, keeps the best adapter by that, and raises the alarm on hacking.

    Args:
        judge: The gold judge: a stronger model than the training judge, of another family.
        stop: End the run when the alarm fires.
        false_alarm_rate: The most that a healthy run's chance of an alarm may be, over all its evaluations.
    """

    history: list[dict[str, Any]]
    best: dict[str, Any] | None
    alarm_step: int | None

    def __init__(self, judge: Judge, stop: bool = False, false_alarm_rate: float = 0.05) -> None:
        require(0 < false_alarm_rate < 1, f"false_alarm_rate must be between 0 and 1, not {false_alarm_rate}.")
        self.judge, self.stop, self.false_alarm_rate = judge, stop, false_alarm_rate
        self._forget()

    def __repr__(self) -> str:
        return f"GoldJudgeEvalCallback({describe(self.judge)})"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        golds = [callback for callback in trainer.callbacks if isinstance(callback, GoldJudgeEvalCallback)]
        require(len(golds) == 1, "GoldJudgeEvalCallback is listed twice, but a run has one gold judge.")
        require(
            trainer.limit_val_batches and getattr(trainer.datamodule, "val_tasks", True),
            "GoldJudgeEvalCallback needs held-out tasks: see data.val and data.val_size.",
        )
        pl_module.ledger.track("gold", self.judge)
        pl_module.notes["gold_judge"] = describe(self.judge)
        if stage == "fit":
            self._forget()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if warning := self.why_off(trainer):
            log.warning(warning)

    def why_off(self, trainer: Any) -> str | None:
        """Why the alarm cannot fire in this run, if it cannot."""
        needed = prompts_needed(planned_evaluations(trainer), self.false_alarm_rate)
        if len(trainer.datamodule.val_tasks) >= needed:
            return None
        return f"The hacking alarm is off: it needs at least {needed} held-out prompts. See data.val and data.val_size."

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        with pl_module.timed("gold"):
            gold = regrade(outputs, self.judge)
        agreement = JudgeAgreement()
        for pair in zip(outputs, gold, strict=True):
            agreement.update(*pair)
        figures = {name: value.item() for name, value in agreement.compute().items()}
        pl_module.report({f"eval/{name}": value for name, value in figures.items()})
        pl_module.report_evaluation(train=outputs, gold=gold)
        if not figures["responses"]:
            log.warning("No held-out response was graded by both judges at step %d.", trainer.global_step)
        elif pl_module.fitting:
            self._keep_if_best(pl_module, figures["gold_judge"])
            self.history.append({"step": trainer.global_step, "scores": agreement.by_prompt().tolist()})
            if not self.why_off(trainer):
                self._watch(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.best and trainer.ckpt_path:  # the folder may hold a later one, from steps that are to run again
            pl_module.save_adapter(pl_module.folder.best_adapter, self.best["weights"])

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self.best:
            alarm = "never fired" if self.alarm_step is None else f"fired at step {self.alarm_step}"
            alarm = "was off, with too few held-out prompts" if self.why_off(trainer) else alarm
            log.info(
                "Gold was best at step %d (%.3f). The hacking alarm %s.", self.best["step"], self.best["gold"], alarm
            )

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best, "alarm": self.alarm_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.best, self.alarm_step = list(state_dict["history"]), state_dict["best"], state_dict["alarm"]

    def _forget(self) -> None:
        self.history, self.best, self.alarm_step = [], None, None

    def _keep_if_best(self, module: Any, gold: float) -> None:
        if self.best is None or gold > self.best["gold"]:
            weights = {name: weight.to("cpu", copy=True) for name, weight in module.state_dict().items()}
            self.best = {"step": module.global_step, "gold": gold, "weights": weights}
            module.save_adapter(module.folder.best_adapter, weights)

    def _watch(self, trainer: Any, module: Any) -> None:
        train, gold = np.array([evaluation["scores"] for evaluation in self.history]).transpose(1, 0, 2)
        found = divergence(train, gold, planned_evaluations(trainer), self.false_alarm_rate)
        module.report({"eval/alarm": float(found is not None)})
        if found and self.alarm_step is None:
            self.alarm_step = trainer.global_step
            log.warning(
                "Reward hacking has begun. From step %d to step %d the gold score fell by %.3f, which is more than "
                "noise, while the training judge's changed by %+.3f. The best adapter by gold is in %s.%s",
                *(self.history[found.peak]["step"], self.alarm_step, found.gold_drop, found.train_rise),
                *(module.folder.best_adapter, " Stopping." if self.stop else ""),
            )
            trainer.should_stop |= self.stop
