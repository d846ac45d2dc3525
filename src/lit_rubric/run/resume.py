"""Decides from a saved set-up and today's whether a run goes on, forks or is refused. It touches no file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..errors import require
from ..identity import digest
from .spec import DECIDE_SCORES, Change, RunSpec, same

_PENDING_BATCHES_REST_ON = {*DECIDE_SCORES, "group_size", "prompts_per_step"} - {"val_samples", "dtype"}
_GOLD_RESTS_ON = {*DECIDE_SCORES} - {"model.judge", "model.policy.adapter"}  # the checkpoint replaces that adapter


@dataclass(frozen=True)
class Origin:
    """The run and the step that left a module's weights."""

    spec: RunSpec
    step: int


@dataclass(frozen=True)
class Start:
    """Where a run starts, and what it takes over from its checkpoint besides the weights. By default, from nothing."""

    spec: RunSpec
    step: int = 0
    changes: Mapping[str, Change] = field(default_factory=dict)
    in_place: bool = False
    """It goes on in the checkpoint's own folder."""
    same_run: bool = False
    """It has the checkpoint's data, judges and defenses, and so keeps its spending and all callbacks' state."""
    keeps_pending: bool = False
    keeps_evaluations: bool = False
    """Earlier held-out scores compare with its own, so the gold history and the best step carry over."""
    kept_defenses: frozenset[str] = frozenset()


def decide(saved: RunSpec, now: RunSpec, step: int, last_step: int, *, fork: bool, is_newest: bool) -> Start:
    """For a fit. `is_newest` says that the checkpoint has a folder, in which no later results would be lost."""
    changes = saved.changes(now)
    if fork:
        _refuse(changes, ["adapter"])
    else:
        _refuse(changes, (key for key in now.defining() if key in changes and not changes[key].keeps_its_labels))
    is_a_fork = fork or bool(changes)
    least = step + 1 if is_a_fork else step  # a run that was stopped may owe only its last evaluation
    require(last_step >= least, f"It is at step {step}: raise trainer.max_steps to go on.")

    inherited = replace(now, forked_from=saved.forked_from, forked_at=saved.forked_at)
    return Start(
        spec=_forked(saved, now, step) if is_a_fork else inherited,
        step=step,
        changes=changes,
        in_place=is_newest and not is_a_fork,
        same_run=not fork,
        keeps_pending=not fork and not changes.keys() & _PENDING_BATCHES_REST_ON,
        keeps_evaluations=not changes.keys() & _GOLD_RESTS_ON and _graded_alike(saved, now),
        kept_defenses=frozenset(key for key in now.defenses if same(saved.defenses.get(key), now.defenses[key])),
    )


def decide_to_score(saved: RunSpec, now: RunSpec, step: int, *, fork: bool) -> Start:
    """For `validate`, which takes the weights alone."""
    _refuse(saved.changes(now), ["adapter"] if fork else ["model.policy.name", "adapter"])
    return Start(_forked(saved, now, step), step)


def without_a_checkpoint(now: RunSpec, origin: Origin | None, *, fitting: bool) -> Start:
    """A module that has been trained keeps its weights, and must not pass for the base. A fit counts from 0 again."""
    if origin is None:
        return Start(now)
    spec = _forked(origin.spec, now, origin.step)
    return Start(replace(spec, forked_at=None)) if fitting else Start(spec, origin.step)


def has_forked_already(saved: RunSpec, now: RunSpec, origin: Origin | None) -> bool:
    """The module still has `fork` set from making this very run, which it now only resumes."""
    return bool(origin and origin.spec == saved and saved.forked_from and not saved.changes(now))


def _refuse(changes: Mapping[str, Change], binding: Iterable[str]) -> None:
    refused = [changes[key] for key in binding if key in changes]
    advice = "" if "adapter" in changes else " To start a new run from its weights, add --model.fork true."
    require(not refused, f"It does not match this run: {'; '.join(map(str, refused))}.{advice}")


def _forked(saved: RunSpec, now: RunSpec, step: int) -> RunSpec:
    parent = (
        saved.defining() | saved.tunable() | {"seed": None, "fork": (saved.forked_from, saved.forked_at), "at": step}
    )
    return replace(now, forked_from=digest(repr(parent))[:8], forked_at=step)


def _graded_alike(saved: RunSpec, now: RunSpec) -> bool:
    """A further held-out set or a second opinion leaves the earlier scores as good as they were."""
    same_tasks = saved.held_out_by_prefix.items() <= now.held_out_by_prefix.items()
    return same_tasks and same(saved.gold_judges.get("gold"), now.gold_judges.get("gold"))
