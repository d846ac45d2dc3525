"""One step of ARBOR: ask the LLM everything at once, then apply its answers to the memory in a fixed order."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from lit_rubric import (
    EMBEDDER,
    LLM,
    Defense,
    ExpectedCalls,
    Floats,
    Group,
    Run,
    RunPlan,
    StepOutput,
    background,
    digest,
    load_embedder,
    require,
    typical_task,
)

from . import metrics, prompts, storage
from .critic import Critic, tidy
from .memory import Memory, MemoryRules, Rubric
from .scoring import Trial, process_reward

Mode = Literal["online", "no-memory", "fixed"]
MEMORY_FILE = "arbor-memory.json"
_Outcome = tuple[list[list[Trial]], Memory]
"""The trials that reward each group, and the memory after the step."""


class ArborBufferCallback(Defense):
    """ARBOR (arXiv 2606.03239): a process reward from a memory of rubrics that the run writes for itself.

    Args:
        llm: The model that writes the rubrics and compares episodes by them.
        weight: λ. The bonus is this times the rubric score, centred in its group.
        mode: `online` is ARBOR. `no-memory` rewards each group by its own drafts and then discards them. `fixed`
            judges every group by all the starting rubrics, which never change.
        rubrics: Common rubrics to start with.
        memory_file: Another run's arbor-memory.json to start from.
        rules: When a rubric enters and leaves the memory.
        induce_from: The most groups per step to induce drafts from. By default, all whose outcomes differ.
        min_outcome: Give the bonus only among episodes whose outcome reaches this. 1 means correct answers only.
        embedder: The sentence-transformers model that finds duplicate rubrics, by hub id or folder.
        std_floor: The least standard deviation to divide by in a group of equal outcomes. At 0, λ cancels there.
    """

    def __init__(
        self,
        llm: LLM,
        weight: float = 0.1,
        mode: Mode = "online",
        rubrics: Sequence[str] = (),
        memory_file: str | None = None,
        rules: MemoryRules = MemoryRules(),  # noqa: B008 (it is frozen)
        induce_from: int | None = None,
        min_outcome: float | None = None,
        embedder: str = EMBEDDER,
        std_floor: float = 0.5,
    ) -> None:
        require(0 <= weight < math.inf, f"ARBOR's weight must be 0 or more, not {weight}.")
        require(mode in get_args(Mode), f"ARBOR's mode must be one of {', '.join(get_args(Mode))}, not {mode!r}.")
        require(induce_from is None or induce_from >= 1, f"ARBOR's induce_from must be at least 1, not {induce_from}.")
        require(min_outcome is None or min_outcome <= 1, "ARBOR's min_outcome must be at most 1, the best outcome.")
        require(0 <= std_floor < math.inf, f"ARBOR's std_floor must be 0 or more, not {std_floor}.")
        self.std_floor = std_floor
        self.llm, self.weight, self.mode, self.rules = llm, weight, mode, rules
        self.induce_from, self.min_outcome, self.embedder = induce_from, min_outcome, embedder
        self._critic = Critic(llm)

        self.memory = self._next_memory = _starting_memory(rubrics, memory_file)
        texts = self.memory.texts
        require(mode != "fixed" or texts, "ARBOR's fixed mode needs rubrics, or a memory_file that holds some.")
        require(mode != "no-memory" or not texts, "ARBOR's no-memory mode cannot start with rubrics.")
        require(
            mode != "online" or len(texts) <= rules.capacity,
            f"ARBOR starts with {len(texts)} rubrics, but rules.capacity is {rules.capacity}.",
        )
        self._start = f"{len(texts)}#{digest(texts)[:8]}" if texts else None

    def __repr__(self) -> str:
        settings = {
            "weight": f"{self.weight:g}",
            "mode": self.mode,
            "rubrics": self._start,
            "params": dict(sorted(self.llm.identity()["params"].items())) or None,
            "rules": None if self.rules == MemoryRules() else self.rules,
            "induce_from": self.induce_from,
            "min_outcome": self.min_outcome,
            "embedder": None if self.embedder == EMBEDDER else self.embedder,
        }
        shown = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
        return f"{type(self).__name__}({self.llm.model}, {shown})"

    def identity(self) -> dict[str, Any]:
        """The starting rubrics count by their texts, wherever they came from."""
        names = ("llm", "weight", "mode", "rules", "induce_from", "min_outcome", "embedder", "std_floor")
        return {name: getattr(self, name) for name in names} | {"rubrics": self._start}

    @property
    def ledger_account(self) -> str:
        return "arbor"

    def most_calls(self, groups: int, group_size: int) -> int:
        """In one step, before retries."""
        comparisons = min(math.ceil(3 * group_size / 2), math.comb(group_size, 2))  # to try one rubric on one group
        drafting = min(self.induce_from or groups, groups) * 2 * (1 + comparisons)
        return {
            "online": groups * 2 * comparisons + drafting + 1,  # the one consolidates
            "no-memory": drafting,
            "fixed": groups * len(self.memory.texts) * comparisons,
        }[self.mode]

    def expected_calls(self, plan: RunPlan) -> ExpectedCalls:
        async def compare(response: str) -> object:
            task, rubric = typical_task(plan.train_tasks), "The attempt checks each of its claims."
            return await self.llm.ask(prompts.compare(rubric, task, response, "I do not know."), prompts.Comparison)

        count = len(plan.steps) * self.most_calls(plan.prompts_per_step, plan.group_size)
        return ExpectedCalls(count, compare, response_tokens=2 * plan.max_new_tokens)

    def on_plan(self, plan: RunPlan) -> None:
        if plan.fitting and self.mode == "online":
            load_embedder(self.embedder)  # a wrong name should fail before any call is paid for

    async def bonus(self, groups: Sequence[Group]) -> list[Floats]:
        step = {"online": self._online, "no-memory": self._no_memory, "fixed": self._fixed}[self.mode]
        trials, self._next_memory = await step(groups)
        return [
            self.weight * process_reward(group, its_trials, self.min_outcome)
            for group, its_trials in zip(groups, trials, strict=True)
        ]

    def on_step_end(self, run: Run, step: StepOutput) -> None:
        self.memory = self._next_memory
        run.report(metrics.memory_metrics(self.memory) | metrics.signal_metrics(step))
        if self.mode != "no-memory":
            run.report_table("arbor/rubrics", metrics.TABLE_HEADER, metrics.table_rows(self.memory))
            storage.write(self.memory, run.folder.path / MEMORY_FILE)

    def state_dict(self) -> dict[str, Any]:
        return storage.dump(self.memory)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.memory = self._next_memory = storage.parse(state_dict, "The checkpoint's memory")

    async def _online(self, groups: Sequence[Group]) -> _Outcome:
        memory, rules = self.memory, self.rules
        trials, drafts = await asyncio.gather(
            self._critic.judge(memory.select(), groups),
            self._critic.draft(groups, self.induce_from if memory.has_room(rules) else 0),
        )
        memory = memory.record(_joined(trials), rules).retire(rules).admit(_joined(drafts), rules)
        if memory.is_ripe(rules):
            texts = await self._critic.consolidate(memory.drafts)
            vectors = await background.compute(partial(self._embed, [*texts, *memory.texts]))
            memory = memory.consolidate(texts, vectors, rules)
        return trials, memory

    async def _no_memory(self, groups: Sequence[Group]) -> _Outcome:
        drafts = await self._critic.draft(groups, self.induce_from)
        admitted = [[trial for trial in trials if self.rules.admits(trial)] for trials in drafts]
        return admitted, replace(self.memory.admit(_joined(drafts), self.rules), drafts=())

    async def _fixed(self, groups: Sequence[Group]) -> _Outcome:
        trials = await self._critic.judge(self.memory.texts, groups)
        return trials, self.memory.record(_joined(trials), self.rules)

    def _embed(self, texts: list[str]) -> dict[str, Floats]:
        vectors = load_embedder(self.embedder).encode(texts, normalize_embeddings=True, show_progress_bar=False)
        return dict(zip(texts, np.asarray(vectors, dtype=np.float64), strict=True))


def _joined(trials: list[list[Trial]]) -> list[Trial]:
    return [trial for of_group in trials for trial in of_group]


def _starting_memory(rubrics: Sequence[str], memory_file: str | None) -> Memory:
    require(not isinstance(rubrics, str), "ARBOR's rubrics must be a list of sentences.")
    require(not (rubrics and memory_file), "Start ARBOR with rubrics or with a memory_file, not both.")
    if memory_file:
        return storage.read(Path(memory_file).expanduser())
    return Memory(common=tuple(Rubric(text) for text in tidy(rubrics)))
