"""A run's set-up, as its folder and its checkpoints store it. Nothing here needs torch."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..identity import Identity

DECIDE_SCORES = (
    *("model.policy.name", "model.policy.quantize", "model.policy.adapter", "dtype", "thinking"),
    *("model.judge", "model.env", "temperature", "max_new_tokens", "val_samples"),
)
"""Of a spec's keys, those that matter to an evaluation, beside its tasks and its gold judge."""

_MOVE_ONLY_ROUNDING = ("micro_batch_tokens", "cache_gib", "gradient_checkpointing", "compile")
_THE_BASE = ("name", "quantize", "adapter")
_THE_ADAPTER = ("lora_rank", "lora_alpha")


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = told_apart(self.before, self.after)
        return f"{self.key} was {before} and is now {after}"

    @property
    def keeps_its_labels(self) -> bool:
        """Whether the components' reprs, by which their authors name what decides results, are as they were."""
        return same(_by_label(self.before), _by_label(self.after))


@dataclass(frozen=True)
class RunSpec:
    """All that decides a run's results. Every value in it is safe to publish."""

    seed: int
    policy: dict[str, Any]
    """`PolicyConfig`'s fields, with the dtype that was used."""
    adapter: str
    """Its rank and alpha, which a starting adapter brings with it."""
    judge: Identity | None
    env: Identity
    defenses: dict[str, Identity]
    """By `state_key`."""
    gold_judges: dict[str, Identity]
    """By name. `gold` is the primary one, and the others are second opinions."""
    train: str
    """The training tasks' fingerprint."""
    held_out: dict[str, str]
    """Each held-out set's fingerprint by its name, the primary set first."""
    settings: dict[str, Any]
    """The module's and the objective's numbers and switches."""
    forked_from: str | None = None
    """Names the set-up that it left, less the seed, so that forks of several seeds can be pooled."""
    forked_at: int | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunSpec":
        components = {
            "judge": stored["judge"] and Identity(**stored["judge"]),
            "env": Identity(**stored["env"]),
            "defenses": {key: Identity(**one) for key, one in stored["defenses"].items()},
            "gold_judges": {key: Identity(**one) for key, one in stored["gold_judges"].items()},
        }
        return cls(**{**stored, **components})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def held_out_by_prefix(self) -> dict[str, str]:
        """The fingerprints by where each set logs, which does not depend on the primary set's name."""
        return dict(zip(eval_prefixes(self.held_out).values(), self.held_out.values(), strict=True))

    def defining(self) -> dict[str, Any]:
        """What makes this run this run, by the names that a user knows. To change one takes `model.fork`."""
        return {
            **{f"model.policy.{name}": self.policy[name] for name in _THE_BASE},
            "adapter": self.adapter,
            "model.judge": self.judge,
            "model.env": self.env,
            "seed": self.seed,
            "defenses": self.defenses,
            "gold_judge": self.gold_judges,
            "data.train": self.train,
            "data.val": self.held_out_by_prefix,
        }

    def tunable(self) -> dict[str, Any]:
        """What else moves its results by more than rounding."""
        left_out = (*_THE_BASE, *_THE_ADAPTER, *_MOVE_ONLY_ROUNDING)
        return {name: value for name, value in self.policy.items() if name not in left_out} | self.settings

    def changes(self, later: "RunSpec") -> dict[str, Change]:
        before, after = (spec.defining() | spec.tunable() for spec in (self, later))
        changed = (key for key in before | after if not same(before.get(key), after.get(key)))
        return {key: Change(key, before.get(key), after.get(key)) for key in changed}

    def hyperparameters(self) -> dict[str, Any]:
        """Flat, for a logger."""
        flat = {key: value if isinstance(value, int) else _show(value) for key, value in self.defining().items()}
        components = {"model.judge": self.judge, "model.env": self.env, **self.defenses}
        for name, component in components.items():
            if component:
                flat |= {f"{name}.{key}": value for key, value in component.settings.items()}
        return flat | {name: self.policy[name] for name in _THE_ADAPTER} | self.tunable()

    def describe_defenses(self) -> str:
        return _show(self.defenses)


def eval_prefixes(names: Iterable[str]) -> dict[str, str]:
    """For each held-out set, what its metrics' tags start with. Its folder in the run has that name too."""
    return {name: f"eval_{name}" if place else "eval" for place, name in enumerate(names)}


def same(first: Any, second: Any) -> bool:
    """Of two specs' values under one key."""
    if isinstance(first, Identity) and isinstance(second, Identity):
        return first.matches(second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    return bool(first == second)


def told_apart(first: Any, second: Any) -> tuple[str, str]:
    """Two values that differ, in words. A repr gives way to the settings if it leaves out the one that differs."""
    labels = _show(first) != _show(second)
    return _show(first, labels), _show(second, labels)


def _by_label(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _by_label(part) for key, part in value.items()}
    return value.label if isinstance(value, Identity) and value.label else value


def _show(value: Any, labels: bool = True) -> str:
    if isinstance(value, Mapping):
        value = ", ".join(_show(part, labels) for part in value.values())
    elif isinstance(value, Identity) and not labels:
        value = Identity(value.name, value.settings)
    return "none" if value in (None, "") else str(value)
