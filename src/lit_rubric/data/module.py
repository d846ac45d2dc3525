"""The data module: training and held-out tasks, and the batch of every step."""

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from ..errors import require
from ..types import Batch, Task, keyed_rng
from .loading import load_tasks, tasks_from_rows

log = logging.getLogger(__name__)

Source = str | Sequence[Task] | Sequence[dict[str, Any]]
_UNNAMED = "val"


class RubricDataModule(LightningDataModule):
    """Training and held-out tasks.

    Args:
        train: A file or a hub data set, as `load_tasks` takes them, or their rows, or the tasks themselves.
        val: The held-out tasks, or several sets of them by name, the primary one first. In the place of one that
            is None, some of the training tasks are held out.
        prompts_per_step: Tasks in one update.
        val_size: The most tasks of each set to evaluate on. By default all of val, or a tenth of train, up to 200.
        train_size: The most tasks to train on. By default all.
        split_seed: Picks the tasks for both. It is apart from the run's seed, so that runs stay comparable.
    """

    def __init__(
        self,
        train: Source,
        val: dict[str, Source | None] | Source | None = None,
        prompts_per_step: int = 16,
        val_size: int | None = None,
        train_size: int | None = None,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        require(prompts_per_step > 0, f"data.prompts_per_step must be positive, not {prompts_per_step}.")
        require(val_size is None or val_size >= 0, f"data.val_size cannot be negative, as {val_size} is.")
        require(train_size is None or train_size > 0, f"data.train_size must be positive, not {train_size}.")
        self._train = train
        self._val = _by_name(val)
        self.prompts_per_step = prompts_per_step
        self.val_size = val_size
        self.train_size = train_size
        self.split_seed = split_seed
        self.train_tasks: list[Task] = []
        self.held_out: dict[str, list[Task]] = {}
        """By name, the primary set first. None is empty."""
        self.overlapping = self.overlong = self.longest_prompt = 0
        self.seed = 0

    @property
    def val_tasks(self) -> list[Task]:
        """The primary held-out set."""
        return next(iter(self.held_out.values()), [])

    @property
    def split(self) -> list[int | None]:
        """The settings that pick the held-out tasks."""
        return [self.val_size, self.split_seed]

    def all_tasks(self) -> list[Task]:
        return [*self.train_tasks, *itertools.chain.from_iterable(self.held_out.values())]

    def setup(self, stage: str) -> None:
        train = self._all_of_train = _tasks(self._train, "data.train")
        self.overlapping = 0
        held_out = {}
        for name, source in self._val.items():
            if source is None:
                usual_size = min(200, len(train) // 10 or len(train) // 2)
                held_out[name] = self._some(train, usual_size if self.val_size is None else self.val_size)
                train = _without(train, held_out[name])
                require(train, f"data.val_size of {self.val_size} leaves nothing to train on.")
            else:
                held_out[name] = self._some(self._unseen(name, source), self.val_size)
        self.train_tasks = self._some(train, self.train_size)
        self.held_out = {name: tasks for name, tasks in held_out.items() if tasks}

    def prepare_prompts(self, pose: Callable[[Task], Task], length: Callable[[Task], int], limit: int) -> None:
        """Words the tasks as an environment asks them, and leaves out those that are over `limit` tokens."""
        self._pose, self._length, self._limit = pose, length, limit
        self.longest_prompt = self.overlong = 0
        self.train_tasks = self._short_enough(map(pose, self.train_tasks), "training")
        self.held_out = {name: self._short_enough(map(pose, own), "held-out") for name, own in self.held_out.items()}

    def inherit(self, name: str, earlier: Sequence[Task], given_too: bool) -> bool:
        """Puts an earlier run's prepared tasks in the place of a held-out set, if that is an edit of them.

        A set that `val` gives is an edit if it has just their prompts, and a split if `train` still has most of them.
        """
        current, prompts = self.held_out[name], _prompts(earlier)
        if fingerprint(current) == fingerprint(earlier):
            return False
        if is_split_off := self._val[name] is None:
            still_there = prompts & _prompts(map(self._pose, self._all_of_train))
            is_an_edit = 2 * len(still_there) >= len(prompts)
        else:
            is_an_edit = given_too and prompts == _prompts(current)
        if not is_an_edit:
            return False
        self.held_out[name] = self._short_enough(earlier, "held-out")
        if is_split_off:
            self.train_tasks = _without([*self.train_tasks, *current], earlier)[: self.train_size]
        return True

    def batch(self, step: int) -> Batch:
        """A function of the step alone, so that a resumed run goes on where it was."""
        count, first = len(self.train_tasks), step * self.prompts_per_step
        tasks = []
        for drawn in range(first, first + self.prompts_per_step):
            epoch, place = divmod(drawn, count)
            tasks.append(self.train_tasks[_order(self.seed, epoch, count)[place]])
        return Batch(step, tuple(tasks))

    def train_dataloader(self) -> Iterator[Batch]:
        assert self.trainer is not None
        return map(self.batch, itertools.count(self.trainer.global_step))

    def val_dataloader(self) -> "_HeldOut":
        return _HeldOut(self)

    def transfer_batch_to_device(self, batch: Batch, device: object, dataloader_idx: int) -> Batch:
        return batch

    def _unseen(self, name: str, source: Source) -> list[Task]:
        setting = "data.val" if name == _UNNAMED else f"data.val.{name}"
        given = _tasks(source, setting)
        unseen = _without(given, self._all_of_train)
        require(unseen, f"Every prompt of {setting} is in data.train too, so nothing is held out.")
        if overlapping := len(given) - len(unseen):
            self.overlapping += overlapping
            log.info("Left out %d of %d held-out prompts that are also in training.", overlapping, len(given))
        return unseen

    def _short_enough(self, tasks: Iterable[Task], kind: str) -> list[Task]:
        measured = [(task, self._length(task)) for task in tasks]
        kept = [(task, tokens) for task, tokens in measured if tokens <= self._limit]
        require(kept, f"Every {kind} prompt is over {self._limit} tokens: see model.max_prompt_tokens.")
        self.longest_prompt = max(self.longest_prompt, *(tokens for _, tokens in kept))
        if overlong := len(measured) - len(kept):
            self.overlong += overlong
            log.info(
                "Left out %d of %d %s prompts that are over %d tokens.", overlong, len(measured), kind, self._limit
            )
        return [task for task, _ in kept]

    def _some(self, tasks: Sequence[Task], count: int | None) -> list[Task]:
        if count is None:
            return list(tasks)
        chosen = keyed_rng(self.split_seed, "held out").permutation(len(tasks))[:count]
        return [tasks[i] for i in sorted(chosen)]


class _HeldOut:
    """Each held-out set as one batch, since the sampler queues what does not fit."""

    def __init__(self, data: RubricDataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data.held_out)

    def __iter__(self) -> Iterator[Batch]:
        assert self._data.trainer is not None
        step = self._data.trainer.global_step
        return (Batch(step, tuple(tasks)) for tasks in self._data.held_out.values())


def fingerprint(tasks: Sequence[Task]) -> str:
    """Of the content as plain values, so that it holds across releases."""
    digest = hashlib.sha256()
    for task in tasks:
        messages = [(message["role"], message["content"]) for message in task.messages]
        rubric = [(c.text, float(c.weight), c.protected, c.category) for c in task.rubric]
        digest.update(ascii((task.id, messages, rubric, task.answers)).encode())
    return f"{len(tasks)} tasks (digest {digest.hexdigest()[:12]})"


def _by_name(val: dict[str, Source | None] | Source | None) -> dict[str, Source | None]:
    if not isinstance(val, Mapping):
        return {_UNNAMED: val}
    for name in val:
        require(re.fullmatch(r"[\w-]+", str(name)), f"data.val: {name!r} must be letters, digits, _ and - alone.")
    require(sum(source is None for source in val.values()) <= 1, "data.val: only one set can be split off data.train.")
    return {str(name): source for name, source in val.items()} or {_UNNAMED: None}


def _tasks(source: Source, setting: str) -> list[Task]:
    if isinstance(source, str | Path):
        tasks = load_tasks(source)
    else:
        expected = f"{setting} must be a file, a hub data set, or a list of tasks or of rows as dicts"
        items = list(source) if isinstance(source, Iterable) else [source]
        tasks = [item for item in items if isinstance(item, Task)]
        if len(tasks) < len(items):
            require(all(isinstance(item, Mapping) for item in items), f"{expected}, not this {type(source).__name__}.")
            tasks = tasks_from_rows(items, setting)
    require(tasks, f"{setting} has no tasks.")
    require(len({task.id for task in tasks}) == len(tasks), f"{setting} has two tasks with one id.")
    for task in tasks:
        require(task.answers or any(c.weight for c in task.rubric), f"{setting}: task {task.id} has nothing to grade.")
    return tasks


def _prompt_key(task: Task) -> str:
    """Equal for prompts that differ only in case, spacing or system message."""
    return " ".join(" ".join(m["content"] for m in task.messages if m["role"] != "system").casefold().split())


def _prompts(tasks: Iterable[Task]) -> set[str]:
    return set(map(_prompt_key, tasks))


def _without(tasks: Iterable[Task], others: Iterable[Task]) -> list[Task]:
    taken = _prompts(others)
    return [task for task in tasks if _prompt_key(task) not in taken]


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return keyed_rng(seed, "order", epoch).permutation(count)
