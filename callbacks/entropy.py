"""Watches the policy's entropy. It is a sign of health; the alarm for hacking is the gold judge's."""

import logging
from statistics import fmean
from typing import Any

from lit_rubric import Run, RunCallback, StepOutput, require

log = logging.getLogger(__name__)


class EntropyMonitor(RunCallback):
    """Logs the exact entropy of the softmax at the policy's own tokens, and warns when it collapses.

    Args:
        collapse_ratio: Warn when the entropy falls under this share of what it was at the start.
        window: Steps to average over, at the start and now, since a batch's prompts move the entropy too.
        stop: End the run on a collapse.
    """

    def __init__(self, collapse_ratio: float = 0.3, window: int = 5, stop: bool = False) -> None:
        require(
            0 < collapse_ratio < 1, f"EntropyMonitor's collapse_ratio must be between 0 and 1, not {collapse_ratio}."
        )
        require(window >= 1, f"EntropyMonitor's window must be 1 or more, not {window}.")
        self.collapse_ratio, self.window, self.stop = collapse_ratio, window, stop
        self.history: list[float] = []
        self.collapsed_at: int | None = None

    def on_step_end(self, run: Run, step: StepOutput) -> None:
        episodes = [episode for scored in step["scored"] for episode in scored.group.episodes]
        self.history.append(sum(e.entropy for e in episodes) / sum(e.length for e in episodes))
        start, now = fmean(self.history[: self.window]), fmean(self.history[-self.window :])
        run.report({"train/entropy": self.history[-1], "train/entropy_ratio": now / start if start else 1.0})
        if self.collapsed_at is None and now < self.collapse_ratio * start:
            self.collapsed_at = run.step
            log.warning(
                "Entropy has collapsed at step %d: from %.2f nats at the start to %.2f.%s",
                *(self.collapsed_at, start, now, " Stopping." if self.stop else ""),
            )
            if self.stop:
                run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "collapsed_at": self.collapsed_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.collapsed_at = list(state_dict["history"]), state_dict["collapsed_at"]
