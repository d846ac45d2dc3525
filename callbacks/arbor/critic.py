"""ARBOR's calls to its LLM. They run concurrently, and their results come back in the order of asking."""

from asyncio import gather
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lit_rubric import LLM, Group

from . import prompts
from .scoring import TIE, Pair, Trial, contrasts, edges, win_rates


@dataclass(frozen=True)
class Critic:
    llm: LLM

    async def judge(self, rubrics: Sequence[str], groups: Sequence[Group]) -> list[list[Trial]]:
        """For each group, a trial of each rubric."""
        return await gather(*(self._try_all(rubrics, group) for group in groups))

    async def draft(self, groups: Sequence[Group], limit: int | None) -> list[list[Trial]]:
        """For each group, trials of the drafts induced from it. Only the first `limit` with a contrast get any."""
        sources = [group for group in groups if contrasts(group)][:limit]
        pairs_by_group = [contrasts(group) if group in sources else [] for group in groups]
        return await gather(*map(self._draft, groups, pairs_by_group))

    async def consolidate(self, drafts: Sequence[str]) -> list[str]:
        """Rubrics that hold across tasks; none if the call failed."""
        reply = await self.llm.ask(prompts.consolidate(drafts), prompts.Consolidation)
        return tidy(reply.rubrics)[: prompts.RUBRICS_PER_CONSOLIDATION] if reply else []

    async def _draft(self, group: Group, pairs: Sequence[Pair]) -> list[Trial]:
        questions = [prompts.induce(group.task, *_transcripts(group, pair)) for pair in pairs]
        replies = await gather(*(self.llm.ask(question, prompts.Draft) for question in questions))
        drafts = tidy(reply.rubric for reply in replies if reply)
        return await self._try_all(drafts, group)

    async def _try_all(self, rubrics: Sequence[str], group: Group) -> list[Trial]:
        return await gather(*(self._try(rubric, group) for rubric in rubrics))

    async def _try(self, rubric: str, group: Group) -> Trial:
        pairs = edges(group, rubric)
        results = await gather(*(self._compare(rubric, group, pair) for pair in pairs))
        return Trial(rubric, win_rates(len(group.episodes), pairs, results), group.outcome)

    async def _compare(self, rubric: str, group: Group, pair: Pair) -> float | None:
        first, second = _transcripts(group, pair)
        if first == second:
            return TIE
        reply = await self.llm.ask(prompts.compare(rubric, group.task, first, second), prompts.Comparison)
        return {"first": 1.0, "second": 0.0, "tie": TIE}[reply.winner] if reply else None


def tidy(rubrics: Iterable[str]) -> list[str]:
    """Each on one line, without blanks and repeats."""
    return list(dict.fromkeys(" ".join(rubric.split()) for rubric in rubrics if rubric.strip()))


def _transcripts(group: Group, pair: Pair) -> tuple[str, str]:
    return group.episodes[pair[0]].transcript, group.episodes[pair[1]].transcript
