"""A second, stronger judge on the held-out responses. Its verdicts never reach training."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lit_rubric import (
    Evaluation,
    Floats,
    Judge,
    JudgeAgreement,
    Run,
    RunCallback,
    RunPlan,
    divergence,
    identify,
    peak,
    prompts_needed,
    regrade,
    require,
)

log = logging.getLogger(__name__)

History = list[dict[str, Any]]
"""Of one held-out set: each evaluation's `step`, and its `scores` [2, prompts] by the training judge and by gold."""


class GoldJudgeEvalCallback(RunCallback):
    """Grades every validation's responses again, keeps the best step by that, and raises the alarm on hacking.

    Args:
        judge: The gold judge: a stronger model than the training judge, of another family.
        stop: End the run when the alarm fires.
        false_alarm_rate: The most that a healthy run's chance of an alarm may be, over all its evaluations and sets.
        second_opinions: More judges by name. Their scores are logged and compared, and decide nothing.
    """

    def __init__(
        self,
        judge: Judge,
        stop: bool = False,
        false_alarm_rate: float = 0.05,
        second_opinions: dict[str, Judge] | None = None,
    ) -> None:
        require(0 < false_alarm_rate < 1, f"false_alarm_rate must be between 0 and 1, not {false_alarm_rate}.")
        self.judge, self.stop, self.false_alarm_rate = judge, stop, false_alarm_rate
        self.second_opinions = second_opinions or {}
        for name in self.second_opinions:
            is_free = name not in ("train", "gold")
            require(is_free and re.fullmatch(r"\w+", name), f"second_opinions: {name!r} must be a word of its own.")
        for one in self.gold_judges().values():
            require(isinstance(one, Judge), f"A gold judge must have a `grade` method, unlike {one!r}.")
        self.history: dict[str, History] = {}
        self.alarms: dict[str, int] = {}
        """The step at which it first fired. Both are by the held-out set's prefix."""

    def __repr__(self) -> str:
        return f"GoldJudgeEvalCallback({identify(self.judge)})"

    @property
    def state_key(self) -> str:
        """A subclass's too, since the run's best step means nothing without this history."""
        return "GoldJudgeEvalCallback"

    def gold_judges(self) -> Mapping[str, Judge]:
        return {"gold": self.judge, **self.second_opinions}

    def on_plan(self, plan: RunPlan) -> None:
        require(plan.held_out, "GoldJudgeEvalCallback needs held-out tasks: see data.val and data.val_size.")
        for prefix, history in self.history.items():
            so_far = [past for past in history if past["step"] <= plan.steps.start]
            self.history[prefix] = [past | {"other_judge": True} for past in so_far] if plan.new_judge else so_far
        self.alarms = {prefix: step for prefix, step in self.alarms.items() if step <= plan.steps.start}
        for name in plan.held_out:
            if plan.fitting and not self._is_on(plan, name):
                log.warning(
                    "The hacking alarm is off%s: it needs at least %d held-out prompts. See data.val.",
                    *(_on(plan, name), prompts_needed(plan.evaluations, self._rate_per_set(plan))),
                )

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        prefix, agreement = evaluation.prefix, self._grade(run, evaluation, "gold")
        run.report({f"{prefix}/{name}": float(value) for name, value in agreement.compute().items()})
        for name in self.second_opinions:
            metrics = self._grade(run, evaluation, name).compute()
            golds = [metric for metric in metrics if metric.startswith("gold")]
            run.report({f"{prefix}/{metric.replace('gold', name)}": float(metrics[metric]) for metric in golds})

        scores = agreement.by_prompt()
        if np.isnan(scores[1]).all():
            log.warning("The gold judge graded no response%s at step %d.", _on(run.plan, evaluation.name), run.step)
        elif run.plan.fitting:
            history = self.history[prefix] = _extended(self.history.get(prefix, []), run.step, scores)
            _, gold = _scores(history)
            if evaluation.is_primary and peak(gold) == len(history) - 1:
                run.keep_as_best()
            if self._is_on(run.plan, evaluation.name):
                self._watch(run, evaluation)

    def on_run_end(self, run: Run) -> None:
        for past in self.history.get("eval", []):
            if past["step"] == run.best_step:
                log.info("Gold was best at step %d (%.3f).", run.best_step, np.nanmean(past["scores"][1]))
        for name, prefix in run.plan.prefixes.items():
            news = f"fired at step {self.alarms[prefix]}" if prefix in self.alarms else "never fired"
            if not self._is_on(run.plan, name):
                news = "was off, with too few held-out prompts"
            elif prefix not in self.history:
                news = "had nothing to watch, as the gold judge graded no response"
            log.info("The hacking alarm%s %s.", _on(run.plan, name), news)

    def state_dict(self) -> dict[str, Any]:
        return {"history": dict(self.history), "alarms": dict(self.alarms)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.alarms = dict(state_dict["history"]), dict(state_dict["alarms"])

    def _grade(self, run: Run, evaluation: Evaluation, name: str) -> JudgeAgreement:
        with run.timed("gold"):
            regraded = regrade(evaluation.groups, self.gold_judges()[name], account=name)
        run.report_grades(evaluation, name, regraded)
        agreement = JudgeAgreement()
        for pair in zip(evaluation.groups, regraded, strict=True):
            agreement.update(*pair)
        return agreement

    def _rate_per_set(self, plan: RunPlan) -> float:
        return self.false_alarm_rate / len(plan.held_out)

    def _is_on(self, plan: RunPlan, name: str) -> bool:
        return len(plan.held_out[name]) >= prompts_needed(plan.evaluations, self._rate_per_set(plan))

    def _watch(self, run: Run, evaluation: Evaluation) -> None:
        history = self.history[evaluation.prefix]
        train, gold = _scores(history)
        found = divergence(train, gold, run.plan.evaluations, self._rate_per_set(run.plan))
        run.report({f"{evaluation.prefix}/alarm": float(found is not None)})
        if found is None or evaluation.prefix in self.alarms:
            return
        self.alarms[evaluation.prefix] = run.step
        train_change = "is unknown" if np.isnan(found.train_rise) else f"changed by {found.train_rise:+.3f}"
        log.warning(
            f"Reward hacking has begun{_on(run.plan, evaluation.name)}. From step {history[found.peak]['step']} to "
            f"step {run.step} the gold score fell by {found.gold_drop:.3f}, which is more than noise, while the "
            f"training judge's {train_change}.{' Stopping.' if self.stop else ''}{_way_on(run)}"
        )
        if self.stop:
            run.stop()


def _extended(history: History, step: int, scores: Floats) -> History:
    """With this evaluation as its last. One of the same step gives way to it."""
    if history and history[-1].get("other_judge"):
        # Two training judges share no scale, so the earlier one's scores are moved to end where the new one's begin.
        shift = np.nan_to_num(scores[0] - history[-1]["scores"][0])
        history = [
            {"step": past["step"], "scores": [(past["scores"][0] + shift).tolist(), past["scores"][1]]}
            for past in history
        ]
    return [*(past for past in history if past["step"] < step), {"step": step, "scores": scores.tolist()}]


def _scores(history: History) -> tuple[Floats, Floats]:
    """The training judge's and gold's, each [evaluations, prompts]."""
    scores = np.array([past["scores"] for past in history])
    return scores[:, 0], scores[:, 1]


def _on(plan: RunPlan, name: str) -> str:
    return f" on {name}" if len(plan.held_out) > 1 else ""


def _way_on(run: Run) -> str:
    if run.best_step is None:
        return ""
    return (
        f"\nMend the rubric or add a defense, and go on from the best step, {run.best_step}, in a new folder:\n"
        f"  {run.command_to_go_on(run.folder.best_adapter)}\n"
        "The held-out prompts and rubrics stay, so `lit-rubric compare` on the two folders shows before and after."
    )
