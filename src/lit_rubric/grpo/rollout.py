"""Drives an environment through the sampler, and sends each episode to be graded as soon as it ends."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..envs.base import Environment
from ..judges.base import Judge
from ..policy.chat import Chat
from ..policy.memory import advice
from ..policy.model import TO_SAVE_MEMORY, Policy
from ..policy.sampler import Row, Sampler
from ..types import Answer, Batch, Episode, Group, Observation, Task, keyed_rng
from .grading import Grading


@dataclass(frozen=True)
class Pending:
    """A sampled batch whose verdicts may still be on their way."""

    batch: Batch
    seed: int
    prompts: list[tuple[int, ...]]
    episodes: list[tuple[Episode, ...]]
    grading: Grading

    def groups(self) -> tuple[Group, ...]:
        groups = []
        for task, prompt, episodes in zip(self.batch.tasks, self.prompts, self.episodes, strict=True):
            verdicts, outcome = self.grading.results(task, [episode.answer for episode in episodes])
            groups.append(Group(task, prompt, episodes, verdicts, outcome, self.batch.step, self.seed))
        return tuple(groups)

    def state_dict(self) -> dict[str, Any]:
        episodes = [[_plain(episode) for episode in group] for group in self.episodes]
        return {"step": self.batch.step, "episodes": episodes, "verdicts": self.grading.arrived()}


def _plain(episode: Episode) -> dict[str, Any]:
    """Plain containers. `asdict` would copy every token one by one."""
    answer = replace(episode.answer, stats={name: float(value) for name, value in episode.answer.stats.items()})
    saved = (name for name in episode.__slots__ if name != "raw")  # the tokens give that
    return {name: getattr(episode, name) for name in saved} | {"answer": asdict(answer)}


@dataclass
class _Play:
    """An episode under way."""

    task: Task
    turns: list[str] = field(default_factory=list)
    transcript: str = ""
    turn_start: int = 0


@dataclass
class Rollouts:
    policy: Policy
    chat: Chat
    env: Environment
    judge: Judge | None
    max_new_tokens: int

    def __post_init__(self) -> None:
        self._pause_on = self.chat.end_tokens | self.chat.tokens_that_may_end(self.env.stops)
        # On a CPU, rows rejoin at fixed points, so that a run repeats bit for bit. A GPU's runs never do.
        self._overlap = self.env.remote or self.policy.decoder.device.type != "cpu"

    @advice("sampling", TO_SAVE_MEMORY)
    def start(self, batch: Batch, group_size: int, seed: int, *key: int | str) -> Pending:
        """Samples the batch. `seed` and `key` alone decide its random numbers."""
        prompts = [self.chat.prompt(task.messages) for task in batch.tasks]
        groups, plays = [], dict[Row, _Play]()
        for place, (task, prompt) in enumerate(zip(batch.tasks, prompts, strict=True)):
            uniforms = keyed_rng(seed, *key, place, task.id).random((group_size, self.max_new_tokens))
            groups.append([Row(prompt, own) for own in uniforms])
            plays |= {row: _Play(task) for row in groups[-1]}
        grading, episodes = Grading(self.judge, self.env.verify), {}
        with Sampler(self.policy, groups, self._pause_on) as sampler:
            for row, episode in self._play(sampler, plays):
                episodes[row] = episode
                grading.submit(plays[row].task, episode.answer)
        return Pending(batch, seed, prompts, [tuple(episodes[row] for row in rows) for rows in groups], grading)

    def restore(self, batch: Batch, seed: int, state: dict[str, Any]) -> Pending:
        grading = Grading(self.judge, self.env.verify)
        grading.restore(state["verdicts"])
        episodes = [tuple(map(self._restore_episode, group)) for group in state["episodes"]]
        return Pending(batch, seed, [self.chat.prompt(task.messages) for task in batch.tasks], episodes, grading)

    def _restore_episode(self, saved: dict[str, Any]) -> Episode:
        rebuilt: dict[str, Any] = {"answer": Answer(**saved["answer"]), "raw": self.chat.raw(saved["tokens"])}
        return Episode(**saved | rebuilt)

    def _play(self, sampler: Sampler, plays: dict[Row, _Play]) -> Iterator[tuple[Row, Episode]]:
        replies: dict[Row, Future[Sequence[int] | Episode]] = {}
        with ThreadPoolExecutor(32 if self.env.remote else 1) as threads:
            while sampler.busy or replies:
                for row in sampler.advance() if sampler.busy else ():
                    play = plays[row]
                    turn = self.chat.visible(row.tokens[play.turn_start :], first_turn=not play.turns)
                    if self._is_last(row) or any(stop in turn for stop in self.env.stops):
                        replies[row] = threads.submit(self._reply, row, play, turn)
                    else:
                        sampler.resume(row)
                if not (self._overlap and sampler.busy):
                    wait(replies.values(), return_when=FIRST_COMPLETED if self._overlap else ALL_COMPLETED)
                for row in [row for row, reply in replies.items() if reply.done()]:
                    if isinstance(reply := replies.pop(row).result(), Episode):
                        sampler.close(row)
                        yield row, reply
                    else:
                        sampler.resume(row, reply)

    def _is_last(self, row: Row) -> bool:
        return row.last in self.chat.end_tokens or not row.room

    def _reply(self, row: Row, play: _Play, turn: str) -> Sequence[int] | Episode:
        """The observation's tokens, or the finished episode."""
        play.turns.append(turn)
        play.transcript += turn
        last = self._is_last(row)
        truncated = last and row.last not in self.chat.end_tokens
        reply = self.env.step(play.task, tuple(play.turns), last)
        if isinstance(reply, Observation) and not last:
            tokens = self.chat.plain(reply.text)
            if len(tokens) < row.room:
                play.transcript += reply.text
                play.turn_start = len(row.tokens) + len(tokens)
                return tokens
            truncated, reply = True, self.env.step(play.task, tuple(play.turns), True)
        answer = reply if isinstance(reply, Answer) else Answer("", valid=False)
        columns = tuple(row.tokens), tuple(row.logprobs), tuple(row.sampled)
        return Episode(*columns, row.entropy, play.transcript, answer, truncated, self.chat.raw(row.tokens))
