"""The data module: training and held-out tasks, and the batch of every step."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from ..errors import require
from ..types import Batch, Task, keyed_rng
from .loading import load_tasks

log = logging.getLogger(__name__)


class RubricDataModule(LightningDataModule):
    """Training and held-out tasks.

    Args:
        train: A file or a hub data set, as `load_tasks` takes them, or the tasks themselves.
        val: The held-out tasks. Without them, some of the training tasks are held out.
        prompts_per_step: Tasks in one update.
        val_size: The most tasks to evaluate on. By default all of val, or else a tenth of train, up to 200.
        train_size: The most tasks to train on. By default all.
        split_seed: Picks the tasks for both. It is apart from the run's seed, so that runs stay comparable.
    """

    def __init__(
        self,
        train: str | Sequence[Task],
        val: str | Sequence[Task] | None = None,
        prompts_per_step: int = 16,
        val_size: int | None = None,
        train_size: int | None = None,
        split_seed: int = 0,
    ) -> None:
        super().__init__()
        require(prompts_per_step > 0, f"data.prompts_per_step must be positive, not {prompts_per_step}.")
        require(val_size is None or val_size >= 0, f"data.val_size cannot be negative, as {val_size} is.")
        require(train_size is None or train_size > 0, f"data.train_size must be positive, not {train_size}.")
        self._train, self._val, self.prompts_per_step = train, val, prompts_per_step
        self.val_size, self.train_size, self.split_seed = val_size, train_size, split_seed
        self.train_tasks: list[Task] = []
        self.val_tasks: list[Task] = []
        self.overlapping = self.overlong = 0
        self.seed = 0

    def setup(self, stage: str) -> None:
        train = _tasks(self._train, "data.train")
        if self._val is None:
            val = self._some(
                train, min(200, len(train) // 10 or len(train) // 2) if self.val_size is None else self.val_size
            )
            held_out = set(map(_prompt_key, val))
            train = [task for task in train if _prompt_key(task) not in held_out]
            require(train, f"data.val_size of {self.val_size} leaves nothing to train on.")
        else:
            seen, given = set(map(_prompt_key, train)), _tasks(self._val, "data.val")
            val = [task for task in given if _prompt_key(task) not in seen]
            self.overlapping = len(given) - len(val)
            require(val, "Every prompt of data.val is in data.train too, so nothing is held out.")
            if self.overlapping:
                log.info("Left out %d of %d held-out prompts that are also in training.", self.overlapping, len(given))
            val = self._some(val, self.val_size)
        self.train_tasks, self.val_tasks = self._some(train, self.train_size), val

    def pose(self, pose: Callable[[Task], Task], length: Callable[[Task], int], limit: int) -> int:
        """Words the tasks as an environment asks them, leaves out the overlong ones, and gives the longest's length."""
        longest = self.overlong = 0
        for name, tasks in (("training", self.train_tasks), ("held-out", self.val_tasks)):
            measured = [(task, length(task)) for task in map(pose, tasks)]
            tasks[:] = [task for task, tokens in measured if tokens <= limit]
            longest = max([longest, *(tokens for _, tokens in measured if tokens <= limit)])
            require(tasks or not measured, f"Every {name} prompt is over {limit} tokens: see model.max_prompt_tokens.")
            if overlong := len(measured) - len(tasks):
                self.overlong += overlong
                log.info("Left out %d of %d %s prompts that are over %d tokens.", overlong, len(measured), name, limit)
        return longest

    def batch(self, step: int) -> Batch:
        """A function of the step alone, so that a resumed run goes on where it was."""
        count = len(self.train_tasks)
        places = (divmod(i, count) for i in range(step * self.prompts_per_step, (step + 1) * self.prompts_per_step))
        return Batch(step, tuple(self.train_tasks[_order(self.seed, epoch, count)[i]] for epoch, i in places))

    def train_dataloader(self) -> Iterator[Batch]:
        assert self.trainer is not None
        return map(self.batch, itertools.count(self.trainer.global_step))

    def val_dataloader(self) -> "_HeldOut":
        return _HeldOut(self)

    def transfer_batch_to_device(self, batch: Batch, device: object, dataloader_idx: int) -> Batch:
        return batch

    def identity(self) -> dict[str, str]:
        return {"data.train": _fingerprint(self.train_tasks), "data.val": _fingerprint(self.val_tasks)}

    def _some(self, tasks: Sequence[Task], count: int | None) -> list[Task]:
        if count is None:
            return list(tasks)
        return [tasks[i] for i in sorted(keyed_rng(self.split_seed, "held out").permutation(len(tasks))[:count])]


class _HeldOut:
    """All held-out tasks in one batch, since the sampler queues what does not fit."""

    def __init__(self, data: RubricDataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Batch]:
        assert self._data.trainer is not None
        return iter([Batch(self._data.trainer.global_step, tuple(self._data.val_tasks))])


def _tasks(source: str | Sequence[Task], name: str) -> list[Task]:
    tasks = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else load_tasks(source)
    require(tasks, f"{name} has no tasks.")
    require(len({task.id for task in tasks}) == len(tasks), f"{name} has two tasks with one id.")
    for task in tasks:
        require(task.answers or any(c.weight for c in task.rubric), f"{name}: task {task.id} has nothing to grade.")
    return tasks


def _prompt_key(task: Task) -> str:
    """Equal for prompts that differ only in case, spacing or system message."""
    return " ".join(" ".join(m["content"] for m in task.messages if m["role"] != "system").casefold().split())


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return keyed_rng(seed, "order", epoch).permutation(count)


def _fingerprint(tasks: Sequence[Task]) -> str:
    """Of the content as plain values, so that it holds across releases."""
    digest = hashlib.sha256()
    for task in tasks:
        messages = [(message["role"], message["content"]) for message in task.messages]
        rubric = [(c.text, float(c.weight), c.protected, c.category) for c in task.rubric]
        digest.update(ascii((task.id, messages, rubric, task.answers)).encode())
    return f"{len(tasks)} tasks (digest {digest.hexdigest()[:12]})"
