"""The arithmetic of ARBOR: which episodes to compare, and how comparisons become scores, evidence and a bonus."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_rubric import Floats, Group, is_flat

Pair = tuple[int, int]
TIE = 0.5


@dataclass(frozen=True, slots=True)
class Evidence:
    """The sums behind a Pearson correlation of score with outcome, each centred within its own group."""

    groups: int = 0
    score_squares: float = 0.0
    outcome_squares: float = 0.0
    products: float = 0.0

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.groups + other.groups,
            self.score_squares + other.score_squares,
            self.outcome_squares + other.outcome_squares,
            self.products + other.products,
        )

    @property
    def correlation(self) -> float:
        spread = self.score_squares * self.outcome_squares
        return self.products / math.sqrt(spread) if spread > 0 else 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Trial:
    """One rubric tried on one group."""

    rubric: str
    scores: Floats
    """[episodes]: win rates; NaN for an episode that was in no comparison."""
    outcome: Floats
    """[episodes]: the group's."""

    @property
    def judged(self) -> bool:
        return not np.isnan(self.scores).all()

    @property
    def variance(self) -> float:
        return float(np.nanvar(self.scores))

    @property
    def evidence(self) -> Evidence:
        """None from a group where either side is flat: counting those would retire a perfect rubric on hard tasks."""
        known = ~np.isnan(self.scores)
        score = centred(self.scores[known])
        outcome = centred(self.outcome[known])
        if not (score.any() and outcome.any()):
            return Evidence()
        return Evidence(1, float(score @ score), float(outcome @ outcome), float(score @ outcome))


def centred(values: Floats) -> Floats:
    """Each value less the mean. Exactly 0 for NaN, and throughout where all are equal."""
    return np.zeros_like(values) if is_flat(values) else np.nan_to_num(values - np.nanmean(values))


def ranking(group: Group) -> list[int]:
    """The episodes to judge (graded, valid and not empty), best outcome first, with ties in random order."""
    answered = [episode.answer.valid and bool(episode.answer.text.strip()) for episode in group.episodes]
    eligible = np.flatnonzero(group.graded & answered)
    shuffled: list[int] = group.rng("arbor/ties").permutation(eligible).tolist()
    return sorted(shuffled, key=lambda episode: -group.outcome[episode])


def contrasts(group: Group) -> list[Pair]:
    """(best, worst) and (best, hard negative): the pairs to induce rubrics from. None where outcomes are equal."""
    ranked = ranking(group)
    worse = [episode for episode in ranked if not is_flat(group.outcome[[ranked[0], episode]])]
    if not worse:
        return []
    best, hard_negative, worst = ranked[0], worse[0], worse[-1]
    return [(best, worst)] if hard_negative == worst else [(best, worst), (best, hard_negative)]


def edges(group: Group, rubric: str) -> list[Pair]:
    """With the ranking laid on a circle, its neighbours and diameters: at most ⌈3G/2⌉ pairs, each in random order."""
    ranked = ranking(group)
    size = len(ranked)
    if size < 2:
        return []
    neighbours = [(rank, (rank + 1) % size) for rank in range(size)]
    diameters = [(rank, rank + size // 2) for rank in range(math.ceil(size / 2))]
    rank_pairs = sorted({(min(pair), max(pair)) for pair in neighbours + diameters})
    pairs = [(ranked[higher], ranked[lower]) for higher, lower in rank_pairs]
    # Unshuffled, a judge's position bias would look like a correlation with the outcome.
    swaps = group.rng(f"arbor/seats/{rubric}").random(len(pairs)) < 0.5  # another key would change every run's draws
    return [(second, first) if swap else (first, second) for (first, second), swap in zip(pairs, swaps, strict=True)]


def win_rates(size: int, pairs: Sequence[Pair], results: Sequence[float | None]) -> Floats:
    """A result is 1 if the pair's first episode won, 0 if it lost, `TIE`, or None for a failed call: no edge."""
    wins, games = np.zeros(size), np.zeros(size)
    for pair, result in zip(pairs, results, strict=True):
        if result is not None:
            wins[list(pair)] += (result, 1 - result)
            games[list(pair)] += 1
    return wins / np.where(games > 0, games, np.nan)


def process_reward(group: Group, trials: Sequence[Trial], min_outcome: float | None) -> Floats:
    """The rubrics' scores, centred in the group and averaged. It sums to 0, and is 0 for an invalid episode."""
    eligible = group.graded & group.valid
    if min_outcome is not None:
        eligible &= group.outcome >= min_outcome
    # An empty answer is not judged. It takes the lowest score, so that silence cannot win.
    empty = [not episode.answer.text.strip() for episode in group.episodes]
    scores = [np.where(empty, np.nanmin(trial.scores), trial.scores) for trial in trials if trial.judged]
    rewards = [centred(np.where(eligible, score, np.nan)) for score in scores]  # [rubrics, episodes]
    return np.mean(rewards, axis=0) if rewards else np.zeros(len(group.episodes))
