"""Signs that training is going nowhere. Each is said once, with its likeliest cause."""

import logging
from collections import deque
from collections.abc import Sequence
from statistics import fmean

import torch

from ..errors import RunStopped
from ..types import Group, Scored
from .metrics import known_mean

log = logging.getLogger(__name__)


class SkipWatch:
    """Stops the run when several batches in a row have had a gradient that is not finite."""

    PATIENCE = 3

    def __init__(self, dtype: torch.dtype) -> None:
        self._advice = "Set model.policy.dtype to float32." if dtype == torch.float16 else "Try a lower learning rate."
        self._in_a_row = 0
        self._said = False

    def observe(self, skipped: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if skipped and not self._said:
            self._said = True
            log.warning("A batch was skipped, as its gradient was not finite. train/skipped counts any others.")

    def stop_if_stuck(self) -> None:
        """Before a step, so that a resumed run does not meet the same batches again."""
        if self._in_a_row >= self.PATIENCE:
            raise RunStopped(f"The gradient was not finite for {self._in_a_row} batches in a row. {self._advice}")


class TruncationWatch:
    """Warns when most of the recent episodes ran out of tokens."""

    FEWEST, RECENT, SHARE = 16, 64, 0.75

    def __init__(self, max_new_tokens: int) -> None:
        self._max_new_tokens = max_new_tokens
        self._recent: deque[bool] = deque(maxlen=self.RECENT)
        self._said = False

    def observe(self, groups: Sequence[Group]) -> None:
        truncated = [episode.truncated for group in groups for episode in group.episodes]
        self._recent.extend(truncated)
        sample = max(truncated, self._recent, key=len)
        if not self._said and len(sample) >= self.FEWEST and (share := fmean(sample)) >= self.SHARE:
            self._said = True
            log.warning(
                "%.0f%% of the answers are cut off at %d tokens, and are graded as they stand. To let them finish, "
                "raise model.max_new_tokens.",
                *(100 * share, self._max_new_tokens),
            )


class SignalWatch:
    """Warns, with the likeliest cause, when several steps in a row have had nothing to learn from."""

    PATIENCE = 3

    def __init__(self) -> None:
        self._idle = 0

    def observe(self, scored: Sequence[Scored], kept: Sequence[Scored]) -> None:
        self._idle = 0 if any(one.advantage.any() for one in kept) else self._idle + 1
        if self._idle == self.PATIENCE:
            log.warning("No learning signal for %d steps in a row: %s.", self._idle, _cause(scored))


def _cause(scored: Sequence[Scored]) -> str:
    answers = [[episode.answer for episode in one.group.episodes] for one in scored]
    if any(one.advantage.any() for one in scored):
        return "a defense filtered out every group whose rewards differ"
    if all(one.group.graded.sum() < 2 for one in scored):
        return "the judge could not grade the answers"
    if not any(answer.valid for group in answers for answer in group):
        return "no episode kept to the environment's format"
    if not any(answer.text for group in answers for answer in group):
        return "every answer is empty. If thinking never ends, raise model.max_new_tokens or turn thinking off"
    if all(len({answer.text for answer in group}) == 1 for group in answers):
        return "each group's answers are identical. Raise model.temperature"
    mean = known_mean(one.reward for one in scored)
    return f"each group's answers got equal rewards ({mean:.2f} on average). The rubrics may be too hard or too easy"
