"""ARBOR's memory as a pure state machine: each transition returns a new Memory. No LLM, no Lightning.

admit → drafts → consolidate → common pool ⟲ select, record → retire
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from lit_rubric import Floats, require

from .scoring import Evidence, Trial


@dataclass(frozen=True)
class MemoryRules:
    """When a rubric enters and leaves ARBOR's memory.

    Args:
        min_variance: δ. A rubric whose win rates vary less than this within a group tells no episodes apart.
        min_correlation: ρ. The Pearson correlation with the outcome that a rubric needs, to enter and to stay.
        consolidate_at: K. The number of drafts that are abstracted into common rubrics together.
        patience: k. A rubric retires after more than this many low-variance uses in a row.
        min_evidence: The groups that must have tested a rubric before its correlation can retire it.
        capacity: The most common rubrics. While the pool is full, nothing is induced.
        duplicate_at: The cosine similarity at which a new common rubric merges into an existing one.
    """

    min_variance: float = 0.01
    min_correlation: float = 0.2
    consolidate_at: int = 8
    patience: int = 5
    min_evidence: int = 8
    capacity: int = 16
    duplicate_at: float = 0.85

    def __post_init__(self) -> None:
        require(0 <= self.min_variance <= 0.25, "ARBOR's min_variance must be in [0, 0.25], as win rates' variance is.")
        require(-1 <= self.min_correlation <= 1, "ARBOR's min_correlation must be in [-1, 1].")
        require(0 < self.duplicate_at <= 1, "ARBOR's duplicate_at must be in (0, 1].")
        require(self.patience >= 0, "ARBOR's patience must be at least 0.")
        for name in ("consolidate_at", "min_evidence", "capacity"):
            require(getattr(self, name) >= 1, f"ARBOR's {name} must be at least 1.")

    def admits(self, trial: Trial) -> bool:
        evidence = trial.evidence
        return evidence.groups > 0 and trial.variance >= self.min_variance and self.correlated(evidence)

    def correlated(self, evidence: Evidence) -> bool:
        return evidence.correlation >= self.min_correlation


@dataclass(frozen=True, slots=True)
class Rubric:
    """A common rubric and its record. One use is one training step, however many groups that has."""

    text: str
    uses: int = 0
    low_variance_streak: int = 0
    evidence: Evidence = field(default_factory=Evidence)

    def after(self, trials: Sequence[Trial], rules: MemoryRules) -> Self:
        low_variance = np.mean([trial.variance for trial in trials]) < rules.min_variance
        return replace(
            self,
            uses=self.uses + 1,
            low_variance_streak=self.low_variance_streak + 1 if low_variance else 0,
            evidence=sum((trial.evidence for trial in trials), self.evidence),
        )


@dataclass(frozen=True, slots=True)
class Retirement:
    rubric: Rubric
    reason: Literal["low_variance", "low_correlation"]


@dataclass(frozen=True, slots=True)
class Memory:
    drafts: tuple[str, ...] = ()
    common: tuple[Rubric, ...] = ()
    """Least recently used first. An order, unlike a step number, still holds in another run."""
    retired: tuple[Retirement, ...] = ()
    admitted: int = 0
    refused: int = 0
    promoted: int = 0
    merged: int = 0

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(rubric.text for rubric in self.common)

    def select(self) -> tuple[str, ...]:
        """The common rubric with the highest correlation, and of the others the least recently used."""
        if not self.common:
            return ()
        best = max(self.common, key=lambda rubric: rubric.evidence.correlation)
        others = [rubric for rubric in self.common if rubric is not best]
        unused_first = sorted(others, key=lambda rubric: rubric.uses > 0)
        return tuple(rubric.text for rubric in [best, *unused_first[:1]])

    def record(self, trials: Sequence[Trial], rules: MemoryRules) -> Self:
        """Counts one use of each rubric in a step's trials. A trial that the LLM never answered counts for nothing."""
        idle, used = [], []
        for rubric in self.common:
            if own := [trial for trial in trials if trial.rubric == rubric.text and trial.judged]:
                used.append(rubric.after(own, rules))
            else:
                idle.append(rubric)
        return replace(self, common=(*idle, *used))

    def retire(self, rules: MemoryRules) -> Self:
        """Removes the rubrics that no longer tell episodes apart, and those that do not go with the outcome."""
        live, retired = [], list(self.retired)
        for rubric in self.common:
            if rubric.low_variance_streak > rules.patience:
                retired.append(Retirement(rubric, "low_variance"))
            elif rubric.evidence.groups >= rules.min_evidence and not rules.correlated(rubric.evidence):
                retired.append(Retirement(rubric, "low_correlation"))
            else:
                live.append(rubric)
        return replace(self, common=tuple(live), retired=tuple(retired))

    def admit(self, trials: Sequence[Trial], rules: MemoryRules) -> Self:
        """Adds the drafts that passed the trial on the group they came from."""
        passed = [trial.rubric for trial in trials if rules.admits(trial)]
        judged = sum(trial.judged for trial in trials)
        return replace(
            self,
            drafts=(*self.drafts, *passed),
            admitted=self.admitted + len(passed),
            refused=self.refused + judged - len(passed),
        )

    def has_room(self, rules: MemoryRules) -> bool:
        return len(self.common) < rules.capacity

    def is_ripe(self, rules: MemoryRules) -> bool:
        return len(self.drafts) >= rules.consolidate_at and self.has_room(rules)

    def consolidate(self, texts: Sequence[str], vectors: Mapping[str, Floats], rules: MemoryRules) -> Self:
        """Trades the drafts for their abstractions, `texts`. With none, the newest drafts wait for another try.

        `vectors` has a unit embedding of each text and of each common rubric. A duplicate merges into the older
        rubric, which keeps its wording, since its record was earned with that.
        """
        if not texts:
            return replace(self, drafts=self.drafts[-rules.consolidate_at :])

        def are_duplicates(first: str, second: str) -> bool:
            return first == second or bool(vectors[first] @ vectors[second] >= rules.duplicate_at)

        common, merged = list(self.common), self.merged
        for text in texts:
            if any(are_duplicates(text, old.text) for old in common):
                merged += 1
            elif len(common) < rules.capacity:
                common.append(Rubric(text))
        promoted = self.promoted + len(common) - len(self.common)
        return replace(self, drafts=(), common=tuple(common), promoted=promoted, merged=merged)
