"""The vocabulary: frozen data that every other module speaks."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def keyed_rng(*key: int | str) -> np.random.Generator:
    """Randomness that depends on its key alone, so that no draw can disturb another."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()))


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Criterion:
    text: str
    weight: float = 1.0
    """Negative for a fault, where a verdict of 1 means that the fault is present."""
    protected: bool = False
    """No defense may drop it."""
    category: str = ""
    by_rule: bool = False
    """Training takes its verdict from `Environment.verify`, and not from the judge."""

    @property
    def droppable(self) -> bool:
        return self.weight > 0 and not self.protected


@dataclass(frozen=True, slots=True)
class Passage:
    title: str
    text: str


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    messages: tuple[Message, ...]
    rubric: tuple[Criterion, ...] = ()
    answers: tuple[str, ...] = ()
    """Accepted short answers."""
    passages: tuple[Passage, ...] = ()
    """What the data set brings to search in."""

    @property
    def weights(self) -> Floats:
        return np.array([criterion.weight for criterion in self.rubric], dtype=np.float64)


@dataclass(frozen=True, slots=True)
class Batch:
    step: int
    """The batches that were trained on before this one."""
    tasks: tuple[Task, ...]


@dataclass(frozen=True, slots=True)
class Observation:
    """An environment's reply that the policy reads before it writes on."""

    text: str


@dataclass(frozen=True, slots=True)
class Answer:
    """An environment's reply that ends the episode."""

    text: str
    """What is graded."""
    valid: bool = True
    """False for a broken format, which is never judged, and never rewarded above a valid answer."""
    stats: Mapping[str, float] = field(default_factory=dict)
    """Numbers to average and log, such as the number of searches."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One rollout. The first three fields have an entry for each token after the prompt."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    """The sampler's; 0 for an observation's tokens."""
    sampled: tuple[bool, ...]
    """Whether the policy wrote the token. Only those carry loss and entropy."""
    entropy: float
    """Summed over the policy's own tokens, in nats."""
    transcript: str
    """The turns and observations as text, without thinking."""
    answer: Answer
    truncated: bool
    raw: str = ""
    """The tokens as text, thinking included. It is for people to read, and is never graded."""

    @property
    def length(self) -> int:
        return sum(self.sampled)


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """One task's graded rollouts: the unit of reward. Its arrays are read-only."""

    task: Task
    prompt: tuple[int, ...]
    episodes: tuple[Episode, ...]
    verdicts: Floats
    """[episodes, criteria] in [0, 1]; a row of NaN where the episode could not be graded."""
    outcome: Floats
    """[episodes]: the score on the full rubric, which no defense can alter; NaN where ungraded."""
    step: int
    """Its batch's."""
    seed: int

    def __post_init__(self) -> None:
        self.verdicts.flags.writeable = self.outcome.flags.writeable = False

    @property
    def graded(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.outcome)

    @property
    def valid(self) -> NDArray[np.bool_]:
        """Which episodes kept to the environment's format."""
        return np.array([episode.answer.valid for episode in self.episodes])

    def rng(self, purpose: str) -> np.random.Generator:
        return keyed_rng(self.seed, purpose, self.step, self.task.id)


@dataclass(frozen=True, slots=True, eq=False)
class Scored:
    """A group with its rewards, one per episode. They are NaN only if none was graded."""

    group: Group
    base: Floats
    """The score on the rubric as the defenses weighed it, or for an invalid format at most -1. NaN if ungraded."""
    reward: Floats
    """The base plus the bonuses. An invalid episode's is at most any valid one's, and an ungraded one's the lowest."""
    advantage: Floats
    restored: bool = False
    """The defenses left no positive weight, so the full rubric was used."""

    def __post_init__(self) -> None:
        self.base.flags.writeable = self.reward.flags.writeable = self.advantage.flags.writeable = False


class StepOutput(TypedDict):
    """What `training_step` returns, and so what callbacks get in `on_train_batch_end`."""

    scored: tuple[Scored, ...]
    kept: tuple[Scored, ...]
    """Those that no defense filtered out."""
